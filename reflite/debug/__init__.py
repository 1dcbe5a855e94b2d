"""Stepping through a model, and shrinking a failure."""

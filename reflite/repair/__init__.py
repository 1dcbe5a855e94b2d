"""Verified rewrites of a model."""

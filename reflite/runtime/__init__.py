"""Preparing a graph (shape inference) and executing it."""

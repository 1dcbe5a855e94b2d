"""Naming the node at fault, once a run on the target has gone wrong."""

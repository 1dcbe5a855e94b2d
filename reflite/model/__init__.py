"""The immutable graph, and reading, writing, building and editing it."""

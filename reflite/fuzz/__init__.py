"""Property-based fuzzing."""

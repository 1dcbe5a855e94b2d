"""The checks of `explain`, by subject."""

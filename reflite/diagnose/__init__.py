"""`explain` and `gpu`: two views of an assessment."""

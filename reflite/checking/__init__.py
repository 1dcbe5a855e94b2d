"""`check`: every model against every target."""

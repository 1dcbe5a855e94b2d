"""The app around a model: what it must know, and which of its mistakes explain what it got."""

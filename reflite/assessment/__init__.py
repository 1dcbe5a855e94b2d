"""The one verdict on a model and a target, which every command shows."""

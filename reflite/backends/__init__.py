"""Machines that run a model and give back its tensors."""

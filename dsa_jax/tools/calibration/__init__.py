"""Chooses each layer's sparse role from what the dense model attends to."""

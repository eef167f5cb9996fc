"""Mosaic GPU kernels for Hopper. The operations one level up check their arguments."""

"""Prefill on one mesh and decoding on another."""

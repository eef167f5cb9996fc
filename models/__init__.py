"""Configs, checkpoint loading, and the Flax NNX modules."""

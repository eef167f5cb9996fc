"""Model families, the Flax NNX layers that they are made of, and checkpoint loading."""

"""Building blocks of the Mosaic GPU kernels, which run on Hopper only."""

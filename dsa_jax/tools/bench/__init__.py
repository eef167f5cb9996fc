"""The measurements behind `dsa-jax bench`."""

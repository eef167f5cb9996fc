import contextlib
import importlib.metadata

# jax-triton asks for Triton 3.7, but GPU hosts with PyTorch 2.11 have 3.6. All that it misses there
# is this constant, for a feature that no kernel here uses.
with contextlib.suppress(importlib.metadata.PackageNotFoundError):
    if importlib.metadata.version("triton").startswith("3.6."):
        from triton.backends.nvidia import driver

        driver.TMA_TF32 = 0

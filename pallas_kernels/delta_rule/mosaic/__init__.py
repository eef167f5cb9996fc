"""The delta rule's Mosaic kernels: in chunks for a prompt, and otherwise row by row."""

from dsa_jax.pallas_kernels.delta_rule.mosaic.chunked import prefill
from dsa_jax.pallas_kernels.delta_rule.mosaic.recurrent import decode, verify

__all__ = ["decode", "prefill", "verify"]

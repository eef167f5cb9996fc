"""The delta rule's Triton kernels: in chunks for a prompt, and otherwise row by row."""

from dsa_jax.pallas_kernels.delta_rule.triton.chunked import prefill
from dsa_jax.pallas_kernels.delta_rule.triton.recurrent import decode, verify

__all__ = ["decode", "prefill", "verify"]

"""Triton kernels for Ampere and later. The operations one level up check their arguments."""

from dsa_jax.pallas_kernels.triton.attention import paged_attention
from dsa_jax.pallas_kernels.triton.block_logits import block_logits
from dsa_jax.pallas_kernels.triton.heads import prepare_heads
from dsa_jax.pallas_kernels.triton.row_scores import row_planes
from dsa_jax.pallas_kernels.triton.tile_scores import tile_scores
from dsa_jax.pallas_kernels.triton.top_k import top_k

__all__ = ["block_logits", "paged_attention", "prepare_heads", "row_planes", "tile_scores", "top_k"]

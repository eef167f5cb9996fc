"""Mosaic GPU kernels for Hopper. The operations one level up check their arguments."""

from dsa_jax.pallas_kernels.mosaic.attention import paged_attention
from dsa_jax.pallas_kernels.mosaic.block_logits import block_logits
from dsa_jax.pallas_kernels.mosaic.heads import prepare_heads
from dsa_jax.pallas_kernels.mosaic.row_scores import row_planes
from dsa_jax.pallas_kernels.mosaic.tile_scores import tile_scores
from dsa_jax.pallas_kernels.mosaic.top_k import top_k

__all__ = ["block_logits", "paged_attention", "prepare_heads", "row_planes", "tile_scores", "top_k"]

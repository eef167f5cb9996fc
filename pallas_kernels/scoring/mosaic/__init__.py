"""The Mosaic scoring kernels: one for rows that share their keys, and one for rows that do not."""

from dsa_jax.pallas_kernels.scoring.mosaic.per_row import per_row_scores
from dsa_jax.pallas_kernels.scoring.mosaic.shared_keys import shared_key_scores

__all__ = ["per_row_scores", "shared_key_scores"]

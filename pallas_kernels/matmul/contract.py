"""What every back end of the scaled FP8 matmul takes and returns."""

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from dsa_jax.pallas_kernels.common.dispatch import contract

GROUP_SIZE = 128  # Channels that share a scale, along N or along K.


@contract
class MatmulArgs:
    """The arguments of `scaled_matmul`, which returns `(x * x_scales) @ (weights * scales).T`.

    Each scale comes in at most one of two forms. A scale that varies along K multiplies the sum
    over its group of 128 channels, and one that does not multiplies the final sum. The groups'
    sums are added in float32.
    """

    x: Float[Array, "M K"]  # FP8 if it has scales.
    weights: Float[Array, "N K"]
    x_group_scales: Float[Array, "M K/128"] | None
    x_row_scales: Float[Array, " M"] | None
    weight_group_scales: Float[Array, "N/128 K/128"] | None
    weight_channel_scales: Float[Array, " N"] | None

    @property
    def weight_only(self) -> bool:
        """Whether the activations are unquantized, so that the weights are widened to match."""
        return self.x_group_scales is None and self.x_row_scales is None

    @property
    def out_dtype(self) -> DTypeLike:
        return self.x.dtype if self.weight_only else jnp.bfloat16

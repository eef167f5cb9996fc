"""One rank's share of a matrix in the model's own dtype."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from dsa_jax.pallas_kernels import grouped_matmul
from dsa_jax.pallas_kernels.common.arrays import PRECISION, take_layer
from dsa_jax.pallas_kernels.matmul import streamed_matmul, streams_faster
from dsa_jax.pallas_kernels.matmul.reference import swiglu


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DenseMatrix:
    """An `[outputs, inputs]` matrix, or those of several experts in a row.

    Attributes:
        layer: If set, `weights` has a first axis of layers, and this one's matrix is used.
    """

    weights: Float[Array, "*layers O I"]
    layer: Int[Array, ""] | None = None

    @property
    def array(self) -> Float[Array, "O I"]:
        return take_layer(self.weights, self.layer)

    def project(self, x: Float[Array, "*B I"], dtype: Any = None) -> Float[Array, "*B O"]:
        if dtype is None and self.layer is not None and streams_faster(x, self.weights):
            return streamed_matmul(x, self.weights, self.layer, gated=False)
        return project(x, self.array, dtype)

    def gated(self, x: Float[Array, "R I"]) -> Float[Array, "R O/2"]:
        """`silu(gate) * value`, where the outputs are a gate and then a value."""
        if self.layer is not None and streams_faster(x, self.weights):
            return streamed_matmul(x, self.weights, self.layer, gated=True)
        return swiglu(self.project(x))

    def grouped(
        self,
        x: Float[Array, "R I"],
        experts: int,
        tile_experts: Int[Array, " tiles"],
        rows: Int[Array, " slots"] | None = None,
        gated: bool = False,
    ) -> Float[Array, "slots _"]:
        """`grouped_matmul`, by the matrices of this many experts."""
        weights = by_expert(self.weights, experts)
        return grouped_matmul(x, weights, tile_experts, rows=rows, gated=gated, layer=self.layer)


def by_expert(x: Float[Array, "*layers rows I"], experts: int) -> Float[Array, "*layers E _ I"]:
    return x.reshape(*x.shape[:-2], experts, -1, x.shape[-1])


def project(
    x: Float[Array, "*B I"], matrix: Float[Array, "O I"], dtype: Any = None
) -> Float[Array, "*B O"]:
    """`x @ matrix.T` in `dtype`, or in the dtype of `x`. float32 gets its full precision."""
    precision = PRECISION if x.dtype == jnp.float32 else None
    return jnp.einsum("...i,oi->...o", x, matrix, precision=precision, preferred_element_type=dtype)

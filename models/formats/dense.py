"""Matrices in the model's own dtype."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from dsa_jax.models.formats.base import Matrix, WeightFormat, by_expert
from dsa_jax.pallas_kernels import grouped_matmul
from dsa_jax.pallas_kernels.common.arrays import PRECISION, pad_axis, round_up, take_layer
from dsa_jax.pallas_kernels.few_rows import Stacked
from dsa_jax.pallas_kernels.matmul import streamed_matmul, streams_faster
from dsa_jax.pallas_kernels.matmul.reference import swiglu
from dsa_jax.sharding.parameters import LogicalAxis, Parameter, Tensor


@dataclasses.dataclass(frozen=True)
class DenseFormat(WeightFormat):
    @property
    def label(self) -> str:
        return "the model's dtype"

    def parameter(
        self, tensors: tuple[Tensor, ...], axes: tuple[LogicalAxis, ...], dtype: Any, tp: int
    ) -> Parameter:
        return Parameter(tensors, axes, dtype, tp)

    def matrix(self, parameter: Parameter, arrays: Any, experts: int = 1) -> "DenseMatrix":
        return DenseMatrix(arrays)


DENSE = DenseFormat()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DenseMatrix(Matrix):
    """The one kind of matrix whose `project` takes several batch axes."""

    weights: Float[Array, "*layers O I"]
    layer: Int[Array, ""] | None = None

    @property
    def array(self) -> Float[Array, "O I"]:
        return take_layer(self.weights, self.layer)

    @property
    def by_layer(self) -> tuple[Float[Array, "layers O I"], Int[Array, " 1"]]:
        """The weights with an axis of layers, and this one's index, as kernels take them."""
        stacked: Any = self.stacked
        return stacked.values, stacked.layer

    @property
    def stacked(self) -> Stacked:
        return Stacked.of(self.weights, None, self.layer)

    def project(self, x: Float[Array, "*B I"], dtype: Any = None) -> Float[Array, "*B O"]:
        if self.layer is not None and streams_faster(x, self.weights):
            out = streamed_matmul(x, self.weights, self.layer, float32_result=dtype == jnp.float32)
            return out.astype(dtype or x.dtype)
        if self.weights.shape[-2] == 1:  # For a single output, XLA would widen a copy of x.
            out = project(x, pad_axis(self.array, 0, 8), dtype)
            return lax.optimization_barrier(out)[..., :1]
        if x.ndim != 2 or len(x) % 8 == 0:
            return project(x, self.array, dtype)
        # For a single row XLA would widen the weights, and without the barrier undo the padding.
        out = project(pad_axis(x, 0, round_up(len(x), 8)), self.array, dtype)
        return lax.optimization_barrier(out)[: len(x)]

    def gated(self, x: Float[Array, "R I"]) -> Float[Array, "R O/2"]:
        halves_fit = self.weights.shape[-2] % 16 == 0
        if self.layer is not None and halves_fit and streams_faster(x, self.weights):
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
        weights = by_expert(self.weights, experts)
        return grouped_matmul(x, weights, tile_experts, rows=rows, gated=gated, layer=self.layer)


def project(
    x: Float[Array, "*B I"], matrix: Float[Array, "O I"], dtype: Any = None
) -> Float[Array, "*B O"]:
    """`x @ matrix.T` in `dtype`, or in the dtype of `x`. float32 gets its full precision."""
    precision = PRECISION if x.dtype == jnp.float32 else None
    return jnp.einsum("...i,oi->...o", x, matrix, precision=precision, preferred_element_type=dtype)

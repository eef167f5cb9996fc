"""One rank's share of a matrix that stays in FP8, and the choice of arithmetic for its product."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from dsa_jax.models.layers.dense_matrix import by_expert
from dsa_jax.pallas_kernels import grouped_matmul, quantize_activations, scaled_matmul
from dsa_jax.pallas_kernels.common.arrays import take_layer
from dsa_jax.pallas_kernels.common.dispatch import has_fp8
from dsa_jax.pallas_kernels.matmul.reference import swiglu
from dsa_jax.sharding.fp8_parameters import Fp8Parameter, Scaled, Window
from dsa_jax.sharding.mesh import TP

# Up to here, reading the weights takes longer than the arithmetic, so W8A8 would gain nothing.
MAX_WEIGHT_ONLY_ROWS = 64


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Fp8Matrix:
    """Stands where a `DenseMatrix` does, and has its methods.

    It holds no tensor's name, so that blocks of one kind can share a stack.
    """

    weights: Scaled
    inputs: Window = dataclasses.field(metadata={"static": True})
    outputs: tuple[Window, ...] = dataclasses.field(metadata={"static": True})  # For each tensor.
    weight_only: bool = dataclasses.field(metadata={"static": True})
    layer: Int[Array, ""] | None = None

    @staticmethod
    def of(
        parameter: Fp8Parameter, weights: Scaled, weight_only: bool, experts: int = 1
    ) -> "Fp8Matrix":
        tensors = parameter.tensors[: len(parameter.tensors) // experts]
        outputs = tuple(parameter.window(tensor, 0) for tensor in tensors)
        return Fp8Matrix(weights, parameter.window(tensors[0], 1), outputs, weight_only)

    @property
    def array(self) -> Float[Array, "O I"]:
        """The scaled weights in float32, for a matrix whose inputs `tp` does not cut."""
        own = Scaled._make(take_layer(array, self.layer) for array in self.weights)
        return self._own_outputs(_widen(own).T[: self.inputs.size], gated=False).T

    def project(self, x: Float[Array, "R I"], dtype: None = None) -> Float[Array, "R O"]:
        return self._multiply(x, gated=False)

    def gated(self, x: Float[Array, "R I"]) -> Float[Array, "R O/2"]:
        return self._multiply(x, gated=True)

    def grouped(
        self,
        x: Float[Array, "R I"],
        experts: int,
        tile_experts: Int[Array, " tiles"],
        rows: Int[Array, " slots"] | None = None,
        gated: bool = False,
    ) -> Float[Array, "slots _"]:
        x, x_scales = self._activations(x, len(x if rows is None else rows) // len(tile_experts))
        values, scales = (by_expert(array, experts) for array in self.weights)
        out = grouped_matmul(
            x, values, tile_experts,
            scales=scales, x_scales=x_scales, rows=rows, gated=gated, layer=self.layer,
        )  # fmt: skip
        return self._own_outputs(out, gated)

    def _multiply(self, x: Float[Array, "R I"], gated: bool) -> Float[Array, "R _"]:
        x, x_scales = self._activations(x, len(x))
        if x.dtype == jnp.bfloat16 and len(x) > MAX_WEIGHT_ONLY_ROWS:
            # The weight-only kernel would widen the weights again for every 64 rows.
            own = Scaled._make(take_layer(array, self.layer) for array in self.weights)
            out = jnp.einsum("rk,nk->rn", x, _widen(own).astype(x.dtype))
            return self._own_outputs(swiglu(out) if gated else out, gated)
        out = scaled_matmul(x, *self.weights, x_scales=x_scales, gated=gated, layer=self.layer)
        return self._own_outputs(out, gated)

    def _own_outputs(self, out: Float[Array, "R held"], gated: bool) -> Float[Array, "R _"]:
        """Leaves out the channels of the held squares that are not this rank's."""
        windows = self.outputs[:1] if gated else self.outputs  # A gate's is its value's too.
        if all(window.size == window.held for window in windows):
            return out
        parts, first = [], 0
        for window in windows:
            parts.append(lax.dynamic_slice_in_dim(out, first + _own_start(window), window.size, 1))
            first += window.held
        return jnp.concatenate(parts, axis=1)

    def _activations(
        self, x: Float[Array, "R I"], tile_rows: int
    ) -> tuple[Float[Array, "R K"], Float[Array, "R _"] | None]:
        """The matmul's input, and its scales if it is rounded to FP8."""
        if self.inputs.size < self.inputs.held:
            zeros = jnp.zeros((len(x), self.inputs.held), x.dtype)
            x = lax.dynamic_update_slice_in_dim(zeros, x, _own_start(self.inputs), axis=1)
        has_few_rows = tile_rows <= MAX_WEIGHT_ONLY_ROWS
        if has_few_rows or x.dtype == jnp.float32 or self.weight_only or not has_fp8():
            return x, None
        # A row has one scale where the weights' rows have one, as in vLLM.
        values, scales = self.weights
        return quantize_activations(x, per_row=scales.shape == (*values.shape[:-1], 1))


def _own_start(window: Window) -> Int[Array, ""] | int:
    if len(set(window.starts)) == 1:
        return window.starts[0]
    return jnp.array(window.starts)[lax.axis_index(TP)]


def _widen(weights: Scaled) -> Float[Array, "N K"]:
    values, scales = weights
    blocks = values.reshape(len(scales), len(values) // len(scales), scales.shape[1], -1)
    return (blocks.astype(jnp.float32) * scales[:, None, :, None]).reshape(values.shape)

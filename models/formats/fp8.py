"""Matrices that stay in FP8, and the choice of arithmetic for their products."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from dsa_jax.models.formats.base import Matrix, by_expert
from dsa_jax.models.formats.quantized import QuantizedFormat, ReadPlain, Windows, own_layer
from dsa_jax.models.formats.w8a8 import W8A8
from dsa_jax.pallas_kernels import grouped_matmul, quantize_activations, scaled_matmul
from dsa_jax.pallas_kernels.activations.reference import round_to_fp8
from dsa_jax.pallas_kernels.common.arrays import FP8, cdiv
from dsa_jax.pallas_kernels.common.dispatch import has_fp8
from dsa_jax.pallas_kernels.few_rows import Stacked
from dsa_jax.pallas_kernels.matmul.contract import GROUP_SIZE
from dsa_jax.pallas_kernels.matmul.reference import swiglu
from dsa_jax.sharding.parameters import Index, pad_to
from dsa_jax.sharding.quantized_parameters import QuantizedParameter

# Up to here, reading the weights takes longer than the arithmetic, so W8A8 would gain nothing.
MAX_WEIGHT_ONLY_ROWS = 32
_MAX_STREAMED_ROWS = 64  # The weight-only kernel widens the weights again for every so many.


class Scaled(NamedTuple):
    """FP8 values, and the float32 scales that multiply them."""

    values: Float[Array, "O I"]
    scales: Float[Array, "O/128 I/128"] | Float[Array, "O 1"]


@dataclasses.dataclass(frozen=True)
class Fp8Format(QuantizedFormat):
    """The defaults are Qwen's format, which `quantization="fp8"` makes too."""

    per_channel: bool = False  # Each output channel has a scale, and not each square.
    weight_only: bool = False

    @property
    def label(self) -> str:
        return "FP8"

    def shapes(self, rows: int, columns: int, dtype: Any) -> Any:
        scales = (rows, 1) if self.per_channel else (rows // GROUP_SIZE, columns // GROUP_SIZE)
        return Scaled._make(
            map(jax.ShapeDtypeStruct, ((rows, columns), scales), (FP8, jnp.float32))
        )

    def round(self, read: ReadPlain, index: Index, width: int) -> Scaled:
        if not self.per_channel:
            return _quantize(read(index), (GROUP_SIZE, GROUP_SIZE))
        # A row's scale comes from all of the row, so that it is the same on every mesh.
        rows, columns = index
        values, scales = _quantize(read((rows, slice(0, width))), (1, width))
        return Scaled(values[:, columns], scales)

    def matrix(self, parameter: QuantizedParameter, arrays: Any, experts: int = 1) -> "Fp8Matrix":
        return Fp8Matrix(arrays, Windows.of(parameter, experts), self.weight_only)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Fp8Matrix(Matrix):
    weights: Scaled
    windows: Windows = dataclasses.field(metadata={"static": True})
    weight_only: bool = dataclasses.field(metadata={"static": True})
    layer: Int[Array, ""] | None = None

    @property
    def array(self) -> Float[Array, "O I"]:
        return self.windows.own_weights(_widen(own_layer(self.weights, self.layer)))

    @property
    def stacked(self) -> Stacked | None:
        return Stacked.of(*self.weights, self.layer) if self.windows.are_whole else None

    def w8a8(self, tile_rows: int, dtype: Any, experts: int | None = None) -> W8A8 | None:
        if not self._rounds(tile_rows, dtype) or self._is_per_channel or not self.windows.are_whole:
            return None
        values, scales = (x if experts is None else by_expert(x, experts) for x in self.weights)
        return W8A8(values, scales, self.layer)

    def project(self, x: Float[Array, "R I"], dtype: Any = None) -> Float[Array, "R O"]:
        return self._multiply(x, gated=False).astype(dtype or x.dtype)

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
        return self.windows.own_outputs(out, gated)

    def _multiply(self, x: Float[Array, "R I"], gated: bool) -> Float[Array, "R _"]:
        x, x_scales = self._activations(x, len(x))
        if x.dtype == jnp.bfloat16 and len(x) > _MAX_STREAMED_ROWS:
            wide = _widen(own_layer(self.weights, self.layer)).astype(x.dtype)
            out = jnp.einsum("rk,nk->rn", x, wide)
            return self.windows.own_outputs(swiglu(out) if gated else out, gated)
        out = scaled_matmul(x, *self.weights, x_scales=x_scales, gated=gated, layer=self.layer)
        return self.windows.own_outputs(out, gated)

    def _activations(
        self, x: Float[Array, "R I"], tile_rows: int
    ) -> tuple[Float[Array, "R K"], Float[Array, "R _"] | None]:
        """The matmul's input, and its scales if it is rounded to FP8."""
        x = self.windows.held_inputs(x)
        if not self._rounds(tile_rows, x.dtype):
            return x, None
        # A row has one scale where the weights' rows have one, as in vLLM.
        return quantize_activations(x, per_row=self._is_per_channel)

    def _rounds(self, tile_rows: int, dtype: Any) -> bool:
        has_many_rows = tile_rows > MAX_WEIGHT_ONLY_ROWS
        return has_many_rows and dtype != jnp.float32 and not self.weight_only and has_fp8()

    @property
    def _is_per_channel(self) -> bool:
        return self.weights.scales.shape == (*self.weights.values.shape[:-1], 1)


def _widen(weights: Scaled) -> Float[Array, "N K"]:
    values, scales = weights
    blocks = values.reshape(len(scales), len(values) // len(scales), scales.shape[1], -1)
    return (blocks.astype(jnp.float32) * scales[:, None, :, None]).reshape(values.shape)


@functools.partial(jax.jit, static_argnames="block")
def _quantize(matrix: Float[Array, "O I"], block: tuple[int, int]) -> Scaled:
    rows, columns = matrix.shape
    down, across = cdiv(rows, block[0]), cdiv(columns, block[1])
    padded = pad_to(matrix, (down * block[0], across * block[1]))
    blocks = padded.reshape(down, block[0], across, block[1]).astype(jnp.float32)
    values, scales = round_to_fp8(blocks, axis=(1, 3))
    return Scaled(values.reshape(padded.shape)[:rows, :columns], scales)

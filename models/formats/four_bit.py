"""Matrices that stay in four bits, as integers or as e2m1 floats."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, UInt8

from dsa_jax.models.formats.base import Matrix, by_expert
from dsa_jax.models.formats.quantized import QuantizedFormat, ReadPlain, Windows, own_layer
from dsa_jax.pallas_kernels import (
    FourBit,
    four_bit_matmul,
    grouped_matmul,
    pack_four_bit,
    unpack_four_bit,
)
from dsa_jax.pallas_kernels.common.arrays import FP8, FP8_MAX, MIN_ABSMAX, round_up
from dsa_jax.pallas_kernels.few_rows import Stacked
from dsa_jax.pallas_kernels.matmul.contract import GROUP_SIZE
from dsa_jax.pallas_kernels.matmul.four_bit import (
    E2M1,
    SCALE_DTYPES,
    STRIP,
    SYMMETRIC_ZERO,
    Kind,
)
from dsa_jax.sharding.parameters import Index, pad_to
from dsa_jax.sharding.quantized_parameters import QuantizedParameter

type _Groups = Float[Array, "N groups size"]


@dataclasses.dataclass(frozen=True)
class FourBitFormat(QuantizedFormat):
    """The defaults are what `quantization="int4"` makes."""

    kind: Kind = "int4"
    group_size: int = GROUP_SIZE
    has_zeros: bool = True  # Only integers can have zero points.

    @property
    def label(self) -> str:
        return self.kind if self.kind == "int4" else self.kind.upper()

    def shapes(self, rows: int, columns: int, dtype: Any) -> Any:
        shaped: Any = jax.ShapeDtypeStruct
        groups = rows // STRIP, STRIP * columns // self.group_size
        return FourBit(
            shaped((rows // STRIP, 2 * columns), jnp.int32),
            shaped(groups, dtype if self.kind == "int4" else jnp.uint8),
            shaped(groups, jnp.uint8) if self.has_zeros else None,
            shaped((rows, 1), jnp.float32) if self.kind == "nvfp4" else None,
            self.kind,
        )

    def round(self, read: ReadPlain, index: Index, width: int) -> FourBit:
        """Takes the nearest code, with each group's scale from its own extremes."""
        # A row's scale comes from all of the row, so that it is the same on every mesh.
        whole_rows = read((index[0], slice(0, width))) if self.kind == "nvfp4" else None
        return _round(read(index), whole_rows, self)

    def matrix(
        self, parameter: QuantizedParameter, arrays: Any, experts: int = 1
    ) -> "FourBitMatrix":
        return FourBitMatrix(arrays, Windows.of(parameter, experts))


MXFP4 = FourBitFormat("mxfp4", 32, has_zeros=False)
NVFP4 = FourBitFormat("nvfp4", 16, has_zeros=False)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FourBitMatrix(Matrix):
    weights: FourBit
    windows: Windows = dataclasses.field(metadata={"static": True})
    layer: Int[Array, ""] | None = None

    @property
    def array(self) -> Float[Array, "O I"]:
        return self.windows.own_weights(unpack_four_bit(own_layer(self.weights, self.layer)))

    @property
    def stacked(self) -> Stacked | None:
        return Stacked.of(self.weights, None, self.layer) if self.windows.are_whole else None

    def project(self, x: Float[Array, "R I"], dtype: Any = None) -> Float[Array, "R O"]:
        out = four_bit_matmul(self.windows.held_inputs(x), self.weights, layer=self.layer)
        return self.windows.own_outputs(out).astype(dtype or x.dtype)

    def gated(self, x: Float[Array, "R I"]) -> Float[Array, "R O/2"]:
        x = self.windows.held_inputs(x)
        out = four_bit_matmul(x, self.weights, gated=True, layer=self.layer)
        return self.windows.own_outputs(out, gated=True)

    def grouped(
        self,
        x: Float[Array, "R I"],
        experts: int,
        tile_experts: Int[Array, " tiles"],
        rows: Int[Array, " slots"] | None = None,
        gated: bool = False,
    ) -> Float[Array, "slots _"]:
        x, weights = self.windows.held_inputs(x), self.weights.map(lambda x: by_expert(x, experts))
        out = grouped_matmul(x, weights, tile_experts, rows=rows, gated=gated, layer=self.layer)
        return self.windows.own_outputs(out, gated)


@functools.partial(jax.jit, static_argnames="held")
def _round(
    matrix: Float[Array, "O I"], whole_rows: Float[Array, "O width"] | None, held: FourBitFormat
) -> FourBit:
    shape = round_up(len(matrix), STRIP), round_up(matrix.shape[1], held.group_size)
    groups = pad_to(matrix, shape).astype(jnp.float32).reshape(shape[0], -1, held.group_size)
    zeros = channel_scales = None
    if held.kind == "int4":
        codes, scales, zeros = _round_to_integers(groups, held.has_zeros, matrix.dtype)
    elif whole_rows is None:  # MXFP4 takes the least power of two that clips nothing.
        peaks = jnp.maximum(jnp.abs(groups).max(-1), MIN_ABSMAX) / E2M1[-1]
        exponents = (lax.bitcast_convert_type(peaks, jnp.int32) + 0x7FFFFF) >> 23
        scales = exponents.astype(jnp.uint8).view(SCALE_DTYPES["mxfp4"])
        codes = _round_to_e2m1(groups, scales)
    else:
        peaks = pad_to(jnp.abs(whole_rows).max(1).astype(jnp.float32), shape[:1])
        channel_scales = jnp.maximum(peaks, MIN_ABSMAX) / (E2M1[-1] * FP8_MAX)
        groups /= channel_scales[:, None, None]
        scales = _rounded(jnp.minimum(jnp.abs(groups).max(-1) / E2M1[-1], FP8_MAX), FP8)
        codes = _round_to_e2m1(groups, scales)
    return pack_four_bit(codes.reshape(shape), scales, zeros=zeros, channel_scales=channel_scales)


def _round_to_integers(
    groups: _Groups, has_zeros: bool, dtype: Any
) -> tuple[
    UInt8[Array, "N groups size"], Float[Array, "N groups"], UInt8[Array, "N groups"] | None
]:
    """The codes, scales and zero points. A weight of 0 stays exact."""
    low, high = jnp.minimum(groups.min(-1), 0), jnp.maximum(groups.max(-1), 0)
    span = high - low if has_zeros else 2 * jnp.maximum(high, -low)
    scales = _rounded(jnp.maximum(span, MIN_ABSMAX) / 15, dtype)
    zeros = (
        jnp.round(-low / scales).clip(0, 15) if has_zeros else jnp.full_like(low, SYMMETRIC_ZERO)
    )
    codes = (jnp.round(groups / scales[..., None]) + zeros[..., None]).clip(0, 15)
    return codes.astype(jnp.uint8), scales, zeros.astype(jnp.uint8) if has_zeros else None


def _round_to_e2m1(
    groups: _Groups, scales: Float[Array, "N groups"]
) -> UInt8[Array, "N groups size"]:
    steps = scales.astype(jnp.float32)[..., None]
    midpoints = (np.array(E2M1[1:]) + E2M1[:-1]) / 2
    magnitudes = sum((jnp.abs(groups) > float(x) * steps).astype(jnp.uint8) for x in midpoints)
    return magnitudes + 8 * (groups < 0).astype(jnp.uint8)


def _rounded(scales: Float[Array, "N groups"], dtype: Any) -> Float[Array, "N groups"]:
    # On a GPU, XLA would cancel this cast against the next one, and so fit codes to other scales.
    return lax.optimization_barrier(scales.astype(dtype))

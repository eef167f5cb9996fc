"""The activations' rounding in Triton. A program takes one group of 128 channels in a few rows."""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from dsa_jax.pallas_kernels.activations.contract import MIN_MAGNITUDE, QuantizeArgs, Quantized
from dsa_jax.pallas_kernels.common.arrays import FP8, FP8_MAX, cdiv
from dsa_jax.pallas_kernels.common.dispatch import Card
from dsa_jax.pallas_kernels.common.triton import Grid, launch
from dsa_jax.pallas_kernels.matmul.contract import GROUP_SIZE

_ROWS = 32


def quantize(args: QuantizeArgs, card: Card) -> Quantized:
    rows, width = args.x.shape
    groups = width // GROUP_SIZE
    values, scales = launch(
        dsa_quantize,
        Grid(card, cdiv(rows, _ROWS) * groups),
        [
            jax.ShapeDtypeStruct((rows, width), FP8),
            jax.ShapeDtypeStruct((groups, rows), jnp.float32),
        ],
        x=args.x, rows=rows, K=width, ROWS=_ROWS, GROUP=GROUP_SIZE, LEAST=MIN_MAGNITUDE,
        LARGEST=float(FP8_MAX),
    )  # fmt: skip
    return values, scales


@triton.jit
def dsa_quantize(
    x: tl.tensor, rows: tl.tensor, values: tl.tensor, scales: tl.tensor, K: tl.constexpr,
    ROWS: tl.constexpr, GROUP: tl.constexpr, LEAST: tl.constexpr, LARGEST: tl.constexpr,
) -> None:  # fmt: skip
    group = tl.program_id(0) % (K // GROUP)
    out_row = tl.program_id(0) // (K // GROUP) * ROWS + tl.arange(0, ROWS)
    row = tl.minimum(out_row, rows - 1).to(tl.int64)
    channel = group * GROUP + tl.arange(0, GROUP)
    wide = tl.load(x + row[:, None] * K + channel).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(wide), 1), LEAST) / LARGEST
    rounded = (wide * (1 / scale)[:, None]).to(values.dtype.element_ty)
    tl.store(values + row[:, None] * K + channel, rounded, (out_row < rows)[:, None])
    tl.store(scales + group * rows + row, scale, out_row < rows)

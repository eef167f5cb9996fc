"""Turns the per-row kernel's logits into their softmax mass, and reads only the live columns.

One launch finds the log-sum-exp of each head's *pieces* of 128 columns, which XLA merges. The other
sums the heads' probabilities.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from dsa_jax.pallas_kernels.common.arrays import MIN_LOGIT, cdiv
from dsa_jax.pallas_kernels.common.dispatch import Card
from dsa_jax.pallas_kernels.common.mosaic.intrinsics import Intrinsics
from dsa_jax.pallas_kernels.common.mosaic.launch import (
    PER_ROW,
    WGMMA_ROWS,
    Ref,
    full,
    iota,
    launch,
    per_row,
)

PIECE = 128
_CTAS_PER_SM = 8  # Over all rows. Each loops over its share of a row's live columns.


def live_softmax_mass(
    logits: Float[Array, "R H C"], live: Int[Array, " R"], fill: bool, card: Card
) -> Float[Array, "R C"]:
    """`softmax_mass` over each row's first `live` columns. C is a multiple of `PIECE`.

    Pieces without a live column may hold anything. They give -inf only with `fill`.
    """
    pieces = cdiv(jnp.clip(live, 0, logits.shape[2]), PIECE)
    by_piece = _piece_normalisers(logits, pieces, card)
    is_live = jnp.arange(by_piece.shape[2]) < pieces[:, None, None]
    normalisers = jax.nn.logsumexp(jnp.where(is_live, by_piece, MIN_LOGIT), axis=2)
    return _sum_heads(logits, normalisers, pieces, fill, card)


def _ctas_per_row(rows: int, jobs: int, card: Card) -> int:
    """A live row among padded ones must still fill the GPU."""
    return min(jobs, max(_CTAS_PER_SM * card.sm_count // rows, 2 * card.sm_count))


def _piece_normalisers(
    logits: Float[Array, "R H C"], pieces: Int[Array, " R"], card: Card
) -> Float[Array, "R H C/128"]:
    rows, heads, columns = logits.shape
    width, ops = columns // PIECE, Intrinsics(card.interpreted)
    ctas = _ctas_per_row(rows, cdiv(width * heads, WGMMA_ROWS), card)

    def body(logits: Ref, pieces: Ref, out: Ref) -> None:
        row, cta = lax.div(lax.axis_index("work"), ctas), lax.rem(lax.axis_index("work"), ctas)
        pairs = pieces[row] * heads

        @pl.loop(cta * WGMMA_ROWS, pairs, step=ctas * WGMMA_ROWS)
        def _(first: Int[Array, ""]) -> None:
            pair = first + iota(WGMMA_ROWS, PER_ROW)
            own = jnp.minimum(pair, pairs - 1)
            index = (row * heads + lax.rem(own, heads)) * width + lax.div(own, heads)
            x = ops.gather_rows(logits, index)
            largest = jnp.maximum(x.max(axis=1), MIN_LOGIT)
            total = jnp.exp(x - per_row(largest, x)).sum(axis=1)
            normaliser = largest + jnp.log(jnp.maximum(total, 1e-30))
            ops.scatter(out, jnp.where(pair < pairs, index, -1), normaliser)

    out_type = jax.ShapeDtypeStruct((rows * heads * width,), jnp.float32)
    kernel = launch(body, "dsa_row_normaliser", card, {"work": rows * ctas}, out_type=out_type)
    return kernel(logits.reshape(-1, PIECE), pieces).reshape(rows, heads, width)


def _sum_heads(
    logits: Float[Array, "R H C"],
    normalisers: Float[Array, "R H"],
    pieces: Int[Array, " R"],
    fill: bool,
    card: Card,
) -> Float[Array, "R C"]:
    rows, heads, columns = logits.shape
    ctas = _ctas_per_row(rows, columns // PIECE, card)
    per_thread = plgpu.Layout.WG_STRIDED((PIECE,), vec_size=1)

    def body(logits: Ref, normalisers: Ref, pieces: Ref, out: Ref) -> None:
        row, cta = lax.div(lax.axis_index("work"), ctas), lax.rem(lax.axis_index("work"), ctas)

        @pl.loop(cta, pieces[row], step=ctas)
        def _(piece: Int[Array, ""]) -> None:
            own = pl.ds(piece * PIECE, PIECE)
            # All loads come before the arithmetic, so that they are in flight together.
            by_head = [
                plgpu.load(logits.at[row, head, own], layout=per_thread, optimized=False)
                for head in range(heads)
            ]
            shares = (jnp.exp(x - normalisers[row, head]) for head, x in enumerate(by_head))
            total = functools.reduce(jnp.add, shares)
            out[row, own] = jnp.where(by_head[0] == -jnp.inf, -jnp.inf, total)

        if fill:

            @pl.loop(pieces[row] + cta, columns // PIECE, step=ctas)
            def _(piece: Int[Array, ""]) -> None:
                out[row, pl.ds(piece * PIECE, PIECE)] = full(PIECE, -jnp.inf, per_thread)

    out_type = jax.ShapeDtypeStruct((rows, columns), jnp.float32)
    kernel = launch(body, "dsa_row_mass", card, {"work": rows * ctas}, out_type=out_type)
    return kernel(logits, normalisers, pieces)

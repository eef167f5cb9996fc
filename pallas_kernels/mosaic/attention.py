"""Flash attention over pages: one kernel for few rows a page table, and one for many.

Both put the (row, head) pairs that share a KV head along wgmma's 64 rows.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from dsa_jax.pallas_kernels.common.arrays import cdiv
from dsa_jax.pallas_kernels.common.dispatch import Card
from dsa_jax.pallas_kernels.mosaic.intrinsics import Intrinsics
from dsa_jax.pallas_kernels.mosaic.launch import (
    LOG2_E,
    MATRIX,
    ROWS,
    WGMMA_ROWS,
    Ref,
    dot_rows,
    down,
    iota,
    launch,
    operand_buffer,
)
from dsa_jax.pallas_kernels.mosaic.softmax import FLOOR, merge_splits


class Softmax(NamedTuple):
    """A running softmax, in base 2."""

    peak: Float[Array, " 64"]
    total: Float[Array, " 64"]
    weighted: Float[Array, "64 D"]

    @staticmethod
    def empty(head_dim: int) -> "Softmax":
        return Softmax(
            plgpu.layout_cast(jnp.full(WGMMA_ROWS, FLOOR, jnp.float32), ROWS),
            plgpu.layout_cast(jnp.zeros(WGMMA_ROWS, jnp.float32), ROWS),
            plgpu.layout_cast(jnp.zeros((WGMMA_ROWS, head_dim), jnp.float32), MATRIX),
        )

    def weigh(self, dots: Float[Array, "64 N"]) -> tuple["Softmax", Float[Array, "64 N"]]:
        """The state rescaled for more keys, and those keys' weights."""
        scale = LOG2_E / math.sqrt(self.weighted.shape[1])
        peak = jnp.maximum(self.peak, dots.max(axis=1) * scale)
        decay = jnp.exp2(self.peak - peak)
        weights = jnp.exp2(dots * scale - down(peak, dots))
        total = self.total * decay + weights.sum(axis=1)
        weighted = self.weighted * down(decay, self.weighted)
        return Softmax(peak, total, weighted), weights.astype(jnp.bfloat16)

    def add(self, weights: Float[Array, "64 N"], values: Ref, ops: Intrinsics) -> "Softmax":
        return self._replace(weighted=ops.add_product(self.weighted, weights, values))

    def mean(self) -> Float[Array, "64 D"]:
        return self.weighted * down(1 / jnp.maximum(self.total, 1e-30), self.weighted)


def _mask(
    dots: Float[Array, "64 N"], end: Int[Array, " 64"], start: Int[Array, " 64"] | None = None
) -> Float[Array, "64 N"]:
    columns = plgpu.broadcasted_iota(jnp.int32, dots.shape, 1, layout=MATRIX)
    visible = columns < down(end, dots)
    if start is not None:
        visible &= columns >= down(start, dots)
    return jnp.where(visible, dots, -jnp.inf)


@dataclasses.dataclass(frozen=True)
class _Heads:
    span_rows: int
    heads: int
    kv_heads: int

    @property
    def pairs(self) -> int:
        return self.span_rows * self.heads // self.kv_heads

    def locate(self, span: Array, kv_head: Array, tile: Array) -> tuple[Array, Array]:
        """For a tile's 64 pairs: the row, and the vector in q (-1 for padding)."""
        group = self.heads // self.kv_heads
        pair = tile * WGMMA_ROWS + iota(WGMMA_ROWS, ROWS)
        row = span * self.span_rows + lax.div(pair, group)
        vector = row * self.heads + kv_head * group + lax.rem(pair, group)
        return row, jnp.where(pair < self.pairs, vector, -1)


@functools.partial(jax.jit, static_argnames="card")
def paged_attention(
    q: Float[Array, "R H D"],
    key_pages: Float[Array, "pages P G D"],
    value_pages: Float[Array, "pages P G D"],
    page_table: Int[Array, "S W"],
    starts: Int[Array, " R"] | None,
    lengths: Int[Array, " R"],
    card: Card,
) -> Float[Array, "R H D"]:
    _, page_size, kv_heads, _ = key_pages.shape
    heads = _Heads(len(q) // len(page_table), q.shape[1], kv_heads)
    lengths = jnp.clip(lengths, 0, page_table.shape[1] * page_size)
    # With few spans, only the kernel that splits the keys fills the card.
    blocks = len(page_table) * kv_heads * cdiv(heads.pairs, 2 * WGMMA_ROWS)
    shared = heads.pairs > WGMMA_ROWS and 4 * blocks >= card.sm_count
    operands = q, key_pages, value_pages, page_table
    if shared and page_size % 8 == 0 and starts is None:
        return _shared_keys(*operands, lengths, heads, card).reshape(q.shape)
    starts = None if starts is None else jnp.clip(starts, 0, lengths)
    return _gathered_keys(*operands, starts, lengths, heads, card).reshape(q.shape)


def _gathered_keys(
    q: Float[Array, "R H D"],
    key_pages: Float[Array, "pages P G D"],
    value_pages: Float[Array, "pages P G D"],
    page_table: Int[Array, "S W"],
    starts: Int[Array, " R"] | None,
    lengths: Int[Array, " R"],
    heads: _Heads,
    card: Card,
) -> Float[Array, "RH D"]:
    """Bound by memory: a warpgroup gathers keys one by one, and long rows are split over SMs."""
    pages, page_size, kv_heads, head_dim = key_pages.shape
    spans, table_width = page_table.shape
    vectors, tiles = len(q) * heads.heads, cdiv(heads.pairs, WGMMA_ROWS)
    stages, step_keys = 2, 64
    # Many spans of several rows are a prompt's tiles. One KV head of their keys fits in L2.
    head_by_head = heads.span_rows > 1 and spans * kv_heads > 4 * card.sm_count
    most_splits = min(cdiv(table_width * page_size, 2 * step_keys), 64)
    splits = max(1, min(2 * card.sm_count // (spans * kv_heads * tiles), most_splits))
    ops = Intrinsics(card.interpreted)

    def body(
        q: Ref, keys: Ref, values: Ref, table: Ref, lengths: Ref, longest: Ref,
        window: list[Ref],
        out: Ref, log_total: Ref, q_buffer: Ref, key_buffer: Ref, value_buffer: Ref,
    ) -> None:  # fmt: skip
        split, work = lax.axis_index("split"), lax.axis_index("work")
        kv_head, rest = lax.rem(work, kv_heads), lax.div(work, kv_heads)
        if head_by_head:
            kv_head, rest = lax.div(work, spans * tiles), lax.rem(work, spans * tiles)
        span, tile = lax.div(rest, tiles), lax.rem(rest, tiles)
        row, vector = heads.locate(span, kv_head, tile)
        ops.copy_rows(q, vector, q_buffer)
        visible = ops.take(lengths, row, ROWS)
        start, origin = (ops.take(window[0], row, ROWS), window[1][span]) if window else (None, 0)
        share = (
            lax.div(longest[span] - origin + (splits * step_keys - 1), splits * step_keys)
            * step_keys
        )
        first = origin + split * share
        last = jnp.minimum(first + share, longest[span])

        def positions(step: Array | int) -> Int[Array, " N"]:
            return first + step * step_keys + iota(step_keys, ROWS)

        def look_up(step: Array | int) -> Int[Array, " N"]:
            return ops.take(table.at[span], lax.div(positions(step), page_size), ROWS)

        def fetch(step: Array | int, page: Int[Array, " N"]) -> None:
            position = positions(step)
            slot = jnp.clip(page, 0, pages - 1) * page_size + lax.rem(position, page_size)
            source = jnp.where(position < last, slot * kv_heads + kv_head, -1)
            stage = lax.rem(step, stages)
            ops.copy_rows(keys, source, key_buffer.at[stage])
            ops.copy_rows(values, source, value_buffer.at[stage])
            ops.end_group()

        ahead = [look_up(step) for step in range(stages)]
        for step in range(stages - 1):
            fetch(step, ahead[step])

        def attend(step: Array, carry: tuple[Softmax, Array]) -> tuple[Softmax, Array]:
            softmax, page = carry
            ops.wait_groups(stages - 2)
            fetch(step + stages - 1, page)
            page = look_up(step + stages)
            stage = lax.rem(step, stages)
            dots = dot_rows(q_buffer, key_buffer.at[stage])
            offset = first + step * step_keys
            dots = _mask(dots, visible - offset, None if start is None else start - offset)
            softmax, weights = softmax.weigh(dots)
            return softmax.add(weights, value_buffer.at[stage], ops), page

        steps = lax.div(jnp.maximum(last - first, 0) + (step_keys - 1), step_keys)
        softmax, _ = lax.fori_loop(0, steps, attend, (Softmax.empty(head_dim), ahead[-1]))
        ops.wait_groups(0)
        ops.put_rows(out.at[split], vector, softmax.mean().astype(out.dtype))
        logs = softmax.peak + jnp.log2(jnp.maximum(softmax.total, 1e-30))
        ops.put(log_total.at[split], vector, logs)

    means, logs = launch(
        body,
        "dsa_gathered_attention",
        card,
        {"split": splits, "work": spans * tiles * kv_heads},
        out_type=[
            jax.ShapeDtypeStruct(
                (splits, vectors, head_dim), jnp.float32 if splits > 1 else q.dtype
            ),
            jax.ShapeDtypeStruct((splits, vectors), jnp.float32),
        ],
        scratch_types=[
            operand_buffer((WGMMA_ROWS, head_dim), q.dtype),
            *[operand_buffer((stages, step_keys, head_dim), q.dtype)] * 2,
        ],
    )(
        *(x.reshape(-1, head_dim) for x in (q, key_pages, value_pages)),
        page_table,
        lengths,
        lengths.reshape(spans, -1).max(1),
        [] if starts is None else [starts, starts.reshape(spans, -1).min(1)],
    )
    return means[0] if splits == 1 else merge_splits(means, logs, q.dtype, card)


def _shared_keys(
    q: Float[Array, "R H D"],
    key_pages: Float[Array, "pages P G D"],
    value_pages: Float[Array, "pages P G D"],
    page_table: Int[Array, "S W"],
    lengths: Int[Array, " R"],
    heads: _Heads,
    card: Card,
) -> Float[Array, "RH D"]:
    """Bound by arithmetic: one warpgroup copies pages, and two attend to each."""
    pages, page_size, kv_heads, head_dim = key_pages.shape
    spans, table_width = page_table.shape
    stages, step_keys = 2, 128 if head_dim <= 128 else 64
    piece = math.gcd(page_size, step_keys)
    tiles = cdiv(heads.pairs, 2 * WGMMA_ROWS)
    ops = Intrinsics(card.interpreted)

    def body(
        q: Ref, keys: Ref, values: Ref, table: Ref, lengths: Ref, bounds: Ref, out: Ref,
        q_buffer: Ref, key_buffer: Ref, value_buffer: Ref,
        keys_ready: Ref, values_ready: Ref, keys_used: Ref, values_used: Ref,
    ) -> None:  # fmt: skip
        kv_head, work, role = (lax.axis_index(name) for name in ("kv_head", "work", "role"))
        span = spans - 1 - lax.div(work, tiles)  # The longest first, to end evenly.
        steps = lax.div(bounds[1, span] + (step_keys - 1), step_keys)

        @pl.when(role == 2)
        def _copy() -> None:
            plgpu.set_max_registers(40, action="decrease")

            @pl.loop(0, steps + stages)
            def _(step: Array) -> None:
                stage, slots = lax.rem(step, stages), []
                for offset in range(0, step_keys, piece):
                    position = jnp.minimum(
                        step * step_keys + offset, table_width * page_size - piece
                    )
                    page = jnp.clip(table[span, lax.div(position, page_size)], 0, pages - 1)
                    slots.append(page * page_size + lax.rem(position, page_size))

                def refill(source: Ref, buffer: Ref, ready: Ref, used: Ref) -> None:
                    pl.when(step >= stages)(lambda: plgpu.barrier_wait(used.at[stage]))

                    @pl.when(step < steps)
                    def _() -> None:
                        for i, slot in enumerate(slots):
                            plgpu.copy_gmem_to_smem(
                                source.at[pl.ds(pl.multiple_of(slot, 8), piece), kv_head],
                                buffer.at[stage, pl.ds(i * piece, piece)],
                                ready.at[stage],
                            )

                refill(keys, key_buffer, keys_ready, keys_used)
                refill(values, value_buffer, values_ready, values_used)

        @pl.when(role < 2)
        def _attend() -> None:
            plgpu.set_max_registers(232, action="increase")
            row, vector = heads.locate(span, kv_head, 2 * lax.rem(work, tiles) + role)
            ops.copy_rows(q, vector, q_buffer.at[role])
            ops.end_group()
            visible = ops.take(lengths, row, ROWS)
            ops.wait_groups(0)

            def attend(step: Array, softmax: Softmax, masked: bool) -> Softmax:
                stage = lax.rem(step, stages)
                plgpu.barrier_wait(keys_ready.at[stage])
                dots = dot_rows(q_buffer.at[role], key_buffer.at[stage])
                plgpu.barrier_arrive(keys_used.at[stage])
                if masked:
                    dots = _mask(dots, visible - step * step_keys)
                softmax, weights = softmax.weigh(dots)
                plgpu.barrier_wait(values_ready.at[stage])
                softmax = softmax.add(weights, value_buffer.at[stage], ops)
                plgpu.barrier_arrive(values_used.at[stage])
                return softmax

            whole = lax.div(bounds[0, span], step_keys)
            softmax = Softmax.empty(head_dim)
            softmax = lax.fori_loop(0, whole, functools.partial(attend, masked=False), softmax)
            softmax = lax.fori_loop(whole, steps, functools.partial(attend, masked=True), softmax)
            ops.put_rows(out, vector, softmax.mean().astype(out.dtype))

    by_span = lengths.reshape(spans, -1)
    return launch(
        body,
        "dsa_shared_attention",
        card,
        {"kv_head": kv_heads, "work": spans * tiles},
        num_threads=3,
        thread_name="role",
        out_type=jax.ShapeDtypeStruct((len(q) * heads.heads, head_dim), q.dtype),
        scratch_types=[
            operand_buffer((2, WGMMA_ROWS, head_dim), q.dtype),
            *[operand_buffer((stages, step_keys, head_dim), q.dtype)] * 2,
            *[plgpu.Barrier(num_arrivals=step_keys // piece, num_barriers=stages)] * 2,
            *[plgpu.Barrier(num_arrivals=2, num_barriers=stages)] * 2,
        ],
    )(
        q.reshape(-1, head_dim),
        *(x.reshape(-1, kv_heads, head_dim) for x in (key_pages, value_pages)),
        page_table,
        lengths,
        jnp.stack([by_span.min(1), by_span.max(1)]),
    )

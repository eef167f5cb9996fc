"""Each query's softmax within each *chunk* of 32 blocks, for tiles that read the same keys.

A warpgroup keeps one KV head's keys of a chunk in shared memory, and streams queries past them. The
keys are ordered so that a block's maximum never leaves a thread. An SM runs up to four warpgroups
that share nothing, so that one multiplies while the others reduce.

Adjacent lists that are equal, as those of one request are, form a *run* and load their keys once.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int, Shaped

from dsa_jax.pallas_kernels.common.arrays import (
    BLOCK_SIZE,
    LOG2_E,
    MIN_LOGIT,
    cdiv,
    pad_axis,
    round_up,
)
from dsa_jax.pallas_kernels.common.dispatch import Card
from dsa_jax.pallas_kernels.common.mosaic.intrinsics import Intrinsics
from dsa_jax.pallas_kernels.common.mosaic.launch import (
    MATRIX,
    PER_COLUMN,
    PER_ROW,
    WGMMA_ROWS,
    Ref,
    drop_none,
    iota,
    launch,
    matmul_nt,
    operand_buffer,
    per_column,
    per_row,
)
from dsa_jax.pallas_kernels.tiles.contract import QUERY_STEP, BlockMassArgs
from dsa_jax.pallas_kernels.tiles.mosaic.packed_rows import COLUMNS, store_rows

CHUNK_BLOCKS = COLUMNS
_CHUNK_KEYS = CHUNK_BLOCKS * BLOCK_SIZE
_PRODUCT_KEYS = 128  # In one wgmma. With more, four warpgroups would not have enough registers.
_STAGES = 2
_MAX_WARPGROUPS = 4

type _Index = Int[Array, ""]
type ByBlock = Float[Array, "64 32"]  # A value for each of 64 rows and each of a chunk's blocks.


class ChunkSoftmax(NamedTuple):
    """The results for C chunks. Those of a chunk in which a list scores nothing are arbitrary.

    N is padded, and the tiles take turns in it: query n belongs to tile `n % T`.
    """

    probs: Float[Array, "S*C*G*N 32"]  # For `packed_rows.load_rows`.
    lse: Float[Array, "S C G N"]  # In base 2.


def mask_blocks(x: ByBlock, counts: Int[Array, " 64"]) -> ByBlock:
    """Sets all but each row's first `counts` blocks to -inf."""
    blocks = plgpu.broadcasted_iota(jnp.int32, x.shape, 1, layout=MATRIX)
    return jnp.where(blocks < per_row(counts, x), x, -jnp.inf)


def chunk_softmax(args: BlockMassArgs, card: Card) -> ChunkSoftmax:
    lists, kv_heads, queries, head_dim = args.q.shape
    tiles, chunks = args.counts.shape[1], cdiv(args.blocks.shape[1], CHUNK_BLOCKS)
    padded_queries = round_up(queries, QUERY_STEP)
    warpgroup_bytes = (_CHUNK_KEYS + _STAGES * QUERY_STEP) * head_dim * args.q.dtype.itemsize + 1024
    warpgroups = min(card.shared_memory // warpgroup_bytes, _MAX_WARPGROUPS)
    workers = warpgroups * card.sm_count
    ops = Intrinsics(card.interpreted)

    def body(refs: dict[str, Ref], probs: Ref, lse: Ref, buffers: list[Ref], q_full: Ref) -> None:
        warpgroup = lax.axis_index("warpgroup")
        worker = warpgroup * card.sm_count + lax.axis_index("sm")
        q_smem, key_smem, scale_smem = (buffer.at[warpgroup] for buffer in buffers)

        @pl.loop(0, lax.div(chunks * kv_heads - worker + (workers - 1), workers))
        def _(turn: _Index) -> None:
            work = worker + turn * workers
            _Chunk(
                ops, refs, probs, lse, q_smem, key_smem, scale_smem, q_full,
                first_barrier=warpgroup * _STAGES, chunk=lax.div(work, kv_heads),
                kv_head=lax.rem(work, kv_heads), shape=(lists, chunks, kv_heads, padded_queries),
            ).score()  # fmt: skip

    def in_turns(x: Shaped[Array, "S G N ..."]) -> Shaped[Array, "G S*N ..."]:
        by_tile = x.reshape(*x.shape[:2], tiles, -1, *x.shape[3:])
        x = pad_axis(by_tile.swapaxes(2, 3).reshape(x.shape), 2, padded_queries).swapaxes(0, 1)
        return x.reshape(len(x), -1, *x.shape[3:])

    rows = lists * chunks * kv_heads * padded_queries
    kernel = launch(
        body,
        "dsa_chunk_scores",
        card,
        {"sm": card.sm_count},
        num_threads=warpgroups,
        thread_name="warpgroup",
        out_type=[
            jax.ShapeDtypeStruct((rows, CHUNK_BLOCKS), jnp.bfloat16),
            jax.ShapeDtypeStruct((rows,), jnp.float32),
        ],
        scratch_types=[
            [
                operand_buffer((warpgroups, _STAGES, QUERY_STEP, head_dim), args.q.dtype),
                operand_buffer((warpgroups, _CHUNK_KEYS, head_dim), args.q.dtype),
                plgpu.SMEM((warpgroups, WGMMA_ROWS), jnp.float32),
            ],
            plgpu.Barrier(num_barriers=warpgroups * _STAGES),
        ],
    )
    run = (args.blocks != jnp.roll(args.blocks, 1, axis=0)).any(1).cumsum()
    operands = {
        "q": in_turns(args.q).reshape(kv_heads, -1, QUERY_STEP, head_dim),
        "weights": in_turns(args.weights * LOG2_E),
        "counts": in_turns(args.counts.repeat(queries // tiles, axis=1)[:, None])[0],
        "keys": args.key_pages.reshape(-1, head_dim),
        "scales": None if args.key_scales is None else args.key_scales.reshape(-1),
        "blocks": args.blocks,
        # For each list, where its run ends, and the most blocks that a tile of that run scores.
        "run_ends": (run <= run[:, None]).sum(1),
        "run_counts": jnp.where(run == run[:, None], args.counts.max(1), 0).max(1),
    }
    probs, lse = kernel(drop_none(operands))
    return ChunkSoftmax(probs, lse.reshape(lists, chunks, kv_heads, padded_queries))


@dataclasses.dataclass(frozen=True)
class _Chunk:
    """A warpgroup's work on one chunk and KV head. A *step* is 64 of all the lists' queries."""

    ops: Intrinsics
    refs: dict[str, Ref]
    probs: Ref
    lse: Ref
    q_smem: Ref
    key_smem: Ref
    scale_smem: Ref
    q_full: Ref
    first_barrier: _Index
    chunk: _Index
    kv_head: _Index
    shape: tuple[int, int, int, int]  # Of `ChunkSoftmax.lse`.

    @property
    def _first_block(self) -> _Index:
        return self.chunk * CHUNK_BLOCKS

    @property
    def _list_steps(self) -> int:
        return self.shape[3] // QUERY_STEP

    def score(self) -> None:
        def next_run(list_id: _Index) -> _Index:
            end = self.refs["run_ends"][list_id]
            is_scored = self._first_block < self.refs["run_counts"][list_id]
            pl.when(is_scored)(lambda: self._score_run(list_id, end))
            return end

        lax.while_loop(lambda list_id: list_id < self.shape[0], next_run, jnp.int32(0))

    def _score_run(self, first_list: _Index, end_list: _Index) -> None:
        first, end = first_list * self._list_steps, end_list * self._list_steps

        def copy_queries(step: _Index) -> None:
            stage = lax.rem(step, _STAGES)
            source, full = self.refs["q"].at[self.kv_head, step], self._barrier(stage)
            pl.when(step < end)(
                lambda: plgpu.copy_gmem_to_smem(source, self.q_smem.at[stage], full)
            )

        # A copy also syncs the warpgroup, so no warp still reads the keys that are replaced next.
        for ahead in range(_STAGES):
            copy_queries(first + ahead)
        scales = self._load_keys(first_list)

        @pl.loop(first, end)
        def _(step: _Index) -> None:
            query = step * QUERY_STEP + iota(QUERY_STEP, PER_ROW)
            weights = self.ops.gather(self.refs["weights"].at[self.kv_head], query, PER_ROW)
            counts = self.ops.gather(self.refs["counts"], query, PER_ROW)
            maxima = self._block_maxima(lax.rem(step, _STAGES))
            if scales is not None:
                maxima *= per_column(scales, maxima)
            self._store_softmax(step, mask_blocks(maxima, counts - self._first_block), weights)
            copy_queries(step + _STAGES)

    def _barrier(self, stage: _Index) -> Ref:
        return self.q_full.at[self.first_barrier + stage]

    def _load_keys(self, list_id: _Index) -> Float[Array, " 32"] | None:
        """Gathers the blocks' first keys, then their second, and so on. Returns the blocks' scales.

        A block's keys are brought to its largest scale, which saves a multiplication for each
        logit. Scales are powers of two, so that rounds only values below 2^-6 at the new scale.
        """
        ops, refs, kv_heads = self.ops, self.refs, self.shape[2]
        last_block = refs["keys"].shape[0] // (kv_heads * BLOCK_SIZE) - 1

        def key_index(row: Int[Array, " M"], key: Any) -> Int[Array, " M"]:
            """The index into `[slots * G]` of a key in the block that a buffer's row belongs to."""
            column = self._first_block + lax.rem(row, CHUNK_BLOCKS)
            block = jnp.clip(ops.gather(refs["blocks"].at[list_id], column, PER_ROW), 0, last_block)
            return (block * BLOCK_SIZE + key) * kv_heads + self.kv_head

        every_row, row = iota(_CHUNK_KEYS, PER_ROW), iota(WGMMA_ROWS, PER_ROW)
        keys = key_index(every_row, lax.div(every_row, CHUNK_BLOCKS))
        first_keys = key_index(row, 0)
        ops.async_gather_rows(refs["keys"], keys, self.key_smem)
        ops.commit_group()
        if "scales" not in refs:
            ops.wait_group(0)
            return None

        def load_scales(key: Any) -> Float[Array, " 64"]:
            return ops.gather(refs["scales"], first_keys + key * kv_heads, PER_ROW)

        largest = functools.reduce(jnp.maximum, [load_scales(key) for key in range(BLOCK_SIZE)])
        self.scale_smem[...] = largest
        ops.wait_group(0)

        @pl.loop(0, _CHUNK_KEYS // WGMMA_ROWS)
        def _(i: _Index) -> None:
            own = load_scales(i * (WGMMA_ROWS // CHUNK_BLOCKS) + lax.div(row, CHUNK_BLOCKS))
            part = self.key_smem.at[pl.ds(i * WGMMA_ROWS, WGMMA_ROWS)]
            values = plgpu.load(part, layout=MATRIX).astype(jnp.float16)
            ratio = (own / largest).astype(jnp.float16)
            part[...] = (values * per_row(ratio, values)).astype(part.dtype)

        plgpu.commit_smem()
        by_block = self.scale_smem.at[pl.ds(0, CHUNK_BLOCKS)]
        return plgpu.load(by_block, layout=PER_COLUMN, optimized=False)

    def _block_maxima(self, stage: _Index) -> ByBlock:
        plgpu.barrier_wait(self._barrier(stage))
        by_key = []
        for first in range(0, _CHUNK_KEYS, _PRODUCT_KEYS):
            qk = matmul_nt(self.q_smem.at[stage], self.key_smem.at[pl.ds(first, _PRODUCT_KEYS)])
            by_key += [qk[:, i : i + CHUNK_BLOCKS] for i in range(0, _PRODUCT_KEYS, CHUNK_BLOCKS)]
            by_key = [functools.reduce(jnp.maximum, by_key)]
        return by_key[0]

    def _store_softmax(self, step: _Index, maxima: ByBlock, weights: Float[Array, " 64"]) -> None:
        _, chunks, kv_heads, padded_queries = self.shape
        largest = jnp.maximum(maxima.max(axis=1) * weights, MIN_LOGIT)
        terms = jnp.exp2(maxima * per_row(weights, maxima) - per_row(largest, maxima))
        log_total = jnp.log2(jnp.maximum(terms.sum(axis=1), 1e-30))
        group = (lax.div(step, self._list_steps) * chunks + self.chunk) * kv_heads + self.kv_head
        first_row = group * padded_queries + lax.rem(step, self._list_steps) * QUERY_STEP
        rows = first_row + iota(QUERY_STEP, PER_ROW)
        probs = terms * per_row(jnp.exp2(-log_total), terms)
        store_rows(self.ops, self.probs, rows, probs.astype(self.probs.dtype))
        self.ops.scatter(self.lse, rows, largest + log_total)

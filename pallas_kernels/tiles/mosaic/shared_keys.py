"""The blocks' mass for tiles that read the same keys, as a source layer's do, in three launches.

The first finds each query's softmax within each chunk of blocks, and the second its normalizer over
all chunks. The third weighs each softmax by its chunk's share, and sums over a tile's queries.
Storing the softmaxes is quicker than multiplying the keys again once the normalizers are known.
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
    MATRIX,
    PER_ROW,
    WGMMA_ROWS,
    Ref,
    full,
    iota,
    launch,
    per_row,
)
from dsa_jax.pallas_kernels.tiles.contract import BlockMassArgs
from dsa_jax.pallas_kernels.tiles.mosaic.chunks import (
    CHUNK_BLOCKS,
    ByBlock,
    chunk_softmax,
    mask_blocks,
)
from dsa_jax.pallas_kernels.tiles.mosaic.packed_rows import load_rows

# How many loads a thread has in flight: of chunks' log-sum-exps, and of queries' softmaxes.
_LSE_BATCH = 64
_MAX_QUERY_BATCH = 8


def shared_key_mass(args: BlockMassArgs, card: Card) -> Float[Array, "S T B"]:
    probs, chunk_lse = chunk_softmax(args, card)
    return _sum_queries(args, probs, chunk_lse, _merge_lse(chunk_lse, args.counts, card), card)


def _merge_lse(
    chunk_lse: Float[Array, "S C G N"], counts: Int[Array, "S T"], card: Card
) -> Float[Array, "S G*N"]:
    """Each query's log-sum-exp over the chunks that were written. A thread has one query."""
    lists, _, kv_heads, padded_queries = chunk_lse.shape
    queries = kv_heads * padded_queries
    ctas_per_list = cdiv(queries, 128)
    per_thread = plgpu.Layout.WG_STRIDED((128,), vec_size=1)
    ops = Intrinsics(card.interpreted)

    def body(chunk_lse: Ref, most: Ref, out: Ref) -> None:
        list_id, first = lax.axis_index("list"), lax.axis_index("work") * 128
        written = lax.div(most[list_id] + (CHUNK_BLOCKS - 1), CHUNK_BLOCKS)
        query = first + iota(128, per_thread)

        def add_batch(batch: Int[Array, ""], lse: Float[Array, " 128"]) -> Float[Array, " 128"]:
            parts = [lse]
            for chunk in (batch * _LSE_BATCH + i for i in range(_LSE_BATCH)):
                part = ops.gather(chunk_lse.at[list_id], chunk * queries + query, per_thread)
                parts.append(jnp.where(chunk < written, part, MIN_LOGIT))
            largest = functools.reduce(jnp.maximum, parts)
            total = functools.reduce(jnp.add, (jnp.exp2(part - largest) for part in parts))
            return largest + jnp.log2(total)

        batches = lax.div(written + (_LSE_BATCH - 1), _LSE_BATCH)
        lse = lax.fori_loop(0, batches, add_batch, full(128, MIN_LOGIT, per_thread))
        out[list_id, pl.ds(first, 128)] = lse

    out_type = jax.ShapeDtypeStruct((lists, ctas_per_list * 128), jnp.float32)
    grid = {"list": lists, "work": ctas_per_list}
    kernel = launch(body, "dsa_block_normaliser", card, grid, out_type=out_type)
    return kernel(chunk_lse.reshape(lists, -1), counts.max(1))


def _sum_queries(
    args: BlockMassArgs,
    probs: Float[Array, "S*C*G*N 32"],
    chunk_lse: Float[Array, "S C G N"],
    lse: Float[Array, "S G*N"],
    card: Card,
) -> Float[Array, "S T B"]:
    """Sums the softmaxes over each tile's queries. A CTA has 64 pairs of a chunk and a tile."""
    lists, chunks, kv_heads, padded_queries = chunk_lse.shape
    tiles = args.counts.shape[1]
    tile_queries = args.q.shape[2] // tiles
    batch = max(n for n in range(1, _MAX_QUERY_BATCH + 1) if tile_queries % n == 0)
    batches = tile_queries // batch
    ctas_per_list = cdiv(chunks * tiles, WGMMA_ROWS)
    ops = Intrinsics(card.interpreted)

    def body(probs: Ref, chunk_lse: Ref, lse: Ref, counts: Ref, most: Ref, out: Ref) -> None:
        work = lax.axis_index("work")
        list_id, first_pair = lax.rem(work, lists), lax.div(work, lists) * WGMMA_ROWS
        pair = first_pair + iota(WGMMA_ROWS, PER_ROW)
        chunk, tile = lax.div(pair, tiles), lax.rem(pair, tiles)
        written = lax.div(most[list_id] + (CHUNK_BLOCKS - 1), CHUNK_BLOCKS)
        list_queries = kv_heads * padded_queries
        first_rows = (list_id * chunks + jnp.minimum(chunk, written - 1)) * list_queries + tile

        def add_batch(step: Int[Array, ""], total: ByBlock) -> ByBlock:
            first = lax.div(step, batches) * padded_queries + lax.rem(step, batches) * batch * tiles
            loaded = [
                (
                    load_rows(ops, probs, first_rows + query),
                    ops.gather(chunk_lse, first_rows + query, PER_ROW),
                    ops.gather(lse.at[list_id], tile + query, PER_ROW),
                )
                for query in (first + i * tiles for i in range(batch))
            ]
            for softmax, part, whole in loaded:
                total += softmax.astype(jnp.float32) * per_row(jnp.exp2(part - whole), total)
            return total

        steps = jnp.where(lax.div(first_pair, tiles) < written, kv_heads * batches, 0)
        total = lax.fori_loop(0, steps, add_batch, full((WGMMA_ROWS, CHUNK_BLOCKS), 0, MATRIX))
        count = ops.gather(counts.at[list_id], tile, PER_ROW) - chunk * CHUNK_BLOCKS
        total = mask_blocks(total, count)
        rows = jnp.where(chunk < chunks, (list_id * tiles + tile) * chunks + chunk, -1)
        ops.scatter_rows(out, rows, total)

    out_type = jax.ShapeDtypeStruct((lists * tiles * chunks, CHUNK_BLOCKS), jnp.float32)
    grid = {"work": lists * ctas_per_list}
    kernel = launch(body, "dsa_block_mass", card, grid, out_type=out_type)
    mass = kernel(probs, chunk_lse.ravel(), lse, args.counts, args.counts.max(1))
    return mass.reshape(lists, tiles, -1)[..., : args.blocks.shape[1]]

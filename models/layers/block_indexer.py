"""Qwen's trained indexer (QSA), which selects whole blocks of tokens by one pooled key each.

A row also attends to the tokens of the block that it has not completed. Raw keys stay in the pages,
so a block that a chunk or a cached prefix left open needs no state.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from dsa_jax.errors import RefusalError
from dsa_jax.models.layers.cache import CacheSizes
from dsa_jax.models.layers.indexer import Slots, with_selections
from dsa_jax.models.layers.linear import Linear
from dsa_jax.models.layers.norm import NormSpec, RMSNorm
from dsa_jax.models.layers.rope import Rope
from dsa_jax.models.layers.rows import Rows
from dsa_jax.models.layers.segments import Context, Segment
from dsa_jax.models.layers.weights import Weights
from dsa_jax.pallas_kernels import Selection, select_source
from dsa_jax.pallas_kernels.attention.union import union
from dsa_jax.pallas_kernels.common.arrays import BLOCK_SIZE, pad_axis
from dsa_jax.pallas_kernels.heads import put_slots
from dsa_jax.sharding.collectives import gather_cp, own_rows
from dsa_jax.sharding.mesh import MeshShape


class BlockKeys(NamedTuple):
    raw: Float[Array, "pages P 1 D"]
    pooled: Float[Array, "pages P/block 1 D"]


@dataclasses.dataclass(frozen=True)
class BlockIndexerSpec:
    hidden_size: int
    num_heads: int
    head_dim: int
    budget: int
    block_tokens: int
    norm: NormSpec
    rope: Rope
    rope_width: int

    def build(self, weights: Weights) -> "BlockIndexer":
        return BlockIndexer(weights, self)

    def cache_shapes(self, sizes: CacheSizes) -> BlockKeys:
        if sizes.page_size % (unit := BLOCK_SIZE * self.block_tokens):
            raise RefusalError(
                f"this model pools keys in blocks of {self.block_tokens}, so a page's size must be "
                f"a multiple of {unit}, not {sizes.page_size}"
            )
        return BlockKeys._make(
            jax.ShapeDtypeStruct((sizes.pages, slots, sizes.tp, self.head_dim), sizes.dtype)
            for slots in (sizes.page_size, sizes.page_size // self.block_tokens)
        )

    def workspace_per_row(self, mesh: MeshShape) -> int:
        keys = mesh.cp * self.block_tokens
        return 4 * (4 * self.budget + 2 * (self.num_heads + keys) * self.head_dim)


class BlockIndexer(nnx.Module):
    def __init__(self, weights: Weights, spec: BlockIndexerSpec) -> None:
        self.spec = spec
        qk = weights.tensor("index_qk_proj", (spec.num_heads + 1) * spec.head_dim, spec.hidden_size)
        self.qk = Linear(weights, qk, axes=(None, "embed"))
        self.q_norm = RMSNorm(weights, "q_layernorm", spec.head_dim, spec.norm)
        self.k_norm = RMSNorm(weights, "k_layernorm", spec.head_dim, spec.norm)

    def __call__(
        self,
        x: Float[Array, "R E"],
        query_input: Float[Array, "R E"],
        pages: BlockKeys,
        context: Context,
        tile_rows: int = 1,
    ) -> tuple[BlockKeys, Context]:
        spec, positions = self.spec, own_rows(context.positions)
        qk = self.qk(x).reshape(len(x), -1, spec.head_dim)[: len(positions)]
        q = spec.rope.rotate(self.q_norm(qk[:, :-1]), positions, spec.rope_width).astype(x.dtype)
        pages = self._write(pages, gather_cp(qk[:, -1:]), context)

        def select(segment: Segment) -> Slots:
            best = self._best_blocks(segment.take(q), pages, segment.rows)
            return as_slots(best, segment.rows, spec.block_tokens, pages.raw.shape[1], tile_rows)

        return pages, with_selections(context, select)

    def _write(self, pages: BlockKeys, keys: Float[Array, "R 1 D"], context: Context) -> BlockKeys:
        """The row that completes a block pools it."""
        spec, slots, size = self.spec, context.own_slots(pages.raw.shape[1]), self.spec.block_tokens
        raw = put_slots(pages.raw, slots, keys)
        blocks = jnp.where((slots >= 0) & (slots % size == size - 1), slots // size, -1)
        means = raw.reshape(-1, size, *keys.shape[1:])[blocks].astype(jnp.float32).mean(1)
        pooled = spec.rope.rotate(
            self.k_norm(means), context.positions - (size - 1), spec.rope_width
        )
        return BlockKeys(raw, put_slots(pages.pooled, blocks, pooled.astype(raw.dtype)))

    def _best_blocks(self, q: Float[Array, "R H D"], pages: BlockKeys, rows: Rows) -> Selection:
        spec, size = self.spec, self.spec.block_tokens
        blocks, weights = rows.lengths // size, jnp.ones(q.shape[:2])
        return select_source(
            q, pages.pooled, weights, rows.page_table, blocks, spec.budget // size, num_blocks=None
        )


def as_slots(best: Selection, rows: Rows, size: int, page_size: int, tile_rows: int) -> Slots:
    """The tokens of the `best` blocks of this `size`, and of each row's open block.

    Neighbouring rows choose mostly the same blocks, so up to `tile_rows` of a span share a list.
    """
    (spans, table_width), (blocks, open_tokens) = rows.page_table.shape, divmod(rows.lengths, size)
    tile_rows, offsets = math.gcd(tile_rows, len(rows.lengths) // spans), jnp.arange(size)
    first_open = rows.slots + 1 - open_tokens  # The open block ends at the row's own slot.

    def tokens_of(block_slots: Int[Array, "S n"]) -> Int[Array, "S n*size"]:
        return (size * block_slots[:, :, None] + offsets).reshape(len(block_slots), -1)

    if tile_rows == 1:
        in_blocks = tokens_of(best.slots)
        columns = jnp.arange(in_blocks.shape[1] + size)
        count = jnp.minimum(size * blocks, in_blocks.shape[1])
        in_open_block = (first_open - count)[:, None] + columns
        in_blocks = pad_axis(in_blocks, 1, len(columns))
        slots = jnp.where(columns < count[:, None], in_blocks, in_open_block)
        return Slots(slots, count + open_tokens)

    def by_tile(x: Int[Array, "R n"]) -> Int[Array, "S T n"]:
        return x.reshape(-1, tile_rows, x.shape[1])

    joined = union(by_tile(best.positions), by_tile(best.slots), table_width * page_size // size)
    # Each row's open block comes first, for that row alone.
    is_open = by_tile(offsets < open_tokens[:, None])
    open_masks = (is_open << jnp.arange(tile_rows)[:, None]).reshape(len(is_open), -1)
    # The rest is padded with the tile's own first slot, since another request's might hold NaN.
    open_slots = by_tile(first_open[:, None] + offsets)
    open_slots = jnp.where(is_open, open_slots, rows.slots[::tile_rows, None, None])
    open_slots = open_slots.reshape(open_masks.shape)
    counts = size * (tile_rows + joined.counts).repeat(tile_rows)
    return Slots(
        jnp.concatenate([open_slots, tokens_of(joined.entries)], axis=1),
        jnp.where(rows.lengths > 0, counts, 0),
        jnp.concatenate([open_masks, joined.row_masks.repeat(size, axis=1)], axis=1),
    )

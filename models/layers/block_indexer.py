"""Qwen's trained indexer (QSA), which selects whole blocks of tokens by one pooled key each.

A row also attends to the tokens of the block that it has not completed. Raw keys stay in the pages,
so a block that a chunk or a cached prefix left open needs no state.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from dsa_jax.errors import RefusalError
from dsa_jax.models.layers.cache import CacheSizes
from dsa_jax.models.layers.indexer import Slots, with_selections
from dsa_jax.models.layers.linear import Linear
from dsa_jax.models.layers.norm import NormSpec, RMSNorm
from dsa_jax.models.layers.rope import Rope
from dsa_jax.models.layers.rows import Rows
from dsa_jax.models.layers.segments import Context
from dsa_jax.models.layers.weights import Weights
from dsa_jax.pallas_kernels import select_source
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
        return 4 * (2 * self.budget + 2 * (self.num_heads + keys) * self.head_dim)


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
    ) -> tuple[BlockKeys, Context]:
        spec, positions = self.spec, own_rows(context.positions)
        qk = self.qk(x).reshape(len(x), -1, spec.head_dim)[: len(positions)]
        q = spec.rope.rotate(self.q_norm(qk[:, :-1]), positions, spec.rope_width).astype(x.dtype)
        pages = self._write(pages, gather_cp(qk[:, -1:]), context)
        return pages, with_selections(context, lambda s: self._select(s.take(q), pages, s.rows))

    def _write(self, pages: BlockKeys, keys: Float[Array, "R 1 D"], context: Context) -> BlockKeys:
        """The row that completes a block pools it."""
        spec, slots, size = self.spec, context.slots, self.spec.block_tokens
        raw = put_slots(pages.raw, slots, keys)
        blocks = jnp.where((slots >= 0) & (slots % size == size - 1), slots // size, -1)
        means = raw.reshape(-1, size, *keys.shape[1:])[blocks].astype(jnp.float32).mean(1)
        pooled = spec.rope.rotate(
            self.k_norm(means), context.positions - (size - 1), spec.rope_width
        )
        return BlockKeys(raw, put_slots(pages.pooled, blocks, pooled.astype(raw.dtype)))

    def _select(self, q: Float[Array, "R H D"], pages: BlockKeys, rows: Rows) -> Slots:
        size, budget = self.spec.block_tokens, self.spec.budget
        (blocks, open_tokens), weights = jnp.divmod(rows.lengths, size), jnp.ones(q.shape[:2])
        best = select_source(
            q, pages.pooled, weights, rows.page_table, blocks, budget // size, num_blocks=None
        )
        in_blocks = (size * best.slots[:, :, None] + jnp.arange(size)).reshape(len(q), budget)
        columns, count = jnp.arange(budget + size), jnp.minimum(size * blocks, budget)
        # The open block ends at the row's own slot.
        in_open_block = (rows.slots + 1 - open_tokens - count)[:, None] + columns
        slots = jnp.where(
            columns < count[:, None], pad_axis(in_blocks, 1, len(columns)), in_open_block
        )
        return slots, count + open_tokens

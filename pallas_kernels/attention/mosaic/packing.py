"""Packs grouped-query attention's queries into wgmma's rows."""

import dataclasses

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from dsa_jax.pallas_kernels.common.mosaic.launch import PER_ROW, WGMMA_ROWS, iota


@dataclasses.dataclass(frozen=True)
class QueryPacking:
    """The (row, query head) pairs of one span and one KV head, cut into packs of 64."""

    span_rows: int
    heads: int
    kv_heads: int

    @property
    def pairs(self) -> int:
        return self.span_rows * self.heads // self.kv_heads

    def locate(
        self, span: Int[Array, ""], kv_head: Int[Array, ""], pack: Int[Array, ""]
    ) -> tuple[Int[Array, " 64"], Int[Array, " 64"]]:
        """Each pair's row, and its index into q flattened to `[R * H, D]` (-1 for padding)."""
        group = self.heads // self.kv_heads
        pair = pack * WGMMA_ROWS + iota(WGMMA_ROWS, PER_ROW)
        row = span * self.span_rows + lax.div(pair, group)
        q_index = row * self.heads + kv_head * group + lax.rem(pair, group)
        return row, jnp.where(pair < self.pairs, q_index, -1)

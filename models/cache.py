"""The shapes of the paged cache, and the rows of a step that read and write it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Int

from dsa_jax.models.config import ModelConfig
from dsa_jax.models.sparse_config import SparseConfig
from dsa_jax.pallas_kernels.heads import LayerCache
from dsa_jax.sharding.collectives import gather_cp


class Rows(NamedTuple):
    """One rank's flat batch. Each span of R / S neighbouring rows belongs to one request."""

    positions: Int[Array, " R"]
    # Positions that the row sees: its own and all before, or 0 if it is padding.
    lengths: Int[Array, " R"]
    # Where keys and values go, or -1 for padding. Each `cp` rank writes the rows of all.
    slots: Int[Array, " cp*R"]
    page_table: Int[Array, "S W"]
    starts: Int[Array, " R"] | None = None  # The first position that it sees, under a window.

    @staticmethod
    def of_spans(
        starts: Int[Array, " S"],
        ends: Int[Array, " S"],
        page_table: Int[Array, "S W"],
        span_rows: int,
        page_size: int,
    ) -> "Rows":
        """A span's rows have the positions from its start on, and are padding from its end."""
        positions = starts[:, None] + jnp.arange(span_rows, dtype=jnp.int32)
        real = positions < ends[:, None]
        positions = jnp.where(real, positions, 0)
        pages = jnp.take_along_axis(page_table, positions // page_size, axis=1)
        slots = jnp.where(real, pages * page_size + positions % page_size, -1)
        lengths = jnp.where(real, positions + 1, 0)
        return Rows(positions.ravel(), lengths.ravel(), gather_cp(slots.ravel()), page_table)


def cache_shapes(
    config: ModelConfig,
    sparse: SparseConfig | None,
    dtype: DTypeLike,
    pages: int,
    page_size: int,
    tp: int,
) -> list[LayerCache]:
    """Each layer's cache over all `tp` ranks, with a `ShapeDtypeStruct` for each array."""
    heads = max(config.kv_heads, tp), config.head_dim
    vectors = jax.ShapeDtypeStruct((pages, page_size, *heads), dtype)
    plain = LayerCache._make([vectors, vectors, None, None])
    if sparse is None:
        return [plain] * config.layers
    shape = pages, page_size // sparse.compress_ratio, *heads
    index = [jax.ShapeDtypeStruct(shape, dtype), None]
    if dtype == jnp.bfloat16:
        index = [
            jax.ShapeDtypeStruct(shape, jnp.uint8),
            jax.ShapeDtypeStruct(shape[:-1], jnp.float32),
        ]
    indexed = LayerCache._make([vectors, vectors, *index])
    roles = sparse.layer_roles(config.layers)
    return [indexed if role in ("source", "consumer") else plain for role in roles]

"""The shapes of the paged cache, and the rows of a step that read and write it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from dsa_jax.models.config import DeltaConfig, ModelConfig
from dsa_jax.models.sparse_config import SparseConfig
from dsa_jax.pallas_kernels.common.arrays import FP8
from dsa_jax.pallas_kernels.common.dispatch import has_fp8
from dsa_jax.pallas_kernels.heads import KVCache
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
    seats: Int[Array, " S"] | None = None  # Whose state each span continues.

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


class DeltaState(NamedTuple):
    """A DeltaNet layer's cache. As in pages, the first axis is a replica's and the third is cut."""

    memory: Float[Array, "seats 1 H K V"]
    length: Int[Array, "seats 1 tp"]  # Positions that the memory has taken in.
    recent: Float[Array, "seats rows G C"]  # The convolution's inputs, from just before the next.
    # With a draft: the last round's rows, which are not in the memory yet.
    keys: Float[Array, "seats 1 H T K"] | None = None
    decays: Float[Array, "seats 1 H T"] | None = None
    updates: Float[Array, "seats 1 H T V"] | None = None


def state_shapes(
    sizes: DeltaConfig, dtype: DTypeLike, seats: int, round_rows: int, tp: int
) -> DeltaState:
    def per_head(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((seats, 1, sizes.value_heads, *shape), jnp.float32)

    pending = round_rows if round_rows > 1 else 0
    channels = 2 * sizes.key_dim + sizes.value_heads // sizes.key_heads * sizes.value_dim
    recent = seats, sizes.window - 1 + pending, sizes.key_heads, channels
    rounds = per_head(pending, sizes.key_dim), per_head(pending), per_head(pending, sizes.value_dim)
    return DeltaState._make(
        [
            per_head(sizes.key_dim, sizes.value_dim),
            jax.ShapeDtypeStruct((seats, 1, tp), jnp.int32),
            jax.ShapeDtypeStruct(recent, dtype),
            *(rounds if pending else [None] * 3),
        ]
    )


def paged(caches: list[Any]) -> list[KVCache]:
    return [cache for cache in caches if isinstance(cache, KVCache)]


def index_dtype(dtype: DTypeLike) -> DTypeLike:
    return FP8 if dtype == jnp.bfloat16 and has_fp8() else dtype


def cache_shapes(
    config: ModelConfig,
    sparse: SparseConfig | None,
    dtype: DTypeLike,
    pages: int,
    page_size: int,
    tp: int,
) -> list[KVCache]:
    """Each layer's cache over all `tp` ranks, with a `ShapeDtypeStruct` for each array."""
    heads = max(config.kv_heads, tp), config.head_dim
    vectors = jax.ShapeDtypeStruct((pages, page_size, *heads), dtype)
    plain = KVCache._make([vectors, vectors, None, None])
    if sparse is None:
        return [plain] * config.layers
    shape = pages, page_size // sparse.compress_ratio, *heads
    # Keys that are neither paired nor narrowed are their own index keys.
    index = [jax.ShapeDtypeStruct(shape, dtype) if sparse.compress_ratio > 1 else None, None]
    if index_dtype(dtype) == FP8:
        index = [
            jax.ShapeDtypeStruct(shape, jnp.uint8),
            jax.ShapeDtypeStruct(shape[:-1], jnp.float32),
        ]
    indexed = KVCache._make([vectors, vectors, *index])
    roles = sparse.layer_roles(config.layers)
    return [indexed if role in ("source", "consumer") else plain for role in roles]

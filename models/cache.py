"""The paged cache of one layer, and the rows of a step that read and write it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Shaped

from dsa_jax.models.config import ModelConfig
from dsa_jax.models.sparse_config import SparseConfig
from dsa_jax.pallas_kernels import quantize_fp8


class Rows(NamedTuple):
    """A flat batch. Each span of R / S neighbouring rows belongs to one request."""

    positions: Int[Array, " R"]
    lengths: Int[
        Array, " R"
    ]  # Positions that the row sees: its own and all before, or 0 if padding.
    slots: Int[Array, " R"]  # Where its key and value go, or -1 if padding.
    page_table: Int[Array, "S W"]

    @staticmethod
    def of_spans(
        starts: Int[Array, " S"],
        counts: Int[Array, " S"],
        page_table: Int[Array, "S W"],
        span_rows: int,
        page_size: int,
    ) -> "Rows":
        offsets = jnp.arange(span_rows, dtype=jnp.int32)
        real = offsets < counts[:, None]
        positions = jnp.where(real, starts[:, None] + offsets, 0)
        pages = jnp.take_along_axis(page_table, positions // page_size, axis=1)
        slots = jnp.where(real, pages * page_size + positions % page_size, -1)
        lengths = jnp.where(real, positions + 1, 0)
        return Rows(positions.ravel(), lengths.ravel(), slots.ravel(), page_table)


class LayerCache(NamedTuple):
    keys: Float[Array, "pages P G D"]
    values: Float[Array, "pages P G D"]
    # In sources and consumers. FP8 is kept as bytes, or a CPU would convert the pool at each write.
    index_keys: Shaped[Array, "pages P/ratio G D"] | None = None
    index_scales: Float[Array, "pages P/ratio G"] | None = None  # With FP8 index keys.

    def write(
        self, slots: Int[Array, " R"], keys: Float[Array, "R G D"], values: Float[Array, "R G D"]
    ) -> "LayerCache":
        cache = self._replace(
            keys=_put(self.keys, slots, keys), values=_put(self.values, slots, values)
        )
        if self.index_keys is None:
            return cache
        if self.index_keys.shape[1] < self.keys.shape[1]:
            # A pair's first token comes from the pages, so no half pair is kept between steps.
            earlier = cache.keys.reshape(-1, *keys.shape[1:])[jnp.maximum(slots - 1, 0)]
            keys = (earlier.astype(jnp.float32) + keys.astype(jnp.float32)) / 2
            slots = jnp.where(slots % 2 == 1, slots // 2, -1)
        if self.index_scales is not None:
            keys, scales = quantize_fp8(keys)
            keys = keys.view(jnp.uint8)
            cache = cache._replace(index_scales=_put(self.index_scales, slots, scales))
        return cache._replace(index_keys=_put(self.index_keys, slots, keys))


def _put(pages: Float[Array, "pages P *rest"], slots: Int[Array, " R"], rows: Array) -> Array:
    flat = pages.reshape(-1, *pages.shape[2:])
    return flat.at[slots].set(rows, mode="drop", wrap_negative_indices=False).reshape(pages.shape)


def cache_shapes(
    config: ModelConfig, sparse: SparseConfig | None, dtype: DTypeLike, pages: int, page_size: int
) -> list[LayerCache]:
    """Each layer's cache, with a `ShapeDtypeStruct` for each array."""
    heads = config.kv_heads, config.head_dim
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

"""All that lies between a layer's QKV matmul and its attention: norms, RoPE and the cache write."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, Shaped

from dsa_jax.pallas_kernels.common.arrays import quantize_fp8
from dsa_jax.pallas_kernels.common.dispatch import Implementation, choose_backend, head_obstacle

type Angles = tuple[Float[Array, "R 1 D/2"], Float[Array, "R 1 D/2"]]  # Cosines and sines.


class KVCache(NamedTuple):
    keys: Float[Array, "pages P G D"]
    values: Float[Array, "pages P G D"]
    # In sources and consumers, where they differ from the keys. FP8 is kept as bytes, or a CPU
    # would convert the pool at each write.
    index_keys: Shaped[Array, "pages P/ratio G D"] | None = None
    index_scales: Float[Array, "pages P/ratio G"] | None = None  # With FP8 index keys.

    def write(
        self, slots: Int[Array, " R"], keys: Float[Array, "R G D"], values: Float[Array, "R G D"]
    ) -> "KVCache":
        """A negative slot writes nothing."""
        keys_and_values = put_slots(self.keys, slots, keys), put_slots(self.values, slots, values)
        return KVCache(*keys_and_values, *self[2:]).write_index(slots)

    def write_index(self, slots: Int[Array, " R"]) -> "KVCache":
        """Index keys come from the pages, so no half of a pair is kept between steps."""
        if self.index_keys is None:
            return self
        flat, scales = self.keys.reshape(-1, *self.keys.shape[2:]), self.index_scales
        keys = flat[jnp.maximum(slots, 0)]
        if self.index_keys.shape[1] < self.keys.shape[1]:
            keys = (flat[jnp.maximum(slots - 1, 0)].astype(jnp.float32) + keys) / 2
            slots = jnp.where(slots % 2 == 1, slots // 2, -1)
        if scales is not None:
            keys, own = quantize_fp8(keys)
            keys, scales = keys.view(jnp.uint8), put_slots(scales, slots, own)
        keys = keys.astype(self.index_keys.dtype)
        return self._replace(
            index_keys=put_slots(self.index_keys, slots, keys), index_scales=scales
        )


class Queries(NamedTuple):
    heads: Float[Array, "R H D"]
    # In the index keys' dtype, and the weights that make their products with those into logits.
    for_index: Float[Array, "R H D"]
    weights: Float[Array, "R H"]


def prepare_heads(
    joined: Float[Array, "R H+2*G D"],
    gains: Float[Array, " 2*D"] | None,
    eps: float,
    angles: Angles,
    cache: KVCache,
    slots: Int[Array, " R"],
    *,
    implementation: Implementation | None = None,
) -> tuple[Queries, KVCache]:
    """Takes each row's query, key and value heads, of which there may be no queries.

    `gains` are those of the queries' RMSNorm and then of the keys', or None for no norm. Rows
    of `joined` beyond those of `slots` are ignored.
    """
    kv_heads, head_dim = cache.keys.shape[2:]
    if backend := choose_backend(implementation, head_obstacle(joined.dtype, head_dim)):
        paired = cache.index_keys is not None and cache.index_keys.shape != cache.keys.shape
        pools = [x for x in (cache[:2] if paired else cache) if x is not None]
        quantize = cache.index_scales is not None
        queries, pools = backend.kernels.prepare_heads(
            joined, gains, angles, pools, slots, eps, quantize, backend.card
        )
        cache = KVCache._make([*pools, *cache[len(pools) :]])
        found = Queries(*queries) if quantize else as_queries(queries[0], cache)
        return found, cache.write_index(slots) if paired else cache
    q, k, v = jnp.split(joined[: len(slots)], [-2 * kv_heads, -kv_heads], axis=1)
    q_gain, k_gain = (None, None) if gains is None else jnp.split(gains, 2)
    queries = as_queries(norm_and_rope(q, q_gain, eps, angles), cache)
    return queries, cache.write(slots, norm_and_rope(k, k_gain, eps, angles), v)


def norm_and_rope(
    x: Float[Array, "R H D"], gain: Float[Array, " D"] | None, eps: float, angles: Angles
) -> Float[Array, "R H D"]:
    """RMSNorm and then RoPE, which pairs channel i with i + D/2."""
    (cos, sin), wide = angles, x.astype(jnp.float32)
    if gain is not None:
        wide = wide * lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + eps) * gain
    low, high = jnp.split(wide, 2, axis=-1)
    return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], -1).astype(x.dtype)


def as_queries(q: Float[Array, "R H D"], cache: KVCache) -> Queries:
    weights = jnp.full(q.shape[:2], q.shape[2] ** -0.5, jnp.float32)
    if cache.index_scales is None:
        return Queries(q, q, weights)
    index, scales = quantize_fp8(q)
    return Queries(q, index, weights * scales)


def put_slots(pages: Shaped[Array, "pages P *rest"], slots: Int[Array, " R"], rows: Array) -> Array:
    flat = pages.reshape(-1, *pages.shape[2:])
    return flat.at[slots].set(rows, mode="drop", wrap_negative_indices=False).reshape(pages.shape)

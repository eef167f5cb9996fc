"""One attention layer's paged KV cache, and writes to it in `jax.numpy`."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

from dsa_jax.pallas_kernels.common.arrays import FP8, FP8_MAX, quantize_fp8


class KVCache(NamedTuple):
    """A layer's page pools.

    Layers that select also keep *index keys* for scoring, where those differ from the keys: in FP8
    beside wider keys, or at `compress_ratio=2` as the mean of each pair of adjacent keys. FP8
    ones of half the width hold only the `slow_channels`.

    FP8 is stored as uint8, or a CPU would convert the whole pool at each write. The layer scales
    FP8 keys and values into e4m3's range, and what rounding takes past its end is clipped.
    """

    keys: Shaped[Array, "pages P G D"]
    values: Shaped[Array, "pages P G D"]
    index_keys: Shaped[Array, "pages P/ratio G I"] | None = None
    index_scales: Float[Array, "pages P/ratio G"] | None = None  # Only with FP8 index keys.

    @property
    def is_fp8(self) -> bool:
        return self.keys.dtype == jnp.uint8

    @property
    def pages(self) -> tuple[Float[Array, "pages P G D"], Float[Array, "pages P G D"]]:
        """The keys and the values as attention takes them."""
        return as_floats(self.keys), as_floats(self.values)

    @property
    def scored_keys(self) -> Float[Array, "pages P/ratio G I"]:
        """The index keys, or else the keys, as scoring takes them."""
        return as_floats(self.keys if self.index_keys is None else self.index_keys)

    def write(
        self, slots: Int[Array, " R"], keys: Float[Array, "R G D"], values: Float[Array, "R G D"]
    ) -> "KVCache":
        """Stores keys and values, and the index keys made from them. A negative slot is skipped."""
        if self.is_fp8:
            keys, values = as_fp8_bytes(keys), as_fp8_bytes(values)
        written = self._replace(
            keys=put_slots(self.keys, slots, keys), values=put_slots(self.values, slots, values)
        )
        return written.write_index(slots)

    def write_index(self, slots: Int[Array, " R"]) -> "KVCache":
        """Makes the index keys for slots whose keys have just been written.

        They are read back from the pages, so half of a pair needs no state between steps.
        """
        if self.index_keys is None:
            return self
        keys_by_slot = self.keys.reshape(-1, *self.keys.shape[2:])

        def read(slots: Int[Array, " R"]) -> Float[Array, "R G D"]:
            return as_floats(keys_by_slot[jnp.maximum(slots, 0)]).astype(jnp.float32)

        keys = read(slots)
        if self.index_keys.shape[1] < self.keys.shape[1]:
            # The second key of a pair completes it.
            keys = (read(slots - 1) + keys) / 2
            slots = jnp.where(slots % 2 == 1, slots // 2, -1)
        index_scales = self.index_scales
        if index_scales is not None:
            keys, scales = quantize_fp8(keys)
            keys = fit_index(keys, self.index_keys.shape[3]).view(jnp.uint8)
            index_scales = put_slots(index_scales, slots, scales)
        index_keys = put_slots(self.index_keys, slots, keys.astype(self.index_keys.dtype))
        return self._replace(index_keys=index_keys, index_scales=index_scales)


def slow_channels(head_dim: int) -> Bool[np.ndarray, " D"]:
    """Marks the half of a head's channels that RoPE turns the slowest."""
    return np.arange(head_dim) % (head_dim // 2) >= head_dim // 4


def fit_index(x: Float[Array, "*B D"], index_dim: int) -> Float[Array, "*B I"]:
    """All of a head's channels, or only its `slow_channels` for index keys of half the width."""
    if index_dim == x.shape[-1]:
        return x
    _, low, _, high = jnp.split(x, 4, axis=-1)
    return jnp.concatenate([low, high], axis=-1)


def as_floats(stored: Shaped[Array, "*S"]) -> Float[Array, "*S"]:
    return stored.view(FP8) if stored.dtype == jnp.uint8 else stored


def as_fp8_bytes(x: Float[Array, "*S"]) -> Shaped[Array, "*S"]:
    return jnp.clip(x, -FP8_MAX, FP8_MAX).astype(FP8).view(jnp.uint8)


def put_slots(
    pages: Shaped[Array, "pages P *rest"], slots: Int[Array, " R"], rows: Shaped[Array, "R *rest"]
) -> Shaped[Array, "pages P *rest"]:
    """Writes each row to its slot of a page pool. A slot outside the pool is skipped."""
    by_slot = pages.reshape(-1, *pages.shape[2:])
    written = by_slot.at[slots].set(rows, mode="drop", wrap_negative_indices=False)
    return written.reshape(pages.shape)

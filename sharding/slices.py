"""Copies a slice of a user's array to one device. From a JAX array, it goes device to device.

`jax.device_put` would pass through the host wherever two shards' bounds differ.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding
from jax.typing import DTypeLike
from jaxtyping import Array, Shaped

from dsa_jax.pallas_kernels.common.dispatch import default_device
from dsa_jax.sharding.mesh import WHOLE
from dsa_jax.sharding.parameters import Index

type _Corner = tuple[int, ...]  # Where a piece starts in the whole array.


def within_reach[T](x: T) -> T:
    """`x`, gathered if other processes hold parts of it. Every process must call this."""
    if not isinstance(x, jax.Array) or x.is_fully_addressable or x.is_fully_replicated:
        return x
    assert isinstance(x.sharding, NamedSharding)
    return jax.device_put(x, NamedSharding(x.sharding.mesh, WHOLE))


def copy_slice(
    x: Shaped[Array | np.ndarray, "..."], index: Index, dtype: DTypeLike
) -> Shaped[Array, "..."]:
    """`x[index]` in `dtype` on the default device. It shares no memory with `x`."""
    device, shape = default_device(), tuple(cut.stop - cut.start for cut in index)
    if isinstance(x, np.ndarray) or 0 in shape:
        # On a CPU, JAX can use NumPy's memory as it is.
        copy = np.zeros(shape, dtype) if 0 in shape else np.array(x[index], dtype)
        return jax.device_put(copy, device)
    pieces: dict[_Corner, Array] = {}
    # Of equal copies, the one that is already on the device is taken.
    for shard in sorted(x.addressable_shards, key=lambda shard: shard.device != device):
        offsets = np.array([cut.start or 0 for cut in shard.index])
        starts = np.maximum([cut.start for cut in index], offsets)
        stops = np.minimum([cut.stop for cut in index], offsets + shard.data.shape)
        if (starts < stops).all() and (corner := tuple(starts.tolist())) not in pieces:
            piece = shard.data
            if tuple(stops - starts) != piece.shape:
                piece = lax.slice(piece, (starts - offsets).tolist(), (stops - offsets).tolist())
            if piece.dtype != dtype:
                piece = piece.astype(dtype)
            pieces[corner] = jax.device_put(piece, device, may_alias=piece is not shard.data)
    return _join_grid(sorted(pieces.items()), axis=0)


def _join_grid(pieces: list[tuple[_Corner, Array]], axis: int) -> Shaped[Array, "..."]:
    """Joins sorted pieces that start at the same place along the axes before `axis`."""
    if len(pieces) == 1:
        return pieces[0][1]
    groups = itertools.groupby(pieces, lambda piece: piece[0][axis])
    return jnp.concatenate([_join_grid(list(group), axis + 1) for _, group in groups], axis)

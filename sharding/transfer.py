"""Moves KV heads from one mesh to another, device to device.

`jax.device_put` would pass through the host wherever two shards' bounds differ.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, Shaped

from dsa_jax.sharding.links import Piece, open_link
from dsa_jax.sharding.mesh import CACHE


class Replica(NamedTuple):
    """One `dp` replica of a mesh."""

    mesh: Mesh
    number: int  # Along `dp`.


def move_heads(
    x: Shaped[Array, "dp*L T G ..."], source: Replica, target: Replica, heads: int
) -> Shaped[Array, "dp*L T heads ..."]:
    """Copies one replica's part of `x` to another. The target's other replicas get zeros.

    `x` holds T slots of each of L stacked cache arrays. `heads` is the target's number of heads.
    It differs from `G` where one of the meshes repeats heads over its `tp` ranks.

    Every process calls it. Where `x` is in other processes, its shape and dtype stand for it.
    """
    link, (dp, _, tp) = open_link(), target.mesh.devices.shape
    layers, slots, _, *rest = NamedSharding(source.mesh, CACHE).shard_shape(x.shape)
    with link.stage():
        pieces = list(_cut(x, source, target, heads))
        link.offer(pieces)
    with link.stage():
        arrived, shards = link.receive(pieces), []
        for device in target.mesh.local_devices:
            if own := [array for array in arrived if array.devices() == {device}]:
                shards.append(own[0] if len(own) == 1 else jnp.concatenate(own, axis=2))
            else:
                shards.append(
                    jnp.zeros((layers, slots, heads // tp, *rest), x.dtype, device=device)
                )
    return jax.make_array_from_single_device_arrays(
        (dp * layers, slots, heads, *rest), NamedSharding(target.mesh, CACHE), shards, dtype=x.dtype
    )


def _cut(
    x: Shaped[Array, "dp*L T G ..."], source: Replica, target: Replica, heads: int
) -> Iterator[Piece]:
    """What each of the target's devices needs from each of the source's, in the order of heads."""
    shards = x.addressable_shards if source.mesh.local_devices else []
    data_on = {shard.device: shard.data for shard in shards}
    senders, receivers = (end.mesh.devices[end.number] for end in (source, target))  # [cp, tp]
    layers, slots, heads_per_sender, *rest = NamedSharding(source.mesh, CACHE).shard_shape(x.shape)
    heads_per_receiver = heads // receivers.shape[1]
    for (cp_rank, tp_rank), receiver in np.ndenumerate(receivers):
        own_heads = range(tp_rank * heads_per_receiver, (tp_rank + 1) * heads_per_receiver)
        source_heads = (head * x.shape[2] // heads for head in own_heads)
        for rank, group in itertools.groupby(source_heads, lambda h: h // heads_per_sender):
            sender = senders[cp_rank % len(senders), rank]
            local_heads = [head % heads_per_sender for head in group]
            data: Any = data_on.get(sender)
            if data is None:
                data = jax.ShapeDtypeStruct((layers, slots, len(local_heads), *rest), x.dtype)
            elif local_heads != list(range(heads_per_sender)):
                data = data[:, :, np.array(local_heads)]
            yield Piece(data, sender, receiver)

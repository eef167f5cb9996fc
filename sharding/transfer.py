"""Moves KV heads from one mesh to another, device to device.

`jax.device_put` would pass through the host wherever two shards' bounds differ.
"""

import itertools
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
    shards_of_x = x.addressable_shards if source.mesh.local_devices else []
    data_on = {shard.device: shard.data for shard in shards_of_x}
    senders = source.mesh.devices[source.number]  # [cp, tp]
    dp, _, tp = target.mesh.devices.shape
    layers, slots, heads_per_sender, *rest = NamedSharding(source.mesh, CACHE).shard_shape(x.shape)
    heads_per_receiver = heads // tp

    def cut(sender: jax.Device, local_heads: list[int]) -> Any:
        if sender not in data_on:
            return jax.ShapeDtypeStruct((layers, slots, len(local_heads), *rest), x.dtype)
        if local_heads == list(range(heads_per_sender)):
            return data_on[sender]
        return data_on[sender][:, :, np.array(local_heads)]

    shards = []
    for (replica, cp_rank, tp_rank), device in np.ndenumerate(target.mesh.devices):
        is_local = device.process_index == jax.process_index()
        if replica != target.number:
            shape = layers, slots, heads_per_receiver, *rest
            shards += [jnp.zeros(shape, x.dtype, device=device)] if is_local else []
            continue
        own_heads = range(tp_rank * heads_per_receiver, (tp_rank + 1) * heads_per_receiver)
        source_heads = (head * x.shape[2] // heads for head in own_heads)
        pieces: list[Any] = []
        for rank, group in itertools.groupby(source_heads, lambda h: h // heads_per_sender):
            sender = senders[cp_rank % len(senders), rank]
            data = cut(sender, [head % heads_per_sender for head in group])
            pieces.append(open_link().copy(Piece(data, sender, device)))
        if is_local:
            shards.append(pieces[0] if len(pieces) == 1 else jnp.concatenate(pieces, axis=2))
    return jax.make_array_from_single_device_arrays(
        (dp * layers, slots, heads, *rest), NamedSharding(target.mesh, CACHE), shards, dtype=x.dtype
    )

"""Moves KV heads from one mesh to another, device to device.

`jax.device_put` would pass through the host wherever two shards' bounds differ.
"""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, Shaped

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
    """
    data_on = {shard.device: shard.data for shard in x.addressable_shards}
    senders = source.mesh.devices[source.number]  # [cp, tp]
    dp, _, tp = target.mesh.devices.shape
    layers, slots, heads_per_sender, *rest = data_on[senders[0, 0]].shape
    heads_per_receiver = heads // tp
    shards = []
    for (replica, cp_rank, tp_rank), device in np.ndenumerate(target.mesh.devices):
        if replica != target.number:
            shape = layers, slots, heads_per_receiver, *rest
            shards.append(jnp.zeros(shape, x.dtype, device=device))
            continue
        own_heads = range(tp_rank * heads_per_receiver, (tp_rank + 1) * heads_per_receiver)
        source_heads = (head * x.shape[2] // heads for head in own_heads)
        pieces = []
        for sender, group in itertools.groupby(source_heads, lambda h: h // heads_per_sender):
            piece = data_on[senders[cp_rank % len(senders), sender]]
            local_heads = [head % heads_per_sender for head in group]
            if local_heads != list(range(heads_per_sender)):
                piece = piece[:, :, np.array(local_heads)]
            pieces.append(jax.device_put(piece, device))
        shards.append(pieces[0] if len(pieces) == 1 else jnp.concatenate(pieces, axis=2))
    return jax.make_array_from_single_device_arrays(
        (dp * layers, slots, heads, *rest), NamedSharding(target.mesh, CACHE), shards
    )

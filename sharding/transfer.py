"""Moves KV heads from one mesh to another, device to device.

`jax.device_put` would pass through the host wherever two shards' bounds differ.
"""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Shaped

from dsa_jax.sharding.mesh import DP, TP

HEADS = PartitionSpec(DP, None, TP)


class Replica(NamedTuple):
    mesh: Mesh
    number: int


def move_heads(
    x: Shaped[Array, "dp*L T G ..."], source: Replica, target: Replica, heads: int
) -> Shaped[Array, "dp*L T heads ..."]:
    """One replica's part of `x` becomes another's. The target's other replicas get zeros.

    The two sides count different heads where one repeats them over its `tp` ranks.
    """
    held = {shard.device: shard.data for shard in x.addressable_shards}
    senders, (dp, _, tp) = source.mesh.devices[source.number], target.mesh.devices.shape
    local = held[senders[0, 0]].shape
    shape, shards = (*local[:2], heads // tp, *local[3:]), []
    for (replica, cp_rank, tp_rank), device in np.ndenumerate(target.mesh.devices):
        if replica != target.number:
            shards.append(jnp.zeros(shape, x.dtype, device=device))
            continue
        wanted = ((tp_rank * shape[2] + i) * x.shape[2] // heads for i in range(shape[2]))
        pieces = []
        for sender, group in itertools.groupby(wanted, lambda head: head // local[2]):
            own, data = (
                [head % local[2] for head in group],
                held[senders[cp_rank % len(senders), sender]],
            )
            piece = data if own == list(range(local[2])) else data[:, :, np.array(own)]
            pieces.append(jax.device_put(piece, device))
        shards.append(pieces[0] if len(pieces) == 1 else jnp.concatenate(pieces, axis=2))
    whole = (dp * shape[0], shape[1], heads, *shape[3:])
    return jax.make_array_from_single_device_arrays(
        whole, NamedSharding(target.mesh, HEADS), shards
    )

"""Carries out a plan, a parcel of tokens at a time, so that its memory and programs are fixed."""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Int

from dsa_jax.engine.limits import PARCEL_TOKENS
from dsa_jax.engine.runner import Runner
from dsa_jax.engine.steps import BY_REPLICA, PAGES, WHOLE, Seats
from dsa_jax.handoff.plan import Plan
from dsa_jax.pallas_kernels.heads import LayerCache, put_slots
from dsa_jax.sharding.collectives import on_ranks
from dsa_jax.sharding.transfer import HEADS, Replica, move_heads

type Groups = tuple[tuple[int, ...], ...]  # Pools of one shape, which travel as one array.


class Courier:
    def __init__(self, source: Runner, target: Runner) -> None:
        self._source, self._target = source, target
        groups = collections.defaultdict(list)
        pools = (jax.tree.leaves(side.programs.state[0]) for side in (source, target))
        for i, (ours, theirs) in enumerate(zip(*pools, strict=True)):
            groups[ours.shape, ours.dtype, theirs.shape].append(i)
        self._groups = tuple(map(tuple, groups.values()))
        self._heads = [shape[2] for _, _, shape in groups]

    def carry(self, plan: Plan, seat: int, token: int) -> None:
        """Keys, values, index keys, the draft's cache, and the token that decoding starts from."""
        source, target, dp = self._source, self._target, plan.target.limits.mesh.dp
        sides = Replica(source.mesh, plan.source.replica), Replica(target.mesh, plan.target.replica)
        from_slots, to_slots = plan.source.slots(plan.length), plan.target.slots(plan.length)
        size = min(PARCEL_TOKENS, plan.target.limits.page_size * plan.target.limits.num_pages)
        seated = np.array([[plan.target.limits.max_num_seqs, plan.length, token]] * dp, np.int32)
        seated[plan.target.replica, 0], target.unused = seat, False
        for first in range(0, plan.length, size):
            count, slots = min(size, plan.length - first), np.full((1 + dp, size), -1, np.int32)
            slots[0, :count] = from_slots[first : first + count]
            slots[1 + plan.target.replica, :count] = to_slots[first : first + count]
            packed = _pack(source.caches, slots[0], groups=self._groups, mesh=source.mesh)
            parcel = [move_heads(x, *sides, n) for x, n in zip(packed, self._heads, strict=True)]
            # A failed move must show before the cache is donated. Waiting also bounds the memory.
            jax.block_until_ready((parcel, target.seats if first else None))
            target.caches, target.seats = _unpack(
                target.caches, target.seats, parcel, slots[1:], seated,
                groups=self._groups, mesh=target.mesh,
            )  # fmt: skip


def _own_slots(slots: Int[Array, " T"], pool: Array, page_size: int) -> Int[Array, " T/ratio"]:
    """A pair has an index key once its second token exists."""
    ratio = page_size // pool.shape[1]
    return slots[ratio - 1 :: ratio] // ratio


@functools.partial(jax.jit, static_argnames=("groups", "mesh"))
def _pack(
    caches: list[LayerCache], slots: Int[Array, " T"], *, groups: Groups, mesh: Mesh
) -> list[Array]:
    @on_ranks(mesh, (PAGES, WHOLE), HEADS)
    def rank(caches: list[LayerCache], slots: Array) -> list[Array]:
        pools, page_size = jax.tree.leaves(caches), caches[0].keys.shape[1]
        taken = [x.reshape(-1, *x.shape[2:])[_own_slots(slots, x, page_size)] for x in pools]
        return [jnp.stack([taken[i] for i in group]) for group in groups]

    return rank(caches, slots)


@functools.partial(jax.jit, static_argnames=("groups", "mesh"), donate_argnames=("caches", "seats"))
def _unpack(
    caches: list[LayerCache],
    seats: Seats,
    parcel: list[Array],
    slots: Int[Array, "dp T"],
    seated: Int[Array, "dp 3"],
    *,
    groups: Groups,
    mesh: Mesh,
) -> tuple[list[LayerCache], Seats]:
    @on_ranks(mesh, (PAGES, BY_REPLICA, HEADS, BY_REPLICA, BY_REPLICA), (PAGES, BY_REPLICA))
    def rank(
        caches: list[LayerCache], seats: Seats, parcel: list, slots: Array, seated: Array
    ) -> tuple:
        (pools, structure), page_size = jax.tree.flatten(caches), caches[0].keys.shape[1]
        for group, stacked in zip(groups, parcel, strict=True):
            for i, rows in zip(group, stacked, strict=True):
                pools[i] = put_slots(pools[i], _own_slots(slots[0], pools[i], page_size), rows)
        seat, *values = seated[0]
        seats = Seats._make(
            x.at[seat].set(v, mode="drop") for x, v in zip(seats, values, strict=True)
        )
        return jax.tree.unflatten(structure, pools), seats

    return rank(caches, seats, parcel, slots, seated)

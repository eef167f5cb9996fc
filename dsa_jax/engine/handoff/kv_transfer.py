"""Carries out a plan, a parcel of tokens at a time, so that its memory and programs are fixed."""

import collections
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Int

from dsa_jax.engine.handoff.plan import Plan
from dsa_jax.models.layers.cache import DeltaState, paged
from dsa_jax.pallas_kernels.heads import KVCache, put_slots
from dsa_jax.runtime.limits import TRANSFER_CHUNK_TOKENS
from dsa_jax.runtime.runner import Runner
from dsa_jax.runtime.steps import BY_REPLICA, PAGES, WHOLE, Seats
from dsa_jax.sharding.collectives import on_ranks
from dsa_jax.sharding.transfer import HEADS, Replica, move_heads

type Groups = tuple[tuple[int, ...], ...]  # Pools of one shape, which travel as one array.


class _Cargo(NamedTuple):
    """One kind of cache: pages, or DeltaNet's states."""

    kind: type
    groups: Groups


class KVTransfer:
    def __init__(self, source: Runner, target: Runner) -> None:
        self._source, self._target = source, target
        self._heads: dict[_Cargo, list[int]] = {}
        for kind in (KVCache, DeltaState):
            groups = collections.defaultdict(list)
            pools = (_pools(side.programs.state[0], kind) for side in (source, target))
            for i, (ours, theirs) in enumerate(zip(*pools, strict=True)):
                groups[ours.shape, ours.dtype, theirs.shape].append(i)
            if groups:
                cargo = _Cargo(kind, tuple(map(tuple, groups.values())))
                self._heads[cargo] = [shape[2] for _, _, shape in groups]

    def carry(self, plan: Plan, seats: tuple[int, int], token: int) -> None:
        """Every cache's part of a request, and the token that decoding starts from."""
        limits, (pages, *states) = plan.target.limits, self._heads
        seated = np.array([[limits.max_num_seqs, plan.length, token]] * limits.mesh.dp, np.int32)
        seated[plan.target.replica, 0], self._target.unused = seats[1], False
        slots = np.stack([side.slots(plan.length) for side in (plan.source, plan.target)])
        size = min(TRANSFER_CHUNK_TOKENS, limits.page_size * limits.num_pages)
        slots = np.pad(slots, ((0, 0), (0, -plan.length % size)), constant_values=-1)
        parcels = [(pages, part) for part in np.split(slots, slots.shape[1] // size, axis=1)]
        for i, parcel in enumerate(
            parcels + [(cargo, np.array(seats)[:, None]) for cargo in states]
        ):
            if i:  # Bounds the memory of parcels on their way.
                jax.block_until_ready(self._target.seats)
            self._send(plan, *parcel, seated)

    def _send(
        self,
        plan: Plan,
        cargo: _Cargo,
        slots: Int[np.ndarray, "2 T"],
        seated: Int[np.ndarray, "dp 3"],
    ) -> None:
        source, target = self._source, self._target
        sides = Replica(source.mesh, plan.source.replica), Replica(target.mesh, plan.target.replica)
        packed = _pack(source.caches, slots[0].astype(np.int32), cargo=cargo, mesh=source.mesh)
        parcel = [move_heads(x, *sides, n) for x, n in zip(packed, self._heads[cargo], strict=True)]
        jax.block_until_ready(parcel)  # A failed move must show before the cache is donated.
        by_replica = np.full((len(seated), slots.shape[1]), -1, np.int32)
        by_replica[plan.target.replica] = slots[1]
        target.caches, target.seats = _unpack(
            target.caches, target.seats, parcel, by_replica, seated, cargo=cargo, mesh=target.mesh
        )


def _pools(caches: list[Any], kind: type) -> list[Any]:
    return jax.tree.leaves([cache for cache in caches if isinstance(cache, kind)])


def _own_slots(
    slots: Int[Array, " T"], pool: Array, caches: list[Any], kind: type
) -> Int[Array, " N"]:
    """A seat has a few slots of a state. A pair has an index key once its second token exists."""
    if kind is DeltaState:
        return slots[0] * pool.shape[1] + jnp.arange(pool.shape[1])
    ratio = paged(caches)[0].keys.shape[1] // pool.shape[1]
    return slots[ratio - 1 :: ratio] // ratio


@functools.partial(jax.jit, static_argnames=("cargo", "mesh"))
def _pack(caches: list[Any], slots: Int[Array, " T"], *, cargo: _Cargo, mesh: Mesh) -> list[Array]:
    @on_ranks(mesh, (PAGES, WHOLE), HEADS)
    def rank(caches: list[Any], slots: Array) -> list[Array]:
        pools = _pools(caches, cargo.kind)
        taken = [
            x.reshape(-1, *x.shape[2:])[_own_slots(slots, x, caches, cargo.kind)] for x in pools
        ]
        return [jnp.stack([taken[i] for i in group]) for group in cargo.groups]

    return rank(caches, slots)


@functools.partial(jax.jit, static_argnames=("cargo", "mesh"), donate_argnames=("caches", "seats"))
def _unpack(
    caches: list[Any],
    seats: Seats,
    parcel: list[Array],
    slots: Int[Array, "dp T"],
    seated: Int[Array, "dp 3"],
    *,
    cargo: _Cargo,
    mesh: Mesh,
) -> tuple[list[Any], Seats]:
    @on_ranks(mesh, (PAGES, BY_REPLICA, HEADS, BY_REPLICA, BY_REPLICA), (PAGES, BY_REPLICA))
    def rank(caches: list[Any], seats: Seats, parcel: list, slots: Array, seated: Array) -> tuple:
        own = [cache for cache in caches if isinstance(cache, cargo.kind)]
        pools, structure = jax.tree.flatten(own)
        for group, stacked in zip(cargo.groups, parcel, strict=True):
            for i, rows in zip(group, stacked, strict=True):
                pools[i] = put_slots(
                    pools[i], _own_slots(slots[0], pools[i], caches, cargo.kind), rows
                )
        written, (seat, *values) = iter(jax.tree.unflatten(structure, pools)), seated[0]
        seats = Seats._make(
            x.at[seat].set(v, mode="drop") for x, v in zip(seats, values, strict=True)
        )
        return [next(written) if isinstance(x, cargo.kind) else x for x in caches], seats

    return rank(caches, seats, parcel, slots, seated)

"""Copies a sequence's cache between meshes in fixed chunks, which bound its memory and programs.

Each chunk is gathered from the source's cache, moved, and scattered into the target's. It knows
of a cache only what `LayerCache` declares.
"""

import collections
import functools
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Int

from dsa_jax.engine.handoff.plan import TransferPlan
from dsa_jax.models.layers.cache import LayerCache, cache_specs
from dsa_jax.pallas_kernels.heads import put_slots
from dsa_jax.runtime.limits import TRANSFER_CHUNK_TOKENS
from dsa_jax.runtime.runner import Runner
from dsa_jax.runtime.runner_config import RunnerConfig
from dsa_jax.runtime.step_types import Seats
from dsa_jax.sharding.collectives import gather_cp, on_ranks, own_heads
from dsa_jax.sharding.links import open_link
from dsa_jax.sharding.mesh import BY_REPLICA, CACHE, TP, WHOLE
from dsa_jax.sharding.transfer import Replica, move_heads

type Field = Literal["paged", "state"]


class _Layout(NamedTuple):
    """How one field of every layer's cache travels."""

    field: Field
    groups: tuple[tuple[int, ...], ...]  # The arrays of one shape, which are stacked into one.
    # For each group, the heads that it has on its way, where `cp` neither cuts nor repeats them.
    source_heads: tuple[int, ...]
    target_heads: tuple[int, ...]


class KVTransfer:
    def __init__(self, source: Runner, target: Runner) -> None:
        self._source, self._target, self._link = source, target, open_link()
        self._paged, self._state = self._layout("paged"), self._layout("state")

    def _layout(self, field: Field) -> _Layout:
        groups = collections.defaultdict(list)
        sides = (_arrays(_shapes_without_cp(x.config), field) for x in (self._source, self._target))
        for i, (source, target) in enumerate(zip(*sides, strict=True)):
            groups[source.shape, source.dtype, target.shape].append(i)
        source_heads = tuple(shape[2] for shape, _, _ in groups)
        target_heads = tuple(shape[2] for _, _, shape in groups)
        return _Layout(field, tuple(map(tuple, groups.values())), source_heads, target_heads)

    def run(self, plan: TransferPlan, last_token: int) -> None:
        """Copies every layer's cache, and sets the target's seat to decode from `last_token`."""
        limits, ends = plan.target.limits, (plan.source, plan.target)
        # For other replicas the seat is out of range, and so is not written.
        seat = np.array([[limits.max_num_seqs, plan.length, last_token]] * limits.mesh.dp, np.int32)
        seat[plan.target.replica, 0] = plan.target.seat

        size = min(TRANSFER_CHUNK_TOKENS, limits.page_size * limits.num_pages)
        slots = np.stack([end.slots(plan.length) for end in ends])
        slots = np.pad(slots, ((0, 0), (0, -plan.length % size)), constant_values=-1)
        chunks = [(self._paged, x) for x in np.split(slots, slots.shape[1] // size, axis=1)]
        if self._state.groups:
            chunks.append((self._state, np.array([[end.seat] for end in ends])))
        for i, (layout, places) in enumerate(chunks):
            if i:  # Bounds the memory of chunks on their way.
                jax.block_until_ready(self._target.seats)
            self._send(plan, layout, places.astype(np.int32), seat)

    def _send(
        self,
        plan: TransferPlan,
        layout: _Layout,
        places: Int[np.ndarray, "2 T"],
        seat: Int[np.ndarray, "dp 3"],
    ) -> None:
        """`places` are the source's and the target's slots, or for a state their seats."""
        source, target = self._source, self._target
        with self._link.stage():
            gather = _gather if source.mesh.local_devices else _gather.eval_shape
            gathered = gather(
                source.caches,
                source.place(places[0], WHOLE),
                layout=layout,
                page_size=plan.source.limits.page_size,
                mesh=source.mesh,
            )
        ends = Replica(source.mesh, plan.source.replica), Replica(target.mesh, plan.target.replica)
        pairs = zip(gathered, layout.target_heads, strict=True)
        chunk = [move_heads(x, *ends, heads) for x, heads in pairs]
        with self._link.stage():
            jax.block_until_ready(chunk)  # A failed move must show before the cache is consumed.
        target_places = np.full((len(seat), places.shape[1]), -1, np.int32)
        target_places[plan.target.replica] = places[1]
        with self._link.stage():
            if target.mesh.local_devices:
                target.caches, target.seats = _scatter(
                    target.caches,
                    target.seats,
                    chunk,
                    *target.place((target_places, seat), BY_REPLICA),
                    layout=layout,
                    page_size=plan.target.limits.page_size,
                    mesh=target.mesh,
                )

    def has_consumed_cache(self) -> bool:
        """After a failure: whether it took the target's whole cache with it."""
        target = self._target
        buffers = (
            jax.tree.leaves((target.caches, target.seats)) if target.mesh.local_devices else []
        )
        return self._link.in_any_process(any(buffer.is_deleted() for buffer in buffers))


def _shapes_without_cp(config: RunnerConfig) -> list[LayerCache]:
    return config.with_limits(mesh=config.mesh._replace(cp=1)).cache_shapes(pages=1, seats=1)


def _arrays(caches: list[LayerCache], field: Field) -> list[Array]:
    return jax.tree.leaves([getattr(cache, field) for cache in caches])


def _slots_in(
    array: Array, places: Int[Array, " T"], field: Field, page_size: int
) -> Int[Array, " N"]:
    """Where these places are in an array whose first two axes are taken as one."""
    slots_per_entry = array.shape[1]
    if field == "state":
        return places[0] * slots_per_entry + jnp.arange(slots_per_entry)
    # Where neighbouring tokens share a slot, it is written once the last of them exists.
    sharing = page_size // slots_per_entry
    return places[sharing - 1 :: sharing] // sharing


@functools.partial(jax.jit, static_argnames=("layout", "page_size", "mesh"))
def _gather(
    caches: list[LayerCache],
    places: Int[Array, " T"],
    *,
    layout: _Layout,
    page_size: int,
    mesh: Mesh,
) -> list[Array]:
    @on_ranks(mesh, (cache_specs(len(caches)), WHOLE), CACHE)
    def rank(caches: list[LayerCache], places: Array) -> list[Array]:
        taken = [
            x.reshape(-1, *x.shape[2:])[_slots_in(x, places, layout.field, page_size)]
            for x in _arrays(caches, layout.field)
        ]
        stacks = [jnp.stack([taken[i] for i in group]) for group in layout.groups]
        if layout.field == "paged":
            return stacks
        pairs = zip(gather_cp(stacks, axis=2), layout.source_heads, strict=True)
        return [x[:, :, : heads // mesh.shape[TP]] for x, heads in pairs]

    return rank(caches, places)


@functools.partial(
    jax.jit, static_argnames=("layout", "page_size", "mesh"), donate_argnames=("caches", "seats")
)
def _scatter(
    caches: list[LayerCache],
    seats: Seats,
    chunk: list[Array],
    places: Int[Array, "dp T"],
    seat: Int[Array, "dp 3"],
    *,
    layout: _Layout,
    page_size: int,
    mesh: Mesh,
) -> tuple[list[LayerCache], Seats]:
    specs = cache_specs(len(caches))

    @on_ranks(mesh, (specs, BY_REPLICA, CACHE, BY_REPLICA, BY_REPLICA), (specs, BY_REPLICA))
    def rank(
        caches: list[LayerCache], seats: Seats, chunk: list, places: Array, seat: Array
    ) -> tuple:
        arrays, structure = jax.tree.flatten([getattr(cache, layout.field) for cache in caches])
        for group, stacked in zip(layout.groups, chunk, strict=True):
            for i, rows in zip(group, stacked, strict=True):
                slots = _slots_in(arrays[i], places[0], layout.field, page_size)
                own = own_heads(rows, arrays[i].shape[2], axis=1)  # Of pages, that is all of them.
                arrays[i] = put_slots(arrays[i], slots, own)
        pairs = zip(caches, jax.tree.unflatten(structure, arrays), strict=True)
        index, length, last_token = seat[0]
        seats = Seats(
            seats.lengths.at[index].set(length, mode="drop"),
            seats.last_tokens.at[index].set(last_token, mode="drop"),
        )
        return [cache._replace(**{layout.field: x}) for cache, x in pairs], seats

    return rank(caches, seats, chunk, places, seat)

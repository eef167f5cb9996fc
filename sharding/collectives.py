"""The collectives, for use inside `shard_map`. Over an axis of size 1, each does nothing."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Shaped

from dsa_jax.sharding.mesh import CP, ROW_AXES, TP


def on_ranks(mesh: Mesh, inputs: tuple[Any, ...], outputs: Any) -> Callable[..., Any]:
    """`shard_map` as a decorator: each device runs the function on its own shards.

    `inputs` and `outputs` are the `PartitionSpec`s of its arguments and results.
    """
    # `check_vma` is off because Pallas kernels do not say along which axes their results vary.
    return functools.partial(
        jax.shard_map, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False
    )


def sum_tp(x: Shaped[Array, "..."]) -> Shaped[Array, "..."]:
    """An all-reduce over `tp`."""
    return lax.psum(x, TP) if lax.axis_size(TP) > 1 else x


def gather_tp[T](tree: T, axis: int) -> T:
    """Every `tp` rank's arrays, joined along `axis` in rank order."""
    return _gather(tree, TP, axis)


def gather_cp[T](tree: T) -> T:
    """Joins the rows of all `cp` ranks, which are the rows of one replica."""
    return _gather(tree, CP, 0)


def own_rows[T](tree: T) -> T:
    """Picks this rank's rows out of what `gather_cp` returned."""
    ranks, rank = lax.axis_size(CP), lax.axis_index(CP)
    return jax.tree.map(lambda x: x.reshape(ranks, -1, *x.shape[1:])[rank], tree)


def gather_rows[T](tree: T) -> T:
    """Joins the rows of every replica, so that each process can read all of a step's results."""
    return _gather(tree, ROW_AXES, 0)


def _gather[T](tree: T, names: str | tuple[str, ...], axis: int) -> T:
    if lax.axis_size(names) == 1:
        return tree
    return jax.tree.map(lambda x: lax.all_gather(x, names, axis=axis % x.ndim, tiled=True), tree)

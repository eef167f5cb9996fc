"""The collectives, for use inside `shard_map`. Over an axis of size 1, each does nothing."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Shaped

from dsa_jax.sharding.mesh import CP, ROW_AXES, TP

# A compiler option that records collectives into a program's CUDA graph, where each would
# otherwise end it. It replaces XLA's list of what is recorded, so it repeats the defaults.
CAPTURE_COLLECTIVES = {
    "xla_gpu_enable_command_buffer": (
        "COLLECTIVES,CONDITIONAL,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,FUSION"
    )
}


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


def gather_cp[T](tree: T, axis: int = 0) -> T:
    """Joins the rows of all `cp` ranks, which are the rows of one replica, or another axis."""
    return _gather(tree, CP, axis)


def own_rows[T](tree: T) -> T:
    """Picks this rank's rows out of what `gather_cp` returned."""
    ranks, rank = lax.axis_size(CP), lax.axis_index(CP)
    return jax.tree.map(lambda x: x.reshape(ranks, -1, *x.shape[1:])[rank], tree)


def own_heads(x: Shaped[Array, "..."], count: int, axis: int) -> Shaped[Array, "..."]:
    """This `cp` rank's `count` entries along `axis`. If they run out, ranks start over."""
    return lax.dynamic_slice_in_dim(x, lax.axis_index(CP) * count % x.shape[axis], count, axis)


def rows_to_heads(x: Shaped[Array, "R shares N"]) -> Shaped[Array, "cp*R N"]:
    """Trades this `cp` rank's rows of all heads for all ranks' rows of its own share of the heads.

    Rank c gets the share `c % shares`, as in `own_heads`.
    """
    for_each_rank = jnp.tile(x, (1, lax.axis_size(CP) // x.shape[1], 1))
    return lax.all_to_all(for_each_rank, CP, split_axis=1, concat_axis=0, tiled=True)[:, 0]


def heads_to_rows(x: Shaped[Array, "cp*R N"], shares: int) -> Shaped[Array, "R shares N"]:
    """The inverse of `rows_to_heads`."""
    return lax.all_to_all(x[:, None], CP, split_axis=0, concat_axis=1, tiled=True)[:, :shares]


def gather_rows[T](tree: T) -> T:
    """Joins the rows of every replica, so that each process can read all of a step's results."""
    return _gather(tree, ROW_AXES, 0)


def _gather[T](tree: T, names: str | tuple[str, ...], axis: int) -> T:
    if lax.axis_size(names) == 1:
        return tree
    return jax.tree.map(lambda x: lax.all_gather(x, names, axis=axis % x.ndim, tiled=True), tree)

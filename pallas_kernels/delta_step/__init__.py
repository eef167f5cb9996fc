"""All that lies between a DeltaNet layer's projections, for one decoding row of each sequence.

A large batch spends most of its time on moving states. So a row's update waits beside its state,
in float32, and every fourth row writes the state with all four. That saves a third of the bytes.
"""

from jax.typing import DTypeLike

from dsa_jax.pallas_kernels.common import dispatch
from dsa_jax.pallas_kernels.delta_step.contract import HEAD_DIM, MOST_WAITING, StepArgs, Stepped

__all__ = ["MOST_WAITING", "StepArgs", "delta_step", "suits"]

_MAX_CLUSTER = 8


def suits(key_dim: int, value_dim: int, heads_per_key: int, dtype: DTypeLike) -> bool:
    """Whether a layer should decode in this way. A CPU does, to match Hopper.

    On other GPUs, XLA would be slower than the delta rule's own kernels.
    """
    if dispatch.default_card() is None:
        return True
    return _backend(key_dim, value_dim, heads_per_key, dtype) is not None


def delta_step(args: StepArgs) -> Stepped:
    backend = _backend(*args.memory.matrix, args.heads_per_key, args.projected.dtype)
    return dispatch.run(__name__, "step", args, backend)


def _backend(
    key_dim: int, value_dim: int, heads_per_key: int, dtype: DTypeLike
) -> dispatch.Backend | None:
    fits = key_dim == value_dim == HEAD_DIM and heads_per_key <= _MAX_CLUSTER
    return dispatch.mosaic_if(fits, dtype)

"""How `tp` cuts a model's weights, and how each device loads only its own shard."""

import collections
import dataclasses
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float

from dsa_jax.pallas_kernels.common.arrays import cdiv, pad_axis
from dsa_jax.sharding.mesh import TP

type Index = tuple[slice, ...]
type LogicalAxis = Literal["embed", "heads", "mlp", "vocab"] | None

# The mesh axis that cuts each logical axis of a weight. With None, every rank holds all of it.
MESH_AXES: dict[LogicalAxis, str | None] = {
    "embed": None,
    "heads": TP,
    "mlp": TP,
    "vocab": TP,
    None: None,
}


class Tensor(NamedTuple):
    """Names a tensor of a checkpoint, or a range of its rows. It holds no values."""

    name: str
    shape: tuple[int, ...]
    # If set, shards hold whole heads of this size. With fewer heads than ranks, ranks repeat them.
    head_dim: int | None = None
    rows: range | None = None  # None is all of them.

    @property
    def used_shape(self) -> tuple[int, ...]:
        return self.shape if self.rows is None else (len(self.rows), *self.shape[1:])


@dataclasses.dataclass(frozen=True)
class Parameter:
    """Describes one weight array on the mesh, fused from one or more tensors of a checkpoint.

    A rank holds its shard of each tensor, concatenated along the first axis.
    """

    tensors: tuple[Tensor, ...]
    axes: tuple[LogicalAxis, ...]  # Trailing axes that are not cut can be left out.
    dtype: Any
    ranks: int  # The size of `tp`.

    @property
    def spec(self) -> PartitionSpec:
        return PartitionSpec(*(MESH_AXES[axis] for axis in self.axes))

    @property
    def cut_axis(self) -> int | None:
        return next((i for i, axis in enumerate(self.axes) if MESH_AXES[axis] == TP), None)

    @property
    def local_shape(self) -> tuple[int, ...]:
        """The shape on one device."""
        shapes = [self._shard_shape(tensor) for tensor in self.tensors]
        return sum(shape[0] for shape in shapes), *shapes[0][1:]

    @property
    def local_bytes(self) -> int:
        return math.prod(self.local_shape) * jnp.dtype(self.dtype).itemsize

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape over the whole mesh, with any padding and repeated heads."""
        sizes = enumerate(self.local_shape)
        return tuple(n * self.ranks if i == self.cut_axis else n for i, n in sizes)

    def _shard_shape(self, tensor: Tensor) -> tuple[int, ...]:
        shape, unit = list(tensor.used_shape), tensor.head_dim or 1
        if self.cut_axis is not None:
            shape[self.cut_axis] = cdiv(shape[self.cut_axis] // unit, self.ranks) * unit
        return tuple(shape)

    def shard_index(self, tensor: Tensor, rank: int) -> Index:
        """A rank's part of a tensor. The last ranks' parts are short if padding is needed."""
        index = [slice(0, size) for size in tensor.used_shape]
        if (axis := self.cut_axis) is not None:
            size, width = tensor.used_shape[axis], self._shard_shape(tensor)[axis]
            start = rank * width
            if tensor.head_dim:
                heads = size // tensor.head_dim
                start = rank * heads // self.ranks * tensor.head_dim
            index[axis] = slice(min(start, size), min(start + width, size))
        first_row = 0 if tensor.rows is None else tensor.rows.start
        return slice(first_row + index[0].start, first_row + index[0].stop), *index[1:]

    def load(
        self, mesh: Mesh, read: Callable[[Tensor, Index, Any], Float[Array, "..."]]
    ) -> Float[Array, "..."]:
        """Reads each shard that this process needs, once, and copies it to its devices.

        `read(tensor, index, dtype)` must put its result on the default device.
        """
        devices_by_rank = collections.defaultdict(list)
        for i, device in enumerate(mesh.devices.flat):
            if device.process_index == jax.process_index():
                devices_by_rank[0 if self.cut_axis is None else i % self.ranks].append(device)
        shards = []
        for rank, devices in devices_by_rank.items():
            with jax.default_device(devices[0]):
                parts = [
                    self._pad(tensor, read(tensor, self.shard_index(tensor, rank), self.dtype))
                    for tensor in self.tensors
                ]
                shard = parts[0] if len(parts) == 1 else jnp.concatenate(parts)
            # Waiting frees the host's copy before the next is read.
            shards += jax.block_until_ready([jax.device_put(shard, d) for d in devices])
        sharding = NamedSharding(mesh, self.spec)
        return jax.make_array_from_single_device_arrays(self.shape, sharding, shards)

    def _pad(self, tensor: Tensor, part: Float[Array, "..."]) -> Float[Array, "..."]:
        shape = self._shard_shape(tensor)
        if self.cut_axis is None or part.shape == shape:
            return part
        return pad_axis(part, self.cut_axis, shape[self.cut_axis])

"""How `tp` cuts a model's tensors, and how each device comes to hold its own cut alone."""

import collections
import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float

from dsa_jax.pallas_kernels.common.arrays import cdiv, pad_axis
from dsa_jax.sharding.mesh import TP

type Index = tuple[slice, ...]


class Tensor(NamedTuple):
    """One of a checkpoint's."""

    name: str
    shape: tuple[int, ...]
    head_dim: int | None = None  # A head is never cut. With too few heads, ranks repeat them.
    rows: tuple[int, int] | None = None  # The first and the count, to take only these.

    @property
    def taken(self) -> tuple[int, ...]:
        return (self.rows[1], *self.shape[1:]) if self.rows else self.shape


@dataclasses.dataclass(frozen=True)
class Parameter:
    """An array on the mesh. A rank holds its cut of each tensor, joined along the first axis."""

    tensors: tuple[Tensor, ...]
    axis: int | None  # The one that is cut. With None, every rank holds all.
    ranks: int

    def _width(self, tensor: Tensor) -> int:
        assert self.axis is not None
        unit = tensor.head_dim or 1
        return cdiv(tensor.taken[self.axis] // unit, self.ranks) * unit

    def cut(self, tensor: Tensor, rank: int) -> Index:
        """A rank's part of a tensor. It falls short of the others' where padding is needed."""
        index = [slice(0, size) for size in tensor.taken]
        if self.axis is not None:
            size, width = tensor.taken[self.axis], self._width(tensor)
            start = rank * width
            if tensor.head_dim:
                start = rank * (size // tensor.head_dim) // self.ranks * tensor.head_dim
            index[self.axis] = slice(min(start, size), min(start + width, size))
        first = tensor.rows[0] if tensor.rows else 0
        return slice(first + index[0].start, first + index[0].stop), *index[1:]

    def _padded_shape(self, tensor: Tensor) -> tuple[int, ...]:
        return tuple(
            self._width(tensor) if i == self.axis else n for i, n in enumerate(tensor.taken)
        )

    @property
    def local_shape(self) -> tuple[int, ...]:
        shapes = list(map(self._padded_shape, self.tensors))
        return sum(shape[0] for shape in shapes), *shapes[0][1:]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(
            n * self.ranks if i == self.axis else n for i, n in enumerate(self.local_shape)
        )

    @property
    def spec(self) -> PartitionSpec:
        return PartitionSpec() if self.axis is None else PartitionSpec(*[None] * self.axis, TP)

    def load(
        self, mesh: Mesh, read: Callable[[Tensor, Index], Float[Array, "..."]]
    ) -> Float[Array, "..."]:
        """Reads each cut that this process needs, once. `read` puts it on the default device."""
        holders = collections.defaultdict(list)
        for i, device in enumerate(mesh.devices.flat):
            if device.process_index == jax.process_index():
                holders[0 if self.axis is None else i % self.ranks].append(device)
        shards = []
        for rank, devices in holders.items():
            with jax.default_device(devices[0]):
                parts = [self._pad(t, read(t, self.cut(t, rank))) for t in self.tensors]
                shard = parts[0] if len(parts) == 1 else jnp.concatenate(parts)
            # Waiting frees the host's copy before the next is read.
            shards += jax.block_until_ready([jax.device_put(shard, d) for d in devices])
        sharding = NamedSharding(mesh, self.spec)
        return jax.make_array_from_single_device_arrays(self.shape, sharding, shards)

    def _pad(self, tensor: Tensor, part: Float[Array, "..."]) -> Float[Array, "..."]:
        if self.axis is None or part.shape == self._padded_shape(tensor):
            return part
        return pad_axis(part, self.axis, self._width(tensor))

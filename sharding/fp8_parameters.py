"""How `tp` cuts an FP8 matrix, whose weights share their scales in squares of 128 x 128.

The matmul needs every square to start at a multiple of 128. A shard need not start there, and a
tensor need not end there. So a rank holds all the squares that its shard touches, with zeros past
the tensor's edge, and a `Window` says where in them the shard lies.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float

from dsa_jax.pallas_kernels.common.arrays import round_up
from dsa_jax.pallas_kernels.matmul.contract import GROUP_SIZE
from dsa_jax.sharding.parameters import Index, Parameter, Read, Tensor, pad_to


class Scaled(NamedTuple):
    """FP8 values, and the float32 scales that multiply them."""

    values: Float[Array, "O I"]
    scales: Float[Array, "O/128 I/128"] | Float[Array, "O 1"]


class Window(NamedTuple):
    """Where a tensor's shard lies, along one axis of the squares that a rank holds of it."""

    starts: tuple[int, ...]  # For each rank.
    size: int  # Of the shard.

    @property
    def held(self) -> int:
        """The size of the squares together. It is the same on every rank."""
        return round_up(max(self.starts) + self.size, GROUP_SIZE)


@dataclasses.dataclass(frozen=True)
class Fp8Parameter(Parameter):
    """A matrix that is held as a `Scaled`. For it, `load` takes a `read` that returns one too."""

    per_channel: bool  # Each output channel has a scale, and not each square.

    def window(self, tensor: Tensor, axis: int) -> Window:
        cuts = [self.shard_index(tensor, rank)[axis] for rank in range(self.ranks)]
        return Window(tuple(cut.start % GROUP_SIZE for cut in cuts), self.shard_shape(tensor)[axis])

    @property
    def local_bytes(self) -> int:
        return super().local_bytes + 4 * math.prod(self._scales_shape(self.local_shape))

    def abstract(self, mesh: Mesh | None = None) -> Any:
        scales = self._abstract(self._scales_shape(self.local_shape), jnp.float32, mesh)
        return Scaled(super().abstract(mesh), scales)

    def _scales_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (shape[0], 1) if self.per_channel else tuple(n // GROUP_SIZE for n in shape)

    def _held_shape(self, tensor: Tensor) -> tuple[int, ...]:
        return self.window(tensor, 0).held, self.window(tensor, 1).held

    def read_held(self, read: Read, tensor: Tensor, rank: int) -> Scaled:
        squares: Index = tuple(
            slice(cut.start - cut.start % GROUP_SIZE, min(round_up(cut.stop, GROUP_SIZE), size))
            for cut, size in zip(self.shard_index(tensor, rank), tensor.shape, strict=True)
        )
        (values, scales), shape = read(tensor, squares, self.dtype), self._held_shape(tensor)
        return Scaled(pad_to(values, shape), pad_to(scales, self._scales_shape(shape)))

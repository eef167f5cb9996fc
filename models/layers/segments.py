"""A step's segments: sets of rows that share its matmuls, but that each attend in their own way.

The first segment is as long as the step. A second one lies over its first rows, and each row is
padding in at least one of the two. So one program serves any split between decoding and prefill.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, Shaped

from dsa_jax.models.layers.rows import JoinedRows, Rows
from dsa_jax.models.layers.sparse_attention import Selected, Sparsity
from dsa_jax.pallas_kernels.heads import Angles
from dsa_jax.sharding.collectives import gather_cp


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Segment:
    """Rows whose spans have one size.

    Attributes:
        selected: The keys that the sparse layers so far have chosen for them.
        verifying: They are a draft's round, of which the next step may keep only the first few.
        joined: For layers with a state, if there are several `cp` ranks: the rows of them all.
    """

    rows: Rows
    selected: Selected = Selected()  # noqa: RUF009
    sparsity: Sparsity | None = dataclasses.field(default=None, metadata={"static": True})
    verifying: bool = dataclasses.field(default=False, metadata={"static": True})
    joined: JoinedRows | None = None

    def take[T](self, tree: T) -> T:
        """Its rows of arrays that have all of the step's rows."""
        return jax.tree.map(lambda x: x[: len(self.rows.lengths)], tree)


def overlay(
    segments: Sequence[Segment], values: Sequence[Shaped[Array, "rows ..."]]
) -> Shaped[Array, "R ..."]:
    """Joins an array for each segment's rows into one for the step's rows."""
    joined = values[0]
    for segment, own in zip(segments[1:], values[1:], strict=True):
        real = jnp.expand_dims(segment.rows.lengths > 0, range(1, own.ndim))
        joined = joined.at[: len(own)].set(jnp.where(real, own, segment.take(joined)))
    return joined


class Context(NamedTuple):
    """What the layers of one forward pass share. Each `cp` rank writes the keys of all ranks."""

    segments: tuple[Segment, ...]
    slots: Int[Array, " cp*R"]
    positions: Int[Array, " cp*R"]
    angles: Angles  # RoPE's, for the same rows.
    tokens: Int[Array, " R"] | None = None  # This rank's, for layers that embed n-grams.

    @staticmethod
    def of(segments: Sequence[Segment], angles: Callable[[Array], Angles]) -> "Context":
        """`angles` finds RoPE's angles from positions."""
        slots = overlay(segments, [segment.rows.slots for segment in segments])
        positions = overlay(segments, [segment.rows.positions for segment in segments])
        slots, positions = gather_cp((slots, positions))
        return Context(tuple(segments), slots, positions, angles(positions))

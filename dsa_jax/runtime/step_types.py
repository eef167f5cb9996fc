"""What a step's programs take, return and hand on to the next step.

Each (dp, cp) rank has its own spans of a batch. Replicas have their own pages and seats, and the
`cp` ranks of one replica keep equal copies of those.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Float, Int

from dsa_jax.models.drafts.domino import Rollout
from dsa_jax.models.layers.sparse_attention import Sparsity
from dsa_jax.pallas_kernels.attention.shared_prefix import (
    CHUNK_ROWS,
    MAX_CHUNKS_PER_ROW,
    SharedPrefixes,
)
from dsa_jax.sampling.logprobs import TopLogprobs


@dataclasses.dataclass(frozen=True)
class GraphDef:
    """Modules without their arrays. Programs take a flat tuple, as flattening modules is slow."""

    structure: Any
    specs: tuple[PartitionSpec, ...]
    mesh: Mesh

    @staticmethod
    def split(modules: Any, mesh: Mesh) -> tuple["GraphDef", tuple[Array, ...]]:
        weights, structure = jax.tree.flatten(modules)
        return GraphDef(structure, tuple(x.sharding.spec for x in weights), mesh), tuple(weights)

    def merge(self, weights: tuple[Array, ...]) -> Any:
        return jax.tree.unflatten(self.structure, weights)


class Seats(NamedTuple):
    """What the device knows of each running sequence, so that it need not wait for the host."""

    lengths: Int[Array, " seats"]  # Positions in the cache.
    last_tokens: Int[Array, " seats"]  # The newest token, which the next step reads.


class Batch(NamedTuple):
    """The inputs of a segment: S spans of T rows, of which B emit a token."""

    tokens: Int[Array, "S T"]
    starts: Int[Array, " S"]  # With -1, the position and the first token come from the seat.
    ends: Int[Array, " S"]  # Rows from this position on are padding.
    seats: Int[Array, " S"]
    state_reads: Int[Array, " S"]  # See `StateEntries`.
    state_writes: Int[Array, " S"]
    page_table: Int[Array, "S W"]
    emit_rows: Int[Array, " B"]  # In a round, the first row of each span.
    emit_seats: Int[Array, " B"]  # Padding is out of range, and so writes nothing.
    shared: SharedPrefixes | None


class SegmentShape(NamedTuple):
    """The shape of a step's prefill or of its decoding. Sizes are one rank's."""

    spans: int
    span_rows: int
    table_width: int
    emitters: int  # Sequences that get a token from it.
    sparsity: Sparsity | None
    rollout: Rollout | None = None  # Set if it is a draft's round.
    shared_chunks: int = 0  # See `SharedPrefixes`.

    @property
    def rows(self) -> int:
        return self.spans * self.span_rows

    @property
    def batch(self) -> Batch:
        """A `Batch` with the shape of each array in its place."""
        spans, chunks, shared = self.spans, self.shared_chunks, None
        if chunks:
            shapes = (chunks, CHUNK_ROWS), (chunks,), (chunks,), (spans, MAX_CHUNKS_PER_ROW)
            shared = SharedPrefixes._make(map(_ints, [*shapes, (spans,)]))
        tokens, page_table = (spans, self.span_rows), (spans, self.table_width)
        fields = [tokens, *[(spans,)] * 5, page_table, (self.emitters,), (self.emitters,)]
        return Batch._make([*map(_ints, fields), shared])


def _ints(shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.int32)


class Bucket(NamedTuple):
    """The shape of a step, and all else that its program depends on."""

    prefill: SegmentShape | None = None
    decode: SegmentShape | None = None

    @property
    def segments(self) -> list[SegmentShape]:
        """Those that it has. Batches and outputs come in this order too."""
        return [shape for shape in self if shape is not None]

    @property
    def batches(self) -> list[Batch]:
        return [shape.batch for shape in self.segments]


def pack_batches(batches: list[Batch], ranks: int) -> Int[np.ndarray, "ranks N"]:
    """Joins all fields into one array, since each transfer costs the host about 0.1 ms."""
    fields = [x.reshape(ranks, -1) for x in jax.tree.leaves(batches)]
    return np.concatenate(fields, axis=1, dtype=np.int32)


def unpack_batches(packed: Int[Array, "1 N"], bucket: Bucket) -> list[Batch]:
    fields, structure = jax.tree.flatten(bucket.batches)
    parts = jnp.split(packed[0], np.cumsum([field.size for field in fields[:-1]]))
    arrays = [part.reshape(field.shape) for part, field in zip(parts, fields, strict=True)]
    return jax.tree.unflatten(structure, arrays)


class Emitted(NamedTuple):
    """The results that the host reads. T is 1 except in a draft's round."""

    tokens: Int[Array, "B T"]  # The target's choice after each row.
    proposals: Int[Array, "B T-1"] | None = None
    logprobs: TopLogprobs | None = None  # As [B, T, ...], if the sampler ran.

    def count_accepted(self) -> Int[Array, " B"]:
        """How many of the first proposals equal the target's choices. It works on NumPy too."""
        proposals = self.tokens[:, :0] if self.proposals is None else self.proposals
        return (self.tokens[:, :-1] == proposals).cumprod(1).sum(1)


class SegmentOutput(NamedTuple):
    emitted: Emitted  # Greedy. The fields below stay on the device, for the sampler.
    logits: Float[Array, "B*T V/tp"]
    lengths: Int[Array, " B"]  # Positions in the cache, up to and with each emit row.
    emit_seats: Int[Array, " B"]


class ForwardOutput(NamedTuple):
    segments: list[SegmentOutput]
    hidden: Float[Array, "R E"]  # The last block's output, for prompt logprobs.

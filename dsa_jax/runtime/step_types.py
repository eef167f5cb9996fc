"""What a step's programs take, return and hand on to the next step.

Each (dp, cp) rank has its own spans of a batch. Replicas have their own pages and seats, and the
`cp` ranks of one replica keep equal copies of those.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Float, Int

from dsa_jax.models.drafts.domino import Rollout
from dsa_jax.models.layers.sparse_attention import Sparsity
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


class Bucket(NamedTuple):
    """The shape of a step, and all else that its program depends on. Sizes are one rank's."""

    spans: int
    span_rows: int
    table_width: int
    emitters: int  # Sequences that get a token from the step.
    sparsity: Sparsity | None
    rollout: Rollout | None  # Set if the step is a draft's round.

    @property
    def batch_shapes(self) -> list[tuple[int, ...]]:
        """The shapes of a `Batch`'s fields."""
        per_span, per_emitter = (self.spans,), (self.emitters,)
        tokens, page_table = (self.spans, self.span_rows), (self.spans, self.table_width)
        return [tokens, *[per_span] * 5, page_table, per_emitter, per_emitter]


class Batch(NamedTuple):
    """The inputs of a step: S spans of T rows, of which B emit a token."""

    tokens: Int[Array, "S T"]
    starts: Int[Array, " S"]  # With -1, the position and the first token come from the seat.
    ends: Int[Array, " S"]  # Rows from this position on are padding.
    seats: Int[Array, " S"]
    state_reads: Int[Array, " S"]  # See `StateEntries`.
    state_writes: Int[Array, " S"]
    page_table: Int[Array, "S W"]
    emit_rows: Int[Array, " B"]  # In a round, the first row of each span.
    emit_seats: Int[Array, " B"]  # Padding is out of range, and so writes nothing.

    @staticmethod
    def pack(fields: list[np.ndarray], ranks: int) -> Int[np.ndarray, "ranks N"]:
        """Joins the fields into one array, since each transfer costs the host about 0.1 ms."""
        return np.concatenate([x.reshape(ranks, -1) for x in fields], axis=1, dtype=np.int32)

    @staticmethod
    def unpack(packed: Int[Array, "1 N"], bucket: Bucket) -> "Batch":
        shapes = bucket.batch_shapes
        parts = jnp.split(packed[0], np.cumsum([math.prod(shape) for shape in shapes[:-1]]))
        return Batch._make(map(jnp.reshape, parts, shapes))


class Emitted(NamedTuple):
    """The results that the host reads. T is 1 except in a draft's round."""

    tokens: Int[Array, "B T"]  # The target's choice after each row.
    proposals: Int[Array, "B T-1"] | None = None
    logprobs: TopLogprobs | None = None  # As [B, T, ...], if the sampler ran.

    def count_accepted(self) -> Int[Array, " B"]:
        """How many of the first proposals equal the target's choices. It works on NumPy too."""
        proposals = self.tokens[:, :0] if self.proposals is None else self.proposals
        return (self.tokens[:, :-1] == proposals).cumprod(1).sum(1)


class ForwardOutput(NamedTuple):
    emitted: Emitted  # Greedy. The fields below stay on the device, for the sampler.
    logits: Float[Array, "B*T V/tp"]
    lengths: Int[Array, " B"]  # Positions in the cache, up to and with each emit row.
    emit_seats: Int[Array, " B"]
    hidden: Float[Array, "R E"]  # The last block's output, for prompt logprobs.

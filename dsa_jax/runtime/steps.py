"""The programs that run on the mesh, and the state that they hand on.

Each (dp, cp) rank has its own spans of a batch. Replicas have their own pages and seats, and the
`cp` ranks of one replica keep equal copies of those.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Float, Int, UInt

from dsa_jax.models.drafts.domino import Rollout
from dsa_jax.models.layers.cache import Rows, paged
from dsa_jax.models.layers.sparse_attention import Sparsity
from dsa_jax.pallas_kernels.common.arrays import map_chunks
from dsa_jax.pallas_kernels.heads import KVCache
from dsa_jax.sampling import sampler
from dsa_jax.sharding.collectives import gather_cp, gather_rows, on_ranks
from dsa_jax.sharding.mesh import DP, ROW_AXES, TP
from dsa_jax.sharding.vocabulary import Vocabulary

SAMPLED_ROWS = 256  # That the sampler holds whole logits for at a time.

WHOLE, BY_REPLICA, BY_RANK = PartitionSpec(), PartitionSpec(DP), PartitionSpec(ROW_AXES)
PAGES, LOGITS = PartitionSpec(DP, None, TP), PartitionSpec(ROW_AXES, TP)


@dataclasses.dataclass(frozen=True)
class GraphDef:
    """Modules without their arrays, since flattening them at each call is slow."""

    structure: Any
    specs: tuple[PartitionSpec, ...]
    mesh: Mesh

    @staticmethod
    def split(modules: Any, mesh: Mesh) -> tuple["GraphDef", tuple[Array, ...]]:
        weights, structure = jax.tree.flatten(modules)
        return GraphDef(structure, tuple(x.sharding.spec for x in weights), mesh), tuple(weights)

    def join(self, weights: tuple[Array, ...]) -> Any:
        return jax.tree.unflatten(self.structure, weights)


class Seats(NamedTuple):
    """What the device knows of each running sequence, so that it need not wait for the host."""

    lengths: Int[Array, " seats"]  # Positions in the cache.
    last_tokens: Int[Array, " seats"]  # The token at that position, not yet consumed.


class Bucket(NamedTuple):
    """All that a step's program depends on. Sizes are one rank's."""

    spans: int
    span_rows: int
    table_width: int
    emitters: int
    sparsity: Sparsity | None
    rollout: Rollout | None

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """Of a `Batch`."""
        spans, emitters = (self.spans,), (self.emitters,)
        return [(*spans, self.span_rows), *[spans] * 3, (*spans, self.table_width), *[emitters] * 2]


class Batch(NamedTuple):
    tokens: Int[Array, "S T"]
    starts: Int[Array, " S"]  # -1: the position and the first token come from the seat.
    ends: Int[Array, " S"]  # Rows from this position on are padding.
    seats: Int[Array, " S"]
    page_table: Int[Array, "S W"]
    emit_rows: Int[Array, " B"]  # In a round, each span's first, and all its rows follow.
    emit_seats: Int[Array, " B"]  # Padding is out of range, and so writes nothing.

    @staticmethod
    def pack(fields: list[np.ndarray], ranks: int) -> Int[np.ndarray, "ranks N"]:
        """One array, since each transfer costs the host about 0.1 ms."""
        return np.concatenate([x.reshape(ranks, -1) for x in fields], axis=1, dtype=np.int32)

    @staticmethod
    def unpack(packed: Int[Array, "1 N"], bucket: Bucket) -> "Batch":
        parts = jnp.split(packed[0], np.cumsum([math.prod(x) for x in bucket.shapes[:-1]]))
        return Batch._make(map(jnp.reshape, parts, bucket.shapes))


class Emitted(NamedTuple):
    """What the host reads. T is 1 except in a round."""

    tokens: Int[Array, "B T"]  # The target's choice after each row.
    proposals: Int[Array, "B T-1"] | None = None
    scored: sampler.Scored | None = None  # [B, T, ...], if some request was not plainly greedy.


class Forwarded(NamedTuple):
    emitted: Emitted  # Greedy.
    logits: Float[Array, "B*T V/tp"]
    lengths: Int[Array, " B"]  # Positions in the cache up to each emit row.
    emit_seats: Int[Array, " B"]
    hidden: Float[Array, "R E"]


def count_accepted(emitted: Emitted) -> Int[Array, " B"]:
    """The longest run of proposals that equals the target's choices. It takes NumPy arrays too."""
    tokens, proposals = emitted.tokens, emitted.proposals
    if proposals is None:
        return 0 * tokens[:, 0]
    return (tokens[:, :-1] == proposals).cumprod(1).sum(1)


def _commit(
    seats: Seats, emit_seats: Int[Array, " B"], lengths: Int[Array, " B"], emitted: Emitted
) -> Seats:
    """Rejected rows stay in the pages, unseen beyond the length until they are overwritten."""
    accepted = count_accepted(emitted)
    last = jnp.take_along_axis(emitted.tokens, accepted[:, None], axis=1)[:, 0]
    at, lengths, last = gather_cp(jnp.stack([emit_seats, lengths + accepted, last], axis=1)).T
    return Seats(
        seats.lengths.at[at].set(lengths, mode="drop"),
        seats.last_tokens.at[at].set(last, mode="drop"),
    )


@functools.partial(
    jax.jit,
    static_argnames=("graphdef", "bucket"),
    donate_argnames=("caches", "seats"),
)
def forward(
    weights: tuple[Array, ...],
    caches: list[KVCache],
    seats: Seats,
    packed: Int[Array, "ranks N"],
    *,
    graphdef: GraphDef,
    bucket: Bucket,
) -> tuple[list[KVCache], Seats, Forwarded]:
    """Prefill, a decode step, or with a rollout a whole round: draft, verify and commit.

    The draft's caches follow the target's.
    """
    outputs = PAGES, BY_REPLICA, Forwarded._make([WHOLE, LOGITS, BY_RANK, BY_RANK, BY_RANK])

    @on_ranks(graphdef.mesh, (graphdef.specs, PAGES, BY_REPLICA, BY_RANK), outputs)
    def rank(
        weights: tuple[Array, ...], caches: list[KVCache], seats: Seats, packed: Array
    ) -> tuple[list[KVCache], Seats, Forwarded]:
        model, draft = graphdef.join(weights)
        batch, rollout = Batch.unpack(packed, bucket), bucket.rollout
        caches, draft_caches = caches[: len(model.layers)], caches[len(model.layers) :]
        resumed = batch.starts < 0
        starts = jnp.where(resumed, seats.lengths[batch.seats], batch.starts)
        first = jnp.where(resumed, seats.last_tokens[batch.seats], batch.tokens[:, 0])
        span_rows, page_size = batch.tokens.shape[1], paged(caches)[0].keys.shape[1]
        rows = Rows.of_spans(starts, batch.ends, batch.page_table, span_rows, page_size)
        rows = rows._replace(seats=batch.seats)
        tokens, proposals = batch.tokens.at[:, 0].set(first), None
        if rollout is not None:
            proposals, draft_caches = draft.propose(
                first, rows, draft_caches, model.lexicon, rollout
            )
            tokens = tokens.at[:, 1:].set(proposals)
        outputs, caches = model(tokens.ravel(), rows, caches, bucket.sparsity, rollout is not None)
        if draft is not None:
            draft_caches = draft.append_context(outputs, rows, draft_caches)

        hidden, lengths = outputs[-1], rows.lengths[batch.emit_rows]
        logits = model.lexicon.logits(hidden[batch.emit_rows] if rollout is None else hidden)
        emitted = Emitted(
            model.lexicon.vocabulary.argmax(logits).reshape(len(lengths), -1), proposals
        )
        seats = _commit(seats, batch.emit_seats, lengths, emitted)
        return (
            caches + draft_caches,
            seats,
            Forwarded(gather_rows(emitted), logits, lengths, batch.emit_seats, hidden),
        )

    return rank(weights, caches, seats, packed)


@functools.partial(
    jax.jit, static_argnames=("mesh", "vocabulary", "search"), donate_argnames=("seats", "counts")
)
def resample(
    seats: Seats,
    counts: Int[Array, "seats V"],
    logits: Float[Array, "B*T V"],
    lengths: Int[Array, " B"],
    proposals: Int[Array, "B T-1"] | None,
    emit_seats: Int[Array, " B"],
    settings: UInt[Array, "B 10"],
    *,
    mesh: Mesh,
    vocabulary: Vocabulary,
    search: bool,
) -> tuple[Seats, Int[Array, "seats V"], Emitted]:
    """Replaces a step's greedy choices. A branch inside `forward` would make the host wait."""
    inputs = BY_REPLICA, BY_REPLICA, LOGITS, BY_RANK

    @on_ranks(mesh, inputs, (BY_REPLICA, BY_REPLICA, WHOLE))
    def rank(seats: Seats, counts: Array, logits: Array, requests: tuple) -> tuple:
        def choose(logits: Array, lengths: Array, proposals: Any, at: Array, settings: Any) -> Any:
            return sampler.sample_runs(
                vocabulary.gather(logits),
                counts[at],
                lengths,
                proposals,
                sampler.Settings.unpack(settings),
                search,
            )

        lengths, proposals, emit_seats, _ = requests
        runs = logits.reshape(len(lengths), -1, logits.shape[1])
        scored = map_chunks(choose, (runs, *requests), SAMPLED_ROWS // runs.shape[1])
        emitted = Emitted(scored.ids[..., 0], proposals, scored)
        kept = jnp.arange(runs.shape[1]) <= count_accepted(emitted)[:, None]
        at, tokens, kept = gather_cp((emit_seats[:, None], emitted.tokens, kept))
        counts = counts.at[at, tokens].add(2 * kept, mode="drop")
        return _commit(seats, emit_seats, lengths, emitted), counts, gather_rows(emitted)

    return rank(seats, counts, logits, (lengths, proposals, emit_seats, settings))


@functools.partial(jax.jit, static_argnames="mesh", donate_argnames="counts")
def set_counts(
    counts: Int[Array, "seats V"], seat: Int[Array, " dp"], row: Int[Array, " V"], *, mesh: Mesh
) -> Int[Array, "seats V"]:
    """`seat` is out of range for all replicas but one."""

    @on_ranks(mesh, (BY_REPLICA, BY_REPLICA, WHOLE), BY_REPLICA)
    def rank(counts: Array, seat: Array, row: Array) -> Array:
        return counts.at[seat[0]].set(row, mode="drop")

    return rank(counts, seat, row)


@functools.partial(jax.jit, static_argnames="graphdef")
def score_rows(
    weights: tuple[Array, ...],
    hidden: Float[Array, "R E"],
    tokens: Int[Array, " R"],
    *,
    graphdef: GraphDef,
) -> sampler.Scored:
    """`graphdef` is the lexicon's."""

    @on_ranks(graphdef.mesh, (graphdef.specs, WHOLE, WHOLE), WHOLE)
    def rank(weights: tuple[Array, ...], hidden: Array, tokens: Array) -> sampler.Scored:
        lexicon = graphdef.join(weights)
        return sampler.score(lexicon.vocabulary.gather(lexicon.logits(hidden)), tokens)

    return rank(weights, hidden, tokens)

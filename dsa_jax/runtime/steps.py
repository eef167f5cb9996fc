"""The programs that run on the mesh: the forward pass, and the sampler that may follow it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, UInt

from dsa_jax.models.layers.cache import LayerCache
from dsa_jax.models.layers.rows import Rows
from dsa_jax.pallas_kernels.common.arrays import map_chunks
from dsa_jax.runtime.step_types import Batch, Bucket, Emitted, ForwardOutput, GraphDef, Seats
from dsa_jax.sampling import penalties, sampler
from dsa_jax.sampling.logprobs import TopLogprobs, top_logprobs
from dsa_jax.sampling.settings import Settings
from dsa_jax.sharding.collectives import gather_cp, gather_rows, on_ranks
from dsa_jax.sharding.mesh import BY_RANK, BY_REPLICA, CACHE, LOGITS, WHOLE
from dsa_jax.sharding.vocabulary import Vocabulary

# Logits over the whole vocabulary exist for this many rows at a time.
SAMPLER_CHUNK_ROWS = 256
PROMPT_LOGPROB_CHUNK_ROWS = 128


@functools.partial(
    jax.jit,
    static_argnames=("graphdef", "bucket", "page_size"),
    donate_argnames=("caches", "seats"),
)
def forward(
    weights: tuple[Array, ...],
    caches: list[LayerCache],
    seats: Seats,
    packed: Int[Array, "ranks N"],
    *,
    graphdef: GraphDef,
    bucket: Bucket,
    page_size: int,
) -> tuple[list[LayerCache], Seats, ForwardOutput]:
    """A prefill step, a decode step, or a draft's whole round, with greedy choices.

    `caches` holds the target's layers and then the draft's.
    """
    output_specs = ForwardOutput._make([WHOLE, LOGITS, BY_RANK, BY_RANK, BY_RANK])

    @on_ranks(
        graphdef.mesh,
        (graphdef.specs, CACHE, BY_REPLICA, BY_RANK),
        (CACHE, BY_REPLICA, output_specs),
    )
    def rank(
        weights: tuple[Array, ...], caches: list[LayerCache], seats: Seats, packed: Array
    ) -> tuple[list[LayerCache], Seats, ForwardOutput]:
        model, draft = graphdef.merge(weights)
        caches, draft_caches = caches[: len(model.blocks)], caches[len(model.blocks) :]
        batch = Batch.unpack(packed, bucket)
        tokens, rows = _inputs(batch, seats, page_size)

        is_round, proposals = bucket.rollout is not None, None
        if is_round:
            proposals, draft_caches = draft.propose(
                tokens[:, 0], rows, draft_caches, model, bucket.rollout
            )
            tokens = tokens.at[:, 1:].set(proposals)
        outputs, caches = model(tokens.ravel(), rows, caches, bucket.sparsity, verifying=is_round)
        if draft is not None:
            draft_caches = draft.append_context(outputs, rows, draft_caches)

        hidden, lengths = outputs[-1], rows.lengths[batch.emit_rows]
        logits = model.lm_head(hidden if is_round else hidden[batch.emit_rows])
        chosen = model.lm_head.vocabulary.argmax(logits).reshape(bucket.emitters, -1)
        emitted = Emitted(chosen, proposals)
        seats = _commit(seats, batch.emit_seats, lengths, emitted)
        output = ForwardOutput(gather_rows(emitted), logits, lengths, batch.emit_seats, hidden)
        return caches + draft_caches, seats, output

    return rank(weights, caches, seats, packed)


def _inputs(batch: Batch, seats: Seats, page_size: int) -> tuple[Int[Array, "S T"], Rows]:
    """The batch's tokens and rows. A decoding span goes on from where its seat stands."""
    decoding = batch.starts < 0
    starts = jnp.where(decoding, seats.lengths[batch.seats], batch.starts)
    first_tokens = jnp.where(decoding, seats.last_tokens[batch.seats], batch.tokens[:, 0])
    rows = Rows.of_spans(starts, batch.ends, batch.page_table, batch.tokens.shape[1], page_size)
    return batch.tokens.at[:, 0].set(first_tokens), rows._replace(seats=batch.seats)


def _commit(
    seats: Seats, emit_seats: Int[Array, " B"], lengths: Int[Array, " B"], emitted: Emitted
) -> Seats:
    """Advances each seat past its accepted tokens.

    Rejected rows stay in the pages, unseen beyond the length until they are overwritten.
    """
    accepted = emitted.count_accepted()
    last = jnp.take_along_axis(emitted.tokens, accepted[:, None], axis=1)[:, 0]
    at, lengths, last = gather_cp(jnp.stack([emit_seats, lengths + accepted, last], axis=1)).T
    return Seats(
        seats.lengths.at[at].set(lengths, mode="drop"),
        seats.last_tokens.at[at].set(last, mode="drop"),
    )


@functools.partial(
    jax.jit, static_argnames=("mesh", "vocabulary", "search"), donate_argnames=("seats", "counts")
)
def sample(
    seats: Seats,
    counts: Int[Array, "seats V"],
    logits: Float[Array, "B*T V"],
    lengths: Int[Array, " B"],
    proposals: Int[Array, "B T-1"] | None,
    emit_seats: Int[Array, " B"],
    settings: UInt[Array, "B words"],
    *,
    mesh: Mesh,
    vocabulary: Vocabulary,
    search: bool,
) -> tuple[Seats, Int[Array, "seats V"], Emitted]:
    """Replaces a step's greedy choices with sampled ones, and reports their logprobs.

    It is a program of its own because a branch inside `forward` would make the host wait.
    """

    @on_ranks(mesh, (BY_REPLICA, BY_REPLICA, LOGITS, BY_RANK), (BY_REPLICA, BY_REPLICA, WHOLE))
    def rank(seats: Seats, counts: Array, logits: Array, per_sequence: tuple) -> tuple:
        def choose(logits: Array, lengths: Array, proposals: Any, at: Array, words: Array) -> Any:
            whole, settings = vocabulary.gather(logits), Settings.unpack(words)
            return sampler.sample_rounds(whole, counts[at], lengths, proposals, settings, search)

        lengths, proposals, emit_seats, _ = per_sequence
        logits = logits.reshape(len(lengths), -1, logits.shape[1])
        rows = logits.shape[1]
        logprobs = map_chunks(choose, (logits, *per_sequence), SAMPLER_CHUNK_ROWS // rows)
        emitted = Emitted(logprobs.ids[..., 0], proposals, logprobs)
        kept = jnp.arange(rows) <= emitted.count_accepted()[:, None]
        at, tokens, kept = gather_cp((emit_seats[:, None], emitted.tokens, kept))
        counts = counts.at[at, tokens].add(penalties.GENERATED * kept, mode="drop")
        return _commit(seats, emit_seats, lengths, emitted), counts, gather_rows(emitted)

    return rank(seats, counts, logits, (lengths, proposals, emit_seats, settings))


@functools.partial(jax.jit, static_argnames="mesh", donate_argnames="counts")
def set_counts(
    counts: Int[Array, "seats V"], seat: Int[Array, " dp"], row: Int[Array, " V"], *, mesh: Mesh
) -> Int[Array, "seats V"]:
    """Writes one sequence's token counts. `seat` is out of range for all replicas but its own."""

    @on_ranks(mesh, (BY_REPLICA, BY_REPLICA, WHOLE), BY_REPLICA)
    def rank(counts: Array, seat: Array, row: Array) -> Array:
        return counts.at[seat[0]].set(row, mode="drop")

    return rank(counts, seat, row)


@functools.partial(jax.jit, static_argnames="graphdef")
def prompt_logprobs(
    weights: tuple[Array, ...],
    hidden: Float[Array, "R E"],
    next_tokens: Int[Array, " R"],
    *,
    graphdef: GraphDef,
) -> TopLogprobs:
    """The logprob of the token after each row. `weights` and `graphdef` are the LM head's."""

    @on_ranks(graphdef.mesh, (graphdef.specs, WHOLE, WHOLE), WHOLE)
    def rank(weights: tuple[Array, ...], hidden: Array, next_tokens: Array) -> TopLogprobs:
        lm_head = graphdef.merge(weights)
        return top_logprobs(lm_head.vocabulary.gather(lm_head(hidden)), next_tokens)

    return rank(weights, hidden, next_tokens)

"""The programs that run the model on the mesh: the forward pass, and prompt logprobs."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from dsa_jax.models.layers.cache import LayerCache, cache_specs
from dsa_jax.models.layers.rows import JoinedRows, Rows, StateEntries
from dsa_jax.models.layers.segments import Segment, overlay
from dsa_jax.runtime.step_types import (
    Batch,
    Bucket,
    Emitted,
    ForwardOutput,
    GraphDef,
    Seats,
    SegmentOutput,
    unpack_batches,
)
from dsa_jax.sampling.logprobs import TopLogprobs, top_logprobs
from dsa_jax.sharding.collectives import gather_cp, gather_rows, on_ranks
from dsa_jax.sharding.mesh import BY_RANK, BY_REPLICA, CP, LOGITS, WHOLE

# Logits over the whole vocabulary exist for this many rows at a time.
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
    """One step, with greedy choices. It prefills, decodes or runs a draft's round, or does both.

    `caches` holds the target's layers and then the draft's.
    """
    segment_specs = SegmentOutput._make([WHOLE, LOGITS, BY_RANK, BY_RANK])
    output_specs = ForwardOutput._make([[segment_specs] * len(bucket.segments), BY_RANK])
    joins_rows = graphdef.mesh.shape[CP] > 1 and any(x.state is not None for x in caches)

    @on_ranks(
        graphdef.mesh,
        (graphdef.specs, cache_specs(len(caches)), BY_REPLICA, BY_RANK),
        (cache_specs(len(caches)), BY_REPLICA, output_specs),
    )
    def rank(
        weights: tuple[Array, ...], caches: list[LayerCache], seats: Seats, packed: Array
    ) -> tuple[list[LayerCache], Seats, ForwardOutput]:
        model, draft = graphdef.merge(weights)
        caches, draft_caches = caches[: len(model.blocks)], caches[len(model.blocks) :]
        batches, segments, tokens = unpack_batches(packed, bucket), [], []
        for shape, batch in zip(bucket.segments, batches, strict=True):
            own, rows = _tokens(batch, seats), _rows(batch, seats, shape.span_rows, page_size)
            if shape.rollout is not None:
                block = _rows(batch, seats, draft.config.block_size, page_size)
                proposals, draft_caches = draft.propose(
                    own[:, 0], block, draft_caches, model, shape.rollout
                )
                own = own.at[:, 1:].set(proposals[:, : shape.span_rows - 1])
            verifying = draft is not None and shape is bucket.decode
            joined = JoinedRows.of(rows) if joins_rows else None
            segments.append(
                Segment(rows, sparsity=shape.sparsity, verifying=verifying, joined=joined)
            )
            tokens.append(own)

        layers, caches = model(overlay(segments, [x.ravel() for x in tokens]), segments, caches)
        if draft is not None:
            draft_caches = draft.append_context(layers, segments, draft_caches)

        hidden, outputs = layers[-1], []
        for shape, batch, segment, own in zip(
            bucket.segments, batches, segments, tokens, strict=True
        ):
            is_round = shape.rollout is not None
            logits = model.lm_head(segment.take(hidden) if is_round else hidden[batch.emit_rows])
            chosen = model.lm_head.vocabulary.argmax(logits).reshape(shape.emitters, -1)
            emitted = Emitted(chosen, own[:, 1:] if is_round else None)
            lengths = segment.rows.lengths[batch.emit_rows]
            seats = commit(seats, batch.emit_seats, lengths, emitted)
            outputs.append(SegmentOutput(gather_rows(emitted), logits, lengths, batch.emit_seats))
        return caches + draft_caches, seats, ForwardOutput(outputs, hidden)

    return rank(weights, caches, seats, packed)


def _tokens(batch: Batch, seats: Seats) -> Int[Array, "S T"]:
    """A decoding span takes its first token from its seat."""
    first = jnp.where(batch.starts < 0, seats.last_tokens[batch.seats], batch.tokens[:, 0])
    return batch.tokens.at[:, 0].set(first)


def _rows(batch: Batch, seats: Seats, span_rows: int, page_size: int) -> Rows:
    """A decoding span goes on from where its seat stands."""
    starts = jnp.where(batch.starts < 0, seats.lengths[batch.seats], batch.starts)
    rows = Rows.of_spans(starts, batch.ends, batch.page_table, span_rows, page_size)
    states = StateEntries(batch.seats, batch.state_reads, batch.state_writes)
    return rows._replace(states=states, shared=batch.shared)


def commit(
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

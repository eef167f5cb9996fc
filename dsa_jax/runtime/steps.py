"""The programs that run the model on the mesh: the forward pass, and prompt logprobs."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from dsa_jax.models.layers.cache import LayerCache
from dsa_jax.models.layers.rows import Rows, StateEntries
from dsa_jax.runtime.step_types import Batch, Bucket, Emitted, ForwardOutput, GraphDef, Seats
from dsa_jax.sampling.logprobs import TopLogprobs, top_logprobs
from dsa_jax.sharding.collectives import gather_cp, gather_rows, on_ranks
from dsa_jax.sharding.mesh import BY_RANK, BY_REPLICA, CACHE, LOGITS, WHOLE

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
        seats = commit(seats, batch.emit_seats, lengths, emitted)
        output = ForwardOutput(gather_rows(emitted), logits, lengths, batch.emit_seats, hidden)
        return caches + draft_caches, seats, output

    return rank(weights, caches, seats, packed)


def _inputs(batch: Batch, seats: Seats, page_size: int) -> tuple[Int[Array, "S T"], Rows]:
    """The batch's tokens and rows. A decoding span goes on from where its seat stands."""
    decoding = batch.starts < 0
    starts = jnp.where(decoding, seats.lengths[batch.seats], batch.starts)
    first_tokens = jnp.where(decoding, seats.last_tokens[batch.seats], batch.tokens[:, 0])
    rows = Rows.of_spans(starts, batch.ends, batch.page_table, batch.tokens.shape[1], page_size)
    states = StateEntries(batch.seats, batch.state_reads, batch.state_writes)
    return batch.tokens.at[:, 0].set(first_tokens), rows._replace(states=states)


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

"""The programs that run on the device, and the state that they hand on."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from dsa_jax.engine import sampler
from dsa_jax.models.cache import LayerCache, Rows
from dsa_jax.models.sparse_config import SparseConfig


class Seats(NamedTuple):
    """What the device knows of each running sequence, so that it need not wait for the host."""

    lengths: Int[Array, " seats"]  # Positions in the cache.
    last_tokens: Int[Array, " seats"]  # The token at that position, not yet consumed.


class Batch(NamedTuple):
    tokens: Int[Array, "S T"]
    starts: Int[Array, " S"]  # -1: the position and the first token come from the seat.
    counts: Int[Array, " S"]
    seats: Int[Array, " S"]
    page_table: Int[Array, "S W"]
    emit_rows: Int[Array, " B"]
    emit_seats: Int[Array, " B"]  # Padding is out of range, and so writes nothing.


class Forwarded(NamedTuple):
    tokens: Int[Array, " B"]  # Greedy.
    logits: Float[Array, "B V"]
    hidden: Float[Array, "R E"]


# Models come as a tree definition and its leaves, since flattening one at each call is slow.
@functools.partial(
    jax.jit, static_argnames=("structure", "sparse"), donate_argnames=("caches", "seats")
)
def forward(
    weights: list[Array],
    caches: list[LayerCache],
    seats: Seats,
    batch: Batch,
    *,
    structure: Any,
    sparse: SparseConfig | None,
) -> tuple[list[LayerCache], Seats, Forwarded]:
    model = jax.tree.unflatten(structure, weights)
    resumed = batch.starts < 0
    starts = jnp.where(resumed, seats.lengths[batch.seats], batch.starts)
    first = jnp.where(resumed, seats.last_tokens[batch.seats], batch.tokens[:, 0])
    span_rows, page_size = batch.tokens.shape[1], caches[0].keys.shape[1]
    rows = Rows.of_spans(starts, batch.counts, batch.page_table, span_rows, page_size)
    hidden, caches = model(batch.tokens.at[:, 0].set(first).ravel(), rows, caches, sparse)
    logits = model.logits(hidden[batch.emit_rows])
    tokens = logits.argmax(1).astype(jnp.int32)
    seats = Seats(
        seats.lengths.at[batch.emit_seats].set(rows.lengths[batch.emit_rows], mode="drop"),
        seats.last_tokens.at[batch.emit_seats].set(tokens, mode="drop"),
    )
    return caches, seats, Forwarded(tokens, logits, hidden)


@functools.partial(jax.jit, donate_argnames=("seats", "counts"))
def resample(
    seats: Seats,
    counts: Int[Array, "seats V"],
    logits: Float[Array, "B V"],
    emit_seats: Int[Array, " B"],
    settings: sampler.Settings,
) -> tuple[Seats, Int[Array, "seats V"], sampler.Scored]:
    """Replaces a step's greedy tokens. A branch inside `forward` would make the host wait."""
    tokens = sampler.sample(logits, counts[emit_seats], seats.lengths[emit_seats], settings)
    seats = seats._replace(last_tokens=seats.last_tokens.at[emit_seats].set(tokens, mode="drop"))
    return seats, counts.at[emit_seats, tokens].add(2, mode="drop"), sampler.score(logits, tokens)


@functools.partial(jax.jit, donate_argnames="counts")
def set_counts(
    counts: Int[Array, "seats V"], seat: Int[Array, ""], row: Int[Array, " V"]
) -> Int[Array, "seats V"]:
    return counts.at[seat].set(row)


@functools.partial(jax.jit, static_argnames="structure")
def score_rows(
    weights: list[Array], hidden: Float[Array, "R E"], tokens: Int[Array, " R"], *, structure: Any
) -> sampler.Scored:
    return sampler.score(jax.tree.unflatten(structure, weights).logits(hidden), tokens)

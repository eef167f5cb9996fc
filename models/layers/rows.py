"""The rows (query tokens) of a step, and where each reads and writes the cache."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, Shaped

from dsa_jax.pallas_kernels.attention.shared_prefix import SharedPrefixes
from dsa_jax.pallas_kernels.common.arrays import pad_axis, round_up
from dsa_jax.sharding.collectives import gather_cp
from dsa_jax.sharding.mesh import CP


class StateEntries(NamedTuple):
    """For each span, which entries of a layer's `state` it starts from and ends in.

    Both are its seat, except around a snapshot: a prefill may start from one, and a span that ends
    at one writes there, for the next span to read. Decoding uses only seats.
    """

    seats: Int[Array, " S"]
    reads: Int[Array, " S"]
    writes: Int[Array, " S"]


class Rows(NamedTuple):
    """One rank's rows of a segment. Each of its S spans is R / S adjacent rows of one request."""

    positions: Int[Array, " R"]
    # How many positions the row sees: its own and all before, or 0 if it is padding.
    lengths: Int[Array, " R"]
    slots: Int[Array, " R"]  # Where keys and values go, or -1 for padding.
    page_table: Int[Array, "S W"]
    starts: Int[Array, " R"] | None = None  # Under a sliding window: the first position it sees.
    states: StateEntries | None = None
    shared: SharedPrefixes | None = None  # Only for decoding rows that attend densely.

    @staticmethod
    def of_spans(
        starts: Int[Array, " S"],
        ends: Int[Array, " S"],
        page_table: Int[Array, "S W"],
        span_rows: int,
        page_size: int,
    ) -> "Rows":
        """A span's rows have the positions from its start on, and are padding from its end on."""
        positions = starts[:, None] + jnp.arange(span_rows, dtype=jnp.int32)
        real = positions < ends[:, None]
        positions = jnp.where(real, positions, 0)
        pages = jnp.take_along_axis(page_table, positions // page_size, axis=1)
        slots = jnp.where(real, pages * page_size + positions % page_size, -1)
        lengths = jnp.where(real, positions + 1, 0)
        return Rows(positions.ravel(), lengths.ravel(), slots.ravel(), page_table)

    def within_spans(self, first: Int[Array, ""] | int, count: int) -> "Rows":
        """`count` rows of each span, for rows without a window or shared prefixes."""

        def part(x: Int[Array, " R"]) -> Int[Array, " S*count"]:
            by_span = x.reshape(len(self.page_table), -1)
            return lax.dynamic_slice_in_dim(by_span, first, count, axis=1).ravel()

        return self._replace(
            positions=part(self.positions), lengths=part(self.lengths), slots=part(self.slots)
        )


class JoinedRows(NamedTuple):
    """The N spans that all `cp` ranks have of a segment, in the order that one device would have.

    A recurrence needs that: a sequence's spans follow one another, and a snapshot is read before a
    later sequence of the step overwrites it.
    """

    order: Int[Array, " N"]  # Each span's index in what `gather_cp` returns.
    places: Int[Array, " N"]  # The inverse of `order`.
    positions: Int[Array, " N*T"]
    lengths: Int[Array, " N*T"]
    states: StateEntries

    @staticmethod
    def of(rows: Rows) -> "JoinedRows":
        assert rows.states is not None
        spans, cp = len(rows.states.seats), lax.axis_size(CP)
        positions, lengths = (x.reshape(spans, -1) for x in (rows.positions, rows.lengths))
        positions, lengths, states = gather_cp((positions, lengths, rows.states))
        # In both layouts, a sequence has the places that dealing spans out in turn would give it.
        turns = jnp.arange(spans * cp).reshape(spans, cp).T.ravel()
        used = lengths[:, 0] > 0
        same_sequence = (states.seats[:, None] == states.seats) & used[:, None] & used
        first_turns = jnp.where(same_sequence, turns, len(turns)).min(1)  # Padding goes last.
        order = jnp.lexsort((positions[:, 0], first_turns))
        positions, lengths, states = jax.tree.map(lambda x: x[order], (positions, lengths, states))
        return JoinedRows(order, jnp.argsort(order), positions.ravel(), lengths.ravel(), states)

    def sort(self, x: Shaped[Array, "N*T C"]) -> Shaped[Array, "N*T C"]:
        """Puts rows that come rank after rank into this order."""
        return x.reshape(len(self.order), -1)[self.order].reshape(x.shape)

    def unsort(self, x: Shaped[Array, "N*T C"]) -> Shaped[Array, "N*T C"]:
        return x.reshape(len(self.order), -1)[self.places].reshape(x.shape)


def pad_for_matmuls(x: Shaped[Array, "R ..."]) -> Shaped[Array, "padded ..."]:
    """Pads to a multiple of 8 rows once, where XLA would pad before each matmul."""
    return pad_axis(x, 0, round_up(len(x), 8))

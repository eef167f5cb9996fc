"""A state that holds the last few rows of each sequence, for a layer that looks back at them."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jaxtyping import Array, Int, Shaped

from dsa_jax.models.layers.cache import CacheSizes
from dsa_jax.models.layers.segments import Segment, overlay
from dsa_jax.pallas_kernels.convolution.windows import rows_of_entries, rows_to_keep, with_earlier
from dsa_jax.sharding.collectives import gather_cp, own_rows

# The `reach` rows that a layer looks back at, and then those of the last round's proposals. Every
# rank has all of it.
type RecentRows = Shaped[Array, "entries reach+proposals tp*cp ..."]


def recent_rows(sizes: CacheSizes, reach: int, dtype: Any, *width: int) -> Any:
    """The state's shape."""
    shape = sizes.seats, reach + sizes.round_rows - 1, sizes.tp * sizes.cp, *width
    return jax.ShapeDtypeStruct(shape, dtype)


def rows_before(
    state: RecentRows, entries: Int[Array, " S"], accepted: Int[Array, " S"] | None, reach: int
) -> Shaped[Array, "S reach ..."]:
    """The rows before each sequence's next position, after this many accepted proposals."""
    return rows_of_entries(state, entries, accepted, reach)[:, :, 0]


def slide(
    function: Callable[[Shaped[Array, "S reach+T ..."]], Shaped[Array, "S T N"]],
    rows: Shaped[Array, "R ..."],
    state: RecentRows,
    segments: Sequence[Segment],
    reach: int,
    before_start: int = 0,
) -> tuple[Shaped[Array, "R N"], RecentRows]:
    """Applies `function` to each span and the rows before it, and keeps the last in the state."""
    outputs = []
    for segment in segments:
        own, joined, spans = segment.take(rows), segment.joined, segment.spans
        if joined is not None:  # The span before may be another `cp` rank's.
            own = joined.sort(gather_cp(own))
        by_span = own.reshape(*spans.real.shape, *own.shape[1:])
        earlier = rows_before(state, spans.reads, spans.accepted, reach)
        # Or XLA may read them after the store below, from a copy of the whole state.
        earlier, state = lax.optimization_barrier((earlier, state))
        window = with_earlier(by_span, earlier, spans.sources, before_start)
        kept = rows_to_keep(window, spans.counts, reach, verifying=spans.accepted is not None)
        state = spans.store(state, kept[:, :, None])
        out = function(window).reshape(len(own), -1)
        outputs.append(out if joined is None else own_rows(joined.unsort(out)))
    return overlay(segments, outputs), state

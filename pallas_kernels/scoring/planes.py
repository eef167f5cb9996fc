"""Turns the output of either back end's per-row kernel into scores.

That kernel writes *planes* of `[R, columns]`: one that holds the "relu" scores, or, for "mass", one
of logits for each head. Storing the logits is cheaper than reading the keys a second time.
"""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from dsa_jax.pallas_kernels.common.arrays import map_chunks
from dsa_jax.pallas_kernels.common.dispatch import Card
from dsa_jax.pallas_kernels.common.softmax import online_softmax_mass
from dsa_jax.pallas_kernels.scoring.contract import PerRowArgs

_MAX_LOGIT_BYTES = 512 << 20

# The second argument gives each row's span, or is None if the spans divide the rows evenly.
# The result may have padding after its last column.
type PlaneKernel = Callable[
    [PerRowArgs, Int[Array, " R"] | None, Card], Float[Array, "R planes padded_C"]
]
type MassKernel = Callable[[Float[Array, "R H padded_C"], PerRowArgs], Float[Array, "R _"]]


def _mass_in_xla(logits: Float[Array, "R H padded_C"], args: PerRowArgs) -> Float[Array, "R C"]:
    return online_softmax_mass(logits[..., : args.columns])


def scores_from_planes(
    kernel: PlaneKernel, args: PerRowArgs, card: Card, mass: MassKernel = _mass_in_xla
) -> Float[Array, "R C"]:
    """Runs `kernel`, on chunks of rows if their logits would take too much memory."""
    rows, heads, _ = args.q.shape

    def score_rows(
        q: Float[Array, "R H D"],
        weights: Float[Array, "R H"],
        blocks: Int[Array, "R B"] | None,
        lengths: Int[Array, " R"],
        spans: Int[Array, " R"] | None,
    ) -> Float[Array, "R C"]:
        chunk = dataclasses.replace(args, q=q, weights=weights, blocks=blocks, lengths=lengths)
        planes = kernel(chunk, spans, card)
        if args.score == "relu":
            return planes[:, 0, : args.columns]
        return mass(planes, chunk)[:, : args.columns].astype(args.dtype)

    per_row = args.q, args.weights, args.blocks, args.lengths
    max_rows = _MAX_LOGIT_BYTES // (4 * heads * args.columns)
    if args.score == "relu" or rows <= max_rows:
        return score_rows(*per_row, None)
    spans = jnp.arange(rows, dtype=jnp.int32) // (rows // len(args.page_table))
    return map_chunks(score_rows, (*per_row, spans), max_rows)

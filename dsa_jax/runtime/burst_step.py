"""A program that runs a burst of decode steps in a loop.

Handing a program its few hundred arrays takes the host longer than a small model's step takes the
GPU. This way it does so once for all the steps.
"""

import functools

import jax
from jax import lax
from jaxtyping import Array, Int, UInt

from dsa_jax.models.layers.cache import LayerCache
from dsa_jax.pallas_kernels.common.arrays import row_major
from dsa_jax.runtime.sampler_step import sample
from dsa_jax.runtime.step_types import Bucket, Emitted, GraphDef, Seats
from dsa_jax.runtime.steps import forward
from dsa_jax.sharding.vocabulary import Vocabulary

type _State = tuple[list[LayerCache], Seats]


@functools.partial(
    jax.jit,
    static_argnames=("graphdef", "bucket", "page_size", "steps", "vocabulary", "search"),
    donate_argnames=("caches", "seats"),
)
def burst(
    weights: tuple[Array, ...],
    caches: list[LayerCache],
    seats: Seats,
    packed: Int[Array, "ranks N"],
    settings: UInt[Array, "B words"] | None,
    *,
    graphdef: GraphDef,
    bucket: Bucket,
    page_size: int,
    steps: int,
    vocabulary: Vocabulary,
    search: bool,
) -> tuple[list[LayerCache], Seats, list[Emitted]]:
    """Returns each step's tokens. They are greedy, or with `settings` a plain sampler's."""

    def step(state: _State, _: None) -> tuple[_State, Int[Array, "B 1"]]:
        caches, seats, output = forward(
            weights, *state, packed, graphdef=graphdef, bucket=bucket, page_size=page_size
        )
        [(emitted, logits, lengths, emit_seats)] = output.segments
        if settings is not None:
            seats, _, emitted = sample(
                seats, None, logits, lengths, None, emit_seats, settings, None,
                mesh=graphdef.mesh, vocabulary=vocabulary, search=search, plain=True,
            )  # fmt: skip
        # XLA may otherwise give the loop a transposed copy of every cache.
        return (jax.tree.map(row_major, caches), seats), emitted.tokens

    state, tokens = lax.scan(step, (caches, seats), length=steps)
    return *state, list(map(Emitted, tokens))

"""Domino's head: a GRU corrects each proposal by the ones before it, within a pool of ids."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from dsa_jax.models.config import ModelConfig
from dsa_jax.models.drafts.config import DominoConfig
from dsa_jax.models.layers.block import Weights, project
from dsa_jax.pallas_kernels import top_k
from dsa_jax.pallas_kernels.common.arrays import PRECISION
from dsa_jax.pallas_kernels.common.dispatch import default_device
from dsa_jax.sharding.parameters import Tensor
from dsa_jax.sharding.vocabulary import Vocabulary

# From a matrix to its product with every token's embedding.
type Tabulate = Callable[[Float[Array, "O E"]], Float[Array, "V O"]]


@dataclasses.dataclass(frozen=True)
class Rollout:
    pool_size: int | None  # None is the whole vocabulary.
    compact: bool  # Ranks exchange the pool's logits alone, and not all.


class Domino(nnx.Module):
    """Every rank holds all of it, so that the rollout needs no collective."""

    def __init__(
        self, weights: Weights, body: ModelConfig, config: DominoConfig, tabulate: Tabulate
    ) -> None:
        state, gates = config.state, 3 * config.state
        inputs = weights.param(Tensor("prefix_gru.weight_ih_l0", (gates, body.hidden)))
        # The GRU's only input is a token, so one look-up replaces its largest matmul.
        self.token_gates = nnx.Param(tabulate(inputs.get_value()))
        self.state_gates = weights.param(Tensor("prefix_gru.weight_hh_l0", (gates, state)))
        self.down = weights.param(weights.tensor("embed_proj.0", config.rank, body.hidden + state))
        self.up = weights.param(weights.tensor("embed_proj.2", body.vocab, config.rank))

    def __call__(
        self,
        hidden: Float[Array, "B T-1 E"],
        base: Float[Array, "B T-1 V/tp"],
        anchors: Int[Array, " B"],
        vocabulary: Vocabulary,
        rollout: Rollout,
    ) -> Int[Array, "B T-1"]:
        if base.shape[1] == 1:
            return vocabulary.argmax(base)
        narrow = _compact_pool if rollout.compact else _gathered_pool
        first, pool, logits = narrow(base, vocabulary, rollout.pool_size)
        from_hidden, from_state = jnp.split(self.down[...], [hidden.shape[2]], axis=1)
        # One matmul gives this step's correction and the next step's gates.
        of_state = jnp.concatenate([self.state_gates[...], from_state])
        up = self.up[...] if pool is None else self.up[...][pool]

        def advance(state: Array, gates: Array, tokens: Array) -> list[Array]:
            state = _gru(state, gates, self.token_gates[...][tokens])
            products = project(state.astype(hidden.dtype), of_state, jnp.float32)
            return [state, *jnp.split(products, [gates.shape[1]], axis=1)]

        def step(carry: tuple[Array, ...], row: tuple[Array, Array]) -> tuple[tuple, Array]:
            (state, gates, recalled), (logits, seen) = advance(*carry), row
            mixed = jax.nn.silu(seen + recalled).astype(hidden.dtype)
            if pool is None:
                tokens = (logits + project(mixed, up, jnp.float32)).argmax(1)
            else:
                logits += jnp.einsum(
                    "br,bkr->bk", mixed, up, precision=PRECISION, preferred_element_type=jnp.float32
                )
                tokens = jnp.take_along_axis(pool, logits.argmax(1, keepdims=True), axis=1)[:, 0]
            return (state, gates, tokens), tokens

        zeros = jnp.zeros((len(anchors), len(self.state_gates[...])), jnp.float32)
        state, gates, _ = advance(zeros[:, ::3], zeros, anchors)
        rows = (
            logits.swapaxes(0, 1),
            project(hidden[:, 1:], from_hidden, jnp.float32).swapaxes(0, 1),
        )
        # A loop would split the step's CUDA graph. A CPU only compiles longer without one.
        unroll = default_device().platform != "cpu"
        _, later = lax.scan(step, (state, gates, first), rows, unroll=unroll)
        return jnp.concatenate([first[:, None], later.T], axis=1)


def _gru(
    state: Float[Array, "B S"], of_state: Float[Array, "B 3*S"], of_token: Float[Array, "B 3*S"]
) -> Float[Array, "B S"]:
    """PyTorch's, from its two products."""
    (s_reset, s_keep, s_new), (t_reset, t_keep, t_new) = (
        jnp.split(x.astype(jnp.float32), 3, axis=1) for x in (of_state, of_token)
    )
    reset, keep = jax.nn.sigmoid(t_reset + s_reset), jax.nn.sigmoid(t_keep + s_keep)
    return (1 - keep) * jnp.tanh(t_new + reset * s_new) + keep * state


# The first proposal, each request's pool in ascending order, and the later rows' logits in it.
type _Pool = tuple[Int[Array, " B"], Int[Array, "B K"] | None, Float[Array, "B T-2 K"]]


def _gathered_pool(
    base: Float[Array, "B T-1 V/tp"], vocabulary: Vocabulary, size: int | None
) -> _Pool:
    whole = vocabulary.gather(base)
    first, later = whole[:, 0].argmax(1), whole[:, 1:]
    if size is None:
        return first, None, later
    pool = top_k(later.max(1), size)
    return first, pool, jnp.take_along_axis(later, pool[:, None], axis=2)


def _compact_pool(
    base: Float[Array, "B T-1 V/tp"], vocabulary: Vocabulary, size: int | None
) -> _Pool:
    first, later = vocabulary.argmax(base[:, 0]), base[:, 1:]
    if size is None:
        return first, None, vocabulary.take(later, jnp.arange(vocabulary.size)[None])
    pool = vocabulary.best(later.max(1), size)
    return first, pool, vocabulary.take(later, pool)

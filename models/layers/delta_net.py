"""Qwen3.5's Gated DeltaNet layer, whose cache is a state for each seat instead of pages.

A draft's round leaves the state as it was, and keeps its rows' updates beside it. The next round
knows from its position how many were accepted, and folds those in. So nothing is ever undone.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from dsa_jax.models.config import ModelConfig
from dsa_jax.models.layers.block import INPUTS, OUTPUTS, Mlp, RMSNorm, Weights, project, stream_norm
from dsa_jax.models.layers.cache import DeltaState, Rows
from dsa_jax.pallas_kernels import delta_rule
from dsa_jax.pallas_kernels.common.arrays import PRECISION, pad_axis
from dsa_jax.sharding.collectives import sum_tp
from dsa_jax.sharding.parameters import Tensor


class DeltaNet(nnx.Module):
    def __init__(self, weights: Weights, config: ModelConfig) -> None:
        assert config.delta is not None
        self.sizes = sizes = config.delta
        keys, values = sizes.key_heads * sizes.key_dim, sizes.value_heads * sizes.value_dim
        self.key_heads = sizes.key_heads // weights.tp

        def q_k_v(name: str, *rest: int) -> list[Tensor]:
            whole = weights.tensor(name, 2 * keys + values, *rest)
            return [whole._replace(rows=x) for x in ((0, keys), (keys, keys), (2 * keys, values))]

        widths = {"z": values, "b": sizes.value_heads, "a": sizes.value_heads}
        gates = (weights.tensor(f"in_proj_{n}", w, config.hidden) for n, w in widths.items())
        self.inputs = weights.param(*q_k_v("in_proj_qkv", config.hidden), *gates, cut=OUTPUTS)
        self.taps = weights.param(*q_k_v("conv1d", 1, sizes.window), cut=OUTPUTS)
        rates = (Tensor(weights.prefix + n, (sizes.value_heads,)) for n in ("A_log", "dt_bias"))
        self.rates = weights.param(*rates, cut=OUTPUTS)
        self.norm = RMSNorm(weights, "norm", sizes.value_dim, config.norm_eps)
        self.output = weights.param(weights.tensor("out_proj", config.hidden, values), cut=INPUTS)

    def _by_key_head(self, x: Float[Array, "*B C"]) -> Float[Array, "*B G C/G"]:
        """Each key head's q and k, and then its value heads' v: the same on every mesh."""
        keys = self.key_heads * self.sizes.key_dim
        parts = jnp.split(x, [keys, 2 * keys], axis=-1)
        return jnp.concatenate([p.reshape(*x.shape[:-1], self.key_heads, -1) for p in parts], -1)

    def __call__(
        self, x: Float[Array, "padded E"], state: DeltaState, rows: Rows, tentative: bool
    ) -> tuple[Float[Array, "padded E"], DeltaState]:
        assert rows.seats is not None
        seats, spans, heads = rows.seats, len(rows.seats), state.memory.shape[2]
        real = rows.lengths.reshape(spans, -1) > 0
        starts, counts, span_rows = rows.positions[:: real.shape[1]], real.sum(1), real.shape[1]
        joined = project(x, self.inputs[...])[: real.size].reshape(*real.shape, -1)
        channels = len(self.taps[...])
        raw, z, b, a = jnp.split(joined, [channels, -2 * heads, -heads], axis=2)

        fresh = (starts == 0) & (counts > 0)
        accepted = (
            jnp.where(fresh, 0, starts - state.length[seats, 0, 0]) if tentative else 0 * starts
        )
        # A prompt's spans follow one another. Only its last stores what is not the memory.
        follows = (jnp.roll(seats, 1) == seats) & (counts > 0) & (jnp.arange(spans) > 0)
        stores = jnp.where((counts > 0) & ~jnp.roll(follows, -1), seats, len(state.memory))
        raw, back = self._by_key_head(raw), self.sizes.window - 1
        earlier = jnp.where(
            fresh[:, None, None, None], 0, _rows_from(state.recent[seats], accepted, back)
        )
        if span_rows >= back:
            earlier = jnp.where(
                follows[:, None, None, None], jnp.roll(raw[:, -back:], 1, 0), earlier
            )
        window = jnp.concatenate([earlier, raw], axis=1)
        inputs = self._rule_inputs(window, b, a, real)

        precision = PRECISION if x.dtype == jnp.float32 else None
        if tentative:
            out, changes = _verify(state, seats, accepted, inputs, precision)
            changes |= {"recent": window, "length": starts[:, None, None]}
        else:
            recent = pad_axis(_rows_from(window, counts, back), 1, state.recent.shape[1])
            changes = {"recent": recent, "length": (starts + counts)[:, None, None]}
            if span_rows == 1:
                before = jnp.where(fresh[:, None, None, None], 0, state.memory[seats, 0])
                out, memory = delta_rule.one_row(before, inputs)
                changes["memory"] = memory[:, None]
            else:
                out, pool = _prefill(state.memory, seats, fresh, inputs, precision)
                state = state._replace(memory=pool)
        stored = {n: getattr(state, n).at[stores].set(v, mode="drop") for n, v in changes.items()}

        gate = jax.nn.silu(z.astype(jnp.float32)).reshape(*real.shape, heads, -1)
        mixed = (self.norm(out.swapaxes(1, 2)) * gate).astype(x.dtype).reshape(real.size, -1)
        return sum_tp(project(pad_axis(mixed, 0, len(x)), self.output[...])), state._replace(
            **stored
        )

    def _rule_inputs(
        self,
        window: Float[Array, "S window-1+T G C/G"],
        b: Float[Array, "S T H"],
        a: Float[Array, "S T H"],
        real: Array,
    ) -> delta_rule.Inputs:
        """With the head's axis before the row's."""
        (spans, span_rows, heads), key_dim = b.shape, self.sizes.key_dim
        taps = self._by_key_head(self.taps[...][:, 0].T).astype(jnp.float32)
        mixed = jax.nn.silu(sum(tap * window[:, i : i + span_rows] for i, tap in enumerate(taps)))
        q, k, v = jnp.split(mixed, [key_dim, 2 * key_dim], axis=3)
        q, k = (x * lax.rsqrt(jnp.square(x).sum(3, keepdims=True) + 1e-6) for x in (q, k))
        q, k = (x.repeat(heads // self.key_heads, axis=2) for x in (q * key_dim**-0.5, k))
        log_rate, bias = jnp.split(self.rates[...].astype(jnp.float32), 2)
        gates = (
            jax.nn.sigmoid(b.astype(jnp.float32)),
            -jnp.exp(log_rate) * jax.nn.softplus(a + bias),
        )
        beta, decay = (jnp.where(real[..., None], x, 0) for x in gates)
        v = v.reshape(spans, span_rows, heads, -1)
        return delta_rule.Inputs._make(x.swapaxes(1, 2) for x in (q, k, v, beta, decay))


def _rows_from(x: Float[Array, "S N ..."], first: Int[Array, " S"], count: int) -> Array:
    return jax.vmap(lambda rows, at: lax.dynamic_slice_in_dim(rows, at, count))(x, first)


def _prefill(
    pool: Float[Array, "seats 1 H K V"],
    seats: Int[Array, " S"],
    fresh: Array,
    inputs: delta_rule.Inputs,
    precision: Any,
) -> tuple[Float[Array, "S H T V"], Float[Array, "seats 1 H K V"]]:
    """Each span is a chunk. Only their products with the memory run one after another."""

    def one_span(pool: Array, span: tuple[Array, Array, delta_rule.Chunk]) -> tuple[Array, Array]:
        seat, fresh, chunk = span
        memory = jnp.where(fresh, 0, pool[seat, 0])
        out, updates = delta_rule.read(memory, chunk, precision)
        memory = delta_rule.fold(memory, chunk.k, chunk.decays, updates, out.shape[1], precision)
        return pool.at[seat, 0].set(memory), out

    pool, out = lax.scan(one_span, pool, (seats, fresh, delta_rule.prepare(inputs, precision)))
    return out, pool


def _verify(
    state: DeltaState,
    seats: Int[Array, " S"],
    accepted: Int[Array, " S"],
    inputs: delta_rule.Inputs,
    precision: Any,
) -> tuple[Float[Array, "S H T V"], dict[str, Array]]:
    assert state.keys is not None and state.decays is not None and state.updates is not None
    k, decays, updates = (x[seats, 0] for x in (state.keys, state.decays, state.updates))
    memory = delta_rule.fold(
        state.memory[seats, 0], k, decays, updates, accepted[:, None], precision
    )
    chunk = delta_rule.prepare(inputs, precision)
    out, updates = delta_rule.read(memory, chunk, precision)
    changes = {"memory": memory, "keys": chunk.k, "decays": chunk.decays, "updates": updates}
    return out, {name: x[:, None] for name, x in changes.items()}


class DeltaLayer(nnx.Module):
    def __init__(self, weights: Weights, config: ModelConfig) -> None:
        self.mixer_norm = stream_norm(weights, "input_layernorm", config)
        self.mixer = DeltaNet(weights / "linear_attn", config)
        self.mlp_norm = stream_norm(weights, "post_attention_layernorm", config)
        self.mlp = Mlp(weights / "mlp", config)

    @functools.partial(jax.jit, static_argnames="tentative")
    def __call__(
        self, x: Float[Array, "R E"], state: DeltaState, rows: Rows, tentative: bool
    ) -> tuple[Float[Array, "R E"], DeltaState]:
        mixed, state = self.mixer(self.mixer_norm(x), state, rows, tentative)
        x += mixed
        return x + self.mlp(self.mlp_norm(x)), state

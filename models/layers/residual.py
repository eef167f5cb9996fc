"""How the halves of a block read the residual and add to it: one pre-norm stream, or several."""

import dataclasses
from collections.abc import Callable
from typing import Protocol

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from dsa_jax.models.layers.linear import Linear
from dsa_jax.models.layers.norm import NormSpec, RMSNorm
from dsa_jax.models.layers.weights import Weights


class Connection(Protocol):
    @property
    def largest_gains(self) -> Float[Array, " E"]:
        """What it returns is no larger than an RMSNorm with these gains could make it."""

    def __call__(self, residual: Float[Array, "R streams*E"], /) -> Float[Array, "R E"]:
        """The input of a mixer or a feed-forward."""

    def add(
        self, residual: Float[Array, "R streams*E"], out: Float[Array, "R E"]
    ) -> Float[Array, "R streams*E"]:
        """The residual, with that half's output."""


@dataclasses.dataclass(frozen=True)
class PreNormSpec:
    """The usual residual: one stream, with an RMSNorm before each half and before the LM head."""

    hidden_size: int
    norm: NormSpec
    streams = 1

    @property
    def head_norm(self) -> NormSpec | None:
        return self.norm

    def connections(self, weights: Weights) -> list[Connection]:
        """A block's two: the mixer's, and the feed-forward's."""
        names = "input_layernorm", "post_attention_layernorm"
        return [_PreNorm(weights, name, self.hidden_size, self.norm) for name in names]

    def merger(self, weights: Weights) -> Callable[[Array], Array] | None:
        """What makes one stream of several, after the last block."""
        return None

    def workspace_per_row(self, itemsize: int) -> int:
        return 0  # The mixers' estimates have room for it.


@dataclasses.dataclass(frozen=True)
class StreamsSpec:
    """Hyper-connections: several streams, which learned gates mix for each half and write to.

    Attributes:
        rank: Of the projection that makes the gates for reading.
    """

    hidden_size: int
    norm: NormSpec
    streams: int
    rank: int
    head_norm = None

    def connections(self, weights: Weights) -> list[Connection]:
        names = "attn_hyper_connection", "mlp_hyper_connection"
        return [_HyperConnection(weights / name, self) for name in names]

    def merger(self, weights: Weights) -> Callable[[Array], Array] | None:
        return _StreamReader(weights / "hyper_connection_mixer", self)

    def workspace_per_row(self, itemsize: int) -> int:
        return 5 * self.streams * self.hidden_size * itemsize


type ResidualSpec = PreNormSpec | StreamsSpec


class _PreNorm(RMSNorm):
    def add(self, residual: Float[Array, "R E"], out: Float[Array, "R E"]) -> Float[Array, "R E"]:
        return residual + out


class _StreamReader(nnx.Module):
    def __init__(self, weights: Weights, spec: StreamsSpec) -> None:
        self.streams, width = spec.streams, spec.streams * spec.hidden_size
        self.norm = RMSNorm(weights, "hc_norm", width, spec.norm, groups=spec.streams)
        self.down = _whole(weights, "input_mix_weight_down", spec.rank, width)
        self.up = _whole(weights, "input_mix_weight_up", width, spec.rank)

    @property
    def largest_gains(self) -> Float[Array, " E"]:
        return self.norm.largest_gains

    def __call__(self, residual: Float[Array, "R streams*E"]) -> Float[Array, "R E"]:
        normed = self.norm(residual)
        low = jax.nn.silu(self.down(normed, jnp.float32) / self.streams).astype(normed.dtype)
        gated = jax.nn.sigmoid(self.up(low).astype(jnp.float32)) * normed
        return gated.reshape(len(gated), self.streams, -1).mean(1).astype(residual.dtype)


class _HyperConnection(_StreamReader):
    def __init__(self, weights: Weights, spec: StreamsSpec) -> None:
        super().__init__(weights, spec)
        width = spec.streams * spec.hidden_size
        self.inject = _whole(weights, "block_inject_weight", spec.streams, width)

    def add(
        self, residual: Float[Array, "R streams*E"], out: Float[Array, "R E"]
    ) -> Float[Array, "R streams*E"]:
        # XLA shares this norm with the one that `__call__` took.
        gains = 2 * jax.nn.sigmoid(self.inject(self.norm(residual), jnp.float32) / self.streams)
        added = (gains[:, :, None] * out[:, None]).reshape(residual.shape)
        return (residual + added).astype(residual.dtype)


def _whole(weights: Weights, name: str, outputs: int, inputs: int) -> Linear:
    return Linear(
        weights, weights.tensor(name, outputs, inputs, quantizable=False), axes=(None, None)
    )

"""The parts of a transformer layer. Each weight's shape and cut are declared once, here.

Modules are called inside `shard_map`, where they see one rank's weights.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from dsa_jax.models.config import ModelConfig
from dsa_jax.models.layers.cache import Rows
from dsa_jax.models.layers.sparse_attention import Selected, Sparsity, attend
from dsa_jax.models.sparse_config import Role
from dsa_jax.pallas_kernels.common.arrays import PRECISION, pad_axis
from dsa_jax.pallas_kernels.heads import (
    Angles,
    KVCache,
    Queries,
    as_queries,
    norm_and_rope,
    prepare_heads,
)
from dsa_jax.sharding.collectives import gather_cp, own_rows, sum_tp
from dsa_jax.sharding.mesh import CP
from dsa_jax.sharding.parameters import Parameter, Tensor

OUTPUTS, INPUTS = 0, 1  # A linear layer's axes.


@dataclasses.dataclass(frozen=True)
class Weights:
    """Where modules get their arrays, by checkpoint name."""

    get: Callable[[Parameter], Any]
    tp: int = 1
    prefix: str = ""

    def __truediv__(self, name: object) -> "Weights":
        return dataclasses.replace(self, prefix=f"{self.prefix}{name}.")

    def tensor(self, name: str, *shape: int, head_dim: int | None = None) -> Tensor:
        return Tensor(f"{self.prefix}{name}.weight", shape, head_dim)

    def param(self, *tensors: Tensor, cut: int | None = None) -> nnx.Param:
        return nnx.Param(self.get(Parameter(tensors, cut, self.tp)))


def project(
    x: Float[Array, "*B I"], weight: Float[Array, "O I"], dtype: Any = None
) -> Float[Array, "*B O"]:
    precision = PRECISION if x.dtype == jnp.float32 else None
    return jnp.einsum("...i,oi->...o", x, weight, precision=precision, preferred_element_type=dtype)


class RMSNorm(nnx.Module):
    def __init__(
        self, weights: Weights, name: str, width: int, eps: float, offset: bool = False
    ) -> None:
        self.weight, self.eps, self.offset = weights.param(weights.tensor(name, width)), eps, offset

    def __call__(self, x: Float[Array, "*B D"]) -> Float[Array, "*B D"]:
        wide = x.astype(jnp.float32)
        scale = jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + self.eps)
        gain = self.weight[...].astype(jnp.float32)
        return (wide * scale * (1 + gain if self.offset else gain)).astype(x.dtype)


def stream_norm(weights: Weights, name: str, config: ModelConfig) -> RMSNorm:
    return RMSNorm(weights, name, config.hidden, config.norm_eps, offset=config.delta is not None)


class Mlp(nnx.Module):
    def __init__(self, weights: Weights, config: ModelConfig) -> None:
        wide = (weights.tensor(f"{n}_proj", config.mlp, config.hidden) for n in ("gate", "up"))
        self.gate_up = weights.param(*wide, cut=OUTPUTS)
        self.down = weights.param(
            weights.tensor("down_proj", config.hidden, config.mlp), cut=INPUTS
        )

    def __call__(self, x: Float[Array, "R E"]) -> Float[Array, "R E"]:
        gate, up = jnp.split(project(x, self.gate_up[...]), 2, axis=1)
        mixed = (jax.nn.silu(gate.astype(jnp.float32)) * up).astype(x.dtype)
        return sum_tp(project(mixed, self.down[...]))


def head_tensor(weights: Weights, config: ModelConfig, name: str) -> Tensor:
    """The projection to q, k or v. In a hybrid model, each head's q is followed by its gate."""
    head = config.head_dim * (2 if name == "q" and config.delta else 1)
    width = (config.heads if name == "q" else config.kv_heads) * head
    return weights.tensor(f"{name}_proj", width, config.hidden, head_dim=head)


class Projections(nnx.Module):
    """The weights of attention."""

    def __init__(self, weights: Weights, config: ModelConfig) -> None:
        self.head_dim, self.eps = config.head_dim, config.norm_eps
        self.gated, self.rope = config.delta is not None, config.rope
        self.qkv = weights.param(*(head_tensor(weights, config, n) for n in "qkv"), cut=OUTPUTS)
        output = weights.tensor("o_proj", config.hidden, config.heads * config.head_dim)
        self.output = weights.param(output, cut=INPUTS)
        norms = (weights.tensor(f"{name}_norm", config.head_dim) for name in "qk")
        self.gains = weights.param(*norms) if config.qk_norm else None

    def heads(
        self, x: Float[Array, "R E"], angles: Angles, cache: KVCache, slots: Int[Array, " cp*R"]
    ) -> tuple[Queries, KVCache, Float[Array, "R H D"] | None]:
        """The queries, the cache with these rows' keys and values in it, and any gates.

        `angles` and `slots` are those of every `cp` rank's rows.
        """
        joined = project(x, self.qkv[...]).reshape(len(x), -1, self.head_dim)
        gains = None if self.gains is None else self.gains[...]
        gates, kv_heads, arrange = None, cache.keys.shape[2], self.rope.arrange
        if self.gated and gains is not None:
            q, k, v = jnp.split(joined, [-2 * kv_heads, -kv_heads], axis=1)
            gates, joined = q[:, 1::2], jnp.concatenate([arrange(q[:, ::2]), arrange(k), v], axis=1)
            gains = arrange(1 + gains.astype(jnp.float32).reshape(2, -1)).ravel()
        if (ranks := jax.lax.axis_size(CP)) == 1:
            return *prepare_heads(joined, gains, self.eps, angles, cache, slots), gates
        assert not self.gated
        q, kv = jnp.split(joined[: len(slots) // ranks], [-2 * kv_heads], axis=1)
        q = norm_and_rope(
            q, None if gains is None else gains[: self.head_dim], self.eps, own_rows(angles)
        )
        return as_queries(q, cache), self.append_context(kv, angles, cache, slots), None

    def append_context(
        self,
        kv: Float[Array, "R 2*G D"],
        angles: Angles,
        cache: KVCache,
        slots: Int[Array, " cp*R"],
    ) -> KVCache:
        """Caches the keys and values of every `cp` rank's rows."""
        gains = None if self.gains is None else self.gains[...]
        return prepare_heads(gather_cp(kv), gains, self.eps, angles, cache, slots)[1]

    def merge(
        self, mixed: Float[Array, "R H D"], gates: Float[Array, "R H D"] | None
    ) -> Float[Array, "R E"]:
        if gates is not None:
            mixed = (mixed * jax.nn.sigmoid(gates.astype(jnp.float32))).astype(mixed.dtype)
        return sum_tp(project(mixed.reshape(len(mixed), -1), self.output[...]))


class Layer(nnx.Module):
    def __init__(self, weights: Weights, config: ModelConfig) -> None:
        self.attention_norm = stream_norm(weights, "input_layernorm", config)
        self.attention = Projections(weights / "self_attn", config)
        self.mlp_norm = stream_norm(weights, "post_attention_layernorm", config)
        self.mlp = Mlp(weights / "mlp", config)

    # Jitted, so that layers of one role are traced and lowered once.
    @functools.partial(jax.jit, static_argnames=("role", "sparsity"))
    def __call__(
        self,
        x: Float[Array, "R E"],
        angles: Angles,
        cache: KVCache,
        rows: Rows,
        selected: Selected,
        role: Role,
        sparsity: Sparsity | None,
    ) -> tuple[Float[Array, "R E"], KVCache, Selected]:
        """`x` may end with more padding than `rows` has."""
        q, cache, gates = self.attention.heads(self.attention_norm(x), angles, cache, rows.slots)
        mixed, selected = attend(q, cache, rows, selected, role, sparsity)
        x += self.attention.merge(pad_axis(mixed, 0, len(x)), gates)
        return x + self.mlp(self.mlp_norm(x)), cache, selected


def declared(build: Callable[[Weights], Any], tp: int = 1) -> list[Parameter]:
    """The parameters that `build` asks for. Nothing is loaded."""
    parameters = []

    def note(parameter: Parameter) -> jax.ShapeDtypeStruct:
        parameters.append(parameter)
        return jax.ShapeDtypeStruct(parameter.shape, jnp.float32)

    build(Weights(note, tp))
    return parameters


def tensor_shapes(parameters: list[Parameter]) -> dict[str, tuple[int, ...]]:
    """The tensors that a checkpoint must hold."""
    return {tensor.name: tensor.shape for p in parameters for tensor in p.tensors}

"""Qwen3 as Flax NNX modules. Llama is the same network without the query and key norms."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from dsa_jax.models.attention import Selected, attend
from dsa_jax.models.cache import LayerCache, Rows
from dsa_jax.models.config import ModelConfig
from dsa_jax.models.rope import Angles, rotate
from dsa_jax.models.sparse_config import Role, SparseConfig
from dsa_jax.pallas_kernels.arrays import PRECISION


@dataclasses.dataclass(frozen=True)
class Weights:
    """Where modules get their tensors, by checkpoint name and shape."""

    get: Callable[[str, tuple[int, ...]], Any]
    prefix: str = ""

    def __truediv__(self, name: object) -> "Weights":
        return Weights(self.get, f"{self.prefix}{name}.")

    def param(self, *shape: int) -> nnx.Param:
        return nnx.Param(self.get(f"{self.prefix}weight", shape))


class Linear(nnx.Module):
    def __init__(self, weights: Weights, inputs: int, outputs: int) -> None:
        self.weight = weights.param(outputs, inputs)

    def __call__(self, x: Float[Array, "R I"], dtype: Any = None) -> Float[Array, "R O"]:
        precision = PRECISION if x.dtype == jnp.float32 else None
        return jnp.einsum(
            "ri,oi->ro", x, self.weight[...], precision=precision, preferred_element_type=dtype
        )


class RMSNorm(nnx.Module):
    def __init__(self, weights: Weights, width: int, eps: float) -> None:
        self.weight, self.eps = weights.param(width), eps

    def __call__(self, x: Float[Array, "*B D"]) -> Float[Array, "*B D"]:
        wide = x.astype(jnp.float32)
        scale = jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + self.eps)
        return (wide * scale * self.weight[...]).astype(x.dtype)


class Mlp(nnx.Module):
    def __init__(self, weights: Weights, config: ModelConfig) -> None:
        self.gate_proj = Linear(weights / "gate_proj", config.hidden, config.mlp)
        self.up_proj = Linear(weights / "up_proj", config.hidden, config.mlp)
        self.down_proj = Linear(weights / "down_proj", config.mlp, config.hidden)

    def __call__(self, x: Float[Array, "R E"]) -> Float[Array, "R E"]:
        gate = jax.nn.silu(self.gate_proj(x).astype(jnp.float32))
        return self.down_proj((gate * self.up_proj(x)).astype(x.dtype))


class Projections(nnx.Module):
    """The weights of attention."""

    def __init__(self, weights: Weights, config: ModelConfig) -> None:
        self.head_dim, self.qk_norm = config.head_dim, config.qk_norm
        queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
        self.q_proj = Linear(weights / "q_proj", config.hidden, queries)
        self.k_proj = Linear(weights / "k_proj", config.hidden, keys)
        self.v_proj = Linear(weights / "v_proj", config.hidden, keys)
        self.o_proj = Linear(weights / "o_proj", queries, config.hidden)
        if config.qk_norm:
            self.q_norm = RMSNorm(weights / "q_norm", config.head_dim, config.norm_eps)
            self.k_norm = RMSNorm(weights / "k_norm", config.head_dim, config.norm_eps)

    def heads(
        self, x: Float[Array, "R E"], angles: Angles
    ) -> tuple[Float[Array, "R H D"], Float[Array, "R G D"], Float[Array, "R G D"]]:
        projections = self.q_proj, self.k_proj, self.v_proj
        q, k, v = (project(x).reshape(len(x), -1, self.head_dim) for project in projections)
        if self.qk_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        return rotate(q, angles), rotate(k, angles), v


class Layer(nnx.Module):
    def __init__(self, weights: Weights, config: ModelConfig) -> None:
        norm = functools.partial(RMSNorm, width=config.hidden, eps=config.norm_eps)
        self.attention_norm = norm(weights / "input_layernorm")
        self.attention = Projections(weights / "self_attn", config)
        self.mlp_norm = norm(weights / "post_attention_layernorm")
        self.mlp = Mlp(weights / "mlp", config)

    # Jitted, so that layers of one role are traced and lowered once.
    @functools.partial(jax.jit, static_argnames=("role", "sparse"))
    def __call__(
        self,
        x: Float[Array, "R E"],
        angles: Angles,
        cache: LayerCache,
        rows: Rows,
        selected: Selected,
        role: Role,
        sparse: SparseConfig | None,
    ) -> tuple[Float[Array, "R E"], LayerCache, Selected]:
        q, k, v = self.attention.heads(self.attention_norm(x), angles)
        cache = cache.write(rows.slots, k, v)
        mixed, selected = attend(q, cache, rows, selected, role, sparse)
        x += self.attention.o_proj(mixed.reshape(len(x), -1))
        return x + self.mlp(self.mlp_norm(x)), cache, selected


class Qwen3(nnx.Module):
    def __init__(self, weights: Weights, config: ModelConfig) -> None:
        self.config, body = config, weights / "model"
        self.embedding = Linear(body / "embed_tokens", config.hidden, config.vocab)
        self.layers = nnx.List([Layer(body / "layers" / i, config) for i in range(config.layers)])
        self.norm = RMSNorm(body / "norm", config.hidden, config.norm_eps)
        if not config.tied:
            self.lm_head = Linear(weights / "lm_head", config.hidden, config.vocab)

    def __call__(
        self,
        tokens: Int[Array, " R"],
        rows: Rows,
        caches: list[LayerCache],
        sparse: SparseConfig | None,
    ) -> tuple[Float[Array, "R E"], list[LayerCache]]:
        """The one forward pass: the last layer's output for each row, and the written caches."""
        x = self.embedding.weight[...][tokens]
        angles = self.config.rope.angles(rows.positions, self.config.head_dim)
        roles = sparse.layer_roles(len(caches)) if sparse else ("dense",) * len(caches)
        selected, written = Selected(), []
        for layer, cache, role in zip(self.layers, caches, roles, strict=True):
            x, cache, selected = layer(x, angles, cache, rows, selected, role, sparse)
            written.append(cache)
        return x, written

    def logits(self, x: Float[Array, "R E"]) -> Float[Array, "R V"]:
        head = self.embedding if self.config.tied else self.lm_head
        return head(self.norm(x), jnp.float32)


def tensor_shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    """The tensors that a checkpoint must hold."""
    shapes: dict[str, tuple[int, ...]] = {}

    def note(name: str, shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
        shapes[name] = shape
        return jax.ShapeDtypeStruct(shape, jnp.float32)

    Qwen3(Weights(note), config)
    return shapes

"""Qwen3 as Flax NNX modules. Llama is the same network without the query and key norms."""

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int, Shaped

from dsa_jax.models.attention import Selected, Sparsity
from dsa_jax.models.cache import Rows
from dsa_jax.models.config import ModelConfig
from dsa_jax.models.layers import OUTPUTS, Layer, RMSNorm, Weights, project
from dsa_jax.pallas_kernels.arrays import pad_axis, round_up
from dsa_jax.pallas_kernels.heads import LayerCache
from dsa_jax.sharding.collectives import gather_cp
from dsa_jax.sharding.vocabulary import Vocabulary


def _pad_rows(x: Shaped[Array, "R ..."]) -> Shaped[Array, "padded ..."]:
    """XLA would pad before each matmul, and for a single row convert the whole head to float32."""
    return pad_axis(x, 0, round_up(len(x), 8))


class Lexicon(nnx.Module):
    """Both ends of the network, cut along the vocabulary. A draft borrows them."""

    def __init__(self, weights: Weights, config: ModelConfig) -> None:
        self.vocabulary, self.tied = Vocabulary.over(config.vocab, weights.tp), config.tied
        shape = config.vocab, config.hidden
        self.embedding = weights.param(weights.tensor("model.embed_tokens", *shape), cut=OUTPUTS)
        self.norm = RMSNorm(weights, "model.norm", config.hidden, config.norm_eps)
        if not config.tied:
            self.head = weights.param(weights.tensor("lm_head", *shape), cut=OUTPUTS)

    def embed(self, tokens: Int[Array, " R"]) -> Float[Array, "R E"]:
        return self.vocabulary.embed(self.embedding[...], tokens)

    def unembed(self, normed: Float[Array, "*B E"]) -> Float[Array, "*B V/tp"]:
        return project(normed, (self.embedding if self.tied else self.head)[...], jnp.float32)

    def logits(self, x: Float[Array, "R E"]) -> Float[Array, "R V/tp"]:
        return lax.optimization_barrier(self.unembed(self.norm(_pad_rows(x))))[: len(x)]


class Qwen3(nnx.Module):
    def __init__(self, weights: Weights, config: ModelConfig) -> None:
        self.config, self.lexicon = config, Lexicon(weights, config)
        layers = weights / "model" / "layers"
        self.layers = nnx.List([Layer(layers / i, config) for i in range(config.layers)])

    def __call__(
        self,
        tokens: Int[Array, " R"],
        rows: Rows,
        caches: list[LayerCache],
        sparsity: Sparsity | None,
    ) -> tuple[list[Float[Array, "R E"]], list[LayerCache]]:
        """The one forward pass: each layer's output for each row, and the written caches."""
        x = self.lexicon.embed(_pad_rows(tokens))
        angles = self.config.rope.angles(gather_cp(rows.positions), self.config.head_dim)
        roles = sparsity.config.layer_roles(len(caches)) if sparsity else ("dense",) * len(caches)
        selected, outputs, written = Selected(), [], []
        for layer, cache, role in zip(self.layers, caches, roles, strict=True):
            x, cache, selected = layer(x, angles, cache, rows, selected, role, sparsity)
            outputs.append(x[: len(tokens)])
            written.append(cache)
        return outputs, written

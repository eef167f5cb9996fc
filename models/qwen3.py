"""Qwen3 as Flax NNX modules. Llama lacks its q and k norms, and Qwen3.5 adds DeltaNet."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int, Shaped

from dsa_jax.models.config import ModelConfig
from dsa_jax.models.layers.block import OUTPUTS, Layer, Weights, project, stream_norm
from dsa_jax.models.layers.cache import Rows
from dsa_jax.models.layers.delta_net import DeltaLayer
from dsa_jax.models.layers.sparse_attention import Selected, Sparsity
from dsa_jax.pallas_kernels.common.arrays import pad_axis, round_up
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
        self.norm = stream_norm(weights, "model.norm", config)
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
        kinds = (
            Layer if i in config.attention_layers else DeltaLayer for i in range(config.layers)
        )
        self.layers = nnx.List([kind(layers / i, config) for i, kind in enumerate(kinds)])

    def __call__(
        self,
        tokens: Int[Array, " R"],
        rows: Rows,
        caches: list[Any],
        sparsity: Sparsity | None,
        tentative: bool = False,
    ) -> tuple[list[Float[Array, "R E"]], list[Any]]:
        """The one forward pass: each layer's output for each row, and the written caches.

        `tentative` rows are a draft's, of which the next step may keep only the first few.
        """
        x = self.lexicon.embed(_pad_rows(tokens))
        angles = self.config.rope.angles(gather_cp(rows.positions), self.config.head_dim)
        roles = sparsity.config.layer_roles(len(caches)) if sparsity else ("dense",) * len(caches)
        selected, outputs, written = Selected(), [], []
        for layer, cache, role in zip(self.layers, caches, roles, strict=True):
            if isinstance(layer, DeltaLayer):
                x, cache = layer(x, cache, rows, tentative)
            else:
                x, cache, selected = layer(x, angles, cache, rows, selected, role, sparsity)
            outputs.append(x[: len(tokens)])
            written.append(cache)
        return outputs, written

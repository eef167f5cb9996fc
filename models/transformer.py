"""The decoder that every family runs: an embedding, a stack of blocks and an LM head."""

from collections.abc import Sequence

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from dsa_jax.models.config import ModelConfig
from dsa_jax.models.layers.block import Block
from dsa_jax.models.layers.cache import LayerCache
from dsa_jax.models.layers.embedding import Embedding, LMHead
from dsa_jax.models.layers.rows import pad_for_matmuls
from dsa_jax.models.layers.segments import Segment
from dsa_jax.models.layers.weights import Weights


def build_blocks(weights: Weights, config: ModelConfig) -> nnx.List:
    """The blocks under the scope `layers`."""
    return nnx.List(
        Block(weights / "layers" / i, spec, config.residual) for i, spec in enumerate(config.layers)
    )


class Transformer(nnx.Module):
    def __init__(self, weights: Weights, config: ModelConfig) -> None:
        self.config, residual = config, config.residual
        self.embedding = Embedding(weights, config.vocab_size, config.hidden_size)
        self.lm_head = LMHead(weights, self.embedding, residual.head_norm, config.tie_embeddings)
        self.blocks = build_blocks(weights / "model", config)
        self.merger = residual.merger(weights / "model")

    def __call__(
        self, tokens: Int[Array, " R"], segments: Sequence[Segment], caches: list[LayerCache]
    ) -> tuple[list[Float[Array, "R E"]], list[LayerCache]]:
        """The one forward pass, for prefill, decoding and a draft's verification.

        Returns every block's output, since a draft reads several, and the written caches. The last
        output is the LM head's input.
        """
        x = jnp.tile(self.embedding(pad_for_matmuls(tokens)), self.config.residual.streams)
        context = self.config.attention.context(segments)._replace(tokens=tokens)
        sparse = next((s.sparsity.config for s in segments if s.sparsity is not None), None)
        outputs, written = [], []
        for block, cache, role in zip(self.blocks, caches, self.config.roles(sparse), strict=True):
            x, cache, context = block(x, cache, context, role)
            outputs.append(x[: len(tokens)])
            written.append(cache)
        if self.merger is not None:
            outputs[-1] = self.merger(x)[: len(tokens)]
        return outputs, written

"""The two ends of the network, both cut along the vocabulary."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from dsa_jax.models.layers.linear import Linear
from dsa_jax.models.layers.norm import NormSpec, RMSNorm
from dsa_jax.models.layers.weights import Weights
from dsa_jax.sharding.vocabulary import Vocabulary


class Embedding(nnx.Module):
    def __init__(self, weights: Weights, vocab_size: int, hidden_size: int) -> None:
        self.vocabulary = Vocabulary.over(vocab_size, weights.tp)
        table = weights.tensor("model.embed_tokens", vocab_size, hidden_size, quantizable=False)
        self.table = Linear(weights, table, axes=("vocab", "embed"))

    def __call__(self, tokens: Int[Array, " R"]) -> Float[Array, "R E"]:
        return self.vocabulary.embed(self.table.matrix, tokens)


class LMHead(nnx.Module):
    """Any final norm, and the projection to this rank's share of the logits."""

    def __init__(
        self, weights: Weights, embedding: Embedding, norm: NormSpec | None, tied: bool
    ) -> None:
        self.vocabulary = embedding.vocabulary
        hidden_size = embedding.table.matrix.shape[1]
        self.norm = RMSNorm(weights, "model.norm", hidden_size, norm) if norm else None
        if tied:
            self.projection = nnx.clone(embedding.table)  # It shares the array.
        else:
            head = weights.tensor("lm_head", self.vocabulary.size, hidden_size, quantizable=False)
            self.projection = Linear(weights, head, axes=("vocab", "embed"))

    def __call__(self, x: Float[Array, "R E"]) -> Float[Array, "R V/tp"]:
        return self.project(x if self.norm is None else self.norm(x))

    def project(self, x: Float[Array, "R E"]) -> Float[Array, "R V/tp"]:
        """The logits of rows that need no norm."""
        return self.projection(x, jnp.float32)

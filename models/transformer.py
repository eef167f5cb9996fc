"""The decoder that every family runs: an embedding, a stack of blocks and an LM head."""

from flax import nnx
from jaxtyping import Array, Float, Int

from dsa_jax.models.config import ModelConfig
from dsa_jax.models.layers.block import Block, Context, Mode
from dsa_jax.models.layers.cache import LayerCache
from dsa_jax.models.layers.embedding import Embedding, LMHead
from dsa_jax.models.layers.rows import Rows, pad_for_matmuls
from dsa_jax.models.layers.sparse_attention import Sparsity
from dsa_jax.models.layers.weights import Weights


def build_blocks(weights: Weights, config: ModelConfig) -> nnx.List:
    """The blocks under the scope `layers`."""
    return nnx.List(
        Block(weights / "layers" / i, spec, config.hidden_size, config.norm)
        for i, spec in enumerate(config.layers)
    )


class Transformer(nnx.Module):
    def __init__(self, weights: Weights, config: ModelConfig) -> None:
        self.config = config
        self.embedding = Embedding(weights, config.vocab_size, config.hidden_size)
        self.lm_head = LMHead(weights, self.embedding, config.norm, config.tie_embeddings)
        self.blocks = build_blocks(weights / "model", config)

    def __call__(
        self,
        tokens: Int[Array, " R"],
        rows: Rows,
        caches: list[LayerCache],
        sparsity: Sparsity | None = None,
        verifying: bool = False,
    ) -> tuple[list[Float[Array, "R E"]], list[LayerCache]]:
        """The one forward pass, for prefill, decoding and a draft's verification.

        Returns every block's output, since a draft reads several, and the written caches.
        """
        x = self.embedding(pad_for_matmuls(tokens))
        context = Context(rows, self.config.attention.angles(rows.positions))
        roles = self.config.roles(sparsity.config if sparsity else None)
        outputs, written = [], []
        for block, cache, role in zip(self.blocks, caches, roles, strict=True):
            x, cache, selected = block(x, cache, context, Mode(role, sparsity, verifying))
            context = context._replace(selected=selected)
            outputs.append(x[: len(tokens)])
            written.append(cache)
        return outputs, written

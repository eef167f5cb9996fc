"""DFlash: a few layers that fill in a block of mask tokens, from the target's hidden states."""

from collections.abc import Sequence

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from dsa_jax.models.drafts.config import BlockMask, DraftConfig
from dsa_jax.models.drafts.domino import Domino, ProjectVocabulary, Rollout
from dsa_jax.models.layers.cache import LayerCache
from dsa_jax.models.layers.linear import Linear
from dsa_jax.models.layers.norm import RMSNorm
from dsa_jax.models.layers.rows import Rows
from dsa_jax.models.layers.segments import Segment
from dsa_jax.models.layers.weights import Weights
from dsa_jax.models.transformer import Transformer, build_blocks


class Draft(nnx.Module):
    """It has no embedding or LM head of its own, and borrows the target's."""

    def __init__(
        self, weights: Weights, config: DraftConfig, project_vocabulary: ProjectVocabulary
    ) -> None:
        self.config = config
        body, hidden = config.body, config.body.hidden_size
        fc = weights.tensor("fc", hidden, len(config.target_layers) * hidden)
        self.context = Linear(weights, fc, axes=("embed", None))
        self.context_norm = RMSNorm(weights, "hidden_norm", hidden, body.residual.norm)
        # A second copy, so that one matmul makes the context's keys and values for all layers.
        kv = (
            body.attention.projection(weights / "layers" / i / "self_attn", name)
            for i in range(len(body.layers))
            for name in "kv"
        )
        self.context_kv = Linear(weights, *kv, axes=("heads", "embed"))
        self.blocks = build_blocks(weights, body)
        self.norm = RMSNorm(weights, "norm", hidden, body.residual.norm)
        if config.domino:
            self.domino = Domino(weights, body, config.domino, project_vocabulary)

    def append_context(
        self,
        target_outputs: list[Float[Array, "R E"]],
        segments: Sequence[Segment],
        caches: list[LayerCache],
    ) -> list[LayerCache]:
        """Caches these rows' keys and values, which come from the target's block outputs."""
        attention = self.config.body.attention
        features = jnp.concatenate([target_outputs[i] for i in self.config.target_layers], axis=1)
        kv = self.context_kv(self.context_norm(self.context(features)))
        kv = kv.reshape(len(kv), len(self.blocks), -1, attention.head_dim)
        context = attention.context(segments)
        return [
            block.mixer.append_context(kv[:, i], cache, context)
            for i, (block, cache) in enumerate(zip(self.blocks, caches, strict=True))
        ]

    def propose(
        self,
        anchors: Int[Array, " B"],
        rows: Rows,
        caches: list[LayerCache],
        target: Transformer,
        rollout: Rollout,
    ) -> tuple[Int[Array, "B T-1"], list[LayerCache]]:
        """The tokens that may follow each anchor, which is a sequence's last accepted token.

        The block borrows the slots of its positions, which `append_context` then overwrites.
        """
        config, vocabulary = self.config, target.lm_head.vocabulary
        tokens = jnp.full((len(anchors), config.block_size), config.mask_id).at[:, 0].set(anchors)
        x = target.embedding(tokens.ravel())
        context, written = config.body.attention.context([Segment(rows)]), []
        for block, cache, mask in zip(self.blocks, caches, config.masks, strict=True):
            masked = context._replace(segments=(Segment(masked_rows(rows, mask)),))
            x, cache, _ = block(x, cache, masked, "dense")
            written.append(cache)
        hidden = self.norm(x).reshape(*tokens.shape, -1)
        hidden = hidden[:, :-1] if config.domino and config.domino.shift_label else hidden[:, 1:]
        logits = target.lm_head.projection(hidden, jnp.float32)
        if config.domino is None:
            return vocabulary.argmax(logits), written
        return self.domino(hidden, logits, anchors, vocabulary, rollout), written


def masked_rows(rows: Rows, mask: BlockMask) -> Rows:
    """Causal rows, changed to see the positions that `mask` allows."""
    lengths = rows.lengths
    if not mask.causal:
        spans = len(rows.page_table)
        lengths = lengths.reshape(spans, -1).max(1).repeat(len(lengths) // spans)
    if mask.window is None:
        return rows._replace(lengths=lengths)
    lengths = jnp.minimum(lengths, rows.positions + mask.window)
    return rows._replace(lengths=lengths, starts=rows.lengths - mask.window)

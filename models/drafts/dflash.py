"""DFlash: a few layers that fill in a block of mask tokens, from the target's hidden states."""

from collections.abc import Sequence

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from dsa_jax.models.drafts.config import BlockMask, DraftConfig
from dsa_jax.models.drafts.domino import Domino, PoolSpec, ProjectVocabulary
from dsa_jax.models.layers.attention import Attention
from dsa_jax.models.layers.cache import CacheLayer, LayerCache
from dsa_jax.models.layers.linear import Linear
from dsa_jax.models.layers.norm import RMSNorm
from dsa_jax.models.layers.rows import Rows
from dsa_jax.models.layers.segments import Segment
from dsa_jax.models.layers.stack import Blocks
from dsa_jax.models.layers.weights import Weights
from dsa_jax.models.transformer import Transformer


class Draft(nnx.Module):
    """A draft model, which borrows the target's embedding and LM head."""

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
        self.blocks = Blocks(weights, body)
        self.norm = RMSNorm(weights, "norm", hidden, body.residual.norm)
        if config.domino:
            self.domino = Domino(weights, body, config.domino, project_vocabulary)

    def append_context(
        self,
        target_outputs: Float[Array, "taps R E"],
        segments: Sequence[Segment],
        caches: list[LayerCache],
    ) -> list[LayerCache]:
        """Caches these rows' keys and values, which come from the outputs of `target_layers`."""
        attention = self.config.body.attention
        features = jnp.concatenate(list(target_outputs), axis=1)
        kv = self.context_kv(self.context_norm(self.context(features)))
        kv = kv.reshape(len(kv), len(self.config.masks), -1, attention.head_dim)
        context, caches = attention.context(segments), list(caches)
        for i, (kind, place) in enumerate(self.blocks.layers(None)):
            cache = caches[kind.cache]
            own = context.within(CacheLayer(place.cache, kind.cache_layers), cache)
            mixer = self.blocks[i].mixer
            assert isinstance(mixer, Attention)
            caches[kind.cache] = mixer.append_context(kv[:, i], cache, own)
        return caches

    def propose(
        self,
        anchors: Int[Array, " B"],
        rows: Rows,
        caches: list[LayerCache],
        target: Transformer,
        pool: PoolSpec,
    ) -> tuple[Int[Array, "B T-1"], list[LayerCache]]:
        """The tokens that may follow each anchor, which is a sequence's last accepted token.

        The block borrows the slots of its positions, which `append_context` then overwrites.
        """
        config, vocabulary = self.config, target.lm_head.vocabulary
        tokens = jnp.full((len(anchors), config.block_size), config.mask_id).at[:, 0].set(anchors)
        x = target.embedding(tokens.ravel())
        context = config.body.attention.context([Segment(rows)])
        for layer, mask in zip(self.blocks.layers(None), config.masks, strict=True):
            masked = context._replace(segments=(Segment(masked_rows(rows, mask)),))
            x, caches, _ = self.blocks.apply(*layer, x, caches, masked)
        hidden = self.norm(x).reshape(*tokens.shape, -1)
        hidden = hidden[:, :-1] if config.domino and config.domino.shift_label else hidden[:, 1:]
        logits = target.lm_head.projection(hidden, jnp.float32)
        if config.domino is None:
            return vocabulary.argmax(logits), caches
        return self.domino(hidden, logits, anchors, vocabulary, pool), caches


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

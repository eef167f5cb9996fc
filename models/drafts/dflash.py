"""A DFlash draft: a few layers that fill in a block of masks, from the target's hidden states."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from dsa_jax.models.drafts.config import DraftConfig, Reach
from dsa_jax.models.drafts.domino import Domino, Rollout, Tabulate
from dsa_jax.models.layers.block import OUTPUTS, Layer, RMSNorm, Weights, head_tensor, project
from dsa_jax.models.layers.cache import Rows
from dsa_jax.models.layers.sparse_attention import Selected
from dsa_jax.models.qwen3 import Lexicon
from dsa_jax.pallas_kernels.heads import KVCache
from dsa_jax.sharding.collectives import gather_cp


class Draft(nnx.Module):
    def __init__(self, weights: Weights, config: DraftConfig, tabulate: Tabulate) -> None:
        self.config, body = config, config.body
        layers = [weights / "layers" / i for i in range(body.layers)]
        self.fc = weights.param(weights.tensor("fc", body.hidden, len(config.taps) * body.hidden))
        self.context_norm = RMSNorm(weights, "hidden_norm", body.hidden, body.norm_eps)
        # A second copy, so that one matmul makes the context's keys and values for all layers.
        heads = (head_tensor(layer / "self_attn", body, name) for layer in layers for name in "kv")
        self.context_heads = weights.param(*heads, cut=OUTPUTS)
        self.layers = nnx.List([Layer(layer, body) for layer in layers])
        self.norm = RMSNorm(weights, "norm", body.hidden, body.norm_eps)
        if config.domino:
            self.domino = Domino(weights, body, config.domino, tabulate)

    def append_context(
        self, outputs: list[Float[Array, "R E"]], rows: Rows, caches: list[KVCache]
    ) -> list[KVCache]:
        """Caches the context that the target's layer outputs give for these rows."""
        body = self.config.body
        taps = jnp.concatenate([outputs[i] for i in self.config.taps], axis=1)
        context = self.context_norm(project(taps, self.fc[...]))
        heads = project(context, self.context_heads[...])
        heads = heads.reshape(len(heads), body.layers, -1, body.head_dim)
        angles = body.rope.angles(gather_cp(rows.positions), body.head_dim)
        return [
            layer.attention.append_context(heads[:, i], angles, cache, rows.slots)
            for i, (layer, cache) in enumerate(zip(self.layers, caches, strict=True))
        ]

    def propose(
        self,
        anchors: Int[Array, " B"],
        rows: Rows,
        caches: list[KVCache],
        lexicon: Lexicon,
        rollout: Rollout,
    ) -> tuple[Int[Array, "B T-1"], list[KVCache]]:
        """The block borrows its positions' slots, which `append_context` then overwrites."""
        config, body = self.config, self.config.body
        block = jnp.full((len(anchors), config.block_size), config.mask_id).at[:, 0].set(anchors)
        x = lexicon.embed(block.ravel())
        angles, written = body.rope.angles(gather_cp(rows.positions), body.head_dim), []
        for layer, cache, reach in zip(self.layers, caches, config.reach, strict=True):
            x, cache, _ = layer(x, angles, cache, _within(rows, reach), Selected(), "dense", None)
            written.append(cache)
        hidden = self.norm(x).reshape(*block.shape, -1)
        hidden = hidden[:, :-1] if config.domino and config.domino.shift_label else hidden[:, 1:]
        base = lexicon.unembed(hidden)
        if config.domino is None:
            return lexicon.vocabulary.argmax(base), written
        return self.domino(hidden, base, anchors, lexicon.vocabulary, rollout), written


def _within(rows: Rows, reach: Reach) -> Rows:
    lengths = rows.lengths
    if not reach.causal:
        spans = len(rows.page_table)
        lengths = lengths.reshape(spans, -1).max(1).repeat(len(lengths) // spans)
    if reach.window is None:
        return rows._replace(lengths=lengths)
    lengths = jnp.minimum(lengths, rows.positions + reach.window)
    return rows._replace(lengths=lengths, starts=rows.lengths - reach.window)

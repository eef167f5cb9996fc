"""Device programs that measure a model's attention, once its cache holds the whole passage.

Unlike in an engine's step, the rows are not shared out: every rank computes all of them.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Bool, Float, Int

from dsa_jax.models.layers.cache import LayerCache
from dsa_jax.models.layers.rows import Rows
from dsa_jax.models.layers.segments import Segment
from dsa_jax.models.layers.sparse_attention import selection_rules
from dsa_jax.models.sparse_config import SparseConfig
from dsa_jax.pallas_kernels import select_source
from dsa_jax.pallas_kernels.common.arrays import BLOCK_SIZE, PRECISION
from dsa_jax.runtime.step_types import GraphDef
from dsa_jax.sharding.collectives import gather_tp, on_ranks, sum_tp
from dsa_jax.sharding.mesh import BY_REPLICA, CACHE, DP, TP, WHOLE

_HEADS = PartitionSpec(DP, TP)


class Probes(NamedTuple):
    """The rows of the passage whose attention is measured, and the passage's pages."""

    tokens: Int[Array, " R"]
    positions: Int[Array, " R"]
    page_table: Int[Array, "1 W"]


@functools.partial(jax.jit, static_argnames="graphdef", donate_argnames="caches")
def queries(
    weights: tuple[Array, ...], caches: list[LayerCache], probes: Probes, *, graphdef: GraphDef
) -> tuple[list[Float[Array, "dp*R H D"]], list[LayerCache]]:
    """Each layer's queries at these positions. The caches come back unchanged."""

    @on_ranks(graphdef.mesh, (graphdef.specs, CACHE, WHOLE), (_HEADS, CACHE))
    def rank(weights: tuple[Array, ...], caches: list[LayerCache], probes: Probes) -> tuple:
        model, (tokens, positions, table) = graphdef.merge(weights).target, probes
        segments = [Segment(Rows(positions, positions + 1, jnp.full_like(positions, -1), table))]
        outputs, caches = model(tokens, segments, caches)
        inputs = [model.embedding(tokens), *outputs[:-1]]
        context = model.config.attention.context(segments)
        found = [
            block.mixer.queries(block.mixer_norm(x), cache, context)
            for block, x, cache in zip(model.blocks, inputs, caches, strict=True)
        ]
        return [q.heads for q, _, _ in found], [cache for _, _, cache in found]

    return rank(weights, caches, probes)


@functools.partial(jax.jit, static_argnames=("sparse", "mesh"), donate_argnames="coverage")
def missed_attention(
    q: Float[Array, "dp*R H D"],
    key_pages: Float[Array, "pages P G D"],
    probes: Probes,
    coverage: Bool[Array, "dp*R L 2 N"],
    layer: Int[Array, ""],
    *,
    sparse: SparseConfig,
    mesh: Mesh,
) -> tuple[Bool[Array, "dp*R L 2 N"], Float[Array, "dp*R H L 2"], Float[Array, "dp*R H"]]:
    """Measures how much of one layer's attention lies outside the keys that other layers chose.

    `coverage` marks, for each row and layer, the positions in that layer's candidates (index 0 of
    the third axis) and in its selection (index 1). Call this for the layers in order.

    Returns `coverage` with this layer's own choices as a source filled in, and then this layer's
    parts of `Misses.under` and `Misses.own`.
    """

    @on_ranks(mesh, (_HEADS, CACHE, WHOLE, BY_REPLICA, WHOLE), BY_REPLICA)
    def rank(q: Array, key_pages: Array, probes: Probes, coverage: Array, layer: Array) -> Any:
        (rows, heads, head_dim), ratio = q.shape, sparse.compress_ratio
        lengths, pages = probes.positions + 1, key_pages[probes.page_table[0]]
        index_keys = pages.reshape(len(pages), -1, ratio, *pages.shape[2:]).mean(2)
        found = select_source(
            q, index_keys, jnp.full((rows, heads), head_dim**-0.5), jnp.arange(len(pages))[None],
            lengths, sparse.top_k, num_blocks=sparse.candidate_blocks, score="mass",
            sum_scores=sum_tp, **selection_rules(sparse),
        )  # fmt: skip
        keys, size = pages.reshape(-1, *pages.shape[2:]), BLOCK_SIZE * ratio
        selected = _mask(found.positions, len(keys))
        candidates = _mask(found.blocks, len(keys) // size).repeat(size, axis=1)
        coverage = coverage.at[:, layer].set(jnp.stack([candidates, selected], axis=1))

        grouped = q.reshape(rows, keys.shape[1], -1, head_dim)
        logits = jnp.einsum(
            "rgjd,ngd->rgjn", grouped, keys, precision=PRECISION, preferred_element_type=jnp.float32
        ).reshape(rows, heads, -1)
        visible = jnp.arange(len(keys)) < lengths[:, None, None]
        held = jax.nn.softmax(logits * head_dim**-0.5, where=visible) * selected[:, None]
        missed = jnp.einsum("rhn,rlkn->rhlk", held, (~coverage).astype(jnp.float32))
        return coverage, *gather_tp((missed, 1 - held.sum(2)), axis=1)

    return rank(q, key_pages, probes, coverage, layer)


def _mask(indices: Any, size: int) -> Bool[Array, "R size"]:
    empty, rows = jnp.zeros((len(indices), size), bool), jnp.arange(len(indices))[:, None]
    return empty.at[rows, indices].set(True, mode="drop", wrap_negative_indices=False)


@functools.partial(jax.jit, static_argnames="graphdef")
def compare(
    weights: tuple[Array, ...],
    dense: Float[Array, "R E"],
    other: Float[Array, "R E"],
    *,
    graphdef: GraphDef,
) -> tuple[Float[Array, " R"], Int[Array, " R"]]:
    """Each row's KL(dense || other), and the greedy tokens of `other`.

    `dense` and `other` are the last block's outputs in two runs, and `weights` are the LM head's.
    """

    @on_ranks(graphdef.mesh, (graphdef.specs, WHOLE, WHOLE), WHOLE)
    def rank(weights: tuple[Array, ...], dense: Array, other: Array) -> tuple[Array, Array]:
        lm_head = graphdef.merge(weights)
        p, q = (jax.nn.log_softmax(lm_head.vocabulary.gather(lm_head(x))) for x in (dense, other))
        return (jnp.exp(p) * (p - q)).sum(1), q.argmax(1)

    return rank(weights, dense, other)

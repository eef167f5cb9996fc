"""DeepSeek's trained indexer, which scores every token by one small key.

It scores in FP8, as DeepSeek does, only with an FP8 cache. In a small test model, FP8 flipped so
many selections that it doubled the error of the logprobs.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, Shaped

from dsa_jax.models.layers.cache import CacheSizes
from dsa_jax.models.layers.indexer import with_selections
from dsa_jax.models.layers.linear import Linear
from dsa_jax.models.layers.rope import Rope
from dsa_jax.models.layers.segments import Context, Segment
from dsa_jax.models.layers.weights import Weights
from dsa_jax.pallas_kernels import quantize_fp8, select_source
from dsa_jax.pallas_kernels.heads import put_slots
from dsa_jax.pallas_kernels.heads.cache import as_floats
from dsa_jax.sharding.collectives import gather_cp, own_rows
from dsa_jax.sharding.mesh import MeshShape
from dsa_jax.sharding.parameters import Tensor

_NORM_EPS = 1e-6


class IndexKeys(NamedTuple):
    """The indexer's pages. In FP8, keys are stored as uint8 and each has a scale."""

    keys: Shaped[Array, "pages P 1 D"]
    scales: Float[Array, "pages P 1"] | None

    def write(self, slots: Int[Array, " R"], keys: Float[Array, "R 1 D"]) -> "IndexKeys":
        if self.scales is None:
            return IndexKeys(put_slots(self.keys, slots, keys), None)
        keys, scales = quantize_fp8(keys)
        stored = put_slots(self.keys, slots, keys.view(jnp.uint8))
        return IndexKeys(stored, put_slots(self.scales, slots, scales))


@dataclasses.dataclass(frozen=True)
class LightningIndexerSpec:
    hidden_size: int
    query_rank: int
    num_heads: int
    head_dim: int
    budget: int
    rope: Rope
    rope_width: int
    adjacent_pairs: bool  # See `Rope.rotate`.

    def build(self, weights: Weights) -> "LightningIndexer":
        return LightningIndexer(weights, self)

    def cache_shapes(self, sizes: CacheSizes) -> IndexKeys:
        shape = sizes.pages, sizes.page_size, sizes.tp
        keys = jax.ShapeDtypeStruct(
            (*shape, self.head_dim), jnp.uint8 if sizes.fp8 else sizes.dtype
        )
        return IndexKeys._make(
            [keys, jax.ShapeDtypeStruct(shape, jnp.float32) if sizes.fp8 else None]
        )

    def workspace_per_row(self, mesh: MeshShape) -> int:
        return 4 * (2 * self.budget + 2 * (self.num_heads + mesh.cp) * self.head_dim)


class LightningIndexer(nnx.Module):
    def __init__(self, weights: Weights, spec: LightningIndexerSpec) -> None:
        self.spec, hidden, width = spec, spec.hidden_size, spec.head_dim
        q = weights.tensor("wq_b", spec.num_heads * width, spec.query_rank)
        self.q = Linear(weights, q, axes=(None, None))
        self.k = Linear(weights, weights.tensor("wk", width, hidden), axes=(None, "embed"))
        head_weights = weights.tensor("weights_proj", spec.num_heads, hidden, quantizable=False)
        self.head_weights = Linear(weights, head_weights, axes=(None, "embed"))
        norm = (Tensor(f"{weights.prefix}k_norm.{name}", (width,)) for name in ("weight", "bias"))
        self.k_norm = weights.elementwise(*norm)

    def __call__(
        self,
        x: Float[Array, "R E"],
        query_input: Float[Array, "R Q"],
        pages: IndexKeys,
        context: Context,
        tile_rows: int = 1,
    ) -> tuple[IndexKeys, Context]:
        spec, positions = self.spec, own_rows(context.positions)

        def rotate(heads: Float[Array, "R H*D"]) -> Float[Array, "rows H D"]:
            heads = heads.reshape(len(x), -1, spec.head_dim)[: len(positions)]
            return spec.rope.rotate(heads, positions, spec.rope_width, spec.adjacent_pairs).astype(
                x.dtype
            )

        gain, bias = jnp.split(self.k_norm[...], 2)
        k = self.k(x).astype(jnp.float32)
        k = gain * jax.nn.standardize(k, variance=k.var(1, keepdims=True), epsilon=_NORM_EPS) + bias
        q = rotate(self.q(query_input))
        pages = pages.write(context.own_slots(pages.keys.shape[1]), gather_cp(rotate(k)))
        # The model's constant factors are left out, since they change no ranking.
        weights = self.head_weights(x, jnp.float32)[: len(positions)]
        if pages.scales is not None:
            q, q_scales = quantize_fp8(q)
            weights *= q_scales

        def select(segment: Segment) -> tuple[Int[Array, "rows k"], Int[Array, " rows"]]:
            """Positions, since a later layer with other slots may reuse them, and their count."""
            (own_q, own_weights), rows = segment.take((q, weights)), segment.rows
            best = select_source(
                own_q,
                as_floats(pages.keys),
                own_weights,
                rows.page_table,
                rows.lengths,
                spec.budget,
                key_scales=pages.scales,
                num_blocks=None,
            )
            return best.positions, jnp.minimum(rows.lengths, spec.budget)

        return pages, with_selections(context, select)

"""Chooses each row's experts, and sorts the (row, expert) pairs into a grouped matmul's tiles.

Everything is a comparison or a sum with a fixed order. So XLA fuses it into a few kernels, and a
rerun gives the same bits. There is room for every pair, however the rows choose.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from dsa_jax.pallas_kernels.common.arrays import cdiv
from dsa_jax.pallas_kernels.matmul.contract import MIN_TILE_ROWS
from dsa_jax.pallas_kernels.selection.reference import ordered_keys

_MAX_TILE_ROWS = 128  # Those of the GEMM. Larger tiles would only add padding.


class Choices(NamedTuple):
    """Each row's k experts, best first, and the weights of their results."""

    experts: Int[Array, "R k"]
    weights: Float[Array, "R k"]


@dataclasses.dataclass(frozen=True)
class Groups:
    """DeepSeek's routing: experts lie in `count` equal runs, of which a row uses the best `kept`.

    Attributes:
        scale: Multiplies the weights.
    """

    count: int
    kept: int
    scale: float


def choose(logits: Float[Array, "R E"], k: int, normalize: bool) -> Choices:
    """The top k of a softmax. Ties go to the lower id, and even NaN gives k distinct ids."""
    return _take_best(logits, jax.nn.softmax(logits), k, normalize)


def choose_in_groups(
    logits: Float[Array, "R E"], bias: Float[Array, " E"], k: int, normalize: bool, groups: Groups
) -> Choices:
    """The weights are sigmoids. `bias` steers the choice, and plays no part in them."""
    weights = jax.nn.sigmoid(logits)
    scores = (weights + bias).reshape(len(logits), groups.count, -1)
    group_scores = jnp.where(_places(scores) < 2, scores, 0).sum(2)
    scores = jnp.where((_places(group_scores) < groups.kept)[:, :, None], scores, -jnp.inf)
    experts, weights = _take_best(scores.reshape(logits.shape), weights, k, normalize)
    return Choices(experts, weights * groups.scale)


def _places(scores: Float[Array, "*B N"]) -> Int[Array, "*B N"]:
    """Each score's place in descending order, from 0."""
    keys, ids = ordered_keys(scores), jnp.arange(scores.shape[-1])
    own, other = keys[..., :, None], keys[..., None, :]
    return ((other > own) | ((other == own) & (ids < ids[:, None]))).sum(-1)


def _take_best(
    scores: Float[Array, "R E"], weights: Float[Array, "R E"], k: int, normalize: bool
) -> Choices:
    is_chosen = _places(scores)[:, None, :] == jnp.arange(k)[:, None]
    experts = jnp.where(is_chosen, jnp.arange(scores.shape[1]), 0).sum(2)
    weights = jnp.where(is_chosen, weights[:, None, :], 0).sum(2)
    # Sigmoids can all underflow.
    return Choices(
        experts, weights / (weights.sum(1, keepdims=True) + 1e-20) if normalize else weights
    )


class Tiles(NamedTuple):
    """The pairs in order of expert and then of row, with each expert's padded to whole tiles.

    Attributes:
        experts: Each tile's expert. The unused tiles come last, with one that is out of range.
        rows: The row that each slot of the tiles holds. Padding repeats row 0.
        slots: Each pair's slot. A pair that was left out has one past the end.
    """

    experts: Int[Array, " tiles"]
    rows: Int[Array, " slots"]
    slots: Int[Array, "R k"]

    @staticmethod
    def of(
        experts: Int[Array, "R k"], real: Bool[Array, " R"], num_experts: int, tile_rows: int
    ) -> "Tiles":
        """Leaves out the rows that are not `real`, and the experts outside `[0, num_experts)`."""
        is_pair = (experts[:, :, None] == jnp.arange(num_experts)) & real[:, None, None]
        rows_so_far = is_pair.any(1).cumsum(0)
        own_tiles = cdiv(rows_so_far[-1], tile_rows)
        ends = own_tiles.cumsum()

        pairs = len(experts) * min(experts.shape[1], num_experts)
        tiles = (pairs + min(pairs, num_experts) * (tile_rows - 1)) // tile_rows
        size = tiles * tile_rows
        by_expert = (ends - own_tiles) * tile_rows + rows_so_far - 1
        slots = jnp.where(is_pair, by_expert[:, None, :], size).min(2)
        rows = jnp.zeros(size, jnp.int32).at[slots].set(jnp.indices(slots.shape)[0], mode="drop")
        return Tiles((ends <= jnp.arange(tiles)[:, None]).sum(1), rows, slots)

    def combine(
        self, results: Float[Array, "slots H"], weights: Float[Array, "R k"]
    ) -> Float[Array, "R H"]:
        """The weighted sum of each row's results, in float32. Pairs that were left out add zero."""
        terms = results.at[self.slots].get(mode="clip").astype(jnp.float32) * weights[:, :, None]
        return jnp.where((self.slots < len(results))[:, :, None], terms, 0).sum(1)


def tile_rows_for(pairs: int, num_experts: int) -> int:
    """A tile that holds an expert's even share of the pairs, so that its weights are read once."""
    share = cdiv(pairs, num_experts)
    return min(max(1 << (share - 1).bit_length(), MIN_TILE_ROWS), _MAX_TILE_ROWS)

"""Chooses each row's experts, and sorts the (row, expert) pairs into a grouped matmul's tiles.

Every sum has a fixed order, so a rerun gives the same bits. There is room for every pair, however
the rows choose.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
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
    experts = _best(logits, k)
    if normalize:  # The other experts cancel out.
        return Choices(experts, jax.nn.softmax(jnp.take_along_axis(logits, experts, axis=1)))
    return Choices(experts, jnp.take_along_axis(jax.nn.softmax(logits), experts, axis=1))


def choose_in_groups(
    logits: Float[Array, "R E"], bias: Float[Array, " E"], k: int, normalize: bool, groups: Groups
) -> Choices:
    """The weights are sigmoids. `bias` steers the choice, and plays no part in them."""
    sigmoids = jax.nn.sigmoid(logits)
    scores = (sigmoids + bias).reshape(len(logits), groups.count, -1)
    group_scores = lax.top_k(scores, min(2, scores.shape[2]))[0].sum(2)
    is_kept = (_best(group_scores, groups.kept)[:, :, None] == jnp.arange(groups.count)).any(1)
    experts = _best(jnp.where(is_kept[:, :, None], scores, -jnp.inf).reshape(logits.shape), k)
    weights = jnp.take_along_axis(sigmoids, experts, axis=1)
    if normalize:
        weights /= weights.sum(1, keepdims=True) + 1e-20  # Sigmoids can all underflow.
    return Choices(experts, weights * groups.scale)


def _best(scores: Float[Array, "R N"], k: int) -> Int[Array, "R k"]:
    """The indices of each row's k highest scores, best first, with NaN last."""
    return lax.top_k(ordered_keys(scores), k)[1]


class Tiles(NamedTuple):
    """The pairs by expert and then in order of row, with each expert's padded to whole tiles.

    Attributes:
        experts: Each tile's expert. That of an unused tile is out of range. With several rows,
            those come last.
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
        if len(experts) == 1:
            return Tiles._of_one_row(experts, real, num_experts, tile_rows)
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

    @staticmethod
    def _of_one_row(
        experts: Int[Array, "1 k"], real: Bool[Array, " 1"], num_experts: int, tile_rows: int
    ) -> "Tiles":
        """A row's experts all differ, so each pair opens a tile. That saves seven kernels."""
        kept = real & (experts >= 0) & (experts < num_experts)
        size = experts.size * tile_rows
        slots = jnp.where(kept, jnp.arange(0, size, tile_rows), size)
        return Tiles(jnp.where(kept, experts, num_experts)[0], jnp.zeros(size, jnp.int32), slots)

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

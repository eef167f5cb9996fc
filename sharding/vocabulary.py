"""A vocabulary cut over `tp`: look-ups, the argmax, and a draft's pool of candidates.

The methods run inside `shard_map`. Every tie goes to the lowest global id.
"""

import dataclasses
from typing import Self

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from dsa_jax.errors import RefusalError
from dsa_jax.pallas_kernels import top_k
from dsa_jax.pallas_kernels.common.arrays import cdiv
from dsa_jax.sharding.collectives import gather_tp, sum_tp
from dsa_jax.sharding.mesh import TP

NO_TOKEN = -1  # Takes the place of a token when the logits are NaN or infinite.


def _best_of(x: Float[Array, "*B N"]) -> tuple[Float[Array, "*B 1"], Int[Array, "*B 1"]]:
    """Each row's largest value and its index. NaN counts as the largest."""
    index = x.argmax(-1, keepdims=True).astype(jnp.int32)
    return jnp.take_along_axis(x, index, axis=-1), index


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    """Rank r owns the ids `[r * width, (r + 1) * width)` below `size`. The rest is padding."""

    size: int
    ranks: int
    width: int

    @classmethod
    def over(cls, size: int, ranks: int) -> Self:
        return cls(size, ranks, cdiv(size, ranks))

    def __post_init__(self) -> None:
        if min(self.size, self.ranks, self.width) < 1 or self.ranks * self.width < self.size:
            raise RefusalError(
                f"{self.ranks} shards of {self.width} ids do not tile a vocabulary of {self.size}"
            )

    def _first_id(self, width: int) -> Int[Array, ""]:
        """This rank's first id. It checks the shard's width, as a wrong one would shift the ids."""
        if (lax.axis_size(TP), width) != (self.ranks, self.width):
            raise RefusalError(
                f"the vocabulary is {self.ranks} shards of {self.width} ids, "
                f"but the mesh holds {lax.axis_size(TP)} of {width}"
            )
        return lax.axis_index(TP) * width if self.ranks > 1 else jnp.int32(0)

    def embed(self, table: Float[Array, "width E"], ids: Int[Array, " R"]) -> Float[Array, "R E"]:
        """The embeddings of `ids`. Each rank supplies those that it owns, in an all-reduce."""
        local = ids - self._first_id(len(table))
        return sum_tp(table.at[local].get(mode="fill", fill_value=0, wrap_negative_indices=False))

    def argmax(self, logits: Float[Array, "*B width"]) -> Int[Array, "*B"]:
        """Each row's likeliest token, or `NO_TOKEN`. Ranks exchange only their best and its id."""
        first = self._first_id(logits.shape[-1])
        if self.ranks * self.width > self.size:
            logits = jnp.where(first + jnp.arange(self.width) < self.size, logits, -jnp.inf)
        values, ids = _best_of(logits)
        ids += first
        if self.ranks > 1:
            # Values and ids are packed into one array, so that one collective moves both.
            bits = lax.bitcast_convert_type(values.astype(jnp.float32), jnp.int32)
            bits, ids = gather_tp(jnp.stack([bits, ids]), axis=-1)
            values, winner = _best_of(lax.bitcast_convert_type(bits, jnp.float32))
            ids = jnp.take_along_axis(ids, winner, axis=-1)
        return jnp.where(jnp.isfinite(values), ids, NO_TOKEN)[..., 0]

    def gather(self, logits: Float[Array, "*B width"]) -> Float[Array, "*B V"]:
        """Every rank's logits, without the padding."""
        self._first_id(logits.shape[-1])
        return gather_tp(logits, axis=-1)[..., : self.size]

    def top_k(self, scores: Float[Array, "B width"], count: int) -> Int[Array, "B count"]:
        """The ids of the `count` highest scores, ascending. Ranks exchange only their own best."""
        first = self._first_id(scores.shape[1])
        owned = jnp.full(len(scores), jnp.clip(self.size - first, 0, self.width))
        local = top_k(scores, min(count, self.width), ends=owned)
        # NaN ranks below -inf, so a rank that owns too few ids adds none.
        values = jnp.where(local >= 0, jnp.take_along_axis(scores, local, axis=1), jnp.nan)
        # Ids ascend within a rank and from rank to rank, so the lowest index is the lowest id.
        values, ids = gather_tp((values, first + local), axis=1)
        return jnp.take_along_axis(ids, top_k(values, count), axis=1)

    def take(
        self, logits: Float[Array, "B T width"], ids: Int[Array, "B K"]
    ) -> Float[Array, "B T K"]:
        """The logits of these ids: each rank fills in those that it owns."""
        local = (ids - self._first_id(logits.shape[2]))[:, None]
        taken = jnp.take_along_axis(logits, local, axis=2, mode="clip")
        return sum_tp(jnp.where((local >= 0) & (local < self.width), taken, 0))

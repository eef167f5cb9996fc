"""What every back end of scoring takes and returns.

With `x = q[row, head] . key[column, kv_head]` and that key's scale `s`, a column's score is

    "relu":  the sum over heads of  weight * s * max(x, 0)
    "mass":  the sum over heads of  softmax(weight * s * x), over the columns that the row sees

It is float32, and -inf where the row does not see the column. Back ends clip page ids.
"""

from typing import Literal

from jaxtyping import Array, Float, Int

from dsa_jax.pallas_kernels.common.arrays import BLOCK_SIZE
from dsa_jax.pallas_kernels.common.dispatch import contract

type Score = Literal["relu", "mass"]


@contract
class ScoringArgs:
    """The arguments that both scoring functions take."""

    q: Float[Array, "R H D"]
    key_pages: Float[Array, "pages P G D"]
    key_scales: Float[Array, "pages P G"] | None
    weights: Float[Array, "R H"]
    score: str  # A `Score`.


@contract
class SharedKeyArgs(ScoringArgs):
    """The arguments of `shared_key_scores`, for many rows that read the same keys.

    It returns `[R, W * P]`, where a row sees positions `[start, end)`. The bounds are in range.
    """

    page_table: Int[Array, "S W"] | None  # None: there is one page, which all rows read.
    starts: Int[Array, " R"]
    ends: Int[Array, " R"]
    fill: bool = True  # If not, a row's columns from its end on may hold anything.


@contract
class PerRowArgs(ScoringArgs):
    """The arguments of `per_row_scores`, for rows that each read their own keys.

    It returns `[R, columns]`, where column c is position `8 * blocks[c // 8] + c % 8`. A row sees
    the positions below its length. Lengths and blocks may be out of range.
    """

    page_table: Int[Array, "S W"]
    blocks: Int[Array, "R B"] | None  # None, for kernels only: column c is position c.
    lengths: Int[Array, " R"]
    dtype: str = "float32"  # Of the result, which is computed in float32 and then rounded.
    fill: bool = True  # As in `SharedKeyArgs`. Only without `blocks` can it be false.

    @property
    def plane_dtype(self) -> str:
        """What a kernel writes: the result itself for "relu", and unrounded logits for "mass"."""
        return self.dtype if self.score == "relu" else "float32"

    @property
    def columns(self) -> int:
        if self.blocks is None:
            return self.page_table.shape[1] * self.key_pages.shape[1]
        return self.blocks.shape[1] * BLOCK_SIZE

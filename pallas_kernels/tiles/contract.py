"""What every back end of `block_mass`, the scoring of sparse prefill, takes and returns."""

from jaxtyping import Array, Float, Int

from dsa_jax.pallas_kernels.common.dispatch import contract

MAX_QUERIES = 128  # The most N that a kernel takes, since the running maxima live in registers.
QUERY_STEP = 64  # If tiles share a list, a kernel may pad N to a multiple of this.
MAX_LOGIT = 60000.0  # Kernels clip to this, to stay finite in float16.


@contract
class BlockArgs:
    """The operands of scoring S lists of blocks, each with N queries for each KV head.

    A query's logit for a block is the largest among the block's 8 keys.
    """

    q: Float[Array, "S G N D"]
    key_pages: Float[Array, "pages P G D"]
    key_scales: Float[Array, "pages P G"] | None  # Powers of two, and only for FP8 keys.
    weights: Float[Array, "S G N"]  # They multiply the maxima, so they must be positive.
    blocks: Int[Array, "S B"]  # Physical. A list may end in -1s, which are never scored.


@contract
class BlockMassArgs(BlockArgs):
    """The arguments of `block_mass`, which returns float32 `[S, T, B]`.

    T tiles share a list, and each has N / T adjacent queries. A tile's mass is the sum of its
    queries' softmaxes over the blocks that it scores, and is -inf for the other blocks.
    """

    counts: Int[Array, "S T"]  # How many of the list's first blocks each tile scores.

"""What every back end of `block_logits`, the kernel of sparse prefill, takes and returns."""

from jaxtyping import Array, Float, Int

from dsa_jax.pallas_kernels.common.dispatch import contract

MAX_QUERIES = 128  # The most N that a kernel takes, since the running maxima live in registers.
MAX_LOGIT = 60000.0  # Kernels clip to this, to stay finite in float16.


@contract
class BlockLogitArgs:
    """The arguments of `block_logits`, which returns `[S, G, N, B]`.

    For each of S block lists, KV head, query and block, that is the largest logit among the block's
    8 keys. Kernels return float16, since moving the result is much of their cost.
    """

    q: Float[Array, "S G N D"]
    key_pages: Float[Array, "pages P G D"]
    key_scales: Float[Array, "pages P G"] | None
    weights: Float[Array, "S G N"]  # They multiply the maxima, so they must be positive.
    blocks: Int[Array, "S B"]  # Physical. A list may end in -1s, whose results are arbitrary.

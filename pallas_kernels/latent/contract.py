"""What every back end of latent attention takes and returns."""

from jaxtyping import Array, Float, Int

from dsa_jax.pallas_kernels.common.dispatch import contract

# The only sizes that the kernels take: DeepSeek's and GLM's.
KEY_DIM, VALUE_DIM = 576, 512


@contract
class LatentArgs:
    """The arguments of `latent_attention`, which returns `[R, H, value_dim]` in the dtype of `q`.

    A row attends to its first `count` slots, or gives zeros if it has none. Counts and slots may be
    out of range: the back end clips them. Keys are in the dtype of `q`, or in FP8.
    """

    q: Float[Array, "R H D"]
    keys: Float[Array, "slots D"]
    slots: Int[Array, "R K"]
    counts: Int[Array, " R"]
    value_dim: int
    scale: float  # Multiplies the logits.

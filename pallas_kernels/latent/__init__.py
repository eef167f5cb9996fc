"""Sparse latent attention (MLA): all heads share one key, whose first channels are the value."""

from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from dsa_jax.pallas_kernels.common import dispatch
from dsa_jax.pallas_kernels.common.dispatch import Implementation
from dsa_jax.pallas_kernels.latent.contract import KEY_DIM, VALUE_DIM, LatentArgs


def latent_attention(
    q: Float[Array, "R H D"],
    key_pages: Float[Array, "pages P 1 D"],
    slots: Int[Array, "R K"],
    counts: Int[Array, " R"],
    value_dim: int,
    scale: float,
    implementation: Implementation | None = None,
) -> Float[Array, "R H value_dim"]:
    """Attends each row to its first `count` slots. `selected_attention` is the checked form."""
    obstacle = latent_obstacle(q.dtype, q.shape[2], value_dim)
    obstacle = obstacle or dispatch.dtype_obstacle(key_pages.dtype)
    backend = dispatch.choose_backend(implementation, obstacle)
    args = LatentArgs(q, key_pages.reshape(-1, q.shape[2]), slots, counts, value_dim, scale)
    return dispatch.run(__name__, "latent_attention", args, backend)


def latent_obstacle(dtype: DTypeLike, key_dim: int, value_dim: int) -> str | None:
    """Why the kernels cannot take queries of this dtype and these sizes, or None if they can."""
    if (key_dim, value_dim) != (KEY_DIM, VALUE_DIM):
        return (
            f"it takes keys of {KEY_DIM} whose first {VALUE_DIM} are the value, "
            f"not {key_dim} and {value_dim}"
        )
    return dispatch.dtype_obstacle(dtype)

"""What every back end of the activations' rounding takes and returns."""

from jaxtyping import Array, Float

from dsa_jax.pallas_kernels.common.dispatch import contract

MIN_MAGNITUDE = 1e-10  # A group of zeros is scaled as if this were its largest.

# The FP8 values, and their scales with the groups first, which is how the matmuls read them.
type Quantized = tuple[Float[Array, "M K"], Float[Array, "K/128 M"]]


@contract
class QuantizeArgs:
    """The arguments of `quantize`, as in `quantize_activations`. K is a multiple of 128."""

    x: Float[Array, "M K"]

"""What every back end of DeltaNet's convolution takes and returns."""

from typing import NamedTuple

from jaxtyping import Array, Float, Int

from dsa_jax.pallas_kernels.common.dispatch import contract
from dsa_jax.pallas_kernels.delta_rule.contract import Inputs

L2_EPSILON = 1e-6


class Convolved(NamedTuple):
    """The delta rule's operands, by span and head, and the updated `ConvolutionArgs.stored`."""

    inputs: Inputs
    stored: Float[Array, "entries rows G C"]


@contract
class ConvolutionArgs:
    """The arguments of `convolve`, for S spans of T rows, G key heads and H value heads.

    The queries, keys and values pass through a causal convolution and SiLU, and then the first two
    are scaled to unit length. Each span's first rows reach back to earlier ones, which `stored`
    keeps between steps. There a key head has its query, its key and its values side by side, which
    is the same on every mesh. No span sees what another writes.

    Attributes:
        projected: Starts with the spans' rows, and with the columns of q, k and v.
        gates: Starts with the same rows, and ends with the columns of b and a. It may be the same
            array.
        decay: `A_log`, and then `dt_bias`.
        reads: Each span's entry of `stored`, or `FRESH`, or `CONTINUED` for the span before it.
        writes: Where each span leaves its last rows, unless that is not an entry.
        counts: Each span's real rows. The others get a `beta` and a `decay` of 0.
        accepted: If given, the spans are a draft's rounds, which are sure only of their first
            row. So each also stores its proposals' rows, and skips this many of the stored ones.
        rounded: q and k may be float16 and v bfloat16, as a prefill's kernels take them.
    """

    projected: Float[Array, "R N"]
    gates: Float[Array, "R M"]
    taps: Float[Array, "layers G*C width"]
    decay: Float[Array, "layers 2*H"]
    layer: Int[Array, " 1"]
    stored: Float[Array, "entries rows G C"]
    reads: Int[Array, " S"]
    writes: Int[Array, " S"]
    counts: Int[Array, " S"]
    accepted: Int[Array, " S"] | None
    span_rows: int
    key_dim: int
    rounded: bool

    @property
    def reach(self) -> int:
        """How many rows before its own a row sees."""
        return self.taps.shape[2] - 1

    @property
    def key_heads(self) -> int:
        return self.stored.shape[2]

    @property
    def value_heads(self) -> int:
        return self.decay.shape[1] // 2

    @property
    def value_dim(self) -> int:
        return (self.taps.shape[1] - 2 * self.key_heads * self.key_dim) // self.value_heads

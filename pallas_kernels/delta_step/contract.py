"""What every back end of DeltaNet's decoding step takes and returns."""

from typing import NamedTuple

from jaxtyping import Array, Float, Int

from dsa_jax.pallas_kernels.common.dispatch import contract
from dsa_jax.pallas_kernels.common.pooled import Pooled
from dsa_jax.pallas_kernels.delta_rule.contract import Pending
from dsa_jax.pallas_kernels.norms.contract import NormArgs

HEAD_DIM = 128  # Of the keys and values that the kernel takes.
MOST_WAITING = 3  # Decoded rows. Each takes 1% of a state's size, in every seat.
PADDING = -1  # In place of a seat.


class Stepped(NamedTuple):
    """The gated norm's output, which is zero for padding, and the updated state."""

    out: Float[Array, "S H*V"]
    memory: Pooled
    conv_inputs: Float[Array, "entries rows G C"]
    pending: Pending


@contract
class StepArgs:
    """The arguments of `delta_step`: `convolve`, the delta rule and `gated_norm`, for S rows.

    A sequence's state is its `memory` with some `pending` rows folded in: the decoded ones, or the
    proposals that its last round `accepted`. A row waits after the decoded ones if there is room,
    and if no proposals were accepted. Otherwise it writes the memory, and leaves none.

    Attributes:
        projected, gates, taps, decay, layer: As in `ConvolutionArgs`. The norm's gates follow v.
        conv_inputs: Its `stored`.
        seats: A row's entry is `seat * cache_layers + cache_layer`. No two rows have one seat.
        positions: A row at position 0 ignores what its entry holds.
    """

    projected: Float[Array, "R N"]
    gates: Float[Array, "R M"]
    taps: Float[Array, "layers G*C width"]
    decay: Float[Array, "layers 2*H"]
    layer: Int[Array, " 1"]
    norm: NormArgs
    activation: str
    memory: Pooled
    conv_inputs: Float[Array, "entries rows G C"]
    pending: Pending
    accepted: Int[Array, " S"] | None  # None without a draft.
    seats: Int[Array, " S"]
    positions: Int[Array, " S"]
    cache_layer: Int[Array, " 1"]
    cache_layers: int

    @property
    def heads(self) -> int:
        return self.pending.decays.shape[1]

    @property
    def heads_per_key(self) -> int:
        return self.heads // self.conv_inputs.shape[2]

    @property
    def most_waiting(self) -> int:
        return min(self.pending.decays.shape[2], MOST_WAITING)

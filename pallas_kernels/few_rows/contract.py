"""What every back end of the operations on few rows takes and returns."""

from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, Shaped

from dsa_jax.pallas_kernels.common.dispatch import contract
from dsa_jax.pallas_kernels.matmul.four_bit import FourBit
from dsa_jax.pallas_kernels.norms.contract import AddAndNormArgs

RUN_BYTES = 128  # A warp multiplies this many bytes of each of 16 rows at a time.


@contract
class GatedHeads:
    """Stands for attention's output times the sigmoid of its gates, as `[R, H * D]`."""

    heads: Float[Array, "R H*D"]
    projected: Float[Array, "R N D"]  # Query i's gate is its vector 2i + 1.

    def __len__(self) -> int:
        return len(self.heads)

    @property
    def dtype(self) -> jnp.dtype:
        return self.heads.dtype

    @property
    def gated(self) -> Float[Array, "R H*D"]:
        rows, _, width = self.projected.shape
        gates = self.projected[:, 1 : 2 * self.heads.shape[1] // width : 2].reshape(rows, -1)
        return (self.heads * jax.nn.sigmoid(gates.astype(jnp.float32))).astype(self.heads.dtype)


# The rows themselves, or the work that makes them.
type Source = Float[Array, "R K"] | AddAndNormArgs | GatedHeads


@contract
class Upcoming:
    """Weights that a later kernel will read. Naming them changes no result.

    Attributes:
        arrays: Each has a first axis of layers, and is read in order.
        parts: The equal parts of a layer that are read side by side.
    """

    arrays: tuple[Shaped[Array, "layers ..."], ...]
    layer: Int[Array, " 1"]
    parts: int = 1


type Following = tuple[Upcoming, ...]  # What the next kernel with weights reads, the first first.


@contract
class Stacked:
    """One layer's matrix among those of all layers, in bfloat16, FP8 with `scales`, or four bits.

    The matrices of a layer's experts follow one another along N.
    """

    values: Float[Array, "layers N K"] | FourBit
    scales: Float[Array, "layers N/128 K/128"] | Float[Array, "layers N 1"] | None
    layer: Int[Array, " 1"]  # It must be in range.

    @staticmethod
    def of(
        values: Float[Array, "*layers N K"] | FourBit,
        scales: Float[Array, "*layers _ _"] | None,
        layer: Int[Array, ""] | None,
    ) -> "Stacked":
        """Without a `layer`, the arrays are those of a single matrix, such as the LM head."""
        if layer is None:
            values, scales = jax.tree.map(lambda x: x[None], (values, scales))
            layer = jnp.int32(0)
        return Stacked(values, scales, layer[None])

    @property
    def channels(self) -> int:
        return self.values.shape[1]

    @property
    def width(self) -> int:
        return self.values.shape[2]

    @property
    def layer_bytes(self) -> int:
        return self.channels * self.runs * RUN_BYTES

    @property
    def run_width(self) -> int:
        """The inputs in `RUN_BYTES`."""
        is_packed = isinstance(self.values, FourBit)
        return 2 * RUN_BYTES if is_packed else RUN_BYTES // self.values.dtype.itemsize

    @property
    def runs(self) -> int:
        return self.width // self.run_width

    @property
    def format(self) -> Hashable:
        """Equal for two matrices that one loop can read."""
        group_size = self.values.group_size if isinstance(self.values, FourBit) else None
        return jax.tree.structure(self), self.values.dtype, group_size, self.has_channel_scales

    @property
    def has_channel_scales(self) -> bool:
        return self.scales is not None and self.scales.shape[1:] == (self.channels, 1)


@contract
class Product:
    """`x @ weights.T`. A `gated` one is the `swiglu` of that, as in `scaled_matmul`."""

    weights: Stacked
    gated: bool = False
    float32_result: bool = False

    @property
    def outputs(self) -> int:
        return self.weights.channels // 2 if self.gated else self.weights.channels

    @property
    def upcoming(self) -> Upcoming:
        arrays = jax.tree.leaves((self.weights.values, self.weights.scales))
        return Upcoming(tuple(arrays), self.weights.layer, 2 if self.gated else 1)

    @property
    def dtype(self) -> DTypeLike:
        return jnp.float32 if self.float32_result else jnp.bfloat16


@contract
class ProjectArgs:
    """The arguments of `project`, which multiplies the same rows by several matrices.

    A norm's result is rounded to bfloat16 once, either before or after it is scaled to unit RMS.
    """

    x: Source
    products: tuple[Product, ...]
    following: Following = ()


class Projected(NamedTuple):
    products: list[Float[Array, "R _"]]
    total: Float[Array, "R K"] | None  # With a norm, the residual and its update.


@contract
class SharedExpertArgs:
    """What is left to do of the MLP that every row runs. `down` has the routed experts' format."""

    inner: Float[Array, "R J"]
    down: Stacked
    gate_logits: Float[Array, "R 1"] | None  # In float32. Their sigmoid multiplies its result.


@contract
class MixArgs:
    """The arguments of `mix_experts`, which returns the weighted sum of each row's experts.

    Attributes:
        logits, k, normalize: As in `RouteArgs`.
        real: The other rows get an unspecified result.
        gate_up, down: Of all the experts, each a SwiGLU MLP.
    """

    x: Source
    logits: Float[Array, "R experts"]
    real: Bool[Array, " R"]
    k: int
    normalize: bool
    gate_up: Stacked
    down: Stacked
    shared: SharedExpertArgs | None
    following: Following = ()

    @property
    def experts(self) -> int:
        return self.logits.shape[1]


def rows_of(x: Source) -> Float[Array, "R K"]:
    """An array with the shape and the dtype of the rows."""
    if isinstance(x, GatedHeads):
        return x.heads
    return x.residual if isinstance(x, AddAndNormArgs) else x

"""Which implementation of an operation runs on this device."""

import dataclasses
import functools
import importlib
import importlib.util
import types
from typing import Literal, get_args

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from dsa_jax.errors import RefusalError
from dsa_jax.pallas_kernels.common.arrays import FP8

type Implementation = Literal["mosaic", "triton", "xla"]

IMPLEMENTATIONS: tuple[Implementation, ...] = get_args(Implementation.__value__)
DEFAULTS = IMPLEMENTATIONS  # The first that can run is taken.
LABELS = dict(zip(IMPLEMENTATIONS, ("Mosaic", "Triton", "XLA"), strict=True))
HEAD_DIMS = (64, 128, 256)

# `with requested(name):` stands in for each `implementation=None` inside. `jax.jit` knows of it.
requested = jax.make_user_context(None)


@dataclasses.dataclass(frozen=True)
class Card:
    """What a launch plan may know about an NVIDIA GPU."""

    sm_count: int
    shared_memory: int  # The most bytes that one thread block can have.
    capability: int = 90  # As in sm_90.
    interpreted: bool = False  # Pallas simulates the card on a CPU.


@dataclasses.dataclass(frozen=True)
class Backend:
    name: Implementation
    card: Card

    @property
    def kernels(self) -> types.ModuleType:
        """The package `mosaic` or `triton`. Both export the same functions."""
        return importlib.import_module(f"dsa_jax.pallas_kernels.{self.name}")


def default_device() -> jax.Device:
    """The device on which JAX puts new arrays."""
    chosen = jax.config.jax_default_device
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def default_card() -> Card | None:
    """The default device, if it is an NVIDIA GPU."""
    device = default_device()
    major, dot, minor = str(getattr(device, "compute_capability", "")).partition(".")
    if not dot:  # AMD's are named like gfx942.
        return None
    return Card(device.core_count, device.shared_memory_per_block_optin, int(major + minor))


def has_fp8() -> bool:
    """False on GPUs before Ada. A CPU has it, so that it computes what an H100 does."""
    card = default_card()
    return card is None or card.capability >= 89


@functools.cache
def missing_triton() -> str | None:
    """What to install before the Triton kernels can run, if anything."""
    cure = 'run pip install ".[triton]" in the dsa-jax clone'
    if importlib.util.find_spec("jax_triton") is None:
        return f"jax-triton is not installed: {cure}"
    try:
        import jax_triton.triton_lib
        import triton
    except ImportError as error:
        return f"jax-triton does not import ({error}): {cure}"
    if jax_triton.__version_info__ <= (0, 4, 1) and jax.__version_info__ >= (0, 12):
        return f"jax-triton {jax_triton.__version__} cannot use JAX {jax.__version__}: {cure}"
    # Installing PyTorch can bring an older Triton. jax-triton then stubs its compiler, silently.
    if isinstance(getattr(jax_triton.triton_lib, "cb", None), types.SimpleNamespace):
        return f"jax-triton cannot use Triton {triton.__version__}: {cure}"
    return None


def device_obstacle(name: Implementation) -> str | None:
    """Why this implementation cannot run here, if it cannot."""
    card, kind = default_card(), default_device().device_kind
    capability = card.capability if card else 0
    if name == "mosaic" and capability != 90:
        return f"it needs a Hopper GPU, and the device is {kind}"
    if name == "triton" and capability < 80:
        return f"it needs an NVIDIA GPU from Ampere on, and the device is {kind}"
    return missing_triton() if name == "triton" else None


def head_obstacle(dtype: DTypeLike, head_dim: int) -> str | None:
    """Why no kernel takes such heads, if none does."""
    if dtype == jnp.float32:
        return "it takes bfloat16, not float32"
    if dtype == FP8 and not has_fp8():
        return f"{default_device().device_kind} has no FP8, so pass bfloat16"
    return None if head_dim in HEAD_DIMS else f"it takes head_dim {HEAD_DIMS}, not {head_dim}"


def choose_backend(
    implementation: Implementation | None, obstacle: str | None = None
) -> Backend | None:
    """The kernels to launch, or None to run XLA.

    `obstacle` says why the kernels cannot take these arguments, if they cannot.
    """
    if implementation not in (None, "mosaic", "triton", "xla"):
        raise RefusalError(
            f"implementation must be 'mosaic', 'triton', 'xla' or None, not {implementation!r}"
        )
    name = implementation or requested.value
    if name is None:
        name = "xla" if obstacle else next(x for x in DEFAULTS if not device_obstacle(x))
    if name == "xla":
        return None
    if obstacle := device_obstacle(name) or obstacle:
        raise RefusalError(f"implementation={name!r} cannot run: {obstacle}")
    card = default_card()
    assert card is not None
    return Backend(name, card)

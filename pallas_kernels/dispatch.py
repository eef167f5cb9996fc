"""Which implementation of an operation runs on this device."""

import dataclasses
from typing import Literal

import jax

type Implementation = Literal["mosaic", "xla"]


@dataclasses.dataclass(frozen=True)
class Card:
    """What a launch plan may know about a Hopper GPU."""

    sm_count: int
    shared_memory: int  # The most bytes that one thread block can have.
    interpreted: bool = False  # Pallas simulates the card on a CPU.


def default_device() -> jax.Device:
    """The device on which JAX puts new arrays."""
    chosen = jax.config.jax_default_device
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def hopper_card() -> Card | None:
    """The default device, if the Mosaic kernels run on it."""
    device = default_device()
    if getattr(device, "compute_capability", None) != "9.0":
        return None
    return Card(device.core_count, device.shared_memory_per_block_optin)


def mosaic_card(implementation: Implementation | None, obstacle: str | None = None) -> Card | None:
    """The card to launch a Mosaic kernel on, or None to run XLA.

    `obstacle` says why the kernel cannot take these arguments, if it cannot.
    """
    if implementation not in (None, "mosaic", "xla"):
        raise ValueError(f"implementation must be 'mosaic', 'xla' or None, not {implementation!r}")
    if implementation == "xla":
        return None
    card = hopper_card()
    if card is None:
        obstacle = f"it needs a Hopper GPU, and the device is {default_device().device_kind}"
    if obstacle and implementation == "mosaic":
        raise ValueError(f"implementation='mosaic' cannot run: {obstacle}")
    return None if obstacle else card

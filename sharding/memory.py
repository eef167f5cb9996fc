"""How much memory a device has left."""

import jax
import psutil

from dsa_jax.errors import RefusalError


def free_bytes(device: jax.Device) -> int:
    """What JAX can still allocate on `device`."""
    if device.platform == "cpu":
        return psutil.virtual_memory().available
    stats = device.memory_stats()
    if not stats or not stats.get("bytes_limit"):
        raise RefusalError(
            f"cannot tell how much memory {device.device_kind} has: "
            "unset XLA_PYTHON_CLIENT_ALLOCATOR"
        )
    return stats["bytes_limit"] - stats["bytes_in_use"]


def more_memory_hint(device: jax.Device) -> str:
    if device.platform == "cpu":
        return ""
    return (
        " JAX takes 75% of a GPU unless XLA_PYTHON_CLIENT_MEM_FRACTION is set (to 0.95, say)"
        " before it starts."
    )


def exhaustion(device: jax.Device, error: Exception, num_pages: int) -> str:
    """What to do about it. JAX's pool and the rest of the card run out for opposite reasons."""
    if "CUDA_ERROR_OUT_OF_MEMORY" in str(error):
        return (
            f"{device.device_kind} ran out of memory outside JAX's pool: stop other processes that "
            "use it (nvidia-smi lists them), or lower XLA_PYTHON_CLIENT_MEM_FRACTION."
        )
    return (
        f"{device.device_kind} ran out of memory: lower num_pages (now {num_pages}), "
        f"max_num_batched_tokens or max_num_seqs.{more_memory_hint(device)}"
    )


def format_bytes(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"

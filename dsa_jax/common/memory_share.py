"""The share of each GPU that JAX takes for its pool. JAX reads it once, when it starts."""

import os
import sys

SHARE_VARIABLE = "XLA_PYTHON_CLIENT_MEM_FRACTION"
JAX_SHARE = 0.75  # If the variable is not set.
LARGE_SHARE = 0.92  # It leaves room for CUDA's own context, and for NCCL.

_requested: str | None = None  # What this module last set, which is not the user's choice.


def current_share(default: float = JAX_SHARE) -> float:
    given = _from_environment()
    return float(given) if given else default


def request_share(share: float | None) -> None:
    """Sets the share, unless it is None, JAX has started or the user has set one."""
    global _requested
    if share is not None and _from_environment() in (None, _requested) and not _jax_has_started():
        os.environ[SHARE_VARIABLE] = _requested = str(share)


def _from_environment() -> str | None:
    return os.environ.get("XLA_CLIENT_MEM_FRACTION") or os.environ.get(SHARE_VARIABLE) or None


def _jax_has_started() -> bool:
    # Every public way to ask would start it.
    bridge = sys.modules.get("jax._src.xla_bridge")
    return bridge is not None and bridge.backends_are_initialized()

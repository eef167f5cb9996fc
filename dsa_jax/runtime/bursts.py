"""Chooses how many decoding steps the host launches at a time.

The host needs about 2 ms to schedule, launch and read a step, and a GPU runs a small model's step
in less. A burst of steps is scheduled, laid out and read only once. Its price is that a sequence
which meets a stop runs to the end of the next burst, and that streams get several tokens at once.
"""

import jax

from dsa_jax.runtime.footprint import footprint
from dsa_jax.runtime.runner_config import RunnerConfig

PLATFORMS = ("gpu",)  # On a CPU the step itself is always the slow part.
_LONGEST_BURST = 8
_BYTES_PER_BURST = 12 * 2**30  # Of weights, which an H100 reads in about 5 ms.


def with_bursts(config: RunnerConfig, device: jax.Device) -> RunnerConfig:
    """Sets `burst_steps`. It follows from sizes and not from the clock, so that reruns repeat."""
    if device.platform not in PLATFORMS or config.draft:
        return config
    steps = _BYTES_PER_BURST // footprint(config).weights
    return config.with_limits(burst_steps=min(max(steps, 1), _LONGEST_BURST))

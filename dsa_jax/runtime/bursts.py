"""Chooses how many decoding steps the host launches at a time.

A host needs 2 to 7 ms to schedule, launch and read a step, and a GPU needs less if the step reads
few weights. A burst of steps is scheduled, laid out and read only once. Its price is that a
sequence which meets a stop runs to the end of the next burst, and that streams get several
tokens at once.
"""

import jax

from dsa_jax.runtime.footprint import footprint
from dsa_jax.runtime.runner_config import RunnerConfig

PLATFORMS = ("gpu",)  # On a CPU the step itself is always the slow part.
_LONGEST_BURST = 8
# Of weights. An H100 reads the first in about 5 ms. A single sequence's burst is one program, which
# saves the host far more, and so is worth being longer.
_BYTES_PER_BURST, _BYTES_PER_SINGLE_BURST = 12 * 2**30, 26 * 2**30


def with_bursts(config: RunnerConfig, device: jax.Device) -> RunnerConfig:
    """Sets the bursts' lengths. They follow from sizes and not the clock, so that reruns repeat."""
    if device.platform not in PLATFORMS or config.draft:
        return config
    weights = footprint(config).weights
    steps = single_steps = _steps_within(_BYTES_PER_BURST, weights)
    if config.is_on_one_device:
        itemsize = 1 if config.fp8_formats[0] else config.dtype.itemsize
        active = weights - config.model.inactive_weights * itemsize
        single_steps = _steps_within(_BYTES_PER_SINGLE_BURST, active)
    return config.with_limits(burst_steps=steps, single_burst_steps=single_steps)


def _steps_within(burst_bytes: int, step_bytes: int) -> int:
    return min(max(burst_bytes // step_bytes, 1), _LONGEST_BURST)

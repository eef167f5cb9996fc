"""Keeps a step's temporaries at one address in a GPU's memory pool.

When they move, XLA rewrites every node of the step's CUDA graph, which can take longer than the
step. They move when small results that outlive a step take the start of their place. The pool's
allocator picks the tightest free gap, so gaps of every size keep those results out of the way.

On an H100 that saves 1.4 to 1.6 ms a decode step (Qwen3-0.6B's shape, without autotuning: 4.2 ms
against 5.8 when greedy, and 6.0 against 7.3 when sampling). XLA has no option that does the same.
`xla_gpu_command_buffer_update_mode=SKIP_TEMP` moves the whole process to an allocator that reports
no memory figures, which sizing needs, and `xla_gpu_temp_buffer_use_separate_color` is slower.
"""

import jax
import numpy as np

from dsa_jax.runtime.device_memory import free_bytes

_SEPARATOR = 64 << 10
_GAPS = [_SEPARATOR << i for i in range(10)] * 3
GAP_BYTES = sum(_GAPS) + _SEPARATOR * len(_GAPS)


def leave_gaps(device: jax.Device) -> list[jax.Array]:
    """The separators between the gaps, which the caller must keep. A nearly full pool gets none."""
    if device.platform != "gpu" or free_bytes(device) < 2 * GAP_BYTES:
        return []
    sizes = [(gap, _SEPARATOR) for gap in _GAPS]
    pairs = [[jax.device_put(np.zeros(n, "u1"), device) for n in pair] for pair in sizes]
    for gap, _ in jax.block_until_ready(pairs):
        gap.delete()
    return [separator for _, separator in pairs]

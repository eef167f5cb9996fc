"""What a GPU did during some work, from JAX's profiler."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax


class Kernel(NamedTuple):
    duration: float  # Microseconds.
    launch: int  # Names the host's call. The kernels of one graph share it.


@contextlib.contextmanager
def traced() -> Iterator[list[Kernel]]:
    """Yields a list that holds the first GPU's kernels once the block has ended."""
    kernels: list[Kernel] = []
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = options.host_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            yield kernels
        [file] = Path(folder).rglob("*.xplane.pb")
        profile = jax.profiler.ProfileData.from_file(str(file))
    for plane in [x for x in profile.planes if x.name.startswith("/device:GPU")][:1]:
        for line in (x for x in plane.lines if x.name.startswith("Stream")):
            for event in line.events:
                launch = int(dict(event.stats)["correlation_id"])
                kernels.append(Kernel(event.duration_ns / 1e3, launch))

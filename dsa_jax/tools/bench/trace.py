"""What a GPU did during some work, from JAX's profiler."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax


class Kernel(NamedTuple):
    name: str
    start: float  # Microseconds.
    duration: float
    in_graph: bool  # It was launched as part of a CUDA graph.
    launch: int = 0  # Names the host's call. The kernels of one graph share it.


@contextlib.contextmanager
def traced() -> Iterator[list[Kernel]]:
    """Yields a list that holds the first GPU's kernels, in order, once the block has ended."""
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
                stats, times = dict(event.stats), (event.start_ns / 1e3, event.duration_ns / 1e3)
                in_graph = bool(stats.get("cuda_graph_id"))
                kernels.append(Kernel(event.name, *times, in_graph, int(stats["correlation_id"])))
    kernels.sort(key=lambda kernel: kernel.start)


def busy_share(kernels: list[Kernel]) -> float:
    """The share of the time in which some kernel runs, from the first start to the last end."""
    busy, end = 0.0, kernels[0].start
    for kernel in kernels:
        busy += max(kernel.start + kernel.duration - max(kernel.start, end), 0)
        end = max(end, kernel.start + kernel.duration)
    return busy / (end - kernels[0].start)

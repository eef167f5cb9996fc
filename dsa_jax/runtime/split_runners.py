"""The runners of an engine whose two meshes are in different processes.

Every process schedules both meshes, and launches the steps of its own. So the host code is the same
everywhere, and only what it reads from the other mesh has to be sent.
"""

import os
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Float, Int, UInt

from dsa_jax.common.progress import Progress
from dsa_jax.errors import RefusalError
from dsa_jax.runtime.compilation import ProgramKey, Programs, SamplerBucket
from dsa_jax.runtime.runner import Runner
from dsa_jax.runtime.runner_config import RunnerConfig
from dsa_jax.runtime.step_types import Bucket, Emitted, ForwardOutput, SegmentOutput
from dsa_jax.runtime.weights import abstract_models
from dsa_jax.sampling.logprobs import TopLogprobs
from dsa_jax.sampling.masks import Masks
from dsa_jax.sharding import messages, watch
from dsa_jax.sharding.mesh import processes_of

_SEPARATE_AUTOTUNING = "--xla_gpu_shard_autotuning=false"


def require_separate_autotuning(device: jax.Device) -> None:
    """XLA reads its flags at start-up, when it is not yet known that there will be two meshes."""
    flags = os.environ.get("XLA_FLAGS", "").lower().split()
    if device.platform == "gpu" and _SEPARATE_AUTOTUNING not in flags:
        raise RefusalError(
            f"with a prefill_mesh in other processes, add {_SEPARATE_AUTOTUNING} to XLA_FLAGS: "
            "XLA would wait for all processes to compile the same programs"
        )


class SendingRunner(Runner):
    """This process's mesh. Its first process passes on whatever the host reads."""

    def to_host[T](self, tree: T) -> T:
        return _share(super().to_host(tree), self.mesh)


class RemoteRunner(Runner):
    """The other mesh. It has shapes in place of arrays, and launches nothing."""

    def __init__(self, config: RunnerConfig, mesh: Mesh) -> None:
        self.config, self.mesh = config, mesh
        self.programs = _RemotePrograms(
            abstract_models(config, mesh), config, mesh, Progress(False)
        )
        self.caches, self.seats = self.programs.cache_shapes, self.programs.seat_shapes

    def to_host[T](self, tree: T) -> T:
        return _share(tree, self.mesh)

    def place(self, tree: Any, spec: PartitionSpec) -> Any:
        return tree

    def forward(self, bucket: Bucket, batch: Int[np.ndarray, "ranks N"]) -> ForwardOutput:
        """The outputs have the right number of rows, and no values."""
        watch.count_joint_call()

        def rows(count: int) -> Any:
            return np.empty((len(batch) * count, 0))

        per_emitter = (rows(shape.emitters) for shape in bucket.segments)
        segments = [SegmentOutput(Emitted(x, x), x, x, x) for x in per_emitter]
        return ForwardOutput(segments, rows(bucket.segments[0].rows))

    def sample(
        self,
        bucket: SamplerBucket,
        output: SegmentOutput,
        settings: UInt[np.ndarray, "B words"],
        masks: Masks | None,
    ) -> Emitted:
        return output.emitted

    def prompt_logprobs(
        self, hidden: Float[np.ndarray, "N E"], next_tokens: list[int]
    ) -> TopLogprobs:
        return jax.tree.map(lambda *xs: np.concatenate(xs), *self.to_host([]))

    def set_counts(self, replica: int, seat: int, counts: Int[np.ndarray, " V"]) -> None:
        pass

    def reset_cache(self) -> None:
        pass


class _RemotePrograms(Programs):
    def compile(self, keys: Iterable[ProgramKey], later: Iterable[ProgramKey] = ()) -> None:
        """Counts them as compiled, which the mesh's own processes see to."""
        self.compiled |= dict.fromkeys([*keys, *later])


def _share[T](tree: T, mesh: Mesh) -> T:
    own = processes_of(mesh)
    return messages.send(tree, own[0], set(range(jax.process_count())) - set(own))

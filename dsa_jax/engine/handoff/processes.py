"""The engine whose two meshes are in different processes.

All processes must read a prefill step between the same two decoding steps, so none of them can go
by its own clock.
"""

from collections.abc import Callable

import jax

from dsa_jax.engine.handoff.engine import SplitEngine
from dsa_jax.engine.step import Step
from dsa_jax.errors import RefusalError
from dsa_jax.runtime.buckets import Bucket
from dsa_jax.sharding import messages
from dsa_jax.sharding.mesh import processes_of


class ProcessSplitEngine(SplitEngine):
    def without_cache[T](self, action: Callable[[], T]) -> T:
        raise RefusalError("this needs one mesh over all processes: leave out prefill_mesh")

    def _launch_prefill(self, step: Step) -> None:
        super()._launch_prefill(step)
        decoding = self.scheduler.cost.seconds(Bucket(sequences=1))
        burst = decoding * self.scheduler.cost.burst_steps(decoding)
        self._steps_to_wait = self.intake.cost.seconds(step.bucket) / burst
        self._prefill_ended = messages.Signal()

    def _can_read_prefill(self) -> bool:
        """Offline it counts steps, so that reruns repeat. In a server, process 0 looks."""
        assert self._prefilling is not None
        if not self.interleaves:
            self._steps_to_wait -= 1
            return self._steps_to_wait <= 0
        process = jax.process_index()
        if process == processes_of(self.prefill_runner.mesh)[0] and self._prefilling.is_ready():
            self._prefill_ended.set()
        return messages.send(process == 0 and self._prefill_ended.is_set(), sender=0)

"""Owns the devices' memory, and launches steps without waiting for them."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float

from dsa_jax.common.progress import Progress
from dsa_jax.engine.batches import Placed, build_batch, build_counts, build_settings, choose_bucket
from dsa_jax.engine.scheduler import Step
from dsa_jax.engine.sequence import Sequence
from dsa_jax.pallas_kernels.common.arrays import round_up
from dsa_jax.runtime.compilation import SCORED_ROWS, Programs, runs
from dsa_jax.runtime.runner_config import Options
from dsa_jax.runtime.steps import BY_RANK, BY_REPLICA, WHOLE, Bucket, Emitted
from dsa_jax.runtime.weights import Models
from dsa_jax.sampling.sampler import Scored, needs_search
from dsa_jax.sharding import hosts
from dsa_jax.sharding.gaps import leave_gaps


class Launched(NamedTuple):
    """A step's results, which may not be ready."""

    placed: Placed
    emitted: Emitted
    hidden: Float[Array, "R E"] | None  # Kept only for prompt logprobs.

    def is_ready(self) -> bool:
        return self.emitted.tokens.is_ready()  # type: ignore[attr-defined]


class Runner:
    def __init__(self, models: Models, options: Options, mesh: Mesh, progress: Progress) -> None:
        self.models, self.options, self.mesh = models, options, mesh
        self.programs = Programs(models, options, mesh, progress)
        self._allocate()
        self._walls = [leave_gaps(device) for device in self.mesh.local_devices]

    def _allocate(self) -> None:
        self.caches, self.seats, self.counts = jax.tree.map(
            lambda x: jnp.zeros(x.shape, x.dtype, device=x.sharding), self.programs.state
        )
        self.unused = True  # Nothing has been written yet.

    def compile(self, buckets: Iterable[Bucket]) -> None:
        """An unused cache lends its memory to XLA's autotuner, so that more compiles at once."""
        if lending := self.unused:
            self.free()
        self.programs.compile(buckets)
        if lending:
            self._allocate()

    def free(self) -> None:
        for buffer in jax.tree.leaves((self.caches, self.seats, self.counts)):
            if not buffer.is_deleted():
                buffer.delete()

    def reset(self) -> None:
        """Starts afresh: a step that failed may have taken the donated buffers with it."""
        self.free()
        self._allocate()

    def _place(self, tree: Any, spec: PartitionSpec) -> Any:
        return hosts.place(tree, NamedSharding(self.mesh, spec))

    def launch(self, step: Step, foresee: Callable[[], list[Step]]) -> Launched:
        """When a program is missing, those of the steps to come are compiled beside it."""
        options, bucket = self.options, choose_bucket(step, self.options)
        if bucket not in self.programs:
            self.compile([bucket, *(choose_bucket(x, options) for x in foresee())])
        batch, placed = build_batch(step, bucket, options.limits)
        batch, self.unused = self._place(batch, BY_RANK), False
        self.caches, self.seats, out = self.programs[bucket](
            self.programs.weights, self.caches, self.seats, batch
        )
        emitted, emitters = out.emitted, placed.emitters.values()
        for sequence in () if step.decode else emitters:
            if sequence.penalised:
                self.set_counts(sequence)
        if any(
            s.params.temperature or s.penalised or s.params.logprobs is not None for s in emitters
        ):
            settings = build_settings(placed.emitters, len(out.emit_seats), options.config.vocab)
            search = any(needs_search(s.params) for s in emitters)
            self.seats, self.counts, emitted = self.programs[runs(bucket, search)](
                self.seats, self.counts, out.logits, out.lengths, emitted.proposals,
                out.emit_seats, self._place(settings, BY_RANK),
            )  # fmt: skip
        # No copy to the host starts here: one that ends during Python's shutdown aborts it.
        return Launched(placed, emitted, out.hidden if placed.scored_rows else None)

    def set_counts(self, sequence: Sequence) -> None:
        seat = np.full(self.options.mesh.dp, self.options.limits.max_num_seqs, np.int32)
        seat[sequence.replica] = sequence.seat
        row = self._place(build_counts(sequence, self.options.config.vocab), WHOLE)
        if "counts" not in self.programs:  # A handoff can come before the first step.
            self.programs.compile([])
        self.counts = self.programs["counts"](self.counts, self._place(seat, BY_REPLICA), row)

    def score_rows(self, hidden: Float[np.ndarray, "N E"], tokens: list[int]) -> Scored:
        """The logprobs of `tokens` after these rows, on the host and padded."""
        padding = round_up(len(tokens), SCORED_ROWS) - len(tokens)
        rows = np.pad(hidden, ((0, padding), (0, 0))).reshape(-1, SCORED_ROWS, hidden.shape[1])
        targets = np.array(tokens + [0] * padding, np.int32).reshape(-1, SCORED_ROWS)
        parts = [
            self.programs["score"](self.programs.lexicon_weights, *self._place(part, WHOLE))
            for part in zip(rows, targets, strict=True)
        ]
        return jax.tree.map(lambda *xs: np.concatenate(xs), *jax.device_get(parts))

"""Compiles each bucket's steps ahead of their first use, from shapes alone."""

import contextlib
import functools
import math
import threading
import time
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from dsa_jax.common.progress import Progress
from dsa_jax.pallas_kernels.common.dispatch import requested
from dsa_jax.runtime import steps
from dsa_jax.runtime.runner_config import Options
from dsa_jax.runtime.steps import BY_RANK, BY_REPLICA, LOGITS, PAGES, WHOLE, Bucket, GraphDef
from dsa_jax.runtime.weights import Models
from dsa_jax.sharding import hosts
from dsa_jax.sharding.memory import free_bytes

SCORED_ROWS = 128  # Prompt rows whose logits exist at a time.


def runs(bucket: Bucket, search: bool) -> tuple[int, int, bool]:
    """The key of a bucket's `resample`."""
    return bucket.emitters, bucket.span_rows if bucket.rollout else 1, search


class Programs(dict[Hashable, Any]):
    def __init__(self, models: Models, options: Options, mesh: Mesh, progress: Progress) -> None:
        self.seconds = 0.0  # Spent compiling.
        self._options, self._mesh, self._progress = options, mesh, progress
        self._vocabulary = models.target.lexicon.vocabulary
        self._graphdef, self.weights = GraphDef.split(models, mesh)
        self._lexicon, self.lexicon_weights = GraphDef.split(models.target.lexicon, mesh)
        limits, seats = options.limits, options.mesh.dp * options.limits.max_num_seqs
        self.state = (
            self._on_mesh(options.cache_shapes(options.mesh.dp * limits.num_pages, seats), PAGES),
            steps.Seats._make([self._array(BY_REPLICA, jnp.int32, seats)] * 2),
            self._array(BY_REPLICA, jnp.int32, seats, options.config.vocab),
        )

    def _array(self, spec: PartitionSpec, dtype: Any, *shape: int) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(self._mesh, spec))

    def _on_mesh(self, tree: Any, spec: PartitionSpec) -> Any:
        return jax.tree.map(lambda x: self._array(spec, x.dtype, *x.shape), tree)

    def compile(self, buckets: Iterable[Bucket]) -> None:
        """Compiles these at once, with all that any sampling setting can add to them."""
        lowerings: dict[Hashable, Callable[[], Any]] = {}
        for bucket in buckets:
            lowerings[bucket] = functools.partial(self._lower_forward, bucket)
            for key in (runs(bucket, search) for search in (False, True)):
                lowerings[key] = functools.partial(self._lower_resample, *key)
        lowerings |= {"score": self._lower_score, "counts": self._lower_counts}
        start, missing = time.perf_counter(), [name for name in lowerings if name not in self]
        tuning = threading.Semaphore(self._tuning_slots())

        def build(name: Hashable, lowered: Any) -> Any:
            with (
                tuning if isinstance(name, Bucket) or name == "score" else contextlib.nullcontext()
            ):
                return lowered.compile()

        # Several processes share their autotuning, and so must compile in one order.
        pool = ThreadPoolExecutor(1 if hosts.joined() else None)
        kernels = requested(self._options.implementation)
        with self._progress.task("Compiling", len(missing)) as report, pool, kernels:
            compiling = {name: pool.submit(build, name, lowerings[name]()) for name in missing}
            for done, _ in enumerate(as_completed(compiling.values()), 1):
                report(done)
        self.update({name: future.result() for name, future in compiling.items()})
        self.seconds += time.perf_counter() - start

    def _tuning_slots(self) -> int:
        """How many programs with matmuls can compile at once: XLA times each on new operands."""
        shards = (x.sharding.shard_shape(x.shape) for x in self.weights)
        each = 3 * max(map(math.prod, shards)) * self._options.dtype.itemsize
        return max(min(map(free_bytes, self._mesh.local_devices)) // each, 1)

    def trace_forward(self, bucket: Bucket) -> Any:
        caches, seats, _ = self.state
        ranks = self._options.mesh.dp * self._options.mesh.cp
        packed = self._array(BY_RANK, jnp.int32, ranks, sum(map(math.prod, bucket.shapes)))
        arguments = self.weights, caches, seats, packed
        with requested(self._options.implementation):
            return steps.forward.trace(*arguments, graphdef=self._graphdef, bucket=bucket)

    def _lower_forward(self, bucket: Bucket) -> Any:
        return self.trace_forward(bucket).lower()

    def _lower_resample(self, emitters: int, rows: int, search: bool) -> Any:
        _, seats, counts = self.state
        size = self._options.mesh.dp * self._options.mesh.cp * emitters
        vocabulary, per_run = self._vocabulary, self._array(BY_RANK, jnp.int32, size)
        logits = self._array(LOGITS, jnp.float32, size * rows, vocabulary.ranks * vocabulary.width)
        proposals = self._array(WHOLE, jnp.int32, size, rows - 1) if rows > 1 else None
        settings = self._array(BY_RANK, jnp.uint32, size, 10)
        return steps.resample.lower(
            seats, counts, logits, per_run, proposals, per_run, settings,
            mesh=self._mesh, vocabulary=vocabulary, search=search,
        )  # fmt: skip

    def _lower_score(self) -> Any:
        hidden = self._array(WHOLE, self._options.dtype, SCORED_ROWS, self._options.config.hidden)
        tokens = self._array(WHOLE, np.int32, SCORED_ROWS)
        return steps.score_rows.lower(self.lexicon_weights, hidden, tokens, graphdef=self._lexicon)

    def _lower_counts(self) -> Any:
        seat = self._array(BY_REPLICA, jnp.int32, self._options.mesh.dp)
        row = self._array(WHOLE, jnp.int32, self._vocabulary.size)
        return steps.set_counts.lower(self.state[2], seat, row, mesh=self._mesh)

"""Compiles a runner's programs from shapes alone, several at a time."""

import contextlib
import math
import threading
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from dsa_jax.common.progress import Progress
from dsa_jax.pallas_kernels.common.dispatch import requested
from dsa_jax.runtime import sampler_step, steps
from dsa_jax.runtime.device_memory import free_bytes
from dsa_jax.runtime.runner_config import RunnerConfig
from dsa_jax.runtime.step_types import Bucket, GraphDef, Seats, SegmentShape
from dsa_jax.runtime.weights import Models
from dsa_jax.sampling.masks import Masks
from dsa_jax.sampling.settings import PACKED_WORDS
from dsa_jax.sharding import hosts
from dsa_jax.sharding.mesh import BY_RANK, BY_REPLICA, CACHE, LOGITS, WHOLE

# What a sampler does besides drawing. Each level includes the one before it.
type SamplerExtras = Literal["none", "penalties and logprobs", "masks"]
SAMPLER_EXTRAS: tuple[SamplerExtras, ...] = "none", "penalties and logprobs", "masks"


class SamplerBucket(NamedTuple):
    """All that a sampler's program depends on. Steps of several shapes share one."""

    emitters: int
    rows: int  # For each emitter.
    search: bool  # See `settings.needs_search`.
    extras: SamplerExtras

    @staticmethod
    def after(shape: SegmentShape, search: bool, extras: SamplerExtras) -> "SamplerBucket":
        rows = shape.span_rows if shape.rollout else 1
        return SamplerBucket(shape.emitters, rows, search, extras)


type ProgramKey = Bucket | SamplerBucket | Literal["prompt_logprobs", "set_counts"]


class Programs:
    """The compiled programs of one mesh, and the shapes of the state that they share.

    Attributes:
        compiled: The programs so far, by their keys.
        seconds: The time spent compiling them.
    """

    def __init__(
        self, models: Models, config: RunnerConfig, mesh: Mesh, progress: Progress
    ) -> None:
        self.compiled: dict[ProgramKey, Any] = {}
        self.seconds = 0.0
        self._config, self._mesh, self._progress = config, mesh, progress
        self._vocabulary = models.target.lm_head.vocabulary
        self.use(models)

        replicas, limits = config.mesh.dp, config.limits
        seats = replicas * limits.max_num_seqs
        caches = config.cache_shapes(replicas * limits.num_pages, replicas * limits.state_entries)
        self.cache_shapes = jax.tree.map(lambda x: self._array(CACHE, x.dtype, *x.shape), caches)
        self.seat_shapes = Seats._make([self._array(BY_REPLICA, jnp.int32, seats)] * 2)
        self.count_shape = self._array(BY_REPLICA, jnp.int32, seats, config.model.vocab_size)

    def use(self, models: Models) -> None:
        """Takes the weights of these models. With the same shapes, the programs still fit."""
        self._graphdef, self.weights = GraphDef.split(models, self._mesh)
        self._head_graphdef, self.head_weights = GraphDef.split(models.target.lm_head, self._mesh)

    def compile(self, keys: Iterable[ProgramKey]) -> None:
        """Compiles those of these programs that are missing."""
        start = time.perf_counter()
        missing = [key for key in dict.fromkeys(keys) if key not in self.compiled]
        autotuning = threading.Semaphore(self.autotuning_slots())

        def build(key: ProgramKey, lowered: Any) -> Any:
            has_matmuls = isinstance(key, Bucket) or key == "prompt_logprobs"
            with autotuning if has_matmuls else contextlib.nullcontext():
                return lowered.compile()

        # Several processes share their autotuning, and so must compile in one order.
        pool = ThreadPoolExecutor(1 if hosts.joined() else None)
        with self._progress.task("Compiling", len(missing)) as report, pool:
            futures = {key: pool.submit(build, key, self.trace(key).lower()) for key in missing}
            for done, _ in enumerate(as_completed(futures.values()), 1):
                report(done)
        self.compiled.update({key: future.result() for key, future in futures.items()})
        self.seconds += time.perf_counter() - start

    def autotuning_slots(self) -> int:
        """How many programs with matmuls can compile at once: XLA times each on new operands."""
        largest = max(math.prod(x.sharding.shard_shape(x.shape)) for x in self.weights)
        each = 3 * largest * self._config.dtype.itemsize
        return max(min(map(free_bytes, self._mesh.local_devices)) // each, 1)

    def trace(self, key: ProgramKey) -> jax.stages.Traced:
        with requested(self._config.implementation):
            if isinstance(key, Bucket):
                return self._trace_forward(key)
            if isinstance(key, SamplerBucket):
                return self._trace_sampler(key)
            if key == "prompt_logprobs":
                return self._trace_prompt_logprobs()
            return self._trace_set_counts()

    def _array(self, spec: PartitionSpec, dtype: Any, *shape: int) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(self._mesh, spec))

    @property
    def _row_ranks(self) -> int:
        return self._config.mesh.dp * self._config.mesh.cp

    def _trace_forward(self, bucket: Bucket) -> jax.stages.Traced:
        words = sum(field.size for field in jax.tree.leaves(bucket.batches))
        return steps.forward.trace(
            self.weights,
            self.cache_shapes,
            self.seat_shapes,
            self._array(BY_RANK, jnp.int32, self._row_ranks, words),
            graphdef=self._graphdef,
            bucket=bucket,
            page_size=self._config.limits.page_size,
        )

    def _trace_sampler(self, bucket: SamplerBucket) -> jax.stages.Traced:
        size, rows, vocabulary = self._row_ranks * bucket.emitters, bucket.rows, self._vocabulary
        per_sequence = self._array(BY_RANK, jnp.int32, size)
        layout = Masks.layout(size, rows, vocabulary.size)
        masks = Masks._make(self._array(BY_RANK, dtype, *shape) for shape, dtype in layout)
        return sampler_step.sample.trace(
            self.seat_shapes,
            self.count_shape,
            self._array(LOGITS, jnp.float32, size * rows, vocabulary.ranks * vocabulary.width),
            per_sequence,
            self._array(WHOLE, jnp.int32, size, rows - 1) if rows > 1 else None,
            per_sequence,
            self._array(BY_RANK, jnp.uint32, size, PACKED_WORDS),
            masks if bucket.extras == "masks" else None,
            mesh=self._mesh,
            vocabulary=vocabulary,
            search=bucket.search,
            plain=bucket.extras == "none",
        )

    def _trace_prompt_logprobs(self) -> jax.stages.Traced:
        rows, config = steps.PROMPT_LOGPROB_CHUNK_ROWS, self._config
        hidden = self._array(WHOLE, config.dtype, rows, config.model.hidden_size)
        tokens = self._array(WHOLE, jnp.int32, rows)
        return steps.prompt_logprobs.trace(
            self.head_weights, hidden, tokens, graphdef=self._head_graphdef
        )

    def _trace_set_counts(self) -> jax.stages.Traced:
        seat = self._array(BY_REPLICA, jnp.int32, self._config.mesh.dp)
        row = self._array(WHOLE, jnp.int32, self._vocabulary.size)
        return sampler_step.set_counts.trace(self.count_shape, seat, row, mesh=self._mesh)

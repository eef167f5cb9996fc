"""Owns the device's memory and programs, and launches steps without waiting for them."""

import functools
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from dsa_jax.engine import steps
from dsa_jax.engine.batches import build_batch, build_counts, build_settings
from dsa_jax.engine.limits import Limits
from dsa_jax.engine.sampler import Scored
from dsa_jax.engine.scheduler import Step
from dsa_jax.models.cache import LayerCache, cache_shapes
from dsa_jax.models.qwen3 import Qwen3
from dsa_jax.models.sparse_config import SparseConfig
from dsa_jax.pallas_kernels.arrays import round_up
from dsa_jax.progress import Progress

SCORED_ROWS = 128  # Prompt rows whose logits exist at a time.


class Launched(NamedTuple):
    """A step's results, which may not be ready."""

    step: Step
    first_rows: list[int]
    results: Int[Array, " B"] | Scored  # The tokens, with logprobs if any request was not greedy.
    hidden: Float[Array, "R E"] | None  # Kept only for prompt logprobs.


class Runner:
    def __init__(
        self, model: Qwen3, sparse: SparseConfig | None, limits: Limits, progress: Progress
    ) -> None:
        self.config, self.sparse, self.limits = model.config, sparse, limits
        self.weights, self.structure = jax.tree.flatten(model)
        self.programs: dict[Hashable, Any] = {}
        self._dtype, self._progress = self.weights[0].dtype, progress
        self._allocate()

    def _allocate(self) -> None:
        limits = self.limits
        shapes = cache_shapes(
            self.config, self.sparse, self._dtype, limits.num_pages, limits.page_size
        )
        self.caches: list[LayerCache] = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
        self.seats = steps.Seats(*(jnp.zeros(limits.max_num_seqs, jnp.int32) for _ in range(2)))
        self.counts = jnp.zeros((limits.max_num_seqs, self.config.vocab), jnp.int32)

    def reset(self) -> None:
        """Starts afresh: a step that failed may have taken the donated buffers with it."""
        for buffer in jax.tree.leaves((self.caches, self.seats, self.counts)):
            if not buffer.is_deleted():
                buffer.delete()
        self._allocate()

    def launch(self, step: Step) -> Launched:
        batch, first_rows = build_batch(
            step, self.limits, self.sparse.top_k if self.sparse else None
        )
        emitters = [work.sequence for work in step.work if work.emits]
        size, vocab = len(batch.emit_seats), self.config.vocab
        forward = self._compile(batch)
        self.caches, self.seats, out = forward(self.weights, self.caches, self.seats, batch)
        results = out.tokens
        for sequence in () if step.decode else emitters:
            if sequence.penalised:
                row = build_counts(sequence, vocab)
                self.counts = self.programs["counts"](self.counts, np.int32(sequence.seat), row)
        if any(
            s.params.temperature or s.penalised or s.params.logprobs is not None for s in emitters
        ):
            settings = build_settings(emitters, size, vocab)
            self.seats, self.counts, results = self.programs["resample", size](
                self.seats, self.counts, out.logits, batch.emit_seats, settings
            )
        jax.copy_to_host_async(results)
        scoring = not step.decode and any(work.sequence.owes_prompt_logprobs for work in step.work)
        return Launched(step, first_rows, results, out.hidden if scoring else None)

    def score_rows(self, hidden: Float[np.ndarray, "N E"], tokens: list[int]) -> Scored:
        """The logprobs of `tokens` after these rows, on the host and padded."""
        padding = round_up(len(tokens), SCORED_ROWS) - len(tokens)
        rows = np.pad(hidden, ((0, padding), (0, 0))).reshape(-1, SCORED_ROWS, hidden.shape[1])
        targets = np.array(tokens + [0] * padding, np.int32).reshape(-1, SCORED_ROWS)
        parts = list(map(functools.partial(self.programs["score"], self.weights), rows, targets))
        return jax.tree.map(lambda *xs: np.concatenate(xs), *jax.device_get(parts))

    def _compile(self, batch: steps.Batch) -> Any:
        """A bucket's forward step. All that any sampling setting can add is compiled with it."""
        key = ("forward", *batch.tokens.shape, batch.page_table.shape[1])
        if key in self.programs:
            return self.programs[key]
        size, vocab, shaped = len(batch.emit_seats), self.config.vocab, jax.ShapeDtypeStruct
        logits, settings = shaped((size, vocab), jnp.float32), build_settings([], size, vocab)
        hidden = shaped((SCORED_ROWS, self.config.hidden), self._dtype)
        lowerings: dict[Hashable, Callable[[], Any]] = {
            "counts": lambda: steps.set_counts.lower(
                self.counts, np.int32(0), shaped((vocab,), jnp.int32)
            ),
            "score": lambda: steps.score_rows.lower(
                self.weights, hidden, shaped((SCORED_ROWS,), jnp.int32), structure=self.structure
            ),
            ("resample", size): lambda: steps.resample.lower(
                self.seats, self.counts, logits, batch.emit_seats, settings
            ),
            key: lambda: self.trace_forward(batch).lower(),
        }
        missing = [name for name in lowerings if name not in self.programs]
        kind = "decode" if batch.tokens.shape[1] == 1 else "prefill"
        with (
            self._progress.task(f"Compiling {kind} of {batch.tokens.size} rows"),
            ThreadPoolExecutor() as pool,
        ):
            compiling = {name: pool.submit(lowerings[name]().compile) for name in reversed(missing)}
            self.programs |= {name: future.result() for name, future in compiling.items()}
        return self.programs[key]

    def trace_forward(self, batch: steps.Batch) -> Any:
        arguments = self.weights, self.caches, self.seats, batch
        return steps.forward.trace(*arguments, structure=self.structure, sparse=self.sparse)

"""Runs a passage through the engine's own prefill, dense and under plans, and compares them."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jaxtyping import Float

from dsa_jax.common.progress import Progress
from dsa_jax.engine import executor
from dsa_jax.engine.data_parallel import DataParallelScheduler
from dsa_jax.engine.sequence import Sequence
from dsa_jax.models.sparse_config import TAIL_ROWS, SparseConfig
from dsa_jax.pallas_kernels.common.arrays import round_up
from dsa_jax.runtime.device_memory import DeviceMemory
from dsa_jax.runtime.footprint import footprint
from dsa_jax.runtime.memory import SIZES, fit_memory
from dsa_jax.runtime.runner import Runner
from dsa_jax.runtime.step_types import GraphDef
from dsa_jax.runtime.steps import PROMPT_LOGPROB_CHUNK_ROWS
from dsa_jax.runtime.weights import Models
from dsa_jax.sampling_params import SamplingParams
from dsa_jax.sharding import hosts
from dsa_jax.sharding.mesh import BY_REPLICA, WHOLE
from dsa_jax.tools.calibration import probes
from dsa_jax.tools.calibration.text import Passage

_COMPARED_ROWS = 2048
_PROBES, _PROBES_AT_ONCE = 256, 32


class Quality(NamedTuple):
    kl: float  # The mean divergence from dense, over the passage's last half (at most 2,048 rows).
    retrieved: int  # Facts for which greedy decoding would give every token of the code.


class Misses(NamedTuple):
    """How much dense attention probability is lost, for each layer, probed row and head.

    Attributes:
        under: The probability of keys that the layer would select itself, but that another layer's
            candidates (index 0 of the last axis) or selection (index 1) leave out.
        own: The probability of the keys that its own selection leaves out.
    """

    under: Float[np.ndarray, "L rows H L 2"]
    own: Float[np.ndarray, "L rows H"]


class _Prefilled(NamedTuple):
    runner: Runner
    pages: list[int]
    hidden: Float[np.ndarray, "compared E"]  # The last block's output for the compared rows.


class Trials:
    """Prefills one passage under different plans, each of which is a trial.

    A trial shares the given runner's weights, and allocates a cache just large enough for the
    passage.
    """

    def __init__(self, runner: Runner, progress: Progress, passage: Passage) -> None:
        self._models = Models(runner.models.target, None)
        self._mesh, self._progress, self._passage = runner.mesh, progress, passage
        length = len(passage.ids)
        self._config = dataclasses.replace(runner.config, draft=None).with_limits(
            max_model_len=length + 1,
            num_pages=runner.config.limits.pages_for(length),
            max_num_seqs=1,
            round_rows=1,
        )
        compared = min(round_up(length // 2, PROMPT_LOGPROB_CHUNK_ROWS), _COMPARED_ROWS)
        self._first_compared = length - compared
        self._dense_hidden: Float[np.ndarray, "compared E"] | None = None

    def _prefill(self, plan: SparseConfig | None) -> _Prefilled:
        config, ids = self._config.with_limits(sparse=plan), self._passage.ids
        memory = DeviceMemory.of(self._mesh.local_devices)
        with_weights = memory.free + footprint(config).weights  # They are loaded already.
        fit_memory([config], [dataclasses.replace(memory, free=with_weights)], given=SIZES)
        runner = Runner(self._models, config, self._mesh, self._progress)

        sequence = Sequence(ids, SamplingParams(temperature=0, prompt_logprobs=0), len(ids) + 1)
        # The answers select row by row, as they would when generated.
        sequence.prompt_len = min(self._passage.questions_start + TAIL_ROWS, len(ids))
        scheduler, parts = DataParallelScheduler(config.limits), []
        scheduler.queue.append(sequence)
        while step := scheduler.schedule():
            launched = executor.launch(runner, step, scheduler.upcoming_steps)
            [(work, rows)] = launched.prompt_rows
            if work.end > self._first_compared and launched.hidden is not None:
                parts.append(hosts.fetch(launched.hidden)[rows])
        hidden = np.concatenate(parts)[self._first_compared - len(ids) :]
        return _Prefilled(runner, sequence.pages, hidden)

    def _on_every_device(self, tree: Any) -> Any:
        return hosts.place(tree, NamedSharding(self._mesh, WHOLE))

    def misses(self, sparse: SparseConfig) -> Misses:
        """Measures the rows that predict an answer, and others from the passage's last half."""
        runner, pages, self._dense_hidden = self._prefill(None)
        ids, layers = np.array(self._passage.ids, np.int32), len(runner.caches)
        answers = np.concatenate(self._passage.answers) - 1
        spread = np.linspace(len(ids) // 2, self._passage.questions_start, _PROBES - len(answers))
        probed = np.concatenate([answers, spread]).astype(np.int32)
        graphdef, weights = GraphDef.split(self._models, self._mesh)
        table, slots = np.array([pages], np.int32), len(pages) * self._config.limits.page_size
        shape = self._config.mesh.dp * _PROBES_AT_ONCE, layers, 2, slots
        coverage = jnp.zeros(shape, bool, device=NamedSharding(self._mesh, BY_REPLICA))

        under: list[list[np.ndarray]] = [[] for _ in range(layers)]
        own: list[list[np.ndarray]] = [[] for _ in range(layers)]
        for positions in probed.reshape(-1, _PROBES_AT_ONCE):
            rows = self._on_every_device(probes.Probes._make([ids[positions], positions, table]))
            queries, runner.caches = probes.queries(weights, runner.caches, rows, graphdef=graphdef)
            for layer, (q, cache) in enumerate(zip(queries, runner.caches, strict=True)):
                operands = q, cache.paged.keys, rows, coverage, np.int32(layer)
                coverage, by_others, by_own = probes.missed_attention(
                    *operands, sparse=sparse, mesh=self._mesh
                )
                # The passage is in the first replica's pages.
                under[layer].append(hosts.fetch(by_others)[:_PROBES_AT_ONCE])
                own[layer].append(hosts.fetch(by_own)[:_PROBES_AT_ONCE])
        return Misses(*(np.stack(list(map(np.concatenate, parts))) for parts in (under, own)))

    def quality(self, plan: SparseConfig | None) -> Quality:
        """The quality of a plan, or with None, of dense attention.

        The plan's `dense_below` is ignored, so that every row beyond `top_k` is sparse.
        """
        if self._dense_hidden is None:
            self._dense_hidden = self._prefill(None).hidden
        dense = hidden = self._dense_hidden
        if plan is not None:
            hidden = self._prefill(dataclasses.replace(plan, dense_below=0)).hidden
        graphdef, weights = GraphDef.split(self._models.target.lm_head, self._mesh)
        chunks = len(dense) // PROMPT_LOGPROB_CHUNK_ROWS
        parts = [
            probes.compare(weights, *self._on_every_device(pair), graphdef=graphdef)
            for pair in zip(np.split(dense, chunks), np.split(hidden, chunks), strict=True)
        ]
        kl, predicted = map(np.concatenate, zip(*jax.device_get(parts), strict=True))
        ids = self._passage.ids
        retrieved = sum(
            all(
                predicted[position - 1 - self._first_compared] == ids[position] for position in code
            )
            for code in self._passage.answers
        )
        return Quality(float(kl.mean()), retrieved)

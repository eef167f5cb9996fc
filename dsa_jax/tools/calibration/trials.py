"""Runs a passage through the engine's own prefill, dense and under plans, and compares them."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jaxtyping import Float

from dsa_jax.common.progress import Progress
from dsa_jax.engine.replicas import Replicas
from dsa_jax.engine.sequence import Sequence
from dsa_jax.models.sparse_config import TAIL_ROWS, SparseConfig
from dsa_jax.pallas_kernels.common.arrays import round_up
from dsa_jax.runtime.compilation import SCORED_ROWS
from dsa_jax.runtime.memory import choose_pages, footprint
from dsa_jax.runtime.runner import Runner
from dsa_jax.runtime.steps import BY_REPLICA, WHOLE, GraphDef
from dsa_jax.runtime.weights import Models
from dsa_jax.sampling_params import SamplingParams
from dsa_jax.sharding import hosts
from dsa_jax.tools.calibration import probes
from dsa_jax.tools.calibration.text import Passage

_COMPARED_ROWS, _PROBES, _PROBES_AT_ONCE = 2048, 256, 32


class Quality(NamedTuple):
    kl: float  # To dense: the mean over the passage's last half, or its last 2,048 rows.
    retrieved: int  # Facts whose every token is the likeliest.


class Misses(NamedTuple):
    """Shares of a head's attention, for each probed row."""

    # That a layer's own selection holds, and another's candidates (0) or selection (1) do not.
    under: Float[np.ndarray, "L rows H L 2"]
    own: Float[np.ndarray, "L rows H"]  # That its own selection misses.


class Trials:
    """Each trial has a cache of its own, for this one passage."""

    def __init__(self, runner: Runner, progress: Progress, passage: Passage) -> None:
        """Borrows the runner's weights."""
        self._models, options = Models(runner.models.target, None), runner.options
        self._mesh, self._progress = runner.mesh, progress
        self._passage, length = passage, len(passage.ids)
        self._options = dataclasses.replace(options, draft=None).with_limits(
            max_model_len=length + 1,
            num_pages=options.limits.pages_for(length),
            max_num_seqs=1,
            round_rows=1,
        )
        compared = min(round_up(length // 2, SCORED_ROWS), _COMPARED_ROWS)
        self._first = length - compared
        self._dense: Any = None

    def _prefill(
        self, plan: SparseConfig | None
    ) -> tuple[Runner, Sequence, Float[np.ndarray, "N E"]]:
        options, ids = self._options.with_limits(sparse=plan), self._passage.ids
        choose_pages(footprint(options), options, self._mesh.local_devices)
        runner, replicas = (
            Runner(self._models, options, self._mesh, self._progress),
            Replicas(options.limits),
        )
        sequence = Sequence(
            ids, SamplingParams(temperature=0, prompt_logprobs=0), 0, len(ids) + 1, (), None
        )
        # The answers select row by row, as they would when generated.
        sequence.prompt_len = min(self._passage.questions_start + TAIL_ROWS, len(ids))
        replicas.queue.append(sequence)
        parts = []
        while step := replicas.next_step():
            launched = runner.launch(step, replicas.foresee)
            [(work, rows)] = launched.placed.scored_rows
            if work.end > self._first and launched.hidden is not None:
                parts.append(hosts.fetch(launched.hidden)[rows])
        return runner, sequence, np.concatenate(parts)[self._first - len(ids) :]

    def _whole(self, tree: Any) -> Any:
        return hosts.place(tree, NamedSharding(self._mesh, WHOLE))

    def misses(self, sparse: SparseConfig) -> Misses:
        """Probes every answer's rows, and rows spread over the passage's last half."""
        runner, sequence, self._dense = self._prefill(None)
        ids, layers = np.array(self._passage.ids, np.int32), len(runner.caches)
        answers = np.concatenate(self._passage.answers) - 1
        spread = np.linspace(len(ids) // 2, self._passage.questions_start, _PROBES - len(answers))
        graphdef, weights = GraphDef.split(self._models, self._mesh)
        table, found = np.array([sequence.pages], np.int32), []
        shape = (
            self._options.mesh.dp * _PROBES_AT_ONCE,
            layers,
            2,
            table.size * self._options.limits.page_size,
        )
        offers = jnp.zeros(shape, bool, device=NamedSharding(self._mesh, BY_REPLICA))
        for positions in np.r_[answers, spread].astype(np.int32).reshape(-1, _PROBES_AT_ONCE):
            rows = self._whole(probes.Probes._make([ids[positions], positions, table]))
            queries, runner.caches = probes.queries(weights, runner.caches, rows, graphdef=graphdef)
            for layer, (q, cache) in enumerate(zip(queries, runner.caches, strict=True)):
                offers, *missed = probes.missed_attention(
                    q, cache.keys, rows, offers, np.int32(layer), sparse=sparse, mesh=self._mesh
                )
                # The passage is in the first replica's pages.
                found.append([hosts.fetch(x)[:_PROBES_AT_ONCE] for x in missed])
        by_layer = (
            [np.concatenate(part[i::layers]) for i in range(layers)]
            for part in zip(*found, strict=True)
        )
        return Misses._make(map(np.stack, by_layer))

    def quality(self, plan: SparseConfig | None) -> Quality:
        """With every row beyond `top_k` sparse, whatever `dense_below` is."""
        if self._dense is None:
            self._dense = self._prefill(None)[2]
        hidden = (
            self._dense
            if plan is None
            else self._prefill(dataclasses.replace(plan, dense_below=0))[2]
        )
        graphdef, weights = GraphDef.split(self._models.target.lexicon, self._mesh)
        pairs = zip(
            *(np.split(x, len(x) // SCORED_ROWS) for x in (self._dense, hidden)), strict=True
        )
        parts = [probes.compare(weights, *self._whole(pair), graphdef=graphdef) for pair in pairs]
        kl, tokens = map(np.concatenate, zip(*jax.device_get(parts), strict=True))
        ids = self._passage.ids
        right = (
            all(tokens[p - 1 - self._first] == ids[p] for p in code)
            for code in self._passage.answers
        )
        return Quality(float(kl.mean()), sum(right))

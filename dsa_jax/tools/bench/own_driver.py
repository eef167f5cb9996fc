"""dsa-jax under a benchmark. No other benchmark file reaches into the engine or the runtime."""

import contextlib
import itertools
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array

from dsa_jax.config import EngineConfig
from dsa_jax.engine import offline, rollouts
from dsa_jax.engine.builder import build_engine
from dsa_jax.engine.engine import Engine
from dsa_jax.engine.request import Request
from dsa_jax.engine.sequence import Sequence
from dsa_jax.errors import RefusalError
from dsa_jax.runtime import runner_config
from dsa_jax.runtime.adapter_layout import AdapterLayout
from dsa_jax.runtime.lora_request import LoRARequest
from dsa_jax.runtime.named_arrays import NamedArrays
from dsa_jax.runtime.weight_update import TensorChecker
from dsa_jax.sampling_params import SamplingParams
from dsa_jax.sharding import hosts
from dsa_jax.tools.bench.measure import Driver, Prompts

_TIMED_STEPS = 64


class OwnDriver(Driver):
    """Makes the calls that `LLM` makes.

    Attributes:
        accepted: For each request of the last call, how many proposals each round accepted.
    """

    def __init__(self, engine: Engine) -> None:
        limits = engine.config.limits
        seats = limits.max_num_seqs * limits.mesh.dp
        super().__init__(engine.config.model.vocab_size, limits.max_model_len, seats)
        self._engine = engine
        self.cache_tokens = limits.num_pages * limits.page_size * limits.mesh.dp
        self.settings = engine.settings
        self.tokenizer = engine.processor.tokenizer
        self.accepted: list[list[int]] = []
        self._adapters: list[LoRARequest] = []

    @staticmethod
    def start(settings: EngineConfig) -> "OwnDriver":
        return OwnDriver(build_engine(settings))

    @property
    def compile_seconds(self) -> float:
        """How long requests have waited for the compiler so far."""
        return self._engine.compile_seconds

    def complete(self, prompts: Prompts, params: list[dict[str, Any]]) -> Prompts:
        turns = itertools.islice(itertools.cycle(self._adapters), len(prompts))
        each, options = [SamplingParams(**x) for x in params], [{"lora_request": x} for x in turns]
        results = offline.generate(self._engine, prompts, each, options=options)
        outputs = [result.outputs[0] for result in results]
        for output in outputs:
            if output.error is not None:
                raise RefusalError(output.error)
        self.accepted = [result.metrics.accepted for result in results]
        return [output.token_ids for output in outputs]

    def use_random_adapters(self) -> None:
        """Fills the engine's slots, if it has any. Later requests take them in turn."""
        config = self._engine.config
        shapes, rank = AdapterLayout.of(config).module_shapes, config.limits.max_lora_rank

        def factors() -> Iterator[tuple[str, np.ndarray]]:
            for name, (outputs, inputs) in shapes.items():
                for factor, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
                    values = self._rng.standard_normal(shape, np.float32)
                    yield f"{name}.lora_{factor}.weight", 0.02 * values

        slots = range(config.limits.max_loras)
        self._adapters = [LoRARequest.from_arrays(str(slot), factors()) for slot in slots]

    def submit(self, prompt: list[int], tokens: int) -> Sequence:
        """Adds a greedy request, which `steps` then runs."""
        return self._add(prompt, tokens).sequences[0]

    def _add(self, prompt: list[int], tokens: int) -> Request:
        params = SamplingParams(temperature=0, ignore_eos=True, detokenize=False, max_tokens=tokens)
        self._engine.add_request(request := self._engine.processor.make_request(prompt, params))
        return request

    def step(self) -> None:
        self._engine.step()

    def step_seconds(self, prompts: Prompts, room: int) -> float:
        """The time of a greedy decoding step, which with a draft is a whole round, paying or not.

        Each request may gain up to `room` tokens meanwhile.
        """
        engine, steps = self._engine, self.steps()
        requests = [self._add(prompt, room) for prompt in prompts]
        sequences = [request.sequences[0] for request in requests]
        first, most = sequences[0], room // engine.config.limits.round_rows // 4

        def taken() -> int:
            return len(first.accepted) or len(first.token_ids) - first.prompt_len

        def timed_run() -> float:
            start, before = time.perf_counter(), taken()
            while taken() < before + min(most, _TIMED_STEPS):
                next(steps)
            return (time.perf_counter() - start) / (taken() - before)

        engine.scheduler.always_drafts = True
        while not all(len(x.token_ids) > x.prompt_len + 1 for x in sequences):
            next(steps)
        if any(x.finished for x in sequences):
            raise RefusalError(f"the cache cannot hold {len(prompts)} of these requests at once")
        _, seconds = timed_run(), timed_run()  # The first warms up.
        engine.scheduler.always_drafts = False
        engine.abort(*requests)
        return seconds

    def steps(self) -> Iterator[None]:
        """One for each item, until no request is left."""
        while self._engine.has_unfinished_requests:
            self.step()
            yield

    @contextlib.contextmanager
    def as_a_server(self) -> Iterator[None]:
        self._engine.interleaves = True
        try:
            yield
        finally:
            self._engine.interleaves = False

    def agree(self, wants_another_run: bool) -> bool:
        return any(hosts.from_all(int(wants_another_run)))

    def reset_prefix_cache(self) -> None:
        self._engine.reset_prefix_cache()
        self.generate([[0]], 1)  # The next step rebuilds the cache, which no timer should see.

    def tensor_shapes(self) -> Mapping[str, tuple[int, ...]]:
        return TensorChecker(self._engine.config).shapes

    def update_weights(self, weights: Mapping[str, Array]) -> None:
        rollouts.update_weights(self._engine, NamedArrays(weights))

    def sleep(self, level: int) -> None:
        rollouts.sleep(self._engine, level)

    def wake_up(self) -> None:
        rollouts.wake_up(self._engine, None)


class MeshOptions(NamedTuple):
    """What a mesh can vary for some settings."""

    tp_sizes: list[int]
    has_pool: bool  # Its draft is a Domino.
    captures_collectives: bool


def mesh_options(settings: EngineConfig, platform: str) -> MeshOptions:
    """Refuses settings whose mesh cannot share out the model."""
    config = runner_config.resolve(settings)[0]
    has_pool = config.draft is not None and config.draft.has_pool
    captures = platform in runner_config.CUDA_GRAPH_PLATFORMS
    return MeshOptions(config.valid_tp_sizes(), has_pool, captures)

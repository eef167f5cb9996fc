"""Whole workloads, each timed around `LLM.generate` beside its baseline."""

import dataclasses
import functools
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from dsa_jax.engine.batches import choose_bucket
from dsa_jax.engine.replicas import Replicas
from dsa_jax.entrypoints.llm import LLM
from dsa_jax.errors import RefusalError
from dsa_jax.outputs import RequestOutput
from dsa_jax.runtime.memory import cache_bytes, footprint
from dsa_jax.runtime.runner_config import DEFAULT_POOL_SIZE
from dsa_jax.sampling_params import SamplingParams
from dsa_jax.tools.bench.trace import busy_share, traced
from dsa_jax.tools.calibration.text import default_text

type Row = dict[str, Any]
type Prompts = list[list[int]]

OUTPUT_TOKENS = 128
_CONTEXTS = 1024, 8192, 16384, 25600, 32768, 65536, 131072
_SAMPLING: dict[str, dict[str, Any]] = {
    "greedy": {},
    "top_k_and_top_p": {"temperature": 0.6, "top_k": 20, "top_p": 0.95},  # As Qwen advises.
    "top_p_alone": {"temperature": 0.6, "top_p": 0.95},
}


class Setup(NamedTuple):
    model: str
    keywords: dict[str, Any]  # Of `LLM`.

    def load(self, **changes: Any) -> LLM:
        return LLM(self.model, **self.keywords | changes)


def prompt_lengths(max_model_len: int) -> list[int]:
    """The last leaves room for the output."""
    longest = max_model_len - OUTPUT_TOKENS
    if longest < 1:
        raise RefusalError(f"--max-model-len must be above {OUTPUT_TOKENS}, the tokens generated")
    return [*(n for n in _CONTEXTS if n < longest), longest]


def _greedy(max_tokens: int) -> SamplingParams:
    return SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)


def _precompile(llm: LLM, batches: Iterable[Prompts]) -> None:
    """All at once, and without running prompts that take many seconds."""
    options, steps = llm._engine.runner.options, []
    for prompts in batches:
        replicas = Replicas(options.limits)
        for _ in ("new", "from the prefix cache"):
            sequences = [s for p in prompts for s in llm._requests.sequences(p, _greedy(2))]
            replicas.queue.extend(sequences)
            steps += replicas.foresee()
            while (step := replicas.next_step()) and not step.decode:
                pass
            replicas.remove(set(sequences))
    llm._engine.runner.compile(choose_bucket(step, options) for step in steps)


def _timed(
    llm: LLM, prompts: Callable[[], Prompts], params: Any
) -> tuple[float, list[RequestOutput]]:
    """Seconds of a run in which nothing was compiled."""
    programs = llm._engine.runner.programs
    while True:
        given, compiled, start = prompts(), len(programs), time.perf_counter()
        results = llm.generate(given, params)
        if len(programs) == compiled:
            return time.perf_counter() - start, results


def _decoding(llm: LLM, prompts: Prompts, **settings: Any) -> tuple[float, list[RequestOutput]]:
    """What the output costs beyond its first token, from cached prompts: the median of three."""
    llm.generate(prompts, _greedy(4))  # Fills the prefix cache.
    _timed(llm, lambda: prompts, _greedy(4))
    params = [dataclasses.replace(_greedy(n), **settings) for n in (1, OUTPUT_TOKENS)]
    runs = [[_timed(llm, lambda: prompts, own) for own in params] for _ in range(3)]
    return float(np.median([long[0] - short[0] for short, long in runs])), runs[-1][1][1]


def contexts(setup: Setup) -> Iterator[Row]:
    """Time against context length: dense, the given plan, and the safe plan."""
    plans = {"dense": False, "plan": setup.keywords["sparse"], "sparse=True": True}
    for name, sparse in plans.items():
        if name != "plan" or not isinstance(sparse, bool):
            yield from ({"attention": name} | row for row in _contexts(setup.load(sparse=sparse)))


def _contexts(llm: LLM) -> Iterator[Row]:
    limits, rng, made = llm._requests.limits, np.random.default_rng(0), list[list[int]]()

    def prompt() -> Prompts:
        made.append(rng.integers(llm._requests.config.vocab, size=length).tolist())
        return made[-1:]

    lengths, batches = prompt_lengths(limits.max_model_len), []
    for length in lengths:  # noqa: B007
        batches.append(prompt())
    _precompile(llm, [*batches, prompt() + prompt()])
    for length in lengths:
        warm_up, _ = _timed(llm, prompt, _greedy(1))
        # The host's noise shows only in short runs, which are cheap to repeat.
        runs = [_timed(llm, prompt, _greedy(1))[0] for _ in range(3 if warm_up < 2 else 1)]
        first_token = float(np.median(runs))
        row = {"prompt_tokens": length, "requests": 1, "first_token_seconds": first_token}
        yield row | {"decode_tokens_per_second": (OUTPUT_TOKENS - 1) / _decoding(llm, made[-1:])[0]}
    if 2 * limits.pages_for(limits.reach(limits.max_model_len)) <= limits.num_pages:
        rate = 2 * (OUTPUT_TOKENS - 1) / _decoding(llm, made[-2:])[0]
        yield {"prompt_tokens": length, "requests": 2, "decode_tokens_per_second": rate}


def throughput(setup: Setup) -> Iterator[Row]:
    """256 requests of 100 to 1,024 tokens in and out, or up to half of `max_model_len`."""
    llm, rng = setup.load(), np.random.default_rng(0)
    most = min(1024, llm._requests.limits.max_model_len // 2)
    inputs, outputs = rng.integers(min(100, most // 8 + 1), most + 1, (2, 256)).tolist()
    params = list(map(_greedy, outputs))

    def prompts() -> Prompts:
        return [rng.integers(llm._requests.config.vocab, size=n).tolist() for n in inputs]

    llm.generate(prompts(), [_greedy(2 + i.bit_length()) for i in range(256)][::-1])
    seconds, _ = _timed(llm, prompts, params)
    row: Row = {"requests": 256, "prompt_tokens": sum(inputs), "output_tokens": sum(outputs)}
    row |= {"seconds": seconds, "output_tokens_per_second": sum(outputs) / seconds}
    # In a run of its own, since the profiler slows the host.
    given = prompts()
    with traced() as kernels:
        llm.generate(given, params)
    if kernels:
        row |= {
            "gpu_busy": busy_share(kernels),
            "in_cuda_graphs": np.mean([k.in_graph for k in kernels]),
        }
    yield row


def sampling(setup: Setup) -> Iterator[Row]:
    """A decoding step under each kind of sampling, for 1, 32 and 256 requests of 16 tokens."""
    llm = setup.load()
    limits, vocab = llm._requests.limits, llm._requests.config.vocab
    if limits.max_model_len < 16 + OUTPUT_TOKENS:
        raise RefusalError(f"--suite sampling needs a --max-model-len of {16 + OUTPUT_TOKENS}")
    prompts = np.random.default_rng(0).integers(vocab, size=(256, 16)).tolist()
    counts = [count for count in (1, 32, 256) if count <= limits.max_num_seqs * limits.mesh.dp]
    _precompile(llm, [prompts[:count] for count in counts])
    for count in counts:
        yield {"requests": count} | {
            f"{name}_ms": 1e3 * _decoding(llm, prompts[:count], **own)[0] / (OUTPUT_TOKENS - 1)
            for name, own in _SAMPLING.items()
        }


def drafting(setup: Setup) -> Iterator[Row]:
    """A round beside a plain step, for 1, 8 and 32 requests, as far as `max_num_seqs` goes."""
    if setup.keywords["draft"] is None:
        raise RefusalError("--suite draft needs --draft")
    no_draft = {"draft": None, "draft_pool_size": DEFAULT_POOL_SIZE, "draft_pool_path": "auto"}
    plain, drafted = (list(_rounds(setup.load(**changes))) for changes in (no_draft, {}))
    for (row, plain_seconds, _), (own, seconds, accepted) in zip(plain, drafted, strict=True):
        step, a_round = plain_seconds / (OUTPUT_TOKENS - 1), seconds / max(map(len, accepted))
        requests, row["weights_terabytes_per_second"] = (
            row["requests"],
            row.pop("weights") / step / 1e12,
        )
        row |= {"step_ms": 1e3 * step, "round_ms": 1e3 * a_round, "round_in_steps": a_round / step}
        if state := row.pop("state"):
            row["state_copies"] = own["state"] / state
        # What random weights accept says nothing.
        if not setup.keywords["random_weights"]:
            tokens = requests * (OUTPUT_TOKENS - 1)
            row["tokens_a_round"] = tokens / sum(map(len, accepted))
            row["plain_tokens_per_second"] = tokens / plain_seconds
            row |= {"tokens_per_second": tokens / seconds, "speed_up": plain_seconds / seconds}
        yield row


def _rounds(llm: LLM) -> Iterator[tuple[Row, float, list[list[int]]]]:
    tokenizer, limits = llm._requests.tokenizer, llm._requests.limits
    length = min(1024, prompt_lengths(limits.max_model_len)[-1])
    ids = np.random.default_rng(0).integers(llm._requests.config.vocab, size=32 * length).tolist()
    if tokenizer is not None:
        ids = tokenizer.encode(default_text(32 * 8 * length, prose=False))
    prompts = [ids[i * length : (i + 1) * length] for i in range(32)]
    counts = [count for count in (1, 8, 32) if count <= limits.max_num_seqs * limits.mesh.dp]
    _precompile(llm, [prompts[:count] for count in counts])
    options = llm._engine.runner.options
    # A step reads only a row of an embedding that is not also the head.
    unread = (not options.config.tied) * options.config.vocab * options.config.hidden
    weights = footprint(options).weights - unread * options.dtype.itemsize // limits.mesh.tp
    row = {"weights": weights, "state": cache_bytes(options.cache_shapes(0, 1))}
    for count in counts:
        seconds, results = _decoding(llm, prompts[:count])
        fresh = functools.partial(_shuffled, prompts[:count])
        prefill = {"prefill_tokens_per_second": count * length / _timed(llm, fresh, _greedy(1))[0]}
        yield {"requests": count} | row | prefill, seconds, [r.metrics.accepted for r in results]


def _shuffled(prompts: Prompts) -> Prompts:
    """So that the prefix cache has none of them."""
    return np.random.default_rng().permuted(prompts, axis=1).tolist()


WORKLOADS = {
    "contexts": contexts,
    "throughput": throughput,
    "sampling": sampling,
    "draft": drafting,
}

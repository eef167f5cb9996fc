"""Whole workloads on an engine, each beside its baseline."""

import functools
import statistics
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from dsa_jax.config import EngineConfig
from dsa_jax.engine import offline
from dsa_jax.engine.builder import build_engine
from dsa_jax.engine.engine import Engine
from dsa_jax.engine.round_sizes import LARGE_BATCH
from dsa_jax.errors import RefusalError
from dsa_jax.models.layers.cache import total_bytes
from dsa_jax.runtime.footprint import footprint
from dsa_jax.tools.bench.measure import Prompts, greedy, precompile, time_decoding, timed
from dsa_jax.tools.bench.trace import busy_share, traced
from dsa_jax.tools.calibration.text import default_text

type Row = dict[str, Any]

OUTPUT_TOKENS = 128
THROUGHPUT_REQUESTS = 256
_CONTEXTS = 1024, 8192, 16384, 25600, 32768, 65536, 131072
_SAMPLING: dict[str, dict[str, Any]] = {
    "greedy": {},
    "top_k_and_top_p": {"temperature": 0.6, "top_k": 20, "top_p": 0.95},  # As Qwen advises.
    "top_p_alone": {"temperature": 0.6, "top_p": 0.95},
}


def prompt_lengths(max_model_len: int) -> list[int]:
    """The context lengths to measure. The last leaves room for the output."""
    longest = max_model_len - OUTPUT_TOKENS
    if longest < 1:
        raise RefusalError(f"--max-model-len must be above {OUTPUT_TOKENS}, the tokens generated")
    return [*(n for n in _CONTEXTS if n < longest), longest]


def _batch_sizes(engine: Engine, *wanted: int) -> list[int]:
    """The wanted batch sizes whose requests the engine can run all at once."""
    limits = engine.config.limits
    return [size for size in wanted if size <= limits.max_num_seqs * limits.mesh.dp]


def _random_prompts(engine: Engine, rng: np.random.Generator, *lengths: int) -> Prompts:
    return [rng.integers(engine.config.model.vocab_size, size=n).tolist() for n in lengths]


def contexts(settings: EngineConfig) -> Iterator[Row]:
    """Time against context length: dense, the given plan, and the safe plan."""
    plans = {"dense": False, "plan": settings.sparse, "sparse=True": True}
    if isinstance(settings.sparse, bool):
        del plans["plan"]
    for name, sparse in plans.items():
        rows = _time_contexts(build_engine(settings.replace(sparse=sparse)))
        yield from ({"attention": name} | row for row in rows)


def _time_contexts(engine: Engine) -> Iterator[Row]:
    limits, rng = engine.config.limits, np.random.default_rng(0)
    lengths = prompt_lengths(limits.max_model_len)
    batches = [[length] for length in lengths] + [[lengths[-1]] * 2]
    precompile(engine, (_random_prompts(engine, rng, *batch) for batch in batches))
    for length in lengths:
        new_prompt = functools.partial(_random_prompts, engine, rng, length)
        runs = [timed(engine, new_prompt, greedy(1))]
        # The first warms up. The host's noise shows only in short runs, which are cheap to repeat.
        runs += [
            timed(engine, new_prompt, greedy(1)) for _ in range(3 if runs[0].seconds < 2 else 1)
        ]
        cached = [run.results[0].prompt_token_ids for run in runs[-2:]]
        decoding = time_decoding(engine, cached[-1:], OUTPUT_TOKENS)
        yield {
            "prompt_tokens": length,
            "requests": 1,
            "first_token_seconds": statistics.median(run.seconds for run in runs[1:]),
            "decode_tokens_per_second": (OUTPUT_TOKENS - 1) / decoding.seconds,
        }
    if 2 * limits.pages_for(limits.cached_positions(limits.max_model_len)) <= limits.num_pages:
        rate = 2 * (OUTPUT_TOKENS - 1) / time_decoding(engine, cached, OUTPUT_TOKENS).seconds
        yield {"prompt_tokens": lengths[-1], "requests": 2, "decode_tokens_per_second": rate}


def throughput(settings: EngineConfig) -> Iterator[Row]:
    """256 requests of 100 to 1,024 tokens in and out, or up to half of `max_model_len`."""
    engine, rng = build_engine(settings), np.random.default_rng(0)
    most = min(1024, engine.config.limits.max_model_len // 2)
    inputs, outputs = rng.integers(
        min(100, most // 8 + 1), most + 1, (2, THROUGHPUT_REQUESTS)
    ).tolist()
    params = list(map(greedy, outputs))
    new_prompts = functools.partial(_random_prompts, engine, rng, *inputs)
    # The batch halves at each step, and so compiles every decode bucket.
    halving = [greedy(2 + i.bit_length()) for i in reversed(range(len(inputs)))]
    offline.generate(engine, new_prompts(), halving)
    seconds = timed(engine, new_prompts, params).seconds
    row: Row = {
        "requests": len(inputs),
        "prompt_tokens": sum(inputs),
        "output_tokens": sum(outputs),
    }
    row |= {"seconds": seconds, "output_tokens_per_second": sum(outputs) / seconds}
    # In a run of its own, since the profiler slows the host.
    prompts = new_prompts()
    with traced() as kernels:
        offline.generate(engine, prompts, params)
    if kernels:
        row["gpu_busy"] = busy_share(kernels)
        row["in_cuda_graphs"] = statistics.mean(kernel.in_graph for kernel in kernels)
    yield row


def sampling(settings: EngineConfig) -> Iterator[Row]:
    """A decode step under each kind of sampling, for 1, 32 and 256 requests of 16 tokens."""
    engine = build_engine(settings)
    if engine.config.limits.max_model_len < 16 + OUTPUT_TOKENS:
        raise RefusalError(f"--suite sampling needs a --max-model-len of {16 + OUTPUT_TOKENS}")
    prompts = _random_prompts(engine, np.random.default_rng(0), *[16] * 256)
    sizes = _batch_sizes(engine, 1, 32, 256)
    for own in _SAMPLING.values():
        precompile(engine, [prompts[:size] for size in sizes], **own)
    for size in sizes:
        row: Row = {"requests": size}
        for name, own in _SAMPLING.items():
            seconds = time_decoding(engine, prompts[:size], OUTPUT_TOKENS, **own).seconds
            row[f"{name}_ms"] = 1e3 * seconds / (OUTPUT_TOKENS - 1)
        yield row


class _Decoding(NamedTuple):
    """What was measured for one batch size on one engine, with or without a draft."""

    requests: int
    seconds: float
    rounds: list[int]  # For each request.
    accepted: int  # Proposals, in all of them.
    prefill_tokens_per_second: float
    weight_bytes: int  # The weights that a step reads, on one device.
    state_bytes: int  # For each request.


def drafting(settings: EngineConfig) -> Iterator[Row]:
    """Decoding with and without the draft, for 1 to 256 requests, as far as `max_num_seqs` goes."""
    if settings.draft is None:
        raise RefusalError("--suite draft needs --draft")
    no_draft = settings.replace(draft=None, draft_pool_size=None, draft_pool_path=None)
    runs = [list(_time_batches(build_engine(own))) for own in (no_draft, settings)]
    # With a draft, fewer sequences' states may fit.
    for plain, drafted in zip(*runs, strict=False):
        step = plain.seconds / (OUTPUT_TOKENS - 1)
        row: Row = {
            "requests": plain.requests,
            "prefill_tokens_per_second": plain.prefill_tokens_per_second,
            "weights_terabytes_per_second": plain.weight_bytes / step / 1e12,
            "step_ms": 1e3 * step,
            "speed_up": plain.seconds / drafted.seconds,
        }
        if plain.requests < LARGE_BATCH:  # A larger batch's steps are not all alike.
            one_round = drafted.seconds / max(drafted.rounds)
            row |= {"round_ms": 1e3 * one_round, "round_in_steps": one_round / step}
        if plain.state_bytes:
            row["state_copies"] = drafted.state_bytes / plain.state_bytes
        if not settings.random_weights:  # Random weights stand for a draft that is never accepted.
            tokens = plain.requests * (OUTPUT_TOKENS - 1)
            row["tokens_a_round"] = 1 + drafted.accepted / sum(drafted.rounds)
            row["plain_tokens_per_second"] = tokens / plain.seconds
            row["tokens_per_second"] = tokens / drafted.seconds
        yield row


def _time_batches(engine: Engine) -> Iterator[_Decoding]:
    config, model, rng = engine.config, engine.config.model, np.random.default_rng(0)
    length = min(1024, prompt_lengths(config.limits.max_model_len)[-1])
    [ids] = _random_prompts(engine, rng, 32 * length)
    if tokenizer := engine.processor.tokenizer:
        ids = tokenizer.encode(default_text(32 * 8 * length, prose=False))
    batches = []
    for size in _batch_sizes(engine, 1, 8, 32, 256):
        each = max(32 * length // max(size, 32), 1)  # Beyond 32, they share out the same tokens.
        batches.append([ids[i * each : (i + 1) * each] for i in range(size)])
    precompile(engine, batches)
    weight_bytes = footprint(config).weights
    if not model.tie_embeddings:  # A step reads only a few rows of the embedding.
        weight_bytes -= (
            model.vocab_size * model.hidden_size * config.dtype.itemsize // config.mesh.tp
        )
    state_bytes = total_bytes(config.cache_shapes(pages=0, seats=1))
    for prompts in batches:
        seconds, results = time_decoding(engine, prompts, OUTPUT_TOKENS)
        accepted, lengths = [x.metrics.accepted for x in results], list(map(len, prompts))
        new_prompts = functools.partial(_random_prompts, engine, rng, *lengths)
        prefill_rate = sum(lengths) / timed(engine, new_prompts, greedy(1)).seconds
        counts = list(map(len, accepted)), sum(map(sum, accepted))
        yield _Decoding(len(prompts), seconds, *counts, prefill_rate, weight_bytes, state_bytes)


WORKLOADS: dict[str, Callable[[EngineConfig], Iterator[Row]]] = {
    "contexts": contexts,
    "throughput": throughput,
    "sampling": sampling,
    "draft": drafting,
}

"""Measures the server beside the offline API, on one engine with random weights.

    python scripts/measure_serving.py

The defaults are for Qwen3-8B's shape on an H100, and it takes the engine's flags. Prompts are
random token ids. Each run draws new ones of the same lengths, which keeps the prefix cache out of
it. The clients run in a process of their own.
"""

import asyncio
import contextlib
import dataclasses
import http.client
import itertools
import json
import multiprocessing
import os
import signal
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import tokenizers
import typer

from dsa_jax.config import EngineConfig
from dsa_jax.entrypoints.cli.flags import EngineFlags, flag, with_flag_groups

type Figures = dict[str, float]

QWEN3_8B = Path(__file__).with_name("qwen3-8b-shape")
STREAMS_BESIDE_LONG_PROMPT = 32


@dataclasses.dataclass
class Stream:
    """A client of one streamed completion. It notes when chunks come, and parses none."""

    prompt: list[int]
    max_tokens: int
    sent_at: float = 0.0
    chunk_times: list[float] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        body = {"prompt": self.prompt, "max_tokens": self.max_tokens, "stream": True}
        data = json.dumps(body | {"temperature": 0, "ignore_eos": True}).encode()
        head = f"POST /v1/completions HTTP/1.1\r\nHost: local\r\nContent-Length: {len(data)}\r\n"
        self.request = f"{head}Connection: close\r\n\r\n".encode() + data

    async def run(self, port: int) -> None:
        self.sent_at, received = time.perf_counter(), b""
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        try:
            writer.write(self.request)
            while data := await reader.read(1 << 16):
                received = received[-1000:] + data
                if b"data: {" in data:
                    self.chunk_times.append(time.perf_counter())
        finally:
            writer.close()
        if b'"finish_reason":"length"' not in received:
            raise RuntimeError(f"a request failed: {received[-500:]!r}")


async def all_at_once(port: int, streams: list[Stream]) -> Figures:
    start = time.perf_counter()
    await asyncio.gather(*(stream.run(port) for stream in streams))
    seconds = time.perf_counter() - start
    first = [stream.chunk_times[0] - stream.sent_at for stream in streams]
    gaps = np.concatenate([np.diff(stream.chunk_times) for stream in streams])
    tokens = sum(stream.max_tokens for stream in streams)
    return {
        "server_tokens_per_second": tokens / seconds,
        "first_token_median_seconds": float(np.median(first)),
        "first_token_p99_seconds": float(np.percentile(first, 99)),
        "between_tokens_median_ms": 1e3 * float(np.median(gaps)),
        "between_tokens_p99_ms": 1e3 * float(np.percentile(gaps, 99)),
        # Above 1, some tokens came together, and the times above are those between reads.
        "tokens_per_read": tokens / sum(len(stream.chunk_times) for stream in streams),
    }


async def beside_long_prompt(port: int, streams: list[Stream]) -> Figures:
    """The last stream has the long prompt. It is sent once the others are all decoding."""
    *running, long = streams
    tasks = [asyncio.create_task(stream.run(port)) for stream in running]
    while not all(stream.chunk_times for stream in running) and not any(x.done() for x in tasks):
        await asyncio.sleep(0.005)
    await long.run(port)
    end = time.perf_counter()
    if ended := [task.result() for task in tasks if task.done()]:
        raise RuntimeError(f"{len(ended)} streams ended before the long prompt: shorten that")
    waits = [
        later - earlier
        for stream in running
        for earlier, later in itertools.pairwise([*stream.chunk_times, end])
        if later > long.sent_at
    ]
    return {
        "long_prompt_tokens": len(long.prompt),
        "long_prompt_first_token_seconds": long.chunk_times[0] - long.sent_at,
        "longest_wait_beside_it_seconds": max(waits),
    }


def run_clients(scenario: Callable[..., Any], port: int, streams: list[Stream]) -> Figures:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/health")
        connection.getresponse()  # So that the server's start is not timed.
    return asyncio.run(scenario(port, streams))


def write_checkpoint(shape: Path, folder: Path, max_model_len: int) -> None:
    """A config with enough positions, and a tokenizer, so that making the text is timed too."""
    config = json.loads((shape / "config.json").read_text())
    text_config = config.get("text_config", config)
    text_config["max_position_embeddings"] = max_model_len
    (folder / "config.json").write_text(json.dumps(config))
    words = {f"w{i}": i for i in range(text_config["vocab_size"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(words, merges=[]))
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))


@with_flag_groups
def main(
    *,
    shape: Annotated[Path, flag("A folder with the model's config.json.")] = QWEN3_8B,
    clients: Annotated[int, flag("Streams that start together.")] = 256,
    max_prompt_tokens: Annotated[int, flag("Their prompts are an eighth of this to all.")] = 1024,
    max_tokens: Annotated[int, flag("And so are their outputs.")] = 512,
    long_prompt_tokens: Annotated[int, flag("The prompt that prefills beside streams.")] = 100_000,
    compile_all: Annotated[bool, flag("Start as the server does, with every sampler.")] = False,
    settings: EngineFlags,
) -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.92")  # As the command does.
    # Imported here, so that the clients' process does not load JAX.
    from dsa_jax.engine import offline
    from dsa_jax.engine.buckets import every_bucket
    from dsa_jax.engine.builder import build_engine
    from dsa_jax.entrypoints.server import run
    from dsa_jax.entrypoints.server.completions import ServerOptions
    from dsa_jax.tools.bench.measure import greedy, timed

    start, rng = time.perf_counter(), np.random.default_rng(0)
    quiet = {"progress": False, "background_compilation": False}
    keywords = {"max_model_len": 131072, "random_weights": True} | quiet | settings
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(shape, Path(folder), keywords["max_model_len"])
        engine = build_engine(EngineConfig(model=folder, **keywords))
    if compile_all:
        engine.compile_all()
    else:  # Greedy requests need no more.
        engine.runner.programs.compile(every_bucket(engine.config))
    limits = engine.config.limits
    inputs = rng.integers(max_prompt_tokens // 8 + 1, max_prompt_tokens + 1, clients).tolist()
    outputs = rng.integers(max_tokens // 8 + 2, max_tokens + 1, clients).tolist()

    def report(figures: Figures) -> None:
        for name, value in figures.items():
            print(f"{name:34}{value:12,.3f}", flush=True)

    def prompts(lengths: list[int]) -> list[list[int]]:
        return [rng.integers(engine.config.model.vocab_size, size=n).tolist() for n in lengths]

    report({"start_seconds": time.perf_counter() - start})
    report({"programs": len(engine.runner.programs.compiled)})
    # A program's first run is slower, which would count against the side that is timed first.
    for doublings in range(clients.bit_length()):
        offline.generate(engine, prompts([8] * 2**doublings), greedy(3))
    seconds = timed(engine, lambda: prompts(inputs), list(map(greedy, outputs))).seconds
    offline_rate = sum(outputs) / seconds
    report({"offline_tokens_per_second": offline_rate})

    listener = run.bind("127.0.0.1", 0)
    listener.listen(clients)  # So that clients wait for the server to start.
    port = listener.getsockname()[1]

    def measure_server() -> None:
        pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

        def measure(scenario: Callable[..., Any], lengths: list[int], most: list[int]) -> Figures:
            """Repeats a scenario until a run compiles nothing."""
            while True:
                streams, before = list(map(Stream, prompts(lengths), most)), engine.compile_seconds
                figures = pool.submit(run_clients, scenario, port, streams).result()
                if engine.compile_seconds == before:
                    return figures

        try:
            figures = measure(all_at_once, inputs, outputs)
            report({"server_to_offline": figures["server_tokens_per_second"] / offline_rate})
            report(figures)
            count = min(STREAMS_BESIDE_LONG_PROMPT, limits.max_num_seqs - 1)
            lengths = [*inputs[:count], long_prompt_tokens]
            report(measure(beside_long_prompt, lengths, [limits.max_model_len] * count + [1]))
        finally:
            pool.shutdown()
            os.kill(os.getpid(), signal.SIGTERM)

    with ThreadPoolExecutor(1) as threads:
        measuring = threads.submit(measure_server)
        run.serve(engine, ServerOptions(["random"], max_queued_requests=clients), listener)
        measuring.result()


if __name__ == "__main__":
    typer.run(main)

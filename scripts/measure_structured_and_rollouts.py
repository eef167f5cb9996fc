"""Times decoding under a JSON schema, `update_weights` and `sleep` on a GPU, with random weights.

Masks cost what the vocabulary makes them cost. Without a real tokenizer.json, one of the model's
size is trained on the Python source that is installed.
Usage: python scripts/measure_structured_and_rollouts.py [folder with config.json] [tokenizer.json]
"""

import contextlib
import itertools
import json
import os
import shutil
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tokenizers

from dsa_jax import StructuredOutputsParams
from dsa_jax.config import EngineConfig
from dsa_jax.engine import offline, rollouts
from dsa_jax.engine.builder import build_engine
from dsa_jax.engine.engine import Engine
from dsa_jax.runtime.weight_update import TensorChecker
from dsa_jax.tools.bench.measure import greedy, precompile, time_decoding

REQUESTS, PROMPT_TOKENS, TOKENS = 64, 16, 97
TRAINING_BYTES = 5 << 20
PERSON = {
    "name": {"type": "string", "maxLength": 24},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "role": {"enum": ["admin", "editor", "guest"]},
    "bio": {"type": "string", "maxLength": 120},
}
# So many items that no request can end early.
SCHEMA = {
    "type": "array",
    "minItems": 50,
    "items": {"properties": PERSON, "required": list(PERSON), "additionalProperties": False}
    | {"type": "object"},
}
SAMPLING: dict[str, dict[str, Any]] = {"greedy": {}, "temperature 1": {"temperature": 1}}
FORM = {"structured_outputs": StructuredOutputsParams(json=SCHEMA)}
STARTED = time.perf_counter()


def say(line: str) -> None:
    print(f"[{time.perf_counter() - STARTED:5.1f} s] {line}", flush=True)


def python_source() -> Iterator[str]:
    size, library = 0, Path(sysconfig.get_path("stdlib"))
    for path in sorted(library.glob("*.py")) + sorted(library.glob("[!s]*/**/*.py")):
        yield (text := path.read_text(errors="replace"))
        if (size := size + len(text)) > TRAINING_BYTES:
            return


def train_tokenizer(size: int) -> tokenizers.Tokenizer:
    """Byte-level BPE. Its pieces are up to two words long, since code has too few single ones."""
    tokenizer, split = tokenizers.Tokenizer(tokenizers.models.BPE()), tokenizers.pre_tokenizers
    words = split.Split(tokenizers.Regex(r"(\s?\w+|\s?[^\w\s]+|\s+){1,2}"), "isolated")
    as_bytes = split.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = split.Sequence([words, as_bytes])
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=["<|im_end|>"],
        initial_alphabet=split.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(python_source(), trainer)
    return tokenizer


def load(shape: Path, tokenizer: Path | None) -> Engine:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        config = json.loads(Path(shutil.copy(shape / "config.json", folder)).read_text())
        if tokenizer is None:
            train_tokenizer(config["vocab_size"] - 1).save(str(folder / "tokenizer.json"))
        else:
            shutil.copy(tokenizer, folder / "tokenizer.json")
        (folder / "tokenizer_config.json").write_text('{"eos_token": "<|im_end|>"}')
        sizes = {"max_model_len": 256, "max_num_seqs": REQUESTS}
        quiet = {"progress": False, "background_compilation": False}
        return build_engine(EngineConfig(model=folder, load_format="dummy", **quiet, **sizes))


def step_ms(engine: Engine, prompts: list[list[int]], sampling: dict[str, Any]) -> float:
    seconds, results = time_decoding(engine, prompts, TOKENS, **sampling)
    assert {len(result.outputs[0].token_ids) for result in results} == {TOKENS}
    return 1000 * seconds / (TOKENS - 1)


@contextlib.contextmanager
def timing(label: str) -> Iterator[None]:
    events = []

    def listen(event: str, *_: Any, **__: Any) -> None:
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    start = time.perf_counter()
    yield
    seconds, compiled = time.perf_counter() - start, sum("backend_compile" in x for x in events)
    jax.monitoring.unregister_event_duration_listener(listen)
    say(f"{label}: {seconds:.3f} s, {compiled} programs compiled")


def bytes_in_use() -> int:
    """The allocator's own count. A CPU has none, so there it adds up JAX's arrays."""
    if stats := jax.devices()[0].memory_stats():
        return stats["bytes_in_use"]
    return sum({x.unsafe_buffer_pointer(): x.nbytes for x in jax.live_arrays()}.values())


def main() -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.92")
    shape, tokenizer = (*map(Path, sys.argv[1:]), None, None)[:2]
    engine = load(shape or Path(__file__).with_name("qwen3-8b-shape"), tokenizer)
    vocabulary = engine.processor.require_tokenizer("a schema").backend.get_vocab_size()
    say(f"{jax.devices()[0].device_kind}, with a tokenizer of {vocabulary:,} tokens")
    prompts = np.random.default_rng(0).integers(vocabulary, size=(REQUESTS, PROMPT_TOKENS)).tolist()
    half = prompts[: REQUESTS // 2]
    precompile(engine, [half])
    for sampling, form in itertools.product(SAMPLING.values(), ({}, FORM)):
        precompile(engine, [prompts], **sampling | form)

    say(f"{len(half)} plain greedy requests: {step_ms(engine, half, {}):.2f} ms a step")
    for name, sampling in SAMPLING.items():
        plain, formed = (step_ms(engine, prompts, sampling | form) for form in ({}, FORM))
        say(
            f"{REQUESTS} requests, {name}: {plain:.2f} ms a step, and {formed:.2f} ms under the "
            f"schema, which is {plain / formed:.3f} of the rate"
        )

    def first_token(label: str) -> None:
        with timing(f"first token {label}"):
            offline.generate(engine, half, greedy(1))

    first_token("with no update")
    shapes = TensorChecker(engine.config).shapes
    for dtype in ("bfloat16", "float32"):
        # Most trainers keep their norms in float32.
        arrays = {
            name: jax.numpy.full(x, 0.01, dtype if len(x) > 1 else "float32")
            for name, x in shapes.items()
        }
        jax.block_until_ready(arrays)
        for turn in ("first", "second"):
            with timing(f"{turn} update_weights from {dtype}"):
                rollouts.update_weights(engine, arrays)
        first_token("after it")
        del arrays

    for level in (1, 2):
        held = bytes_in_use()
        with timing(f"sleep(level={level})"):
            rollouts.sleep(engine, level)
        say(f"it freed {1 - bytes_in_use() / held:.2%} of {held / 2**30:.2f} GiB")
        with timing("wake_up"):
            rollouts.wake_up(engine, None)


if __name__ == "__main__":
    main()

"""`dsa-jax bench`."""

import dataclasses
import json
import os
import sys
from typing import Annotated, Any

import rich.console

from dsa_jax.common import checks
from dsa_jax.common.progress import Progress
from dsa_jax.config import EngineConfig
from dsa_jax.entrypoints.cli.flags import MODEL, EngineFlags, flag, with_flag_groups
from dsa_jax.errors import RefusalError


@with_flag_groups
def bench(
    *,
    suite: Annotated[
        list[str] | None,
        flag(
            "top-k, scoring, consumer, attention, matmul or experts. With --model: contexts, "
            "throughput, sampling, draft, mesh, start, traffic, vllm or transformers. Repeatable."
        ),
    ] = None,
    as_json: Annotated[bool, flag("Print JSON, and the table on stderr.", "--json")] = False,
    model: Annotated[str | None, MODEL] = None,
    prompt_tokens: Annotated[int, flag("With --model: the prompt's length.")] = 1024,
    max_tokens: Annotated[int, flag("With --model: tokens to generate.")] = 128,
    settings: EngineFlags,
) -> None:
    """Time the kernels beside their baselines, or with --model, one request or a suite."""
    has_lengths = (prompt_tokens, max_tokens) != (1024, 128)
    if model is None:
        if settings or has_lengths:
            raise RefusalError("these options describe a model: add --model")
        report, readable = _kernels(suite)
    elif suite:
        if has_lengths:
            raise RefusalError("a suite has its own lengths: drop --prompt-tokens and --max-tokens")
        report, readable = _workloads(suite, EngineConfig(model=model, **settings))
    else:
        config = EngineConfig(model=model, **settings)
        report, readable = _generation(config, prompt_tokens, max_tokens)
    stream = sys.stderr if as_json else sys.stdout
    width = None if stream.isatty() else 180
    rich.console.Console(file=stream, markup=False, width=width).print(readable)
    if as_json:
        print(json.dumps(report, indent=1))


def _header() -> dict[str, Any]:
    import jax

    from dsa_jax.pallas_kernels.common.dispatch import default_device

    return {"version": 1, "device": default_device().device_kind, "jax": jax.__version__}


def _undisturbed(config: EngineConfig) -> EngineConfig:
    """For timing an engine that has warmed up, which compiling ahead would slow down."""
    return config.replace(background_compilation=bool(config.background_compilation))


def _kernels(names: list[str] | None) -> tuple[dict[str, Any], Any]:
    # PyTorch's baseline needs memory too.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    from dsa_jax.pallas_kernels.common.dispatch import LABELS, choose_backend
    from dsa_jax.runtime.backends import install_hint
    from dsa_jax.tools.bench.kernels import SUITES
    from dsa_jax.tools.bench.report import kernel_table

    checks.known_names("suite", names or (), SUITES)
    report, progress = _header(), Progress(True)
    if (backend := choose_backend(None)) is None:
        raise RefusalError(
            install_hint()
            or f"the kernel benchmarks need an NVIDIA GPU from Ampere on, and the device is "
            f"{report['device']}: use --model to time generation"
        )
    report["implementation"] = LABELS[backend.name]
    results: list[Any] = []
    for name in names or SUITES:
        with progress.task(f"Timing {name}"):
            results += SUITES[name]()
    report["results"] = list(map(dataclasses.asdict, results))
    return report, kernel_table(report["device"], report["implementation"], results)


def _workloads(names: list[str], config: EngineConfig) -> tuple[dict[str, Any], Any]:
    from dsa_jax.tools.bench.mesh import meshes
    from dsa_jax.tools.bench.processes import IN_OWN_PROCESS
    from dsa_jax.tools.bench.report import row_table
    from dsa_jax.tools.bench.workloads import WORKLOADS

    # Those in processes of their own go first, before this one takes the GPU's memory.
    here = WORKLOADS | {"mesh": meshes}
    suites = IN_OWN_PROCESS | here
    checks.known_names("suite for --model", names, suites)
    found: dict[str, list[dict[str, Any]]] = {}
    for name in sorted(dict.fromkeys(names), key=lambda name: name in here):
        for row in suites[name](_undisturbed(config) if name in here else config):
            print(name, json.dumps(row), file=sys.stderr, flush=True)  # A suite takes minutes.
            found.setdefault(name, []).append(row)
    report = _header() | {"suites": found}
    tables = (row_table(f"{report['device']}: {name}", rows) for name, rows in found.items())
    return report, rich.console.Group(*tables)


def _generation(
    config: EngineConfig, prompt_tokens: int, max_tokens: int
) -> tuple[dict[str, Any], Any]:
    from dsa_jax.engine.builder import build_engine
    from dsa_jax.tools.bench.generation import bench_generation

    checks.integer("--prompt-tokens", prompt_tokens)
    length = prompt_tokens + checks.integer("--max-tokens", max_tokens, 2)
    if (config.max_model_len or length) < length:
        raise RefusalError(f"--max-model-len must be at least {length}, the prompt and its output")
    engine = build_engine(
        _undisturbed(config).replace(max_model_len=config.max_model_len or length)
    )
    result, report = bench_generation(engine, prompt_tokens, max_tokens), _header()
    return report | dataclasses.asdict(result), (
        f"{report['device']}: {prompt_tokens:,} prompt tokens in "
        f"{result.first_token_seconds:.3f} s, then {result.decode_tokens_per_second:.1f} tokens/s "
        f"(warm-up {result.warm_up_seconds:.0f} s)"
    )

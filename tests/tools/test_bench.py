"""The benchmarks report the right things. Their times come from a simulated engine."""

import contextlib
import json
import re
import sys
import types

import jax
import pytest

from dsa_jax.config import EngineConfig
from dsa_jax.entrypoints import cli
from dsa_jax.errors import RefusalError
from dsa_jax.pallas_kernels.common import dispatch
from dsa_jax.tools.bench import (
    drafts,
    indexers,
    kernels,
    lora,
    measure,
    own_workloads,
    run,
    server,
    serving,
    sharing,
    tiles,
    workloads,
)
from dsa_jax.tools.bench.own_driver import OwnDriver
from dsa_jax.tools.bench.timing import Timing
from dsa_jax.tools.bench.trace import Kernel
from tests.cards import CARDS, H100
from tests.support import (
    DATA,
    NANO,
    QWEN3_8B,
    SMALL_FLAGS,
    environment_with,
    small_llm,
    watching_launches,
)
from tests.tools.simulated import SimulatedDriver

STEP, TOKEN = SimulatedDriver.STEP, SimulatedDriver.TOKEN
SHAPE = f"--model={QWEN3_8B}", "--random-weights"
# For suites that take a thousand steps.
ONE_LAYER = "--random-weights", '--hf-overrides={"num_hidden_layers": 1}'


def bench(capsys, *flags):
    assert cli.run(["bench", "--json", *flags]) == 0
    figures = json.loads(capsys.readouterr().out)["figures"]
    return {(x["suite"], x["name"]): x["value"] for x in figures}


@pytest.fixture
def simulated(monkeypatch):
    """The drivers that a run starts, with their settings."""
    started = []

    def start(settings):
        driver = SimulatedDriver(max_model_len=settings.max_model_len, compile_once=7)
        for module in (measure, workloads, run):
            monkeypatch.setattr(module, "time", driver)
        started.append((driver, settings))
        return driver

    monkeypatch.setattr(run, "time", SimulatedDriver())
    monkeypatch.setattr(OwnDriver, "start", start)
    return started


def test_the_help_names_every_suite(capsys):
    assert cli.run(["bench", "--help"]) == 0
    words = re.findall(r"[\w-]+", re.sub(r"-\n\s+", "-", capsys.readouterr().out))
    assert {*run.KERNEL_SUITES, *run.SUITES} <= set(words)


def test_suites_run_in_the_given_order_on_one_engine(capsys, simulated):
    found = bench(capsys, *SHAPE, "--suite=prefill,long", "--suite=decode")
    assert len(simulated) == 1
    assert list(found.items()) == [
        (key, pytest.approx(value))
        for key, value in {
            ("start", "start to first token"): 7 + 1024 * TOKEN + 2 * STEP,
            ("prefill", "8K tokens"): 8192 * TOKEN + STEP,
            ("long", "prefill of 128K"): 127 * 1024 * TOKEN + STEP,
            ("long", "decoding at 128K"): 1 / STEP,
            ("decode", "1 request at 1K"): 1 / STEP,
            ("decode", "8 requests at 1K"): 8 / STEP,
            ("decode", "32 requests at 1K"): 32 / STEP,
            ("start", "all later waiting for the compiler"): 0,
        }.items()
    ]


@pytest.mark.parametrize("name", [name for name, x in run.SUITES.items() if x.takes == "driver"])
def test_a_suite_fits_the_length_that_it_asks_for(capsys, simulated, name):
    needed = run.SUITES[name].tokens
    found = bench(capsys, *SHAPE, f"--suite={name}", f"--max-model-len={needed}", "--draft=lookup")
    assert all(value > 0 for (suite, _), value in found.items() if suite != "start")
    assert name in {suite for suite, _ in found}


def test_random_weights_get_the_positions_that_a_suite_needs(capsys, simulated):
    bench(capsys, *SHAPE, "--suite=documents")
    [(_, settings)] = simulated
    assert settings.max_model_len == settings.hf_overrides["max_position_embeddings"] == 131072


def test_decoding_is_timed_afresh_when_the_hosts_load_outweighs_it():
    driver = SimulatedDriver(noise=[0, 0, 0, *[1] * 1000])
    with driver.as_the_clock():
        assert measure.decode_rate(driver, [[1], [2]], 3) == pytest.approx(2 / STEP)
    assert driver.steps < 100


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--suite=decode,prefil"], "did you mean 'prefill'"),
        (["--suite=decode,shared", "--max-model-len=4096"], "shared needs a --max-model-len of"),
        (["--suite=decode,ready"], "list ready, serve and bodies first"),
        (["--suite=draft"], "needs --draft"),
        (["--suite=schema", "--engine=vllm"], "cannot run on vLLM"),
        (["--engine=vllm"], "needs --model and --suite"),
    ],
)
def test_a_mistake_is_refused_before_an_engine_starts(capsys, simulated, flags, cause):
    assert cli.run(["bench", *SHAPE, *flags]) == 2
    assert cause in capsys.readouterr().err and not simulated


def test_vllm_gets_the_same_work_and_is_stopped(capsys, monkeypatch):
    driver, seen, space = SimulatedDriver(), {}, types.SimpleNamespace

    def generate(prompts, params, use_tqdm):
        outputs = driver.complete([x["prompt_token_ids"] for x in prompts], params)
        return [space(outputs=[space(token_ids=ids)]) for ids in outputs]

    def llm(model, **keywords):
        seen.update(keywords)
        model = space(get_vocab_size=lambda: 100, max_model_len=keywords["max_model_len"])
        config = space(model_config=model, scheduler_config=space(max_num_seqs=8))
        core = space(shutdown=lambda: seen.update(stopped=True))
        return space(generate=generate, llm_engine=space(vllm_config=config, engine_core=core))

    monkeypatch.setitem(sys.modules, "vllm", space(LLM=llm, SamplingParams=dict, __version__="1"))
    monkeypatch.setitem(sys.modules, "torch", space(cuda=space(get_device_name=lambda: "H100")))
    monkeypatch.setenv("VLLM_LOGGING_STREAM", "")
    with driver.as_the_clock():
        flags = "--quantization=fp8", "--host-cache-gib=64", "--draft=mtp", "--draft-tokens=3"
        found = bench(capsys, *SHAPE, "--engine=vllm", "--suite=decode", *flags)
    assert (seen["kv_offloading_size"], seen["kv_offloading_backend"]) == (64, "native")
    assert seen["speculative_config"] == {"method": "mtp", "num_speculative_tokens": 3}
    assert found["decode", "8 requests at 1K"] == pytest.approx(8 / STEP)
    assert (seen["load_format"], seen["quantization"], seen["stopped"]) == ("dummy", "fp8", True)
    assert cli.run(["bench", *SHAPE, "--engine=vllm", "--suite=decode", "--sparse"]) == 2
    assert "cannot take the setting sparse" in capsys.readouterr().err


def test_the_suites_of_competing_requests_report_what_ran_at_once(capsys, monkeypatch):
    monkeypatch.setattr(sharing, "LONG_REQUEST", 300)
    monkeypatch.setattr(sharing, "LONG_PREFILL", 500)
    for name in ("capacity", "fairness"):
        monkeypatch.setitem(run.SUITES, name, run.SUITES[name]._replace(tokens=512))
    flags = f"--model={NANO}", *ONE_LAYER, *SMALL_FLAGS, "--num-pages=54"
    found = bench(capsys, *flags, "--suite=capacity,fairness")
    assert found["capacity", "requests of 256 tokens and 256 more, at once"] == 3
    assert 800 < found["capacity", "tokens of 2 long requests, at once"] <= 54 * 16
    assert found["fairness", "100 tokens during a prefill of 500, longest wait"] > 0


def test_a_graph_is_one_launch_and_the_prefill_is_left_out(monkeypatch):
    driver = SimulatedDriver()

    @contextlib.contextmanager
    def traced():
        kernels, before = [], driver.steps
        yield kernels
        # A prefill is five launches. A step is a copy, and a graph of three kernels.
        kernels += [Kernel(100, -1 - i) for i in range(5)]
        kernels += [Kernel(2, 2 * n + i) for n in range(before, driver.steps) for i in (0, 1, 1, 1)]

    monkeypatch.setattr(own_workloads, "traced", traced)
    assert own_workloads.trace_step(driver, [[1, 2, 3]], 4) == pytest.approx((8e-6, 2))


def test_a_bare_config_gets_a_tokenizer_for_a_schema_and_takes_new_weights(capsys, tmp_path):
    (tmp_path / "config.json").write_text((NANO / "config.json").read_text())
    flags = f"--model={tmp_path}", *ONE_LAYER, *SMALL_FLAGS, "--max-model-len=128"
    found = bench(capsys, *flags, "--num-pages=32", "--suite=schema,rollouts")
    assert found["schema", "4 requests, greedy, under a schema"] > 0
    assert found["rollouts", "update_weights from float32"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("random_weights", [False, True])
def test_only_trained_weights_report_acceptance(capsys, monkeypatch, random_weights):
    for name, size in {"K": 32, "ROUNDS_ROOM": 144}.items():
        monkeypatch.setattr(drafts, name, size)
    monkeypatch.setitem(run.SUITES, "draft", run.SUITES["draft"]._replace(tokens=176))
    flags = f"--model={NANO}", f"--draft={DATA / 'nano-domino'}", *SMALL_FLAGS, "--suite=draft"
    found = bench(capsys, *flags, "--max-model-len=176", *["--random-weights"] * random_weights)
    assert found["draft", "a step of 1 request at 1K, with over without"] > 0
    assert (found.get(("draft", "a round of 1 request yields"), 0) > 1) != random_weights


@pytest.mark.slow
def test_a_step_is_not_timed_if_its_requests_take_turns():
    driver = OwnDriver(small_llm(NANO, num_pages=2, page_size=16, max_model_len=31)._engine)
    with pytest.raises(RefusalError, match="cannot hold 2 of these requests at once"):
        driver.step_seconds(driver.new_prompts(20, 20), room=8)


def test_a_draft_that_is_rejected_is_set_beside_an_engine_without_it(capsys, simulated):
    found = bench(capsys, *SHAPE, "--draft=lookup", "--draft-tokens=7", "--suite=draft-rejected")
    assert [(x.draft, x.draft_tokens) for _, x in simulated] == [(None, None), ("lookup", 7)]
    name = "256 requests, nothing accepted, with over without"
    assert found["draft-rejected", name] == pytest.approx(1)


@pytest.mark.slow
@pytest.mark.parametrize(("suite", "count"), [("serve", 8), ("dialects", 13)])
def test_the_server_is_timed_in_a_process_of_its_own(capsys, monkeypatch, suite, count):
    monkeypatch.setenv("PYTHONPATH", environment_with()["PYTHONPATH"])
    for name, size in {"CLIENTS": 2, "MAX_PROMPT": 24, "MAX_OUTPUT": 24, "LONG_PROMPT": 20}.items():
        monkeypatch.setattr(serving, name, size)
    monkeypatch.setitem(run.SUITES, suite, run.SUITES[suite]._replace(tokens=48))
    flags = f"--model={NANO}", *SMALL_FLAGS, "--max-model-len=1024", "--num-pages=200"
    found = bench(capsys, *flags, f"--suite={suite}")
    assert len(found) == count and all(value > 0 for value in found.values())


def test_the_server_gets_the_settings_that_the_benchmark_got(monkeypatch):
    given = EngineConfig(
        model="m", mesh={"tp": 2, "cp": 4}, sparse=True, enable_prefix_caching=False,
        hf_overrides={"a": [1]}, gpu_memory_utilization=None, max_model_len=99,
    )  # fmt: skip
    found = []
    monkeypatch.setattr("dsa_jax.entrypoints.server.run.run_server", lambda x, *_: found.append(x))
    assert cli.run(["serve", *server.flags_of(given)]) == 0
    assert found[0].given.items() >= given.given.items()


@pytest.mark.slow
def test_an_indexed_layer_counts_each_timed_chunk_for_its_stride(monkeypatch):
    def time_jax(function, *arguments):
        jax.eval_shape(function, *arguments)
        return Timing(1, 5)

    for name, size in {"CONTEXT": 256, "STRIDE": 128, "CHUNK": 32, "_BUDGET": 64}.items():
        monkeypatch.setattr(indexers, name, size)
    monkeypatch.setattr(indexers, "time_jax", time_jax)
    assert {result.ours for result in indexers.bench_indexers()} == {Timing(256 / 32, 5)}


@pytest.mark.slow
def test_a_tiled_layer_counts_each_timed_step_for_its_stride(monkeypatch):
    def time_jax(function, *arguments):
        jax.eval_shape(function, *arguments)
        return Timing(1, 5)

    small = tiles._LAYERS[0]._replace(context=768, heads=2, kv_heads=1)
    for name, value in {"_LAYERS": [small], "_STEP_ROWS": 128, "_TIMED_STEPS": 2}.items():
        monkeypatch.setattr(tiles, name, value)
    monkeypatch.setattr(tiles, "time_jax", time_jax)
    assert {result.ours for result in tiles.bench_tiles()} == {Timing(768 / 128, 5)}


@pytest.mark.parametrize(
    ("card", "defaults", "default", "cells"),
    [
        (H100, dispatch.IMPLEMENTATIONS, "Mosaic", "1.0 us 2.0 us 3.0 us"),
        (H100, ("triton", "xla"), "Triton", "1.0 us 2.0 us 3.0 us"),
        (CARDS["A100"], dispatch.IMPLEMENTATIONS, "Triton", "cannot run here 2.0 us 3.0 us"),
    ],
)
def test_each_time_stands_under_its_implementation(
    monkeypatch, capsys, card, defaults, default, cells
):
    def timer(name):
        return Timing(1 + dispatch.IMPLEMENTATIONS.index(name))

    monkeypatch.setattr(dispatch, "default_card", lambda: card)
    monkeypatch.setattr(dispatch, "DEFAULTS", defaults)
    monkeypatch.setattr(dispatch, "missing_triton", lambda: None)
    monkeypatch.setitem(run.KERNEL_SUITES, "top-k", lambda: [kernels._compare("work", timer, {})])
    assert cli.run(["bench", "--suite=top-k", "--json"]) == 0
    out, table = capsys.readouterr()
    assert "Mosaic Triton XLA" in (table := " ".join(table.split())) and f"work {cells}" in table
    report = json.loads(out)
    assert report["implementation"] == default
    assert report["results"][0]["ours"]["microseconds"] == timer(default.lower()).microseconds


@pytest.mark.slow
def test_the_lora_suite_gives_each_slot_its_requests(capsys, monkeypatch):
    monkeypatch.setattr(lora, "PROMPT_TOKENS", 8)
    monkeypatch.setattr(lora, "OUTPUT_TOKENS", 8)
    monkeypatch.setitem(run.SUITES, "lora", run.SUITES["lora"]._replace(tokens=17))
    slots = set()
    with watching_launches(
        lambda _, step: slots.update(x.sequence.adapter_slot for x in step.work)
    ):
        found = bench(capsys, f"--model={NANO}", *SMALL_FLAGS, "--max-model-len=32", "--suite=lora")
    assert found["lora", "decoding 4 requests, 4 adapters of rank 16, against none"] > 0
    assert slots == {-1, 0, 1, 2, 3}


def test_the_live_length_suite_shows_a_step_that_pays_for_max_model_len(capsys, monkeypatch):
    def start(settings):
        driver = SimulatedDriver()
        driver.max_model_len = settings.max_model_len
        driver.step_seconds = lambda prompts, _: 1e-9 * (len(prompts[0]) + driver.max_model_len)
        return driver

    monkeypatch.setattr(run.OwnDriver, "start", start)
    found = bench(capsys, *SHAPE, "--suite=live-length")
    ratio = found["live-length", "a step of 1 request at 1,024 of 262,144, against 2,048"]
    assert ratio == pytest.approx((1 + 256) / (1 + 2))
    assert found["live-length", "a step of 1 request at 131,072 of 262,144"] > 0

"""`--suite mesh` and the option that it times. The times themselves are not tested."""

import contextlib
import json

import jax
import pytest

from dsa_jax import RefusalError
from dsa_jax.config import EngineConfig
from dsa_jax.entrypoints import cli
from dsa_jax.runtime import runner_config
from dsa_jax.sharding.mesh import MeshShape
from dsa_jax.tools.bench import mesh, workloads
from dsa_jax.tools.bench.trace import Kernel
from tests.support import DATA, NANO, SMALL_FLAGS, greedy, small_llm, watching_launches

DOMINO = DATA / "nano-domino"


@pytest.fixture(autouse=True)
def on_cpus(monkeypatch):
    monkeypatch.setattr(workloads, "OUTPUT_TOKENS", 8)
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture
def as_if_gpus(monkeypatch):
    """XLA checks the option's value on a CPU too, and then ignores it."""
    monkeypatch.setattr(runner_config, "CUDA_GRAPH_PLATFORMS", ("cpu",))


def suite(capsys, *flags):
    command = ["bench", f"--model={NANO}", *SMALL_FLAGS, "--suite=mesh", "--json", *flags]
    assert cli.run([*command, "--max-model-len=24"]) == 0
    return json.loads(capsys.readouterr().out)["suites"]["mesh"]


def test_each_axis_takes_all_the_devices_that_it_can():
    shapes = [MeshShape(), MeshShape(tp=4), MeshShape(cp=8), MeshShape(dp=8)]
    assert mesh.variants(EngineConfig(model=NANO)) == list(map(mesh.Variant, shapes))


def test_on_gpus_every_mesh_and_pool_path_is_timed_again_with_captured_collectives(as_if_gpus):
    settings = EngineConfig(model=NANO, draft=DOMINO, draft_pool_size=16, mesh={"tp": 2, "cp": 4})
    engines = [variant.apply(settings) for variant in mesh.variants(settings)]
    configs = [runner_config.resolve(engine)[0] for engine in engines]
    found = [(str(x.mesh), x.draft and x.draft.pool_path, x.capture_collectives) for x in configs]
    several = [("tp=2", None), ("cp=4", None), ("tp=2", "gather"), ("tp=2", "compact")]
    assert [x[:2] for x in found if x[0] != "tp=1"] == several * 2
    assert [x[2] for x in found] == [False] * 6 + [True] * 4


@pytest.mark.slow
def test_each_axis_and_pool_path_stands_beside_one_device(capsys):
    flags = "--mesh=tp=2,cp=2,dp=2", f"--draft={DOMINO}", "--draft-pool-size=16", "--max-num-seqs=2"
    rows = suite(capsys, *flags)
    assert [(row["mesh"], row.get("draft_pool_path"), row["batch"]) for row in rows] == [
        ("tp=1", None, 2), ("tp=2", None, 2), ("cp=2", None, 2), ("dp=2", None, 4),
        ("tp=1", "auto", 2), ("tp=2", "gather", 2), ("tp=2", "compact", 2),
    ]  # fmt: skip
    for row in rows[1:4]:
        for work in ("prefill", "decode", "batch"):
            rate = f"{work}_tokens_per_second"
            assert row[f"{work}_speed_up"] == row[rate] / rows[0][rate]
    for row in rows[5:]:
        assert row["decode_speed_up"] == row["rounds_per_second"] / rows[4]["rounds_per_second"]


def test_a_model_that_is_too_large_for_one_device_is_still_timed_on_the_mesh(capsys, monkeypatch):
    def build_engine(settings):
        if settings.mesh["tp"] == 1:
            raise RefusalError("it does not fit")
        return small_llm(mesh=settings.mesh)._engine

    monkeypatch.setattr(mesh, "build_engine", build_engine)
    monkeypatch.setattr(mesh, "_time_steps", lambda _: {"decode_tokens_per_second": 1.0})
    assert suite(capsys, "--mesh=tp=2") == [
        {"mesh": "tp=1", "captured": False, "refused": "it does not fit"},
        {"mesh": "tp=2", "captured": False, "decode_tokens_per_second": 1.0},
    ]


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--mesh=tp=1", "needs an axis of several devices"),
        ("--mesh=tp=3", "tp can be 1, 2 or 4"),
        ("--mesh=dp=64", "needs 64 devices"),
        ("--prefill-mesh=tp=2", "chooses its own variants"),
        ("--capture-collectives", "chooses its own variants"),
    ],
)
def test_the_suite_refuses_before_it_times_anything(capsys, flag, cause):
    assert cli.run(["bench", f"--model={NANO}", "--suite=mesh", flag]) == 2
    assert cause in capsys.readouterr().err


def test_a_graph_is_one_launch_and_the_prefill_is_left_out(monkeypatch):
    @contextlib.contextmanager
    def traced():
        kernels = []

        def record(_, step):
            # A prefill is five launches. A decoding step is a copy, and a graph of three kernels.
            for calls in [range(5)] if step.prefill else [(0, 1, 1, 1)] * step.repeats:
                kernels.extend([Kernel("", 0, 0, True, len(kernels) + i) for i in calls])

        with watching_launches(record):
            yield kernels

    monkeypatch.setattr(mesh, "traced", traced)
    assert mesh.launches_per_step(small_llm()._engine, [[1, 2, 3]]) == 2


@pytest.mark.parametrize(("size", "cause"), [(1, "a mesh of several devices"), (2, "needs GPUs")])
def test_capturing_is_refused_where_it_can_do_nothing(size, cause):
    with pytest.raises(RefusalError, match=cause):
        small_llm(mesh={"tp": size}, capture_collectives=True)


def test_the_option_reaches_the_compiler(as_if_gpus, monkeypatch):
    asked, compile_program = [], jax.stages.Lowered.compile

    def spy(lowered, options):
        asked.append(options["xla_gpu_enable_command_buffer"].split(","))
        return compile_program(lowered, options)

    llm = small_llm(mesh={"tp": 2}, capture_collectives=True)
    monkeypatch.setattr(jax.stages.Lowered, "compile", spy)
    llm.generate([1], greedy(1))
    assert asked and all({"COLLECTIVES", "CUSTOM_CALL", "FUSION"} <= set(x) for x in asked)

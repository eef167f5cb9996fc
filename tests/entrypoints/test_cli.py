import dataclasses
import io
import json
import sys

import numpy as np
import pytest

from dsa_jax import SamplingParams
from dsa_jax.engine.engine import Engine
from dsa_jax.entrypoints import cli
from dsa_jax.entrypoints.cli.flags import SamplingFlags
from dsa_jax.pallas_kernels.common import dispatch
from tests.support import (
    DATA,
    NANO,
    QWEN3_8B,
    ROOT,
    SMALL_FLAGS,
    changed_weights,
    expected,
    run_python,
)

CASE = expected("nano")[0]
TWO_CPUS = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
GENERATE = ["generate", f"--model={NANO}", *SMALL_FLAGS, "--temperature=0", "--max-tokens=48"]


@pytest.fixture
def run(capsys):
    def run(*arguments):
        assert cli.run(list(map(str, arguments))) == 0
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("flags", [[], ["--stream"]])
def test_generate_prints_the_text_alone(run, flags):
    assert run(*GENERATE, *flags, CASE["prompt"]) == CASE["greedy_text"] + "\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_prompts_from_files_and_stdin_stay_as_written(run, tmp_path, monkeypatch, encoding):
    text = "[bold]é\r\n{x}\u2028 "
    (tmp_path / "p.txt").write_bytes(text.encode(encoding))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode(encoding))))
    out = run(
        *GENERATE,
        "--json",
        "--logprobs=1",
        "--prompt-file",
        tmp_path / "p.txt",
        "--prompt-file=-",
        text,
    )
    results = list(map(json.loads, out.splitlines()))
    assert [result["prompt"] for result in results] == [text] * 3
    assert results[0]["outputs"][0]["logprobs"][0].popitem()[1]["rank"] == 1


def test_chat(run):
    out = run(
        *GENERATE,
        "--chat",
        "--json",
        '--chat-template-kwargs={"add_generation_prompt": false}',
        "Hi",
    )
    assert json.loads(out)["prompt_token_ids"][-2:] == [513, 198]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["generate", "Hi"], "--model"),
        (["generate", "--model=./absent", "Hi"], "no folder absent"),
        ([*GENERATE], "prompt is empty"),
        ([*GENERATE, "--top-p=2", "Hi"], "top_p"),
        ([*GENERATE, "--top-p=x", "Hi"], "--top-p"),
        ([*GENERATE, "--temprature=1", "Hi"], "--temperature"),
        ([*GENERATE, "--prompt-file=[red]absent"], "cannot read [red]absent"),
        ([*GENERATE, "--rope-scaling={", "Hi"], "--rope-scaling is not valid JSON"),
        ([*GENERATE, "--sparse", str(NANO / "config.json"), "Hi"], "use --sparse-plan"),
        ([*GENERATE, "--stream", "a", "b"], "one prompt"),
        ([*GENERATE, "--logprobs=1", "Hi"], "--json"),
        ([*GENERATE, "--mesh=tp=2,tp=4", "Hi"], "each axis once"),
        ([*GENERATE, "--mesh=2x2", "Hi"], "as in cp=2,tp=2"),
        (["info", "--sparse"], "add --model"),
        (["info", f"--model={NANO}", "--device-memory=24"], "such as 24GiB"),
        (["info", f"--model={NANO}", "--device-memory=much"], "such as 24GiB"),
        ([*GENERATE, "--n=1000000000", "Hi"], "n must be an integer from 1 to 16384"),
        (["bench", "--suite=topk"], "did you mean 'top-k'"),
        (["generat"], "generat"),
    ],
)
def test_a_mistake_is_one_line_and_status_2(capsys, arguments, cause):
    assert cli.run(arguments) == 2
    out, err = capsys.readouterr()
    assert out == "" and len(err.splitlines()) == 1 and cause in err


def test_ctrl_c_is_status_130(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Engine, "step", interrupt)
    assert cli.run([*GENERATE, "Hi"]) == 130


def test_a_bug_keeps_its_traceback_and_has_its_own_status(monkeypatch, capsys):
    monkeypatch.setattr(Engine, "step", lambda _: np.zeros(3).reshape(2))
    assert cli.run([*GENERATE, "Hi"]) == 70
    err = capsys.readouterr().err
    assert "Traceback" in err and "cannot reshape" in err and "is a bug" in err


@pytest.mark.parametrize("flags", [[], ["--stream"]])
def test_a_failed_request_is_status_1(tmp_path, capsys, flags):
    model = changed_weights(NANO, tmp_path, lambda x: x["model.norm.weight"].put(0, np.nan))
    assert cli.run([*GENERATE, f"--model={model}", *flags, "x"]) == 1
    assert "NaN" in capsys.readouterr().err


def test_help_does_not_import_jax():
    script = "import sys; from dsa_jax.entrypoints import cli; cli.run(['batch', '--help']); "
    assert run_python("-c", script + "print('jax' in sys.modules)").endswith("False\n")


def test_flags_mirror_the_sampling_params():
    defaults = {flag.name: flag.default for flag in SamplingFlags.parameters()}
    assert defaults.keys() == dataclasses.asdict(SamplingParams()).keys()
    assert SamplingParams(**defaults) == SamplingParams(max_tokens=256)


def test_a_flag_takes_the_form_of_the_output_as_json(run):
    assert run(*GENERATE, '--structured-outputs={"choice": ["yes"]}', "x") == "yes\n"


def test_info_needs_no_weights(run, tmp_path):
    (tmp_path / "config.json").write_bytes((NANO / "config.json").read_bytes())
    out = run("info", "--model", tmp_path, "--sparse", "--num-pages=100", "--dtype=float32")
    assert "2 dense, 2 source" in out and "XLA" in out
    # A token has a key and a value in 4 layers: 2 heads of 64 floats each.
    assert f"{6400 * 8 * 128 * 4 / 2**20:.1f} MiB: 100 pages, 6,400 tokens" in out


def test_bench_times_a_request(run):
    sizes = ["--prompt-tokens=100", "--max-tokens=64"]
    report = json.loads(run("bench", f"--model={NANO}", *SMALL_FLAGS, *sizes, "--json"))
    assert (report["prompt_tokens"], report["output_tokens"]) == (100, 64)


def test_kernel_benchmarks_are_refused_without_a_gpu(capsys, monkeypatch):
    monkeypatch.setattr(dispatch, "default_card", lambda: None)
    assert cli.run(["bench"]) == 2
    assert "need an NVIDIA GPU" in capsys.readouterr().err


@pytest.mark.gpu
def test_bench_puts_the_implementations_side_by_side(capsys):
    assert cli.run(["bench", "--suite=scoring", "--json"]) == 0
    out, table = capsys.readouterr()
    report = json.loads(out)
    assert table.index("Mosaic") < table.index("Triton") < table.index("XLA")
    for result in report["results"]:
        timings = result["baselines"] | {report["implementation"]: result["ours"]}
        assert {label: timing is not None for label, timing in timings.items()} == {
            label: not dispatch.device_obstacle(name) for name, label in dispatch.LABELS.items()
        }


def test_progress_goes_to_a_terminals_stderr(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert cli.run([*GENERATE, CASE["prompt"]]) == 0
    out, err = capsys.readouterr()
    assert out == CASE["greedy_text"] + "\n"
    assert all(stage in err for stage in ("Loading weights", "Compiling", "Generating"))


@pytest.mark.slow
def test_the_example_script():
    out = run_python(ROOT / "scripts" / "example_generate.py", NANO)
    assert out.startswith("The capital of France is") and "def fibonacci(n):\n" in out


def test_info_shows_each_devices_share_even_of_a_mesh_that_is_not_here(run):
    flags = (
        "--mesh=dp=64,tp=16",
        "--num-pages=100",
        "--max-num-seqs=1",
        "--max-num-batched-tokens=32",
    )
    out = run("info", f"--model={QWEN3_8B}", *flags)
    # A 16th of 15.26 GiB, half a KV head more, and the norms in float32.
    # A token has one KV head of 128 in 36 layers.
    assert "weights    1,013.6 MiB" in out and "needs 1024 devices" in out
    assert (
        f"{6400 * 36 * 512 / 2**20:.1f} MiB: 100 pages, 6,400 tokens (409,600 over 64 replicas)"
        in out
    )


@pytest.mark.slow
def test_the_mesh_and_draft_example(run):
    out = run_python(
        ROOT / "scripts" / "example_mesh_and_draft.py", NANO, DATA / "nano-domino", env=TWO_CPUS
    )
    assert "on 2 devices" in out and "tokens a round" in out

"""The config file, the flags and the examples in scripts/batch."""

import json
import shutil

import pytest

from dsa_jax.entrypoints import cli
from dsa_jax.entrypoints.settings import load_settings
from dsa_jax.protocol.requests import RequestDefaults
from dsa_jax.runtime.runner_config import resolve
from tests.support import NANO, ROOT, SMALL, expected

CASE = expected("nano")[0]


def test_flags_override_the_config_whose_paths_start_from_its_folder(files, tmp_path):
    shutil.copytree(NANO, tmp_path / "run" / "nano")
    sizes = "".join(f"{name} = {json.dumps(value)}\n" for name, value in SMALL.items())
    config = tmp_path / "run" / "run.toml"
    config.write_text(
        f'model = "nano"\n{sizes}[sampling]\ntemperature = 0\nmax_tokens = 3\n', "utf-8-sig"
    )
    files.write([{"prompt": CASE["prompt"]}, {"prompt": CASE["prompt"], "max_tokens": 2}])
    # 256 is also that flag's default.
    flags = [f"--config={config}", "--max-tokens=256", "--ignore-eos"]
    assert cli.run(["batch", f"--input={files.input}", f"--output={files.output}", *flags]) == 0
    first, second = files.bodies()["line-1"], files.bodies()["line-2"]
    assert [body["usage"]["completion_tokens"] for body in (first, second)] == [256, 2]
    assert first["choices"][0]["text"].startswith(CASE["greedy_text"])


def test_a_template_is_its_text_or_a_file_beside_the_config(tmp_path):
    def template(value):
        (config := tmp_path / "run.toml").write_text(f'model = "a/b"\nchat_template = "{value}"')
        return load_settings(config, {}, RequestDefaults()).engine.chat_template

    assert template("absent.jinja") == str(tmp_path / "absent.jinja")
    assert template("{{ messages }}//") == "{{ messages }}//"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("max_model_length = 9", "did you mean 'max_model_len'"),
        ("[sampling]\ntemprature = 0", "did you mean 'temperature'"),
        ("[sparse]\ntopk = 64", "did you mean 'top_k'"),
        ("[mesh]\npt = 2", "unknown mesh axis 'pt'"),
        ("temperature = 0", "belongs under [sampling]"),
        ("[sampling]\ndtype = 'float32'", "belongs above [sampling]"),
        ("[sampling]\ntop_p = 2", "top_p"),
        ("sampling = 1", "must be a table"),
        ("model = ", "run.toml: Invalid value"),
    ],
)
def test_a_bad_config_is_refused_and_writes_nothing(files, tmp_path, text, cause):
    (tmp_path / "run.toml").write_text(text)
    files.write([{"prompt": "a"}])
    assert cause in files.run(f"--config={tmp_path / 'run.toml'}", status=2)
    assert not files.output.exists()


@pytest.mark.parametrize(("name", "count"), [("one-gpu", 1), ("cp2-tp2", 4), ("split", 8)])
def test_the_example_configs_suit_qwen3_8b(name, count):
    scripts = ROOT / "scripts"
    config = load_settings(scripts / "batch" / f"{name}.toml", {}, RequestDefaults()).engine
    draft = config.draft and scripts / "qwen3-8b-domino-shape"
    resolved = resolve(config.replace(model=scripts / "qwen3-8b-shape", draft=draft))
    assert sum(own.mesh.size for own in resolved) == count


def test_the_example_requests_run_with_a_progress_bar(files, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    shutil.copy(ROOT / "scripts" / "batch" / "requests.jsonl", files.input)
    # A setting of its own, since an engine looks at the terminal when it is built.
    shown = files.run("--max-tokens=100", "--ignore-eos", "--no-enable-prefix-caching")
    assert all(part in shown for part in ("of 3 requests", "tokens/s", " left"))

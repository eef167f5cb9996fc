"""Requests, results and the config file."""

import itertools
import json
import shutil

import pytest

from dsa_jax import SamplingParams
from dsa_jax.entrypoints import cli
from dsa_jax.entrypoints.batch import lines
from dsa_jax.entrypoints.batch.openai_format import SAMPLING_FIELDS, Defaults, build_job
from dsa_jax.entrypoints.batch.settings import load_settings
from dsa_jax.runtime.runner_config import resolve
from tests.support import NANO, ROOT, SMALL, expected, greedy, small_llm

CASE, HI = expected("nano")[0], [{"role": "user", "content": "Hi"}]


def request(name, url, **body):
    return {
        "custom_id": name,
        "method": "POST",
        "url": f"/v1/{url}",
        "body": {"model": "any", **body},
    }


def test_bodies_are_openais_and_hold_the_engines_results(files):
    schemas = pytest.importorskip("openai.types")
    chat = {"messages": HI, "max_completion_tokens": 5, "n": 2, "seed": 3, "temperature": 1}
    files.write(
        [
            request(
                "a", "completions", prompt=CASE["prompt"], max_tokens=48, logprobs=2, stream=False
            ),
            request("b", "chat/completions", **chat, logprobs=True, top_logprobs=3, stop=None),
            {"prompt": [CASE["prompt_ids"], [5]]},
            {"messages": HI, "custom_id": 7, "max_tokens": 5.0, "prompt": None},
        ]
    )
    assert "4 requests: none failed" in files.run("--temperature=0", "--ignore-eos")
    rows = files.rows()
    assert [row["custom_id"] for row in rows] == ["a", "b", "line-3", "7"]
    assert all(
        row.keys() == {"id", "custom_id", "response", "error"} and not row["error"] for row in rows
    )
    assert all(
        row["response"]["status_code"] == 200 and row["response"]["request_id"] for row in rows
    )
    types = [schemas.Completion, pytest.importorskip("openai.types.chat").ChatCompletion] * 2
    a, b, c, d = (
        t.model_validate(row["response"]["body"], strict=True)
        for t, row in zip(types, rows, strict=True)
    )
    assert (a.choices[0].text, a.choices[0].finish_reason) == (CASE["greedy_text"], "length")
    assert (a.usage.prompt_tokens, a.usage.completion_tokens, a.usage.total_tokens) == (35, 48, 83)
    assert a.choices[0].logprobs.token_logprobs == pytest.approx(CASE["greedy_logprobs"], abs=1e-4)
    assert a.choices[0].logprobs.text_offset[-1] == len(CASE["greedy_text"]) - len(
        a.choices[0].logprobs.tokens[-1]
    )
    sampled, plain = small_llm().chat(
        [HI, HI], [SamplingParams(max_tokens=5, n=2, seed=3, ignore_eos=True), greedy(5)]
    )
    assert [x.message.content for x in b.choices + d.choices] == [
        x.text for x in sampled.outputs + plain.outputs
    ]
    assert [len(x.top_logprobs) for x in b.choices[1].logprobs.content] == [3] * 5
    assert (b.usage.prompt_tokens, b.usage.completion_tokens) == (len(sampled.prompt_token_ids), 10)
    assert ([x.index for x in c.choices], c.usage.prompt_tokens, c.usage.completion_tokens) == (
        [0, 1],
        36,
        32,
    )


@pytest.mark.parametrize(
    ("encoding", "newline", "end"),
    [
        ("utf-8-sig", "\r\n", "\r\n\r\n"),
        ("utf-16", "\r\n", "\r\n"),
        ("utf-16-be", "\n", ""),
        ("utf-8", "\r", ""),
    ],
)
def test_files_as_people_save_them(files, encoding, newline, end):
    texts = ['{"prompt": "caf\u00e9 \u2028\u0085 \U0001f600"}', "  ", '{"prompt": "a\\r\\nb"}']
    files.write(texts)
    files.run()
    wanted = files.answers()
    assert [name for name, _ in wanted] == ["line-1", "line-3"]
    files.output.unlink()
    files.input.write_bytes((newline.join(texts) + end).encode(encoding))
    files.run()
    assert files.answers() == wanted


BAD = [
    ('{"prompt": "a"', None, "not valid JSON"),
    ("[1]", None, "must be a JSON object"),
    ('{"prompt": "a", "prompt": "b"}', None, "'prompt' twice"),
    ('{"prompt": ' + "[" * 40 + "]" * 40 + "}", None, "deeper than 32"),
    ('{"prompt": ' + "[" * 30000, None, "nests too deeply"),
    ({"prompt": "a" * 200000}, None, "longer than 65,536 characters"),
    ('{"prompt": "a", "seed": ' + "9" * 5000 + "}", None, "digits"),
    ('{"prompt": "a", "temperature": ' + "9" * 400 + "}", ..., "temperature must be"),
    ({"prompt": "a", "custom_id": "good"}, None, "'good' is already on line 1"),
    ({"prompt": "a", "custom_id": []}, None, "custom_id must be"),
    ({"url": "/v1/completions", "body": {"prompt": "a"}}, None, "custom_id must be"),
    ({"prompt": [1] * 600}, ..., "600 tokens"),
    ({"prompt": ""}, ..., "empty"),
    ({}, ..., "has no 'prompt'"),
    ('{"prompt": "\\ud800"}', ..., "not valid Unicode"),
    ('{"prompt": "a", "temperature": NaN}', ..., "temperature"),
    ({"prompt": "a", "max_token": 1}, ..., "did you mean 'max_tokens'"),
    ({"prompt": "a", "n": 129}, ..., "1 to 128"),
    ({"prompt": "a", "messages": HI}, ..., "unknown field 'prompt'"),
    ({"messages": HI, "tools": [{}]}, ..., "tools is not supported"),
    ({"messages": HI, "top_logprobs": 2}, ..., "needs logprobs"),
    ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, ..., "text parts"),
    (request("e", "embeddings", input="a"), "e", "url must be"),
    (request("m", "completions", prompt="a") | {"method": "GET"}, "m", "method"),
]


def test_a_bad_line_is_one_error_row_and_the_run_goes_on(files, monkeypatch):
    monkeypatch.setattr(lines, "MAX_CHARACTERS", 1 << 16)
    files.write([{"prompt": "a", "custom_id": "good"}, *(line for line, _, _ in BAD)])
    with files.input.open("ab") as file:
        file.write(b'{"prompt": "caf\xe9"}\n{"prompt": "last"}')
    for _ in ("at first", "resumed"):
        assert f"{len(BAD) + 1} failed" in files.run(status=1)
        first, *rows, last = files.rows()
        assert first["error"] is None and last["error"] is None
        for number, (row, (_, name, cause)) in enumerate(
            zip(rows, [*BAD, (0, None, "save the file as UTF-8")], strict=True), 2
        ):
            message = row["error"]["message"]
            assert (
                message.startswith(f"line {number}: ") and cause in message and len(message) < 500
            )
            assert (row["custom_id"], row["response"]["status_code"]) == (
                f"line-{number}" if name is ... else name,
                400,
            )


def test_any_value_in_any_field_runs_or_is_refused():
    requests, refused = small_llm()._engine.processor, 0
    values = (
        None,
        True,
        -1,
        0,
        2,
        1e308,
        float("inf"),
        "",
        "a",
        [],
        [[]],
        [None],
        [1],
        ["a"],
        [{}],
        {},
        {"a": 1},
    )
    own = (
        "prompt",
        "messages",
        "logprobs",
        "top_logprobs",
        "max_completion_tokens",
        "chat_template_kwargs",
    )
    outer = "custom_id", "method", "url", "body", "stream"
    for base in (
        {"prompt": "a"},
        {"messages": HI, "logprobs": True},
        request("a", "completions", prompt="a"),
    ):
        for name, value in itertools.product([*SAMPLING_FIELDS, *own, *outer], values):
            try:
                assert build_job(
                    base | {name: value}, 1, requests, Defaults({"max_tokens": 1}, {}), 0
                ).sequences
            except ValueError:
                refused += 1
    assert 500 < refused < 3 * len(values) * (len(SAMPLING_FIELDS) + 11) - 100


def test_flags_override_the_config_whose_paths_start_from_its_folder(files, tmp_path, capsys):
    shutil.copytree(NANO, tmp_path / "run" / "nano")
    sizes = "".join(f"{name} = {json.dumps(value)}\n" for name, value in SMALL.items())
    config = tmp_path / "run" / "run.toml"
    config.write_text(
        f'model = "nano"\n{sizes}[sampling]\ntemperature = 0\nmax_tokens = 3\n', "utf-8-sig"
    )
    files.write([{"prompt": CASE["prompt"]}, {"prompt": CASE["prompt"], "max_tokens": 2}])
    # 256 is also that flag's default.
    assert (
        cli.run([*files.arguments()[:5], f"--config={config}", "--max-tokens=256", "--ignore-eos"])
        == 0
    )
    bodies = [row["response"]["body"] for row in files.rows()]
    assert [body["usage"]["completion_tokens"] for body in bodies] == [256, 2]
    assert bodies[0]["choices"][0]["text"].startswith(CASE["greedy_text"])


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
    assert not files.output.exists() or not files.output.stat().st_size


@pytest.mark.parametrize("name", ["one-gpu", "cp2-tp2", "split"])
def test_the_example_configs_fit_qwen3_8b(devices, name):
    devices(8)
    scripts = ROOT / "scripts"
    settings = load_settings(scripts / "batch" / f"{name}.toml", {}, Defaults({}, {})).engine
    draft = settings.draft and scripts / "qwen3-8b-domino-shape"
    configs = resolve(settings.replace(model=scripts / "qwen3-8b-shape", draft=draft))
    assert sum(x.mesh.size for x in configs) == {"one-gpu": 1, "cp2-tp2": 4, "split": 8}[name]


def test_the_example_requests_run_with_a_progress_bar(files, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    shutil.copy(ROOT / "scripts" / "batch" / "requests.jsonl", files.input)
    shown = files.run("--max-tokens=200", "--ignore-eos")
    assert all(part in shown for part in ("of 3 requests", "tokens/s", " left"))

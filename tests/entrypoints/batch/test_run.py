"""A run's rows and exit status, and its memory."""

import gc
import json
import sys
import tracemalloc

import numpy as np
import pytest

from dsa_jax.config import EngineConfig
from dsa_jax.engine.engine import Engine
from dsa_jax.engine.processor import Processor
from dsa_jax.entrypoints.batch import run, versions
from dsa_jax.entrypoints.batch.input_file import InputFile
from dsa_jax.entrypoints.settings import Settings
from dsa_jax.protocol.requests import RequestDefaults
from tests.support import NANO, SMALL, changed_weights, expected

CASE, HI = expected("nano")[0], [{"role": "user", "content": "Hi"}]


def test_rows_are_in_openais_batch_format(files):
    completion = {"model": "any", "prompt": CASE["prompt"], "max_tokens": 48}
    chat = {"messages": HI, "max_completion_tokens": 5}
    files.write(
        [
            {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": completion},
            {"custom_id": "b", "method": "POST", "url": "/v1/chat/completions", "body": chat},
            {"prompt": [CASE["prompt_ids"], [5]]},
            {"custom_id": 7, **chat},
        ]
    )
    assert "4 requests: none failed. 90 tokens" in files.run("--temperature=0", "--ignore-eos")
    for row in files.rows():
        assert list(row) == ["id", "custom_id", "response", "error"] and row["error"] is None
        assert (row["response"]["status_code"], row["response"]["request_id"]) == (200, row["id"])
    bodies = files.bodies()
    assert {name: body["object"] for name, body in bodies.items()} == {
        "a": "text_completion",
        "b": "chat.completion",
        "line-3": "text_completion",
        "7": "chat.completion",
    }
    assert bodies["a"]["choices"][0]["text"] == CASE["greedy_text"]
    assert bodies["b"]["choices"] == bodies["7"]["choices"]


def test_a_line_can_force_a_call_or_a_format_but_not_stream(files):
    schema = {"properties": {"a": {"const": 7}}, "required": ["a"], "additionalProperties": False}
    schema["type"] = "object"
    tool = {"type": "function", "function": {"name": "f", "parameters": schema}}
    form = {"type": "json_schema", "json_schema": {"name": "f", "schema": schema}}
    fields = {"tools": [tool], "tool_choice": tool}, {"response_format": form}, {"stream": True}
    files.write([{"messages": HI, "max_tokens": 150, **own} for own in fields])
    files.run("--max-num-seqs=1", status=1)
    called, formatted = (files.bodies()[f"line-{i}"]["choices"][0]["message"] for i in (1, 2))
    assert called["tool_calls"][0]["function"] == {"name": "f", "arguments": '{"a": 7}'}
    assert json.loads(formatted["content"]) == {"a": 7}
    assert "stream is not supported" in files.errors()[3]["error"]["message"]


def test_an_empty_input_has_an_empty_output(files):
    files.write([])
    assert "0 requests: none failed" in files.run()
    assert files.rows() == []


def test_nan_is_an_error_row_that_counts_as_failed(files, tmp_path):
    def spoil(tensors):
        tensors["model.norm.weight"][0] = np.nan

    damaged = changed_weights(NANO, tmp_path / "damaged", spoil)
    files.write([{"prompt": "x"}, {"prompt": ["x", "y", "z"], "n": 2}])
    assert "2 requests: 2 failed" in files.run(f"--model={damaged}", "--temperature=0", status=1)
    assert len(files.rows()) == 2
    for row in files.rows():
        assert (row["response"]["status_code"], row["error"]["code"]) == (500, "server_error")
        assert "NaN" in row["error"]["message"]


@pytest.mark.parametrize(("owner", "method"), [(Engine, "step"), (Processor, "make_request")])
@pytest.mark.parametrize(("error", "status"), [(ValueError, 70), (BrokenPipeError, 141)])
def test_a_crash_is_no_error_row_and_not_status_1(files, monkeypatch, owner, method, error, status):
    def crash(*_, **__):
        raise error(32, "the crash")

    files.write([{"prompt": "x", "n": 0}, {"prompt": "x"}])
    monkeypatch.setattr(owner, method, crash)
    assert ("Traceback" in files.run(status=status)) == (status == 70)
    assert [row["custom_id"] for row in files.rows()] == ["line-1"]


def test_a_line_that_goes_unanswered_is_a_bug(files, monkeypatch):
    files.write([{"prompt": "x"}])
    monkeypatch.setattr(InputFile, "lines_except", lambda *_: iter([]))
    assert "1 lines unanswered" in files.run(status=70)


@pytest.mark.parametrize("count", [0, 41])
def test_an_input_that_changes_stops_the_run(files, monkeypatch, count):
    line, step = {"prompt": "x", "max_tokens": 1}, Engine.step
    files.write([line] * 40)
    monkeypatch.setattr(Engine, "step", lambda self: files.write([line] * count) or step(self))
    assert "changed during the run" in files.run(status=2)


@pytest.mark.filterwarnings("ignore:1 of the")
def test_memory_does_not_grow_with_the_input(files, monkeypatch):
    """The model is left out, for speed: each step ends all that wait."""

    def step(engine):
        requests = list(engine._live.values())
        for sequence in engine._live:
            sequence.append(1, None)
        engine.abort(*requests)
        # Python's free lists and its cache of attributes take thousands of lines to fill.
        gc.collect()
        sys._clear_type_cache()
        return requests

    def peak_of_a_run_and_a_rewrite(count):
        lines = [{"custom_id": f"{i:064}", "prompt": [1], "max_tokens": 1} for i in range(count)]
        files.output.unlink(missing_ok=True)
        peaks = []
        for first in (lines[0], lines[0] | {"prompt": [2]}):
            files.write([first, *lines[1:]])
            tracemalloc.start()
            try:
                run.run_batch(settings, files.input, files.output)
                peaks.append(tracemalloc.get_traced_memory()[1])
            finally:
                tracemalloc.stop()
        assert len(files.bodies()) == count
        return np.array(peaks)

    monkeypatch.setattr(Engine, "step", step)
    # Hashing the weights would set the peak, and so hide the lines' share.
    monkeypatch.setattr(versions, "settings_digest", lambda *_: "0" * 12)
    settings = Settings(EngineConfig(model=NANO, **SMALL), RequestDefaults())
    run.build_engine(settings.engine)
    gc.collect()
    gc.freeze()  # Or each collection would walk JAX's caches.
    peak_of_a_run_and_a_rewrite(20)  # The first run also imports.
    few, many = peak_of_a_run_and_a_rewrite(200), peak_of_a_run_and_a_rewrite(1200)
    # Keeping anything for a line would take at least 32 bytes.
    assert all(many - few < 1000 * 24), (few, many)

"""Whatever stops a run, the same command finishes it with every answer exactly once."""

import errno
import json
import multiprocessing
import os
import random
import shutil
import time
import tracemalloc

import pytest
import safetensors.numpy

from dsa_jax.engine.engine import Engine
from dsa_jax.entrypoints import cli
from dsa_jax.entrypoints.batch.journal import Journal
from dsa_jax.entrypoints.batch.lines import Input
from tests.support import DATA, NANO, changed_config, expected

PROMPTS = [case["prompt"] for case in expected("nano")]


def requests(count):
    """Sampled, and with no seed."""
    return [
        {"custom_id": f"r{i}", "prompt": PROMPTS[i % 6][:40], "max_tokens": 1 + i % 7}
        for i in range(count)
    ]


@pytest.fixture
def finished(files):
    files.write(requests(6))
    files.run()
    return files


def test_a_real_process_is_killed_at_20_points(files):
    files.write(requests(420))
    files.run()
    wanted, size, rng = files.answers(), files.output.stat().st_size, random.Random(0)
    files.output.write_bytes(b"")
    # Forked from a process that has only imported, which saves each run some seconds.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["dsa_jax.entrypoints.batch.run", "dsa_jax.entrypoints.cli"])
    for _ in range(20):
        limit = files.output.stat().st_size + rng.randrange(1, size // 30)
        process = context.Process(target=cli.run, args=(files.arguments(),))
        process.start()
        while process.is_alive() and files.output.stat().st_size < limit:
            time.sleep(0.001)
        process.kill()
        process.join()
        assert process.exitcode == -9
        # A kill seldom lands within a write, so half are made to look as if they had.
        os.truncate(
            files.output,
            max(files.output.stat().st_size - rng.randrange(2) * rng.randrange(300), 0),
        )
    assert "from earlier runs" in files.run()
    assert files.answers() == wanted and len(wanted) == 420


@pytest.mark.parametrize(("kept", "tail"), [(1, b""), (30, b""), (-1, b""), (-40, b"\0" * 99)])
def test_a_row_cut_short_is_made_again(finished, kept, tail):
    wanted = finished.answers()
    finished.output.write_bytes(finished.output.read_bytes()[:kept] + tail)
    finished.run()
    assert finished.answers() == wanted


def test_a_finished_run_adds_nothing_even_with_other_sizes(finished):
    before = finished.output.read_bytes()
    assert "6 from earlier runs: none failed. 0 tokens" in finished.run("--max-num-seqs=2")
    assert finished.output.read_bytes() == before


def test_version_1_resumes(files):
    shutil.copy(DATA / "batch-v1" / "in.jsonl", files.input)
    shutil.copy(DATA / "batch-v1" / "out.jsonl", files.output)
    assert "3 requests, 2 from earlier runs: 1 failed" in files.run(
        "--temperature=0", "--max-tokens=4", status=1
    )
    assert files.output.read_bytes().startswith((DATA / "batch-v1" / "out.jsonl").read_bytes())
    assert len(files.rows()) == 3


@pytest.mark.filterwarnings("ignore:attention stays dense")
def test_other_results_are_never_mixed_in(finished, tmp_path):
    finished.output.write_bytes(before := finished.output.read_bytes()[:-9])
    other = changed_config(NANO, tmp_path / "other")
    for flags in ([f"--model={other}", "--dtype=bfloat16"], ["--temperature=0"], ["--sparse"]):
        assert "another model" in finished.run(*flags, status=2)
    weights = safetensors.numpy.load_file(NANO / "model.safetensors")
    weights["model.layers.0.self_attn.q_proj.weight"] *= 2
    safetensors.numpy.save_file(weights, other / "model.safetensors")
    assert "another model" in finished.run(f"--model={other}", status=2)
    finished.write(requests(7))
    assert "another input" in finished.run(status=2)
    assert finished.output.read_bytes() == before


@pytest.mark.parametrize(
    "content",
    [
        b"my notes",
        b'{"id": "batch_req_1", "error": null}\n',
        b"\n",
        b"\0\0",
        b'{"id": "dsa-jax-9-%b-%b-1", "error": null}\n' % ((b"0" * 12,) * 2),
    ],
)
def test_a_file_that_is_not_its_own_is_left_alone(files, content):
    files.write(requests(1))
    files.output.write_bytes(content)
    message = files.run(status=2)
    assert "not written by dsa-jax" in message or "newer dsa-jax" in message
    assert files.output.read_bytes() == content


def test_the_input_is_no_output_and_must_exist(files):
    assert "cannot read" in files.run(status=2)
    files.write([])
    files.output.symlink_to(files.input)
    assert "is the input" in files.run(status=2)


def test_two_runs_cannot_share_an_output(finished):
    running = Journal(finished.output, Input(finished.input))
    assert "another run is writing" in finished.run(status=2)
    running.close()
    finished.run()


def test_a_full_disk_loses_nothing(finished, monkeypatch):
    wanted, write = finished.answers(), os.write
    finished.output.write_bytes(b"")

    def nearly_full(descriptor, data):
        if not os.path.samestat(os.fstat(descriptor), finished.output.stat()):
            return write(descriptor, data)
        if (room := 1500 - finished.output.stat().st_size) <= 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(descriptor, data[:room])

    with monkeypatch.context() as patch:
        patch.setattr(os, "write", nearly_full)
        message = finished.run(status=2)
    assert f"No space left on device. Its {len(finished.rows())} results are kept" in message
    assert finished.rows()
    finished.run()
    assert finished.answers() == wanted


def test_an_input_that_changes_stops_the_run(files, monkeypatch):
    files.write(requests(40))
    step = Engine.step
    monkeypatch.setattr(Engine, "step", lambda self: files.write(requests(41)) or step(self))
    assert "changed during the run" in files.run(status=2)


def test_memory_does_not_grow_with_the_input(files, monkeypatch):
    """The model is left out, for speed: each step ends all that wait."""

    def step(engine):
        for sequence in engine._live:
            sequence.append(1, None)
        engine._remove(list(engine._live))

    def peak(count):
        files.output.unlink(missing_ok=True)
        files.write({"custom_id": f"{i:064}", "prompt": [1], "max_tokens": 1} for i in range(count))
        files.run()
        return tracemalloc.get_traced_memory()[1]

    def start_tracing(journal, model, claim=Journal.claim):
        tracemalloc.stop()
        tracemalloc.start()
        claim(journal, model)

    monkeypatch.setattr(Engine, "step", step)
    monkeypatch.setattr(Journal, "claim", start_tracing)
    try:
        few, many = peak(1000), peak(10000)
    finally:
        tracemalloc.stop()
    # Keeping anything for a line would take at least 32 bytes.
    assert many - few < 9000 * 16
    assert json.loads(files.output.read_text().splitlines()[-1])["custom_id"] == f"{9999:064}"

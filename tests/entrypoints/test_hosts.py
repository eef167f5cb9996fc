"""Real processes, joined on loopback. Each has two CPU devices."""

import json
import random
import socket
import subprocess
import sys

import pytest

from dsa_jax import RefusalError, init_distributed
from dsa_jax.entrypoints import cli
from dsa_jax.sharding import hosts
from dsa_jax.text.tokenizer import Tokenizer
from tests.entrypoints.server.process import eventually
from tests.support import NANO, SMALL_FLAGS, environment_with, expected

CASES = expected("nano")[:3]
LIMIT_SECONDS = 2 * hosts.HEARTBEAT_SECONDS  # As the docs state it.

SCRIPT = """
import json, random, secrets
import dsa_jax
dsa_jax.init_distributed()
import jax
from tests.support import *

secrets.randbits = random.Random(jax.process_index()).getrandbits
llm, prompts = small_llm(mesh={"dp": 2, "tp": 2}), [case["prompt"] for case in expected("nano")[:3]]
try:
    llm.generate("ab"[jax.process_index()])
except ValueError as error:
    refusal = str(error)
unseeded = SamplingParams(n=2, max_tokens=8, prompt_logprobs=0, frequency_penalty=1)
sampled = llm.generate(prompts[0], unseeded)
found = token_ids(llm.generate(prompts, greedy())), token_ids(sampled)
print("RESULT", json.dumps([refusal, *found, prompt_logprobs(sampled[0]).tolist()]), flush=True)
while True:
    llm.generate(prompts, greedy())
"""


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


@pytest.fixture
def start(tmp_path):
    processes = []

    def start(*arguments, **variables):
        cpus = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
        with (tmp_path / f"{len(processes)}.err").open("w") as errors:
            process = subprocess.Popen(
                [sys.executable, *arguments], env=environment_with() | cpus | variables,
                stdout=subprocess.PIPE, stderr=errors, encoding="utf-8",
            )  # fmt: skip
        process.errors = tmp_path / f"{len(processes)}.err"
        processes.append(process)
        return process

    yield start, free_address()
    for process in processes:
        process.kill()
        process.communicate()


@pytest.mark.slow
def test_two_processes_generate_from_flags_and_only_the_first_prints(start):
    start, address = start
    command = ["-m", "dsa_jax", "generate", f"--model={NANO}", *SMALL_FLAGS, "--mesh=cp=2,tp=2"]
    command += ["--temperature=0", "--max-tokens=48", "--ignore-eos", "--json"]
    command += [
        f"--coordinator={address}",
        "--num-processes=2",
        *(case["prompt"] for case in CASES),
    ]
    processes = [start(*command, f"--process-id={i}") for i in range(2)]
    first, second = (process.communicate(timeout=300)[0] for process in processes)
    assert [p.returncode for p in processes] == [0, 0], processes[0].errors.read_text()
    results = list(map(json.loads, first.splitlines()))
    assert [r["outputs"][0]["token_ids"] for r in results] == [c["greedy_ids"] for c in CASES]
    assert second == ""
    assert all("the compile cache is off" in p.errors.read_text() for p in processes)


@pytest.mark.slow
def test_a_slurm_job_agrees_and_ends_when_a_process_is_killed(start):
    start, address = start
    job = {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "localhost", "SLURM_NTASKS": "2"}
    job["JAX_COORDINATOR_ADDRESS"] = address
    processes = [start("-c", SCRIPT, **job, SLURM_PROCID=i, SLURM_LOCALID=i) for i in "01"]
    lines = [next((x for x in p.stdout if x.startswith("RESULT")), None) for p in processes]
    assert all(lines), processes[0].errors.read_text()
    assert lines[0] == lines[1]
    refusal, tokens, sampled, _ = json.loads(lines[0].removeprefix("RESULT"))
    assert "process 1 was given other prompts" in refusal
    assert tokens == [case["greedy_ids"] for case in CASES] and sampled[0] != sampled[1]
    processes[1].kill()
    assert processes[0].wait(timeout=LIMIT_SECONDS) == 2
    assert "dsa-jax: error: process 1 died" in processes[0].errors.read_text()


@pytest.mark.parametrize("address", ["host", "host:", ":80", "host:http", "host:70000", 80])
def test_a_bad_coordinator_is_refused(address):
    with pytest.raises(RefusalError, match="host:port"):
        init_distributed(address, 2, 0)


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1", "[::1]"])
def test_a_coordinator_on_loopback_listens_there_alone(host):
    assert hosts._bind_address(f"{host}:9") == f"{host}:9"


@pytest.mark.slow
def test_one_process_writes_a_batch_and_both_skip_what_is_done(start, tmp_path):
    (start, address), output = start, tmp_path / "out.jsonl"
    (tmp_path / "in.jsonl").write_text(
        "".join(json.dumps({"prompt": c["prompt"]}) + "\n" for c in CASES)
    )
    command = [
        "batch",
        f"--model={NANO}",
        *SMALL_FLAGS,
        "--temperature=0",
        "--max-tokens=48",
        "--ignore-eos",
    ]
    command += ["-i", str(tmp_path / "in.jsonl"), "-o", str(output)]
    assert cli.run(command) == 0
    output.write_text(output.read_text().splitlines(keepends=True)[1])
    command += ["--mesh=cp=2,tp=2", f"--coordinator={address}", "--num-processes=2"]
    processes = [start("-m", "dsa_jax", *command, f"--process-id={i}") for i in range(2)]
    assert [p.wait(timeout=300) for p in processes] == [0, 0], processes[0].errors.read_text()
    rows = sorted(
        map(json.loads, output.read_text().splitlines()), key=lambda row: row["custom_id"]
    )
    assert [row["response"]["body"]["choices"][0]["text"] for row in rows] == [
        c["greedy_text"] for c in CASES
    ]
    assert ["1 from earlier runs" in p.errors.read_text() for p in processes] == [True, False]


@pytest.mark.slow
def test_a_batch_that_is_killed_on_either_side_answers_each_line_once(start, tmp_path):
    (start, _), output, rng = start, tmp_path / "out.jsonl", random.Random(0)
    lines = [{"custom_id": f"{i:02}", "prompt": CASES[i % 2]["prompt"]} for i in range(40)]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    output.touch()
    command = ["-m", "dsa_jax", "batch", "-i", str(tmp_path / "in.jsonl"), "-o", str(output)]
    # One seat and greedy tokens need only two programs.
    command += [f"--model={NANO}", *SMALL_FLAGS, "--max-num-seqs=1", "--mesh=dp=2"]
    command += ["--temperature=0", "--max-tokens=12", "--ignore-eos", "--num-processes=2"]

    def launch():
        own = [*command, f"--coordinator={free_address()}"]
        return [start(*own, f"--process-id={i}", JAX_NUM_CPU_DEVICES="1") for i in range(2)]

    def count_rows():
        return output.read_bytes().count(b"\n")

    def kill_midway(victim):
        processes, due = launch(), count_rows() + rng.randint(1, 5)
        eventually(lambda: count_rows() >= due or processes[0].poll() is not None)
        processes.pop(victim).kill()
        [survivor] = processes
        status, errors = survivor.wait(LIMIT_SECONDS), survivor.errors.read_text()
        assert status == 2 and f"dsa-jax: error: process {victim} died" in errors, errors
        assert "this is a bug" not in errors and due <= count_rows() < len(lines)

    kill_midway(1)
    kill_midway(0)
    processes = launch()
    assert [p.wait(timeout=300) for p in processes] == [0, 0], processes[0].errors.read_text()
    rows = map(json.loads, output.read_text().splitlines())
    found = [(row["custom_id"], row["response"]["body"]["choices"][0]["text"]) for row in rows]
    texts = [Tokenizer(NANO).decode(case["greedy_ids"][:12]) for case in CASES]
    assert sorted(found) == [(f"{i:02}", texts[i % 2]) for i in range(len(lines))]


@pytest.mark.slow
def test_an_exception_ends_a_process_that_waits_in_a_collective(start):
    start, address = start
    script = f"""
import sys, dsa_jax
from dsa_jax.sharding import hosts
dsa_jax.init_distributed({address!r}, 2, int(sys.argv[1]))
hosts.from_all(0)
hosts.from_all(1 // (1 - int(sys.argv[1])))
"""
    waiting, failing = (start("-c", script, i) for i in "01")
    assert failing.wait(300) == 1 and "Traceback" in failing.errors.read_text()
    assert waiting.wait(LIMIT_SECONDS) == 1
    assert "dsa-jax: error: process 1 failed (ZeroDivisionError" in waiting.errors.read_text()

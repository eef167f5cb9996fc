"""Starting, dying and stopping."""

import contextlib
import json
import signal
import socket
import threading

import pytest

from dsa_jax import RefusalError
from dsa_jax.config import EngineConfig
from dsa_jax.engine.online import EngineThread
from dsa_jax.entrypoints import cli
from dsa_jax.entrypoints.server import run
from dsa_jax.entrypoints.server.app import build_app
from dsa_jax.entrypoints.server.completions import ServerOptions
from tests.entrypoints.server.process import COMPLETIONS, Connections, Server, events, eventually
from tests.support import NANO, SMALL_FLAGS, expected, small_llm

CASES = expected("nano")


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--port=70000", "--port must be"),
        ("--api-key=", "not empty"),
        ("--max-queued-requests=-1", "--max-queued-requests must be"),
        ("--reasoning-parser=other", "reasoning_parser must be"),
        ("--port={port}", "cannot listen on '127.0.0.1'"),
    ],
)
def test_a_bad_flag_is_refused_before_the_model_loads(capsys, flag, cause):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = [flag.format(port=taken.getsockname()[1])]
        assert cli.run(["serve", "--model=./absent", *flags]) == 2
    assert cause in capsys.readouterr().err


def test_listening_beyond_loopback_without_a_key_warns(monkeypatch):
    monkeypatch.setattr(run, "_is_loopback", lambda _: False)  # The test itself stays on it.
    with pytest.warns(match="set --api-key"), pytest.raises(RefusalError, match="absent"):
        run.run_server(EngineConfig(model="./absent"), ServerOptions(["a"]), "127.0.0.1", 0)


@contextlib.contextmanager
def serving_in_a_thread(engine):
    thread, listener = EngineThread(engine), run.bind("127.0.0.1", 0)
    server = run.HTTPServer(thread, build_app(thread, ServerOptions(["nano"])))
    listening = threading.Thread(target=server.run, args=[[listener]])
    listening.start()
    try:
        eventually(lambda: server.started)
        yield server, Connections(listener.getsockname()[1])
    finally:
        server.should_exit = True
        listening.join()
        thread.stop()


@pytest.fixture
def engine():
    """Its steps are replaced, so nothing compiles."""
    return small_llm()._engine


def test_an_engine_that_cannot_recover_gives_503(engine):
    engine.step = lambda: 1 / 0
    with serving_in_a_thread(engine) as (_, client):
        assert client.fetch("/health")[0] == 200
        for _ in ("the request that meets the fault", "a later one"):
            status, body = client.fetch(COMPLETIONS, {"prompt": "a"})
            assert (status, b"has died: ZeroDivisionError" in body) == (503, True)
        assert client.fetch("/health")[0] == 503


def test_a_request_that_outlasts_the_drain_gets_an_error(engine, monkeypatch):
    monkeypatch.setattr(run, "DRAIN_SECONDS", 0.2)
    engine.step = lambda: threading.Event().wait(0.01) or []
    with serving_in_a_thread(engine) as (server, client):
        with contextlib.closing(client.send(COMPLETIONS, {"prompt": "a", "stream": True})) as own:
            response = own.getresponse()
            server.should_exit = True
            error, done = events(response.read())
        assert ("shut down" in json.loads(error)["error"]["message"], done) == (True, "[DONE]")


@pytest.mark.slow
def test_two_processes_serve_as_one_and_drain_on_sigterm(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        flags = [f"--coordinator=127.0.0.1:{probe.getsockname()[1]}", "--num-processes=2"]
    # One seat and greedy tokens need only two programs.
    flags += [f"--model={NANO}", *SMALL_FLAGS, "--max-num-seqs=1", "--mesh=tp=2"]
    cpu = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    with (
        Server(tmp_path / "0", [*flags, "--process-id=0"], **cpu) as first,
        Server(tmp_path / "1", [*flags, "--process-id=1"], **cpu) as second,
    ):
        first.connect()
        body = {"max_tokens": 48, "temperature": 0, "ignore_eos": True, "stream": True}
        left = first.send(COMPLETIONS, body | {"prompt": "a", "max_tokens": 300, "n": 100})
        left.getresponse().readline()
        sent = [first.send(COMPLETIONS, body | {"prompt": x["prompt"]}) for x in CASES[:2]]
        responses = [connection.getresponse() for connection in sent]
        for server in (first, second):
            server.process.send_signal(signal.SIGTERM)
        eventually(lambda: not accepts_connections(first.port))
        left.close()  # The two others have waited behind it until now.
        for response, case in zip(responses, CASES[:2], strict=True):
            chunks = map(json.loads, events(response.read())[:-1])
            assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == case["greedy_text"]
        assert [x.process.wait(60) for x in (first, second)] == [0, 0], second.log.read_text()
        assert "serving at" not in second.log.read_text()


def accepts_connections(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0

"""A request's grammar harms no other request."""

import json
import select

import psutil
import pytest

from tests.entrypoints.server.process import COMPLETIONS, events
from tests.sampling.test_grammar_limits import AMBIGUOUS, MANY_RUNS, chain


def body(stream=False, **form):
    return {"prompt": "a", "max_tokens": 200, "stream": stream, "structured_outputs": form or None}


def text_of(server, **form):
    status, reply = server.fetch(COMPLETIONS, body(**form) | {"max_tokens": 5})
    assert status == 200, reply
    return json.loads(reply)["choices"][0]["text"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_grammar_that_crashes_its_compiler_is_refused(server, stream):
    status, reply = server.fetch(COMPLETIONS, body(stream, json=chain(10_000)))
    assert status == 400 and b"nests too deeply" in reply
    assert text_of(server, choice=["yes"]) == "yes"


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_whose_mask_is_past_its_budget_fails_alone(server, stream):
    alone = text_of(server)
    costly = server.send(COMPLETIONS, body(stream, grammar=AMBIGUOUS) | {"ignore_eos": True})
    assert text_of(server) == alone
    with costly.getresponse() as response:
        reply = response.read()
    costly.close()
    error = json.loads(events(reply)[-2] if stream else reply)["error"]
    assert response.status == (200 if stream else 400)
    assert error["type"] == "invalid_request_error" and "budget" in error["message"]
    server.wait_until_idle()


def test_costly_grammars_hold_up_no_other_request_and_stop_with_their_clients(server):
    process = psutil.Process(server.process.pid)

    def seconds_of_ended_children():
        return process.cpu_times().children_user + process.cpu_times().children_system

    # More than there are threads for other requests. Each takes over a second, in a new child.
    costly = [server.send(COMPLETIONS, body(grammar=f'{MANY_RUNS} | "{i}"')) for i in range(12)]
    assert text_of(server) and text_of(server, choice=["no"]) == "no"
    answered, _, _ = select.select([connection.sock for connection in costly], [], [], 0)
    assert len(answered) < 4
    before = seconds_of_ended_children()
    for connection in costly:
        connection.close()
    # This one takes its turn after any of them that is left.
    assert set(text_of(server, regex="(z)" * 3000)) == {"z"}
    assert seconds_of_ended_children() - before < 5

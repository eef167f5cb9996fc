"""`dsa-jax serve`, with a model that some words in a prompt can direct.

A tiny model never reasons or calls a tool, and a real fault cannot be ordered. So:

| In the prompt | Effect |
|---|---|
| `SAY[text]END` | The output is the last such text and then EOS, whatever the model computes |
| `HOLD` | After its third token, the engine stands still until the request is aborted |
| `FAULT` | The step that would give its third token raises |

A request with the header `x-middleware` passes through Starlette's `BaseHTTPMiddleware`.
"""

import re
import time
from unittest import mock

from starlette.middleware.base import BaseHTTPMiddleware

from dsa_jax.engine.cost import CostModel
from dsa_jax.engine.engine import Engine
from dsa_jax.engine.processor import Processor
from dsa_jax.engine.sequence import Sequence
from dsa_jax.entrypoints import cli
from dsa_jax.entrypoints.server import completions, run

make_request, append, step, build_app = (
    Processor.make_request,
    Sequence.append,
    Engine.step,
    run.build_app,
)


def directed_request(processor, *arguments, **keywords):
    request, tokenizer = make_request(processor, *arguments, **keywords), processor.tokenizer
    prompt = tokenizer.decode(request.prompt_token_ids)
    said = re.search(r".*SAY\[(.*)\]END", prompt, re.DOTALL)
    for sequence in request.sequences:
        sequence.script = said and iter([*tokenizer.encode(said[1]), min(processor.eos_ids)])
        sequence.holds, sequence.faults = "HOLD" in prompt, "FAULT" in prompt
    return request


def num_generated(sequence):
    return len(sequence.token_ids) - sequence.prompt_len


def directed_append(sequence, token, *rest):
    if sequence.faults and num_generated(sequence) == 2:
        raise ArithmeticError("a staged fault")
    append(sequence, next(sequence.script) if sequence.script else token, *rest)


def directed_step(engine):
    if any(sequence.holds and num_generated(sequence) >= 3 for sequence in engine._live):
        time.sleep(0.01)
        return []
    if any(sequence.holds or sequence.faults for sequence in engine._live):
        # A burst of steps would run past the third token.
        with mock.patch.object(CostModel, "burst_steps", return_value=1):
            return step(engine)
    return step(engine)


def app_with_middleware(*arguments):
    app = build_app(*arguments)
    wrapped = BaseHTTPMiddleware(app, lambda request, call_next: call_next(request))

    async def choose(scope, receive, send):
        await (wrapped if b"x-middleware" in dict(scope["headers"]) else app)(scope, receive, send)

    return choose


if __name__ == "__main__":
    Processor.make_request, Sequence.append = directed_request, directed_append
    Engine.step, run.build_app = directed_step, app_with_middleware
    completions.KEEP_ALIVE_SECONDS = 0.05
    cli.main()

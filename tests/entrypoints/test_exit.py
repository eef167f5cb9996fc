"""The host runs a step ahead, so a program can end while the device still works."""

import pytest

from tests.support import run_python

SCRIPT = """
import signal
import time

import jax
import jax.numpy as jnp

from dsa_jax.engine import executor
from tests.support import greedy, small_llm, token_ids

@jax.jit
def delay(seats):
    spun = jax.lax.fori_loop(0, 10**7, lambda _, x: jnp.cos(x), jnp.float32(seats[0].sum()))
    return seats + (spun > 2)

def slow_launch(runner, step, launch=executor.launch):
    runner.seats = delay(runner.seats)
    return launch(runner, step)

class Linger:
    # Holds Python in its shutdown until the step has ended.
    def __del__(self, sleep=time.sleep):
        sleep(2)

llm = small_llm()
[tokens] = token_ids(llm.generate("def ", greedy(3)))
executor.launch, time.linger = slow_launch, Linger()
{ending}
print("done")
"""
STOP = "llm.generate('def ', greedy(stop_token_ids=tokens[-1:]))"
CTRL_C = """
def interrupted(*arguments, read=llm._engine._read):
    signal.setitimer(signal.ITIMER_REAL, 0.02)
    read(*arguments)

llm._engine._read = interrupted
signal.signal(signal.SIGALRM, signal.default_int_handler)
try:
    llm.generate("def ", greedy())
    raise SystemExit("not interrupted")
except KeyboardInterrupt:
    signal.setitimer(signal.ITIMER_REAL, 0)
"""
ENDINGS = {
    "stop token": STOP,
    "dropped llm": STOP + "; del llm",
    "open stream": "stream = llm.stream('def ', greedy()); next(stream)",
    "ctrl-c": CTRL_C,
}


@pytest.mark.slow
@pytest.mark.parametrize("ending", ENDINGS)
def test_a_program_exits_cleanly_with_a_step_in_flight(ending):
    # A GPU would launch a kernel for each turn of the delay's loop.
    script, cpu = SCRIPT.format(ending=ENDINGS[ending]), {"JAX_PLATFORMS": "cpu"}
    assert run_python("-c", script, env=cpu) == "done\n"

import pickle
import shutil
import sys

import pytest

from dsa_jax.text import sandbox

MESSAGES = [{"role": "user", "content": "Hi"}]


def test_an_interrupt_or_a_crash_costs_only_its_own_request(monkeypatch):
    def send_and_interrupt(request, pipe):
        pipe.write(pickle.dumps(request))
        pipe.flush()
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(pickle, "dump", send_and_interrupt)
        with pytest.raises(KeyboardInterrupt):
            sandbox.render("first", MESSAGES, {})
    with monkeypatch.context() as patch:
        patch.setattr(sys, "executable", shutil.which("false"))
        # A child that fails by itself is a bug, and not the template's fault.
        with pytest.raises(RuntimeError, match="ended with status 1"):
            sandbox.render("crash", MESSAGES, {})
    assert sandbox.render("second", MESSAGES, {}) == "second"

"""Compiling ahead, with a pretend compiler and a real engine."""

import weakref

import pytest

from dsa_jax.runtime.buckets import buckets_of
from dsa_jax.runtime.compile_queue import CompileQueue
from tests.support import assert_reproduces, expected, small_llm


class Compiler:
    def __init__(self, lowered, on_lowering=lambda key: None):
        self.lowered, self.on_lowering = lowered, on_lowering
        self.queue = CompileQueue(self.lower)

    def lower(self, key):
        self.lowered.append(key)
        self.on_lowering(key)
        return lambda: 10 // key


def settle(queue):
    """Waits until the background has done all that it may."""
    queue._lowerer.submit(lambda: None).result()


def test_the_queue_works_ahead_only_in_spare_time_and_from_the_latest_request():
    compiler = Compiler(lowered := [])
    compiler.queue.add_ahead([1, 2, 3], soon=False)
    compiler.queue.add_ahead([5, 2], soon=False)
    settle(compiler.queue)
    assert lowered == []
    compiler.queue.set_spare_time(True)
    settle(compiler.queue)
    assert lowered == [5, 2, 1, 3]
    assert dict(compiler.queue.compile([2, 4])) == {2: 5, 4: 2}
    assert lowered == [5, 2, 1, 3, 4]


def test_the_queue_stops_when_spare_time_ends():
    compiler = Compiler(lowered := [], lambda _: compiler.queue.set_spare_time(False))
    compiler.queue.add_ahead([1, 2], soon=False)
    compiler.queue.set_spare_time(True)
    settle(compiler.queue)
    assert lowered == [1]


def test_the_queue_stops_when_it_is_closed():
    compiler = Compiler(lowered := [], lambda _: compiler.queue.close())
    compiler.queue.add_ahead([1, 2], soon=False)
    compiler.queue.set_spare_time(True)
    settle(compiler.queue)
    assert lowered == [1]


def test_a_failure_in_the_background_reaches_only_the_caller_that_needs_the_program():
    compiler = Compiler(lowered := [])
    compiler.queue.add_ahead([0, 1], soon=False)
    compiler.queue.set_spare_time(True)
    settle(compiler.queue)
    assert dict(compiler.queue.compile([1])) == {1: 10}
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            dict(compiler.queue.compile([0]))
    assert lowered == [0, 1, 0]


def test_an_idle_engine_compiles_its_likely_programs_and_can_still_be_dropped():
    llm = small_llm(background_compilation=True)
    programs, config = llm._engine.runner.programs, llm._engine.config
    settle(queue := programs.queue)
    ahead = {bucket for bucket in buckets_of(config.limits) if not bucket.extras}
    assert len(ahead) >= 2 and set(queue._futures) >= ahead
    assert_reproduces(llm, expected("nano")[:3])
    alive = weakref.ref(programs)
    del llm, programs
    assert queue._lower is None
    settle(queue)
    queue._compilers.shutdown()
    assert alive() is None


def test_what_is_needed_soon_does_not_wait_for_spare_time():
    compiler = Compiler(lowered := [])
    compiler.queue.add_ahead([1], soon=False)
    compiler.queue.add_ahead([2, 5], soon=True)
    settle(compiler.queue)
    assert lowered == [2, 5]

"""Compiling ahead, with a pretend compiler and a real engine, and keeping the programs."""

import shutil
import weakref

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

from dsa_jax.runtime import program_store
from dsa_jax.runtime.buckets import buckets_of
from dsa_jax.runtime.compile_queue import CompileQueue
from dsa_jax.runtime.programs import Programs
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


def test_it_works_ahead_only_in_spare_time_and_from_the_latest_request():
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


def test_it_stops_when_spare_time_ends():
    compiler = Compiler(lowered := [], lambda _: compiler.queue.set_spare_time(False))
    compiler.queue.add_ahead([1, 2], soon=False)
    compiler.queue.set_spare_time(True)
    settle(compiler.queue)
    assert lowered == [1]


def test_it_stops_when_it_is_closed():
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


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    """No program is in memory or on disk. A CPU cannot save one that JAX's cache has loaded."""
    monkeypatch.setattr(program_store, "PLATFORMS", ("cpu", "gpu"))
    shared = jax.config.jax_compilation_cache_dir
    jax.clear_caches()
    compilation_cache.set_cache_dir(str(tmp_path))
    compilation_cache.reset_cache()
    yield tmp_path
    compilation_cache.set_cache_dir(shared)
    compilation_cache.reset_cache()


def test_kept_programs_are_not_traced_again_unless_they_are_damaged(monkeypatch, empty_cache):
    traced, trace = [], Programs.trace
    monkeypatch.setattr(Programs, "trace", lambda self, key: traced.append(key) or trace(self, key))

    def count_traces(**options):
        traced.clear()
        assert_reproduces(small_llm(**options), expected("nano")[:1], tokens=4)
        return len(traced)

    assert (programs := count_traces()) >= 3
    assert count_traces() == 0
    damaged = next((empty_cache / "programs").iterdir())
    damaged.write_bytes(damaged.read_bytes()[:1000])
    with pytest.warns(UserWarning, match="does not load, so it is compiled again"):
        assert count_traces() == 1
    assert count_traces(num_pages=25) == programs


@pytest.mark.gpu
def test_a_program_from_the_cache_of_jax_can_be_kept(empty_cache):
    """A new release finds none of the old one's programs, while JAX's own cache may."""
    assert_reproduces(small_llm(), expected("nano")[:1], tokens=4)
    shutil.rmtree(empty_cache / "programs")
    for _ in ("keeps them", "loads them"):
        jax.clear_caches()
        assert_reproduces(small_llm(), expected("nano")[:1], tokens=4)

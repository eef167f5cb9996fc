"""Compiling ahead, with a pretend compiler and a real engine."""

import contextlib
import threading
import weakref

import jax
import pytest

from dsa_jax.pallas_kernels.common.dispatch import assumed_card
from dsa_jax.runtime import compile_queue
from dsa_jax.runtime.buckets import Bucket, buckets_of
from dsa_jax.runtime.compile_queue import CompileQueue
from dsa_jax.runtime.programs import Programs, _exporter
from tests.cards import H100, native
from tests.support import (
    DATA,
    SMALL,
    abstract_programs,
    assert_reproduces,
    expected,
    greedy,
    output_logprobs,
    small_llm,
)


class Compiler:
    """Its one child lowers nothing until `go` is set, and cannot lower 7."""

    def __init__(self):
        self.here, self.in_child, self.go = [], [], threading.Event()
        self.queue = CompileQueue(lambda key: self.lower(key, self.here), self.child)

    def lower(self, key, log):
        log.append(key)
        if key == 7 and log is self.in_child:
            raise EOFError
        return lambda: 70 // key

    @contextlib.contextmanager
    def child(self):
        self.go.wait()
        yield lambda key: self.lower(key, self.in_child)

    def settle(self):
        threads = list(self.queue._threads)
        self.go.set()
        for thread in threads:
            thread.join()


@pytest.fixture
def compiler(monkeypatch):
    monkeypatch.setattr(compile_queue, "_CHILDREN", 1)
    return Compiler()


def test_a_child_takes_the_latest_keys_first_and_no_caller_waits_for_it_to_start(compiler):
    compiler.queue.add_ahead([1, 2, 10])
    compiler.queue.add_ahead([5, 2])
    assert dict(compiler.queue.compile([1])) == {1: 70}
    compiler.settle()
    assert dict(compiler.queue.compile([2, 35])) == {2: 35, 35: 2}
    assert (compiler.here, compiler.in_child) == ([1, 35], [5, 2, 10])


def test_a_closed_queue_lowers_nothing_more(compiler):
    compiler.queue.add_ahead([1, 2])
    compiler.queue.close()
    compiler.settle()
    assert compiler.in_child == []


def test_a_compilers_failure_reaches_only_the_caller_that_needs_the_program(compiler):
    compiler.queue.add_ahead([0, 1])
    compiler.settle()
    assert dict(compiler.queue.compile([1])) == {1: 70}
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            dict(compiler.queue.compile([0]))
    assert (compiler.here, compiler.in_child) == ([0], [0, 1])


def test_a_childs_death_costs_a_warning_and_no_program(compiler):
    compiler.queue.add_ahead([7, 2])
    with pytest.warns(UserWarning, match="compile only when a step needs them: EOFError"):
        compiler.settle()
    assert dict(compiler.queue.compile([7, 2])) == {7: 10, 2: 35}
    assert sorted(compiler.here) == [2, 7]


@pytest.mark.filterwarnings("error::UserWarning")
def test_no_step_waits_for_a_dead_child_when_warnings_are_errors(compiler, monkeypatch):
    raised = []
    monkeypatch.setattr(threading, "excepthook", raised.append)
    compiler.queue.add_ahead([7])
    compiler.settle()
    assert compiler.queue.start(7).result(timeout=60) == 10
    assert [x.exc_type for x in raised] == [UserWarning]


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_childs_programs_give_the_expected_tokens_and_the_engine_can_be_dropped(
    devices, monkeypatch
):
    mesh = {"tp": len(devices(min(2, jax.device_count())))}
    here, lower = [], Programs._lower
    monkeypatch.setattr(Programs, "_lower", lambda self, key: here.append(key) or lower(self, key))
    llm = small_llm(DATA / "hybrid", background_compilation=True, mesh=mesh)
    programs, queue = llm._engine.runner.programs, llm._engine.runner.programs.queue
    for thread in list(queue._threads):
        thread.join()
    assert_reproduces(llm, expected("hybrid")[:3])
    steps_here, steps = ([x for x in y if isinstance(x, Bucket)] for y in (here, programs.compiled))
    assert len(steps_here) == 1 < len(steps)
    alive = weakref.ref(programs)
    del llm, programs
    for thread in list(queue._threads):  # A request may have started a child, for its sampler.
        thread.join()
    queue._compilers.shutdown()
    assert alive() is None


@pytest.mark.slow
def test_a_program_for_an_h100_is_exported_without_one():
    with assumed_card(H100):
        programs, config = abstract_programs(DATA / "hybrid-moe", **SMALL | {"dtype": "bfloat16"})
    portable = programs.export(buckets_of(config.limits)[0], H100)
    assert portable.donated == (1, 2) and b"mosaic_gpu" in portable.module


def exporter(*arguments):
    """To find this, a child imports `tests`, which adapts an older Triton."""
    return _exporter(*arguments)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("kernels", ["mosaic", "triton"])
def test_a_childs_kernels_give_the_bits_of_those_lowered_here(kernels, monkeypatch):
    def logprobs(in_background):
        options = {"implementation": native(kernels), "background_compilation": in_background}
        llm = small_llm(DATA / "hybrid", dtype="bfloat16", max_num_seqs=1, **options)
        for thread in list(llm._engine.runner.programs.queue._threads):
            thread.join()
        [result] = llm.generate(expected("hybrid")[0]["prompt"], greedy(8, logprobs=0))
        return output_logprobs(result.outputs[0])

    monkeypatch.setattr(Programs, "all_keys", [])  # Only the programs of short requests.
    monkeypatch.setattr("dsa_jax.runtime.programs._exporter", exporter)
    assert logprobs(True) == logprobs(False)

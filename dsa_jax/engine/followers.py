"""Keeps several processes in step when only process 0 gets requests.

Every process must add and abort the same requests between the same two steps. So process 0
broadcasts its changes, all take a fixed number of steps, and that repeats.
"""

import itertools
import pickle
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from dsa_jax.engine.engine import Engine
from dsa_jax.engine.request import Request
from dsa_jax.sampling.settings import Stream
from dsa_jax.sampling_params import SamplingParams
from dsa_jax.sharding import hosts

# A broadcast waits for the device, which costs the host its lead of one step.
STEPS_PER_BROADCAST = 4
# Followers wait inside a collective, which times out unless an idle leader speaks now and then.
IDLE_SECONDS = 1.0


class _NewRequest(NamedTuple):
    prompt_token_ids: list[int]
    params: SamplingParams
    streams: list[Stream]  # So that requests without a seed draw the same tokens everywhere.


class _Changes(NamedTuple):
    """Requests go by numbers that process 0 gives them."""

    added: dict[int, _NewRequest]
    aborted: list[int]


class Leader:
    """Process 0's side."""

    def __init__(self) -> None:
        self._numbers: dict[Request, int] = {}
        self._counter = itertools.count()

    def announce(self, added: Iterable[Request], aborted: Sequence[Request]) -> None:
        """Tells of the changes that come before the next `STEPS_PER_BROADCAST` steps."""
        self._numbers = {request: i for request, i in self._numbers.items() if not request.finished}
        new = {}
        for request in added:
            self._numbers[request] = number = next(self._counter)
            streams = [sequence.stream for sequence in request.sequences]
            new[number] = _NewRequest(request.prompt_token_ids, request.params, streams)
        gone = [self._numbers.pop(request) for request in aborted if request in self._numbers]
        hosts.from_first(pickle.dumps(_Changes(new, gone)))

    def dismiss(self) -> None:
        """Makes `follow` return in the other processes."""
        hosts.from_first(b"")


def follow(engine: Engine) -> None:
    """Repeats the steps of process 0 until it dismisses this process."""
    engine.interleaves = True  # As `EngineThread` has it in process 0.
    requests: dict[int, Request] = {}
    # Only process 0 of this same job writes these pickles, from values that it has checked.
    while message := hosts.from_first(b""):
        changes: _Changes = pickle.loads(message)
        for number, new in changes.added.items():
            request = engine.processor.make_request(new.prompt_token_ids, new.params, clip=True)
            for sequence, stream in zip(request.sequences, new.streams, strict=True):
                sequence.stream = stream
            engine.add_request(request)
            requests[number] = request
        if changes.aborted:
            engine.abort(*(requests.pop(number) for number in changes.aborted))
        for _ in range(STEPS_PER_BROADCAST):
            if engine.has_unfinished_requests:
                engine.step()
        requests = {number: request for number, request in requests.items() if not request.finished}

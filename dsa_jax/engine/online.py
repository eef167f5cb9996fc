"""Steps an engine in a thread of its own, for callers on an event loop.

Only that thread touches the engine. Callers put jobs in its inbox, and it hands back the newest
results of each. A caller that reads slowly skips some, so nothing piles up for it.
"""

import asyncio
import atexit
import collections
import contextlib
import functools
import itertools
import logging
import operator
import queue
import threading
import time
from collections.abc import AsyncGenerator, Iterable, Sequence

from dsa_jax.engine import followers
from dsa_jax.engine.engine import Engine
from dsa_jax.engine.request import Request
from dsa_jax.engine.sequence import NO_SEAT
from dsa_jax.outputs import RequestOutput
from dsa_jax.sampling_params import SamplingParams
from dsa_jax.sharding import hosts, watch

logger = logging.getLogger(__name__)

# The callers share the GIL with the engine, and each result that they handle delays its next step.
# Past this rate, growing results take turns, and each brings several tokens.
UPDATES_PER_SECOND = 4000
_BUG_STATUS = 70  # With several processes, all exit with it when the engine dies.


class EngineError(RuntimeError):
    """The engine failed a job, or has stopped."""


class Job:
    """Requests that one caller waits for. Make it on the event loop that will read it.

    Attributes:
        streams: Whether it wants results as they grow, or only the first and the last.
        results: The newest of each request. None before its first token.
        error: Why the engine gave it up, if it did.
    """

    def __init__(self, streams: bool) -> None:
        self.streams = streams
        self.requests: Sequence[Request] = ()
        self.results: list[RequestOutput | None] = []
        self.error: str | None = None
        self.is_added = self.is_aborted = False
        self.loop, self.changed = asyncio.get_running_loop(), asyncio.Event()


class EngineThread:
    """Runs jobs until `stop`. With several processes, the others call `followers.follow`.

    Attributes:
        load: How full the engine was after its last step.
        stop_reason: Why it takes no more jobs. None while it does.
    """

    def __init__(self, engine: Engine) -> None:
        engine.interleaves = True
        self.engine, self.load = engine, engine.load
        self.stop_reason: str | None = None
        self._inbox: queue.SimpleQueue[Job | None] = queue.SimpleQueue()  # None only wakes it.
        self._places: dict[Request, tuple[Job, int]] = {}  # Of the unfinished requests.
        self._grown: dict[Request, None] = {}  # Those whose new tokens wait for their turn.
        self._allowance, self._allowance_time = 0.0, time.monotonic()
        self._leader = followers.Leader() if hosts.joined() else None
        self._thread = threading.Thread(target=self._run, name="dsa-jax engine", daemon=True)
        self._thread.start()
        atexit.register(self.stop)  # A thread that is inside JAX at shutdown aborts the process.

    async def results(
        self, job: Job, requests: Sequence[Request]
    ) -> AsyncGenerator[list[RequestOutput | None]]:
        """Runs the requests, and yields their results as they grow. Closing it aborts them."""
        job.requests, job.results = requests, [None] * len(requests)
        finished, results = False, list(job.results)
        self._inbox.put(job)
        # Checked after `put`, since the thread empties its inbox a last time as it stops.
        if self.stop_reason is not None:
            self._drain_inbox()
        try:
            while not finished:
                await job.changed.wait()
                job.changed.clear()
                if job.error is not None:
                    raise EngineError(job.error)
                if all(map(operator.is_, results, job.results)):  # It was woken twice for these.
                    continue
                results = list(job.results)
                finished = all(result is not None and result.finished for result in results)
                yield results
        finally:
            if not finished:
                self.abort(job)

    def abort(self, job: Job) -> None:
        """Frees a job's pages before the next step. Its last results say "abort"."""
        job.is_aborted = True
        if job.requests and self.stop_reason is None:
            self._inbox.put(job)

    def stop(self, wait: bool = True) -> None:
        """Fails the unfinished jobs, and ends the thread after its present step."""
        self.stop_reason = self.stop_reason or "the engine was shut down"
        self._inbox.put(None)
        if wait and threading.current_thread() is not self._thread:
            self._thread.join()
            atexit.unregister(self.stop)

    # The rest runs in the engine's thread.

    def _run(self) -> None:
        try:
            while self.stop_reason is None:
                try:
                    self._apply_changes()
                    for _ in range(followers.STEPS_PER_BROADCAST if self._leader else 1):
                        self._step()
                except Exception as error:
                    if self._leader:  # The other processes are no longer in step with this one.
                        raise
                    logger.exception("a step of the engine failed, and so did its requests")
                    self._recover(f"a step of the engine failed: {error!r}")
            if self._leader:
                self._leader.dismiss()
        except Exception as error:
            self.stop_reason = f"the engine has died: {error!r}"
            show = functools.partial(logger.error, "the engine has died", exc_info=error)
            watch.report_failure(self.stop_reason, _BUG_STATUS, show)
        finally:
            self.stop_reason = self.stop_reason or "the engine has died"
            self._fail({job for job, _ in self._places.values()}, self.stop_reason)
            self._drain_inbox()

    def _apply_changes(self) -> None:
        """Adds and aborts what the inbox holds. An idle engine waits here."""
        jobs = self._take_inbox(wait=not self._places)
        added, aborted = list[Request](), list[Request]()
        for job in jobs:
            if not job.is_added:
                job.is_added = True
                self._places |= {request: (job, i) for i, request in enumerate(job.requests)}
                added += job.requests
            if job.is_aborted:
                aborted += [request for request in job.requests if request in self._places]
        if self._leader:
            self._leader.announce(added, aborted)
        for request in added:
            self.engine.add_request(request)
        if aborted:
            self.engine.abort(*aborted)
            for request in aborted:
                for sequence in request.sequences:
                    sequence.abort()
        if jobs:  # Even with none aborted, since this also updates `load`.
            self._publish(aborted)

    def _take_inbox(self, wait: bool) -> list[Job]:
        items = []
        with contextlib.suppress(queue.Empty):
            items.append(self._inbox.get(wait, followers.IDLE_SECONDS if self._leader else None))
            while True:
                items.append(self._inbox.get_nowait())
        return [job for job in dict.fromkeys(items) if job is not None]

    def _step(self) -> None:
        if self.engine.has_unfinished_requests:
            self._publish(self.engine.step())

    def _publish(self, requests: Iterable[Request]) -> None:
        """Hands on the results of updated requests. A first, last or failed one never waits."""
        self.load, due = self.engine.load, []
        for request in filter(self._places.__contains__, requests):
            job, i = self._places[request]
            if job.results[i] is None or request.finished or request.error:
                self._grown.pop(request, None)
                due.append(request)
            elif job.streams:
                self._grown[request] = None
        changed = []
        try:
            for request in due + self._take_turns():
                job, i = self._places[request]
                job.results[i] = request.output()
                changed.append(job)
                if request.finished:
                    del self._places[request]
        finally:
            self._wake(changed)

    def _take_turns(self) -> list[Request]:
        """The grown requests that have waited longest, as many as `UPDATES_PER_SECOND` allows."""
        now = time.monotonic()
        earned = (now - self._allowance_time) * UPDATES_PER_SECOND
        allowance = min(self._allowance + earned, len(self._places))
        chosen = list(itertools.islice(self._grown, int(allowance)))
        for request in chosen:
            del self._grown[request]
        self._allowance, self._allowance_time = allowance - len(chosen), now
        return chosen

    def _recover(self, error: str) -> None:
        """Fails the jobs that had started, and goes on with the others if the engine still works.

        A trial request tells a passing fault from a broken device. If it fails too, this raises.
        """
        engine, places = self.engine, self._places
        started = {job for request, (job, _) in places.items() if _has_started(request)}
        # If none had started, the fault may lie in any of them, and must not come back for ever.
        failed = started or {job for job, _ in places.values()}
        engine.abort(*places)
        trial = SamplingParams(temperature=0, max_tokens=1)
        engine.add_request(engine.processor.make_request([0], trial))
        while engine.has_unfinished_requests:
            engine.step()
        self.load = engine.load
        self._fail(failed, error)
        for request in self._places:
            engine.add_request(request)

    def _drain_inbox(self) -> None:
        """Fails the jobs that came too late. Once `stop_reason` is set, any thread may call it."""
        late = self._take_inbox(wait=False)
        for job in late:
            job.error = self.stop_reason
        self._wake(late)
        self._inbox.put(None)  # In place of one that it may have taken from the engine's thread.

    def _fail(self, jobs: set[Job], error: str) -> None:
        for job in jobs:
            job.error = error
        self._places = {request: at for request, at in self._places.items() if at[0] not in jobs}
        self._grown = {request: None for request in self._grown if request in self._places}
        self._wake(jobs)

    def _wake(self, jobs: Iterable[Job]) -> None:
        """One call into each event loop, however many jobs have news."""
        events = collections.defaultdict(list)
        for job in jobs:
            if not job.changed.is_set():
                events[job.loop].append(job)
        for loop, own in events.items():
            try:
                loop.call_soon_threadsafe(_set_changed, own)
            except RuntimeError:  # The loop is closed, so nobody waits for these.
                for job in own:
                    self.abort(job)


def _set_changed(jobs: list[Job]) -> None:
    for job in jobs:
        job.changed.set()


def _has_started(request: Request) -> bool:
    return any(
        sequence.seat != NO_SEAT or sequence.finished or sequence.length > sequence.prompt_len
        for sequence in request.sequences
    )

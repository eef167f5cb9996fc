"""Feeds the engine from the input, and writes each result as it finishes.

With several processes, all read the input and run the same steps. Process 0 alone has the output.
"""

import contextlib
import dataclasses
import functools
import hashlib
import json
import time
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any

from dsa_jax.engine.builder import build_engine
from dsa_jax.engine.engine import Engine
from dsa_jax.entrypoints.batch import openai_format
from dsa_jax.entrypoints.batch.journal import Done, Journal
from dsa_jax.entrypoints.batch.lines import Input, SeenIds, parse_line
from dsa_jax.entrypoints.batch.openai_format import Defaults, Job
from dsa_jax.entrypoints.batch.settings import Settings
from dsa_jax.errors import RefusalError
from dsa_jax.sharding import hosts

# Takes a line's number, and what makes its row from the row's id.
type Write = Callable[[int, Callable[[str], dict[str, Any]]], None]


@dataclasses.dataclass
class Summary:
    requests: int
    earlier: int  # Done by earlier runs.
    failed: int = 0  # In this run or an earlier one.
    tokens: int = 0
    seconds: float = 0.0

    def __str__(self) -> str:
        failed = (
            f'{self.failed:,} failed (see each row\'s "error")' if self.failed else "none failed"
        )
        earlier = f", {self.earlier:,} from earlier runs" if self.earlier else ""
        rate = f" at {self.tokens / self.seconds:,.0f} tokens/s" if self.tokens else ""
        tokens = f"{self.tokens:,} tokens generated{rate}"
        return f"{self.requests:,} requests{earlier}: {failed}. {tokens}."


def run_batch(settings: Settings, input_path: Path, output: Path) -> Summary:
    source, model = Input(input_path), str(settings.engine.model)
    hosts.require_same("input or defaults", repr((source.digest, settings.defaults)).encode())
    with contextlib.ExitStack() as stack:
        # Before the model loads, so that a wrong file is refused at once.
        journal = hosts.on_first(lambda: Journal(output, source))
        if journal is not None:
            stack.callback(journal.close)
        engine = build_engine(settings.engine)
        identity = _identity(engine, settings.defaults)
        hosts.on_first(lambda: journal.claim(identity) if journal else None)
        done = Done(hosts.from_first(bytes(journal.done if journal else source.last_line // 8 + 1)))
        summary = Summary(source.requests, int.from_bytes(done).bit_count())
        finished, start = summary.earlier, time.perf_counter()
        report = stack.enter_context(engine.progress.requests(source.requests, finished))

        def write(line: int, row: Callable[[str], dict[str, Any]]) -> None:
            nonlocal finished
            finished += 1
            if journal is not None:
                journal.write(line, row(journal.row_id(line)))

        jobs = _jobs(source, done, engine, settings.defaults, write)
        for ended in _drive(engine, stack.enter_context(contextlib.closing(jobs))):
            for job in ended:
                write(job.line, lambda row_id: openai_format.result_row(row_id, job, model))  # noqa: B023
            summary.tokens = engine.stats.tokens
            summary.seconds = time.perf_counter() - start - engine.compile_seconds
            report(finished, summary.tokens / summary.seconds)
        summary.failed = hosts.from_all(journal.failed if journal else 0)[0]
    return summary


def _identity(engine: Engine, defaults: Defaults) -> str:
    """All that decides a line's result, but not the mesh, the draft or the sizes.

    Output files rely on this recipe: a new setting may join it only where it is not the default.
    """
    options, sparse = engine.config, engine.config.sparse
    rope = options.model.attention.rope
    parts = [
        engine.loaded.legacy_fingerprint,
        options.dtype.name,
        rope.theta,
        rope.factor,
        rope.original_positions,
        *defaults,
    ]
    if sparse is not None:
        parts += [sparse.top_k, sparse.candidate_blocks, sparse.compress_ratio, sparse.roles]
        parts += [sparse.query_tile, sparse.tile_tokens, sparse.dense_length]
    # A temperature of 0 in a file is the 0.0 of a flag.
    plain = json.loads(json.dumps(parts, default=str), parse_float=lambda x: _number(float(x)))
    return hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()


def _number(x: float) -> float:
    return int(x) if x.is_integer() else x


def _jobs(
    source: Input, done: Done, engine: Engine, defaults: Defaults, write: Write
) -> Generator[Job]:
    """The lines still to run. One that cannot is answered here."""
    with contextlib.closing(SeenIds()) as seen:
        for number, text in source:
            source.check_unchanged()
            custom_id, job = None, None
            try:
                line = parse_line(text)
                name = openai_format.custom_id(line, number)
                if (first := seen.first_line(name, number)) != number:
                    raise RefusalError(f"custom_id {name!r} is already on line {first}")
                custom_id = name
                if not done.has(number):
                    # So that a line's text does not depend on when its run was stopped.
                    seed = int(
                        hashlib.sha256(f"{source.digest}{number}".encode()).hexdigest()[:16], 16
                    )
                    job = openai_format.build_job(line, number, engine.processor, defaults, seed)
            except RefusalError as error:
                if not done.has(number):
                    message = f"line {number}: {error}"
                    write(
                        number,
                        functools.partial(
                            openai_format.error_row,
                            custom_id=custom_id,
                            status=400,
                            message=message,
                        ),
                    )
            except OSError as error:
                raise RefusalError(str(error)) from None
            if job is not None:
                yield job


def _drive(engine: Engine, jobs: Iterator[Job]) -> Iterator[list[Job]]:
    """Yields what each step finished. The engine holds twice what it can run, and no more."""
    limits = engine.config.limits
    active: list[Job] = []
    room = 2 * limits.mesh.dp * limits.max_num_seqs
    while True:
        while room > 0 and (job := next(jobs, None)):
            for request in job.requests:
                engine.add_request(request)
            active.append(job)
            room -= len(job.sequences)
        if not active:
            return
        engine.step()
        ended: list[Job] = []
        running, active = active, []
        for job in running:
            (ended if all(s.finish_reason for s in job.sequences) else active).append(job)
        room += sum(len(job.sequences) for job in ended)
        yield ended

"""`dsa-jax generate`."""

import dataclasses
import itertools
import json
import os
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from dsa_jax.common.files import decode_text, read_text
from dsa_jax.entrypoints.cli.flags import (
    MODEL,
    EngineFlags,
    HostFlags,
    SamplingFlags,
    flag,
    parse_json,
    with_flag_groups,
)
from dsa_jax.errors import RefusalError
from dsa_jax.sampling_params import SamplingParams


@with_flag_groups
def generate(
    *,
    prompts: Annotated[list[str] | None, typer.Argument(help="Text to complete.")] = None,
    model: Annotated[str, MODEL],
    prompt_file: Annotated[
        list[Path] | None, flag("A file that is one prompt, or - for stdin. Repeatable.")
    ] = None,
    chat: Annotated[bool, flag("Send each prompt as a user's message.", "--chat")] = False,
    chat_template_kwargs: Annotated[str | None, flag("JSON for the chat template.")] = None,
    stream: Annotated[bool, flag("Print the text as it comes.", "--stream")] = False,
    as_json: Annotated[bool, flag("Print a JSON line for each prompt.", "--json")] = False,
    sampling: SamplingFlags,
    engine: EngineFlags,
    hosts: HostFlags,
    enable_prefix_caching: Annotated[bool, flag("Reuse the pages of common prefixes.")] = True,
    random_weights: Annotated[bool, flag("Load no weights.", "--random-weights")] = False,
    progress: Annotated[bool, flag("Show progress bars.")] = True,
) -> None:
    """Complete prompts: first those given as arguments, then those in files."""
    params = SamplingParams(**dataclasses.asdict(sampling))
    texts = [*(prompts or ()), *map(_read_prompt, prompt_file or ())]
    if not texts or not all(texts):
        raise RefusalError("the prompt is empty: give text as an argument, or use --prompt-file")
    if engine.sparse and (
        plans := [t for t in prompts or () if t.endswith(".json") and os.path.isfile(t)]
    ):
        raise RefusalError(f"--sparse takes no value: use --sparse-plan {plans[0]}")
    if stream and (as_json or len(texts) > 1 or params.n > 1):
        raise RefusalError(
            "--stream prints one text: it takes one prompt, and neither --n nor --json"
        )
    if not as_json and (params.logprobs is not None or params.prompt_logprobs is not None):
        raise RefusalError("logprobs are only printed with --json")
    if chat_template_kwargs is not None and not chat:
        raise RefusalError("--chat-template-kwargs needs --chat")
    template = {"chat_template_kwargs": parse_json("--chat-template-kwargs", chat_template_kwargs)}
    inputs: Any = [[{"role": "user", "content": text}] for text in texts] if chat else texts

    from dsa_jax.entrypoints.llm import LLM

    first_process = hosts.join()
    llm = LLM(
        model,
        enable_prefix_caching=enable_prefix_caching,
        random_weights=random_weights,
        progress=progress,
        **engine.keywords(),
    )
    start = time.perf_counter()
    if stream:
        pieces: Iterable[str] = itertools.chain(llm.stream(inputs[0], params, **template), "\n")
    else:
        results = llm.chat(inputs, params, **template) if chat else llm.generate(inputs, params)
        lines = (json.dumps(dataclasses.asdict(result)) for result in results)
        texts = [output.text for result in results for output in result.outputs]
        pieces = (line + "\n" for line in (lines if as_json else texts))
    for piece in pieces:
        if first_process:
            _write(piece)
    if engine.draft is not None and first_process:
        print(_closing_line(llm._engine, time.perf_counter() - start), file=sys.stderr)
    if errors := [] if stream else [o.error for r in results for o in r.outputs if o.error]:
        print(f"dsa-jax: error: {len(errors)} outputs were cut short: {errors[0]}", file=sys.stderr)
        raise typer.Exit(1)


def _closing_line(engine: Any, seconds: float) -> str:
    totals, seconds = engine.totals, seconds - engine.compile_seconds
    rounds = "no rounds"
    if totals["rounds"]:
        rounds = f"{1 + totals['accepted'] / totals['rounds']:.2f} tokens a round"
    return (
        f"{totals['tokens']:,} tokens: {rounds}, {totals['tokens'] / seconds:,.1f} tokens/s "
        "(with prefill, without compilation)"
    )


def _read_prompt(path: Path) -> str:
    if str(path) == "-":
        return decode_text(sys.stdin.buffer.read(), "standard input")
    return read_text(path)


def _write(text: str) -> None:
    # As UTF-8 whatever the locale, since a model can produce any character.
    sys.stdout.buffer.write(text.encode())
    sys.stdout.buffer.flush()

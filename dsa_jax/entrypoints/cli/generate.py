"""`dsa-jax generate`."""

import dataclasses
import itertools
import json
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dsa_jax.config import EngineConfig
from dsa_jax.entrypoints.cli.flags import (
    MODEL,
    EngineFlags,
    HostFlags,
    SamplingFlags,
    flag,
    json_object,
    with_flag_groups,
)
from dsa_jax.entrypoints.cli.prompts import CHAT, PROMPT_FILE, read_prompts
from dsa_jax.errors import RefusalError
from dsa_jax.sampling_params import SamplingParams

if TYPE_CHECKING:
    from dsa_jax.engine.engine import Engine


@with_flag_groups
def generate(
    *,
    prompts: Annotated[list[str] | None, typer.Argument(help="Text to complete.")] = None,
    model: Annotated[str, MODEL],
    prompt_file: Annotated[list[Path] | None, PROMPT_FILE] = None,
    chat: Annotated[bool, CHAT] = False,
    chat_template_kwargs: Annotated[str | None, flag("JSON for the chat template.")] = None,
    stream: Annotated[bool, flag("Print the text as it comes.", "--stream")] = False,
    as_json: Annotated[bool, flag("Print a JSON line for each prompt.", "--json")] = False,
    sampling: SamplingFlags,
    settings: EngineFlags,
    hosts: HostFlags,
) -> None:
    """Complete prompts: first those given as arguments, then those in files."""
    params = _params(sampling)
    config = EngineConfig(model=model, **settings)
    texts = read_prompts(prompts or [], prompt_file or [], config)
    if stream and (as_json or len(texts) > 1 or params.n > 1):
        raise RefusalError(
            "--stream prints one text: it takes one prompt, and neither --n nor --json"
        )
    if not as_json and (params.logprobs is not None or params.prompt_logprobs is not None):
        raise RefusalError("logprobs are only printed with --json")
    if not as_json and not params.detokenize:
        raise RefusalError("--no-detokenize leaves only token ids, which are printed with --json")
    if chat_template_kwargs is not None and not chat:
        raise RefusalError("--chat-template-kwargs needs --chat")
    template_kwargs = json_object(chat_template_kwargs, "--chat-template-kwargs")

    from dsa_jax.engine import offline
    from dsa_jax.engine.builder import build_engine

    is_first_process = hosts.join()
    engine, inputs = build_engine(config), list[Any](texts)
    params = _params(engine.processor.default_sampling | sampling)
    if chat:
        conversations = ([{"role": "user", "content": text}] for text in texts)
        inputs = [engine.processor.encode_chat(x, template_kwargs) for x in conversations]
    start = time.perf_counter()
    if stream:
        request = engine.processor.make_request(inputs[0], params)
        _write(itertools.chain(offline.stream(engine, request), "\n"), is_first_process)
        results = [request.output()]
    else:
        results = offline.generate(engine, inputs, params)
        lines = [output.text for result in results for output in result.outputs]
        if as_json:
            lines = [json.dumps(dataclasses.asdict(result)) for result in results]
        _write((line + "\n" for line in lines), is_first_process)
    if config.draft is not None and is_first_process:
        print(_draft_summary(engine, time.perf_counter() - start), file=sys.stderr)
    if errors := [x.error for result in results for x in result.outputs if x.error]:
        print(f"dsa-jax: error: {len(errors)} outputs were cut short: {errors[0]}", file=sys.stderr)
        raise typer.Exit(1)


def _params(fields: dict[str, Any]) -> SamplingParams:
    keywords: dict[str, Any] = {"max_tokens": SamplingFlags.MAX_TOKENS, **fields}
    return SamplingParams(**keywords)


def _draft_summary(engine: "Engine", seconds: float) -> str:
    stats, rounds = engine.stats, "no rounds"
    if stats.rounds:
        rounds = f"{1 + stats.accepted / stats.rounds:.2f} tokens a round"
    rate = stats.tokens / (seconds - engine.compile_seconds)
    return (
        f"{stats.tokens:,} tokens: {rounds}, {rate:,.1f} tokens/s "
        "(with prefill, without compilation)"
    )


def _write(pieces: Iterable[str], is_first_process: bool) -> None:
    """Every process must draw a stream's pieces, but only the first prints them."""
    for piece in pieces:
        if is_first_process:
            # As UTF-8 whatever the locale, since a model can produce any character.
            sys.stdout.buffer.write(piece.encode())
            sys.stdout.buffer.flush()

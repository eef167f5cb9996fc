"""`dsa-jax batch`."""

import dataclasses
import sys
from pathlib import Path
from typing import Annotated

import typer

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


@with_flag_groups
def batch(
    *,
    context: typer.Context,
    input_file: Annotated[Path, flag("Requests, as JSONL.", "--input-file", "--input", "-i")],
    output_file: Annotated[
        Path, flag("Results. A run resumes it.", "--output-file", "--output", "-o")
    ],
    config: Annotated[Path | None, flag("A TOML file of settings. Flags override it.")] = None,
    model: Annotated[str | None, MODEL] = None,
    chat_template_kwargs: Annotated[str | None, flag("JSON for the chat template.")] = None,
    sampling: SamplingFlags,
    engine: EngineFlags,
    hosts: HostFlags,
    enable_prefix_caching: Annotated[bool, flag("Reuse the pages of common prefixes.")] = True,
    progress: Annotated[bool, flag("Show progress.")] = True,
) -> None:
    """Answer a file of requests in OpenAI's batch format, each exactly once.

    Sampling flags are defaults for lines that set none. Without --max-tokens, a chat runs to its
    end and a completion to 16 tokens. The exit status is 1 if some lines failed.
    """
    from dsa_jax.entrypoints.batch.openai_format import Defaults
    from dsa_jax.entrypoints.batch.run import run_batch
    from dsa_jax.entrypoints.batch.settings import load_settings

    sources = {name: context.get_parameter_source(name) for name in context.params}
    given = {name for name, source in sources.items() if source and source.name != "DEFAULT"}
    if given & {"logprobs", "prompt_logprobs"}:
        raise RefusalError("logprobs are asked for in a line's body, not by a flag")
    given |= {"sparse"} if "sparse_plan" in given else set()
    keywords = engine.keywords() | {
        "model": model,
        "enable_prefix_caching": enable_prefix_caching,
        "progress": progress,
    }
    variables = parse_json("--chat-template-kwargs", chat_template_kwargs)
    if not isinstance(variables, dict | None):
        raise RefusalError("--chat-template-kwargs must be a JSON object")
    keywords, params = (
        {n: x for n, x in group.items() if n in given}
        for group in (keywords, dataclasses.asdict(sampling))
    )
    settings = load_settings(
        config and config.expanduser(), keywords, Defaults(params, variables or {})
    )
    first_process = hosts.join()
    summary = run_batch(settings, input_file.expanduser(), output_file.expanduser())
    if first_process:
        print(summary, file=sys.stderr)
    if summary.failed:
        raise typer.Exit(1)

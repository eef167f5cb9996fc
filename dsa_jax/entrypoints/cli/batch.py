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
    given_flags,
    json_object,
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
    settings: EngineFlags,
    hosts: HostFlags,
) -> None:
    """Answer a file of requests in OpenAI's batch format, each exactly once.

    Sampling flags are defaults for lines that set none. Without --max-tokens, a chat runs to its
    end and a completion to 16 tokens. The exit status is 1 if some lines failed.
    """
    from dsa_jax.entrypoints.batch.openai_format import Defaults
    from dsa_jax.entrypoints.batch.run import run_batch
    from dsa_jax.entrypoints.batch.settings import load_settings

    given = given_flags(context)
    if given & {"logprobs", "prompt_logprobs"}:
        raise RefusalError("logprobs are asked for in a line's body, not by a flag")
    params = {name: x for name, x in dataclasses.asdict(sampling).items() if name in given}
    defaults = Defaults(params, json_object(chat_template_kwargs, "--chat-template-kwargs"))
    keywords = settings if model is None else settings | {"model": model}
    run_settings = load_settings(config and config.expanduser(), keywords, defaults)
    first_process = hosts.join()
    summary = run_batch(run_settings, input_file.expanduser(), output_file.expanduser())
    if first_process:
        print(summary, file=sys.stderr)
    if summary.failed:
        raise typer.Exit(1)

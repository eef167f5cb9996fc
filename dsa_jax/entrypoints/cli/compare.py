"""`dsa-jax compare`."""

import contextlib
import dataclasses
import functools
import json
from pathlib import Path
from typing import Annotated, Any

import typer

from dsa_jax.common.warn import warn
from dsa_jax.config import EngineConfig
from dsa_jax.entrypoints.cli.flags import (
    MODEL,
    EngineFlags,
    HostFlags,
    flag,
    json_object,
    with_flag_groups,
)
from dsa_jax.entrypoints.cli.prompts import CHAT, PROMPT_FILE, read_prompts
from dsa_jax.errors import RefusalError
from dsa_jax.tools.compare import MAX_PROMPTS, MAX_TOKENS


@with_flag_groups
def compare(
    *,
    prompts: Annotated[list[str] | None, typer.Argument(help="Prompts, as text.")] = None,
    model: Annotated[str | None, MODEL] = None,
    prompt_file: Annotated[list[Path] | None, PROMPT_FILE] = None,
    input_file: Annotated[
        Path | None, flag("Or a batch's requests, as JSONL.", "--input-file", "--input", "-i")
    ] = None,
    config: Annotated[Path | None, flag("A TOML file of settings. Flags override it.")] = None,
    chat: Annotated[bool, CHAT] = False,
    chat_template_kwargs: Annotated[str | None, flag("JSON for the chat template.")] = None,
    max_tokens: Annotated[int, flag("Tokens to generate for each prompt.")] = MAX_TOKENS,
    max_prompts: Annotated[int, flag("Run only this many, the longest.")] = MAX_PROMPTS,
    as_json: Annotated[bool, flag("Print JSON instead of the table.", "--json")] = False,
    settings: EngineFlags,
    hosts: HostFlags,
) -> None:
    """Measure a sparse plan or FP8 against the exact model, on your own prompts.

    It reports KL divergence, top-1 agreement, the retrieval of planted codes, and both speeds.
    """
    if bool(prompts or prompt_file) == bool(input_file):
        raise RefusalError("give either prompts, as with --prompt-file, or a batch's --input-file")
    if chat and input_file:
        raise RefusalError("--chat is not for --input-file, where a chat's line has messages")
    if chat_template_kwargs is not None and not (chat or input_file):
        raise RefusalError("--chat-template-kwargs needs --chat")

    # Imported here, so that --help does not wait for JAX.
    from dsa_jax.entrypoints.batch.input_file import InputFile
    from dsa_jax.entrypoints.compare import check_batch, encode_batch, encode_prompts
    from dsa_jax.entrypoints.settings import load_settings
    from dsa_jax.protocol.requests import RequestDefaults
    from dsa_jax.tools.compare import run

    template_kwargs = json_object(chat_template_kwargs, "--chat-template-kwargs")
    loaded = load_settings(
        config and config.expanduser(),
        settings if model is None else settings | {"model": model},
        RequestDefaults(chat_template_kwargs=template_kwargs),
    )
    with contextlib.ExitStack() as stack:
        if input_file is not None:
            file = stack.enter_context(contextlib.closing(InputFile(input_file.expanduser())))
            check_batch(file)
            source = functools.partial(encode_batch, file=file, defaults=loaded.defaults)
        else:
            source = functools.partial(
                encode_prompts,
                named=_named_prompts(prompts or [], prompt_file or [], chat, loaded.engine),
                template_kwargs=loaded.defaults.chat_template_kwargs,
            )
        is_first_process = hosts.join()
        comparison = run.compare(loaded.engine, source, max_tokens, max_prompts)
    if is_first_process:
        report = {"version": 1, **dataclasses.asdict(comparison)}
        print(json.dumps(report, indent=1) if as_json else comparison, flush=True)


def _named_prompts(
    arguments: list[str], files: list[Path], chat: bool, config: EngineConfig
) -> list[tuple[str, Any]]:
    texts = read_prompts(arguments, files, config)
    for path in files:
        if path.suffix.lower() == ".jsonl":
            warn(f"all of {path} is one prompt: give a batch file as --input-file")
    names = [*(f"prompt {i}" for i in range(len(arguments))), *map(typer.format_filename, files)]
    prompts = ([{"role": "user", "content": text}] if chat else text for text in texts)
    return list(zip(names, prompts, strict=True))

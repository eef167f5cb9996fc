"""Groups of flags that several commands take, each declared once as a dataclass."""

import dataclasses
import functools
import inspect
import json
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from dsa_jax.errors import RefusalError


def flag(text: str, *names: str, **options: Any) -> Any:
    return typer.Option(*names, help=text, **options)


def parse_json(name: str, text: str | None) -> Any:
    try:
        return None if text is None else json.loads(text)
    except json.JSONDecodeError as error:
        raise RefusalError(f"{name} is not valid JSON: {error}") from None


def parse_mesh(text: str | None) -> dict[str, int] | None:
    if text is None:
        return None
    pairs = [re.fullmatch(r"\s*(\w+)\s*=\s*([0-9]+)\s*", part) for part in text.split(",")]
    mesh = {pair[1]: int(pair[2]) for pair in pairs if pair}
    if len(mesh) < len(pairs):
        raise RefusalError(f"a mesh must name each axis once, as in cp=2,tp=2, not {text!r}")
    return mesh


MODEL = flag("A Hugging Face hub id, or a folder.", "--model", "-m")


@dataclasses.dataclass
class EngineFlags:
    mesh: Annotated[str | None, flag("Devices along each axis, such as cp=2,tp=2.")] = None
    cp_layout: Annotated[str, flag("interleave or zigzag.")] = "interleave"
    prefill_mesh: Annotated[str | None, flag("Further devices, for prefill alone.")] = None
    prefill_page_size: Annotated[int | None, flag("Their page size.")] = None
    sparse: Annotated[
        bool, flag("Sparse attention, with the safe plan.", "--sparse/--no-sparse")
    ] = False
    sparse_plan: Annotated[Path | None, flag("Sparse attention, with this JSON plan.")] = None
    draft: Annotated[str | None, flag("A DFlash or Domino draft's hub id or folder.")] = None
    draft_pool_size: Annotated[int, flag("Ids that Domino chooses among. 0 is all.")] = 2048
    draft_pool_path: Annotated[str, flag("auto, gather or compact.")] = "auto"
    dtype: Annotated[str, flag("bfloat16 or float32.")] = "bfloat16"
    implementation: Annotated[
        str | None, flag("mosaic, triton or xla. By default, the fastest.")
    ] = None
    max_model_len: Annotated[int | None, flag("Most tokens in a prompt and its output.")] = None
    rope_scaling: Annotated[str | None, flag("JSON that replaces the checkpoint's.")] = None
    page_size: Annotated[int, flag("Tokens in a page of the cache.")] = 64
    num_pages: Annotated[int | None, flag("By default, from the memory that is free.")] = None
    max_num_seqs: Annotated[int, flag("Most sequences that run at a time.")] = 256
    max_num_batched_tokens: Annotated[int, flag("Most rows in a prefill step.")] = 8192

    def keywords(self) -> dict[str, Any]:
        keywords = dataclasses.asdict(self)
        keywords["sparse"] = keywords.pop("sparse_plan") or self.sparse
        keywords |= {name: parse_mesh(keywords[name]) for name in ("mesh", "prefill_mesh")}
        return keywords | {"rope_scaling": parse_json("--rope-scaling", self.rope_scaling)}


@dataclasses.dataclass
class HostFlags:
    distributed: Annotated[
        bool, flag("Join the other processes of a SLURM or Open MPI job.", "--distributed")
    ] = False
    coordinator: Annotated[str | None, flag("Or join by hand: process 0's host:port.")] = None
    num_processes: Annotated[int | None, flag("How many processes join.")] = None
    process_id: Annotated[int | None, flag("This one's, from 0.")] = None

    def join(self) -> bool:
        """Joins the others, if asked to. True in the one process that prints results."""
        if self == HostFlags():
            return True
        import jax

        from dsa_jax.sharding.hosts import init_distributed

        init_distributed(self.coordinator, self.num_processes, self.process_id)
        # Gloo and NCCL log to the process's stdout, which must hold the results alone.
        sys.stdout.flush()
        sys.stdout = os.fdopen(os.dup(1), "w", encoding="utf-8")
        os.dup2(2, 1)
        return jax.process_index() == 0


@dataclasses.dataclass
class SamplingFlags:
    max_tokens: Annotated[int, flag("Most tokens to generate.")] = 256
    n: Annotated[int, flag("Completions of each prompt.", "--n", "-n")] = 1
    temperature: Annotated[float, flag("0 is greedy.")] = 1.0
    top_p: Annotated[float, flag("Keep the likeliest tokens that reach this probability.")] = 1.0
    top_k: Annotated[int, flag("Keep this many tokens. 0 keeps all.")] = 0
    min_p: Annotated[float, flag("Drop tokens below this share of the likeliest.")] = 0.0
    presence_penalty: Annotated[float, flag("For tokens already generated.")] = 0.0
    frequency_penalty: Annotated[float, flag("For each time they were generated.")] = 0.0
    repetition_penalty: Annotated[float, flag("For tokens in the prompt or the output.")] = 1.0
    seed: Annotated[int | None, flag("Makes sampling repeatable.")] = None
    stop: Annotated[list[str] | None, flag("A string that ends the output. Repeatable.")] = None
    stop_token_ids: Annotated[list[int] | None, flag("A token that does. Repeatable.")] = None
    ignore_eos: Annotated[bool, flag("Generate past end-of-sequence.", "--ignore-eos")] = False
    logprobs: Annotated[int | None, flag("Alternatives for each token, with --json.")] = None
    prompt_logprobs: Annotated[int | None, flag("The same for the prompt.")] = None


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer the fields of each dataclass parameter, and hands the command the dataclass."""
    signature = inspect.signature(command)
    parameters: list[inspect.Parameter] = []
    groups = {}
    for name, parameter in signature.parameters.items():
        if parameter.annotation in (EngineFlags, HostFlags, SamplingFlags):
            groups[name] = parameter.annotation
            parameters += inspect.signature(parameter.annotation).parameters.values()
        else:
            parameters.append(parameter)

    @functools.wraps(command)
    def flat(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{f.name: values.pop(f.name) for f in dataclasses.fields(group)})
        command(**values)

    parameters = [p.replace(kind=inspect.Parameter.KEYWORD_ONLY) for p in parameters]
    flat.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    flat.__annotations__ = {p.name: p.annotation for p in parameters}
    return flat

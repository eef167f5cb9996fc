"""Groups of flags that several commands take."""

import dataclasses
import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer

from dsa_jax.common import checks
from dsa_jax.common.files import parse_json
from dsa_jax.config import EngineConfig, FromFlag
from dsa_jax.errors import RefusalError

_KEYWORD = inspect.Parameter.KEYWORD_ONLY


def flag(text: str, *names: str, **options: Any) -> Any:
    return typer.Option(*names, help=text, **options)


def json_object(text: str | None, name: str) -> dict[str, Any]:
    """The value of a flag that takes a JSON object. Without the flag, it is empty."""
    value = {} if text is None else parse_json(text, name)
    if not isinstance(value, dict):
        raise RefusalError(f"{name} must be a JSON object")
    return value


MODEL = flag("A Hugging Face hub id, or a folder.", "--model", "-m")


class EngineFlags(dict[str, Any]):
    """The settings of `EngineConfig` that the command line gave. Each field has a flag."""

    @staticmethod
    def parameters() -> Iterator[inspect.Parameter]:
        for name, field in EngineConfig.model_fields.items():
            if name == "sparse":  # A flag cannot both stand alone and take a value.
                yield _parameter(name, bool, False, "Sparse attention, with the safe plan.")
                yield _parameter("sparse_plan", Path, None, "Sparse attention, with this plan.")
            elif name != "model":  # Commands differ in whether they need it.
                yield _field_parameter(name, field)

    @staticmethod
    def parse(given: dict[str, Any]) -> "EngineFlags":
        settings = EngineFlags(given)
        if "sparse_plan" in settings:
            settings["sparse"] = settings.pop("sparse_plan")
        for name, value in settings.items():
            for marker in EngineConfig.model_fields[name].metadata:
                if isinstance(marker, FromFlag):
                    settings[name] = marker.parse(value, "--" + name.replace("_", "-"))
        return settings


def _field_parameter(name: str, field: Any) -> inspect.Parameter:
    """A flag takes a switch, an integer or text. `EngineConfig` checks the value."""
    kind = field.annotation
    while get_origin(kind) is not Literal and get_args(kind):
        kind = get_args(kind)[0]  # Takes off `| None` and `Annotated`.
    text = field.description
    if get_origin(kind) is Literal:
        text += f" One of {checks.one_of(get_args(kind))}."
    for marker in field.metadata:
        if isinstance(marker, FromFlag):
            text += f" For example: {marker.example}"
    return _parameter(name, kind if kind in (bool, int) else str, field.default, text)


def _parameter(name: str, kind: Any, default: Any, text: str) -> inspect.Parameter:
    annotation: Any = Annotated[kind | None, flag(text)]
    return inspect.Parameter(name, _KEYWORD, default=default, annotation=annotation)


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


def given_flags(context: typer.Context) -> set[str]:
    """The names of the parameters that the command line set, and that did not get a default."""
    sources = {name: context.get_parameter_source(name) for name in context.params}
    return {name for name, source in sources.items() if source and source.name != "DEFAULT"}


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer the flags of each group in a command's signature, and hands it the group."""
    signature = inspect.signature(command)
    groups: dict[str, list[inspect.Parameter]] = {}
    parameters = [inspect.Parameter("context", _KEYWORD, annotation=typer.Context)]
    for name, parameter in signature.parameters.items():
        if parameter.annotation is EngineFlags:
            groups[name] = list(EngineFlags.parameters())
        elif parameter.annotation in (HostFlags, SamplingFlags):
            groups[name] = list(inspect.signature(parameter.annotation).parameters.values())
        if name != "context":
            parameters += [x.replace(kind=_KEYWORD) for x in groups.get(name, [parameter])]

    @functools.wraps(command)
    def flat(context: typer.Context, **values: Any) -> None:
        for name, members in groups.items():
            own = {member.name: values.pop(member.name) for member in members}
            group = signature.parameters[name].annotation
            if group is EngineFlags:
                given = given_flags(context)
                values[name] = EngineFlags.parse({k: x for k, x in own.items() if k in given})
            else:
                values[name] = group(**own)
        if "context" in signature.parameters:
            values["context"] = context
        command(**values)

    flat.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    flat.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return flat

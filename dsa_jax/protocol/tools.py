"""The fields of a chat request that offer tools: `tools`, `tool_choice`, `parallel_tool_calls`."""

import dataclasses
import json
from typing import Any, Literal, Self

import pydantic

from dsa_jax.common import checks
from dsa_jax.errors import RefusalError
from dsa_jax.sampling_params import MAX_GRAMMAR_CHARACTERS, StructuredOutputsParams
from dsa_jax.text.tokenizer import Tokenizer
from dsa_jax.text.tool_grammar import tool_grammar
from dsa_jax.text.tool_parser import CALL_START, ToolParser
from dsa_jax.text.tool_schemas import Schema

MAX_TOOLS = 1024


class _Function(pydantic.BaseModel, strict=True):
    """Other keys, such as `description`, only reach the chat template."""

    name: str = pydantic.Field(pattern=r"^[^\s<>]([^<>\n]*[^\s<>])?$")  # It stands in a tag.
    parameters: dict[str, Any] | None = None  # A JSON schema.
    strict: bool | None = None


class _Tool(pydantic.BaseModel, strict=True):
    type: Literal["function"] = "function"
    function: _Function


class _ToolFields(pydantic.BaseModel, strict=True):
    tools: list[_Tool]
    tool_choice: _Tool | None  # If it names a tool.


@dataclasses.dataclass(frozen=True)
class ToolUse:
    """Which calls a reply may hold.

    Attributes:
        schemas: The JSON schema of the parameters of each tool that may be called, by its name.
        is_required: The reply must be a call.
        is_named: The request named the one tool to call.
        strict: The tools that want their arguments to fit even where a call is optional.
        parallel: The reply may hold several calls.
    """

    schemas: dict[str, Schema]
    is_required: bool
    is_named: bool
    strict: frozenset[str]
    parallel: bool

    @classmethod
    def of(cls, tools: list[dict[str, Any]], choice: Any, parallel: bool) -> Self:
        is_named = isinstance(choice, dict)
        if not is_named and choice not in ("auto", "none", "required"):
            raise RefusalError(
                f"tool_choice must be 'auto', 'none', 'required' or a tool, not {choice!r}"
            )
        checks.integer("the number of tools", len(tools), 0, MAX_TOOLS)
        try:
            fields = _ToolFields.model_validate(
                {"tools": tools, "tool_choice": choice if is_named else None}
            )
        except pydantic.ValidationError as errors:
            raise checks.refusal_of(errors) from None
        functions: dict[str, _Function] = {}
        for tool in fields.tools:
            if functions.setdefault(tool.function.name, tool.function) is not tool.function:
                raise RefusalError(f"tools has two tools named {tool.function.name!r}")
        is_required = is_named or choice == "required"
        if is_required and not functions:
            raise RefusalError("tool_choice asks for a call, and there are no tools")
        if fields.tool_choice is not None:
            if (name := fields.tool_choice.function.name) not in functions:
                raise RefusalError(f"tool_choice names {name!r}, which is not among the tools")
            functions = {name: functions[name]}
        elif choice == "none":
            functions = {}
        return cls(
            schemas={name: function.parameters or {} for name, function in functions.items()},
            is_required=is_required,
            is_named=is_named,
            strict=frozenset(name for name, function in functions.items() if function.strict),
            parallel=parallel and not is_named,
        )

    def check_template(self, tokenizer: Tokenizer) -> None:
        """Refuses to leave calls to a model that would never make one that can be read."""
        if self.schemas and not self.is_required and not tokenizer.template_mentions(CALL_START):
            raise RefusalError(
                f"this model's chat template has no {CALL_START}, so the model cannot choose to "
                "call tools: set tool_choice to 'required', to a tool or to 'none'"
            )

    def parser(self) -> ToolParser | None:
        """A parser for one reply. None if all of it is content."""
        return ToolParser(self.schemas, self.parallel) if self.schemas else None

    def output_form(
        self, tokenizer: Tokenizer, answer: StructuredOutputsParams | None
    ) -> StructuredOutputsParams | None:
        """The constraint on the whole reply. `answer` is the one on a reply that calls no tool."""
        is_free = not self.is_required and not self.strict and answer is None
        if is_free or not self.schemas:
            return answer
        if (size := len(json.dumps(self.schemas))) > MAX_GRAMMAR_CHARACTERS:
            raise RefusalError(
                f"the tools' schemas have {size:,} characters, and at most "
                f"{MAX_GRAMMAR_CHARACTERS:,} can be enforced"
            )
        otherwise = None if self.is_required else _answer_schema(answer)
        loose = self.schemas.keys() - self.strict
        grammar = tool_grammar(self.schemas, tokenizer, self.parallel, otherwise, loose)
        return StructuredOutputsParams(grammar=grammar)


def _answer_schema(answer: StructuredOutputsParams | None) -> Schema | Literal["text"]:
    """What a reply may be in place of a call, as `tool_grammar` takes it."""
    if answer is None:
        return "text"
    if answer.json_object:
        return {"type": "object"}
    if isinstance(answer.json, str) and isinstance(schema := json.loads(answer.json), dict):
        return schema
    raise RefusalError(
        "beside tools that the model may call, structured_outputs must be a JSON schema or "
        "json_object: use one of those, or set tool_choice to 'none'"
    )

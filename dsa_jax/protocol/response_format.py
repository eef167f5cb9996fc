"""The field `response_format`, which is OpenAI's way to ask for JSON."""

from typing import Any, Literal

import pydantic

from dsa_jax.errors import RefusalError
from dsa_jax.sampling_params import StructuredOutputsParams


class _NamedSchema(pydantic.BaseModel, frozen=True, strict=True, extra="forbid"):
    """The schema is enforced whatever `strict` says. The model sees none of these fields."""

    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    # Pydantic has its own `schema`.
    content: dict[str, Any] | None = pydantic.Field(None, alias="schema")


class ResponseFormat(pydantic.BaseModel, frozen=True, strict=True, extra="forbid"):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None

    def to_structured_outputs(self) -> StructuredOutputsParams | None:
        """None for free text. A `json_schema` without a schema asks for any object."""
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise RefusalError(
                "response_format needs json_schema if its type is 'json_schema', and only then"
            )
        if self.json_schema is not None and self.json_schema.content is not None:
            return StructuredOutputsParams(json=self.json_schema.content)
        return None if self.type == "text" else StructuredOutputsParams(json_object=True)

"""Checks of the values that users pass. Each failure is a refusal that names the value.

pydantic does the checking. A field declares its rule, as in `Annotated[int, integers(1, 20)]`, and
`integer`, `number` and `flag` apply the same rules to a single value.
"""

import contextlib
import dataclasses
import difflib
import functools
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

import numpy as np
import pydantic
from pydantic_core import PydanticCustomError

from dsa_jax.errors import RefusalError


def rule(annotation: Any, wording: str | None = None) -> pydantic.GetPydanticSchema:
    """Checks a field as `annotation`, and not as its own type, which says what callers may pass.

    `wording` completes "must be" in the message, in place of pydantic's words.
    """

    def reword(value: Any, validate: pydantic.ValidatorFunctionWrapHandler) -> Any:
        try:
            return validate(value.item() if isinstance(value, np.generic) else value)
        except pydantic.ValidationError:
            raise PydanticCustomError("rule", "must be {rule}", {"rule": wording}) from None

    checked = Annotated[annotation, pydantic.WrapValidator(reword)] if wording else annotation
    return pydantic.GetPydanticSchema(lambda _, handler: handler.generate_schema(checked))


@functools.lru_cache(maxsize=256)
def integers(least: int = 1, most: int | None = None, unit: int = 1) -> pydantic.GetPydanticSchema:
    """The rule for a multiple of `unit` within the bounds."""
    kind = "an integer" if unit == 1 else f"a multiple of {unit}"
    bounds = f"of at least {least}" if most is None else f"from {least} to {most}"
    limits = pydantic.Field(ge=least, le=most, multiple_of=unit)
    return rule(Annotated[pydantic.StrictInt, limits], f"{kind} {bounds}")


@functools.lru_cache(maxsize=256)
def numbers(
    least: float, most: float | None = None, above: bool = False
) -> pydantic.GetPydanticSchema:
    """The rule for a finite number within the bounds. `above` excludes `least`."""
    bounds = f"above {least}" if above else f"of at least {least}"
    bounds += "" if most is None else f" and at most {most}"
    limits = pydantic.Field(gt=least if above else None, ge=least, le=most, allow_inf_nan=False)
    return rule(Annotated[pydantic.StrictFloat, limits], f"a number {bounds}")


SWITCH = rule(pydantic.StrictBool, "true or false")


def integer(name: str, value: Any, least: int = 1, most: int | None = None) -> int:
    return _apply(integers(least, most), name, value)


def number(
    name: str, value: Any, least: float, most: float | None = None, above: bool = False
) -> float:
    return _apply(numbers(least, most, above), name, value)


def flag(name: str, value: Any) -> bool:
    return _apply(SWITCH, name, value)


def _apply(value_rule: pydantic.GetPydanticSchema, name: str, value: Any) -> Any:
    try:
        return _adapter(value_rule).validate_python(value)
    except pydantic.ValidationError as errors:
        raise refusal_of(errors, name) from None


@functools.lru_cache(maxsize=256)
def _adapter(value_rule: pydantic.GetPydanticSchema) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(Annotated[Any, value_rule])


def known_names(
    what: str, given: Iterable[str], known: Iterable[str], list_all: bool = True
) -> None:
    """Refuses the first of `given` that is not `known`, and suggests the nearest that is.

    If none is near it lists them all, or without `list_all` the first few.
    """
    known = list(known)
    for name in given:
        if name not in known:
            near = difflib.get_close_matches(str(name), known, n=1, cutoff=0.7)
            choices = ", ".join(known if list_all else [*known[:4], "and so on"])
            advice = f"did you mean {near[0]!r}?" if near else f"choose from {choices}"
            raise RefusalError(f"unknown {what} {name!r}: {advice}")


def refusing[T: type](cls: T) -> T:
    """Makes a pydantic dataclass raise refusals, with a suggestion for a misspelt keyword."""
    constructor = cls.__init__  # type: ignore[misc]
    names = [field.name for field in dataclasses.fields(cls)]

    @functools.wraps(constructor)
    def checked(self: Any, **keywords: Any) -> None:
        known_names(f"{cls.__name__} keyword", keywords, names)
        try:
            constructor(self, **keywords)
        except pydantic.ValidationError as errors:
            raise refusal_of(errors) from None

    cls.__init__ = checked  # type: ignore[misc]
    return cls


def refusal_of(errors: pydantic.ValidationError, name: str | None = None) -> RefusalError:
    """The first of pydantic's errors, as a refusal that names the field, or else `name`."""
    first = errors.errors()[0]
    own = first.get("ctx", {}).get("error")
    if isinstance(own, RefusalError):
        return own
    name = ".".join(map(str, first["loc"])) or name
    if first["type"] == "missing":
        return RefusalError(f"{name} is missing")
    if own is not None:  # A validator's ValueError, whose message goes on from the field's name.
        return RefusalError(f"{name} {own}")
    wording = first["msg"].replace("Input should be", "must be")
    return RefusalError(f"{name} {wording}, not {first['input']!r}")


@contextlib.contextmanager
def naming(origin: object) -> Iterator[None]:
    """Starts the message of any refusal inside it with `origin`, such as a file's name."""
    try:
        yield
    except RefusalError as error:
        raise RefusalError(f"{origin}: {error}") from None


def one_of(choices: Iterable[object]) -> str:
    """Lists choices for a message, as in "1, 2 or 4"."""
    *first, last = map(str, choices)
    return f"{', '.join(first)} or {last}" if first else last

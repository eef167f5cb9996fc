"""Checks of the values that users pass. Each failure is a refusal that names the value."""

import contextlib
import difflib
import functools
import inspect
import math
import numbers
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from dsa_jax.errors import RefusalError

if TYPE_CHECKING:
    import pydantic


def integer(name: str, value: Any, least: int = 1, most: float = math.inf) -> int:
    """`value` as an int, if it is a whole number within the bounds."""
    whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not whole or not least <= int(value) <= most:
        bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise RefusalError(f"{name} must be an integer {bounds}, not {value!r}")
    return int(value)


def multiple(name: str, value: Any, unit: int, least: int | None = None) -> int:
    """`value` as an int, if it is a multiple of `unit` and at least `least` (by default `unit`)."""
    if integer(name, value, unit if least is None else least) % unit:
        raise RefusalError(f"{name} must be a multiple of {unit}, not {value}")
    return int(value)


def number(
    name: str, value: Any, least: float, most: float = math.inf, above: bool = False
) -> float:
    """`value` as a float, if it is finite and within the bounds. `above` excludes `least`."""
    real = math.nan
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        # Compared as a Python float, since NumPy would cast the bounds to a narrower type.
        with contextlib.suppress(OverflowError):
            real = float(value)
    if not math.isfinite(real) or not least <= real <= most or (above and real == least):
        bounds = f"above {least}" if above else f"of at least {least}"
        bounds += "" if most == math.inf else f" and at most {most}"
        raise RefusalError(f"{name} must be a number {bounds}, not {value!r}")
    return real


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise RefusalError(f"{name} must be true or false, not {value!r}")
    return value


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


def strict_keywords[T: type](cls: T) -> T:
    """A class decorator that refuses an unknown keyword with a suggestion, not a TypeError."""
    constructor = cls.__init__  # type: ignore[misc]
    names = list(inspect.signature(constructor).parameters)[1:]

    @functools.wraps(constructor)
    def checked(self: Any, *args: Any, **keywords: Any) -> None:
        known_names(f"{cls.__name__} keyword", keywords, names)
        constructor(self, *args, **keywords)

    cls.__init__ = checked  # type: ignore[misc]
    return cls


def refusal_of(errors: "pydantic.ValidationError") -> RefusalError:
    """The first of pydantic's errors, as a refusal that names the field."""
    first = errors.errors()[0]
    if isinstance(own := first.get("ctx", {}).get("error"), RefusalError):
        return own
    name = ".".join(map(str, first["loc"]))
    if first["type"] == "missing":
        return RefusalError(f"{name} is missing")
    rule = first["msg"].replace("Input should be", "must be")
    return RefusalError(f"{name} {rule}, not {first['input']!r}")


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

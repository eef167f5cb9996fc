"""Checks of what users pass and store. Each failure is a ValueError that names the cause."""

import difflib
import functools
import inspect
import json
import math
import numbers
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any


def integer(name: str, value: Any, least: int = 1, most: float = math.inf) -> int:
    whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not whole or not least <= value <= most:
        bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} must be an integer {bounds}, not {value!r}")
    return int(value)


def multiple(name: str, value: Any, unit: int, least: int | None = None) -> int:
    if integer(name, value, unit if least is None else least) % unit:
        raise ValueError(f"{name} must be a multiple of {unit}, not {value}")
    return int(value)


def number(
    name: str, value: Any, least: float, most: float = math.inf, above: bool = False
) -> float:
    """A finite number from `least`, or just `above` it, to `most`."""
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (real and abs(value) < 1e300 and least <= value <= most) or (above and value == least):
        bounds = f"above {least}" if above else f"of at least {least}"
        bounds += "" if most == math.inf else f" and at most {most}"
        raise ValueError(f"{name} must be a number {bounds}, not {value!r}")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be true or false, not {value!r}")
    return value


def known_names(what: str, given: Iterable[str], known: Iterable[str]) -> None:
    known = list(known)
    for name in given:
        if name not in known:
            near = difflib.get_close_matches(str(name), known, n=1, cutoff=0.7)
            cure = f"did you mean {near[0]!r}?" if near else f"choose from {', '.join(known)}"
            raise ValueError(f"unknown {what} {name!r}: {cure}")


def strict_keywords[T: type](cls: T) -> T:
    """Makes an unknown keyword of the constructor a ValueError that suggests the right one."""
    constructor = cls.__init__  # type: ignore[misc]
    names = list(inspect.signature(constructor).parameters)[1:]

    @functools.wraps(constructor)
    def checked(self: Any, *args: Any, **keywords: Any) -> None:
        known_names(f"{cls.__name__} keyword", keywords, names)
        constructor(self, *args, **keywords)

    cls.__init__ = checked  # type: ignore[misc]
    return cls


def decode_text(data: bytes, origin: object) -> str:
    """UTF-8, or UTF-16 with a byte-order mark, as PowerShell writes it."""
    try:
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{origin} is not UTF-8 at byte {error.start}: save it as UTF-8") from None


def read_text(path: Path) -> str:
    try:
        return decode_text(path.read_bytes(), path)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None


def unique_keys(origin: object) -> Callable[[list[tuple[str, Any]]], dict[str, Any]]:
    """A hook for `json.loads`, which would otherwise keep a repeated key's last value."""

    def build(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        content: dict[str, Any] = {}
        for key, value in pairs:
            if key in content and content[key] != value:
                raise ValueError(f"{origin} has {key!r} twice, with different values")
            content[key] = value
        return content

    return build


def read_json(path: Path, optional: bool = False) -> dict[str, Any]:
    """A JSON object. An optional file that is absent gives an empty one."""
    if optional and not path.exists():
        return {}
    try:
        content = json.loads(read_text(path), object_pairs_hook=unique_keys(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object, not {type(content).__name__}")
    return content

"""Reads RoPE's settings, as transformers 4 or 5 writes them."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from dsa_jax.common import checks
from dsa_jax.errors import RefusalError
from dsa_jax.models.layers.rope import Rope

_ORIGINAL = "original_max_position_embeddings"
_YARN_KEYS = "factor", _ORIGINAL, "beta_fast", "beta_slow", "attention_factor"
_MSCALE_KEYS = "mscale", "mscale_all_dim"


def read_rope(
    config: Mapping[str, Any],
    override: Mapping[str, Any] | None,
    max_positions: int,
    allow_partial: bool,
) -> Rope:
    """`override` replaces the config's scaling. It keeps the theta, unless it names one."""
    return _rope(*_settings(config, override), max_positions, allow_partial)


def read_rope_with_mscale(
    config: Mapping[str, Any], override: Mapping[str, Any] | None, max_positions: int
) -> tuple[Rope, float]:
    """As `read_rope`, for DeepSeek's YaRN, which also gives a factor on all of the logits."""
    theta, share, settings = _settings(config, override)
    own, on_all = (checks.number(key, settings.pop(key, 0), 0) for key in _MSCALE_KEYS)
    rope = _rope(theta, share, dict(settings), max_positions, allow_partial=False)

    def magnitude(mscale: float) -> float:
        return 0.1 * mscale * math.log(rope.factor) + 1

    if own and on_all and "attention_factor" not in settings:
        rope = dataclasses.replace(rope, attention_factor=magnitude(own) / magnitude(on_all))
    return rope, magnitude(on_all) ** 2


def _settings(
    config: Mapping[str, Any], override: Mapping[str, Any] | None
) -> tuple[Any, Any, dict[str, Any]]:
    """The theta, the share of channels that rotate, and the other settings. All unchecked."""
    theta = config.get("rope_theta", 10000.0)
    share = config.get("partial_rotary_factor", 1)
    settings: dict[str, Any] = {}
    for name, value in (
        ("rope_parameters", config.get("rope_parameters")),
        ("rope_scaling", config.get("rope_scaling")),
        ("rope_scaling", override),
    ):
        if not isinstance(value, Mapping | None):
            raise RefusalError(f"{name} must be a mapping, not {value!r}")
        if value:
            settings = {str(key): x for key, x in value.items() if x is not None}
            theta = settings.pop("rope_theta", theta)
            share = settings.pop("partial_rotary_factor", share)
    return theta, share, settings


def _rope(
    theta: Any, share: Any, settings: dict[str, Any], max_positions: int, allow_partial: bool
) -> Rope:
    theta = checks.number("rope_theta", theta, 1, above=True)
    share = checks.number("partial_rotary_factor", share, 0, 1, above=True)
    if share < 1 and not allow_partial:
        raise RefusalError(f"RoPE with partial_rotary_factor={share!r} is not supported")
    if (truncate := settings.pop("truncate", True)) is not True:
        raise RefusalError(f"RoPE with truncate={truncate!r} is not supported")
    # These split the channels among an image's axes, which for text all hold the position.
    settings = {key: x for key, x in settings.items() if not key.startswith("mrope_")}

    kind = settings.pop("rope_type", settings.pop("type", "default"))
    if kind == "yarn":
        return _yarn(theta, share, settings, max_positions)
    if kind != "default":
        raise RefusalError(f"RoPE type {kind!r} is not supported, only 'default' and 'yarn'")
    if settings:
        raise RefusalError(f"RoPE setting {next(iter(settings))!r} needs rope_type 'yarn'")
    return Rope(theta, share)


def _yarn(theta: float, share: float, settings: dict[str, Any], max_positions: int) -> Rope:
    def positive(name: str, default: float) -> float:
        return checks.number(name, settings.get(name, default), 0, above=True)

    checks.known_names("YaRN setting", settings, _YARN_KEYS)
    factor = checks.number("YaRN's factor", settings.get("factor"), 1, 1 << 20)
    return Rope(
        theta,
        share,
        factor,
        original_positions=checks.integer(_ORIGINAL, settings.get(_ORIGINAL, max_positions)),
        beta_fast=positive("beta_fast", 32),
        beta_slow=positive("beta_slow", 1),
        attention_factor=positive("attention_factor", 0.1 * math.log(factor) + 1),
    )

"""Rotary position embeddings, plain and with YaRN."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from dsa_jax.common import checks
from dsa_jax.errors import RefusalError
from dsa_jax.pallas_kernels.heads import Angles

_YARN_KEYS = ("factor", "original_max_position_embeddings", "beta_fast", "beta_slow")


@dataclasses.dataclass(frozen=True)
class Rope:
    theta: float
    factor: float = 1.0
    original_positions: int = 0  # 0 without YaRN.
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    gain: float = 1.0
    share: float = 1.0  # Of a head's channels: the first ones turn, and the rest stay.

    @property
    def positions(self) -> int:
        return int(self.factor * self.original_positions)

    def frequencies(self, head_dim: int) -> Float[np.ndarray, " D/2"]:
        pair = np.arange(head_dim // 2)
        frequencies = self.theta ** (-2 * pair / head_dim)
        if not self.original_positions:
            return frequencies

        def pair_turning(times: float) -> float:
            radians = self.original_positions / (2 * math.pi * times)
            return head_dim * math.log(radians) / (2 * math.log(self.theta))

        low = max(math.floor(pair_turning(self.beta_fast)), 0)
        high = min(math.ceil(pair_turning(self.beta_slow)), head_dim - 1)
        ramp = np.clip((pair - low) / ((high - low) or 1e-3), 0, 1)
        return frequencies * (1 - ramp + ramp / self.factor)

    def angles(self, positions: Int[Array, " R"], head_dim: int) -> Angles:
        """For channels in the order of `arrange`."""
        frequencies = self.frequencies(int(head_dim * self.share))
        still = (0, head_dim // 2 - len(frequencies))
        gains = np.pad(np.full(len(frequencies), self.gain, np.float32), still, constant_values=1)
        angles = positions[:, None, None] * jnp.asarray(np.pad(frequencies, still), jnp.float32)
        return jnp.cos(angles) * gains, jnp.sin(angles) * gains

    def arrange(self, x: Float[Array, "*B D"]) -> Float[Array, "*B D"]:
        """Puts the channels that turn together D/2 apart. In q and k, that changes no product."""
        turned, half = int(x.shape[-1] * self.share) // 2, x.shape[-1] // 2
        low, high, first, rest = jnp.split(x, [turned, 2 * turned, half + turned], axis=-1)
        return jnp.concatenate([low, first, high, rest], axis=-1)


def parse_rope(
    config: Mapping[str, Any],
    override: Mapping[str, Any] | None,
    max_positions: int,
    partial: bool = False,
) -> Rope:
    """Reads the spellings of transformers 4 and 5 alike."""
    given = {name: config.get(name) for name in ("rope_parameters", "rope_scaling")}
    theta = config.get("rope_theta", 10000.0)
    share = config.get("partial_rotary_factor", 0.25 if partial else 1)
    settings: dict[str, Any] = {}
    for name, value in [*given.items(), ("rope_scaling", override)]:
        if value is not None and not isinstance(value, Mapping):
            raise RefusalError(f"{name} must be a mapping, not {value!r}")
        if value:
            settings = {key: x for key, x in value.items() if x is not None}
            theta = settings.pop("rope_theta", theta)
            share = settings.pop("partial_rotary_factor", share)
    if partial:
        share = checks.number("partial_rotary_factor", share, 0, 1, above=True)
        # These split the channels among an image's axes, which for text all hold the position.
        settings = {key: x for key, x in settings.items() if not key.startswith("mrope_")}
    else:
        settings["partial_rotary_factor"] = share
    theta = checks.number("rope_theta", theta, 1, above=True)
    kind = settings.pop("rope_type", settings.pop("type", "default"))
    if kind not in ("default", "yarn"):
        raise RefusalError(f"RoPE type {kind!r} is not supported, only 'default' and 'yarn'")
    for name, neutral in (("partial_rotary_factor", 1), ("truncate", True)):
        if (value := settings.pop(name, neutral)) != neutral:
            raise RefusalError(f"RoPE with {name}={value!r} is not supported")
    if kind == "default":
        if settings:
            raise RefusalError(f"RoPE setting {next(iter(settings))!r} needs rope_type 'yarn'")
        return Rope(theta, share=share)
    checks.known_names("YaRN setting", settings, (*_YARN_KEYS, "attention_factor"))

    def positive(name: str, default: float) -> float:
        return checks.number(name, settings.get(name, default), 0, above=True)

    factor = checks.number("YaRN's factor", settings.get("factor"), 1)
    original = checks.integer(_YARN_KEYS[1], settings.get(_YARN_KEYS[1], max_positions))
    gain = positive("attention_factor", 0.1 * math.log(factor) + 1)
    return Rope(
        theta, factor, original, positive("beta_fast", 32), positive("beta_slow", 1), gain, share
    )

"""Chooses the cheapest roles under which layers lose little of their attention."""

import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from dsa_jax.models.sparse_config import Role, SparseConfig
from dsa_jax.tools.calibration.text import FACTS
from dsa_jax.tools.calibration.trials import Misses, Quality, Trials

# The most risk (see `risks_of`) that a layer may take. A stricter one is tried if a plan fails.
_LIMITS = (0.4, 0.25, 0.12)
_DIFFUSE = 0.5  # A layer whose own selection misses more of its attention than this stays dense.
# A plan's KL may be this factor times that of a plan with only sources, plus this margin.
_KL_FACTOR, _KL_MARGIN = 1.25, 0.005


class Calibration(NamedTuple):
    """The chosen plan and the measurements behind it. Its `str` is the report that users see."""

    plan: SparseConfig
    tokens: int
    attention_layers: list[int]
    risks: Float[np.ndarray, "L L 2"]  # Among the attention layers.
    limit: float
    quality: Quality
    sources_only: Quality
    dense: Quality

    def __str__(self) -> str:
        assert self.plan.roles is not None
        layers = self.attention_layers
        roles = [self.plan.roles[layer] for layer in layers]
        lines = [
            "Which earlier layers (across) would cover each layer (down) as its source:",
            "# even with their selection, + with their candidates, . not",
            f"{'':13}{''.join(str(layer % 10) for layer in layers[:-1])}",
        ]
        for i, (layer, role) in enumerate(zip(layers, roles, strict=True)):
            marks = (".+#"[int(x)] for x in (self.risks[i, :i] <= self.limit).sum(1))
            lines.append(f"{layer:3} {role:9}{''.join(marks)}".rstrip())
        counts = ", ".join(f"{roles.count(role)} {role}" for role in dict.fromkeys(roles))
        lines += ["", f"{f'On {self.tokens:,} tokens':20}KL to dense  Facts retrieved"]
        trials = {
            "dense": self.dense,
            "sources alone": self.sources_only,
            "this plan": self.quality,
        }
        for name, quality in trials.items():
            lines.append(f"{name:20}{quality.kl:<13.4f}{quality.retrieved} of {FACTS}")
        lines += ["", f"The plan: {counts}."]
        if others := len(self.plan.roles) - len(layers):
            lines.append(f"The other {others} layers have no keys to select.")
        if self.quality.retrieved < self.dense.retrieved:
            lines.append(
                "Warning: these budgets lose facts that dense attention finds. Raise top_k."
            )
        if not self.dense.retrieved:
            lines.append("Warning: the dense model retrieved nothing, so retrieval is unchecked.")
        return "\n".join(lines)


def risks_of(misses: Misses) -> Float[np.ndarray, "L L 2"]:
    """The share of its attention that each layer would lose by relying on another layer.

    `[i, j, 0]` is layer i's risk as a consumer of layer j's candidates, and `[i, j, 1]` is its risk
    if it reuses layer j's selection.

    A risk is the loss of the worst head in its worst tenth of rows. A mean would hide the one head
    that retrieves, and the few rows in which it does.
    """
    worst = np.sort(misses.under, axis=1)[:, -(misses.under.shape[1] // 10) :]
    return worst.mean(1).max(1)


def choose_roles(
    risks: Float[np.ndarray, "L L 2"], dense: list[bool], limit: float
) -> tuple[Role, ...]:
    """Gives each layer that is not `dense` the cheapest role whose risk is within `limit`.

    With a negative limit, all of those layers become sources.
    """
    roles: list[Role] = []
    source = latest = None
    for layer, risk in enumerate(risks):
        if dense[layer]:
            roles.append("dense")
        elif source is None or risk[source, 0] > limit:
            roles.append("source")
            source = latest = layer
        elif risk[latest, 1] > limit:
            roles.append("consumer")
            latest = layer
        else:
            roles.append("reuse")
    return tuple(roles)


def choose_plan(trials: Trials, budgets: SparseConfig, tokens: int) -> Calibration:
    """Tries the plans that the risks suggest, cheapest first, until one keeps the quality."""
    misses, layers = trials.misses(budgets), trials.model.attention_layers
    risks, diffuse = risks_of(misses), misses.own.mean((1, 2)) > _DIFFUSE
    defaults = trials.model.roles(budgets)
    dense = [defaults[i] == "dense" or bool(x) for i, x in zip(layers, diffuse, strict=True)]

    def plan_within(limit: float) -> SparseConfig:
        chosen = dict(zip(layers, choose_roles(risks, dense, limit), strict=True))
        roles = [chosen.get(layer, "dense") for layer in range(len(defaults))]
        return dataclasses.replace(budgets, roles=roles)

    safe = plan_within(-1)
    sources_only, exact = trials.quality(safe), trials.quality(None)
    tried = {safe}
    for limit in _LIMITS:
        plan = plan_within(limit)
        if plan in tried:
            continue
        tried.add(plan)
        quality = trials.quality(plan)
        retrieves = quality.retrieved >= min(exact.retrieved, sources_only.retrieved)
        if retrieves and quality.kl <= _KL_FACTOR * sources_only.kl + _KL_MARGIN:
            return Calibration(plan, tokens, layers, risks, limit, quality, sources_only, exact)
    return Calibration(safe, tokens, layers, risks, _LIMITS[-1], sources_only, sources_only, exact)

"""The layout in which one tensor holds a projection of all of a layer's experts.

Modules ask for a tensor for each expert, as in `experts.7.up_proj.weight`. Checkpoints and trainers
may instead have `experts.gate_up_proj` as `[E, 2 * I, H]`, with the gate's rows first, and
`experts.down_proj` as `[E, H, I]`. In FP8, `experts.gate_up_proj_scale_inv` and its like hold the
scales in the same way.
"""

import collections
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dsa_jax.models.layers.experts import MAX_EXPERTS
from dsa_jax.sharding.parameters import Index

_PROJECTIONS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_ONE_EXPERT = re.compile(r"(.*\.experts)\.\d+\.(\w+)\.weight")


class Part(NamedTuple):
    """Indexes one expert's tensor in a fused one."""

    expert: int
    rows: slice


class StoredPart(NamedTuple):
    """One expert's tensor in a file's fused one. It reads as if it were stored by itself."""

    whole: Any
    part: Part

    @property
    def file(self) -> Path:
        return self.whole.file

    @property
    def dtype(self) -> str:
        return self.whole.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.part.rows.stop - self.part.rows.start, self.whole.shape[2]

    def read(self, index: Index) -> np.ndarray:
        (expert, own), (rows, *columns) = self.part, index
        shifted = slice(own.start + rows.start, own.start + rows.stop, rows.step)
        return self.whole.read((slice(expert, expert + 1), shifted, *columns))[0]


def parts(name: str, shape: tuple[int, ...]) -> dict[str, Part]:
    """The tensors that a fused one holds, by name. For any other tensor, it is empty."""
    scope, _, kind = name.rpartition(".")
    kind, scale, inverse = kind.partition("_scale")
    projections = _PROJECTIONS.get(kind) if scope.endswith(".experts") else None
    if not projections or len(shape) != 3 or shape[0] > MAX_EXPERTS or shape[1] % len(projections):
        return {}
    rows, last = shape[1] // len(projections), f"weight{scale}{inverse}"
    return {
        f"{scope}.{expert}.{projection}.{last}": Part(expert, slice(i * rows, (i + 1) * rows))
        for expert in range(shape[0])
        for i, projection in enumerate(projections)
    }


def fused_shapes(shapes: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
    """The names and shapes of the fused tensors that could stand for the experts among these."""
    found = collections.defaultdict(list)
    for name, shape in shapes.items():
        if match := _ONE_EXPERT.fullmatch(name):
            found[match.groups()].append(shape)
    return {
        f"{scope}.{kind}": (len(experts), len(projections) * experts[0][0], experts[0][1])
        for (scope, projection), experts in found.items()
        for kind, projections in _PROJECTIONS.items()
        if projection == projections[0]
    }

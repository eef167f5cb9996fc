"""Budgets and layer roles for sparse attention, and the plan file that stores them."""

import dataclasses
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, Self, get_args

from dsa_jax.common import checks
from dsa_jax.common.files import read_json
from dsa_jax.errors import RefusalError
from dsa_jax.pallas_kernels.common.arrays import BLOCK_SIZE, round_up
from dsa_jax.pallas_kernels.selection import MAX_K
from dsa_jax.pallas_kernels.tiles import TILE_ROWS

Role = Literal["dense", "source", "consumer", "reuse"]

KEEP_FIRST, KEEP_LAST = 8, 128  # Tokens that every row attends to.
TAIL_ROWS = 128  # A prompt's last, which select for themselves.
DENSE_BELOW = 24576  # With the default budgets on an H100. See docs/performance.md.

_FORMAT, _VERSION = "dsa-jax sparse plan", 2
# What a plan of an earlier version means by the fields that it leaves out.
_EARLIER_DEFAULTS: dict[int, dict[str, Any]] = {1: {"query_tile": 1, "dense_below": 0}}


@checks.strict_keywords
@dataclasses.dataclass(frozen=True, kw_only=True)
class SparseConfig:
    """How a model attends sparsely.

    Attributes:
        top_k: Tokens that a row attends to. A context within it is exactly dense.
        candidate_blocks: Blocks that a source publishes for the consumers after it.
        block_size: Keys in a block. Only 8.
        compress_ratio: Tokens that share an index key, 1 or 2.
        query_tile: Prompt rows that share a selection: 16, or 1 for none.
        tile_top_k: Tokens that such a tile attends to, a multiple of 16. None is twice `top_k`.
        roles: One for each layer. None is the safe plan: two dense layers, then sources.
        dense_below: Rows before this position, a multiple of 16, attend densely. None is where
            sparse attention starts to be faster with the default budgets, and 0 with others.
        calibrated_for: The fingerprint of the only model that may use this plan. None is any.
    """

    top_k: int = 2048
    candidate_blocks: int = 2048
    block_size: int = BLOCK_SIZE
    compress_ratio: int = 1
    query_tile: int = TILE_ROWS
    tile_top_k: int | None = None
    roles: Sequence[Role] | None = None
    dense_below: int | None = None
    calibrated_for: str | None = None

    def __post_init__(self) -> None:
        ratio = checks.integer("compress_ratio", self.compress_ratio, 1, 2)
        checked = {
            "compress_ratio": ratio,
            "top_k": checks.integer("top_k", self.top_k, 16, MAX_K * ratio),
            "candidate_blocks": checks.integer("candidate_blocks", self.candidate_blocks, 1, MAX_K),
            "block_size": checks.integer("block_size", self.block_size),
            "query_tile": checks.integer("query_tile", self.query_tile),
            "roles": None if self.roles is None else _check_roles(self.roles),
        }
        for name, least in (("tile_top_k", max(self.top_k, 32)), ("dense_below", 0)):
            if getattr(self, name) is not None:
                checked[name] = checks.multiple(name, getattr(self, name), TILE_ROWS, least)
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        if self.top_k % ratio:
            raise RefusalError(f"top_k must be even at compress_ratio=2, not {self.top_k}")
        if self.block_size != BLOCK_SIZE:
            raise RefusalError(f"block_size={self.block_size} is not supported, only {BLOCK_SIZE}")
        if self.query_tile not in (1, TILE_ROWS):
            raise RefusalError(f"query_tile must be {TILE_ROWS} or 1, not {self.query_tile}")
        if self.query_tile == 1 and self.tile_top_k is not None:
            raise RefusalError(f"tile_top_k needs query_tile={TILE_ROWS}")
        checks.integer("tile_top_k", self.tile_tokens, 1, MAX_K * BLOCK_SIZE * ratio)
        if not isinstance(self.calibrated_for, str | None):
            raise RefusalError(f"calibrated_for must be text or None, not {self.calibrated_for!r}")
        candidates = self.candidate_blocks * BLOCK_SIZE * ratio
        if self.has_consumers and candidates < self.top_k:
            raise RefusalError(
                f"candidate_blocks={self.candidate_blocks} gives a consumer {candidates} tokens, "
                f"fewer than top_k={self.top_k}: raise candidate_blocks"
            )

    @property
    def has_consumers(self) -> bool:
        return "consumer" in (self.roles or ())

    @property
    def tile_tokens(self) -> int:
        return self.tile_top_k or round_up(2 * self.top_k, TILE_ROWS)

    @property
    def dense_length(self) -> int:
        """The longest context in which every row is dense."""
        if self.dense_below is not None:
            return max(self.dense_below, self.top_k)
        budgets = self.top_k, self.candidate_blocks, self.tile_tokens
        return DENSE_BELOW if budgets == (2048, 2048, 4096) else self.top_k

    def tail_start(self, prompt_len: int) -> int:
        """The position from which a request's rows select for themselves, once they select."""
        tail = (prompt_len - TAIL_ROWS) // TILE_ROWS * TILE_ROWS if self.query_tile > 1 else 0
        return max(tail, self.dense_length)

    def layer_roles(self, layers: int) -> tuple[Role, ...]:
        """The roles in a model of this many layers."""
        if self.roles is None:
            return tuple("dense" if i < 2 else "source" for i in range(layers))
        if len(self.roles) != layers:
            raise RefusalError(f"the sparse plan has {len(self.roles)} roles for {layers} layers")
        return tuple(self.roles)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the plan as JSON. A failed write leaves an existing file as it was."""
        plan = {"format": _FORMAT, "version": _VERSION, **dataclasses.asdict(self)}
        target = Path(path).expanduser().resolve()
        partial = target.with_name(f".{target.name}.{os.getpid()}")
        try:
            partial.write_text(json.dumps(plan, indent=2) + "\n", encoding="utf-8")
            partial.replace(target)
        except OSError as error:
            partial.unlink(missing_ok=True)
            raise RefusalError(f"cannot write {path}: {error.strerror}") from None

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        plan = read_json(Path(path).expanduser())
        try:
            if (kind := plan.pop("format", _FORMAT)) != _FORMAT:
                raise RefusalError(f"the format is {kind!r}, not {_FORMAT!r}")
            if (version := checks.integer("version", plan.pop("version", _VERSION))) > _VERSION:
                raise RefusalError(f"version {version} needs a newer dsa-jax")
            return cls(**_EARLIER_DEFAULTS.get(version, {}) | plan)
        except ValueError as error:
            raise RefusalError(f"{path}: {error}") from None


def _check_roles(roles: Sequence[Role]) -> tuple[Role, ...]:
    if not isinstance(roles, list | tuple):
        raise RefusalError(f"roles must be a list with one role for each layer, not {roles!r}")
    checks.known_names("role", roles, get_args(Role))
    for layer, role in enumerate(roles):
        if role in ("consumer", "reuse") and "source" not in roles[:layer]:
            raise RefusalError(f"roles: layer {layer} is a {role} layer with no source before it")
    return tuple(roles)

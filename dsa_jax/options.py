"""Turns `LLM`'s keywords into checked settings, before any long work."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from dsa_jax.engine.limits import SPAN_ROWS, Limits
from dsa_jax.models import checks
from dsa_jax.models.config import ModelConfig, load_config
from dsa_jax.models.hub import Location, locate
from dsa_jax.models.sparse_config import SparseConfig
from dsa_jax.pallas_kernels.dispatch import default_device

type Sparse = bool | SparseConfig | str | os.PathLike[str]

_DEFAULT_MODEL_LEN = 32768


@dataclasses.dataclass(frozen=True)
class Options:
    location: Location
    config: ModelConfig
    sparse: SparseConfig | None
    dtype: Any
    limits: Limits  # With 0 pages unless a number was asked for.


def resolve_options(
    model: str | os.PathLike[str],
    *,
    sparse: Sparse,
    dtype: Any,
    max_model_len: int | None,
    rope_scaling: Mapping[str, Any] | None,
    page_size: int,
    num_pages: int | None,
    max_num_seqs: int,
    max_num_batched_tokens: int,
    enable_prefix_caching: bool = True,
) -> Options:
    plan, dtype = _sparse_config(sparse), _dtype(dtype)
    limits = Limits(
        max_model_len=0
        if max_model_len is None
        else checks.integer("max_model_len", max_model_len, 2),
        # 16, so that a page of pairs is still whole blocks.
        page_size=_multiple("page_size", page_size, 16),
        num_pages=0 if num_pages is None else checks.integer("num_pages", num_pages),
        max_num_seqs=checks.integer("max_num_seqs", max_num_seqs),
        max_num_batched_tokens=_multiple(
            "max_num_batched_tokens", max_num_batched_tokens, SPAN_ROWS
        ),
        enable_prefix_caching=checks.flag("enable_prefix_caching", enable_prefix_caching),
        # For a single row, XLA on a CPU converts every bf16 weight and copies the cache.
        min_batch=4 if default_device().platform == "cpu" else 1,
    )
    location = locate(model)
    config = load_config(location.folder, rope_scaling)
    if limits.max_model_len > config.max_positions:
        raise ValueError(
            f"max_model_len={max_model_len} is beyond the model's {config.max_positions} "
            "positions: lower it, or extend the model with YaRN through rope_scaling"
        )
    length = limits.max_model_len or min(config.max_positions, _DEFAULT_MODEL_LEN)
    if plan is not None:
        plan = dataclasses.replace(plan, roles=plan.layer_roles(config.layers))
    return Options(location, config, plan, dtype, dataclasses.replace(limits, max_model_len=length))


def _multiple(name: str, value: Any, unit: int) -> int:
    if checks.integer(name, value, unit) % unit:
        raise ValueError(f"{name} must be a multiple of {unit}, not {value}")
    return int(value)


def _dtype(dtype: Any) -> Any:
    for known in map(jnp.dtype, (jnp.bfloat16, jnp.float32)):
        if (
            (dtype == known.name)
            if isinstance(dtype, str)
            else (dtype is not None and dtype == known)
        ):
            return known
    raise ValueError(f"dtype must be 'bfloat16' or 'float32', not {dtype!r}")


def _sparse_config(sparse: Sparse) -> SparseConfig | None:
    if isinstance(sparse, bool):
        return SparseConfig() if sparse else None
    if isinstance(sparse, str | os.PathLike):
        return SparseConfig.load(sparse)
    if not isinstance(sparse, SparseConfig):
        raise ValueError(
            f"sparse must be True, False, a SparseConfig or a plan's path, not {sparse!r}"
        )
    return sparse

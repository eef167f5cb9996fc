"""Turns `LLM`'s keywords into checked settings, before any long work."""

import dataclasses
import os
import warnings
from collections.abc import Mapping
from typing import Any, Literal, get_args

import jax.numpy as jnp
from jax.sharding import Mesh

from dsa_jax.common import checks
from dsa_jax.errors import RefusalError
from dsa_jax.models.config import ModelConfig, load_config
from dsa_jax.models.drafts.config import DraftConfig, load_draft_config
from dsa_jax.models.drafts.domino import Rollout
from dsa_jax.models.layers.cache import DeltaState, cache_shapes, state_shapes
from dsa_jax.models.loading.hub import Location, locate
from dsa_jax.models.sparse_config import SparseConfig
from dsa_jax.pallas_kernels.common.arrays import cdiv
from dsa_jax.pallas_kernels.common.dispatch import Implementation, choose_backend, default_device
from dsa_jax.pallas_kernels.heads import KVCache
from dsa_jax.pallas_kernels.selection import MAX_K
from dsa_jax.runtime.limits import SPAN_ROWS, Limits
from dsa_jax.sharding.mesh import MeshShape, build_mesh, build_meshes, list_sizes
from dsa_jax.sharding.rows import Layout

type Folder = str | os.PathLike[str]
type Sparse = bool | SparseConfig | Folder
type PoolPath = Literal["auto", "gather", "compact"]

DEFAULT_POOL_SIZE = 2048
_DEFAULT_MODEL_LEN = 32768


@dataclasses.dataclass(frozen=True)
class DraftOptions:
    location: Location = dataclasses.field(repr=False)
    config: DraftConfig
    pool_size: int | None  # None is the whole vocabulary.
    path: PoolPath

    def rollout(self, requests: int) -> Rollout:
        """One request's logits cost less to gather than the compact path's extra collectives."""
        compact = self.path == "compact" or (self.path == "auto" and requests > 1)
        return Rollout(self.pool_size, compact)


@dataclasses.dataclass(frozen=True)
class Options:
    """Its repr leaves out the folders, which may differ from host to host."""

    location: Location = dataclasses.field(repr=False)
    config: ModelConfig
    dtype: Any
    limits: Limits  # With 0 pages until they are asked for or chosen.
    draft: DraftOptions | None
    implementation: Implementation | None = None
    prefill: "Options | None" = None  # Where prefill has devices of its own.

    @property
    def mesh(self) -> MeshShape:
        return self.limits.mesh

    @property
    def sparse(self) -> SparseConfig | None:
        return self.limits.sparse

    @property
    def sides(self) -> list["Options"]:
        """Those of each mesh: decoding, and then prefill if it has its own."""
        return [self, self.prefill] if self.prefill else [self]

    def meshes(self) -> tuple[Mesh, ...]:
        return (
            build_meshes(self.mesh, self.prefill.mesh) if self.prefill else (build_mesh(self.mesh),)
        )

    def with_limits(self, **changes: Any) -> "Options":
        return dataclasses.replace(self, limits=dataclasses.replace(self.limits, **changes))

    def cache_shapes(self, pages: int, seats: int) -> list[KVCache | DeltaState]:
        """The target's layers, and then the draft's."""
        sizes = self.dtype, pages, self.limits.page_size, self.mesh.tp
        shapes: list[KVCache | DeltaState] = [*cache_shapes(self.config, self.sparse, *sizes)]
        if delta := self.config.delta:
            for layer in delta.layers:
                shapes[layer] = state_shapes(
                    delta, self.dtype, seats, self.limits.round_rows, self.mesh.tp
                )
        return [
            *shapes,
            *(cache_shapes(self.draft.config.body, None, *sizes) if self.draft else ()),
        ]


def resolve_options(
    model: Folder,
    *,
    mesh: Mapping[str, int] | None,
    cp_layout: Layout,
    prefill_mesh: Mapping[str, int] | None,
    prefill_page_size: int | None,
    sparse: Sparse,
    draft: Folder | None,
    draft_pool_size: int,
    draft_pool_path: PoolPath,
    dtype: Any,
    max_model_len: int | None,
    rope_scaling: Mapping[str, Any] | None,
    page_size: int,
    num_pages: int | None,
    max_num_seqs: int,
    max_num_batched_tokens: int,
    implementation: Implementation | None = None,
    enable_prefix_caching: bool = True,
) -> Options:
    choose_backend(implementation)
    checks.known_names("cp_layout", [cp_layout], get_args(Layout.__value__))
    plan, dtype = _sparse_config(sparse), _dtype(dtype)
    limits = Limits(
        max_model_len=0
        if max_model_len is None
        else checks.integer("max_model_len", max_model_len, 2),
        # 16, so that a page of pairs is still whole blocks.
        page_size=checks.multiple("page_size", page_size, 16),
        num_pages=0 if num_pages is None else checks.integer("num_pages", num_pages),
        max_num_seqs=checks.integer("max_num_seqs", max_num_seqs),
        max_num_batched_tokens=checks.multiple(
            "max_num_batched_tokens", max_num_batched_tokens, SPAN_ROWS
        ),
        enable_prefix_caching=checks.flag("enable_prefix_caching", enable_prefix_caching),
        # For a single row, XLA on a CPU converts every bf16 weight and copies the cache.
        min_batch=4 if default_device().platform == "cpu" else 1,
        mesh=_mesh_shape("mesh", mesh),
        cp_layout=cp_layout,
    )
    location = locate(model)
    config = load_config(location.folder, rope_scaling)
    if limits.max_model_len > config.max_positions:
        raise RefusalError(
            f"max_model_len={max_model_len} is beyond the model's {config.max_positions} "
            "positions: lower it, or extend the model with YaRN through rope_scaling"
        )
    length = limits.max_model_len or min(config.max_positions, _DEFAULT_MODEL_LEN)
    if plan is not None:
        # A DeltaNet layer has no keys to select among.
        roles = enumerate(plan.layer_roles(config.layers))
        plan = dataclasses.replace(
            plan, roles=[r if i in config.attention_layers else "dense" for i, r in roles]
        )
    if config.delta and limits.enable_prefix_caching:
        warnings.warn(
            "prefix caching is off: this model's DeltaNet state cannot be rebuilt from pages",
            stacklevel=4,
        )
        limits = dataclasses.replace(limits, enable_prefix_caching=False)
    drafting = _draft(draft, draft_pool_size, draft_pool_path, config, limits.mesh.tp)
    _check_mesh(limits.mesh, config, drafting)
    rows = drafting.config.block_size if drafting else 1
    limits = dataclasses.replace(limits, max_model_len=length, round_rows=rows, sparse=plan)
    options = Options(location, config, dtype, limits, drafting, implementation)
    return dataclasses.replace(options, prefill=_prefill(options, prefill_mesh, prefill_page_size))


def _prefill(
    options: Options, mesh: Mapping[str, int] | None, page_size: int | None
) -> Options | None:
    if mesh is None:
        if page_size is not None:
            raise RefusalError("prefill_page_size needs a prefill_mesh")
        return None
    limits, shape = options.limits, _mesh_shape("prefill_mesh", mesh)
    _check_mesh(shape, options.config, options.draft)
    size = (
        limits.page_size
        if page_size is None
        else checks.multiple("prefill_page_size", page_size, 16)
    )
    pages = cdiv(limits.num_pages * limits.page_size, size)
    return options.with_limits(mesh=shape, page_size=size, num_pages=pages)


def _mesh_shape(name: str, mesh: Mapping[str, int] | None) -> MeshShape:
    if not isinstance(mesh, Mapping | None):
        raise RefusalError(f"{name} must be a dict such as {{'cp': 2, 'tp': 2}}, not {mesh!r}")
    checks.known_names("mesh axis", mesh or (), MeshShape._fields)
    return MeshShape(**{n: checks.integer(f"the {name}'s {n}", x) for n, x in (mesh or {}).items()})


def _check_mesh(mesh: MeshShape, config: ModelConfig, draft: DraftOptions | None) -> None:
    if config.delta and mesh.cp > 1:
        raise RefusalError(
            f"cp={mesh.cp} cannot share out the rows of DeltaNet layers, which depend on each "
            "other: use tp or dp"
        )
    tp = mesh.tp
    configs = {"model": config} | ({"draft": draft.config.body} if draft else {})
    sizes = [
        n for n in range(1, config.heads + 1) if all(c.splits_over(n) for c in configs.values())
    ]
    for name, c in configs.items():
        if not c.splits_over(tp):
            delta = f", {c.delta.key_heads} DeltaNet key heads" if c.delta else ""
            raise RefusalError(
                f"tp={tp} cannot share out the {name}'s {c.heads} heads, {c.kv_heads} KV heads"
                f"{delta} and MLP of {c.mlp}: tp can be {list_sizes(sizes)}"
            )


def _draft(
    draft: Folder | None, pool_size: int, path: PoolPath, target: ModelConfig, tp: int
) -> DraftOptions | None:
    checks.known_names("draft_pool_path", [path], get_args(PoolPath.__value__))
    pool_size = checks.integer("draft_pool_size", pool_size, 0)
    location = None if draft is None else locate(draft, "draft")
    config = load_draft_config(location.folder, target) if location else None
    domino = config is not None and config.domino is not None
    if not domino and (pool_size, path) != (DEFAULT_POOL_SIZE, "auto"):
        raise RefusalError("draft_pool_size and draft_pool_path need a Domino draft")
    if location is None or config is None:
        return None
    if MAX_K < pool_size < target.vocab:
        raise RefusalError(
            f"draft_pool_size must be at most {MAX_K}, or 0 for all, not {pool_size}"
        )
    pool = pool_size if domino and 0 < pool_size < target.vocab else None
    if path == "auto" and (tp == 1 or pool is None):
        path = "gather"  # There is nothing to save.
    return DraftOptions(location, config, pool, path)


def _dtype(dtype: Any) -> Any:
    for known in map(jnp.dtype, (jnp.bfloat16, jnp.float32)):
        if (
            (dtype == known.name)
            if isinstance(dtype, str)
            else (dtype is not None and dtype == known)
        ):
            return known
    raise RefusalError(f"dtype must be 'bfloat16' or 'float32', not {dtype!r}")


def _sparse_config(sparse: Sparse) -> SparseConfig | None:
    if isinstance(sparse, bool):
        return SparseConfig() if sparse else None
    if isinstance(sparse, str | os.PathLike):
        return SparseConfig.load(sparse)
    if not isinstance(sparse, SparseConfig):
        raise RefusalError(
            f"sparse must be True, False, a SparseConfig or a plan's path, not {sparse!r}"
        )
    return sparse

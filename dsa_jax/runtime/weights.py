"""Opens the target's and the draft's checkpoints, and puts their weights on a mesh."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float

from dsa_jax.common.progress import Progress
from dsa_jax.errors import RefusalError
from dsa_jax.models.config import ModelConfig
from dsa_jax.models.drafts.config import DraftConfig
from dsa_jax.models.drafts.dflash import Draft
from dsa_jax.models.layers.fp8_format import Fp8Format
from dsa_jax.models.layers.linear import project
from dsa_jax.models.layers.ngram_table import NgramTable, NgramTableSpec
from dsa_jax.models.layers.weights import Weights, declared_parameters
from dsa_jax.models.loading.checkpoint import open_checkpoint
from dsa_jax.models.loading.fingerprint import WeightSource
from dsa_jax.models.loading.quantize import load_parameter
from dsa_jax.models.loading.random_weights import RandomWeights
from dsa_jax.models.transformer import Transformer
from dsa_jax.runtime.runner_config import RunnerConfig
from dsa_jax.sharding.collectives import gather_tp, on_ranks
from dsa_jax.sharding.fp8_parameters import Fp8Parameter
from dsa_jax.sharding.mesh import TP, WHOLE
from dsa_jax.sharding.parameters import Parameter

# The target's parameters and then the draft's, each with its array, or for FP8 its `Scaled`.
# Any n-gram tables are among them.
type Arrays = list[dict[Parameter | NgramTableSpec, Any]]


class Models(NamedTuple):
    target: Transformer
    draft: Draft | None


def parameters(config: RunnerConfig) -> list[list[Parameter]]:
    """The target's parameters, and then the draft's if there is one. Nothing is loaded."""
    draft = config.draft.config if config.draft else None
    return _parameters(config.model, draft, config.dtype, config.mesh.tp, config.fp8_formats)


def fp8_parameters(config: RunnerConfig) -> list[Fp8Parameter]:
    """Those of the target's and the draft's parameters that are held in FP8."""
    return [x for part in parameters(config) for x in part if isinstance(x, Fp8Parameter)]


@functools.lru_cache(maxsize=16)  # Sizing asks many times.
def _parameters(
    target: ModelConfig,
    draft: DraftConfig | None,
    dtype: Any,
    tp: int,
    fp8_formats: tuple[Fp8Format | None, ...],
) -> list[list[Parameter]]:
    builders: list[Callable[[Weights], object]] = [lambda weights: Transformer(weights, target)]
    if draft is not None:
        builders.append(lambda weights: Draft(weights, draft, lambda matrix: matrix))
    pairs = zip(builders, fp8_formats, strict=True)
    return [declared_parameters(build, dtype, tp, fp8) for build, fp8 in pairs]


def open_sources(config: RunnerConfig, progress: Progress) -> list[WeightSource]:
    """The target's weights and then the draft's, downloaded if need be, but not read yet."""
    if config.random_weights:
        return [RandomWeights(body) for body in config.bodies.values()]
    pairs = zip(config.locations, config.bodies.values(), strict=True)
    return [open_checkpoint(location, body, progress.visible) for location, body in pairs]


def check_sources(config: RunnerConfig, sources: list[WeightSource]) -> None:
    """Refuses checkpoints whose tensors are not those that their configs call for."""
    for source, wanted in zip(sources, parameters(config), strict=True):
        source.check(wanted)


def load_arrays(
    config: RunnerConfig, sources: list[WeightSource], mesh: Mesh, progress: Progress
) -> Arrays:
    """Reads checked sources onto a mesh. It changes nothing else, so it can be repeated."""
    platforms = jax.config.jax_platforms
    if config.model.tables and platforms and "cpu" not in platforms.split(","):
        raise RefusalError(
            "this model looks n-grams up on the host, for which JAX needs its CPU platform: "
            f"set JAX_PLATFORMS={platforms},cpu"
        )
    total = sum(math.prod(parameter.shape) for part in parameters(config) for parameter in part)
    arrays: Arrays = [{} for _ in sources]
    loaded = 0
    with progress.task("Loading weights", total) as report:
        for source, wanted, own in zip(sources, parameters(config), arrays, strict=True):
            own.update(source.tables.items())
            for parameter in wanted:
                loaded += math.prod(parameter.shape)
                report(loaded)
                own[parameter] = load_parameter(source, parameter, mesh, config.dtype)
    return arrays


def build_models(config: RunnerConfig, arrays: Arrays, mesh: Mesh) -> Models:
    """Models that share these arrays."""
    getters = [own.__getitem__ for own in arrays]
    tables = {spec: arrays[0][spec] for spec in config.model.tables}
    return _build(config, getters, tables, functools.partial(_project_embedding, mesh=mesh))


def abstract_models(config: RunnerConfig, mesh: Mesh) -> Models:
    """Models with a shape and a sharding for each array, which is enough to compile a step."""

    def get(parameter: Parameter) -> Any:
        return parameter.abstract(mesh)

    def project_embedding(embedding: Array, matrix: Array) -> Any:
        shape = embedding.shape[0], matrix.shape[0]
        return jax.ShapeDtypeStruct(shape, config.dtype, sharding=NamedSharding(mesh, WHOLE))

    return _build(config, [get, get], {}, project_embedding)


def _build(
    config: RunnerConfig,
    getters: list[Any],
    tables: dict[NgramTableSpec, NgramTable],
    project_embedding: Callable[[Array, Array], Array],
) -> Models:
    dtype, tp, fp8_formats = config.dtype, config.mesh.tp, config.fp8_formats
    weights = Weights(getters[0], dtype, tp, fp8_formats[0], tables=tables)
    target = Transformer(weights, config.model)
    if config.draft is None:
        return Models(target, None)
    project_vocabulary = functools.partial(project_embedding, target.embedding.table.matrix)
    weights = Weights(getters[1], dtype, tp, fp8_formats[1])
    return Models(target, Draft(weights, config.draft.config, project_vocabulary))


@functools.partial(jax.jit, static_argnames="mesh")
def _project_embedding(
    embedding: Float[Array, "V E"], matrix: Float[Array, "O E"], *, mesh: Mesh
) -> Float[Array, "V O"]:
    @on_ranks(mesh, (PartitionSpec(TP), WHOLE), WHOLE)
    def rank(embedding: Array, matrix: Array) -> Array:
        return gather_tp(project(embedding, matrix), axis=0)

    return rank(embedding, matrix)

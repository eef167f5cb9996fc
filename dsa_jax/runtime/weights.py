"""Puts the target's and the draft's weights on the mesh."""

import functools
import hashlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float

from dsa_jax.common.progress import Progress
from dsa_jax.errors import RefusalError
from dsa_jax.models.config import ModelConfig
from dsa_jax.models.drafts.dflash import Draft
from dsa_jax.models.layers.block import Weights, declared, head_tensor, project, tensor_shapes
from dsa_jax.models.loading.checkpoint import Checkpoint, random_tensor
from dsa_jax.models.qwen3 import Qwen3
from dsa_jax.runtime.runner_config import Options
from dsa_jax.sharding.collectives import gather_tp, on_ranks
from dsa_jax.sharding.mesh import TP
from dsa_jax.sharding.parameters import Parameter


class Models(NamedTuple):
    target: Qwen3
    draft: Draft | None


def parameters(options: Options) -> list[list[Parameter]]:
    """The target's, and then the draft's if there is one."""
    builders: list[Callable[[Weights], Any]] = [lambda weights: Qwen3(weights, options.config)]
    if draft := options.draft:
        builders.append(lambda weights: Draft(weights, draft.config, lambda matrix: matrix))
    return [declared(build, options.mesh.tp) for build in builders]


def load_models(
    options: Options, mesh: Mesh, random_weights: bool, progress: Progress
) -> tuple[Models, str]:
    """With the target's fingerprint. Both checkpoints are checked first."""
    sources, wanted = [(options.location, options.config)], parameters(options)
    if options.draft:
        sources.append((options.draft.location, options.draft.config.body))
    readers: list[Callable[..., Array]] = [random_tensor] * len(sources)
    for i, (location, config) in enumerate(() if random_weights else sources):
        location.fetch_weights(progress.visible)
        readers[i] = Checkpoint(location.folder, config, tensor_shapes(wanted[i])).read
    fingerprint = _fingerprint(options.config, readers[0])
    if options.sparse and options.sparse.calibrated_for not in (None, fingerprint):
        raise RefusalError(
            f"the sparse plan was calibrated for another model ({options.sparse.calibrated_for}, "
            f"and this is {fingerprint}): calibrate it again, or remove its calibrated_for"
        )
    total, loaded = sum(math.prod(p.shape) for part in wanted for p in part), 0
    with progress.task("Loading weights", total) as report:

        def get(read: Callable[..., Array], parameter: Parameter) -> Array:
            nonlocal loaded
            report(loaded := loaded + math.prod(parameter.shape))
            return parameter.load(mesh, functools.partial(read, dtype=options.dtype))

        getters = [functools.partial(get, read) for read in readers]
        tabulate = functools.partial(_tabulate, mesh=mesh)
        return _build(options, getters[0], getters[-1], tabulate), fingerprint


def _fingerprint(config: ModelConfig, read: Callable[..., Array]) -> str:
    """Of a few weights, which any fine-tuning changes. Saved plans rely on this recipe."""
    digest = hashlib.sha256(repr((config.layers, config.heads, config.hidden)).encode())
    layers = config.attention_layers
    for layer in sorted({layers[0], layers[len(layers) // 2], layers[-1]}):
        tensor = head_tensor(Weights(id) / "model" / "layers" / layer / "self_attn", config, "q")
        digest.update(
            np.asarray(read(tensor, np.s_[0:2, 0 : config.hidden], jnp.bfloat16)).tobytes()
        )
    return digest.hexdigest()[:16]


def abstract_models(options: Options, mesh: Mesh) -> Models:
    """With a shape and a sharding for each array, which is enough to compile a step."""

    def array(shape: tuple[int, ...], spec: PartitionSpec) -> Any:
        return jax.ShapeDtypeStruct(shape, options.dtype, sharding=NamedSharding(mesh, spec))

    def get(parameter: Parameter) -> Any:
        return array(parameter.shape, parameter.spec)

    return _build(options, get, get, lambda e, w: array((e.shape[0], w.shape[0]), PartitionSpec()))


def _build(
    options: Options,
    get: Callable[[Parameter], Array],
    get_draft: Callable[[Parameter], Array],
    tabulate: Callable[[Array, Array], Array],
) -> Models:
    target = Qwen3(Weights(get, options.mesh.tp), options.config)
    if options.draft is None:
        return Models(target, None)
    tabulate_tokens = functools.partial(tabulate, target.lexicon.embedding.get_value())
    weights = Weights(get_draft, options.mesh.tp)
    return Models(target, Draft(weights, options.draft.config, tabulate_tokens))


@functools.partial(jax.jit, static_argnames="mesh")
def _tabulate(
    embedding: Float[Array, "V E"], matrix: Float[Array, "O E"], *, mesh: Mesh
) -> Float[Array, "V O"]:
    @on_ranks(mesh, (PartitionSpec(TP), PartitionSpec()), PartitionSpec())
    def rank(embedding: Array, matrix: Array) -> Array:
        return gather_tp(project(embedding, matrix), axis=0)

    return rank(embedding, matrix)

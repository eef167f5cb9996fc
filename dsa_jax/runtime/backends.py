"""Which implementation runs each of an engine's operations."""

import functools
import warnings

from dsa_jax.models.layers.cache import index_dtype
from dsa_jax.pallas_kernels import tiles
from dsa_jax.pallas_kernels.common import dispatch
from dsa_jax.pallas_kernels.scoring import scoring_obstacle
from dsa_jax.runtime.runner_config import Options

_ALWAYS, _WHEN_SPARSE = ("top-k", "attention", "norms and RoPE"), ("scoring", "tile scoring")


def _obstacles(options: Options | None) -> dict[str, str | None]:
    """For each operation that the engine uses, why no kernel takes this model, if none does."""
    if options is None:
        return dict.fromkeys(_ALWAYS + _WHEN_SPARSE)
    config, found = options.config, dict[str, str | None].fromkeys(_ALWAYS)
    for body in [config, *([options.draft.config.body] if options.draft else [])]:
        if obstacle := dispatch.head_obstacle(options.dtype, body.head_dim):
            found |= dict.fromkeys(_ALWAYS[1:], obstacle)
    if options.sparse:
        dtype, heads = index_dtype(options.dtype), config.heads // options.mesh.tp
        found["scoring"] = scoring_obstacle(dtype, heads, config.head_dim)
        if options.sparse.query_tile > 1:
            queries = tiles.SCORING_ROWS * config.heads // max(config.kv_heads, options.mesh.tp)
            found["tile scoring"] = tiles.mass_obstacle(dtype, queries, config.head_dim)
    return found


def describe(options: Options | None) -> dict[str, str]:
    """Each operation's implementation. Raises if the one that was asked for cannot run them all."""
    asked, found = options.implementation if options else None, {}
    for operation, obstacle in _obstacles(options).items():
        backend = dispatch.choose_backend(asked, obstacle)
        found[operation] = dispatch.LABELS[backend.name if backend else "xla"]
        if obstacle and not asked and dispatch.choose_backend(None):
            found[operation] += f" (not a kernel: {obstacle})"
    return found


def install_hint() -> str | None:
    """What to install, on a card that has kernels only with the `triton` extra."""
    card = dispatch.default_card()
    if card is None or card.capability < 80 or dispatch.choose_backend(None):
        return None
    kind = dispatch.default_device().device_kind
    return f"{kind} runs plain XLA, which is slow, since {dispatch.missing_triton()}"


def check_backends(options: Options) -> None:
    for side in options.sides:
        describe(side)
    if options.implementation is None and (hint := install_hint()):
        _warn_once(hint)


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=5)

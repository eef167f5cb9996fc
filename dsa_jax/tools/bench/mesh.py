"""Each axis of a mesh beside one device, on the same work."""

import functools
import gc
import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from dsa_jax.config import EngineConfig
from dsa_jax.engine import offline
from dsa_jax.engine.builder import build_engine
from dsa_jax.engine.engine import Engine
from dsa_jax.errors import RefusalError
from dsa_jax.pallas_kernels.common.dispatch import default_device
from dsa_jax.runtime import runner_config
from dsa_jax.sharding.mesh import MeshShape, mesh_obstacle
from dsa_jax.tools.bench import workloads
from dsa_jax.tools.bench.measure import Prompts, greedy, precompile, time_decoding, timed
from dsa_jax.tools.bench.trace import traced
from dsa_jax.tools.bench.workloads import Row

_CONTEXT = 1024  # Of each request that decodes.
_BATCH = 32  # Requests on each replica.
_DRAFTED_BATCH = 8  # Below `LARGE_BATCH`, so that all rounds are alike.
_COUNTED_STEPS = 4
_SPEED_UPS = {
    "prefill_tokens_per_second": "prefill_speed_up",
    "decode_tokens_per_second": "decode_speed_up",
    "batch_tokens_per_second": "batch_speed_up",
    "rounds_per_second": "decode_speed_up",
    "batch_rounds_per_second": "batch_speed_up",
}


class Variant(NamedTuple):
    """One engine to time."""

    mesh: MeshShape
    pool_path: str | None = None  # None runs without the draft.
    capture_collectives: bool = False

    def apply(self, settings: EngineConfig) -> EngineConfig:
        own: dict[str, Any] = {"draft_pool_path": self.pool_path}
        if self.pool_path is None:
            own |= {"draft": None, "draft_pool_size": None}
        return settings.replace(
            mesh=self.mesh._asdict(), capture_collectives=self.capture_collectives, **own
        )


def variants(settings: EngineConfig) -> list[Variant]:
    """One device, then each axis alone, and on GPUs those meshes again with captured collectives.

    An axis has the size that `settings.mesh` gives it. Without a mesh, each takes all the devices
    that it can. The captured ones go last, since they might hang.
    """
    if settings.prefill_mesh or settings.capture_collectives or settings.draft_pool_path != "auto":
        raise RefusalError(
            "--suite mesh chooses its own variants: drop --prefill-mesh, --capture-collectives "
            "and --draft-pool-path"
        )
    [config] = runner_config.resolve(settings.replace(mesh=None))
    platform = default_device().platform
    count = len(jax.local_devices(backend=platform))
    tp = max(size for size in config.valid_tp_sizes() if size <= count)
    sizes = settings.mesh or {"tp": tp, "cp": count, "dp": count}
    shapes = [MeshShape(**{axis: size}) for axis, size in sizes.items() if size > 1]
    if not shapes:
        raise RefusalError(f"--suite mesh needs an axis of several devices, and JAX finds {count}")
    for shape in shapes:
        if obstacle := mesh_obstacle(shape):
            raise RefusalError(obstacle)
        runner_config.resolve(settings.replace(mesh=shape._asdict()))  # Refuses a bad split.

    found = [Variant(shape) for shape in (MeshShape(), *shapes)]
    if config.draft:
        paths = ("gather", "compact") if config.draft.config.domino else ("auto",)
        found.append(Variant(MeshShape(), "auto"))
        found += [Variant(shape, path) for shape in shapes if shape.tp > 1 for path in paths]
    if platform in runner_config.CUDA_GRAPH_PLATFORMS:
        found += [x._replace(capture_collectives=True) for x in found if x.mesh.size > 1]
    return found


def meshes(settings: EngineConfig) -> Iterator[Row]:
    """A row for each of `variants`. One that cannot be built, as for want of memory, says why."""
    one_device: Row = {}
    for variant in variants(settings):
        row: Row = {"mesh": str(variant.mesh), "captured": variant.capture_collectives}
        if variant.pool_path:
            row["draft_pool_path"] = variant.pool_path
        figures = _measure(variant.apply(settings))
        if variant.mesh.size == 1:
            one_device |= figures
        else:
            for rate in (x for x in _SPEED_UPS if x in figures and x in one_device):
                figures[_SPEED_UPS[rate]] = figures[rate] / one_device[rate]
        yield row | figures


def _measure(settings: EngineConfig) -> Row:
    gc.collect()  # The last engine must have given its memory back.
    try:
        engine = build_engine(settings)
    except RefusalError as error:
        return {"refused": str(error)}
    return _time_rounds(engine) if engine.config.draft else _time_steps(engine)


def _decoding_prompts(engine: Engine, per_replica: int) -> Prompts:
    """Prompts for as many requests as can decode at once, up to `per_replica` on each replica."""
    limits = engine.config.limits
    length = min(_CONTEXT, workloads.prompt_lengths(limits.max_model_len)[-1])
    pages = limits.pages_for(limits.cached_positions(length + workloads.OUTPUT_TOKENS))
    count = min(per_replica, limits.max_num_seqs, limits.num_pages // pages) * limits.mesh.dp
    return _random_prompts(engine, np.random.default_rng(0), count, length)


def _random_prompts(engine: Engine, rng: np.random.Generator, count: int, length: int) -> Prompts:
    return rng.integers(engine.config.model.vocab_size, size=(count, length)).tolist()


def _time_steps(engine: Engine) -> Row:
    batch, steps = _decoding_prompts(engine, _BATCH), workloads.OUTPUT_TOKENS - 1
    longest = workloads.prompt_lengths(engine.config.limits.max_model_len)[-1]
    long_prompt = functools.partial(_random_prompts, engine, np.random.default_rng(1), 1, longest)
    precompile(engine, [long_prompt(), batch[:1], batch])
    _, *prefills = (timed(engine, long_prompt, greedy(1)).seconds for _ in range(4))
    alone, together = (time_decoding(engine, x, steps + 1).seconds for x in (batch[:1], batch))
    row: Row = {
        "prompt_tokens": longest,
        "prefill_tokens_per_second": longest / statistics.median(prefills),
        "decode_tokens_per_second": steps / alone,
        "batch": len(batch),
        "batch_tokens_per_second": len(batch) * steps / together,
    }
    if default_device().platform == "gpu":
        row["launches_per_step"] = launches_per_step(engine, batch[:1])
    return row


def _time_rounds(engine: Engine) -> Row:
    batch = _decoding_prompts(engine, _DRAFTED_BATCH)
    precompile(engine, [batch[:1], batch])

    def rate(prompts: Prompts) -> float:
        seconds, results = time_decoding(engine, prompts, workloads.OUTPUT_TOKENS)
        return max(len(result.metrics.accepted) for result in results) / seconds

    alone, together = rate(batch[:1]), rate(batch)
    return {"rounds_per_second": alone, "batch": len(batch), "batch_rounds_per_second": together}


def launches_per_step(engine: Engine, prompts: Prompts) -> float:
    """How often the host puts work on its first GPU in a decoding step, without a draft.

    A CUDA graph counts once, as does each kernel, collective and copy outside of one. The prefill
    is left out by taking the difference between two runs.
    """

    def launches(tokens: int) -> int:
        with traced() as kernels:
            offline.generate(engine, prompts, greedy(tokens))
        return len({kernel.launch for kernel in kernels})

    # XLA records a program's graph only on its second run, and a cached prompt has another program.
    for _ in range(3):
        offline.generate(engine, prompts, greedy(2))
    return (launches(2 + _COUNTED_STEPS) - launches(2)) / _COUNTED_STEPS

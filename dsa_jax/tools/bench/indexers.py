"""Times one layer of each model with a trained indexer, over a whole prompt of random values.

The cost of a row is linear in its position. So of every 8,192 rows the middle 2,048 are timed, and
count four times.
"""

import collections
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from dsa_jax.models.layers.block_indexer import as_slots
from dsa_jax.models.layers.rows import Rows
from dsa_jax.pallas_kernels import Selection, paged_attention, select_source, selected_attention
from dsa_jax.pallas_kernels.attention import attend_to_slots
from dsa_jax.pallas_kernels.attention.union import max_tile_rows
from dsa_jax.pallas_kernels.common.arrays import FP8
from dsa_jax.pallas_kernels.common.dispatch import has_fp8
from dsa_jax.tools.bench.kernels import PAGE, K, normal
from dsa_jax.tools.bench.timing import Result, Timing, time_jax

CONTEXT, STRIDE, CHUNK = 128 * K, 8192, 2048
_SPAN_ROWS, _BUDGET, _BLOCK = 32, 2048, 4
# With this much noise on one query, neighbouring rows share about 90% of their blocks at 128K.
_NEIGHBOURS_NOISE = 0.07

# For a chunk's rows, each part of the layer by name: a function and its arguments.
type Layer = Callable[[Rows], dict[str, tuple[Any, ...]]]


def _random(seed: int, *shape: int, dtype: Any = jnp.bfloat16) -> Float[Array, "..."]:
    return normal(seed, shape, jnp.bfloat16).astype(dtype)


@functools.partial(jax.jit, static_argnames="block")
def _select(q: Array, keys: Array, scales: Array | None, rows: Rows, block: int) -> Selection:
    operands = q, keys, jnp.ones(q.shape[:2]), rows.page_table, rows.lengths // block
    return select_source(*operands, _BUDGET // block, key_scales=scales, num_blocks=None)


_select_tokens = functools.partial(_select, block=1)
_select_blocks = functools.partial(_select, block=_BLOCK)
_attend_to_latents = functools.partial(selected_attention, value_dim=512)


def _attend_to_blocks(q: Array, keys: Array, values: Array, best: Selection, rows: Rows) -> Array:
    tile_rows = max_tile_rows(q.shape[1] // keys.shape[2])
    return attend_to_slots(q, keys, values, *as_slots(best, rows, _BLOCK, PAGE, tile_rows))


def _deepseek(dtype: Any) -> Layer:
    pages = CONTEXT // PAGE
    scales = jnp.ones((pages, PAGE)) if dtype == FP8 else None
    index = _random(0, CHUNK, 64, 128, dtype=dtype), _random(1, pages, PAGE, 128, dtype=dtype)
    q, latents = _random(2, CHUNK, 128, 576), _random(3, pages, PAGE, 1, 576, dtype=dtype)

    def parts(rows: Rows) -> dict[str, tuple[Any, ...]]:
        best = _select_tokens(*index, scales, rows)
        return {
            "scoring and top-k": (_select_tokens, *index, scales, rows),
            "attention": (_attend_to_latents, q, latents, None, best.slots),
        }

    return parts


def _flash_next(noise: float) -> Layer:
    pages = CONTEXT // PAGE
    shared = _random(0, CHUNK // _SPAN_ROWS, 4, 128).repeat(_SPAN_ROWS, axis=0)
    index = shared + noise * _random(1, CHUNK, 4, 128), _random(2, pages, PAGE // _BLOCK, 128), None
    qkv = _random(3, CHUNK, 24, 256), *(_random(seed, pages, PAGE, 2, 256) for seed in (4, 5))
    return lambda rows: {
        "scoring and top-k": (_select_blocks, *index, rows),
        "attention": (_attend_to_blocks, *qkv, _select_blocks(*index, rows), rows),
        "dense attention": (paged_attention, *qkv, rows.page_table, rows.lengths),
    }


def _time_layer(label: str, layer: Layer) -> Iterator[Result]:
    pages = np.random.default_rng(0).permutation(CONTEXT // PAGE).astype(np.int32)
    timings = collections.defaultdict[str, list[Timing]](list)
    for end in range((STRIDE + CHUNK) // 2, CONTEXT, STRIDE):
        starts = jnp.arange(end - CHUNK, end, _SPAN_ROWS)
        table = jnp.tile(pages[: 1 << (end // PAGE - 1).bit_length()], (len(starts), 1))
        rows = Rows.of_spans(starts, starts + _SPAN_ROWS, table, _SPAN_ROWS, PAGE)
        for name, call in layer(rows).items():
            timings[name].append(time_jax(*call))
    for name, chunks in timings.items():
        microseconds = sum(x.microseconds for x in chunks) * STRIDE / CHUNK
        temporaries = max(x.temporary_bytes or 0 for x in chunks)
        yield Result(f"{label}: {name}", Timing(microseconds, temporaries), {})


def bench_indexers() -> Iterator[Result]:
    yield from _time_layer("DeepSeek-V3.2", _deepseek(jnp.bfloat16))
    if has_fp8():
        yield from _time_layer("DeepSeek-V3.2, FP8 cache", _deepseek(FP8))
    yield from _time_layer("Qwen3.8-Flash-Next, similar neighbours", _flash_next(_NEIGHBOURS_NOISE))
    yield from _time_layer("Qwen3.8-Flash-Next, unrelated neighbours", _flash_next(100))

"""Tiles of rows that share a list of slots, and `selected_attention`'s scale."""

import jax.numpy as jnp
import numpy as np
import pytest

from dsa_jax.pallas_kernels import selected_attention
from dsa_jax.pallas_kernels.attention import attend_to_slots, union
from dsa_jax.pallas_kernels.common.arrays import FP8
from tests.pallas_kernels import oracle
from tests.pallas_kernels.test_attention import assert_row, operands


def selections(rng, tiles, tile_rows, width, num_ids):
    """The first row has a full list, and the second none."""
    counts = [width, 0, *rng.integers(width + 1, size=tiles * tile_rows - 2)]
    ids = [oracle.padded(rng.permutation(num_ids)[:count], width) for count in counts]
    return np.reshape(ids, (tiles, tile_rows, width))


def test_a_union_holds_each_id_once_with_the_rows_that_chose_it(monkeypatch):
    monkeypatch.setattr(union, "MEMORY_BUDGET", 2 * 4 * 12)  # Two tiles at a time.
    ids = selections(np.random.default_rng(0), 5, 4, 6, 12)
    found = union.union(jnp.asarray(ids), jnp.asarray(100 + ids), 12)
    for tile, entries, masks, count in zip(ids, *map(np.asarray, found), strict=True):
        chosen = set(tile.ravel()) - {-1}
        wanted = {100 + i: sum(1 << t for t, row in enumerate(tile) if i in row) for i in chosen}
        assert count == len(wanted) and not masks[count:].any()
        assert dict(zip(entries[:count], masks[:count], strict=True)) == wanted


def test_a_tile_fills_at_most_64_pairs():
    assert list(map(union.max_tile_rows, (1, 3, 12, 32, 33))) == [16, 16, 4, 2, 1]


def check_tiles(implementation, tiles, tile_rows, heads, width, dtype=jnp.bfloat16):
    rng = np.random.default_rng(0)
    q, keys, values = operands(rng, tiles * tile_rows, *heads, 2 * width, 1, dtype)
    ids = selections(rng, tiles, tile_rows, width, 2 * width)
    slots, masks, counts = union.union(ids, ids, 2 * width)
    found = attend_to_slots(
        q, keys, values, slots, counts.repeat(tile_rows), masks, implementation=implementation
    )
    for row, own_q, own in zip(np.asarray(found), q, ids.reshape(-1, width), strict=True):
        assert_row(row, own_q, keys[own[own >= 0], 0], values[own[own >= 0], 0])


def test_each_row_of_a_tile_attends_to_its_own_selection(implementation):
    check_tiles(implementation, 2, 4, (6, 2, 64), 50)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tile_rows", "heads", "dtype"), [(4, (24, 2, 256), FP8), (16, (3, 1, 256), jnp.bfloat16)]
)
def test_tiles_of_a_published_shape(kernels, tile_rows, heads, dtype):
    check_tiles(kernels, 8, tile_rows, heads, 300, dtype)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, pytest.param(FP8, marks=pytest.mark.slow)])
def test_a_scale_replaces_the_usual_one(implementation, dtype):
    q, keys, values = operands(np.random.default_rng(0), 1, 2, 1, 64, 40, 1, dtype)
    slots = np.arange(40, dtype=np.int32)[None]
    [found] = selected_attention(
        q, keys, values, slots, scale=1 / 32, implementation=implementation
    )
    assert_row(found, (q[0] / 4).astype(q.dtype), keys[:, 0], values[:, 0])

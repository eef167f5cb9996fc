"""Row layouts, and the indexer on rows that were shared out by them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

from dsa_jax.models.layers.rows import Rows
from dsa_jax.pallas_kernels import select_consumer, select_source
from dsa_jax.pallas_kernels.heads import KVCache
from dsa_jax.sharding.collectives import gather_cp, on_ranks
from dsa_jax.sharding.mesh import CP, MeshShape, build_mesh
from dsa_jax.sharding.rows import assign
from tests.pallas_kernels import oracle

each_layout = pytest.mark.parametrize("layout", ["interleave", "zigzag"])
PAGE, WIDTH, HEADS, DIM, K, BLOCKS, TAIL = 16, 12, 4, 8, 12, 3, 3
ROWS, TAILS = 104, 6  # What ranks are padded to, so that cases share their programs.


def test_interleave_runs_across_requests():
    assert assign([3, 4], 2, "interleave").rank.tolist() == [0, 1, 0, 1, 0, 1, 0]


def test_zigzag_pairs_a_requests_first_run_with_its_last():
    assert assign([12, 6], 3, "zigzag").rank.tolist() == [
        *np.repeat([0, 1, 2, 2, 1, 0], 2),
        0,
        1,
        2,
        2,
        1,
        0,
    ]


@each_layout
def test_ranks_stay_even_and_keep_their_order(layout):
    rng = np.random.default_rng(0)
    for _ in range(200):
        ranks, counts = rng.integers(1, 9), rng.integers(1, rng.choice([3, 40]), rng.integers(9))
        assignment, total = assign(counts.tolist(), ranks, layout), counts.sum()
        assert assignment.max_per_rank == -(-total // ranks)
        spread = assignment.scatter(np.arange(total), assignment.max_per_rank + 1, -1).reshape(
            ranks, -1
        )
        for rank, held in enumerate(spread):
            own = np.flatnonzero(assignment.rank == rank)
            np.testing.assert_array_equal(held, oracle.padded(own, len(held)))


@functools.partial(jax.jit, static_argnames=("mesh", "ratio"))
def select_on_ranks(cache, local, mesh, ratio):
    @on_ranks(mesh, (PartitionSpec(), PartitionSpec(CP)), PartitionSpec(CP))
    def rank(cache, local):
        q, keys, weights, starts, ends, table, tail = local
        rows = Rows.of_spans(starts, ends, table, 1, PAGE)
        cache = cache.write(*gather_cp((rows.slots, keys, keys)))
        # Room for 5 rows of scores, so that there are several chunks.
        options = {"compress_ratio": ratio, "memory_budget": 5 * 4 * WIDTH * PAGE // ratio}
        source = select_source(
            q, cache.index_keys, weights, table, rows.lengths, K,
            num_blocks=BLOCKS, publish_rows=tail, **options,
        )  # fmt: skip
        lengths = jnp.where(tail >= 0, rows.lengths[tail], 0)
        consumer = select_consumer(
            -q[tail],
            cache.index_keys,
            weights[tail],
            table[tail],
            source.blocks,
            lengths,
            K,
            **options,
        )
        return source, consumer.positions, cache.keys[None]

    return rank(cache, local)


@each_layout
@pytest.mark.parametrize("ratio", [1, 2])
@pytest.mark.parametrize(
    ("ranks", "cached", "extend", "weights"),
    [
        pytest.param(2, [0], [96], (1, 3), id="96 rows"),
        pytest.param(8, [0], [97], (-2, 3), id="97 rows, mixed weights, ranks with no tail"),
        pytest.param(2, [80, 33], [60, 37], (-2, 0), id="cached prefixes, negative weights"),
        pytest.param(2, [70, 90], [1, 3], (-2, 3), id="extend lengths 1 and 3"),
        pytest.param(8, [101], [2], (-2, 3), id="2 real rows on 8 ranks"),
    ],
)
def test_each_rank_selects_for_its_own_rows(devices, ranks, cached, extend, weights, ratio, layout):
    devices(ranks)
    rng = np.random.default_rng(ranks)
    tables = rng.permutation(2 * WIDTH).reshape(2, WIDTH).astype(np.int32)
    keys = rng.integers(-2, 3, (2, WIDTH * PAGE, 1, DIM)).astype(np.float32)
    index_keys = keys.reshape(2, -1, ratio, 1, DIM).mean(2)

    def paged(x, lengths):
        """Positions from these lengths on are wrong until they are written."""
        x, size = x.copy(), x.shape[1] // WIDTH
        for request in range(2):
            x[request, [*lengths, 0][request] * size // PAGE :] = 9
        return x.reshape(-1, size, 1, DIM)[np.argsort(tables.ravel())]

    request = np.arange(len(extend)).repeat(extend)
    position = np.concatenate(
        [np.arange(c, c + n) for c, n in zip(cached, extend, strict=True)], dtype="i4"
    )
    q = rng.integers(-1, 2, (len(request), HEADS, DIM)).astype(np.float32)
    weights = rng.integers(*weights, q.shape[:2]).astype(np.float32)
    totals = np.add(cached, extend)
    tail_rows = np.flatnonzero(position >= totals[request] - TAIL)

    assignment, size = assign(extend, ranks, layout), ROWS // ranks
    tail = assignment.subset(tail_rows)
    per_row = q, keys[request, position], weights, position, position + 1, tables[request]
    local = [assignment.scatter(x, size) for x in per_row]
    local.append(tail.scatter(assignment.local_index[tail_rows].astype(np.int32), TAILS, -1))
    cache = KVCache(paged(keys, cached), paged(keys, cached), paged(index_keys, cached))
    mesh = build_mesh(MeshShape(cp=ranks))
    source, consumed, written = jax.device_get(select_on_ranks(cache, local, mesh, ratio))

    def scores(r, sign):
        seen = index_keys[request[r], : (position[r] + 1) // ratio]
        return oracle.scores_row(sign * q[r], seen, np.ones(seen.shape[:2]), weights[r], "relu")[0]

    def selected(r, sign, blocks=None):
        return oracle.padded(
            oracle.select_row(scores(r, sign), position[r] + 1, K, ratio, blocks), K
        )

    wanted = np.stack([selected(r, 1) for r in range(len(q))]).astype(int)
    np.testing.assert_array_equal(source.positions, assignment.scatter(wanted, size, -1))
    slots = tables[request[:, None], wanted // PAGE] * PAGE + wanted % PAGE
    np.testing.assert_array_equal(
        source.slots, assignment.scatter(np.where(wanted < 0, -1, slots), size, -1)
    )
    blocks = np.stack([oracle.candidate_blocks_row(scores(r, 1), BLOCKS) for r in tail_rows])
    np.testing.assert_array_equal(source.blocks, tail.scatter(blocks, TAILS, -1))
    wanted = np.stack([selected(r, -1, own) for r, own in zip(tail_rows, blocks, strict=True)])
    np.testing.assert_array_equal(consumed, tail.scatter(wanted, TAILS, -1))
    np.testing.assert_array_equal(written, [paged(keys, totals)] * ranks)
    np.testing.assert_array_equal(tail.rank, assignment.rank[tail_rows])
    assert ranks < 8 or len(set(tail.rank)) < ranks

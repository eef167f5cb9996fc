"""Which decoding sequences read their common prefix together, and in which chunks."""

import random

import pytest

from dsa_jax.engine.sequence import Sequence
from dsa_jax.engine.shared_prefixes import find_groups, lay_out
from dsa_jax.engine.step import Work
from tests.support import greedy


def decoding(*page_lists, replica=0):
    """Work for sequences that have filled these pages of 16, and write to one of their own."""
    work = []
    for i, pages in enumerate(page_lists):
        sequence = Sequence([1], greedy(), 10**6)
        sequence.pages, sequence.replica = [*pages, -1 - i], replica
        work.append(Work(sequence, 16 * len(pages), 16 * len(pages) + 1, True))
    return work


def test_the_groups_are_those_that_save_the_most():
    def groups(*page_lists, least=1):
        work = decoding(*page_lists)
        index = {piece.sequence: i for i, piece in enumerate(work)}
        return [
            (sorted(map(index.get, x.members)), x.length) for x in find_groups(work, 16, 1, least)
        ]

    system, first, second = [0], list(range(1, 9)), list(range(9, 17))
    assert groups(*[system + first] * 4, least=3 * 144 + 1) == []
    assert groups(*[system + first] * 4, least=3 * 144) == [([0, 1, 2, 3], 144)]
    by_document = groups(system + first, system + second, system + first, system + second, [20])
    assert by_document == [([0, 2], 144), ([1, 3], 144)]
    assert groups([*first, 20], [*first, 21], [*first, 20], first) == [([0, 1, 2, 3], 128)]
    # Each replica numbers its own pages.
    assert find_groups(decoding(first) + decoding(first, replica=1), 16, 1, 1) == []


@pytest.mark.parametrize("seed", range(20))
def test_a_rows_chunks_cover_its_prefix_once_in_pages_that_it_has(seed):
    rng = random.Random(seed)
    stems = [list(range(100 * i, 100 * i + 9)) for i in range(rng.choice([1, 5, 60]))]
    work = decoding(*(rng.choice(stems)[: rng.randrange(10)] for _ in range(rng.randint(2, 150))))
    size = rng.choice([1, 1, 4, 5])  # Of a round.
    rows_of = {piece.sequence: range(i * size, (i + 1) * size) for i, piece in enumerate(work)}
    groups = find_groups(work, 16, size, 1)
    shared = lay_out(groups, rows_of, len(work) * size)
    assert (shared.own_starts > 0).any() == bool(groups)
    for row, places in enumerate(shared.places):
        piece, covered = work[row // size], []
        for place in places[places >= 0]:
            chunk = place // 16
            assert shared.rows.flat[place] == row
            pages, leader = -(-shared.ends[chunk] // 16), work[shared.rows[chunk, 0] // size]
            assert leader.sequence.pages[:pages] == piece.sequence.pages[:pages]
            covered += range(shared.starts[chunk], shared.ends[chunk])
        assert covered == list(range(shared.own_starts[row]))
        assert len(covered) <= piece.start

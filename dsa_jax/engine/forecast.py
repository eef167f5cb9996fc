"""Guesses which buckets some requests will come to, so that their programs compile in time.

A wrong guess costs only waiting: no step depends on which programs are ready.
"""

from dsa_jax.engine.sequence import Sequence
from dsa_jax.runtime.buckets import Bucket, buckets_of
from dsa_jax.runtime.limits import Limits


def likely_buckets(limits: Limits, sequences: list[Sequence]) -> list[Bucket]:
    """In the order in which a batch meets them: as it prefills, and then as it dwindles."""
    ranks, longest = limits.mesh.dp * limits.mesh.cp, max((s.max_len for s in sequences), default=0)
    rows = sum(s.length - s.cached_len for s in sequences if not s.decoding) / ranks
    shares = len({tuple(s.token_ids[: limits.page_size]) for s in sequences}) < len(sequences)
    selects, has_tiles = limits.selects(longest), False
    if limits.sparse is not None:
        has_tiles = limits.sparse.tail_start(longest) > limits.sparse.dense_length

    def is_likely(bucket: Bucket) -> bool:
        if bucket.rows:
            # One request's last chunk has only one size, and no guess would be worth its time.
            is_sized = bucket.rows < 2 * rows and (len(sequences) > 1 or bucket.extras > 0)
            return is_sized and (shares or selects or has_tiles or not bucket.extras)
        is_sized = bucket.sequences < 2 * max(len(sequences) / ranks, limits.min_batch)
        is_needed = shares if bucket.shares and not selects else selects or not bucket.extras
        return is_sized and is_needed

    return sorted(filter(is_likely, buckets_of(limits)), key=lambda x: (-x.rows, -x.sequences))

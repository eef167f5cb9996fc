"""Estimates a step's time from the bytes that it moves and the arithmetic that it does.

Every size that trades one against the other comes from here: a prefill's chunk, a draft's round,
a burst. Nothing here reads a clock, so an offline run repeats bit for bit.
"""

import math
from typing import NamedTuple

from dsa_jax.models.layers.delta_net import DeltaNetSpec
from dsa_jax.models.layers.experts import ExpertsSpec
from dsa_jax.pallas_kernels.common import dispatch
from dsa_jax.pallas_kernels.delta_step import MOST_WAITING
from dsa_jax.runtime.buckets import Bucket
from dsa_jax.runtime.footprint import footprint
from dsa_jax.runtime.runner_config import RunnerConfig
from dsa_jax.runtime.weights import draft_head_bytes, parameters

_LONGEST_BURST = 8
_ROUND_SHARE = 0.3  # By how much several rows of a sequence lengthen a layer's small kernels.


class Hardware(NamedTuple):
    """What a device sustains. Only the ratios matter, so rough figures do."""

    bytes_per_second: float
    flops_per_second: float  # In bfloat16.
    layer_seconds: float = 25e-6  # A layer's small kernels, and the gaps between them.
    host_seconds: float = 5e-3  # To read and schedule a step, with a server's threads beside.


# By compute capability, for its commonest card. The H100's are measured, and the others are its
# shares of their data sheets. A CPU has 0.
HARDWARE = {
    0: Hardware(2e10, 2e11),
    80: Hardware(1.8e12, 2.1e14),
    86: Hardware(8.5e11, 7e13),
    89: Hardware(8e11, 1.6e14),
    90: Hardware(3.07e12, 6.5e14),
    100: Hardware(7e12, 1.5e15),
    120: Hardware(1.6e12, 2e14),
}


class CostModel:
    """Rows, sequences and keys are those of one rank."""

    def __init__(self, config: RunnerConfig) -> None:
        card, model, tp = dispatch.default_card(), config.model, config.mesh.tp
        self._hardware = HARDWARE[max(x for x in HARDWARE if x <= (card.capability if card else 0))]
        self._limits, needs = config.limits, footprint(config)
        self._small_kernels = len(model.layers) * self._hardware.layer_seconds
        self._key_bytes = needs.page / config.limits.page_size
        self._state_bytes = needs.states / config.limits.state_entries
        self._state_bytes += needs.page * config.limits.state_pages
        self._plain_state_writes = 1 / (MOST_WAITING + 1) if _defers_state_writes(config) else 1
        attention = model.attention
        self._key_flops = 4 * attention.num_heads * attention.head_dim / tp
        self._key_flops *= len(model.attention_layers)

        target, *draft = (sum(x.local_bytes for x in part) for part in parameters(config))
        self._head_bytes = model.vocab_size * model.hidden_size * config.dtype.itemsize / tp
        self._draft_bytes = sum(draft) + (draft_head_bytes(config) or self._head_bytes)
        self._proposers = config.draft.spec.proposers if config.draft else ()
        self._idle_bytes = model.inactive_weights / tp * _bytes_per_expert_weight(config)
        ends = self._head_bytes * (1 if model.tie_embeddings else 2)
        self._active_bytes = target - ends - self._idle_bytes
        # Weights that are widened first take the arithmetic of the model's dtype.
        multiplied = sum(x.multiplied_bytes for x in parameters(config)[0])
        self._active_work = self._active_bytes * (multiplied - ends) / (target - ends)
        experts = (x for x in model.parts if isinstance(x, ExpertsSpec))
        self._expert_share = max((x.top_k / x.num_experts for x in experts), default=1)

    def seconds(self, bucket: Bucket, sequences: int = 0, keys: int = 0) -> float:
        """A step in which these decoding sequences read this many keys in all."""
        rows = bucket.total_rows
        woken = self._idle_bytes * (1 - (1 - self._expert_share) ** (rows - 1))
        total = self._overlapped(self._active_bytes + woken, self._active_work * rows)
        total += self._matmuls(self._head_bytes, bucket.emitted_rows)
        if bucket.round_rows > 1:
            total += self._proposing(bucket)
        state_writes = 1 if bucket.round_rows > 1 else self._plain_state_writes
        cache_bytes = keys * self._key_bytes + (1 + state_writes) * sequences * self._state_bytes
        total += cache_bytes / self._hardware.bytes_per_second
        return total + self._small_kernels * (1 + bucket.extras)

    def _proposing(self, bucket: Bucket) -> float:
        """What a round adds, beside its rows' share of the target's matmuls."""
        total = _ROUND_SHARE * self._small_kernels
        for proposer in self._proposers:
            reads, rows = proposer.passes(min(bucket.round_rows, proposer.round_rows) - 1)
            total += reads * self._matmuls(self._draft_bytes, bucket.sequences * rows)
            # Choosing its tokens takes about as many small kernels as a layer has.
            layers = 1 + len(proposer.body.layers if proposer.body else ())
            total += max(reads, 1) * layers * self._hardware.layer_seconds
        return total

    def _matmuls(self, weight_bytes: float, rows: int) -> float:
        """A row takes one operation for each byte: FP8 has half the bytes, at twice the rate."""
        return self._overlapped(weight_bytes, weight_bytes * rows)

    def _overlapped(self, size: float, operations: float) -> float:
        """Reading and arithmetic overlap, though never perfectly."""
        reading = size / self._hardware.bytes_per_second
        return math.hypot(reading, operations / self._hardware.flops_per_second)

    def burst_steps(self, step_seconds: float) -> int:
        """How many decode steps to launch together, so that the host keeps ahead of the device."""
        return min(math.ceil(self._hardware.host_seconds / step_seconds), _LONGEST_BURST)

    def level_rows(self, position: int) -> float:
        """The rows at this position that take as long as two full steps at a prompt's start."""
        attention_share = position * self._key_flops / self._active_work
        return 2 * self._limits.max_num_batched_tokens / (1 + attention_share)

    @property
    def keys_to_share(self) -> float:
        """The reads that shared prefixes must save, to pay for a second kernel and a merge."""
        return 2 * self._small_kernels * self._hardware.bytes_per_second / self._key_bytes


def _defers_state_writes(config: RunnerConfig) -> bool:
    delta_nets = (x for x in config.model.parts if isinstance(x, DeltaNetSpec))
    with dispatch.requested(config.implementation):
        return any(x.suits_delta_step(config.dtype) for x in delta_nets)


def _bytes_per_expert_weight(config: RunnerConfig) -> float:
    experts = [x for x in parameters(config)[0] if ".experts." in x.tensors[0].name]
    weights = sum(math.prod(x.local_shape) for x in experts)
    return sum(x.local_bytes for x in experts) / max(weights, 1)

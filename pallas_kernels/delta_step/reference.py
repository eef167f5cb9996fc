"""DeltaNet's decoding step in `jax.numpy`, from the references of its three parts."""

import jax.numpy as jnp

from dsa_jax.pallas_kernels.convolution.contract import ConvolutionArgs
from dsa_jax.pallas_kernels.convolution.reference import convolve
from dsa_jax.pallas_kernels.delta_rule.contract import FRESH, Pending, VerifyArgs
from dsa_jax.pallas_kernels.delta_rule.reference import after_pending
from dsa_jax.pallas_kernels.delta_step.contract import PADDING, StepArgs, Stepped
from dsa_jax.pallas_kernels.norms.contract import GatedNormArgs
from dsa_jax.pallas_kernels.norms.reference import gated_norm


def step(args: StepArgs) -> Stepped:
    is_real, none = args.seats != PADDING, len(args.conv_inputs)
    entries = jnp.where(is_real, args.seats * args.cache_layers + args.cache_layer, none)
    reads = jnp.where(is_real & (args.positions > 0), entries, FRESH)
    counts = jnp.where(reads == FRESH, 0, args.pending.counts[reads, 0])
    accepted = jnp.zeros_like(counts) if args.accepted is None else args.accepted
    rows, conv_inputs = convolve(
        ConvolutionArgs(
            args.projected, args.gates, args.taps, args.decay, args.layer, args.conv_inputs, reads,
            entries, is_real.astype(jnp.int32), args.accepted, 1, args.memory.matrix[0],
            rounded=False,
        )
    )  # fmt: skip
    heads, updates, after = after_pending(
        VerifyArgs(args.memory, args.pending, reads, accepted, rows, exact=True)
    )
    gate = args.projected, args.taps.shape[1], args.activation
    out = jnp.where(is_real[:, None], gated_norm(GatedNormArgs(args.norm, heads, *gate)), 0)

    waits = (reads != FRESH) & (counts < args.most_waiting) & (accepted == 0)
    decay_so_far = jnp.where(counts[:, None] > 0, args.pending.decays[reads, :, counts - 1], 0)
    own = rows.k[:, :, 0], decay_so_far + rows.decay[:, :, 0], updates[:, :, 0]
    keys, decays, updates = (
        stored.at[jnp.where(waits, entries, none), :, counts].set(new, mode="drop")
        for stored, new in zip(args.pending[:3], own, strict=True)
    )
    memory = args.memory.write(jnp.where(waits, none, entries), after)
    counts = jnp.where(waits, counts + 1, 0)[:, None]
    counts = args.pending.counts.at[entries].set(counts, mode="drop")
    return Stepped(out, memory, conv_inputs, Pending(keys, decays, updates, counts))

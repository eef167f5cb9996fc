import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsa_jax.pallas_kernels import delta_rule
from dsa_jax.pallas_kernels.common import dispatch
from dsa_jax.pallas_kernels.common.pooled import Pooled
from dsa_jax.pallas_kernels.convolution import ConvolutionArgs, convolve
from dsa_jax.pallas_kernels.delta_rule import FRESH
from dsa_jax.pallas_kernels.delta_step import StepArgs, delta_step
from dsa_jax.pallas_kernels.delta_step.contract import PADDING, Stepped
from dsa_jax.pallas_kernels.norms import GatedNormArgs, NormArgs, gated_norm
from tests.cards import on_gpu
from tests.pallas_kernels.oracle import f64

WIDTH, LAYERS, SEATS = 128, 2, 3


def arguments(key_heads, heads, most_pending, seats, positions, activation="silu"):
    """The matrices lie in two banks, in no order. Pending rows, and seat 0's state, are NaN."""
    rng, entries, channels = np.random.default_rng(0), LAYERS * SEATS, 2 * key_heads + heads

    def draw(*shape, dtype=np.float32):
        return rng.standard_normal(shape, np.float32).astype(dtype)

    banks, rows = np.divmod(rng.permutation(entries * heads), entries * heads // 2)
    places = np.int32([banks, rows * WIDTH]).T.reshape(entries, 1, heads, 2)
    floats = draw(2, entries * heads // 2, WIDTH, WIDTH)
    stored = draw(entries, 3, key_heads, channels * WIDTH // key_heads, dtype=jnp.bfloat16)
    counts = np.zeros((entries, heads), np.int32)
    floats[banks[: LAYERS * heads], rows[: LAYERS * heads]] = stored[:LAYERS] = np.nan
    counts[:LAYERS] = 1
    # A CPU widens bfloat16 to write it, which alters the bits that are NaN.
    arrays = floats[0].view(np.uint8), floats[1].view(jnp.bfloat16 if on_gpu() else np.float32)
    shapes = (key_heads, most_pending, WIDTH), (heads, most_pending), (heads, most_pending, WIDTH)
    stale = (np.full((entries, *x), np.nan, np.float32) for x in shapes)
    return StepArgs(
        projected=draw(len(seats) + 1, (channels + heads) * WIDTH + 3, dtype=jnp.bfloat16),
        gates=draw(len(seats), 2 * heads + 1, dtype=jnp.bfloat16),
        taps=draw(3, channels * WIDTH, 4), decay=draw(3, 2 * heads) - 1, layer=np.int32([2]),
        norm=NormArgs(draw(2, WIDTH), np.int32([1]), 1e-3, False), activation=activation,
        memory=Pooled(places, arrays, (WIDTH, WIDTH)), conv_inputs=stored,
        pending=delta_rule.Pending(*stale, counts), accepted=None,
        seats=np.int32(seats), positions=np.int32(positions),
        cache_layer=np.int32([1]), cache_layers=LAYERS,
    )  # fmt: skip


@jax.jit
def writing_every_row(args):
    """The three operations that a step stands for."""
    entries = jnp.where(args.seats == PADDING, LAYERS * SEATS, LAYERS * args.seats + 1)
    reads = jnp.where((args.seats == PADDING) | (args.positions == 0), FRESH, entries)
    operands = args.projected, args.gates, args.taps, args.decay, args.layer, args.conv_inputs
    with dispatch.requested("xla"):
        counts = jnp.ones_like(reads)
        rows, stored = convolve(
            ConvolutionArgs(*operands, reads, entries, counts, None, 1, WIDTH, rounded=False)
        )
        heads, memory = delta_rule.decode(args.memory, rows, reads, entries)
        gate = args.projected.astype(np.float32), args.taps.shape[1], args.activation
        out = gated_norm(GatedNormArgs(args.norm, heads, *gate))
    out = jnp.where(args.seats[:, None] == PADDING, 0, out)
    return Stepped(out, memory, stored, args.pending)


def with_next_rows(args):
    rows = {name: np.roll(getattr(args, name), 1) for name in ("projected", "gates")}
    return dataclasses.replace(args, positions=args.positions + 1, **rows)


def after(args, stepped):
    """The arguments of the next step."""
    state = dict(zip(Stepped._fields[1:], stepped[1:], strict=True))
    return dataclasses.replace(with_next_rows(args), **state)


def check(args, steps):
    """A fresh sequence writes its first row at once, and so the others a step after the rest."""
    plain, period = args, args.most_waiting + 1
    for done in range(1, steps + 1):
        found, wanted = delta_step(args), writing_every_row(plain)
        np.testing.assert_allclose(f64(found.out), wanted.out, rtol=2**-8 + 1e-4, atol=1e-4)
        np.testing.assert_array_equal(f64(found.conv_inputs), f64(wanted.conv_inputs))
        before, ours, right = (
            x.memory.read(jnp.arange(LAYERS * SEATS)) for x in jax.device_put((args, found, wanted))
        )
        is_written = np.zeros(len(ours), bool)
        for seat, start in zip(args.seats, args.positions + 1 - done, strict=True):
            if seat != PADDING:
                is_written[LAYERS * seat + 1] = (done - (start == 0)) % period == 0
        np.testing.assert_array_equal(ours[~is_written], before[~is_written])
        np.testing.assert_allclose(ours[is_written], right[is_written], atol=2e-5, equal_nan=False)
        args, plain = after(args, found), after(plain, wanted)


@pytest.mark.parametrize(
    "fusion", ["xla", pytest.param("mosaic", marks=pytest.mark.slow)], indirect=True
)
def test_rows_that_wait_give_what_writing_each_would(fusion):
    check(arguments(1, 2, most_pending=2, seats=[2, PADDING, 0], positions=[7, 0, 0]), steps=3)


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "activation"), [(48, "silu"), (16, "sigmoid")])
def test_the_heads_of_a_published_model(heads, activation):
    check(arguments(16, heads, 3, [2, PADDING, 0, 1], [7, 0, 0, 1], activation), steps=9)


def a_round(args, rows):
    """The step's rows open a round, in which the rows of the next steps are proposed."""
    steps, entries = [args], np.where(args.seats == PADDING, FRESH, LAYERS * args.seats + 1)
    while len(steps) < rows:
        steps.append(with_next_rows(steps[-1]))
    projected, gates = (
        np.stack([getattr(x, name)[: len(entries)] for x in steps], 1).reshape(-1, width)
        for name, width in (("projected", args.projected.shape[1]), ("gates", args.gates.shape[1]))
    )
    operands = projected, gates, args.taps, args.decay, args.layer, args.conv_inputs
    spans = entries, entries, np.full_like(entries, rows), args.accepted, rows
    inputs, stored = convolve(ConvolutionArgs(*operands, *spans, WIDTH, rounded=False))
    heads, memory, pending = delta_rule.verify(
        args.memory, args.pending, entries, args.accepted, inputs, exact=True
    )
    gate = args.projected, args.taps.shape[1], args.activation
    out = gated_norm(GatedNormArgs(args.norm, heads[:, :, :1], *gate))
    return Stepped(jnp.where(args.seats[:, None] == PADDING, 0, out), memory, stored, pending)


def check_with_rounds(key_heads, heads, schedule):
    """An item of `schedule` is None for a plain step, or the proposals that a round accepts."""
    plain = arguments(key_heads, heads, 4, seats=[2, PADDING], positions=[7, 0])
    stored = np.pad(plain.conv_inputs, [(0, 0), (0, 4), (0, 0), (0, 0)], constant_values=np.nan)
    args = dataclasses.replace(plain, conv_inputs=stored, accepted=np.int32([0, 0]))
    for accepted in schedule:
        found = delta_step(args) if accepted is None else a_round(args, rows=5)
        wanted = writing_every_row(plain)
        np.testing.assert_allclose(f64(found.out), wanted.out, rtol=2**-8 + 1e-4, atol=1e-4)
        args, plain = after(args, found), after(plain, wanted)
        for _ in range(accepted or 0):
            args, plain = with_next_rows(args), after(plain, writing_every_row(plain))
        args = dataclasses.replace(args, accepted=np.int32([accepted or 0, 0]))


@pytest.mark.parametrize(
    "fusion", ["xla", pytest.param("mosaic", marks=pytest.mark.slow)], indirect=True
)
def test_rounds_and_plain_steps_go_on_from_each_other(fusion):
    check_with_rounds(1, 2, [None, 2, None, None])


@pytest.mark.gpu
def test_rounds_and_plain_steps_with_the_heads_of_a_published_model():
    check_with_rounds(16, 48, [None, None, 4, None, None, 0, *[None] * 7, 1, 3, None, None])


@pytest.mark.parametrize("accepted", [None, np.int32([2])])
def test_the_kernel_lowers(assume_h100, accepted):
    args = dataclasses.replace(arguments(1, 3, 3, [0], [5]), accepted=accepted)
    traced = jax.jit(delta_step).trace(args)
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("custom_call @mosaic") == 1

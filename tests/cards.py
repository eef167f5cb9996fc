"""GPUs that tests pretend to have, and what the real device can run."""

import jax
import pytest

from dsa_jax.pallas_kernels.common import dispatch
from dsa_jax.pallas_kernels.common.dispatch import Card

H100 = Card(132, 227 << 10, 90)
T4 = Card(40, 64 << 10, 75)
# One for each architecture that only Triton serves.
CARDS = {
    "A100": Card(108, 163 << 10, 80),
    "RTX 3090": Card(82, 99 << 10, 86),
    "L40S": Card(142, 99 << 10, 89),
    "B200": Card(148, 227 << 10, 100),
    "RTX 5090": Card(170, 99 << 10, 120),
}


def on_gpu():
    return jax.default_backend() == "gpu"


def native(implementation):
    if obstacle := dispatch.device_obstacle(implementation):
        pytest.skip(f"{implementation}: {obstacle}")
    return implementation


def need_fp8():
    if not dispatch.has_fp8():
        pytest.skip("needs a card with FP8")


def need_triton():
    if missing := dispatch.missing_triton():
        pytest.skip(missing)


def imitate(card):
    """Kernels are planned and compiled to PTX for `card`, and then assembled for this GPU."""
    real = dispatch.default_card()
    if real is None or real.capability < card.capability or dispatch.missing_triton():
        raise pytest.UsageError(f"--card needs jax-triton, and a GPU from sm_{card.capability} on")
    from jaxlib import gpu_triton

    load, default_card = gpu_triton.TritonKernel, dispatch.default_card
    gpu_triton.TritonKernel = lambda *x: load(*x[:6], real.capability, *x[7:])
    dispatch.default_card = lambda: default_card() and card

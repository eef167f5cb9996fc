import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsa_jax import pallas_kernels as ops
from dsa_jax.pallas_kernels.common import dispatch
from dsa_jax.pallas_kernels.common.arrays import FP8
from tests.cards import CARDS, H100, T4

bf16 = functools.partial(np.zeros, dtype=jnp.bfloat16)
f32 = functools.partial(np.zeros, dtype=np.float32)
i32 = functools.partial(np.zeros, dtype=np.int32)

PAGED = {
    "q": bf16((4, 6, 64)),
    "key_pages": bf16((3, 16, 2, 64)),
    "page_table": i32((2, 3)),
    "lengths": i32(4),
}
SCORED = PAGED | {"weights": f32((4, 6))}
VALID = {
    ops.top_k: {"scores": f32((4, 9)), "k": 2},
    ops.candidate_blocks: {"scores": f32((4, 9)), "lengths": i32(4)},
    ops.index_scores: {"q": bf16((4, 6, 64)), "keys": bf16((9, 64)), "weights": f32((4, 6))},
    ops.paged_scores: SCORED,
    ops.candidate_scores: SCORED | {"blocks": i32((4, 2))},
    ops.select_source: SCORED | {"k": 4},
    ops.select_consumer: SCORED | {"blocks": i32((4, 2)), "k": 4},
    ops.paged_attention: PAGED | {"value_pages": PAGED["key_pages"]},
    ops.selected_attention: {
        "q": PAGED["q"],
        "key_pages": PAGED["key_pages"],
        "value_pages": PAGED["key_pages"],
        "slots": i32((4, 5)),
    },
}
each_operation = pytest.mark.parametrize("operation", VALID, ids=lambda f: f.__name__)


@each_operation
def test_a_wrong_array_is_named(operation):
    for name, value in VALID[operation].items():
        if isinstance(value, np.ndarray):
            for wrong in (value[None, None], value.astype(np.int8), value.tolist(), value[:0]):
                with pytest.raises(ValueError, match=f"^{name} "):
                    operation(**VALID[operation] | {name: wrong})


@pytest.mark.parametrize(
    ("operation", "name", "value"),
    [
        *((ops.top_k, "k", k) for k in (0, 4097, 2.0, True, None)),
        (ops.top_k, "starts", i32(3)),
        (ops.top_k, "ends", f32(4)),
        (ops.top_k, "implementation", "cuda"),
        (ops.candidate_blocks, "num_blocks", 0),
        (ops.candidate_blocks, "block_size", -8),
        (ops.index_scores, "score", "softmax"),
        (ops.index_scores, "key_scales", f32(8)),
        (ops.index_scores, "keys", bf16((9, 4, 64))),
        (ops.index_scores, "keys", np.zeros((9, 64), FP8)),
        (ops.paged_scores, "page_table", i32((3, 3))),
        (ops.paged_scores, "key_pages", bf16((3, 12, 2, 64))),
        (ops.select_source, "compress_ratio", 3),
        (ops.select_source, "publish_rows", f32(2)),
        (ops.select_source, "memory_budget", 0),
        (ops.select_consumer, "keep_last", -1),
        (ops.select_consumer, "implementation", ["xla"]),
        *((ops.selected_attention, "scale", x) for x in (0, -1.0, np.nan, np.inf, True, "1")),
        (ops.selected_attention, "value_pages", None),
        (ops.paged_attention, "value_pages", bf16((3, 16, 2, 32))),
        (ops.paged_attention, "value_pages", np.zeros(PAGED["key_pages"].shape, FP8)),
    ],
)
def test_a_wrong_value_is_named(operation, name, value):
    with pytest.raises(ValueError, match=f"^{name} "):
        operation(**VALID[operation] | {name: value})


@each_operation
@pytest.mark.parametrize(
    ("name", "card", "cause"),
    [
        ("mosaic", None, "needs a Hopper GPU"),
        ("mosaic", CARDS["B200"], "needs a Hopper GPU"),
        ("triton", None, "from Ampere on"),
        ("triton", T4, "from Ampere on"),
        ("triton", CARDS["A100"], "not installed"),
    ],
)
def test_kernels_are_refused_where_they_cannot_run(operation, name, card, cause, monkeypatch):
    monkeypatch.setattr(dispatch, "default_card", lambda: card)
    monkeypatch.setattr(dispatch, "missing_triton", lambda: "jax-triton is not installed")
    with pytest.raises(ValueError, match=cause):
        operation(**VALID[operation], implementation=name)


@pytest.mark.parametrize("name", ["mosaic", "triton"])
def test_kernels_are_refused_for_what_they_cannot_take(name, monkeypatch):
    monkeypatch.setattr(dispatch, "default_card", lambda: H100)
    monkeypatch.setattr(dispatch, "missing_triton", lambda: None)
    for q, cause in ((f32((4, 6, 64)), "float32"), (bf16((4, 6, 48)), "head_dim")):
        with pytest.raises(ValueError, match=cause):
            ops.index_scores(q, q[:, 0], f32((4, 6)), implementation=name)
        with pytest.raises(ValueError, match=cause):
            ops.selected_attention(q, q[None], q[None], i32((4, 2)), implementation=name)


def test_triton_refuses_fp8_on_a_card_without_it(monkeypatch):
    monkeypatch.setattr(dispatch, "default_card", lambda: CARDS["A100"])
    monkeypatch.setattr(dispatch, "missing_triton", lambda: None)
    q = np.zeros((4, 6, 64), FP8)
    with pytest.raises(ValueError, match="no FP8, so pass bfloat16"):
        ops.index_scores(q, q[:, 0], f32((4, 6)), implementation="triton")
    with pytest.raises(ValueError, match="no FP8, so pass bfloat16"):
        ops.selected_attention(
            bf16(q.shape), q[None], q[None], i32((4, 2)), implementation="triton"
        )


class TestOnAnH100:
    @pytest.fixture(autouse=True)
    def _card(self, assume_h100):
        pass

    def lowered(self, function, *arguments):
        return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()

    def test_every_operation_lowers_to_mosaic_by_default(self):
        for operation, arguments in VALID.items():
            call = functools.partial(operation, **arguments)
            assert "mosaic_gpu" in self.lowered(call), operation
            assert "mosaic_gpu" not in self.lowered(functools.partial(call, implementation="xla"))

    def test_full_sized_shapes_lower(self):
        shaped = jax.ShapeDtypeStruct
        for rows, dtype in ((1, jnp.bfloat16), (70000, jnp.float32)):
            text = self.lowered(lambda x: ops.top_k(x, 2048), shaped((rows, 1 << 18), dtype))
            assert "dsa_top_k" in text
        operands = shaped((4096, 64, 128), FP8), shaped((32771, 128), FP8), shaped((4096, 64), "f4")
        assert "dsa_tile_relu" in self.lowered(ops.index_scores, *operands)

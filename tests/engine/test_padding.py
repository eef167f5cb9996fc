"""Padding is masked by a weight of zero, which NaN survives. So it must read no foreign slot."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import DATA, PLANS, greedy, long_prompt, output_logprobs, small_llm


def spoilt(x):
    """An array of NaN, which in FP8's bytes is 0x7F."""
    if x.dtype == jnp.int32:
        return x
    return jnp.full_like(x, 0x7F if x.dtype == jnp.uint8 else jnp.nan, device=x.sharding)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qsa", {}),
        pytest.param("dsa", {}, marks=pytest.mark.slow),
        pytest.param("nano", {"sparse": PLANS[1]}, marks=pytest.mark.slow),
        pytest.param("hybrid", {"draft": DATA / "hybrid-domino"}, marks=pytest.mark.slow),
    ],
)
def test_nan_in_all_that_a_request_has_not_written_leaves_it_as_it_is(name, options):
    llm = small_llm(DATA / name, page_size=32, enable_prefix_caching=False, **options)
    runner, prompts = llm._engine.runner, [long_prompt(n) for n in (421, 7, 64)]

    def run():
        return [output_logprobs(x.outputs[0]) for x in llm.generate(prompts, greedy(8, logprobs=0))]

    wanted = run()
    runner.caches = jax.tree.map(spoilt, runner.caches)
    runner.reset_cache = lambda: pytest.fail("the engine met NaN, and started again")
    np.testing.assert_allclose(run(), wanted, atol=1e-5)

import jax
import numpy as np
import pytest

from dsa_jax.pallas_kernels import delta_rule
from dsa_jax.pallas_kernels.common.arrays import PRECISION


@pytest.mark.parametrize(("rows", "repeated"), [(1, False), (5, False), (32, False), (32, True)])
def test_a_chunk_and_each_of_its_beginnings_equal_the_recurrence(rows, repeated):
    """A repeated key that never fades is the worst case for the triangular solve."""
    rng = np.random.default_rng(rows)
    q, k, v = rng.standard_normal((3, rows, 8))
    beta, decay = rng.uniform(size=rows), -rng.exponential(size=rows) * rng.choice([0.01, 9], rows)
    if repeated:
        k, beta, decay = k[[0] * rows], np.ones(rows), np.zeros(rows)
    k /= np.linalg.norm(k, axis=1, keepdims=True)
    memories, outputs = [rng.standard_normal((8, 8))], []
    for t in range(rows):
        memory = np.exp(decay[t]) * memories[-1]
        memories.append(memory + beta[t] * np.outer(k[t], v[t] - k[t] @ memory))
        outputs.append(q[t] @ memories[-1])

    @jax.jit
    def run(memory, inputs):
        chunk = delta_rule.prepare(inputs, PRECISION)
        out, updates = delta_rule.read(memory, chunk, PRECISION)
        folded = delta_rule.fold(
            memory, chunk.k, chunk.decays, updates, np.arange(rows + 1), PRECISION
        )
        return out, folded, *delta_rule.one_row(memory, jax.tree.map(lambda x: x[:1], inputs))

    found = run(memories[0], delta_rule.Inputs(q, k, v, beta, decay))
    for ours, wanted in zip(found, (outputs, memories, outputs[:1], memories[1]), strict=True):
        np.testing.assert_allclose(ours, wanted, atol=1e-4)

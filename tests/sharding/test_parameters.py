import jax.numpy as jnp
import numpy as np
import pytest

from dsa_jax.sharding import hosts
from dsa_jax.sharding.mesh import MeshShape, build_mesh
from dsa_jax.sharding.parameters import Parameter, Tensor

VALUES = np.arange(1, 41, dtype=np.float32).reshape(10, 4)
AXES = {0: ("heads", "embed"), 1: ("embed", "mlp"), None: ("embed", None)}


@pytest.mark.parametrize(
    ("tensors", "axis", "wanted"),
    [
        ([Tensor("padded", (10, 4))], 0, np.pad(VALUES, ((0, 2), (0, 0)))),
        ([Tensor("a shard of padding", (5, 4))], 0, np.pad(VALUES[:5], ((0, 3), (0, 0)))),
        ([Tensor("columns", (10, 4))], 1, VALUES),
        ([Tensor("whole", (10, 4))], None, VALUES),
        (
            [Tensor("q", (8, 4), head_dim=2), Tensor("repeated k", (4, 4), head_dim=2)],
            0,
            VALUES[[0, 1, 0, 1, 2, 3, 0, 1, 4, 5, 2, 3, 6, 7, 2, 3]],
        ),
    ],
)
def test_each_cut_is_read_once_and_nothing_more(devices, tensors, axis, wanted):
    devices(8)
    parameter, sizes = Parameter(tuple(tensors), AXES[axis], jnp.float32, 4), []

    def read(tensor, index, dtype):
        sizes.append(VALUES[index].size)
        return jnp.asarray(VALUES[: tensor.shape[0]][index])

    array = parameter.load(build_mesh(MeshShape(dp=2, tp=4)), read)
    assert len(array.addressable_shards) == 8
    for shard in array.addressable_shards:
        assert shard.data.shape == parameter.local_shape
        np.testing.assert_array_equal(shard.data, wanted[shard.index])
    assert sum(sizes) == np.count_nonzero(wanted) and max(sizes) <= np.prod(parameter.local_shape)
    np.testing.assert_array_equal(hosts.fetch(array), wanted)

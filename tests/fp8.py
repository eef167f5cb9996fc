"""Makes FP8 checkpoints in NumPy, as the tools that publish them do."""

import numpy as np
import safetensors.numpy

from dsa_jax.pallas_kernels.common.arrays import FP8
from tests.support import changed_config

QWEN = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
PROJECTIONS = "_proj.weight", "in_proj_qkv.weight", "in_proj_z.weight", "fc.weight"


def compressed_tensors(strategy, **changes):
    fp8 = {"type": "float", "num_bits": 8, "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": fp8 | {"strategy": strategy, "dynamic": False} | changes,
        "input_activations": fp8 | {"strategy": "token", "dynamic": True},
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
    }


def quantized(matrix, block):
    """The FP8 values, their scales, and the float32 matrix that they stand for."""
    matrix = matrix.astype(np.float32)
    (rows, columns), largest = matrix.shape, np.abs(matrix)
    for axis, size in enumerate(block):
        largest = np.maximum.reduceat(largest, range(0, matrix.shape[axis], size), axis)
    scales = largest / 448
    each = scales[np.arange(rows) // block[0]][:, np.arange(columns) // block[1]]
    values = (matrix / each).clip(-448, 448).astype(FP8)
    return values, scales, values.astype(np.float32) * each


def quantized_checkpoint(source, folder, settings, suffix, block, left_out=None):
    """A copy with FP8 projections. A whole tensor's scale is a scalar, beside an input_scale."""
    tensors = safetensors.numpy.load_file(source / "model.safetensors")
    for name in [x for x in tensors if x.endswith(PROJECTIONS) and x != left_out]:
        tensors[name], scales, _ = quantized(tensors[name], block)
        tensors[name + suffix] = scales
        if min(block) > 128:
            tensors[name + suffix] = scales.reshape(())
            tensors[name.replace(".weight", ".input_scale")] = np.ones(1, np.float32)
    changed_config(source, folder, quantization_config=settings)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return folder

"""`dsa-jax convert`."""

import math
from pathlib import Path
from typing import Annotated

from dsa_jax.common.progress import Progress
from dsa_jax.entrypoints.cli.flags import MODEL, flag


def convert(
    *,
    model: Annotated[str, MODEL],
    output: Annotated[Path, flag("A new or empty folder.", "--output", "-o")],
) -> None:
    """Write a model as an Orbax checkpoint, which any mesh can restore. Values do not change."""
    from dsa_jax.models.config import load_config
    from dsa_jax.models.layers.block import declared, tensor_shapes
    from dsa_jax.models.loading import orbax_files
    from dsa_jax.models.loading.checkpoint import Checkpoint
    from dsa_jax.models.loading.hub import locate
    from dsa_jax.models.qwen3 import Qwen3
    from dsa_jax.models.tokenizer import Tokenizer

    output, progress = output.expanduser(), Progress(True)
    orbax_files.check_output(output)
    location = locate(model)
    config = load_config(location.folder)
    Tokenizer(location.folder)  # What cannot be loaded is not converted.
    location.fetch_weights(progress.visible)
    shapes = tensor_shapes(declared(lambda weights: Qwen3(weights, config)))
    tensors = Checkpoint(location.folder, config, shapes).tensors
    with progress.task("Converting", sum(math.prod(x.shape) for x in tensors.values())) as report:
        orbax_files.write(location.folder, tensors, output, report)
    print(output)

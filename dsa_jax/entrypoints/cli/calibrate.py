"""`dsa-jax calibrate`."""

import os
from pathlib import Path
from typing import Annotated

from dsa_jax.common.files import read_text
from dsa_jax.config import EngineConfig
from dsa_jax.entrypoints.cli.flags import MODEL, EngineFlags, HostFlags, flag, with_flag_groups
from dsa_jax.errors import RefusalError


@with_flag_groups
def calibrate(
    *,
    model: Annotated[str, MODEL],
    output: Annotated[Path, flag("The plan to write, as JSON.", "--output", "-o")],
    text_file: Annotated[
        Path | None, flag("Text like your prompts. By default, Python's own.")
    ] = None,
    tokens: Annotated[
        int | None, flag("How much of it to read. By default, a whole context.")
    ] = None,
    top_k: Annotated[
        int | None, flag("Tokens that a row attends to. By default 2048, or less to suit --tokens.")
    ] = None,
    candidate_blocks: Annotated[
        int | None, flag("Blocks that a source publishes. Its default is like that of --top-k.")
    ] = None,
    compress_ratio: Annotated[int, flag("Tokens that share an index key, 1 or 2.")] = 1,
    query_tile: Annotated[int, flag("Prompt rows that share a selection, 16 or 1.")] = 16,
    tile_top_k: Annotated[int | None, flag("Tokens that a tile attends to.")] = None,
    dense_below: Annotated[int | None, flag("Rows before this position stay dense.")] = None,
    method: Annotated[str | None, flag("How tiles select: fast, the default, or standard.")] = None,
    settings: EngineFlags,
    hosts: HostFlags,
) -> None:
    """Choose each layer's sparse role, report the plan's quality, and save it."""
    from dsa_jax.engine.builder import build_engine
    from dsa_jax.tools.calibration import run

    config = EngineConfig(model=model, **settings)
    if config.sparse:
        raise RefusalError("calibrate makes a plan and takes none: give budgets such as --top-k")
    flags = {
        "top_k": top_k,
        "candidate_blocks": candidate_blocks,
        "compress_ratio": compress_ratio,
        "query_tile": query_tile,
        "tile_top_k": tile_top_k,
        "dense_below": dense_below,
        "method": method,
    }
    budgets = {name: value for name, value in flags.items() if value is not None}
    run.budgets_for(run.SHORTEST_PASSAGE, budgets)  # Refuses a bad value before the model loads.
    text = None if text_file is None else read_text(text_file)
    output = output.expanduser()
    _check_output(output)
    is_first_process = hosts.join()
    calibration = run.calibrate(build_engine(config), budgets, text, tokens)
    if is_first_process:
        print(calibration, flush=True)
        calibration.plan.save(output)


def _check_output(output: Path) -> None:
    from dsa_jax.models.sparse_config import SparseConfig

    if output.is_dir() or not os.access(output.parent, os.W_OK):
        raise RefusalError(f"cannot write {output}: give a file in a folder that you can write to")
    if output.exists():
        try:
            SparseConfig.load(output)
        except RefusalError:
            raise RefusalError(
                f"{output} exists and is not a plan: give another --output"
            ) from None

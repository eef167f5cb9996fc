"""The `dsa-jax` command. Results go to stdout, and progress and errors to stderr."""

import os
import sys
import warnings

import typer

from dsa_jax.entrypoints.cli.batch import batch
from dsa_jax.entrypoints.cli.bench import bench
from dsa_jax.entrypoints.cli.calibrate import calibrate
from dsa_jax.entrypoints.cli.convert import convert
from dsa_jax.entrypoints.cli.generate import generate
from dsa_jax.entrypoints.cli.info import info

app = typer.Typer(
    help="Qwen3 inference in JAX, with sparse attention on Pallas kernels.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (generate, batch, calibrate, convert, info, bench):
    app.command()(command)


def main() -> None:
    # Scripts share a GPU with whatever else they run, but this process has it to itself.
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.92")
    warnings.formatwarning = lambda message, *_, **__: f"dsa-jax: warning: {message}\n"
    sys.exit(run(sys.argv[1:]))


def run(arguments: list[str]) -> int:
    """The exit status: 2 for a user's mistake, and 130 after Ctrl-C."""
    try:
        return app(arguments or ["--help"], prog_name="dsa-jax", standalone_mode=False) or 0
    except (KeyboardInterrupt, typer.Abort):
        return 130
    except Exception as error:
        # Typer's usage errors have no public class.
        if hasattr(error, "format_message"):
            message = error.format_message()
        elif isinstance(error, ValueError):
            message = str(error)
        else:
            raise
    print("dsa-jax: error:", " ".join(message.splitlines()), file=sys.stderr)
    return 2

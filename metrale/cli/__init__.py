"""The `metrale` command."""

import signal
import sys

import typer

from .bench import bench
from .check import check
from .checkpoints import compare, inspect, quantize
from .doctor import doctor
from .models import generate, perplexity
from .terminal import note

app = typer.Typer(
    help="Low-precision LLM inference kernels, each with a byte-identical NumPy twin.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (generate, perplexity, quantize, inspect, compare, check, bench, doctor):
    app.command()(command)


def main() -> None:
    # Unwinding, as for Ctrl-C, removes a half-written model.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        app(prog_name="metrale")
    except (ValueError, RuntimeError, OSError, MemoryError) as error:
        note("error: " + " ".join(str(error).splitlines()))
        sys.exit(2)

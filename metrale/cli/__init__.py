"""The `metrale` command."""

import sys

import typer

from .bench import bench
from .check import check
from .doctor import doctor
from .models import generate, perplexity
from .terminal import note

app = typer.Typer(
    help="Low-precision LLM inference kernels, each with a byte-identical NumPy twin.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (generate, perplexity, check, bench, doctor):
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="metrale")
    except (ValueError, RuntimeError, OSError, MemoryError) as error:
        note("error: " + " ".join(str(error).splitlines()))
        sys.exit(2)

"""The `metrale` command."""

import os
import signal
import sys
import traceback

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
        _run()
    except (SystemExit, BrokenPipeError) as error:
        if not _follows_a_closed_pipe(error):
            raise
        # What is still buffered would fail again when Python flushes it at exit.
        for stream in 1, 2:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        sys.exit(128 + signal.SIGPIPE)


def _run() -> None:
    """Status 1 is a command's verdict, such as that tensors differ, so every failure gets 2."""
    try:
        try:
            app(prog_name="metrale")
        finally:
            print(end="", flush=True)
    except BrokenPipeError:
        raise
    except (ValueError, RuntimeError, OSError, MemoryError) as error:
        note("error: " + " ".join(str(error).splitlines()))
        sys.exit(2)
    except Exception:
        traceback.print_exc()
        sys.exit(2)


def _follows_a_closed_pipe(error: BaseException | None) -> bool:
    """Typer and rich each catch that error, and exit with 1."""
    while error is not None and not isinstance(error, BrokenPipeError):
        error = error.__context__
    return error is not None

"""Results go to standard output; notes and progress go to standard error."""

import json
import math
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column, Table

_PIPED_WIDTH = 200


def printable(text: str) -> str:
    """Names come from files, so control characters are spelled out and not obeyed."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _console(*, stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _PIPED_WIDTH
    return console


def say(text: str) -> None:
    _console().print(printable(text), soft_wrap=True)


def note(text: str) -> None:
    _console(stderr=True).print(printable(text), soft_wrap=True)


def stream_out(text: str) -> None:
    """A model's text as it comes. It keeps its lines and tabs, but no other control character."""
    controls = {c for c in text if unicodedata.category(c) == "Cc"} - {"\n", "\t"}
    print("".join(printable(c) if c in controls else c for c in text), end="", flush=True)


def progress() -> Progress:
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    return Progress(*columns, TimeElapsedColumn(), console=_console(stderr=True))


@contextmanager
def counting(what: str) -> Iterator[Callable[[int, int], None]]:
    """A bar that is told the steps done and their total. A refused run draws none."""
    bar = progress()
    task = bar.add_task(what)
    with ExitStack() as stack:

        def show(done: int, total: int) -> None:
            bar.update(task, completed=done, total=total)
            if not bar.live.is_started:
                stack.enter_context(bar)

        yield show


def print_table(headings: list[str], rows: Iterable[list[str]]) -> None:
    """The first column is text, and the others are figures."""
    columns = [Column(heading, justify="right", overflow="fold") for heading in headings]
    columns[0].justify = "left"
    table = Table(
        *columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0)
    )
    for row in rows:
        table.add_row(*map(printable, row))
    _console().print(table)


def print_json(value: Any) -> None:
    print(json.dumps(_without_nan(value), indent=2))


def _without_nan(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def figure(value: float | None, spec: str) -> str:
    return "-" if value is None else format(value, spec)

"""`metrale bench`."""

from typing import Annotated

import typer

from .. import runtime
from ..bench import Result, needs_gpu, run, select
from .options import JsonFlag
from .terminal import figure, note, print_json, print_table, progress

_FILTERS = "Parts of case names (* matches anything), or whole names with any sizes."


def bench(
    filters: Annotated[list[str] | None, typer.Argument(help=_FILTERS, show_default=False)] = None,
    only_list: Annotated[bool, typer.Option("--list", help="Only name the cases.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Time the kernels, the host's calls and the twins."""
    names = select(filters or [])
    if only_list:
        return print_json(names) if as_json else print(*names, sep="\n")
    if any(map(needs_gpu, names)):
        problem = runtime.why_unavailable()
        if problem and all(map(needs_gpu, names)):
            raise runtime.Unavailable(f"these cases need a GPU. {problem}")
        if problem:
            note(f"No GPU can be used, so only the twins are timed. {problem}")
            names = [name for name in names if not needs_gpu(name)]
        else:
            note(runtime.name_of(runtime.cupy().cuda.runtime.getDevice()))

    results = []
    with progress() as bar:
        task = bar.add_task("", total=len(names))
        for name in names:
            bar.update(task, description=name)
            results.append(run(name))
            bar.advance(task)
    if as_json:
        print_json(results)
    else:
        print_table(["case", "us", "H100 floor", "GB/s", "peak MB"], map(_row, results))


def _row(result: Result) -> list[str]:
    fields = {"us": ",.2f", "floor_us": ",.1f", "gb_per_s": ".0f", "peak_mb": ".0f"}
    return [result["case"], *(figure(result.get(name), spec) for name, spec in fields.items())]

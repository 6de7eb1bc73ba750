"""Options that several commands take."""

from typing import Annotated

import typer

from .. import runtime

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]
DeviceName = Annotated[
    str | None,
    typer.Option(help="cpu, cuda or cuda:<index>.", show_default="a GPU, if any"),
]


def chosen_device(device: str | None) -> str:
    return device or ("cuda" if runtime.is_available() else "cpu")

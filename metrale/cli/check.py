"""`metrale check`."""

from dataclasses import asdict
from typing import Annotated

import typer

from .. import checkpoints, nvfp4, runtime
from ..bench.check import Report, by_kind, check_kind, linear_layers, seeded_layers
from .options import JsonFlag
from .terminal import figure, note, print_json, print_table, printable, progress, say

_MODEL = "A hub name, a folder or a .safetensors file. Without one, built-in seeded layers."


def check(
    model: Annotated[str | None, typer.Argument(help=_MODEL, show_default=False)] = None,
    recipe: Annotated[str, typer.Option(help=", ".join(nvfp4.RECIPES))] = "search",
    tokens: Annotated[int, typer.Option(min=1, max=8192, help="Rows of activations.")] = 1,
    as_json: JsonFlag = False,
) -> None:
    """Quantise a model's linear layers to NVFP4, multiply by them, and compare GPU and twin.

    The exit status is 1 if any byte differs.
    """
    if recipe not in nvfp4.RECIPES:
        raise typer.BadParameter(f"{recipe!r} is not one of {nvfp4.RECIPES}", param_hint="--recipe")
    layers, skipped = (
        (seeded_layers(), []) if model is None else linear_layers(checkpoints.load(model))
    )
    for reason in skipped:
        note(f"Skipped {reason}")
    if not layers:
        raise ValueError(f"{model} has no linear layer that NVFP4 can hold")

    problem = runtime.why_unavailable()
    device = None if problem else runtime.cupy().cuda.runtime.getDevice()
    reports = []
    with progress() as bar:
        task = bar.add_task("", total=len(layers))
        for kind, group in by_kind(layers):
            bar.update(task, description=printable(kind))
            reports.append(
                check_kind(kind, group, recipe, tokens, device, lambda: bar.advance(task))
            )
        bar.update(task, description="Layers")

    mismatches = [mismatch for report in reports for mismatch in report.mismatches]
    gpu = None if device is None else runtime.name_of(device)
    if as_json:
        print_json(
            {
                "model": model,
                "recipe": recipe,
                "tokens": tokens,
                "gpu": gpu,
                "why_no_gpu": problem,
                "same_bytes": None if problem else not mismatches,
                "kinds": [asdict(report) for report in reports],
                "skipped": skipped,
            }
        )
    else:
        _print_reports(reports, has_gpu=not problem)
        if problem:
            say("No GPU was used, so nothing was timed or compared: these are the twin's figures.")
            say(problem)
        elif mismatches:
            for line in [f"The bytes of the {gpu} DIFFER from the twin's in:", *mismatches]:
                say(line)
        else:
            say(f"All {len(layers)} layers: the {gpu} and the twin give the same bytes.")
    if mismatches:
        raise typer.Exit(1)


def _print_reports(reports: list[Report], *, has_gpu: bool) -> None:
    def row(report: Report) -> list[str]:
        common = [
            report.kind,
            str(report.layers),
            "x".join(map(str, report.shape)),
            f"{report.nvfp4_bytes / 1e6:.2f}",
            figure(report.weight_error, ".4f"),
        ]
        if not has_gpu:
            return [*common, figure(report.product_error, ".4f")]
        verdict = "same" if report.same_bytes else "DIFFER"
        return [*common, figure(report.us, ".2f"), figure(report.gb_per_s, ".0f"), verdict]

    last = ["us", "GB/s", "bytes"] if has_gpu else ["product error"]
    print_table(["layer", "count", "N x K", "MB", "error", *last], map(row, reports))

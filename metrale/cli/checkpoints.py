"""`metrale quantize`, `metrale inspect` and `metrale compare`."""

from collections import Counter
from dataclasses import asdict
from typing import Annotated

import typer

from .. import checkpoints, nvfp4
from ..checkpoints.comparison import Comparison
from ..checkpoints.inspection import Summary
from ..checkpoints.layers import kind_of
from ..checkpoints.layouts import LAYOUTS
from .options import DeviceName, JsonFlag, chosen_device
from .terminal import counting, note, print_json, print_table, say

_FILE = "A .safetensors, .npy or .npz file, a model's folder, or a hub name."

Limit = Annotated[int, typer.Option(min=0, help="The most of each sort to print. JSON has all.")]


def quantize(
    source: Annotated[str, typer.Argument(help="A hub name or a folder.", show_default=False)],
    target: Annotated[str, typer.Argument(help="A new folder.", show_default=False)],
    layout: Annotated[
        str | None,
        typer.Option(help=f"{' or '.join(LAYOUTS)}. By default, the one that is safe."),
    ] = None,
    recipe: Annotated[str, typer.Option(help=", ".join(nvfp4.RECIPES))] = "search",
    ignore: Annotated[
        list[str] | None,
        typer.Option(help="Modules to leave as they are, such as '*.down_proj'. May be repeated."),
    ] = None,
    shard_mb: Annotated[int, typer.Option(min=1, help="The size of a file.")] = 1000,
    device: DeviceName = None,
    as_json: JsonFlag = False,
) -> None:
    """Write the model SOURCE to TARGET with NVFP4 weights (W4A16), in a vendor's layout.

    The layout's own name as the recipe gives that vendor's bytes.
    """
    device = chosen_device(device)
    with counting("Matrices") as progress:
        written = checkpoints.quantize(
            source,
            target,
            layout=layout,
            recipe=recipe,
            ignore=ignore or (),
            shard_bytes=shard_mb * 10**6,
            device=device,
            progress=progress,
        )
    if as_json:
        options = {"recipe": recipe, "device": device}
        return print_json(asdict(written) | {"folder": str(written.folder)} | options)
    left = Counter((kind_of(n.removesuffix(".weight")), why) for n, why in written.left.items())
    for (kind, reason), count in left.items():
        say(f"Left {kind}{f' ({count} tensors)' if count > 1 else ''}: {reason}.")
    say(
        f"Quantised {len(written.quantized):,} matrices, {written.quantized_share:.0%} of all "
        f"values, by the recipe {recipe} on {device}."
    )
    say(
        f"Wrote {written.folder} in the {written.layout} layout: {written.nbytes / 1e6:,.1f} MB, "
        f"from {written.source_bytes / 1e6:,.1f}."
    )
    for warning in written.warnings:
        note(f"warning: {warning}")


def inspect(
    model: Annotated[
        str, typer.Argument(help="A hub name, a folder or a .safetensors file.", show_default=False)
    ],
    limit: Limit = 10,
    as_json: JsonFlag = False,
) -> None:
    """Summarise a checkpoint, and flag what is broken or suspect in it.

    The exit status is 1 if anything is flagged.
    """
    with counting("Checks") as progress:
        summary = checkpoints.inspect(model, progress=progress)
    if as_json:
        print_json(asdict(summary))
    else:
        _print_summary(summary)
        for problem in dict.fromkeys(finding.problem for finding in summary.findings):
            messages = [each.message for each in summary.findings if each.problem == problem]
            _say_some([[f"{problem}: {message}"] for message in messages], limit)
        say(f"Flagged: {len(summary.findings) or 'nothing'}.")
    if summary.findings:
        raise typer.Exit(1)


def compare(
    actual: Annotated[str, typer.Argument(help=_FILE, metavar="A", show_default=False)],
    expected: Annotated[str, typer.Argument(help="Likewise.", metavar="B", show_default=False)],
    tolerance: Annotated[
        float | None,
        typer.Option(min=0, help="The relative L2 error that each tensor of floats may have."),
    ] = None,
    limit: Limit = 10,
    as_json: JsonFlag = False,
) -> None:
    """Compare the tensors of A with those of B, the expected ones, and say why they differ.

    NVFP4 layers are matched across the vendors' layouts. The exit status is 1 if anything differs.
    """
    with counting("Tensors") as progress:
        found = checkpoints.compare(actual, expected, tolerance=tolerance, progress=progress)
    if as_json:
        print_json({"equal": found.equal} | asdict(found))
    else:
        _say_some([_difference(found, name) for name in found.different], limit)
        _say_some([[f"Only in A: {name}"] for name in found.only_actual], limit)
        _say_some([[f"Only in B: {name}"] for name in found.only_expected], limit)
        if found.close:
            worst = max(found.close, key=found.close.__getitem__)
            say(f"The largest error within the tolerance is {found.close[worst]:.3g}, of {worst}.")
        close = "" if tolerance is None else f"{len(found.close):,} within the tolerance, "
        say(
            f"Tensors: {len(found.same):,} the same, {close}{len(found.different):,} different, "
            f"{len(found.only_actual):,} only in A, {len(found.only_expected):,} only in B."
        )
    if not found.equal:
        raise typer.Exit(1)


def _difference(found: Comparison, name: str) -> list[str]:
    error = found.errors[name]
    heading = name if error is None else f"{name}: relative L2 error {error:.3g}"
    return [heading, *(f"  {line}" for line in str(found.different[name]).split("\n"))]


def _print_summary(summary: Summary) -> None:
    print_table(
        ["tensor", "count", "shape", "format", "MB"],
        (
            [k.name, str(k.count), "x".join(map(str, k.shape)), k.format, f"{k.nbytes / 1e6:.2f}"]
            for k in summary.kinds
        ),
    )
    family = f"{summary.model_type}: " if summary.model_type else ""
    bits = f", {8 * summary.nbytes / summary.values:.2f} bits each" if summary.values else ""
    say(f"{family}{summary.values:,} values in {summary.nbytes / 1e6:,.1f} MB{bits}.")
    if summary.layouts:
        scheme = "with input scales (W4A4)" if summary.has_input_scales else "weights only (W4A16)"
        say(f"NVFP4 in the layout of {' and '.join(summary.layouts)}, {scheme}.")


def _say_some(items: list[list[str]], limit: int) -> None:
    for lines in items[:limit]:
        for line in lines:
            say(line)
    if len(items) > limit:
        say(f"... and {len(items) - limit:,} more")

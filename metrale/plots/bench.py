"""The benchmark's times as multiples of their floors, beside the best peer's."""

import json
import math
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..common import arrays
from .canvas import GREY, Axes, axes, literal

Results = Sequence[Mapping[str, Any]]
Peers = Mapping[str, Mapping[str, float]]

_NAME = "plots.benchmark"
_COLOURS = {"faster": "#0072b2", "level": GREY, "slower": "#d55e00"}
_ROW_INCHES, _TEXT_POINTS = 0.185, 8.5
_COLUMNS = {
    "us": (42, "right"),
    "peer's us": (94, "right"),
    "speed-up": (146, "right"),
    "best peer": (156, "left"),
}
"""Each one's distance from the axes in points, and its alignment."""


class _Row(NamedTuple):
    case: str
    us: float
    floor_us: float
    peer: str = ""
    peer_us: float = math.nan

    @property
    def speed_up(self) -> float:
        return round(self.peer_us / self.us, 2)  # as it is printed

    @property
    def verdict(self) -> str:
        return "faster" if self.speed_up > 1 else "slower" if self.speed_up < 1 else "level"


def benchmark(
    results: Results | str | os.PathLike[str], *, peers: Peers | None = None, ax: Axes = None
) -> Axes:
    """A row for each case that has a floor, in the order given.

    results: what `metrale bench --json` prints, parsed or as the path of a file.
    peers: {case: {peer's name: microseconds}}. The fastest of each case is drawn.
    """
    if isinstance(results, str | os.PathLike):
        results = json.loads(Path(results).read_bytes())
    rows = _rows(results, peers or {})
    ax = axes(ax, inches=(10.5, 1.5 + _ROW_INCHES * len(rows)))
    _draw_times(ax, rows)
    _draw_table(ax, rows)

    title = "Time against the floor"
    if verdicts := Counter(row.verdict for row in rows if row.peer):
        counts = ", ".join(f"{verdict} in {verdicts[verdict]}" for verdict in _COLOURS)
        title = f"Against the best peer: {counts}"
    ax.set_title(title, pad=44)
    above = {"loc": "lower center", "bbox_to_anchor": (0.5, 1), "borderaxespad": 2.2}
    ax.legend(ncols=4, frameon=False, fontsize=_TEXT_POINTS, columnspacing=1, **above)
    return ax


def _rows(results: Any, peers: Peers) -> list[_Row]:
    if not isinstance(results, Sequence):
        kind = arrays.type_name(results)
        raise TypeError(f"{_NAME}: results is a {kind}; it must be a list of cases")
    rows = []
    for index, result in enumerate(results):
        name = f"{_NAME}: results[{index}]"
        if not isinstance(result, Mapping) or "case" not in result:
            raise ValueError(f"{name} is {result!r}; it needs case, us and floor_us")
        if "floor_us" not in result:
            continue
        case = result["case"]
        us, floor_us = (
            arrays.positive(f"{name}[{key!r}]", result.get(key)) for key in ("us", "floor_us")
        )
        row, name = _Row(case, us, floor_us), f"{_NAME}: peers[{case!r}]"
        if not isinstance(others := peers.get(case, {}), Mapping):
            raise TypeError(f"{name} is {others!r}; it must map each peer's name to its time")
        if others:
            times = {
                peer: arrays.positive(f"{name}[{peer!r}]", time) for peer, time in others.items()
            }
            best = min(times, key=times.__getitem__)
            row = row._replace(peer=best, peer_us=times[best])
        rows.append(row)
    if not rows:
        raise ValueError(f"{_NAME}: results has no case with a floor; it needs one of a GPU kernel")
    return rows


def _draw_times(ax: Axes, rows: list[_Row]) -> None:
    ours = [row.us / row.floor_us for row in rows]
    theirs = [row.peer_us / row.floor_us for row in rows]
    ink = ax.title.get_color()
    ax.plot(ours, range(len(rows)), "o", color=ink, ms=4, zorder=4, label="metrale")
    if compared := [y for y, row in enumerate(rows) if row.peer]:
        ax.plot(theirs, range(len(rows)), "o", color=GREY, mfc="none", zorder=3, label="best peer")
    for verdict in ("faster", "slower") if compared else ():
        chosen = [y for y in compared if rows[y].verdict == verdict]
        ends = ([times[y] for y in chosen] for times in (ours, theirs))
        ax.hlines(chosen, *ends, color=_COLOURS[verdict], lw=2.5, label=f"metrale {verdict}")

    drawn = [1, *ours, *(theirs[y] for y in compared)]
    low, high = min(drawn) / 1.12, max(*drawn, 2) * 1.12
    ticks = [2.0**power for power in range(math.ceil(math.log2(low)), int(math.log2(high)) + 1)]
    ax.set(xscale="log", xlim=(low, high), xlabel="time / floor (less is better)")
    ax.set_xticks(ticks, ["floor" if tick == 1 else f"{tick:g}x" for tick in ticks])
    ax.minorticks_off()
    ax.tick_params(labelsize=_TEXT_POINTS, labeltop=True, left=False)
    ax.axvline(1, color=GREY, zorder=1)
    ax.grid(axis="x", color=GREY, alpha=0.25)


def _draw_table(ax: Axes, rows: list[_Row]) -> None:
    def write(y: float, column: str, text: str, **style: Any) -> None:
        points, align = _COLUMNS[column]
        place = {"xycoords": ax.get_yaxis_transform(), "textcoords": "offset points"}
        style |= {"ha": align, "va": "center", "size": _TEXT_POINTS, "annotation_clip": False}
        ax.annotate(text, (1, y), (points, 0), **place, **style)

    ax.set_yticks(range(len(rows)), [literal(row.case) for row in rows])
    ax.set_ylim(len(rows) - 0.5, -0.5)
    for column in _COLUMNS if any(row.peer for row in rows) else ["us"]:
        write(-1.2, column, column, weight="bold")
    for y, (row, label) in enumerate(zip(rows, ax.get_yticklabels(), strict=True)):
        write(y, "us", _microseconds(row.us))
        if y and row.case.split("/")[0] != rows[y - 1].case.split("/")[0]:
            ax.axhline(y - 0.5, color=GREY, lw=0.5)
        if row.peer:
            write(y, "peer's us", _microseconds(row.peer_us))
            write(y, "speed-up", f"{row.speed_up:.2f}x", color=_COLOURS[row.verdict], weight="bold")
            write(y, "best peer", literal(row.peer))
        if row.verdict == "slower":  # a narrow loss would otherwise hide under its two dots
            label.set(color=_COLOURS["slower"], weight="bold")
            ax.axhspan(y - 0.5, y + 0.5, color=_COLOURS["slower"], alpha=0.2, lw=0)
        elif y % 2:
            ax.axhspan(y - 0.5, y + 0.5, color=GREY, alpha=0.08, lw=0)


def _microseconds(us: float) -> str:
    return f"{us:,.0f}" if us >= 100 else f"{us:.1f}"

"""Where `nvfp4.swizzle_scales` puts each scale, found by swizzling the scales' own indices."""

import numpy as np

from .. import nvfp4
from ..common import arrays
from ..reference.floats import U8
from .canvas import GREY, Axes, axes

_LINES, _LINE_BYTES = 32, 16  # of a patch, as it is drawn
_MOST_SCALES = 1 << 24
_PADDING = -1
# Light enough for black text: the four bands of 32 rows, and then padding.
_COLOURS = np.array([[166, 206, 227], [253, 191, 111], [178, 223, 138], [202, 178, 214], [235] * 3])


def swizzle(shape: tuple[int, int], *, patch: int = 0, ax: Axes = None) -> Axes:
    """Scales of shape (N, K/16) cut into patches, and the 512 bytes of one patch in memory."""
    name = "plots.swizzle"
    if not isinstance(shape, tuple | list) or len(shape) != 2:
        raise ValueError(f"{name}: shape is {shape}; it must be (N, K/16)")
    rows = arrays.integer(f"{name}: shape[0]", shape[0], 1, _MOST_SCALES)
    blocks = arrays.integer(f"{name}: shape[1]", shape[1], 1, _MOST_SCALES // max(rows, 128))
    sources = _sources(rows, blocks)
    patch = arrays.integer(f"{name}: patch", patch, 0, len(sources) - 1)

    ax = axes(ax, inches=(10.5, 6.5))
    ax.set_axis_off()
    _draw_matrix(ax.inset_axes((0, 0, 0.18, 1)), sources, (rows, blocks), patch)
    _draw_memory(ax.inset_axes((0.29, 0, 0.71, 1)), sources[patch], blocks, patch)
    return ax


def _sources(rows: int, blocks: int) -> np.ndarray:
    """[patch, line, byte]: the flat index of the scale that lies there, or _PADDING."""
    numbers = np.arange(1, rows * blocks + 1, dtype=np.int32).reshape(rows, blocks, 1)
    swizzled = nvfp4.swizzle_scales(np.moveaxis(numbers.view(U8), -1, 0))  # a byte at a time
    return swizzled.T.copy().view(np.int32).reshape(-1, _LINES, _LINE_BYTES) - 1


def _colours(sources: np.ndarray, blocks: int) -> np.ndarray:
    return _COLOURS[np.where(sources == _PADDING, -1, sources // blocks // _LINES % 4)].astype(U8)


def _draw_matrix(ax: Axes, sources: np.ndarray, shape: tuple[int, int], patch: int) -> None:
    rows, blocks = shape
    image, held = np.full((rows * blocks, 3), 255, U8), sources[patch][sources[patch] != _PADDING]
    image[held] = _colours(held, blocks)
    extent = 0, blocks, rows, 0
    ax.imshow(image.reshape(*shape, 3), aspect="auto", interpolation="nearest", extent=extent)

    tops, lefts = np.divmod(sources[:, 0, 0], blocks)
    downs, acrosses = np.append(np.unique(tops), rows), np.append(np.unique(lefts), blocks)
    if max(len(downs), len(acrosses)) <= 10:  # more would run together
        ax.set(yticks=downs, xticks=acrosses)
        ax.grid(color=GREY)
        middles = [(edges[:-1] + edges[1:]) / 2 for edges in (downs, acrosses)]
        for y, top in zip(middles[0], downs, strict=False):
            for x, number in zip(middles[1], np.flatnonzero(tops == top), strict=True):
                ax.text(x, y, str(number), ha="center", va="center", color="black")
    ax.set(xlabel="block", ylabel="row")
    ax.set_title(f"{rows} x {blocks} scales,\nby patch")


def _draw_memory(ax: Axes, sources: np.ndarray, blocks: int, patch: int) -> None:
    ax.imshow(_colours(sources, blocks), aspect="auto", interpolation="nearest")
    corner = sources[0, 0]
    for (line, byte), source in np.ndenumerate(sources):
        text = "-" if source == _PADDING else "{},{}".format(*divmod(source - corner, blocks))
        ax.text(byte, line, text, ha="center", va="center", color="black", size=7.5)
    lines = range(0, _LINES, 4)
    ax.set_yticks(lines, [patch * sources.size + line * _LINE_BYTES for line in lines])
    ax.set_xticks(range(_LINE_BYTES), [f"+{byte}" for byte in range(_LINE_BYTES)])
    row, block = divmod(corner, blocks)
    ax.set_title(
        f"Patch {patch} in memory: each byte's row,block,\n"
        f"counted from row {row} and block {block} (- is padding)"
    )
    ax.set_ylabel("byte offset")

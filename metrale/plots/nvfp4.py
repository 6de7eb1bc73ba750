"""Which codes and scales an NVFP4 tensor uses, and where its error lies."""

from collections.abc import Mapping

import numpy as np

from ..common import arrays
from ..common.arrays import FLOATS, Array
from ..nvfp4.tensor import Tensor, require_tensor
from ..reference.floats import E2M1_VALUES, E4M3_LEAST_NORMAL, E4M3_NAN, E4M3_VALUES
from ..reference.nvfp4 import BLOCK
from .canvas import GREY, Axes, axes, literal

Tensors = Tensor | Mapping[str, Tensor]
"""One, or several by their labels."""

_ASCENDING_CODES = [*range(15, 7, -1), *range(8)]
_SCALE_TICKS = [E4M3_LEAST_NORMAL, 0x20, 0x38, 0x50, 0x68, 0x7E]
_ERROR_BINS = 48


def code_use(w: Tensors, *, ax: Axes = None) -> Axes:
    """The share of the values that takes each of the 16 codes."""
    tensors = _labelled("plots.code_use", w)
    ax, width = axes(ax), 0.8 / len(tensors)
    for place, (label, tensor) in enumerate(tensors):
        by_nibbles = _percentages(tensor.codes, 256).reshape(16, 16)
        shares = (by_nibbles.sum(axis=0) + by_nibbles.sum(axis=1)) / 2
        lefts = np.arange(16) - 0.4 + place * width
        ax.bar(lefts, shares[_ASCENDING_CODES], width, align="edge", label=label)
    ax.set_xticks(range(16), [f"{E2M1_VALUES[code]:g}" for code in _ASCENDING_CODES])
    ax.set(title="Use of the codes", xlabel="E2M1 value", ylabel="% of values")
    return _with_legend(ax)


def scale_use(w: Tensors, *, ax: Axes = None) -> Axes:
    """The share of the blocks that takes each scale byte."""
    tensors, ax = _labelled("plots.scale_use", w), axes(ax)
    for label, tensor in tensors:
        shares = _percentages(tensor.scales, E4M3_NAN + 1)
        if shares[E4M3_NAN]:
            label = f"{label} ({shares[E4M3_NAN]:.2g}% NaN, at the far right)".strip()
        ax.stairs(shares, np.arange(len(shares) + 1) - 0.5, fill=True, alpha=0.6, label=label)
    ax.axvspan(-0.5, E4M3_LEAST_NORMAL - 0.5, color=GREY, alpha=0.2, lw=0, label="subnormal")
    ax.set_xticks(_SCALE_TICKS, [f"{E4M3_VALUES[b]:.3g}\n{b:#04x}" for b in _SCALE_TICKS])
    ax.set(title="Use of the block scales", xlabel="E4M3 value and byte", ylabel="% of blocks")
    ax.set_xlim(-2, E4M3_NAN + 2)
    return _with_legend(ax)


def error(x: Array, w: Tensors, *, ax: Axes = None) -> Axes:
    """The error of w as a copy of x, by the size of a value within its block.

    Blocks of x that are all zero, or hold a NaN or an infinity, are left out.
    """
    name = "plots.error"
    x, tensors = arrays.array(f"{name}: x", x, FLOATS, 1), _labelled(name, w)
    for _, tensor in tensors:
        arrays.require_shape(f"{name}: w", tensor.shape, x.shape)
    blocks = arrays.moved(x, None).astype(np.float64).reshape(-1, BLOCK)
    amax = np.abs(blocks).max(axis=1)
    if not (kept := np.isfinite(amax) & (amax > 0)).any():
        raise ValueError(f"{name}: x has no block that is finite and not all zero; it needs one")
    blocks, amax = blocks[kept], amax[kept, None]
    bins = np.rint(np.abs(blocks) / amax * _ERROR_BINS).astype(np.intp).ravel()
    counts = np.bincount(bins)
    used = np.flatnonzero(counts)

    ax = axes(ax)
    for label, tensor in tensors:
        errors = tensor.dequantize().reshape(-1, BLOCK)[kept] - blocks
        squares = np.bincount(bins, np.square(errors / amax).ravel())
        overall = f"relative L2 error {np.linalg.norm(errors) / np.linalg.norm(blocks):.3f}"
        label = f"{label}: {overall}" if label else overall
        ax.plot(used / _ERROR_BINS, 100 * np.sqrt(squares[used] / counts[used]), ".-", label=label)
    sizes = E2M1_VALUES[:8]
    ax.set_xticks(sizes / sizes[-1], [f"{size:g}/6" if size else "0" for size in sizes])
    ax.grid(axis="x", color=GREY, alpha=0.3)
    ax.set(title="Error by a value's size in its block", xlabel="|value| / block amax")
    ax.set_ylabel("RMS error, % of block amax")
    return _with_legend(ax)


def _labelled(operation: str, w: Tensors) -> list[tuple[str, Tensor]]:
    """On the host."""
    tensors = w if isinstance(w, Mapping) else {"": w}
    if not tensors:
        raise ValueError(f"{operation}: w is empty; it needs at least one Tensor")
    for label, tensor in tensors.items():
        name = f"{operation}: w[{label!r}]" if label else f"{operation}: w"
        require_tensor(name, tensor)
        if 0 in tensor.shape:
            raise ValueError(f"{name} has shape {tensor.shape}; it needs at least one block")
    return [(literal(label), tensor.to("cpu")) for label, tensor in tensors.items()]


def _percentages(data: np.ndarray, kinds: int) -> np.ndarray:
    return np.bincount(data.ravel(), minlength=kinds) * (100 / data.size)


def _with_legend(ax: Axes) -> Axes:
    """Makes room for it above the data."""
    entries = len(ax.get_legend_handles_labels()[1])
    ax.set_ylim(0, ax.dataLim.y1 * (1.1 + 0.1 * entries) or 1)
    if entries:
        ax.legend(loc="upper center", edgecolor="none", framealpha=1)
    return ax

"""What each format of the KV cache costs in memory and in error."""

import numpy as np

from .. import turboquant
from ..common import arrays
from ..common.arrays import FLOATS, Array
from ..reference.floats import F32
from ..reference.turboquant.layout import PLAIN, QJL
from .canvas import GREY, Axes, axes, literal

_NAME = "plots.attention_error"
_MARKERS: dict[int | str, str] = {4: "s", 3: "^", 2: "o", QJL: "X"}


def attention_error(
    q: Array, k: Array, v: Array, *, label: str | None = None, ax: Axes = None
) -> Axes:
    """Each format's true bits a value, and the error of attention against a 16-bit cache's.

    All are [batch, tokens, heads, head_dim], and every query sees all of k and v.
    Draw again on the same `ax`, with a `label`, to compare layers or lengths.
    """
    q, k, v = (
        arrays.array(f"{_NAME}: {n}", x, FLOATS) for n, x in {"q": q, "k": k, "v": v}.items()
    )
    if k.ndim != 4 or not k.size:
        raise ValueError(
            f"{_NAME}: k has shape {k.shape}; it must have 4 dimensions, and not be empty"
        )
    exact = _attended(q, k, v, PLAIN)[1]
    if not 0 < (size := np.linalg.norm(exact)) < np.inf:
        raise ValueError(f"{_NAME}: the output has norm {size}; it must be finite and not zero")
    points = {}
    for bits in _MARKERS:
        cost, output = _attended(q, k, v, bits)
        points[bits] = cost, np.linalg.norm(output - exact) / size

    ax = axes(ax)
    if not ax.lines:  # a later call shares this key to the formats
        for bits, marker in _MARKERS.items():
            ax.plot([], [], marker, color=GREY, label=f"bits={bits!r}")
    codes = zip(*(points[bits] for bits in (4, 3, 2)), strict=True)
    (line,) = ax.plot(*codes, label=label and literal(label))
    for bits, marker in _MARKERS.items():
        ax.plot(*points[bits], marker, color=line.get_color())
    ax.update_datalim([(0, 0)])
    ax.margins(0.12)
    ax.autoscale()
    ax.set(xlim=(0, None), ylim=(0, None), title="Memory against the error of attention")
    ax.set_xlabel("bits a value, with scales, means and exact tokens")
    ax.set_ylabel("relative L2 error, against a 16-bit cache")
    ax.grid(color=GREY, alpha=0.3)
    ax.legend()
    return ax


def _attended(q: Array, k: Array, v: Array, bits: int | str) -> tuple[float, np.ndarray]:
    """The bits a value, and the output on the host."""
    batch, tokens, heads, head_dim = k.shape
    device = arrays.device_name(arrays.device_of(k))
    cache = turboquant.Cache(batch, heads, head_dim, tokens, bits=bits, device=device)
    cache.append(k, v)
    output = arrays.moved(turboquant.attend(q, cache, dtype=F32), None)
    return 8 * cache.bytes_used / (k.size + v.size), output.astype(np.float64)

"""The only module that imports matplotlib, which it does when something is drawn."""

from typing import Any, TypeAlias

Axes: TypeAlias = Any
"""A matplotlib.axes.Axes."""

GREY = "#808080"


def axes(ax: Axes, *, inches: tuple[float, float] = (7.5, 4)) -> Axes:
    """The caller's, or those of a new figure."""
    if ax is not None:
        return ax
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError(
            'metrale.plots needs matplotlib: pip install matplotlib, or ".[plots]" in a clone'
        ) from error
    ax = pyplot.subplots(figsize=inches, layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def literal(text: object) -> str:
    """A caller's label, which matplotlib would read as a formula between dollar signs."""
    return str(text).replace("$", r"\$")

"""Compares two files, tensor by tensor."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from .. import nvfp4, reference
from ..common import arrays
from ..common.arrays import FLOATS
from ..reference.floats import F32
from . import experts, numpy_files
from .checkpoint import Checkpoint, Progress
from .files import CheckpointError
from .folders import load
from .layers import in_order
from .layouts import MODELOPT, Layout
from .relative_error import RelativeError, row_slices

if TYPE_CHECKING:
    from ..testing import Report

_Nvfp4 = reference.nvfp4.Tensor  # which checks nothing, so that a broken layer can be compared
_Value = np.ndarray | _Nvfp4


@dataclass(frozen=True)
class Comparison:
    only_actual: list[str]
    only_expected: list[str]
    same: list[str] = field(default_factory=list)
    different: dict[str, "Report"] = field(default_factory=dict)
    errors: dict[str, float | None] = field(default_factory=dict)
    """Relative L2, for each tensor that differs. None unless both are floats of one shape."""
    close: dict[str, float] = field(default_factory=dict)
    """Relative L2, for each tensor whose bytes differ but whose values are within the tolerance."""

    @property
    def equal(self) -> bool:
        """Within the tolerance, if one was given."""
        return not (self.different or self.only_actual or self.only_expected)

    def __bool__(self) -> bool:
        return self.equal


class _Entry(NamedTuple):
    read: Callable[[], _Value]
    layout: Layout | None = None
    """Of an NVFP4 layer's weight or input scale."""
    matrices: dict[str, "_Entry"] | None = None
    """Of a stack of experts."""


def compare(
    actual: str | os.PathLike[str],
    expected: str | os.PathLike[str],
    *,
    tolerance: float | None = None,
    progress: Progress = lambda done, total: None,
) -> Comparison:
    """Each side is a .safetensors, .npy or .npz file, a model's folder, or a model on the hub.

    An NVFP4 layer counts as one tensor, MODULE.weight, in either vendor's layout.

    tolerance: the relative L2 error that each tensor of floats may have, whatever its format.
        Without one, the bytes must be the same.
    """
    if tolerance is not None:
        tolerance = arrays.real("checkpoints.compare: tolerance", tolerance)
        if tolerance < 0:
            raise ValueError(
                f"checkpoints.compare: tolerance is {tolerance}; it cannot be negative"
            )
    ours, theirs = _entries(actual), _entries(expected)
    ours, theirs = _cut_like(ours, theirs), _cut_like(theirs, ours)
    if len(ours) == len(theirs) == 1 and numpy_files.UNNAMED in ours | theirs:
        name = next(iter(theirs if numpy_files.UNNAMED in ours else ours))
        ours, theirs = (dict.fromkeys([name], *each.values()) for each in (ours, theirs))

    only = in_order(ours.keys() - theirs.keys()), in_order(theirs.keys() - ours.keys())
    found, shared = Comparison(*only), in_order(ours.keys() & theirs.keys())
    for done, name in enumerate(shared, 1):
        try:
            pair = _in_one_convention(ours[name], theirs[name])
            report = _report(*pair)
        except (TypeError, ValueError) as error:
            raise CheckpointError(f"{name} cannot be compared: {error}") from error
        if report.equal:
            found.same.append(name)
        else:
            relative = _relative_error(*pair)
            if tolerance is not None and relative is not None and relative <= tolerance:
                found.close[name] = relative
            else:
                found.different[name], found.errors[name] = report, relative
        progress(done, len(shared))
    return found


def _entries(source: str | os.PathLike[str]) -> dict[str, _Entry]:
    path = Path(os.path.expanduser(source))
    if path.suffix.lower() in numpy_files.SUFFIXES:
        return {name: _Entry(read) for name, read in numpy_files.readers(path).items()}
    checkpoint = load(source)
    entries = {name: _Entry(partial(checkpoint.__getitem__, name)) for name in checkpoint}
    for stack, parts in experts.unstacked(checkpoint).items():
        matrices = {name: _Entry(partial(part.view, checkpoint)) for name, part in parts.items()}
        entries[stack] = entries[stack]._replace(matrices=matrices)
    for module, layout in checkpoint.nvfp4_modules().items():
        for part in layout.parts(module):
            entries.pop(part, None)
        entries[f"{module}.weight"] = _Entry(partial(_layer, checkpoint, module, layout), layout)
        if entry := entries.pop(f"{module}.{layout.input_scale}", None):
            entries[f"{module}.{MODELOPT.input_scale}"] = entry._replace(layout=layout)
    return entries


def _cut_like(entries: dict[str, _Entry], others: dict[str, _Entry]) -> dict[str, _Entry]:
    """Cuts the stacks whose experts the other side has one by one."""
    cut = dict(entries)
    for name, entry in entries.items():
        if entry.matrices and name not in others and not others.keys().isdisjoint(entry.matrices):
            del cut[name]
            cut |= entry.matrices
    return cut


def _layer(checkpoint: Checkpoint, module: str, layout: Layout) -> _Nvfp4:
    codes, scales, global_scale = (checkpoint[part] for part in layout.parts(module))
    return _Nvfp4(codes, scales, global_scale, layout.divides)


def _in_one_convention(actual: _Entry, expected: _Entry) -> tuple[_Value, _Value]:
    """Reads both. One vendor's scales multiply and the other's divide."""
    ours, theirs = actual.read(), expected.read()
    if actual.layout and expected.layout and actual.layout != expected.layout:
        if isinstance(ours, _Nvfp4) and isinstance(theirs, _Nvfp4):
            scale = _inverted(ours.global_scale, theirs.global_scale)
            ours = replace(ours, global_scale=scale, divides=theirs.divides)
        elif isinstance(ours, np.ndarray) and isinstance(theirs, np.ndarray):
            ours = _inverted(ours, theirs)
    return ours, theirs


@np.errstate(all="ignore")
def _inverted(scale: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Either scale may be the rounded reciprocal of the other."""
    scale = scale.astype(F32).reshape(other.shape if scale.size == other.size else scale.shape)
    return other if np.array_equal(scale, 1 / other.astype(F32)) else np.asarray(1 / scale)


def _report(ours: _Value, theirs: _Value) -> "Report":
    from .. import testing  # which loading a model must not need
    from ..testing.operands import is_real

    if isinstance(ours, _Nvfp4) != isinstance(theirs, _Nvfp4):
        formats = ("NVFP4" if isinstance(each, _Nvfp4) else each.dtype for each in (ours, theirs))
        return testing.Report(False, ["the format is {}, expected {}".format(*formats)])
    if isinstance(ours, np.ndarray) and isinstance(theirs, np.ndarray):
        if is_real(ours.dtype) and is_real(theirs.dtype):
            return testing.compare(ours, theirs)
        forms = [f"{each.dtype} {each.shape}" for each in (ours, theirs)]
        is_same = forms[0] == forms[1] and ours.tobytes() == theirs.tobytes()
        return testing.Report(is_same, [] if is_same else ["{} differs from {}".format(*forms)])
    return testing.compare(ours, theirs)


def _relative_error(ours: _Value, theirs: _Value) -> float | None:
    """If both stand for floats of one shape."""
    try:
        sides = [_usable(ours), _usable(theirs)]
    except (TypeError, ValueError):
        return None
    if sides[0].shape != sides[1].shape:
        return None
    error = RelativeError()
    for rows in row_slices(sides[0].shape):
        parts = (side[rows] for side in sides)
        error.add(*(p.dequantize() if isinstance(p, nvfp4.Tensor) else p for p in parts))
    return error.relative


def _usable(value: _Value) -> np.ndarray | nvfp4.Tensor:
    if isinstance(value, np.ndarray):
        return np.atleast_1d(arrays.array("a tensor", value, (*FLOATS, np.dtype(float))))
    codes, scales = np.atleast_2d(value.codes, value.scales)
    return nvfp4.Tensor(codes, scales, value.global_scale, divides=value.divides)

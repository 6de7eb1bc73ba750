"""Which recipe made some NVFP4 bytes from a given input."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .. import reference
from ..common import arrays
from ..common.arrays import FLOATS
from ..reference.floats import BF16, F32
from ..reference.nvfp4 import BLOCK, RECIPES
from ..reference.nvfp4.recipes import finite_amax
from ..reference.slabs import slabs
from .comparison import compare
from .operands import HostTensor, host_array, host_tensor, require_row_major
from .report import Readable, Report

_NAME = "testing.identify_recipe"
_BLOCKS_AT_ONCE = 1 << 12


@dataclass(frozen=True)
class Match:
    recipe: str
    dtype: str
    """Of the values that it was given. Only compressed-tensors depends on this."""
    inverted: bool
    """Whether the stored global scale is the reciprocal of the one that the recipe stores."""
    amax: float | None
    """What the global scale implies, or the largest of several; None if it is the input's own."""

    def __str__(self) -> str:
        source = "the input's own amax" if self.amax is None else f"an amax of {self.amax:.3g}"
        inverted = ", and the global scale stored as its reciprocal" if self.inverted else ""
        return f"{self.recipe!r} on {self.dtype}, with {source}{inverted}"


@dataclass(frozen=True, repr=False)
class RecipeReport(Readable):
    matches: list[Match]
    """Each gives every code and scale. Recipes often agree on a small or mild input."""
    amax: float
    """The input's own. A match's is larger if it was shared, and smaller if values were clipped."""
    nearest: Match | None = None
    comparison: Report | None = None
    """With no match: the recipe that is nearest on a sample, and how the bytes differ from its."""

    @property
    def recipes(self) -> list[str]:
        return list(dict.fromkeys(match.recipe for match in self.matches))

    def __bool__(self) -> bool:
        return bool(self.matches)

    def __str__(self) -> str:
        if not self.matches:
            return f"no recipe gives these bytes; the nearest is {self.nearest}:\n{self.comparison}"
        lines = [f"the bytes of {match}" for match in self.matches]
        if any(match.amax is not None for match in self.matches):
            lines.append(f"the input's own amax is {self.amax:.3g}")
        return "\n".join(lines)


class _Part(NamedTuple):
    """The blocks that share one global scale."""

    values: np.ndarray
    codes: np.ndarray
    scales: np.ndarray
    stored: np.float32
    amax: np.float32

    def blocks(self, chosen: slice) -> "_Part":
        return _Part(self.values[chosen], self.codes[chosen], self.scales[chosen], *self[3:])


class _Guess(NamedTuple):
    recipe: str
    dtype: np.dtype
    inverted: bool

    def global_scales(self, part: _Part) -> list[np.float32]:
        """Those that the recipe may have used. Several numbers can have one reciprocal."""
        if not self.inverted:
            return [part.stored]
        near = 1 / part.stored
        around = self.own_scale(part.amax), near, *np.nextafter(near, np.array([0, np.inf], F32))
        return [each for each in dict.fromkeys(around) if 1 / each == part.stored] or [near]

    def own_scale(self, amax: np.float32) -> np.float32:
        rule = RECIPES[self.recipe](self.dtype)
        return max(rule.global_scale(amax), rule.least_global_scale)

    def quantize(self, values: np.ndarray, global_scale: np.float32) -> HostTensor:
        values = values.astype(self.dtype, copy=False)
        return reference.nvfp4.quantize(values, recipe=self.recipe, global_scale=global_scale)

    def wrong_bytes(self, part: _Part, global_scale: np.float32) -> int:
        twin = self.quantize(part.values, global_scale)
        return int((twin.codes != part.codes).sum() + (twin.scales != part.scales).sum())

    def explains(self, part: _Part) -> bool:
        pieces = [part.blocks(some) for some in slabs(len(part.values), most=_BLOCKS_AT_ONCE)]
        return any(
            not any(self.wrong_bytes(piece, global_scale) for piece in pieces)
            for global_scale in self.global_scales(part)
        )

    def match(self, parts: list[_Part]) -> Match:
        amax, used = None, [self.global_scales(part)[0] for part in parts]
        if used != [self.own_scale(part.amax) for part in parts]:
            ratios = np.array(used) / self.own_scale(np.float32(1))
            amax = float((1 / ratios if RECIPES[self.recipe].divides else ratios).max())
        return Match(self.recipe, self.dtype.name, self.inverted, amax)


@np.errstate(all="ignore")
def identify_recipe(x: Any, quantized: Any) -> RecipeReport:
    """The recipes that turn x into exactly these codes and scales, given the stored global scale.

    quantized: an NVFP4 tensor, or (codes, scales, global_scale) with row-major scales. The global
        scale is tried both as a multiplier and as a divisor.
    """
    x = arrays.array(f"{_NAME}: x", host_array(f"{_NAME}: x", x), FLOATS, 1)
    tensor = host_tensor(f"{_NAME}: quantized", quantized)
    if not x.size or x.shape[-1] % BLOCK:
        raise ValueError(f"{_NAME}: x has shape {x.shape}; it must have whole blocks of {BLOCK}")
    *rows, columns = x.shape
    arrays.require_shape(f"{_NAME}: codes", tensor.codes.shape, (*rows, columns // 2))
    require_row_major(f"{_NAME}: quantized", tensor)
    if tensor.global_scale.ndim:
        arrays.require_shape(f"{_NAME}: global_scale", tensor.global_scale.shape, tuple(rows))

    parts = list(_parts(x, tensor))
    guesses, amax = list(_guesses(x, tensor)), float(max(part.amax for part in parts))
    matches = [guess.match(parts) for guess in guesses if all(map(guess.explains, parts))]
    if matches:
        return RecipeReport(sorted(matches, key=lambda m: (m.amax is not None, m.inverted)), amax)

    def wrong_in_sample(guess: _Guess) -> int:
        sample = slice(None, None, x.size // (BLOCK * _BLOCKS_AT_ONCE) | 1)
        return sum(guess.wrong_bytes(p.blocks(sample), guess.global_scales(p)[0]) for p in parts)

    nearest = min(guesses, key=wrong_in_sample)
    twins = [nearest.quantize(part.values, nearest.global_scales(part)[0]) for part in parts]
    codes = np.concatenate([twin.codes for twin in twins]).reshape(tensor.codes.shape)
    scales = np.concatenate([twin.scales for twin in twins]).reshape(tensor.scales.shape)
    comparison = compare(tensor, (codes, scales, tensor.global_scale))
    return RecipeReport([], amax, nearest.match(parts), comparison)


def _parts(x: np.ndarray, tensor: HostTensor) -> Iterator[_Part]:
    """Each run of rows with one global scale, such as the q, k and v of a fused weight."""
    stored = np.broadcast_to(tensor.global_scale, x.shape[:-1]).ravel()
    edges = np.flatnonzero(stored[1:] != stored[:-1]) + 1
    blocks = x.reshape(-1, BLOCK), tensor.codes.reshape(-1, 8), tensor.scales.reshape(-1, 1)
    runs = (np.split(each, edges * (x.shape[-1] // BLOCK)) for each in blocks)
    for values, codes, scales, first in zip(*runs, [0, *edges], strict=True):
        yield _Part(values, codes, scales, stored[first], finite_amax(values))


def _guesses(x: np.ndarray, tensor: HostTensor) -> Iterator[_Guess]:
    is_one = (tensor.global_scale == 1).all()
    for recipe in RECIPES:
        dtypes = [x.dtype]
        if recipe == "compressed-tensors" and x.dtype == BF16:
            dtypes.append(F32)
        elif recipe == "compressed-tensors" and x.dtype == F32 and _fits_bf16(x):
            dtypes.append(BF16)
        for dtype in dtypes if is_one or recipe != "single-level" else []:
            for inverted in [False] if is_one else [False, True]:
                yield _Guess(recipe, dtype, inverted)


def _fits_bf16(x: np.ndarray) -> bool:
    return not np.bitwise_or.reduce(x.view(np.uint32), axis=None) & 0xFFFF

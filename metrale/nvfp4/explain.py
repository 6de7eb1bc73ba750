"""One block's way from floats to codes and back, with the twin's own numbers."""

from dataclasses import dataclass

import numpy as np

from .. import reference
from ..common import arrays, display
from ..common.arrays import FLOATS, Array
from ..reference.floats import E2M1_VALUES, E4M3_VALUES, F32
from ..reference.nvfp4 import BLOCK
from ..reference.nvfp4.recipes import finite_amax
from .quantization import checked_rule
from .tensor import require_blocks

_NAME = "nvfp4.explain"
_LARGEST_CODE = 6


@dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    recipe: str
    start: tuple[int, ...]
    """The index of the block's first value."""
    values: np.ndarray
    amax: np.float32
    global_scale: np.float32
    divides: bool
    scale_byte: int
    scaled: np.ndarray
    """The values in units of codes, just before they are rounded."""
    packed: np.ndarray
    decoded: np.ndarray

    @property
    def raw_scale(self) -> float:
        """What would take the amax to exactly 6, in float64. A recipe also rounds as it goes."""
        unit, global_scale = float(self.amax) / _LARGEST_CODE, float(self.global_scale)
        return unit * global_scale if self.divides else unit / global_scale

    @property
    def scale(self) -> np.float32:
        return E4M3_VALUES[self.scale_byte]

    @property
    def codes(self) -> np.ndarray:
        return np.stack([self.packed & 15, self.packed >> 4], -1).ravel()

    @property
    def errors(self) -> np.ndarray:
        return self.decoded.astype(np.float64) - self.values

    def __repr__(self) -> str:
        return display.text_card(self._title(), self._lines(), self._rows())

    def _repr_html_(self) -> str:
        return display.html_card(self._title(), self._lines(), self._rows())

    def _title(self) -> str:
        *rows, column = self.start
        place = ", ".join([*map(str, rows), f"{column}:{column + BLOCK}"])
        return f"x[{place}] by the recipe {self.recipe!r}"

    def _lines(self) -> list[str]:
        applied, undone = "/*" if self.divides else "*/"
        size = np.linalg.norm(self.values.astype(np.float64))
        lines = [
            f"global scale = {self.global_scale!s}",
            f"block amax = {self.amax!s}",
            f"raw scale = block amax / 6 {undone} global scale = {self.raw_scale:.7g}",
            f"scale = {self.scale!s}, the E4M3 byte {self.scale_byte:#04x}",
            f"decoded = E2M1 * (scale {applied} global scale)",
        ]
        if not np.isfinite(self.amax):
            lines.append("A block with a NaN or an infinity gets zero codes and the NaN scale.")
        elif size:
            lines.append(f"relative L2 error = {np.linalg.norm(self.errors) / size:.3f}")
        return lines

    def _rows(self) -> display.Rows:
        columns = {
            "column": [str(self.start[-1] + offset) for offset in range(BLOCK)],
            "input": [f"{value:.6g}" for value in self.values],
            "scaled": [str(value) for value in self.scaled],  # all digits, to tell a tie
            "E2M1": [f"{E2M1_VALUES[code]:g}" for code in self.codes],
            "code": [f"{code:#x}" for code in self.codes],
            "byte": [text for byte in self.packed for text in ("", f"{byte:#04x}")],
            "decoded": [f"{value:.6g}" for value in self.decoded],
            "error": [f"{error:+.2e}" for error in self.errors],
        }
        return [list(columns), *zip(*columns.values(), strict=True)]


@np.errstate(all="ignore")
def explain(
    x: Array,
    index: int | tuple[int, ...],
    *,
    recipe: str = "search",
    amax: Array = None,
    global_scale: Array = None,
) -> Explanation:
    """What `quantize`, with the same options, does to the block that holds x[index].

    x is the whole tensor, since that sets the global scale. One on a GPU is copied to the host.
    """
    x = arrays.array(f"{_NAME}: x", x, FLOATS, 1)
    require_blocks(f"{_NAME}: x", x.shape)
    rule = checked_rule(f"{_NAME}: ", recipe, amax, global_scale, arrays.device_of(x))
    *rows, column = _checked_index(index, x.shape)
    column -= column % BLOCK

    x = arrays.moved(x, None)
    number = finite_amax(x) if rule.number is None else arrays.moved(rule.number, None)
    block = x[tuple(rows)][column : column + BLOCK]
    twin = rule._replace(number=number).twin(block)

    values = block.astype(F32)
    largest, used_scale = np.abs(values).max(keepdims=True), np.float32(twin.global_scale.item())
    scaled = np.full(BLOCK, np.nan, F32)
    if np.isfinite(largest[0]):
        steps = reference.nvfp4.RECIPES[recipe](x.dtype)
        scaled = steps.quantize(values[:, None], largest, used_scale)[1].ravel()
    return Explanation(
        recipe=recipe,
        start=(*rows, column),
        values=values,
        amax=largest[0],
        global_scale=used_scale,
        divides=twin.divides,
        scale_byte=int(twin.scales[0]),
        scaled=scaled,
        packed=twin.codes,
        decoded=twin.dequantize(),
    )


def _checked_index(index: int | tuple[int, ...], shape: tuple[int, ...]) -> list[int]:
    parts = index if isinstance(index, tuple) else (index,)
    if len(parts) != len(shape) or 0 in shape:
        raise ValueError(
            f"{_NAME}: index is {index}; it must name one value of x, which is {shape}"
        )
    return [
        arrays.integer(f"{_NAME}: index[{axis}]", part, -size, size - 1) % size
        for axis, (part, size) in enumerate(zip(parts, shape, strict=True))
    ]

"""The recipes that choose scales and codes. Each operation rounds once, in the order written."""

from abc import ABC, abstractmethod

import numpy as np
from numpy.typing import ArrayLike

from ..floats import BF16, E4M3_LARGEST, E4M3_NAN, E4M3_VALUES, F32, U8, encode_e2m1, encode_e4m3
from ..slabs import slabs
from .tensor import BLOCK, Tensor

_ZERO = np.float32(0)  # adding it turns -0 into +0
_ONE = np.float32(1)
_LARGEST_F16, _LARGEST_BF16 = np.float32(65504), np.float32(255 * 2.0**120)


class Recipe(ABC):
    divides = False
    ties_down = False
    least_global_scale = np.float32(2.0**-140)  # keeps later steps finite and non-zero
    amax_scale = 448  # the block scale that the amax gets

    def __init__(self, source: np.dtype) -> None:
        self.source = source

    def global_scale(self, amax: np.float32) -> np.float32:
        return amax / np.float32(6 * self.amax_scale) if amax > 0 else _ONE

    @abstractmethod
    def quantize(
        self, values: np.ndarray, largest: np.ndarray, global_scale: np.float32
    ) -> tuple[np.ndarray, np.ndarray]:
        """For values [16, blocks], the scale bytes and the values in units of codes."""


class ModelOpt(Recipe):
    def quantize(
        self, values: np.ndarray, largest: np.ndarray, global_scale: np.float32
    ) -> tuple[np.ndarray, np.ndarray]:
        wanted = largest / (6 * global_scale)
        scales = encode_e4m3(np.where(wanted == 0, 1, np.maximum(wanted, 2.0**-9)))
        return scales, values / (E4M3_VALUES[scales] * global_scale) + _ZERO


class CompressedTensors(Recipe):
    divides = True

    def _narrow(self, values: ArrayLike) -> np.ndarray:
        """That library computes in BF16 when the weights are BF16."""
        return np.asarray(values).astype(BF16 if self.source == BF16 else F32).astype(F32)

    def global_scale(self, amax: np.float32) -> np.float32:
        divisor = self._narrow(self._narrow(1 / max(amax, np.float32(2.0**-126))) * 2688)
        return np.float32(divisor) if np.isfinite(divisor) else _ONE

    def quantize(
        self, values: np.ndarray, largest: np.ndarray, global_scale: np.float32
    ) -> tuple[np.ndarray, np.ndarray]:
        scales = encode_e4m3(global_scale * self._narrow(largest / 6))
        scales[scales == 0] = encode_e4m3(0.125)
        return scales, values / (E4M3_VALUES[scales] / global_scale) + _ZERO


class TorchAO(Recipe):
    least_global_scale = np.float32(2.0**-121)

    def quantize(
        self, values: np.ndarray, largest: np.ndarray, global_scale: np.float32
    ) -> tuple[np.ndarray, np.ndarray]:
        scales = encode_e4m3(np.maximum(largest / 6 / global_scale, 2.0**-6))
        return scales, values * (1 / global_scale / E4M3_VALUES[scales])  # keeps the sign of -0


class SingleLevel(Recipe):
    ties_down = True

    def global_scale(self, amax: np.float32) -> np.float32:
        return _ONE

    def quantize(
        self, values: np.ndarray, largest: np.ndarray, global_scale: np.float32
    ) -> tuple[np.ndarray, np.ndarray]:
        scales = encode_e4m3(np.where(largest > 0, largest / 6, 1))
        return scales, values * np.where(scales > 0, 1 / E4M3_VALUES[scales], 0) + _ZERO


class Search(Recipe):
    """Gives each block the scale with the least squared error, out of ten."""

    amax_scale = 256  # leaves room above for the largest block's candidates

    def quantize(
        self, values: np.ndarray, largest: np.ndarray, global_scale: np.float32
    ) -> tuple[np.ndarray, np.ndarray]:
        # The best scale may round the largest value up, but not out of a 16-bit type that held it.
        ceilings = np.where(largest <= _LARGEST_F16, _LARGEST_F16, _LARGEST_BF16)
        values, largest = values / global_scale, largest / global_scale
        usual = encode_e4m3(largest / 6).astype(np.int16)
        candidates = np.vstack([encode_e4m3(largest / 4), usual + np.arange(-2, 7)[:, None]])
        candidates = candidates.clip(1, E4M3_LARGEST)
        sizes = np.abs(values)
        errors = np.stack([_squared_error(sizes, E4M3_VALUES[scale]) for scale in candidates], -1)
        units = E4M3_VALUES[candidates]
        errors[(_nearest_e2m1(largest, units) * (units * global_scale) > ceilings).T] = np.inf
        scales = candidates[errors.argmin(axis=-1), np.arange(len(usual))].astype(U8)
        return scales, values * (1 / E4M3_VALUES[scales]) + _ZERO


def _nearest_e2m1(sizes: np.ndarray, scales: np.ndarray) -> np.ndarray:
    nearest = (sizes * (1 / scales)).clip(0, 6)
    # Adding and subtracting 2^22 times the binade rounds to one mantissa bit, as E2M1 has.
    rounder = (nearest.view(np.int32) & 0x7F800000).view(F32).clip(1, 4)
    rounder *= 2.0**22
    nearest += rounder
    nearest -= rounder
    return nearest


def _squared_error(sizes: np.ndarray, scales: np.ndarray) -> np.ndarray:
    nearest = _nearest_e2m1(sizes, scales)
    nearest *= scales
    errors = np.square(np.subtract(sizes, nearest, out=nearest), out=nearest)
    while len(errors) > 1:
        errors = errors[: len(errors) // 2] + errors[len(errors) // 2 :]
    return errors[0]


RECIPES: dict[str, type[Recipe]] = {
    "search": Search,
    "modelopt": ModelOpt,
    "compressed-tensors": CompressedTensors,
    "torchao": TorchAO,
    "single-level": SingleLevel,
}


@np.errstate(all="ignore")
def quantize(
    x: np.ndarray,
    *,
    recipe: str = "search",
    amax: ArrayLike | None = None,
    global_scale: ArrayLike | None = None,
) -> Tensor:
    """Quantise [..., K]. A block with a NaN or an infinity gets zero codes and a NaN scale."""
    rule = RECIPES[recipe](x.dtype)
    if global_scale is None:
        global_scale = rule.global_scale(finite_amax(x) if amax is None else _number(amax))
    global_scale = max(_number(global_scale), rule.least_global_scale)
    blocks = x.reshape(-1, BLOCK)
    codes, scales = np.empty((len(blocks), BLOCK // 2), U8), np.empty(len(blocks), U8)
    for part in slabs(len(blocks), BLOCK):
        values = np.ascontiguousarray(blocks[part].astype(F32).T)
        largest = np.abs(values).max(axis=0)
        broken = ~np.isfinite(largest)
        values[:, broken] = largest[broken] = 0
        scales[part], scaled = rule.quantize(values, largest, global_scale)
        scales[part][broken] = E4M3_NAN
        nibbles = encode_e2m1(scaled, ties_down=rule.ties_down)
        codes[part] = (nibbles[0::2] + nibbles[1::2] * np.uint8(16)).T
    *rows, columns = x.shape
    return Tensor(
        codes.reshape(*rows, columns // 2),
        scales.reshape(*rows, columns // BLOCK),
        np.asarray(global_scale),
        rule.divides,
    )


def _number(value: ArrayLike) -> np.float32:
    return np.asarray(value, F32).flat[0]


def finite_amax(x: np.ndarray) -> np.float32:
    """The largest finite magnitude, or zero."""
    flat, amax = x.reshape(-1), _ZERO
    for part in slabs(len(flat)):
        sizes = np.abs(flat[part].astype(F32))
        largest = sizes.max()
        amax = max(amax, largest if np.isfinite(largest) else sizes[sizes < np.inf].max(initial=0))
    return amax

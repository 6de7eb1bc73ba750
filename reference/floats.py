"""Number formats, and float32 operations that round as the GPU's do."""

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

BF16 = np.dtype(ml_dtypes.bfloat16)
F16 = np.dtype(np.float16)
F32 = np.dtype(np.float32)
E4M3 = np.dtype(ml_dtypes.float8_e4m3fn)
U8 = np.dtype(np.uint8)

E4M3_LEAST_NORMAL = 0x08
E4M3_LARGEST = 0x7E
E4M3_NAN = 0x7F
E4M3_VALUES = np.arange(256, dtype=U8).view(E4M3).astype(F32)
E2M1_VALUES = np.arange(16, dtype=U8).view(ml_dtypes.float4_e2m1fn).astype(F32)

_E2M1_MIDPOINTS = (E2M1_VALUES[:7] + E2M1_VALUES[1:8]) / 2


def encode_e4m3(values: ArrayLike) -> np.ndarray:
    """The nearest E4M3 bytes, ties to even. Saturates at 448, where a bare cast gives NaN."""
    return np.asarray(np.clip(np.asarray(values, F32), -448, 448)).astype(E4M3).view(U8)


def encode_e2m1(values: np.ndarray, *, ties_down: bool = False) -> np.ndarray:
    """The nearest E2M1 codes, saturating at 6. Ties go to the even code, or toward zero."""
    sizes = np.abs(values)
    codes = np.signbit(values).view(U8) * np.uint8(8)
    for below, midpoint in enumerate(_E2M1_MIDPOINTS):
        tie_goes_up = below % 2 == 1 and not ties_down
        codes += (sizes >= midpoint if tie_goes_up else sizes > midpoint).view(U8)
    return codes


def padded(x: np.ndarray, width: int) -> np.ndarray:
    """With zeros, along the last axis."""
    wide = np.zeros((*x.shape[:-1], width), x.dtype)
    wide[..., : x.shape[-1]] = x
    return wide


def round_to(values: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """Round float32 to nearest even. Every NaN becomes the one that the GPU writes."""
    with np.errstate(over="ignore", invalid="ignore"):
        rounded = values.astype(dtype, order="C")
    bits = rounded.view(f"i{rounded.itemsize}")
    bits[np.isnan(values)] = np.iinfo(bits.dtype).max
    return rounded


@np.errstate(over="ignore", invalid="ignore")
def odd_sum(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """a + b, made odd if it is inexact, so that rounding it to a narrower type rounds only once."""
    total = np.asarray(a + b)
    from_b = total - a
    lost = (a - (total - from_b)) + (b - from_b)
    bits = total.view(f"i{total.itemsize}")
    inexact = np.abs(lost) > 0
    bits -= inexact & (np.signbit(lost) != np.signbit(total))
    bits |= inexact
    return total


@np.errstate(over="ignore", invalid="ignore")
def fma(a: ArrayLike, b: ArrayLike, c: ArrayLike) -> np.ndarray:
    """a * b + c for float32 operands, rounded once."""
    a, b, c = (np.asarray(operand, F32).astype(np.float64) for operand in (a, b, c))
    return odd_sum(a * b, c).astype(F32)

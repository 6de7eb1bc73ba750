"""The float32 functions of kernels/common/exponential.cuh, operation for operation."""

import numpy as np

from .floats import F32, fma

# A least-squares fit of 2^f on [-1/2, 1/2], highest power first.
_EXP2 = [
    float.fromhex(c)
    for c in (
        "0x1.4258d8p-13",
        "0x1.5f44dcp-10",
        "0x1.3b2cc4p-7",
        "0x1.c6aed6p-5",
        "0x1.ebfbdcp-3",
        "0x1.62e430p-1",
    )
]
LOG2_E = np.float32(np.log2(np.e))
_LN_2 = np.float32(np.log(2))


def _polynomial(coefficients: list[float], x: np.ndarray) -> np.ndarray:
    value = np.full_like(x, coefficients[0])
    for coefficient in coefficients[1:]:
        value = fma(value, x, coefficient)
    return value


@np.errstate(all="ignore")
def exp2(x: np.ndarray) -> np.ndarray:
    clamped = x.clip(-160, 160)
    whole = np.rint(clamped)
    return np.ldexp(
        _polynomial([*_EXP2, 1], clamped - whole), np.nan_to_num(whole).astype(np.int32)
    )


@np.errstate(all="ignore")
def exp2_of_negative(x: np.ndarray) -> np.ndarray:
    rounder = np.float32(1.5 * 2**23 + 127)
    clamped = np.maximum(x, -127)
    shifted = clamped + rounder
    power = _polynomial([*_EXP2, 1], clamped - (shifted - rounder))
    return power * (shifted.view(np.int32) << 23).view(F32)


@np.errstate(all="ignore")
def exp(x: np.ndarray) -> np.ndarray:
    return exp2(x * LOG2_E)


def reciprocal(x: np.ndarray) -> np.ndarray:
    return 1 / np.where(x >= 2.0**125, np.inf, x)


def sigmoid(x: np.ndarray) -> np.ndarray:
    return reciprocal(1 + exp(-x))


def silu(x: np.ndarray) -> np.ndarray:
    return x * sigmoid(x)


@np.errstate(under="ignore")
def _log1p_plus(t: np.ndarray, addend: np.ndarray) -> np.ndarray:
    ratio = t / (2 + t)
    series = _polynomial([2 / odd for odd in range(15, 0, -2)], ratio * ratio)
    return fma(series, ratio, addend)


def softplus(x: np.ndarray) -> np.ndarray:
    return _log1p_plus(exp(-np.abs(x)), np.maximum(x, 0))


@np.errstate(all="ignore")
def log_of_scaled(x: np.ndarray, power: np.ndarray) -> np.ndarray:
    half, exponent = np.frexp(x)
    return _log1p_plus(2 * half - 1, (power + (exponent - 1).astype(F32)) * _LN_2)

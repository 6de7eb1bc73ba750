"""Bounds carried through float32 arithmetic, for operations of several steps."""

from typing import Any

import numpy as np

from ..reference.floats import F32
from .roundings import EXP_ERROR, LEAST_NORMAL, SPARE, UNIT, Rounding, compounded
from .within import Bound

_STEEPEST_SILU = 1.1


def known(values: Any) -> Bound:
    exact = np.array(values, float)
    return Bound(exact, np.zeros_like(exact))


def part(x: Bound, key: Any) -> Bound:
    return Bound(x.exact[key], x.error[key])


def store(whole: Bound, key: Any, x: Bound) -> None:
    whole.exact[key], whole.error[key] = x.exact, x.error


def _computed(exact: np.ndarray, error: np.ndarray, relative: Any = UNIT) -> Bound:
    """After a step with this error of its own, which may also flush a subnormal."""
    error = error + relative * (np.abs(exact) + error) + LEAST_NORMAL
    return Bound(exact, np.where(np.isfinite(exact), error, 0))


def rounded(x: Bound, rounding: Rounding) -> Bound:
    return _computed(x.exact, x.error + rounding(np.abs(x.exact) + x.error), 0)


def times(a: Bound, b: Bound) -> Bound:
    error = np.abs(a.exact) * b.error + a.error * (np.abs(b.exact) + b.error)
    return _computed(a.exact * b.exact, error)


def plus(a: Bound, b: Bound) -> Bound:
    return _computed(a.exact + b.exact, a.error + b.error)


def clipped(x: Bound, least: float, most: float) -> Bound:
    error = np.where(np.isfinite(x.exact), x.error, 0)
    exact, low, high = ((x.exact + off).clip(least, most) for off in (0, -error, error))
    return _computed(exact, np.maximum(exact - low, high - exact), 0)


def silu(x: Bound) -> Bound:
    exact = x.exact / (1 + np.exp(-x.exact))
    # The exponential's argument is rounded too, and the sigmoid may underflow.
    relative = EXP_ERROR + SPARE + 2 * UNIT * np.abs(x.exact.clip(np.log(LEAST_NORMAL), 0))
    flushed = np.abs(x.exact.clip(max=0)) * LEAST_NORMAL
    return _computed(exact, _STEEPEST_SILU * x.error + flushed, relative)


def rms_normed(x: np.ndarray, weight: np.ndarray, eps: float) -> Bound:
    x = x.astype(float)
    mean = np.square(x).mean(axis=-1, keepdims=True) + float(F32.type(eps))
    relative = compounded(x.shape[-1], UNIT) + LEAST_NORMAL / mean + SPARE
    normed = _computed(x / np.sqrt(mean), np.zeros_like(x), relative)
    return times(normed, known(weight))


def rotate(x: Bound, first: Any, second: Any, cos: np.ndarray, sin: np.ndarray) -> None:
    """RoPE, in place, of the pairs that two keys select."""
    a, b = part(x, first), part(x, second)
    turned = [
        plus(times(own, known(cos)), times(other, known(sign * sin)))
        for own, other, sign in ((a, b, -1), (b, a, 1))
    ]
    for key, each in zip((first, second), turned, strict=True):
        store(x, key, each)

"""The QJL format: 2-bit codes of each rotated unit vector and the signs of a key's residual."""

import math
from fractions import Fraction
from functools import cache
from typing import NamedTuple

import numpy as np

from ..floats import F16, F32, fma, padded, round_to
from ..slabs import in_slabs
from .layout import QJL, Storage, width_of
from .rotation import hadamard, signs

# The bits of the inner and outer Lloyd-Max centroids of a unit vector's coordinate, and of their
# boundary. They are part of the format: computing them anew could move a code.
_QUANTISERS = {
    32: (0x3DA36F32, 0x3E86D1CD, 0x3E2FAD9A),
    64: (0x3D677C23, 0x3E3FFF2D, 0x3DF9DE35),
    128: (0x3D23CE3A, 0x3E083C09, 0x3DB12F98),
    256: (0x3CE7BD7E, 0x3DC0FFBD, 0x3D7AEF1D),
}
_NEGLIGIBLE = np.float32(1e-12)


class Constants(NamedTuple):
    inner: np.float32
    outer: np.float32
    boundary: np.float32
    normaliser: np.float32
    """Makes a Hadamard transform orthogonal."""
    sign_weight: np.float32
    """Makes the signs' estimate of a residual unbiased."""
    magnitudes: tuple[int, int]
    """Integers in the ratio of the centroids, for the tensor core."""
    level_gain: np.float32
    sign_gain: np.float32


@cache
def constants(width: int) -> Constants:
    inner, outer, boundary = np.array(_QUANTISERS[width], np.uint32).view(F32)
    root, weight = math.sqrt(width), math.sqrt(math.pi / (2 * width))
    ratio = Fraction(float(inner) / float(outer)).limit_denominator(255)
    gain = float(outer) / ratio.denominator / root
    normaliser, gains = 1 / np.sqrt(np.float32(width)), np.array([gain, weight / width / gain], F32)
    return Constants(
        inner, outer, boundary, normaliser, np.float32(weight), ratio.as_integer_ratio(), *gains
    )


def centroids(head_dim: int) -> np.ndarray:
    """The four values that a coordinate of a rotated unit vector can take, ascending."""
    found = constants(width_of(head_dim, QJL))
    return np.array([-found.outer, -found.inner, found.inner, found.outer])


def _sum(x: np.ndarray) -> np.ndarray:
    while half := x.shape[-1] // 2:
        x = x[..., :half] + x[..., half:]
    return x


def _unit(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    norm = np.sqrt(_sum(x * x))
    return x * (1 / np.where(norm < _NEGLIGIBLE, 1, norm)), norm


def _pack(fields: np.ndarray, bits: int) -> np.ndarray:
    by_word = fields.astype(np.uint32).reshape(*fields.shape[:-1], -1, 32 // bits)
    return np.bitwise_or.reduce(by_word << np.arange(0, 32, bits, dtype=np.uint32), axis=-1)


def unpack(words: np.ndarray, bits: int) -> np.ndarray:
    fields = words[..., None] >> np.arange(0, 32, bits, dtype=np.uint32) & (1 << bits) - 1
    return fields.reshape(*words.shape[:-1], words.shape[-1] * 32 // bits)


def norms_of(words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The tokens', and their residuals'."""
    pairs = words.view(F16).astype(F32)
    return pairs[..., 0], pairs[..., 1]


@np.errstate(all="ignore")
def encode(x: np.ndarray, side: str, flips: np.ndarray) -> Storage:
    """The words of each region, from float32 vectors [..., width]."""
    found = constants(x.shape[-1])
    unit, norm = _unit(x)
    rotated = hadamard(unit * flips[0]) * found.normaliser
    codes = sum(rotated >= edge for edge in (-found.boundary, 0, found.boundary))
    words, residual_norm = {"codes": _pack(np.asarray(codes), 2)}, np.zeros_like(norm)
    if side == "keys":
        direction, residual_norm = _unit(rotated - centroids(x.shape[-1])[codes])
        bits = (hadamard(direction * flips[1]) >= 0) & ~(residual_norm < _NEGLIGIBLE)
        words["signs"] = _pack(bits, 1)
    # A finite vector's norm saturates. Any other has rotated to NaN, which the norm takes on.
    kept = rotated[..., :1] * 0 + np.fmin(norm, np.finfo(F16).max)
    words["norms"] = round_to(np.concatenate([kept, residual_norm], -1), F16).view(np.uint32)
    return {f"{side}.{name}": np.where(norm < _NEGLIGIBLE, 0, w) for name, w in words.items()}


@np.errstate(all="ignore")
def decode(stored: Storage, side: str, flips: np.ndarray) -> np.ndarray:
    """A key comes out as the estimate whose product with a query is its score."""
    found = constants(flips.shape[-1])
    norm, residual_norm = norms_of(stored[f"{side}.norms"])
    x = centroids(flips.shape[-1])[unpack(stored[f"{side}.codes"], 2)]
    if side == "keys":
        direction = hadamard(unpack(stored["keys.signs"], 1).astype(F32) * 2 - 1) * flips[1]
        x = fma(direction, residual_norm[..., None] * (found.sign_weight * found.normaliser), x)
    return hadamard(x) * flips[0] * (norm * found.normaliser)[..., None]


@np.errstate(all="ignore")
def rotate_queries(
    q: np.ndarray, *, seed: int = 0, layer: int = 0
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """In float32: q rotated as the codes are, then again as the signs are, and the sum of that."""
    width = width_of(q.shape[-1], QJL)
    flips, normaliser = signs(width, seed=seed, layer=layer), constants(width).normaliser

    def of(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        rotated = hadamard(padded(rows.astype(F32), width) * flips[0]) * normaliser
        twice = hadamard(rotated * flips[1]) * normaliser
        return round_to(rotated, F32), round_to(twice, F32), round_to(_sum(twice)[..., 0], F32)

    return in_slabs(of, q.shape[:-1], width, q)

"""The QJL format: 2-bit codes of each rotated unit vector and the signs of a key's residual."""

import math
from collections.abc import Iterator
from fractions import Fraction
from functools import cache
from typing import NamedTuple

import numpy as np

from ..floats import BF16, F16, F32, fma, padded, round_to
from ..gpu import Gpu, next_power_of_two, round_up
from ..kv.formats import SIDES, Geometry, Piece, Reader, Shapes, Storage, slice_order
from ..kv.view import Sequence
from ..slabs import in_slabs
from ..sums import tensor_core_dot
from .rotation import Rotated, hadamard, rotated_queries, signs, transform

# The bits of the inner and outer Lloyd-Max centroids of a unit vector's coordinate, and of their
# boundary. They are part of the format: computing them anew could move a code.
_QUANTISERS = {
    32: (0x3DA36F32, 0x3E86D1CD, 0x3E2FAD9A),
    64: (0x3D677C23, 0x3E3FFF2D, 0x3DF9DE35),
    128: (0x3D23CE3A, 0x3E083C09, 0x3DB12F98),
    256: (0x3CE7BD7E, 0x3DC0FFBD, 0x3D7AEF1D),
}
_NEGLIGIBLE = np.float32(1e-12)


class Qjl(Rotated):
    """A block is a whole request. Each side is one array of words, with each of `_regions`."""

    cuda_type, has_dtype, encoder_tokens = "kv::QjlFormat", False, 8
    box_tokens = 1

    def __init__(self, head_dim: int, seed: int, layer: int) -> None:
        super().__init__(head_dim, next_power_of_two(head_dim), seed, layer)
        self.magnitudes = _constants(self.width).magnitudes

    def constants(self) -> dict[str, object]:
        own = {name.upper(): value for name, value in _constants(self.width)._asdict().items()}
        return own | super().constants()

    def stage_bytes(self, tokens: int) -> int:
        return 4 * tokens * sum(map(self.token_words, SIDES))

    def _regions(self, side: str) -> dict[str, int]:
        """A token's words in each."""
        sign_words = {"keys.signs": self.width // 32} if side == "keys" else {}
        return {f"{side}.codes": self.width // 16, **sign_words, f"{side}.norms": 1}

    def token_words(self, side: str) -> int:
        return sum(self._regions(side).values())

    def block_arrays(self, heads: int, tokens: int) -> Shapes:
        words = {side: heads * tokens * self.token_words(side) for side in SIDES}
        return {side: ((round_up(count, 4),), "uint32") for side, count in words.items()}

    def used(self, storage: Storage, geometry: Geometry, number: int, length: int) -> Storage:
        found, slots = {}, (geometry.kv_heads, geometry.block_tokens)
        for side in SIDES:
            end = 0
            for name, words in self._regions(side).items():
                start, end = end, end + math.prod(slots) * words
                found[name] = storage[side][number, start:end].reshape(*slots, words)[:, :length]
        return found

    def payload(self, length: int) -> dict[str, int]:
        words = {"codes": self.width // 8, "signs": self.width // 32, "norms": 2}
        return {purpose: 4 * length * count for purpose, count in words.items()}

    def _of(self, sequence: Sequence, first: int, end: int) -> Storage:
        view = sequence.view
        whole = self.used(view.storage, view.geometry, sequence.request.number, end)
        return {name: region[sequence.heads, first:] for name, region in whole.items()}

    def append(self, sequence: Sequence, gpu: Gpu) -> None:
        for at in self.runs(sequence, sequence.request.before):
            stored = self._of(sequence, at[0], at[-1] + 1)
            for side, rows in zip(SIDES, sequence.new_rows(at, F32), strict=True):
                for name, words in _encode(rows, side, self.flips).items():
                    stored[name][...] = words

    def pieces(self, sequence: Sequence) -> Iterator[Piece]:
        for at in self.runs(sequence, 0):
            stored = self._of(sequence, at[0], at[-1] + 1)
            yield at, [_decode(stored, side, self.flips) for side in SIDES]

    def reader(self, sequence: Sequence, tokens: range) -> Reader:
        return _QjlReader(self._of(sequence, tokens.start, tokens.stop), self.flips)


class _QjlReader(Reader):
    def __init__(self, stored: Storage, flips: np.ndarray) -> None:
        self.dtype, self.flips, self.constants = BF16, flips, _constants(flips.shape[-1])
        self.order = slice_order(flips.shape[-1], run=flips.shape[-1] // 4)
        inner, outer = self.constants.magnitudes
        levels = np.array([-outer, -inner, inner, outer], F32)
        self.keys = levels[_unpack(stored["keys.codes"], 2)[..., self.order]]
        self.signs = _unpack(stored["keys.signs"], 1)[..., self.order].astype(F32) * 2 - 1
        self.norms, self.residual_norms = _norms_of(stored["keys.norms"][:, None])
        self.values = levels[_unpack(stored["values.codes"], 2)]
        self.scales = _norms_of(stored["values.norms"])[0] * self.constants.level_gain

    def scores(self, q: np.ndarray, factor: np.float32, tokens: slice, gpu: Gpu) -> np.ndarray:
        rotated = rotated_queries(q, self.flips[0], factor * self.constants.level_gain)
        twice = rotated_queries(rotated, self.flips[1], self.constants.sign_gain)
        coarse = tensor_core_dot(rotated[..., self.order], self.keys[:, tokens], gpu=gpu)
        residual = tensor_core_dot(twice[..., self.order], self.signs[:, tokens], gpu=gpu)
        return fma(residual, self.residual_norms[..., tokens], coarse) * self.norms[..., tokens]

    def rotated_back(self, sums: np.ndarray) -> np.ndarray:
        return transform(sums) * self.flips[0]


class _Constants(NamedTuple):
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
def _constants(width: int) -> _Constants:
    inner, outer, boundary = np.array(_QUANTISERS[width], np.uint32).view(F32)
    root, weight = math.sqrt(width), math.sqrt(math.pi / (2 * width))
    ratio = Fraction(float(inner) / float(outer)).limit_denominator(255)
    gain = float(outer) / ratio.denominator / root
    normaliser, gains = 1 / np.sqrt(np.float32(width)), np.array([gain, weight / width / gain], F32)
    return _Constants(
        inner, outer, boundary, normaliser, np.float32(weight), ratio.as_integer_ratio(), *gains
    )


def centroids(head_dim: int) -> np.ndarray:
    """The four values that a coordinate of a rotated unit vector can take, ascending."""
    found = _constants(next_power_of_two(head_dim))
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


def _unpack(words: np.ndarray, bits: int) -> np.ndarray:
    fields = words[..., None] >> np.arange(0, 32, bits, dtype=np.uint32) & (1 << bits) - 1
    return fields.reshape(*words.shape[:-1], words.shape[-1] * 32 // bits)


def _norms_of(words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The tokens', and their residuals'."""
    pairs = words.view(F16).astype(F32)
    return pairs[..., 0], pairs[..., 1]


@np.errstate(all="ignore")
def _encode(x: np.ndarray, side: str, flips: np.ndarray) -> Storage:
    """The words of each region, from float32 vectors [..., width]."""
    found = _constants(x.shape[-1])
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
def _decode(stored: Storage, side: str, flips: np.ndarray) -> np.ndarray:
    """A key comes out as the estimate whose product with a query is its score."""
    found = _constants(flips.shape[-1])
    norm, residual_norm = _norms_of(stored[f"{side}.norms"])
    x = centroids(flips.shape[-1])[_unpack(stored[f"{side}.codes"], 2)]
    if side == "keys":
        direction = hadamard(_unpack(stored["keys.signs"], 1).astype(F32) * 2 - 1) * flips[1]
        x = fma(direction, residual_norm[..., None] * (found.sign_weight * found.normaliser), x)
    return hadamard(x) * flips[0] * (norm * found.normaliser)[..., None]


@np.errstate(all="ignore")
def rotate_queries(
    q: np.ndarray, *, seed: int = 0, layer: int = 0
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """In float32: q rotated as the codes are, then again as the signs are, and the sum of that."""
    width = next_power_of_two(q.shape[-1])
    flips, normaliser = signs(width, seed=seed, layer=layer), _constants(width).normaliser

    def of(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        rotated = hadamard(padded(rows.astype(F32), width) * flips[0]) * normaliser
        twice = hadamard(rotated * flips[1]) * normaliser
        return round_to(rotated, F32), round_to(twice, F32), round_to(_sum(twice)[..., 0], F32)

    return in_slabs(of, q.shape[:-1], width, q)

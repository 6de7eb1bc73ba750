"""The KV format of E4M3 rows: the twin of kernels/formats/kv/fp8.cuh."""

from collections.abc import Iterator

import numpy as np

from ..floats import BF16, E4M3_NAN, E4M3_VALUES, F32, encode_e4m3, round_to
from ..gpu import Gpu, round_up
from ..sums import tensor_core_dot
from .formats import CHUNK_BYTES, SIDES, Format, Piece, Reader, Shapes, slice_order
from .view import Sequence

_PAIR_BYTES = 4


class Fp8(Format):
    """Each row has a power of two as its scale. Or else each head has two "head_scales"."""

    cuda_type, has_dtype, prefill_width, encoder_tokens = "kv::Fp8Format", False, 128, 16

    def __init__(self, head_dim: int, has_token_scales: bool = True) -> None:
        super().__init__(head_dim)
        self.columns, self.has_token_scales = self.width, has_token_scales

    def constants(self) -> dict[str, object]:
        return {"TOKEN_SCALES": self.has_token_scales}

    def stage_bytes(self, tokens: int) -> int:
        return tokens * (round_up(self.width, CHUNK_BYTES) + _PAIR_BYTES)

    def staged_bytes(self, tokens: int) -> int:
        return round_up(self.stage_bytes(tokens), 1024)

    def block_arrays(self, heads: int, tokens: int) -> Shapes:
        scales = {"scales": ((heads, tokens, 2), "uint16")} if self.has_token_scales else {}
        return {**dict.fromkeys(SIDES, ((heads, tokens, self.columns), "uint8")), **scales}

    def payload(self, length: int) -> dict[str, int]:
        scales = length * _PAIR_BYTES * self.has_token_scales
        return {"codes": 2 * length * self.columns, "scales": scales}

    @np.errstate(all="ignore")
    def append(self, sequence: Sequence, gpu: Gpu) -> None:
        for positions in self.runs(sequence, sequence.request.before):
            rows = np.stack(sequence.new_rows(positions, F32))
            if self.has_token_scales:
                scales = _token_scales(rows)
                pairs = round_to(np.moveaxis(scales, 0, -1), BF16)
                sequence.scatter("scales", positions, pairs.view(np.uint16))
            else:
                scales = self._scales(sequence, positions)
            scaled = rows / scales[..., None]
            codes = np.where(np.isfinite(rows) & ~np.isnan(scaled), encode_e4m3(scaled), E4M3_NAN)
            for side, own in zip(SIDES, codes, strict=True):
                sequence.scatter(side, positions, own)

    def _scales(self, sequence: Sequence, positions: np.ndarray) -> np.ndarray:
        """[side, heads, positions]"""
        if self.has_token_scales:
            return np.moveaxis(sequence.gather("scales", positions).view(BF16).astype(F32), -1, 0)
        scales = sequence.view.storage["head_scales"][sequence.heads].T
        return np.broadcast_to(scales[..., None], (*scales.shape, len(positions)))

    def _codes(self, sequence: Sequence, positions: np.ndarray) -> np.ndarray:
        return E4M3_VALUES[np.stack([sequence.gather(side, positions) for side in SIDES])]

    def pieces(self, sequence: Sequence) -> Iterator[Piece]:
        for at in self.runs(sequence, 0):
            with np.errstate(all="ignore"):
                rows = self._codes(sequence, at) * self._scales(sequence, at)[..., None]
            yield at, list(rows)

    def reader(self, sequence: Sequence, tokens: range) -> Reader:
        positions = np.arange(tokens.start, tokens.stop)
        return _Fp8Reader(self._codes(sequence, positions), self._scales(sequence, positions))


def _token_scales(rows: np.ndarray) -> np.ndarray:
    """The least normal power of two that brings a row within 448, or NaN if it is not finite."""
    largest = np.abs(rows).max(axis=-1)
    exponents = np.maximum((largest.view(np.int32) + 0x1FFFFF >> 23) - 8, 1)
    return np.where(np.isfinite(largest), (exponents << 23).view(F32), np.nan)


class _Fp8Reader(Reader):
    def __init__(self, codes: np.ndarray, scales: np.ndarray) -> None:
        self.dtype, self.order = BF16, slice_order(codes.shape[-1], run=4)
        self.keys, self.values = codes[0][..., self.order], codes[1]
        self.key_scales, self.scales = scales

    def scores(self, q: np.ndarray, factor: np.float32, tokens: slice, gpu: Gpu) -> np.ndarray:
        products = tensor_core_dot(q[..., self.order], self.keys[:, tokens], gpu=gpu)
        return products * (self.key_scales[:, None, tokens] * factor)

"""The KV format of 2, 3 or 4 bits: quantisation groups of 32 rotated tokens, as Lloyd-Max codes."""

from collections.abc import Iterator

import numpy as np

from ..floats import BF16, F32, fma
from ..gpu import Gpu, round_up
from ..kv.formats import (
    CHUNK_BYTES,
    ELEMENTS_AT_ONCE,
    SLICE,
    Geometry,
    Piece,
    Reader,
    Shapes,
    Storage,
    slice_order,
)
from ..kv.ring import (
    EXACT_PREFIX,
    EXACT_ROWS,
    GROUP_TOKENS,
    RING_TOKENS,
    SPARE_TOKENS,
    Slot,
    exact_positions,
    groups_at,
    ring_start_at,
)
from ..kv.view import Sequence
from ..slabs import slabs
from ..sums import tensor_core_dot
from . import gains, rotation
from .encode import MAGNITUDES, cell_gain, encode, levels_of
from .groups import HALF_GROUP_TOKENS, SCALE_ORDER, half_group, unpack


class Codes(rotation.Rotated):
    cuda_type, has_ring, box_tokens, prefill_width = "kv::CodesFormat", True, GROUP_TOKENS, 128
    decode_rows = 64

    def __init__(self, head_dim: int, seed: int, layer: int, bits: int) -> None:
        super().__init__(head_dim, round_up(head_dim, SLICE), seed, layer)
        self.bits, self.magnitudes = bits, MAGNITUDES[bits]
        self.half_group = half_group(bits, self.width)
        self.blocks_per_sm = 4 if self.width <= 128 else 2

    def constants(self) -> dict[str, object]:
        return super().constants() | {
            "BITS": self.bits,
            "CELL_GAIN": cell_gain(self.bits, self.width),
        }

    def stage_bytes(self, tokens: int) -> int:
        exact = round_up(EXACT_ROWS, 8) * round_up(2 * self.width, CHUNK_BYTES)
        return max(tokens // HALF_GROUP_TOKENS * self.half_group.itemsize, exact)

    def staged_bytes(self, tokens: int) -> int:
        return self.half_group.itemsize + round_up(self.width // 2, 16)

    def block_arrays(self, heads: int, tokens: int) -> Shapes:
        return {"groups": ((heads, tokens // HALF_GROUP_TOKENS, self.half_group.itemsize), "uint8")}

    def slot_arrays(self, heads: int) -> Shapes:
        return {
            "exact_rows": ((heads, 2, EXACT_ROWS, self.width), "uint16"),
            "gains": ((heads, self.width), "uint8"),
            "held": ((heads, 2), "int32"),
        }

    def used(self, storage: Storage, geometry: Geometry, number: int, length: int) -> Storage:
        rows, groups = storage["exact_rows"][number], groups_at(length)
        first, in_ring = groups * GROUP_TOKENS % RING_TOKENS, max(length - ring_start_at(length), 0)
        return {
            "groups": storage["groups"][number, :, 2 : 2 + 2 * groups],
            "gains": storage["gains"][number, :, : self.width if groups else 0],
            "prefix": rows[:, :, RING_TOKENS : RING_TOKENS + min(length, EXACT_PREFIX)],
            "ring": rows[:, :, first : min(first + in_ring, RING_TOKENS)],
            "wrapped_ring": rows[:, :, : max(first + in_ring - RING_TOKENS, 0)],
        }

    def payload(self, length: int) -> dict[str, int]:
        """Without the ring's spare rows, the gains and any padding."""
        groups, fields = groups_at(length), self.half_group
        return {
            "exact tokens": 4 * min(length, EXACT_ROWS - SPARE_TOKENS) * self.width,
            "codes and scales": 2 * groups * (fields["codes"].itemsize + fields["scales"].itemsize),
            "mean keys": groups * (self.width + F32.itemsize),
        }

    def stored(self, begins: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.maximum(begins - EXACT_PREFIX, 0), groups_at(ends) * GROUP_TOKENS

    def places(self, tokens: range) -> range:
        """A group is stored at the place of its last tokens, so that requests can share blocks."""
        first = tokens.start // GROUP_TOKENS * GROUP_TOKENS
        return range(first + GROUP_TOKENS, tokens.stop + GROUP_TOKENS) if tokens else tokens

    def _half_places(self, tokens: range) -> np.ndarray:
        return np.array(self.places(tokens)[::HALF_GROUP_TOKENS], int)

    def _slabs(self, sequence: Sequence, first: int) -> Iterator[range]:
        """The tokens of the groups from `first` on, a few at a time."""
        size = sequence.view.geometry.kv_heads * GROUP_TOKENS * self.width
        for slab in slabs(groups_at(sequence.request.length) - first, size, ELEMENTS_AT_ONCE):
            yield range((first + slab.start) * GROUP_TOKENS, (first + slab.stop) * GROUP_TOKENS)

    def append(self, sequence: Sequence, gpu: Gpu) -> None:
        slot, before = Slot(sequence), sequence.request.before
        for tokens in self._slabs(sequence, groups_at(before)) if slot.serves(before) else ():
            rows = slot.tokens(EXACT_PREFIX + np.arange(tokens.start, tokens.stop))
            keys, values = rows.reshape(*rows.shape[:2], -1, GROUP_TOKENS, self.width)
            if not tokens.start:
                slot.gains[...] = gains.gain_exponents(keys[:, 0], self.head_dim)
            halves = encode(keys, values, self.bits, self.flips[0], _powers(slot.gains), gpu)
            items = halves.view(np.uint8).reshape(len(keys), -1, self.half_group.itemsize)
            places = self._half_places(tokens)
            is_whole = (sequence.find(places)[0] >= 0).reshape(-1, 2).all(axis=1).repeat(2)
            sequence.scatter("groups", places[is_whole], items[:, is_whole], HALF_GROUP_TOKENS)

    def pieces(self, sequence: Sequence) -> Iterator[Piece]:
        for tokens in self._slabs(sequence, 0):
            positions = EXACT_PREFIX + np.arange(tokens.start, tokens.stop)
            yield positions, self.reader(sequence, tokens).decoded()
        slot, length = Slot(sequence), sequence.request.length
        rows = slot.tokens(exact_positions(length))
        yield exact_positions(length), list(rows if slot.serves(length) else rows * np.nan)

    def reader(self, sequence: Sequence, tokens: range) -> "_CodesReader":
        stored = sequence.gather("groups", self._half_places(tokens), HALF_GROUP_TOKENS)
        halves = np.ascontiguousarray(stored).view(self.half_group).reshape(len(stored), -1, 2)
        return _CodesReader(halves, self.bits, self.flips[0], _powers(Slot(sequence).gains))


def _powers(exponents: np.ndarray) -> np.ndarray:
    return (exponents.astype(np.uint32) + 127 << 23).view(F32)


class _CodesReader(Reader):
    scales: np.ndarray

    def __init__(self, halves: np.ndarray, bits: int, flips: np.ndarray, gains: np.ndarray) -> None:
        (heads, count, _), width = halves.shape, len(flips)
        self.dtype, self.flips, self.gains = BF16, flips, gains[:, None]
        self.order = slice_order(width)
        self.means = halves["mean"].reshape(heads, count, width)
        self.steps = halves["mean_step"][..., 0]
        self.keys, self.values = (
            levels_of(bits)[unpack(codes, bits, width, side == 0)].reshape(heads, -1, width)
            for side, codes in enumerate(np.moveaxis(halves["codes"], 2, 0))
        )
        scales = halves["scales"][..., np.argsort(SCALE_ORDER)].view(BF16).astype(F32)
        # A group is missing if either half is.
        scales[np.isnan(halves["mean_step"]).any(axis=-1)] = np.nan
        self.key_scales, self.scales = np.moveaxis(scales, 2, 0).reshape(2, heads, -1)

    def scores(self, q: np.ndarray, factor: np.float32, tokens: slice, gpu: Gpu) -> np.ndarray:
        groups = slice(tokens.start // GROUP_TOKENS, tokens.stop // GROUP_TOKENS)
        of_means = tensor_core_dot(q, self.means[:, groups], gpu=gpu)
        biases = (of_means * self.steps[:, None, groups] * factor).repeat(GROUP_TOKENS, axis=-1)
        gained = (q.astype(F32) * self.gains)[..., self.order]
        rotated = rotation.rotated_queries(gained, self.flips[self.order], factor)
        products = tensor_core_dot(rotated, self.keys[:, tokens], gpu=gpu)
        return fma(products, self.key_scales[:, None, tokens], biases)

    def rotated_back(self, sums: np.ndarray) -> np.ndarray:
        return rotation.transform(sums)[..., np.argsort(self.order)] * self.flips

    @np.errstate(all="ignore")
    def decoded(self) -> list[np.ndarray]:
        """The keys and the values, [heads, tokens, width]."""
        keys, values = (
            rotation.transform_levels(levels)[..., np.argsort(self.order)] * self.flips
            for levels in (self.keys, self.values)
        )
        means = (self.means * self.steps[..., None]).repeat(GROUP_TOKENS, axis=1)
        return [
            fma(keys * self.gains, self.key_scales[..., None], means),
            fma(values, self.scales[..., None], 0),
        ]

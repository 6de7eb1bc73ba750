"""The interface of a KV format, and the plain one. kernels/formats/kv/format.cuh is the CUDA side.

A format says what its arrays are, how the kernels are compiled and planned for it, and, as their
twin, how tokens go in and come out. docs/layouts.md describes the bytes.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, Protocol

import numpy as np

from ..floats import F32, padded, round_to
from ..gpu import Gpu, ceil_div, round_up
from ..slabs import slabs
from ..sums import tensor_core_dot

SIDES = ("keys", "values")
SLICE = 16
"""The dimensions, or the tokens, that one tensor-core instruction takes."""
EXACT_PREFIX, GROUP_TOKENS, RING_TOKENS = 4, 32, 64
ELEMENTS_AT_ONCE = 1 << 18  # a group takes many small steps, so its slabs are larger than usual

Storage = dict[str, Any]
Shapes = dict[str, tuple[tuple[int, ...], str]]
"""The shape and the dtype of arrays, by name."""
Piece = tuple[np.ndarray, list[np.ndarray]]
"""Positions, and their keys and values [heads, positions, width]."""


def groups_at(length: Any) -> Any:
    """In a format with a ring, a group is encoded once the latest 32 tokens all lie beyond it."""
    beyond = length - EXACT_PREFIX - GROUP_TOKENS
    return beyond * (beyond > 0) // GROUP_TOKENS


def ring_start_at(length: Any) -> Any:
    return EXACT_PREFIX + groups_at(length) * GROUP_TOKENS


def exact_positions(length: int) -> np.ndarray:
    return np.r_[: min(length, EXACT_PREFIX), ring_start_at(length) : length]


def slots_of(positions: np.ndarray) -> np.ndarray:
    in_ring = EXACT_PREFIX + (positions - EXACT_PREFIX) % RING_TOKENS
    return np.where(positions < EXACT_PREFIX, positions, in_ring)


def exact_rows(stored: Storage, dtype: np.dtype, positions: np.ndarray) -> list[np.ndarray]:
    """The keys and values [heads, positions, width] of tokens in the prefix or the ring."""
    return [stored[side][:, slots_of(positions)].view(dtype) for side in SIDES]


@cache
def slice_order(width: int, run: int = 0) -> np.ndarray:
    """The dimension at each k of each tensor-core instruction; see kernels/kv/rows.cuh."""
    run = run or (4 if width // SLICE % 2 else 8)
    number, k = np.divmod(np.arange(width), SLICE)
    own = 4 * number + k // 8 * 2 + k % 2
    return own // run * 4 * run + k % 8 // 2 * run + own % run


class Reader:
    """Some KV heads of one request, as decode attention takes them. This one is of exact rows."""

    def __init__(self, rows: Sequence[np.ndarray]) -> None:
        self.dtype = rows[0].dtype
        """Of the weights."""
        self.order = slice_order(rows[0].shape[-1])
        self.keys, self.values = rows[0][..., self.order].astype(F32), rows[1].astype(F32)
        self.scales = np.ones(self.values.shape[:-1], F32)
        """[heads, tokens], of the values [heads, tokens, width]."""

    def scores(self, q: np.ndarray, factor: np.float32, tokens: int, gpu: Gpu) -> np.ndarray:
        """[heads, queries, tokens], for queries [heads, queries, width] and the first tokens."""
        return tensor_core_dot(q[..., self.order], self.keys[:, :tokens], gpu=gpu) * factor

    def rotated_back(self, sums: np.ndarray) -> np.ndarray:
        return sums


class Format:
    """Of one head size. `stored` is always what `used` gives, for some or all of the heads."""

    cuda_type: str
    is_dense = False
    """Whether its arrays are just a 16-bit row for each token, which any kernel can use."""
    has_dtype = True
    """Whether it keeps exact tokens, and rounds all to their 16-bit type."""
    has_ring = False
    """Whether only a prefix and a ring are exact. Its reader then takes the groups between them."""

    # What the launches are planned from.
    step_tokens = 32
    """That a warp of decode attention takes at once."""
    warp_steps = 48
    """A warp's steps in one wave: enough to make a work item's start and end cheap beside them."""
    light_width = 128
    """Up to this width its reader leaves registers for 12 warps."""
    least_prefill_rows = 256
    """The queries of a KV head from which the prefill kernel wins, though it must dequantise."""
    encoder_tokens = 64
    """That a block appends at once."""
    blocks_per_sm = 0
    """If not 0, its encoder leaves registers for so many blocks, and an append launches no more."""

    def __init__(self, head_dim: int) -> None:
        self.head_dim, self.width = head_dim, round_up(head_dim, SLICE)
        self.sign_bits = bytes(64)
        """Those of the kernels' View."""

    def constants(self) -> dict[str, object]:
        """The traits of its CUDA type, but for Element, WIDTH and BLOCKS_PER_SM."""
        return {}

    def reader_bytes(self, rows: int, kv_warps: int, workers: int) -> int:
        """The size of its Reader's Shared, for tiles of so many queries."""
        return 0

    def steps_at(self, length: int) -> int:
        """The steps that the splits share, for a query that sees this many tokens."""
        return groups_at(length) if self.has_ring else ceil_div(length, self.step_tokens)

    def arrays(self, heads: int, capacity: int) -> Shapes:
        """Those of one request."""
        return self.used_arrays(heads, capacity)

    def used_arrays(self, heads: int, length: int) -> Shapes:
        """What a request of this length has written, each [heads, items, ...]."""
        raise NotImplementedError

    def used(self, whole: Storage, heads: int, capacity: int, length: int) -> Storage:
        """Views of that, in one request's arrays."""
        shapes = self.used_arrays(heads, length)
        return {name: whole[name][:, : shape[1]] for name, (shape, _) in shapes.items()}

    def purpose(self, name: str) -> str:
        """What a summary calls one of the used arrays."""
        return "exact tokens"

    def rows_of(self, tokens: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """[tokens, heads, head_dim] as [heads, tokens, width]."""
        typed = tokens if tokens.dtype == dtype else round_to(tokens.astype(F32), dtype)
        return padded(typed, self.width).swapaxes(0, 1)

    def append(
        self, stored: Storage, dtype: np.dtype, before: int, *sides: np.ndarray, gpu: Gpu
    ) -> None:
        """Writes keys and values [tokens, heads, head_dim] from position `before` on."""
        raise NotImplementedError

    def pieces(self, stored: Storage, dtype: np.dtype, length: int) -> Iterator[Piece]:
        """All tokens, a slab at a time: exact ones in the dtype, and the others in float32."""
        raise NotImplementedError

    def reader(self, stored: Storage, dtype: np.dtype) -> Reader:
        raise NotImplementedError


class Plain(Format):
    """The tokens themselves, in BF16 or FP16."""

    cuda_type, is_dense = "kv::PlainFormat", True
    step_tokens, warp_steps, light_width, least_prefill_rows = SLICE, 128, 64, 64

    def used_arrays(self, heads: int, length: int) -> Shapes:
        return dict.fromkeys(SIDES, ((heads, length, self.width), "uint16"))

    def append(
        self, stored: Storage, dtype: np.dtype, before: int, *sides: np.ndarray, gpu: Gpu
    ) -> None:
        for side, tokens in zip(SIDES, sides, strict=True):
            stored[side][:, before:] = self.rows_of(tokens, dtype).view(np.uint16)

    def pieces(self, stored: Storage, dtype: np.dtype, length: int) -> Iterator[Piece]:
        for slab in slabs(length, len(stored["keys"]) * self.width, ELEMENTS_AT_ONCE):
            yield np.r_[slab], [stored[side][:, slab].view(dtype) for side in SIDES]

    def reader(self, stored: Storage, dtype: np.dtype) -> Reader:
        return Reader([stored[side].view(dtype) for side in SIDES])


class Geometry(Protocol):
    """A cache's format and sizes. Each request has room for `capacity` tokens of each KV head."""

    @property
    def format(self) -> Format: ...
    @property
    def batch(self) -> int: ...
    @property
    def kv_heads(self) -> int: ...
    @property
    def capacity(self) -> int: ...
    def __hash__(self) -> int: ...

"""The interface of a KV format, and the plain one. kernels/formats/kv/format.cuh is the CUDA side.

A format says what its arrays are, how the kernels are compiled and planned for it, and, as their
twin, how tokens go in and come out. docs/layouts.md describes the bytes.
"""

from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..floats import F32, padded, round_to
from ..gpu import Gpu, round_up
from ..slabs import slabs
from ..sums import tensor_core_dot

if TYPE_CHECKING:
    from .view import Sequence

SIDES = ("keys", "values")
SLICE = 16
"""The dimensions, or the tokens, that one tensor-core instruction takes."""
CHUNK_BYTES = 128
"""A row's bytes go to shared memory in chunks of this size."""
ELEMENTS_AT_ONCE = 1 << 18  # a group takes many small steps, so its slabs are larger than usual

Storage = dict[str, Any]
Shapes = dict[str, tuple[tuple[int, ...], str]]
"""The shape and the dtype of arrays, by name."""
Piece = tuple[np.ndarray, list[np.ndarray]]
"""Positions, and their keys and values [heads, positions, width]."""


class Geometry(NamedTuple):
    """A pool's format and sizes."""

    format: "Format"
    blocks: int
    block_tokens: int
    kv_heads: int
    slots: int

    def arrays(self) -> Shapes:
        """On the host and the GPU alike."""
        form = self.format
        found: Shapes = {}
        for count, each in (
            (self.blocks, form.block_arrays(self.kv_heads, self.block_tokens)),
            (self.slots, form.slot_arrays(self.kv_heads)),
        ):
            found |= {name: ((count, *shape), kind) for name, (shape, kind) in each.items()}
        return found


@cache
def slice_order(width: int, run: int = 0) -> np.ndarray:
    """The dimension at each k of each tensor-core instruction; see kernels/kv/rows.cuh."""
    run = run or (4 if width // SLICE % 2 else 8)
    number, k = np.divmod(np.arange(width), SLICE)
    own = 4 * number + k // 8 * 2 + k % 2
    return own // run * 4 * run + k % 8 // 2 * run + own % run


class Reader:
    """Some tokens of some KV heads, as attention takes them. This one is of 16-bit rows."""

    scales: np.ndarray | None = None
    """[heads, tokens], of the values [heads, tokens, width]."""

    def __init__(self, keys: np.ndarray, values: np.ndarray) -> None:
        self.dtype = keys.dtype
        """Of the weights."""
        self.keys, self.values = keys.astype(F32), values.astype(F32)

    def scores(self, q: np.ndarray, factor: np.float32, tokens: slice, gpu: Gpu) -> np.ndarray:
        """[heads, queries, tokens], for queries [heads, queries, width]."""
        return tensor_core_dot(q, self.keys[:, tokens], gpu=gpu) * factor

    def rotated_back(self, sums: np.ndarray) -> np.ndarray:
        return sums


class Format:
    """Of one head size."""

    cuda_type: str
    is_dense = False
    """Whether its arrays are just a 16-bit row for each token, which any kernel can use."""
    has_dtype = True
    """Whether it keeps exact tokens, and rounds all to their 16-bit type."""
    has_ring = False
    """Whether it keeps a prefix and a ring of exact tokens in a slot, and groups in its blocks."""

    # What the launches are planned from.
    box_tokens = 128
    """The most tokens that one load takes."""
    encoder_tokens = 64
    """That a block appends at once."""
    blocks_per_sm = 0
    """If not 0, its encoder leaves registers for so many blocks, and an append launches no more."""
    tile_stages = 2
    """Of shared memory, that decode attention takes for a tile."""
    decode_rows = 32
    """The queries of a KV head beyond which the prefill kernel is faster."""
    query_copies = 1
    """The forms in which attention holds a query."""
    table_bytes = 0
    """Of shared memory, that attention needs to decode."""
    prefill_width = 0
    """The widest head that the prefill kernel can take."""

    def __init__(self, head_dim: int) -> None:
        self.head_dim, self.width = head_dim, round_up(head_dim, SLICE)
        self.columns = head_dim
        """Of a stored row."""
        self.sign_bits = bytes(64)
        """Those of the kernels' View."""

    def constants(self) -> dict[str, object]:
        """The traits of its CUDA type, beside those that all formats have."""
        return {}

    def stage_bytes(self, tokens: int) -> int:
        """No less than its Reader's Stage, for a tile of so many tokens."""
        raise NotImplementedError

    def staged_bytes(self, tokens: int) -> int:
        """No less than the Stored of its Expander, if the prefill kernel needs one."""
        return 0

    def block_arrays(self, heads: int, tokens: int) -> Shapes:
        raise NotImplementedError

    def slot_arrays(self, heads: int) -> Shapes:
        return {}

    def used(self, storage: Storage, geometry: Geometry, number: int, length: int) -> Storage:
        """Views [heads, ...] of the bytes of a request that has one block and slot, `number`."""
        return {
            name: storage[name][number, :, :length]
            for name in self.block_arrays(geometry.kv_heads, length)
        }

    def payload(self, length: int) -> dict[str, int]:
        """The bytes that one head of a request of this length needs, by their purpose."""
        raise NotImplementedError

    def token_bytes(self) -> float:
        """That each further token of a long request takes."""
        return (sum(self.payload(1 << 11).values()) - sum(self.payload(1 << 10).values())) / 1024

    def stored(self, begins: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Those of a query's positions that are in its blocks, as its tiles count them."""
        return begins, ends

    def places(self, tokens: range) -> range:
        """The positions in the blocks that hold those."""
        return tokens

    def rows_of(self, tokens: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """[tokens, heads, head_dim] as [heads, tokens, width]."""
        typed = tokens if tokens.dtype == dtype else round_to(tokens.astype(F32), dtype)
        return padded(typed, self.width).swapaxes(0, 1)

    def runs(self, sequence: "Sequence", first: int) -> Iterator[np.ndarray]:
        """A sequence's positions from `first` on, a few at a time."""
        row = sequence.view.geometry.kv_heads * self.width
        count = sequence.request.length - first
        return (first + np.r_[slab] for slab in slabs(count, row, ELEMENTS_AT_ONCE))

    def append(self, sequence: "Sequence", gpu: Gpu) -> None:
        """Writes a sequence's new tokens to its blocks."""
        raise NotImplementedError

    def pieces(self, sequence: "Sequence") -> Iterator[Piece]:
        """All its tokens, decoded, a few at a time."""
        raise NotImplementedError

    def reader(self, sequence: "Sequence", tokens: range) -> Reader:
        """The tokens start with a tile, and are counted as `stored` does."""
        raise NotImplementedError


class Plain(Format):
    """The tokens themselves, in BF16 or FP16."""

    cuda_type, is_dense, decode_rows, prefill_width = "kv::PlainFormat", True, 16, 256

    def __init__(self, head_dim: int) -> None:
        super().__init__(head_dim)
        self.columns = round_up(head_dim, 8)

    def stage_bytes(self, tokens: int) -> int:
        return tokens * round_up(2 * self.width, CHUNK_BYTES)

    def block_arrays(self, heads: int, tokens: int) -> Shapes:
        return dict.fromkeys(SIDES, ((heads, tokens, self.columns), "uint16"))

    def payload(self, length: int) -> dict[str, int]:
        return {"exact tokens": 4 * length * self.columns}

    def append(self, sequence: "Sequence", gpu: Gpu) -> None:
        for positions in self.runs(sequence, sequence.request.before):
            for side, rows in zip(SIDES, sequence.new_rows(positions), strict=True):
                sequence.scatter(side, positions, rows[..., : self.columns].view(np.uint16))

    def _rows(self, sequence: "Sequence", positions: np.ndarray) -> list[np.ndarray]:
        sides = (sequence.gather(side, positions) for side in SIDES)
        return [padded(rows, self.width).view(sequence.view.dtype) for rows in sides]

    def pieces(self, sequence: "Sequence") -> Iterator[Piece]:
        return ((at, self._rows(sequence, at)) for at in self.runs(sequence, 0))

    def reader(self, sequence: "Sequence", tokens: range) -> Reader:
        return Reader(*self._rows(sequence, np.arange(tokens.start, tokens.stop)))

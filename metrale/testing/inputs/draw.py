"""Seeded choices, sizes and values. A choice with a name is recorded, and can be pinned."""

import math
import zlib
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
from ml_dtypes import finfo
from numpy.typing import DTypeLike

from ... import nvfp4
from ...common.arrays import INDEX_TYPES
from ...reference.floats import BF16, E4M3_NAN, F32, U8, round_to
from ...reference.gpu import ceil_div
from ...reference.nvfp4 import BLOCK

Shape = tuple[int, ...]

MILD_VALUES = ("gaussian", "blocks", "ties")
VALUES = (*MILD_VALUES, "specials", "tiny", "extreme")


class Call(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] = {}
    """Those that are None are not passed."""
    out: Literal["first", "all"] | None = "first"
    """The results that the function's `out` can take."""
    written: int = 0
    """How many of the first arguments it changes."""


class Built(NamedTuple):
    """An argument that is made anew for each run, from its device and whether to dirty it."""

    build: Callable[[str, bool], Any]


class Draw:
    """`plain` keeps to dense arrays, mild values, valid indices and each option's default."""

    def __init__(self, operation: str, seed: int, plain: bool, pinned: Mapping[str, Any]) -> None:
        # RandomState's stream is frozen, so a seed means the same case on every machine.
        self.random = np.random.RandomState([zlib.crc32(operation.encode()), seed])
        self.choices: dict[str, Any] = {}
        self._plain, self._pinned = plain, pinned
        self.values = self.pick("values", *(MILD_VALUES if plain else VALUES))
        if self.values not in VALUES:
            raise ValueError(f"testing.Case: values is {self.values!r}; it must be in {VALUES}")
        self._has_strays = self.option("stray_indices", False, True)
        self._index_type = self.option("index_dtype", *INDEX_TYPES)

    def pick(self, name: str, *choices: Any) -> Any:
        self.choices[name] = self._pinned.get(name, self.one_of(*choices))
        return self.choices[name]

    def option(self, name: str, default: Any, *others: Any) -> Any:
        return self.pick(name, default, *(() if self._plain else others))

    def one_of(self, *choices: Any) -> Any:
        return choices[int(self.random.random_sample() * len(choices))]

    def size(self, name: str, most: int, *, step: int = 1, may_be_empty: bool = False) -> int:
        """Of any order of magnitude, and half of the time at the edge of a tile."""
        most = max(1, most // step)
        size = int((most + 1) ** self.random.random_sample() ** 0.5)
        edge = (1 << size.bit_length() - 1) + self.one_of(-1, 0, 1)
        size = min(max(self.one_of(size, edge), 1), most)
        is_empty = self.random.random_sample() < 0.04 and may_be_empty and not self._plain
        return self.pick(name, 0 if is_empty else size * step)

    def leading(self, count: int) -> Shape:
        """`count` items, as one axis or as two."""
        first = max(d for d in (1, 2, 3) if count % d == 0)
        return (first, count // first) if self.option("batched", False, False, True) else (count,)

    def floats(self, shape: Shape, dtype: DTypeLike, *, sigma: float = 1.0) -> np.ndarray:
        """Of the kind that the choice "values" names."""
        limits, values = finfo(dtype), self.random.standard_normal(shape)
        low, high = int(limits.minexp) - int(limits.nmant), int(limits.maxexp) - 2
        if self.values == "ties":  # each block's largest is 6, and E2M1's midpoints are quarters
            values = self.random.randint(-24, 25, shape) / 4
            values[..., ::BLOCK] = 6
            values *= self._block_sizes(shape, -4, 0) * 2.0 ** round(math.log2(sigma))
        elif self.values == "blocks":  # with zeros of both signs
            values *= self._block_sizes(shape, -12, 3) * sigma
            values *= self.random.random_sample(shape) > 0.1
        elif self.values == "tiny":
            values *= self._block_sizes(shape, low - 2, int(limits.minexp) + 8)
        elif self.values == "extreme":
            values *= self._block_sizes(shape, low, self.one_of(high // 4, high // 2, high))
        else:
            values *= sigma
        if self.values == "specials" and values.size:
            specials = np.array([np.nan, np.inf, limits.max, limits.smallest_subnormal, 0], float)
            places = self.random.randint(0, values.size, self.one_of(0, 1, 3))
            values.flat[places] = self.random.choice([*specials, *-specials], len(places))
        return round_to(values, dtype)

    def _block_sizes(self, shape: Shape, least: int, most: int) -> np.ndarray:
        blocks = *shape[:-1], ceil_div(shape[-1], BLOCK)
        sizes = 2.0 ** self.random.randint(least, most + 1, blocks)
        return sizes.repeat(BLOCK, axis=-1)[..., : shape[-1]]

    def gaussian(
        self, shape: Shape, dtype: DTypeLike = F32, *, mean: float = 0.0, sigma: float = 1.0
    ) -> np.ndarray:
        """For operands in which one wild value would spoil the whole result."""
        return round_to(self.random.normal(mean, sigma, shape), dtype)

    def bytes(self, shape: Shape, below: int = 256) -> np.ndarray:
        return self.random.randint(0, below, shape, U8)

    def indices(self, shape: Shape, count: int, *, may_stray: bool = True) -> np.ndarray:
        """Below `count`, but for strays: just outside, at the limits, or equal to 0 modulo 2^32."""
        found = np.array(self.random.randint(0, max(count, 1), shape), self._index_type)
        if self._has_strays and may_stray:
            limits = np.iinfo(found.dtype)
            strays = [-1, -1, -1, count, count, limits.min, limits.max, min(1 << 32, limits.max)]
            chosen = np.asarray(self.random.random_sample(shape) < 0.15)
            found[chosen] = self.random.choice(np.array(strays, found.dtype), int(chosen.sum()))
        return found

    def tensor(self, shape: Shape, *, per_row: bool = False, divides: bool = False) -> nvfp4.Tensor:
        """Any codes, and scales that suit the kind of values. The largest are about 1."""
        *rows, k = shape
        blocks = *rows, k // BLOCK
        least, below = {"gaussian": (0x68, 0x7F), "tiny": (0, 0x10)}.get(self.values, (0, 0x7F))
        scales = self.bytes(blocks, below - least) + U8.type(least)
        if self.values == "specials" and scales.size:
            scales.flat[self.random.randint(scales.size)] = self.one_of(E4M3_NAN, 0)
        exponent = {"tiny": -120, "extreme": self.one_of(-60, 20, 100)}.get(self.values, -12)
        factors = self.random.uniform(1, 2, tuple(rows) if per_row else ()) * 2.0**exponent
        global_scale = np.asarray(1 / factors if divides else factors, F32)
        return nvfp4.Tensor(self.bytes((*rows, k // 2)), scales, global_scale, divides=divides)

    def matrix(self, n: int, k: int, stored: str, dtype: DTypeLike = BF16) -> Any:
        """A layer's weight, "nvfp4" or "plain", which keeps the size of its input."""
        values = self.gaussian((n, k), dtype, sigma=k**-0.5)
        return nvfp4.quantize(values, recipe="modelopt") if stored == "nvfp4" else values

    def quantizing(self, prefix: str, recipe: str | None) -> dict[str, Any]:
        """The options that ask for a recipe, with a dynamic global scale or a static one."""
        source = self.option(f"{prefix}scale_from", None, None, "amax", "global_scale")
        options: dict[str, Any] = {f"{prefix}recipe": recipe}
        if source and recipe not in (None, "single-level"):
            number = self.one_of(0.5, 5.25, 300.0)
            if source == "global_scale":  # a power of two keeps ties exact
                number = self.one_of(2.0**-8, 2.0**-12, 0.003, 1.0)
                number = 1 / number if recipe == "compressed-tensors" else number
            options[prefix + source] = self.one_of(number, np.array(number, F32))
        return options

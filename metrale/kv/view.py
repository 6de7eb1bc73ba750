"""What the kernels are told of a KV cache. None of these owns any memory or checks anything."""

from collections.abc import Callable
from typing import Annotated, NamedTuple

import numpy as np

from .. import reference, runtime
from ..common import arrays
from ..common.arrays import Array, Device
from ..reference import Gpu
from ..reference.kv.formats import Geometry, Storage
from ..runtime import Kernel, Variant
from ..runtime.structs import I32, CType, Pointer, PointerPair, Struct

SignBits = Annotated[bytes, CType("64s", 4)]


class PackedView(Struct):
    sides: PointerPair
    groups: Pointer
    means: Pointer
    mean_steps: Pointer
    heads: I32
    capacity: I32
    sign_bits: SignBits


class PackedTokens(Struct):
    sides: PointerPair
    counts: Pointer
    tokens: I32


class DenseRows(Struct):
    keys: Pointer
    values: Pointer
    tokens: I32
    columns: I32
    first_request: I32
    end_request: I32


class Target(NamedTuple):
    """What selects a view's kernels. The dtype is that of the tokens that they are given."""

    layout: Geometry
    dtype: np.dtype
    device: int
    gpu: Gpu

    @property
    def heads(self) -> int:
        """The KV heads of all requests."""
        return self.layout.batch * self.layout.kv_heads

    def variant(self, kernel: Kernel, **traits: object) -> Variant:
        """Of any kernel that reads or writes a view: it gets a Traits::Format beside these."""
        form = self.layout.format
        own = {"Element": self.dtype, "WIDTH": form.width, "BLOCKS_PER_SM": form.blocks_per_sm}
        name = f"{form.cuda_type}<FormatTraits>"
        return kernel.variant(self.gpu, FormatTraits=own | form.constants(), Format=name, **traits)


class View(NamedTuple):
    """A KV format, and where its arrays lie. The dtype is that of exact tokens and of queries."""

    layout: Geometry
    dtype: np.dtype
    device: Device
    storage: Storage
    packed: PackedView

    def target(self) -> Target:
        assert self.device is not None
        return Target(self.layout, self.dtype, self.device, runtime.gpu_of(self.device))

    def twin(self) -> reference.kv.View:
        return reference.kv.View(self.layout, self.dtype, self.storage)


class Lengths(NamedTuple):
    """Those of a view's requests."""

    address: int
    """Of the kernels' Requests."""
    longest: Callable[[], int]
    """No fewer than the tokens of any request that has queries. Only some launches need it."""


class NewTokens(NamedTuple):
    """Keys and values [batch, tokens, kv_heads, head_dim], and perhaps each request's count."""

    k: Array
    v: Array
    counts: Array


def packed_view(layout: Geometry, storage: Storage) -> PackedView:
    """Of arrays on a GPU. The stored name of the quantisation groups is "pages"."""
    names = ("keys", "values", "pages", "means", "mean_steps")
    keys, values, groups, means, steps = (arrays.address(storage.get(name)) for name in names)
    sizes = layout.kv_heads, layout.capacity
    return PackedView((keys, values), groups, means, steps, *sizes, layout.format.sign_bits)


def as_rows(value: Array, dtype: np.dtype, width: int) -> Array:
    """A GPU array as the kernels read it: dense, of this dtype, and padded to this width."""
    if value.dtype != dtype:
        value = arrays.converted(value, dtype)
    return arrays.widened(value, width)

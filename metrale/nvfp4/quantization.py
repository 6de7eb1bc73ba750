"""Floats to NVFP4."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from .. import reference, runtime
from ..common import arrays
from ..common.arrays import FLOATS, Array, Device
from ..formats.global_scale import GlobalScale
from ..reference.floats import F32
from ..reference.gpu import Gpu, ceil_div
from ..reference.nvfp4 import BLOCK
from ..runtime import Kernel, Launch
from ..runtime.structs import I32, I64, Float, Pointer, Struct
from .tensor import Tensor, from_parts, require_blocks, require_tensor
from .tiles import Tiles

RECIPES = tuple(reference.nvfp4.RECIPES)

_THREADS = 256
_AMAX_BLOCKS_PER_SM = 8


class ScaleSource(Struct):
    on_device: Pointer
    from_host: Float
    is_amax: I32


class AmaxParams(Struct):
    x: Pointer
    amax: Pointer
    blocks: I64


class QuantizeParams(Struct):
    x: Pointer
    tiles: Pointer
    global_scale: Pointer
    source: ScaleSource
    rows: I64
    columns: I32


class InputParams(Struct):
    x: Pointer
    rounded: Pointer
    global_scale: Pointer
    source: ScaleSource
    blocks: I64


AMAX = Kernel("nvfp4/quantize.cu", "nvfp4::find_amax", AmaxParams)
QUANTIZE = Kernel("nvfp4/quantize.cu", "nvfp4::quantize_tiles", QuantizeParams)
QUANTIZE_INPUT = Kernel("nvfp4/quantize.cu", "nvfp4::quantize_input", InputParams)


def quantize(
    x: Array,
    *,
    recipe: str = "search",
    amax: Array = None,
    global_scale: Array = None,
    out: Tensor | None = None,
) -> Tensor:
    """Quantise BF16, FP16 or float32 values [..., K], in blocks of 16 along K.

    recipe: "search" has the least error. "modelopt", "compressed-tensors" and "torchao" give
        those libraries' bytes. "single-level" has no global scale.
    amax: the magnitude that sets the global scale; by default the largest finite one in x.
    global_scale: instead of amax, the global scale itself (for "compressed-tensors", a divisor).
    out: a tensor to overwrite, as made by the same call.
    """
    x = arrays.array("nvfp4.quantize: x", x, FLOATS, 1)
    require_blocks("nvfp4.quantize: x", x.shape)
    device = arrays.device_of(x)
    rule = checked_rule("nvfp4.quantize: ", recipe, amax, global_scale, device)
    if out is not None:
        _check_out(out, x, rule.divides)

    if device is None:
        twin = rule.twin(x)
        if out is None:
            return from_parts(twin.codes, twin.scales, twin.global_scale, twin.divides, recipe)
        out.codes[...], out.scales[...] = twin.codes, twin.scales
        out.global_scale[...], out.recipe = twin.global_scale, recipe
        return out

    x = arrays.dense(x)
    rule = rule.settled_for(x)
    if out is None:
        global_scale = runtime.empty((), F32, device)
        tiles = Tiles(math.prod(x.shape[:-1]), x.shape[-1], device)
        out = Tensor.of_storage(x.shape, tiles, global_scale, rule.divides)
    tiles, out.recipe = out.storage, recipe
    launch = rule.launch(QUANTIZE, x, tiles.threads(0, tiles.rows) // 2)  # two tiles to a warp
    pointers = x.data.ptr, tiles.pointer, out.global_scale.data.ptr
    launch(QuantizeParams(*pointers, rule.scale_source(), tiles.rows, tiles.columns))
    tiles.publish()
    return out


class Rule(NamedTuple):
    """A recipe, and what sets its global scale."""

    recipe: str
    number: Array
    """float32 of shape (), on the host or the GPU. None asks for the amax of the input."""
    is_amax: bool

    @property
    def divides(self) -> bool:
        return reference.nvfp4.RECIPES[self.recipe].divides

    @property
    def on_device(self) -> Array:
        """The number if a kernel will read it, or None."""
        return None if self.number is None or arrays.device_of(self.number) is None else self.number

    def twin(self, x: Array) -> reference.nvfp4.Tensor:
        return reference.nvfp4.quantize(x, **twin_options(self))

    def settled_for(self, x: Array) -> "Rule":
        """The rule with its number known, finding the amax of a dense GPU array if need be."""
        if self.number is not None:
            return self
        device = x.data.device_id
        amax = arrays.zeros((), F32, device)
        most = runtime.gpu_of(device).sms * _AMAX_BLOCKS_PER_SM * _THREADS
        launch = self.launch(AMAX, x, min(most, x.size // BLOCK))
        launch(AmaxParams(x.data.ptr, amax.data.ptr, x.size // BLOCK))
        return self._replace(number=amax)

    def quantize_input(self, x: Array, rounded: Array, global_scale: Array) -> GlobalScale:
        """Writes each value's code * scale, and the global scale, which it returns for a GEMM."""
        launch = self.launch(QUANTIZE_INPUT, x, x.size // BLOCK)
        pointers = x.data.ptr, rounded.data.ptr, global_scale.data.ptr
        launch(InputParams(*pointers, self.scale_source(), x.size // BLOCK))
        return GlobalScale(global_scale.data.ptr, divides=self.divides)

    def scale_source(self) -> ScaleSource:
        if self.on_device is None:
            return ScaleSource(0, float(self.number), self.is_amax)
        return ScaleSource(self.number.data.ptr, 0.0, self.is_amax)

    def launch(self, kernel: Kernel, x: Array, threads: int) -> Launch:
        device, blocks = x.data.device_id, max(1, ceil_div(threads, _THREADS))
        return _launch(kernel, device, runtime.gpu_of(device), x.dtype, self.recipe, blocks)


def recipe_type(recipe: str) -> str:
    """As a trait, beside the input's type `Element`."""
    return f"nvfp4::{reference.nvfp4.RECIPES[recipe].__name__}<Element>"


def twin_options(rule: Rule | None, prefix: str = "") -> dict[str, Any]:
    """The keyword arguments that ask a twin for this rule."""
    if rule is None:
        return {}
    number = prefix + ("amax" if rule.is_amax else "global_scale")
    return {f"{prefix}recipe": rule.recipe, number: rule.number}


def checked_rule(
    prefix: str, recipe: str, amax: object, global_scale: object, device: Device
) -> Rule:
    if recipe not in RECIPES:
        choices = ", ".join(map(repr, RECIPES))
        raise ValueError(f"{prefix}recipe is {recipe!r}; it must be one of {choices}")
    if amax is None and global_scale is None:
        return Rule(recipe, np.zeros((), F32) if recipe == "single-level" else None, True)
    if amax is not None and global_scale is not None:
        raise ValueError(f"{prefix}amax is given with a global scale; give at most one of them")

    is_amax = amax is not None
    name = prefix + ("amax" if is_amax else "global_scale")
    if recipe == "single-level":
        raise ValueError(f"{name} is given, but the single-level recipe has no global scale")
    number = arrays.float32s(name, amax if is_amax else global_scale, device)
    if number.size != 1:
        raise ValueError(f"{name} has shape {number.shape}; it must be one number")
    number = number.reshape(())
    if arrays.device_of(number) is None:
        value = float(number)
        if not (0 < value < np.inf or (is_amax and value == 0)):
            needed = "not negative" if is_amax else "positive"
            raise ValueError(f"{name} is {value}; it must be finite and {needed}")
    return Rule(recipe, number, is_amax)


def _check_out(out: Tensor, x: Array, divides: bool) -> None:
    name = "nvfp4.quantize: out"
    require_tensor(name, out)
    arrays.require_device(name, out.device_index, arrays.device_of(x))
    arrays.require_shape(name, out.shape, x.shape)
    if out.global_scale.ndim or out.divides != divides:
        raise ValueError(f"{name} must have one global scale and, for this recipe, {divides=}")
    if out.device_index is None and not (out.codes.flags.writeable and out.scales.flags.writeable):
        raise ValueError(f"{name} is read-only")


@lru_cache(maxsize=1024)
def _launch(
    kernel: Kernel, device: int, gpu: Gpu, dtype: np.dtype, recipe: str, blocks: int
) -> Launch:
    traits = {} if kernel is AMAX else {"Recipe": recipe_type(recipe)}
    variant = kernel.variant(gpu, Element=dtype, **traits)
    if kernel is not QUANTIZE_INPUT:
        return Launch(variant, device, blocks, _THREADS)
    # A GEMM waits on this one, so a single token is spread over several SMs. Asking for shared
    # memory keeps those SMs set up as the GEMM needs them.
    return Launch(variant, device, 4 * blocks, _THREADS // 4, shared_bytes=1, pdl=True)

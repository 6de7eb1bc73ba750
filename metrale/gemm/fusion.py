"""The small-M kernel's prologues and epilogues, as in kernels/gemm/{prologues,epilogues}.cuh."""

from functools import cache
from typing import Any, NamedTuple

from ..nvfp4.quantization import ScaleSource, recipe_type
from ..reference.decode import norm_warps
from ..runtime.structs import I32, Float, Pointer, Struct


class NoParams(Struct):
    unused: I32 = 0


class NormParams(Struct):
    gains: Pointer
    eps: Float


class ResidualParams(Struct):
    residual: Pointer
    factor: Float


class RopeTables(Struct):
    cosines: Pointer
    sines: Pointer
    positions: I32


class RopeAppendParams(Struct):
    rope: RopeTables
    counter: Pointer
    keys: Pointer
    values: Pointer
    heads: I32
    kv_heads: I32
    head_dim: I32
    block_tokens: I32
    capacity: I32


class Prologue(NamedTuple):
    cuda_type: str
    params: Any = NoParams


class Epilogue(NamedTuple):
    cuda_type: str
    params: Any = NoParams
    rows_per_result: int = 1
    precedes_long_gemm: bool = False
    """It ends a decoder's block, and the next block starts with its largest weights."""


NO_PARAMS = NoParams()
NO_PROLOGUE = Prologue("gemm::NoPrologue")
STORE = Epilogue("gemm::StoreEpilogue<Element>")
RESIDUAL = Epilogue("gemm::ResidualEpilogue<Element>", ResidualParams, precedes_long_gemm=True)
SWIGLU = Epilogue("gemm::SwigluEpilogue<Element>", rows_per_result=2)
ROPE_APPEND = Epilogue("gemm::RopeAppendEpilogue<Element>", RopeAppendParams)


@cache
def norm_prologue(k: int) -> Prologue:
    return Prologue(f"gemm::NormPrologue<Element, {k}, {norm_warps(k)}>", NormParams)


@cache
def quantize_prologue(k: int, recipe: str) -> Prologue:
    return Prologue(f"gemm::QuantizePrologue<Element, {k}, {recipe_type(recipe)}>", ScaleSource)

"""The kernels of a decoder's stages, and their parameters."""

from ..runtime import Kernel
from ..runtime.structs import I32, U32, U64, Float, Pointer, Struct


class ElementwiseOutput(Struct):
    y: Pointer
    vectors: U32


class AddParams(Struct):
    output: ElementwiseOutput
    x: Pointer
    residual: Pointer
    factor: Float


class GateParams(Struct):
    output: ElementwiseOutput
    x: Pointer
    run: U32


class EmbedParams(Struct):
    output: ElementwiseOutput
    table: Pointer
    ids: Pointer
    columns: U32
    vocabulary: U32
    factor: Float


class NormParams(Struct):
    y: Pointer
    x: Pointer
    weights: Pointer
    eps: Float


class Sampling(Struct):
    factor: Float
    top_k: U32
    top_p: U64
    seed: U64


class SettingArray(Struct):
    items: Pointer
    stride: U32
    is_64_bit: I32
    is_signed: I32


class SettingArrays(Struct):
    temperature: SettingArray
    top_k: SettingArray
    top_p: SettingArray
    seed: SettingArray


class SampleParams(Struct):
    ids: Pointer
    logits: Pointer
    vocabulary: U32
    sampling: Sampling
    arrays: SettingArrays
    positions: Pointer
    position_stride: I32


ADD = Kernel("decode/elementwise.cu", "decode::residual_add", AddParams)
GATE = Kernel("decode/elementwise.cu", "decode::swiglu_gate", GateParams)
EMBED = Kernel("decode/elementwise.cu", "decode::embed_tokens", EmbedParams)
NORM = Kernel("decode/norm.cu", "decode::rms_norm", NormParams)
SAMPLE = Kernel("decode/sample.cu", "decode::sample_tokens", SampleParams)

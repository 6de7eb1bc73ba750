"""The launches of kernels/kv."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ..common import arrays
from ..reference.gpu import ceil_div
from ..runtime import Kernel, Launch
from ..runtime.structs import I32, Pointer, Struct
from .view import DenseRows, NewTokens, PackedTokens, PackedView, Target, View, as_rows

_THREADS, _DECODERS_PER_SM = 128, 16


class AppendParams(Struct):
    view: PackedView
    lengths: Pointer
    tokens: PackedTokens
    head_blocks: I32
    advances_ring: I32


class DequantizeParams(Struct):
    view: PackedView
    lengths: Pointer
    rows: DenseRows
    skips_idle: I32


APPEND = Kernel("kv/append.cu", "kv::append_tokens", AppendParams)
ADVANCE_RING = Kernel("kv/append.cu", "kv::advance_ring", AppendParams)
DEQUANTIZE = Kernel("kv/dequantize.cu", "kv::dequantize_tokens", DequantizeParams)


class Appended(NamedTuple):
    """An append that has been launched."""

    arrays: tuple
    """That it reads, which must live as long as `tokens` is used."""
    tokens: PackedTokens
    params: AppendParams


def append(
    view: View, target: Target, lengths: int, new: NewTokens, *, advances_ring: bool = True
) -> Appended:
    """Of at least one token. Unless it `advances_ring`, `advance_ring` must follow."""
    form, count = view.layout.format, new.k.shape[1]
    if not form.has_dtype:
        target = target._replace(dtype=new.k.dtype)
    k, v = as_rows(new.k, target.dtype, form.width), as_rows(new.v, target.dtype, form.width)
    counts = None if new.counts is None else arrays.saturated_int32s(new.counts)
    tokens = PackedTokens((k.data.ptr, v.data.ptr), arrays.address(counts), count)
    launch, head_blocks = _append_launch(target, count)
    launch(params := AppendParams(view.packed, lengths, tokens, head_blocks, advances_ring))
    return Appended((k, v, counts), tokens, params)


def advance_ring(target: Target, appended: Appended) -> None:
    _ring_launch(target)(appended.params)


@lru_cache(maxsize=4096)
def _append_launch(target: Target, tokens: int) -> tuple[Launch[AppendParams], int]:
    form = target.layout.format
    blocks = ceil_div(tokens, form.encoder_tokens)
    if form.blocks_per_sm:
        blocks = min(blocks, max(target.gpu.sms * form.blocks_per_sm // target.heads, 1))
    variant = target.variant(APPEND)
    return Launch(variant, target.device, target.heads * blocks, _THREADS, pdl=True), blocks


@lru_cache(maxsize=1024)
def _ring_launch(target: Target) -> Launch[AppendParams]:
    return Launch(target.variant(ADVANCE_RING), target.device, target.heads, _THREADS, pdl=True)


@lru_cache(maxsize=1024)
def dequantize_launch(
    target: Target, requests: int, tokens: int, output: np.dtype
) -> Launch[DequantizeParams]:
    heads = requests * target.layout.kv_heads
    blocks = min(ceil_div(tokens, 2), ceil_div(target.gpu.sms * _DECODERS_PER_SM, heads))
    variant = target.variant(DEQUANTIZE, Output=output)
    return Launch(variant, target.device, (heads, blocks), _THREADS, pdl=True)

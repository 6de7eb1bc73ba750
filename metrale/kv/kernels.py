"""Writes to a view and reads from it, with the kernels of kernels/kv or with their twin."""

from functools import lru_cache
from typing import NamedTuple

from .. import runtime
from ..common import arrays
from ..common.arrays import Array
from ..common.divisor import FastDivisor, fast_divisor
from ..reference.floats import F32
from ..reference.gpu import ceil_div
from ..reference.kv.batch import packed
from ..reference.kv.ring import SPARE_TOKENS
from ..runtime import Kernel, Launch
from ..runtime.structs import I32, Pointer, Struct
from .view import NewTokens, PackedBatch, PackedTokens, PackedView, Requests, Target, View, as_rows

_THREADS, _DECODERS_PER_SM = 128, 16


class AppendParams(Struct):
    view: PackedView
    batch: PackedBatch
    fresh: PackedTokens
    encoder_tokens: FastDivisor


class Decoded(Struct):
    keys: Pointer
    values: Pointer
    tokens: I32
    columns: I32


class DequantizeParams(Struct):
    view: PackedView
    batch: PackedBatch
    decoded: Decoded


APPEND = Kernel("kv/append.cu", "kv::append_tokens", AppendParams)
ADVANCE_RING = Kernel("kv/append.cu", "kv::advance_ring", AppendParams)
DEQUANTIZE = Kernel("kv/dequantize.cu", "kv::dequantize_tokens", DequantizeParams)


class Appended(NamedTuple):
    """An append that has been launched. `finish` follows, once attention has read the old ring."""

    arrays: tuple
    """That it reads, which must live as long as `tokens` is used."""
    tokens: PackedTokens
    params: AppendParams
    advance_ring: Launch[AppendParams] | None

    def finish(self) -> None:
        if self.advance_ring:
            self.advance_ring(self.params)


def write(view: View, requests: Requests, new: NewTokens) -> None:
    if view.store.device is None:
        view.twin().write(requests.listed, packed(new.k), packed(new.v), gpu=runtime.current_gpu())
    elif requests.tokens and requests.size:
        append(view, view.target(), requests, new).finish()


def append(view: View, target: Target, requests: Requests, new: NewTokens) -> Appended:
    """Of at least one token, on a GPU."""
    form = target.geometry.format
    if not form.has_dtype:
        target = target._replace(dtype=new.k.dtype)
    k, v = as_rows(new.k, target.dtype, form.width), as_rows(new.v, target.dtype, form.width)
    counts = None if new.counts is None else arrays.saturated_int32s(new.counts)
    tokens = PackedTokens((k.data.ptr, v.data.ptr), arrays.address(counts))
    is_even = requests.counters is not None
    launch, encoder_tokens, ring = _append_launches(target, requests.size, requests.tokens, is_even)
    launch(params := AppendParams(view.store.packed, requests.packed, tokens, encoder_tokens))
    return Appended((k, v, counts), tokens, params, ring)


@lru_cache(maxsize=4096)
def _append_launches(
    target: Target, requests: int, tokens: int, is_even: bool
) -> tuple[Launch[AppendParams], FastDivisor, Launch[AppendParams] | None]:
    form, _, _, heads, _ = target.geometry
    size, most = form.encoder_tokens, tokens // requests if is_even else tokens
    if form.blocks_per_sm:
        resident = max(target.gpu.sms * form.blocks_per_sm // heads - requests, 1)
        size = max(size, ceil_div(tokens, resident))
    blocks = requests * ceil_div(most, size) if is_even else tokens // size + requests

    def launch(kernel: Kernel, count: int) -> Launch[AppendParams]:
        grid = target.device, (count, heads), _THREADS
        return Launch(target.variant(kernel), *grid, shared_bytes=int(most == 1), pdl=True)

    ring = launch(ADVANCE_RING, requests) if form.has_ring and most > SPARE_TOKENS else None
    return launch(APPEND, blocks), fast_divisor(size), ring


def read(view: View, requests: Requests, longest: int) -> tuple[Array, Array]:
    """float32 keys and values [requests, longest, kv_heads, head_dim]; zeros past a length."""
    if view.store.device is None:
        return view.twin().read(list(requests.listed))
    target, (form, _, _, heads, _) = view.target(), view.store.geometry
    shape = requests.size, longest, heads, form.head_dim
    keys, values = arrays.zeros(shape, F32, target.device), arrays.zeros(shape, F32, target.device)
    if keys.size:
        sequences = requests.size * heads
        blocks = min(ceil_div(longest, 2), ceil_div(target.gpu.sms * _DECODERS_PER_SM, sequences))
        decoded = Decoded(keys.data.ptr, values.data.ptr, longest, form.head_dim)
        launch = _dequantize_launch(target, sequences, blocks)
        launch(DequantizeParams(view.store.packed, requests.packed, decoded))
    return keys, values


@lru_cache(maxsize=1024)
def _dequantize_launch(target: Target, sequences: int, blocks: int) -> Launch[DequantizeParams]:
    variant = target.variant(DEQUANTIZE)
    return Launch(variant, target.device, (sequences, blocks), _THREADS, pdl=True)

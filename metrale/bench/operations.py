"""The cases that time the smaller operations, on a matrix of rows and columns."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .. import decode, fp8kv, moe, nvfp4, runtime, turboquant
from ..common import arrays
from ..reference.floats import BF16, F32, U8
from ..reference.gpu import ceil_div
from .host import eager, host_gaussian, twin
from .kernels import Result, copy_result, require_same
from .timing import graph_microseconds, input_sets

Call = tuple[Callable[..., Any], list[Any]]
"""A function, and its arrays on the host."""

_TOP_K, _HEADS, _KV_HEADS, _PARTS, _PAGE_SIZE = 8, 32, 8, 4, 64


def _values(rows: int, columns: int) -> np.ndarray:
    return host_gaussian(0, rows, columns)


def _integers(end: int, *shape: int, dtype: Any = np.int32) -> np.ndarray:
    return np.random.default_rng(0).integers(0, end, shape).astype(dtype)


def _split_heads(tokens: int, head_dim: int) -> Call:
    def call(qkv: Any, cos: Any, sin: Any, starts: Any) -> Any:
        return decode.split_heads(qkv, _HEADS, _KV_HEADS, rope=(cos, sin), starts=starts)

    qkv = _values(tokens, (_HEADS + 2 * _KV_HEADS) * head_dim)[None]
    return call, [qkv, *decode.rope_tables(tokens, head_dim), np.zeros(1, np.int32)]


def _write_entries(rows: int, head_dim: int) -> Call:
    def call(codes: Any, rope: Any, scales: Any, values: Any, positions: Any) -> Any:
        fp8kv.write_entries(codes, rope, scales, values, None, positions)
        return codes

    pool = fp8kv.new_pool(ceil_div(rows, _PAGE_SIZE), _PAGE_SIZE, head_dim=head_dim)
    return call, [*pool, _values(rows, head_dim), np.arange(rows, dtype=np.int32)]


CALLS: dict[str, Callable[[int, int], Call]] = {
    "quantize": lambda r, c: (partial(nvfp4.quantize, recipe="modelopt"), [_values(r, c)]),
    "dequantize": lambda r, c: (
        partial(nvfp4.Tensor.dequantize, dtype=BF16),
        [nvfp4.quantize(_values(r, c), recipe="modelopt")],
    ),
    "swizzle": lambda r, c: (nvfp4.swizzle_scales, [_integers(127, r, c, dtype=U8)]),
    "transpose": lambda r, c: (nvfp4.transpose, [_integers(256, r, c, dtype=U8)]),
    "route": lambda r, c: (partial(moe.route, top_k=_TOP_K), [_values(r, c)]),
    "sort": lambda r, c: (partial(moe.sort, experts=c), [_integers(c, r, _TOP_K)]),
    "merge": lambda r, c: (
        turboquant.merge,
        [host_gaussian(0, _PARTS, r, c), _values(_PARTS, r).astype(F32)],
    ),
    "write_entries": _write_entries,
    "rms_norm": lambda r, c: (decode.rms_norm, [_values(r, c), _values(1, c)[0]]),
    "add": lambda r, c: (decode.add, [_values(r, c), _values(r, c)]),
    "gate": lambda r, c: (decode.gate, [_values(r, 2 * c)]),
    "embed": lambda r, c: (decode.embed, [_integers(r, r), _values(r, c)]),
    "split_heads": _split_heads,
    "greedy": lambda r, c: (decode.sample, [_values(r, c)]),
    "sample": lambda r, c: (
        partial(decode.sample, temperature=0.7, top_k=50, top_p=0.9),
        [_values(r, c)],
    ),
}


def in_graph(name: str, rows: int, columns: int) -> Result:
    function, given = CALLS[name](rows, columns)
    first, expected = _on_gpu(function, given), _arrays(function(*given))
    for actual, wanted in zip(_arrays(first()), expected, strict=True):
        require_same(actual.get(), wanted)
    moved_bytes = sum({id(each): each.nbytes for each in (*given, *expected)}.values())
    others = (_on_gpu(function, given) for _ in range(1, input_sets(moved_bytes)))
    return copy_result(graph_microseconds([first, *others]), moved_bytes)


def eagerly(name: str, rows: int, columns: int) -> Result:
    return eager(_on_gpu(*CALLS[name](rows, columns)))


def as_twin(name: str, rows: int, columns: int) -> Result:
    function, given = CALLS[name](rows, columns)
    return twin(partial(function, *given))


def _on_gpu(function: Callable[..., Any], given: list[Any]) -> Callable[[], Any]:
    device = runtime.cupy().cuda.runtime.getDevice()
    return partial(function, *(_moved(each, device) for each in given))


def _moved(value: Any, device: int) -> Any:
    return value.to("cuda") if isinstance(value, nvfp4.Tensor) else arrays.moved(value, device)


def _arrays(result: Any) -> tuple[Any, ...]:
    if isinstance(result, nvfp4.Tensor):
        return result.codes, result.scales
    return tuple(result) if isinstance(result, tuple) else (result,)

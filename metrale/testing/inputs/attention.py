"""Calls of `metrale.attention`."""

from typing import Any

import numpy as np

from ... import attention, kv
from ...common import arrays
from ...common.arrays import HALVES
from ...kv.pool import FORMATS
from ...reference.floats import BF16, F16, F32
from ...reference.gpu import ceil_div
from ...reference.kv.ring import SPARE_TOKENS
from .draw import Built, Call, Draw


def scoring(draw: Draw, heads: int) -> dict[str, Any]:
    """The options that the decode block has too."""
    sinks = draw.gaussian((heads,), sigma=3)
    return {
        "window": draw.option("window", None, None, None, 1, 40, 129),
        "softcap": draw.option("softcap", None, None, 2.0, 30.0),
        "sinks": sinks if draw.option("sinks", False, True) else None,
    }


def _batch(counts: np.ndarray, lengths: np.ndarray, *places: np.ndarray) -> kv.Batch:
    return kv.Batch(np.r_[0, np.cumsum(counts)], lengths, *places)


def attend(draw: Draw) -> Call:
    form, dtype = draw.pick("format", *FORMATS), draw.pick("dtype", *HALVES)
    dtype = {"bf16": BF16, "fp16": F16}.get(form, dtype)
    block_tokens = draw.pick("block_tokens", 16, 32, 48, 256)
    requests, kv_heads = draw.size("requests", 5), draw.pick("kv_heads", 1, 2, 3)
    head_dim, group = draw.pick("head_dim", 32, 64, 80, 128), draw.pick("group", 1, 3, 4)
    has_scales = draw.option("checkpoint_scales", False, True) and form == "fp8"
    scales: dict[str, Any] = {"key_scale": 0.02, "value_scale": 0.03} if has_scales else {}

    tokens, appends = (
        draw.pick("tokens", 1, 1, 3, 18, 90),
        draw.option("appends", True, True, False),
    )
    tokens = tokens if appends else min(tokens, SPARE_TOKENS)  # as far back as a slot reaches
    length = draw.size("length", 900 // (requests * kv_heads), may_be_empty=True)
    counts, befores = (
        np.r_[most, draw.random.randint(0, most + 1, requests - 1)] for most in (tokens, length)
    )
    lengths = befores + counts
    held = befores if appends else lengths
    columns = ceil_div(length + tokens, block_tokens)
    table = draw.random.permutation(requests * columns).reshape(requests, columns)
    places = table, draw.random.permutation(requests)
    is_unused = np.arange(columns) * block_tokens >= lengths[:, None]
    table[is_unused] = draw.indices(table.shape, table.size)[is_unused]
    history = [draw.floats((held.sum(), kv_heads, head_dim), dtype) for _ in range(2)]

    def build(device: str, is_dirty: bool) -> kv.Pool:
        sizes = table.size, block_tokens, kv_heads, head_dim
        pool = kv.Pool(*sizes, form, requests, device, dtype=dtype, **scales)
        for name, array in pool.arrays.items():
            if is_dirty and name != "head_scales":
                array.view(np.uint8)[...] = 0xFF  # NaN in every float type
        k, v = (arrays.moved(side, pool.device_id) for side in history)
        pool.write(k, v, _batch(held, held, *places).to(device))
        return pool

    packed = counts.sum() + draw.option("padding", 0, 0, 3)
    q = draw.floats((packed, kv_heads * group, head_dim), dtype)
    options = scoring(draw, q.shape[1]) | {
        "scale": draw.option("scale", None, None, 1.0, -0.05),
        "return_lse": draw.option("return_lse", None, True),
        "dtype": draw.option("result_dtype", None, F32),
    }
    if appends:
        options |= {side: draw.floats((packed, kv_heads, head_dim), dtype) for side in "kv"}
    return Call(attention.attend, (q, Built(build), _batch(counts, lengths, *places)), options)


MAKERS = {"attention.attend": attend}

"""Calls of `metrale.moe`."""

from typing import Any

import numpy as np

from ... import moe
from ...common.arrays import FLOATS, HALVES
from ...reference.floats import F32
from ...reference.moe.routing import SCORINGS
from ...reference.nvfp4 import BLOCK
from .draw import Call, Draw

_MOST_PRODUCTS = 1 << 21  # of one projection


def _experts(draw: Draw, dtype: np.dtype, rows: int) -> moe.Experts:
    count, stored = draw.size("experts", 6), draw.option("weights", "nvfp4", "nvfp4", "plain")
    hidden = draw.size("hidden", 600, step=BLOCK)
    widest = min(400, _MOST_PRODUCTS // (max(rows, 4 * count) * hidden))
    inner = draw.size("intermediate", widest, step=BLOCK)

    def matrices(n: int, k: int) -> list[Any]:
        return [draw.matrix(n, k, stored, dtype) for _ in range(count)]

    first_id = draw.option("first_id", 0, 0, 2)
    return moe.Experts(
        up=matrices(inner, hidden),
        down=matrices(hidden, inner),
        gate=matrices(inner, hidden) if draw.pick("gated", True, False) else None,
        activation=draw.pick("activation", "silu", "relu2"),
        clamp=draw.option("clamp", None, None, 1.5),
        first_id=first_id,
        layer_size=first_id + count,
    )


def _quantizing(draw: Draw, prefix: str) -> dict[str, Any]:
    recipe = draw.option(f"{prefix}recipe", None, *[None] * 5, "modelopt", "compressed-tensors")
    return draw.quantizing(prefix, recipe)


def forward(draw: Draw) -> Call:
    dtype, top_k = draw.pick("dtype", *HALVES), draw.size("top_k", 8)
    tokens = draw.size("tokens", 400 // top_k, may_be_empty=True)
    experts, leading = _experts(draw, dtype, tokens * top_k), draw.leading(tokens)
    ids = draw.indices((*leading, top_k), experts.layer_size)
    if draw.pick("one_expert", False, False, False, True):
        ids[...] = experts.layer_size - 1
    weights = draw.gaussian(ids.shape, draw.option("weights_dtype", F32, dtype))
    weights[(ids < 0) | (ids >= experts.layer_size)] = np.nan  # a skipped slot adds nothing
    x = draw.floats((*leading, experts.sizes.hidden), dtype)
    options = _quantizing(draw, "x_") | _quantizing(draw, "intermediate_")
    return Call(moe.forward, (x, experts, ids, weights), options)


def _grouped(draw: Draw) -> tuple[np.dtype, int, moe.Experts, np.ndarray]:
    dtype, rows = draw.pick("dtype", *HALVES), draw.size("rows", 400, may_be_empty=True)
    experts = _experts(draw, dtype, rows)
    offsets = np.sort(draw.indices((len(experts) + 1,), rows + 1, may_stray=False))
    if not draw.option("spare_rows", False, True):
        offsets[0], offsets[-1] = 0, rows
    return dtype, rows, experts, offsets


def grouped_up(draw: Draw) -> Call:
    dtype, rows, experts, offsets = _grouped(draw)
    tokens, gathers = draw.size("tokens", 40), draw.option("token_ids", False, True)
    x = draw.floats((tokens if gathers else rows, experts.sizes.hidden), dtype)
    options = {"token_ids": draw.indices((rows,), tokens) if gathers else None}
    return Call(moe.grouped_up, (x, experts, offsets), options | _quantizing(draw, "x_"), "all")


def grouped_down(draw: Draw) -> Call:
    dtype, rows, experts, offsets = _grouped(draw)
    x = draw.floats((rows, experts.sizes.intermediate), dtype)
    return Call(moe.grouped_down, (x, experts, offsets), _quantizing(draw, "x_"))


def route(draw: Draw) -> Call:
    groups = draw.option("groups", 1, 1, 2, 8)
    experts, kept = draw.size("experts", 600, step=groups), draw.size("kept_groups", groups)
    top_k = draw.size("top_k", min(64, experts // groups * kept))
    leading = draw.leading(draw.size("tokens", 40, may_be_empty=True))
    logits = draw.floats((*leading, experts), draw.pick("dtype", *FLOATS), sigma=3)
    options = {
        "scoring": draw.option("scoring", None, *SCORINGS),
        "bias": draw.gaussian((experts,), sigma=0.1) if draw.option("bias", False, True) else None,
        "normalize": draw.option("normalize", None, False),
        "scale": draw.option("scale", None, 2.5),
    }
    if groups > 1:
        options |= {"groups": groups, "kept_groups": kept}
    return Call(moe.route, (logits, top_k), options, "all")


def sort(draw: Draw) -> Call:
    experts, first_id = draw.size("experts", 600), draw.option("first_id", None, 3)
    shape = draw.size("tokens", 5000, may_be_empty=True), draw.size("top_k", 8)
    ids = draw.indices(shape, experts + (first_id or 0))
    return Call(moe.sort, (ids, experts), {"first_id": first_id}, None)


MAKERS = {f"moe.{make.__name__}": make for make in (forward, grouped_up, grouped_down, route, sort)}

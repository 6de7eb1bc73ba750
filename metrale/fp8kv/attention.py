"""Attention straight from the FP8 cache."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from numpy.typing import DTypeLike

from .. import runtime
from ..attention.output import Wanted, checked_scale, wanted
from ..common import arrays
from ..common.arrays import FLOATS, Array
from ..common.index_array import index_type
from ..reference import fp8kv as twin
from ..reference.attention.softmax import factor_of
from ..reference.floats import BF16, F32
from ..reference.fp8kv.attention import TILE_ROWS, All, Selection, comes_last
from ..reference.fp8kv.plans import SCORE_TILES, USUAL_ENTRIES, plan
from ..reference.gpu import ceil_div, even_part, round_up
from ..runtime.structs import zeroed
from . import selections as selecting
from .attention_kernels import AttentionParams, Problem, SelectionView, launches_for, per_query
from .pool import Pool, Shape
from .selections import Checked

MAX_HEAD_DIM = 640
MAX_QUERY_ROWS = 1 << 24
MAX_WORKSPACE_BYTES = 1 << 28
"""Unless one query's scores take more."""

_NAME = "fp8kv.attend"


class _Angles(NamedTuple):
    cos: Array
    sin: Array
    positions: Array = None


def attend(
    q: Array,
    *selections: Selection,
    sinks: Array = None,
    scale: float | None = None,
    inverse_rope: Sequence[Array] | None = None,
    return_lse: bool = False,
    dtype: DTypeLike | None = None,
    out: Array = None,
) -> Any:
    """One softmax for q [..., heads, D] over the valid rows of one or two selections.

    A row is both the key and the value of every head. The result has q's shape.

    selections: `Window`, `TopK` or `All`. Their indices are for each query, or for leading axes.
    sinks: [heads], a further score for each head that has no value and is not scaled.
    scale: 1 / sqrt(D) by default.
    inverse_rope: (cos, sin) [..., R / 2] of each query, or (cos, sin, positions) with tables
        [positions, R / 2]. The output's RoPE pairs are turned back by those angles.
    return_lse: also return the log-sum-exp of the scores and the sink, float32 [..., heads].
    dtype: of the output; q's by default.
    """
    q = arrays.array(f"{_NAME}: q", q, FLOATS, 2)
    queries, (heads, head_dim) = q.shape[:-2], q.shape[-2:]
    if not 1 <= len(selections) <= 2:
        raise TypeError(f"{_NAME}: {len(selections)} selections are given; it takes one or two")
    chosen = [selecting.checked(_NAME, selection, queries) for selection in selections]
    if sum(map(comes_last, selections)) > 1:
        raise TypeError(f"{_NAME}: only one selection may be an All; attend twice, and merge")
    chosen.sort(key=lambda each: comes_last(each.selection))
    pool = _common_pool(q, [each.pool for each in chosen])
    if sinks is not None:
        sinks = _floats("sinks", sinks, (heads,), pool)
    scale = checked_scale(_NAME, scale, head_dim)
    angles = None if inverse_rope is None else _angles(inverse_rope, queries, pool)
    result = wanted(_NAME, q.shape, q.dtype, dtype, out, pool.device)
    for each in chosen:
        each.require_rows(queries)

    if pool.device is None:
        output, lse = twin.attend(
            q,
            *(each.selection for each in chosen),
            sinks=sinks,
            scale=scale,
            inverse_rope=angles,
            dtype=result.dtype,
            gpu=runtime.current_gpu(),
        )
    else:
        output, lse = _on_gpu(q, chosen, sinks, scale, angles, result, return_lse, pool.device)
    output = arrays.deliver(output, result.out)
    return (output, lse) if return_lse else output


def _common_pool(q: Array, pools: list[Pool]) -> Pool:
    first = pools[0]
    for pool in pools:
        arrays.require_device(f"{pool.operation}: codes", pool.device, arrays.device_of(q))
        if pool.head_dim != q.shape[-1]:
            raise ValueError(
                f"{pool.operation}: a row has {pool.head_dim} values, but q has {q.shape[-1]}"
            )
        if (pool.code_dims, pool.is_ue8m0) != (first.code_dims, first.is_ue8m0):
            raise ValueError(f"{_NAME}: the two pools differ in their RoPE size or scales' dtype")
    if first.head_dim > MAX_HEAD_DIM or q.size > MAX_QUERY_ROWS * first.head_dim:
        raise ValueError(
            f"{_NAME}: q has shape {q.shape}; the limits are 2^24 heads in all, "
            f"of {MAX_HEAD_DIM} dimensions"
        )
    return first


def _floats(name: str, value: object, shape: Shape, pool: Pool) -> Array:
    """As dense float32 on a GPU."""
    found = arrays.checked(f"{_NAME}: {name}", value, FLOATS, shape, pool.device)
    return found if pool.device is None else arrays.dense(arrays.float32s(name, found, pool.device))


def _angles(given: Sequence[Array], queries: Shape, pool: Pool) -> _Angles:
    if not isinstance(given, tuple | list) or len(given) not in (2, 3):
        raise TypeError(f"{_NAME}: inverse_rope must be (cos, sin) or (cos, sin, positions)")
    rope_dims = pool.head_dim - pool.code_dims
    if pool.code_dims % 2 or rope_dims % 2:
        raise ValueError(f"{_NAME}: inverse_rope needs even numbers of codes and of RoPE values")
    cos, sin, positions = _Angles(*given)
    rows = queries
    if positions is not None:
        rows = arrays.array(f"{_NAME}: cos", cos, FLOATS, 2).shape[:1]
        name = f"{_NAME}: inverse_rope's positions"
        positions = arrays.checked(name, positions, arrays.INDEX_TYPES, queries, pool.device)
        positions = positions if pool.device is None else arrays.dense(positions)
    shape = (*rows, rope_dims // 2)
    return _Angles(_floats("cos", cos, shape, pool), _floats("sin", sin, shape, pool), positions)


def _on_gpu(
    q: Array,
    chosen: list[Checked],
    sinks: Array,
    scale: float,
    angles: _Angles | None,
    result: Wanted,
    has_lse: bool,
    device: int,
) -> tuple[Array, Array]:
    cos, sin, positions = angles or _Angles(None, None)
    q = arrays.dense(q if q.dtype == BF16 else arrays.converted(q, BF16))
    if result.out is not None and any(each.pool.overlaps(result.out) for each in chosen):
        result = result._replace(out=None)
    indices = [array for each in chosen for array in each.indices]
    output, lse, results = result.on_gpu(device, has_lse, q, sinks, cos, sin, positions, *indices)
    if not q.size:
        return output, lse

    formats, kinds, views = zip(*(each.for_kernel() for each in chosen), strict=True)
    row_format = min(formats)  # they differ only in `is_aligned`
    position_type = angles and index_type(positions)
    problem = Problem(row_format, kinds, result.dtype, position_type, runtime.gpu_of(device))
    queries, heads = math.prod(q.shape[:-2]), q.shape[-2]
    rows = tuple(USUAL_ENTRIES if isinstance(each.selection, All) else each.rows for each in chosen)
    planned = plan(queries, heads, rows, row_format[:2], gpu=problem.gpu)
    slab, tiles, scores = queries, 0, None
    if not planned.fused_blocks:
        tiles = round_up(max(sum(map(_most_tiles, chosen)), 1), SCORE_TILES)
        floats = tiles * TILE_ROWS * heads
        slab = even_part(queries, max(MAX_WORKSPACE_BYTES // (F32.itemsize * floats), 1))
        scores = runtime.empty((slab, floats), F32, device, workspace="scores")
    for first in range(0, queries, slab):
        params = AttentionParams(
            first=views[0] if len(views) > 1 else zeroed(SelectionView),
            last=views[-1],
            queries=q.data.ptr,
            heads=heads,
            factor=float(factor_of(scale)),
            output=results,
            sinks=arrays.address(sinks),
            cosines=arrays.address(cos),
            sines=arrays.address(sin),
            rope_positions=per_query(positions, 1),
            angle_rows=queries if positions is None else min(len(cos), 1 << 30),
            first_query=first,
            scores=arrays.address(scores),
            score_tiles=tiles,
        )
        for launch in launches_for(problem, planned, min(slab, queries - first), heads, device):
            launch(params)
    return output, lse


def _most_tiles(chosen: Checked) -> int:
    """The kernels look one block past the end of a whole table, to find that it is missing."""
    spare = chosen.pool.entries if isinstance(chosen.selection, All) else 0
    return ceil_div(chosen.rows + spare, TILE_ROWS)

"""The bounds to which `Case.check` holds a function that has its own order of arithmetic.

Each function takes the twin's results, and then the operation's arguments on the host. It gives a
bound in the place of each result, or None for one that must have the twin's bytes.
"""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import kv, moe, nvfp4, turboquant
from ..attention import attend
from ..reference.floats import BF16, F32
from ..reference.fp8kv.attention import places_of
from ..reference.fp8kv.gathers import read_rows
from .attention import Softmax
from .experts import experts_bound
from .gemm import decoded, gemm_bound
from .propagation import known, plus, rms_normed, rotate, silu, store, times
from .roundings import EXP_ERROR, LEAST_NORMAL, SPARE, UNIT, Rounding, compounded
from .within import Bound

Options = dict[str, Any]

_TWIN_ERRORS = 4


def _input(x: Any, options: Options) -> Any:
    """x as it enters a product. Its quantisation is specified to the byte."""
    if "x_recipe" not in options:
        return x
    given: Options = {name: options.get(f"x_{name}") for name in ("recipe", "amax", "global_scale")}
    return nvfp4.quantize(x, **given)


def _linear(y: np.ndarray, x: Any, w: Any, **options: Any) -> Bound:
    is_converted = isinstance(w, np.ndarray) and w.dtype != y.dtype
    return gemm_bound(
        _input(x, options),
        w,
        bias=options.get("bias"),
        weight_roundings=int(is_converted),
        rounded_to=y.dtype,
    )


def _forward(y: np.ndarray, x: Any, *routed: Any, **options: Any) -> Bound | None:
    if "intermediate_recipe" in options:  # one last bit can change a whole block's codes
        return None
    return experts_bound(_input(x, options), *routed, rounded_to=y.dtype)


def _grouped(y: np.ndarray, x: Any, matrices: Any, offsets: np.ndarray, options: Options) -> Bound:
    tokens, whole = decoded("x", _input(x, options), 2), known(np.zeros(y.shape))
    ids = options.get("token_ids", np.arange(len(y)))
    with_zeros = np.pad(tokens, ((0, 1), (0, 0)))
    rows = with_zeros[np.where((ids >= 0) & (ids < len(tokens)), ids, -1)]
    for w, ends in zip(matrices, itertools.pairwise(offsets), strict=True):
        store(whole, slice(*ends), gemm_bound(rows[slice(*ends)], w, rounded_to=y.dtype))
    return whole


def _grouped_up(ys: Any, x: Any, experts: moe.Experts, offsets: Any, **options: Any) -> Any:
    sides = zip(ys, (experts.gate, experts.up), strict=True)
    return tuple(ws and _grouped(y, x, ws, offsets, options) for y, ws in sides)


def _grouped_down(y: Any, x: Any, experts: moe.Experts, offsets: Any, **options: Any) -> Bound:
    return _grouped(y, x, experts.down, offsets, options)


def _route(results: Any, logits: np.ndarray, top_k: int, **options: Any) -> tuple[None, Bound]:
    """Around the twin's weights, so both sides' errors count, in both parts of a ratio."""
    weights = results[1].astype(float)
    sizes = np.abs(logits.astype(float)).clip(max=-np.log(LEAST_NORMAL))
    largest = np.fmax.reduce(sizes, axis=-1, keepdims=True)
    relative = EXP_ERROR + SPARE + 4 * UNIT * largest + compounded(logits.shape[-1], UNIT)
    return None, Bound(weights, 4 * relative * np.abs(weights) + LEAST_NORMAL)


def _rms_norm(y: np.ndarray, x: np.ndarray, weight: np.ndarray, eps: float = 1e-6) -> Bound:
    return rms_normed(x, weight, eps)


def _add(y: np.ndarray, x: np.ndarray, residual: np.ndarray, factor: float = 1.0) -> Bound:
    return plus(times(known(x), known(F32.type(factor))), known(residual))


def _gate(y: np.ndarray, x: np.ndarray, run: int | None = None) -> Bound:
    gates, ups = np.moveaxis(x.reshape(-1, 2, run or y.shape[-1]), 1, 0)
    return times(silu(known(gates.reshape(y.shape))), known(ups.reshape(y.shape)))


def _split_heads(results: Any, qkv: np.ndarray, heads: int, kv_heads: int, **options: Any) -> Any:
    head_dim = results[0].shape[-1]
    by_head = qkv.reshape(*qkv.shape[:2], heads + 2 * kv_heads, head_dim)
    bounds = []
    for name, x in zip("qk", np.split(by_head, [heads, heads + kv_heads], axis=2), strict=False):
        weight = options.get(f"{name}_norm")
        bound = known(x) if weight is None else rms_normed(x, weight, options.get("eps", 1e-6))
        if "rope" in options:
            positions = options["starts"][:, None, None] + np.arange(qkv.shape[1])[:, None]
            angles = (_looked_up(table, positions) for table in options["rope"])
            half = options.get("rope_dim", head_dim) // 2
            rotate(bound, np.s_[..., :half], np.s_[..., half : 2 * half], *angles)
        bounds.append(bound)
    return *bounds, None


def _looked_up(table: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """NaN for a position outside the table."""
    is_known = (positions >= 0) & (positions < len(table))
    return np.where(is_known[..., None], table[np.where(is_known, positions, 0)], np.nan)


class _Attended:
    """The bounds of an output and of its log-sum-exp, filled in for a few queries at a time."""

    def __init__(
        self,
        results: Any,
        scale: float | None,
        narrow: np.dtype,
        rounds_q: bool = False,
        softcap: float | None = None,
    ) -> None:
        shape = (results[0] if isinstance(results, tuple) else results).shape
        self.output, self.lse = known(np.zeros(shape)), known(np.zeros(shape[:-1]))
        self.bounds = (self.output, self.lse) if isinstance(results, tuple) else self.output
        once, never = (Rounding.of("roundings", count, narrow) for count in (1, 0))
        scale = shape[-1] ** -0.5 if scale is None else scale
        of_query = once if rounds_q else never
        self._softmax = Softmax(scale, narrow, once, of_query, never, EXP_ERROR, softcap)

    def fill(self, at: Any, q: Any, k: Any, v: Any, seen: Any = True, sinks: Any = -np.inf) -> None:
        q, k, v = (each.astype(float) for each in (q, k, v))
        seen = np.broadcast_to(seen, (len(q), len(k)))
        store(self.output, at, Bound(*self._softmax.bound(q, k, v, seen, sinks)))
        store(self.lse, at, Bound(*self._softmax.log_sum_exp(q, k, seen, sinks)))

    def allow_for_codes(self, at: Any, twins: tuple[np.ndarray, np.ndarray]) -> None:
        """A kernel may round rotated queries and scaled values. The worst case of that would hide
        most bugs, so the error of the twin's float32 output and log-sum-exp is the measure."""
        for bound, twin in zip((self.output, self.lse), twins, strict=True):
            errors = np.nan_to_num(np.abs(twin - bound.exact[at]), posinf=0)
            bound.error[at] += _TWIN_ERRORS * errors.max(axis=-1, keepdims=True)


def _merge(results: Any, outputs: np.ndarray, lses: np.ndarray, **options: Any) -> Any:
    attended = _Attended(results, 1.0, F32)
    for i in range(lses.shape[1]):
        logs, at = lses[:, i, None], slice(i, i + 1)
        attended.fill(at, np.ones((1, 1)), logs, outputs[:, i], ~np.isneginf(logs.T))
    return attended.bounds


def _attend(results: Any, q: np.ndarray, pool: kv.Pool, batch: kv.Batch, **options: Any) -> Any:
    """A query sees its request as it is just after its own token."""
    attended = _Attended(results, options.get("scale"), q.dtype, softcap=options.get("softcap"))
    attended.lse.exact[...] = -np.inf
    options |= {"return_lse": True, "dtype": F32}
    twins = attend(q, pool.to("cpu"), batch, **options)
    sinks = options.get("sinks", np.full(q.shape[1], -np.inf)).astype(float)
    group, window = q.shape[1] // pool.kv_heads, options.get("window", 0)
    for request, (first, end) in enumerate(itertools.pairwise(batch.query_starts)):
        places = batch.block_table[[request]], batch.slots[[request]]
        for token in range(first, end):
            step = kv.Batch([0, 1], batch.lengths[[request]] + token + 1 - end, *places)
            if "k" in options:
                pool.write(options["k"][[token]], options["v"][[token]], step)
            k, v = (side[0, -window:] for side in pool.read(step))
            for head in range(pool.kv_heads):
                at = token, slice(head * group, (head + 1) * group)
                attended.fill(at, q[at], k[:, head], v[:, head], sinks=sinks[at[1]])
    if not pool.view(q).store.geometry.format.is_dense:
        attended.allow_for_codes(..., twins)
    return attended.bounds


def _turboquant_attend(results: Any, q: np.ndarray, cache: turboquant.Cache, **options: Any) -> Any:
    """A query sees the cache as it is just after its own token, before later ones compress it."""
    scale = options.get("scale")
    attended = _Attended(results, scale, q.dtype)
    (batch, tokens, heads, _), group = q.shape, q.shape[2] // cache.kv_heads
    counts, held = options.get("counts", np.full(batch, tokens)), cache.decode()
    attended.lse.exact[...] = -np.inf
    for i in range(tokens):
        if "k" in options:
            cache.append(*(options[s][:, i : i + 1] for s in "kv"), counts=(i < counts).astype(int))
            held = cache.decode()
        requests = np.flatnonzero(i < counts)
        for request, first in itertools.product(requests, range(0, heads, group)):
            at = request, i, slice(first, first + group)
            k, v = (side[request, : cache.lengths[request], first // group] for side in held)
            attended.fill(at, q[at], k, v)
        if not cache.layout.format.is_dense:
            twins = turboquant.attend(q[:, i, None], cache, scale=scale, return_lse=True, dtype=F32)
            attended.allow_for_codes((requests, i), tuple(twin[requests, 0] for twin in twins))
    return attended.bounds


def _rows_of(selection: Any, query: tuple[int, ...]) -> np.ndarray:
    places = places_of(selection, query)
    codes, rope, scales = selection[:3]
    return read_rows(codes, rope, scales, places, places >= 0)[places >= 0]


def _fp8kv_attend(results: Any, q: np.ndarray, *selections: Any, **options: Any) -> Any:
    attended = _Attended(results, options.get("scale"), BF16, rounds_q=q.dtype != BF16)
    sinks = np.asarray(options.get("sinks", -np.inf), float)
    for query in np.ndindex(*q.shape[:-2]):
        rows = np.concatenate([_rows_of(selection, query) for selection in selections])
        attended.fill(query, q[query], rows, rows, sinks=sinks)
    if "inverse_rope" in options:
        *tables, positions = options["inverse_rope"]
        cos, sin = (_looked_up(table, positions)[..., None, :] for table in tables)
        first = selections[0].codes.shape[-1]
        rotate(attended.output, np.s_[..., first::2], np.s_[..., first + 1 :: 2], cos, -sin)
    return attended.bounds


BOUNDS: dict[str, Callable[..., Any]] = {
    "gemm.linear": _linear,
    "moe.forward": _forward,
    "moe.grouped_up": _grouped_up,
    "moe.grouped_down": _grouped_down,
    "moe.route": _route,
    "attention.attend": _attend,
    "turboquant.attend": _turboquant_attend,
    "turboquant.merge": _merge,
    "fp8kv.attend": _fp8kv_attend,
    "decode.rms_norm": _rms_norm,
    "decode.add": _add,
    "decode.gate": _gate,
    "decode.split_heads": _split_heads,
}

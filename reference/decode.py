"""The stages of a decoder between its products and its attention, as in kernels/decode."""

from typing import Any

import numpy as np

from .attention.softmax import sum_across
from .elementary import LOG2_E, exp2_of_negative, silu
from .floats import F32, padded, round_to
from .gpu import ceil_div, next_power_of_two, round_up
from .seeds import splitmix64
from .slabs import in_slabs

NORM_PIECE = 8
NO_TOKEN = -1
"""What `sample` gives for a row that has no logit above minus infinity, or has a bad setting."""
MAX_TOP_K = 1 << 31

_LARGEST_TEMPERATURE = float(np.finfo(F32).max)


def norm_warps(width: int) -> int:
    return min(next_power_of_two(ceil_div(width, 32 * NORM_PIECE)), 16)


def _in_rounds(values: np.ndarray, sharers: int) -> np.ndarray:
    """The sum over the last axis, if so many threads take its items in turn."""
    values = padded(values, round_up(values.shape[-1], sharers))
    rounds = values.reshape(*values.shape[:-1], values.shape[-1] // sharers, sharers)
    return sum_across(np.add.accumulate(rounds, axis=-2)[..., -1, :])


def _normed(x: np.ndarray, squares: np.ndarray, weight: np.ndarray, eps: float) -> np.ndarray:
    factor = 1 / np.sqrt(squares / np.float32(x.shape[-1]) + np.float32(eps))
    return x * factor[..., None] * weight.astype(F32)


@np.errstate(all="ignore")
def rms_norm(x: np.ndarray, weight: np.ndarray, *, eps: float = 1e-6) -> np.ndarray:
    width, pieces = x.shape[-1], ceil_div(x.shape[-1], NORM_PIECE)

    def of(rows: np.ndarray) -> np.ndarray:
        values = rows.astype(F32)
        squares = padded(values * values, pieces * NORM_PIECE)
        by_piece = squares.reshape(*rows.shape[:-1], pieces, NORM_PIECE)
        total = _in_rounds(sum_across(by_piece), 32 * norm_warps(width))
        return round_to(_normed(values, total, weight, eps), x.dtype)

    return in_slabs(of, x.shape[:-1], width, x)


@np.errstate(all="ignore")
def split_heads(
    qkv: np.ndarray,
    heads: int,
    kv_heads: int,
    *,
    rope: tuple[np.ndarray, np.ndarray] | None = None,
    starts: np.ndarray | None = None,
    q_norm: np.ndarray | None = None,
    k_norm: np.ndarray | None = None,
    eps: float = 1e-6,
    rope_dim: int | None = None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    (batch, tokens, width), count = qkv.shape, heads + 2 * kv_heads
    head_dim = width // count
    half, turning = ceil_div(head_dim, 2), ceil_div(rope_dim or head_dim, 2)
    # A lane's pairs of dimensions: those that turn together, and then the others.
    lows = np.r_[:turning, 2 * turning : half + turning]
    highs = np.r_[turning : 2 * turning, half + turning : 2 * half]

    def of(rows: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, ...]:
        x = rows.astype(F32).reshape(*positions.shape, count, head_dim)
        q, k, v = np.split(x, [heads, heads + kv_heads], axis=-2)
        for part, weight in (q, q_norm), (k, k_norm):
            if weight is not None:
                squares = padded(part * part, 2 * half)
                total = _in_rounds(squares[..., lows] + squares[..., highs], 32)
                part[...] = _normed(part, total, weight, eps)
        if rope is not None and starts is not None:
            is_known = (positions >= 0) & (positions < len(rope[0]))
            cos, sin = np.full((2, *positions.shape, 1, turning), np.nan, F32)
            cos[is_known], sin[is_known] = (table[positions[is_known], None] for table in rope)
            low, high = np.split(x[..., : heads + kv_heads, : 2 * turning], 2, axis=-1)
            low[...], high[...] = low * cos - high * sin, high * cos + low * sin
        return tuple(round_to(part, qkv.dtype) for part in (q, k, v))

    firsts = np.zeros(batch, np.int64) if starts is None else starts.astype(np.int64)
    return in_slabs(of, (batch, tokens), width, qkv, firsts[:, None] + np.arange(tokens))


@np.errstate(all="ignore")
def add(x: np.ndarray, residual: np.ndarray, *, factor: float = 1.0) -> np.ndarray:
    def of(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
        return round_to(rows.astype(F32) * np.float32(factor) + others.astype(F32), x.dtype)

    return in_slabs(of, x.shape[:-1], x.shape[-1], x, residual)


@np.errstate(all="ignore")
def gate(x: np.ndarray, *, run: int | None = None) -> np.ndarray:
    width = x.shape[-1] // 2
    size = run or max(width, 1)

    def of(rows: np.ndarray) -> np.ndarray:
        runs = rows.astype(F32).reshape(*rows.shape[:-1], width // size, 2, size)
        gates, ups = runs[..., 0, :], runs[..., 1, :]
        return round_to(silu(gates) * ups, x.dtype).reshape(*rows.shape[:-1], width)

    return in_slabs(of, x.shape[:-1], x.shape[-1], x)


@np.errstate(all="ignore")
def embed(ids: np.ndarray, table: np.ndarray, *, factor: float = 1.0) -> np.ndarray:
    def of(some: np.ndarray) -> np.ndarray:
        rows = np.zeros((*some.shape, table.shape[1]), F32)
        is_known = (some >= 0) & (some < len(table))
        rows[some >= len(table)] = np.nan
        rows[is_known] = table[some[is_known]].astype(F32) * np.float32(factor)
        return round_to(rows, table.dtype)

    return in_slabs(of, ids.shape, table.shape[1], ids)


def sampling_numbers(temperature: float, top_p: float) -> tuple[np.float32, int]:
    """The kernel's factor and its top p. A temperature too low for float32 takes the best."""
    factor = np.float32(0) if temperature < 1e-30 else LOG2_E / np.float32(temperature)
    return factor, 0 if top_p == 1 else max(int(top_p * 2**64), 1)


def _mixed(state: int) -> int:
    return next(splitmix64(state))


def _of_row(setting: Any, row: tuple[int, ...]) -> Any:
    """As a Python number, which holds a float32 exactly."""
    if not isinstance(setting, np.ndarray):
        return setting
    return setting.item() if setting.size == 1 else setting[row].item()


def _are_valid(temperature: float, top_k: int, top_p: float, seed: int) -> bool:
    is_drawable = 0 <= temperature <= _LARGEST_TEMPERATURE and seed >= 0
    return is_drawable and 0 <= top_k <= MAX_TOP_K and 0 < top_p <= 1


@np.errstate(all="ignore")
def sample(
    logits: np.ndarray,
    *,
    temperature: float | np.ndarray = 0.0,
    top_k: int | np.ndarray = 0,
    top_p: float | np.ndarray = 1.0,
    seed: int | np.ndarray = 0,
    positions: np.ndarray | None = None,
) -> np.ndarray:
    ids = np.full(logits.shape[:-1], NO_TOKEN, np.int32)
    has_own_seeds = isinstance(seed, np.ndarray) and seed.size > 1
    for number, row in enumerate(np.ndindex(ids.shape)):
        settings = [_of_row(each, row) for each in (temperature, top_k, top_p, seed)]
        position = 0 if positions is None else int(positions[row]) & 0xFFFFFFFF
        # A row with a seed of its own draws as it would alone, where its number is 0.
        counter = (0 if has_own_seeds else number) << 32 | position
        if _are_valid(*settings):
            ids[row] = _choose(logits[row].astype(F32), counter, *settings)
    return ids


def _choose(
    values: np.ndarray, counter: int, temperature: float, top_k: int, top_p: float, seed: int
) -> int:
    top = np.fmax.reduce(values)
    if not top > -np.inf:
        return NO_TOKEN
    best, (factor, share) = int((values == top).argmax()), sampling_numbers(temperature, top_p)
    if not factor or top == np.inf:
        return best
    weights = np.nan_to_num(exp2_of_negative((values - values[best]) * factor) * 2.0**40)
    weights, order = weights.astype(np.int64), np.argsort(-values)
    if 0 < top_k < len(values):
        weights[values < values[order[top_k - 1]]] = 0
    if share:
        goal = (int(weights.sum()) * share >> 64) + 1
        weights[values < values[order[np.searchsorted(weights[order].cumsum(), goal)]]] = 0
    draw = _mixed(_mixed(seed) + counter)
    return int(np.searchsorted(weights.cumsum(), int(weights.sum()) * draw >> 64, "right"))

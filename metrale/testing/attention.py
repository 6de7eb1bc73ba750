"""How far from float64 a correct attention can be, in whatever order it sums."""

import itertools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from ..attention.output import checked_scale
from ..common import arrays
from ..reference.gpu import ceil_div
from ..reference.slabs import slabs
from .operands import host_array, host_floats
from .roundings import (
    EXP_ERROR,
    LEAST_NORMAL,
    ROWS_AT_ONCE,
    SPARE,
    STEP,
    TERM_UNIT,
    UNIT,
    Rounding,
    aligned_sizes,
    compounded,
    narrow_type,
    summing_error,
)
from .within import Bound


@np.errstate(all="ignore")
def attention_bound(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool = False,
    mask: Any = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Any = None,
    probability_roundings: int = 1,
    query_roundings: int = 0,
    score_roundings: int = 0,
    rounded_to: DTypeLike | None = None,
    exp_error: float = EXP_ERROR,
) -> Bound:
    """For softmax(scale * q @ k.T) @ v, each [batch, tokens, heads, head_dim].

    Head h reads KV head h // (heads // kv_heads). A query that sees nothing gives zeros.

    causal: the queries are the last tokens, and each sees those up to its own.
    mask: bool, true where a query sees a token. It broadcasts to [batch, heads, queries, tokens].
    softcap: a score becomes softcap * tanh(score / softcap).
    sinks: [heads], a further score for each head that has no value, and is not scaled or capped.
    probability_roundings: how often each probability, value or split's output is rounded.
    query_roundings, score_roundings: the same for q or k, and for the scores.
    rounded_to: the type of those roundings; q's by default.
    exp_error: the relative error of one exponential.
    """
    name = "testing.attention_bound"
    q, k, v = (
        host_floats(f"{name}: {n}", each, 4) for n, each in zip("qkv", (q, k, v), strict=True)
    )
    arrays.require_shape(f"{name}: q", q.shape, q.shape[-4:])
    (batch, queries, heads, head_dim), (tokens, kv_heads) = q.shape, k.shape[1:3]
    arrays.require_shape(f"{name}: k", k.shape, (batch, tokens, kv_heads, head_dim))
    arrays.require_shape(f"{name}: v", v.shape, (batch, tokens, kv_heads, v.shape[-1]))
    if not kv_heads or heads % kv_heads:
        raise ValueError(f"{name}: q has {heads} heads; it needs a multiple of k's {kv_heads}")
    visible = _checked_mask(f"{name}: mask", mask, (batch, heads, queries, tokens))
    sinks = np.full(heads, -np.inf) if sinks is None else host_floats(f"{name}: sinks", sinks, 1)
    arrays.require_shape(f"{name}: sinks", sinks.shape, (heads,))
    if not 0 <= arrays.real(f"{name}: exp_error", exp_error) < 1:
        raise ValueError(f"{name}: exp_error is {exp_error}; it must be from 0 to below 1")
    narrow = narrow_type(name, rounded_to, q.dtype)
    softmax = Softmax(
        checked_scale(name, scale, head_dim),
        narrow,
        Rounding.of(f"{name}: probability_roundings", probability_roundings, narrow),
        Rounding.of(f"{name}: query_roundings", query_roundings, narrow),
        Rounding.of(f"{name}: score_roundings", score_roundings, narrow),
        exp_error,
        None if softcap is None else arrays.positive(f"{name}: softcap", softcap),
    )

    exact, error = np.empty((2, batch, queries, heads, v.shape[-1]))
    for request, head in itertools.product(range(batch), range(heads)):
        keys, values = (x[request, :, head // (heads // kv_heads)].astype(float) for x in (k, v))
        for rows in slabs(queries, most=ROWS_AT_ONCE):
            seen, at = visible[request, head, rows], (request, rows, head)
            if causal:
                seen = seen & np.tri(len(seen), tokens, tokens - queries + rows.start, bool)
            operands = q[at].astype(float), keys, values, seen, float(sinks[head])
            exact[at], error[at] = softmax.bound(*operands)
    return Bound(exact, error)


def _checked_mask(name: str, mask: object, shape: tuple[int, ...]) -> np.ndarray:
    found = arrays.array(name, host_array(name, True if mask is None else mask), (np.dtype(bool),))
    try:
        return np.broadcast_to(found, shape)
    except ValueError:
        raise ValueError(f"{name} has shape {found.shape}; it must broadcast to {shape}") from None


class Softmax(NamedTuple):
    scale: float
    narrow: np.dtype
    of_probability: Rounding
    of_query: Rounding
    of_score: Rounding
    exp_error: float
    softcap: float | None = None

    def bound(
        self, q: np.ndarray, k: np.ndarray, v: np.ndarray, seen: np.ndarray, sink: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        """For some queries of one KV head. `sink` is one number, or one for each query."""
        scores, drift = self._scores(q, k, seen, sink)
        top = scores.max(axis=1, keepdims=True)
        scores -= np.where(top == -np.inf, 0, top)
        total = np.exp(scores).sum(axis=1, keepdims=True).clip(1)  # seeing none gives zeros
        weights, highest, lowest = (np.exp(scores + off) / total for off in (0, drift, -drift))
        is_broken = ~np.isfinite(v)
        v = np.where(is_broken, 0, v)  # what a query does not see must not reach it
        exact, sizes = weights[:, :-1] @ v, aligned_sizes(v, self.narrow)

        # A weight that moves changes the numerator by its value, and the denominator by one.
        moved = highest - weights
        moved[:, :-1] += seen * (self.of_probability(highest[:, :-1]) + LEAST_NORMAL)
        lost = moved[:, :-1] @ sizes + moved.sum(axis=1, keepdims=True) * np.abs(exact)

        # The sums of the numerator and of the denominator, which are rescaled as they go.
        terms = len(k) + ceil_div(len(k), STEP)
        spread = (weights + moved)[:, :-1] @ sizes
        lost += summing_error(terms, np.abs(exact) + lost, spread, TERM_UNIT)
        in_total = compounded(terms, TERM_UNIT) + SPARE
        lost += in_total * (1 + moved.sum(axis=1, keepdims=True)) * np.abs(exact)
        least_total = lowest.sum(axis=1, keepdims=True)
        least_total *= 1 - self.of_probability.relative - in_total
        least_total -= seen.sum(axis=1, keepdims=True) * self.of_probability.absolute
        error = np.where(lost == 0, 0, lost / least_total.clip(0))
        if is_broken.any():
            exact[seen.astype(float) @ is_broken > 0] = np.nan
        return exact, error

    def log_sum_exp(
        self, q: np.ndarray, k: np.ndarray, seen: np.ndarray, sink: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        scores, drift = self._scores(q, k, seen, sink)
        exact, highest = (np.logaddexp.reduce(scores + off, axis=1) for off in (0, drift))
        in_total = self.of_probability.relative + compounded(2 * len(k), UNIT) + EXP_ERROR + SPARE
        # By convexity, it can fall no further than it can rise.
        return exact, highest - exact + in_total + SPARE * np.abs(exact)

    def _scores(
        self, q: np.ndarray, k: np.ndarray, seen: np.ndarray, sink: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        """The scores with the sink last, and the most that each weight's logarithm is off."""
        scores, gain = self.scale * (q @ k.T), abs(self.scale)
        sizes = gain * (aligned_sizes(q, self.narrow) @ aligned_sizes(k, self.narrow).T)
        # A subnormal's rounding may come before the scale or after it.
        drift = self.of_query.relative * sizes
        drift += self.of_query.absolute * max(gain, 1) * np.abs(k).sum(axis=1)
        drift += summing_error(q.shape[1], np.abs(scores) + drift, sizes + drift, TERM_UNIT)
        if self.softcap:  # its slope is at most 1, and it may be made from an exponential
            scores = self.softcap * np.tanh(scores / self.softcap)
            drift = np.minimum(drift, 2 * self.softcap) + self.softcap * (self.exp_error + SPARE)
        drift += self.of_score(np.abs(scores) + drift)
        scores = np.column_stack([np.where(seen, scores, -np.inf), np.full(len(q), sink)])
        drift = np.column_stack([np.where(scores[:, :-1] > -np.inf, drift, 0), np.zeros(len(q))])
        largest = np.abs(scores).max(axis=1, keepdims=True, where=scores > -np.inf, initial=0)
        # A weight's own exponential, one for each rescaling, and two for joining splits.
        exponentials = 3 + ceil_div(len(k), STEP)
        return scores, drift + 2 * SPARE * largest - exponentials * np.log1p(-self.exp_error)

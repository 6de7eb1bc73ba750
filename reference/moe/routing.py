"""Choosing each token's experts, and sorting the choices by expert."""

from typing import Any, NamedTuple

import numpy as np

from ..elementary import exp, sigmoid, softplus
from ..floats import F32, round_to
from ..gpu import round_up
from ..slabs import in_slabs

SCORINGS = ("softmax", "sigmoid", "sqrt-softplus")

_LANES = 32


class Sorted(NamedTuple):
    """Slots in the order of their experts; those without one come last. All arrays are int32."""

    offsets: Any
    """[experts + 1]: expert e has the sorted rows from offsets[e] up to offsets[e + 1]."""
    token_ids: Any
    """[slots]: the token of each sorted row."""
    rows: Any
    """Shaped like the ids: the sorted row of each slot."""


def local_experts(expert_ids: np.ndarray, experts: int, first_id: int) -> np.ndarray:
    """Each slot's index among the local experts, or `experts` if it is none of them."""
    ids = expert_ids.astype(np.int64)
    return np.where((ids >= first_id) & (ids < first_id + experts), ids - first_id, experts)


def sort(expert_ids: np.ndarray, experts: int, *, first_id: int = 0) -> Sorted:
    keys = local_experts(expert_ids, experts, first_id).reshape(-1)
    order = np.argsort(keys, kind="stable")
    rows = np.empty(len(keys), np.int32)
    rows[order] = np.arange(len(keys))
    offsets = np.searchsorted(keys[order], np.arange(experts + 1))
    token_ids = order // max(1, expert_ids.shape[-1])
    return Sorted(
        offsets.astype(np.int32), token_ids.astype(np.int32), rows.reshape(expert_ids.shape)
    )


@np.errstate(all="ignore")
def route(
    logits: np.ndarray,
    top_k: int,
    *,
    scoring: str = "softmax",
    bias: np.ndarray | None = None,
    groups: int = 1,
    kept_groups: int | None = None,
    normalize: bool = True,
    scale: float = 1.0,
) -> tuple[np.ndarray, np.ndarray]:
    def of(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scores = _scores(rows.astype(F32), scoring)
        biased = np.fmax(scores if bias is None else scores + bias.astype(F32), -np.inf)
        if kept_groups is not None and kept_groups < groups:
            biased = _within_best_groups(biased, groups, kept_groups)
        expert_ids = _best(biased, top_k)
        weights = np.take_along_axis(scores, expert_ids, axis=-1)
        if normalize:
            weights = weights / (np.add.accumulate(weights, axis=-1)[..., -1:] + np.float32(1e-20))
        return expert_ids.astype(np.int32), round_to(weights * np.float32(scale), F32)

    return in_slabs(of, logits.shape[:-1], logits.shape[-1], logits)


def _scores(logits: np.ndarray, scoring: str) -> np.ndarray:
    if scoring == "sigmoid":
        return sigmoid(logits)
    if scoring == "sqrt-softplus":
        return np.sqrt(softplus(logits))
    powers = exp(logits - np.fmax.reduce(logits, axis=-1, keepdims=True, initial=-np.inf))
    return powers / _sum_as_a_warp(powers)


def _sum_as_a_warp(values: np.ndarray) -> np.ndarray:
    """Each lane adds every 32nd value, and then the lanes are folded in half, again and again."""
    *tokens, count = values.shape
    padded = np.zeros((*tokens, round_up(count, _LANES) // _LANES, _LANES), F32)
    padded.reshape(*tokens, round_up(count, _LANES))[..., :count] = values
    lanes = np.add.accumulate(padded, axis=-2)[..., -1, :]
    while (half := lanes.shape[-1] // 2) > 0:
        lanes = lanes[..., :half] + lanes[..., half:]
    return lanes


def _best(scores: np.ndarray, count: int) -> np.ndarray:
    """The lower index wins a tie, and NaN comes last."""
    return np.argsort(-scores, axis=-1, kind="stable")[..., :count]


def _within_best_groups(scores: np.ndarray, groups: int, kept: int) -> np.ndarray:
    """A group counts as the sum of its two best. The experts of the other groups become NaN."""
    grouped = scores.reshape(*scores.shape[:-1], groups, scores.shape[-1] // groups)
    group_scores = np.fmax(np.sort(grouped, axis=-1)[..., -2:].sum(axis=-1), -np.inf)
    is_kept = np.zeros(group_scores.shape, bool)
    np.put_along_axis(is_kept, _best(group_scores, kept), True, axis=-1)
    return np.where(is_kept[..., None], grouped, np.nan).reshape(scores.shape)

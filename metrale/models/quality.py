"""How far the formats move a model's predictions."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from .decoder import Ids, Model

_ROWS_AT_ONCE = 64


class Quality(NamedTuple):
    perplexity: float
    kl: float
    """The mean from the first model's predictions, in nats."""
    same_best: float
    """The share of the tokens for which the first model's best prediction is this one's."""


def compare(
    models: Mapping[str, Model], ids: Ids, on_tokens: Callable[[int], object] = lambda _: None
) -> dict[str, Quality]:
    """Each model's predictions of ids[1:], which is not empty. `on_tokens` follows them."""
    targets, done = np.asarray(ids[1:]), 0
    chunks = {name: model.logits_in_chunks(ids[:-1]) for name, model in models.items()}
    sums = {name: np.zeros(3) for name in models}
    while done < len(targets):
        first = None
        for name, source in chunks.items():
            logits = next(source)
            first = logits if first is None else first
            for start in range(0, len(logits), _ROWS_AT_ONCE):
                rows = slice(start, start + _ROWS_AT_ONCE)
                sums[name] += _sums(first[rows], logits[rows], targets[done:][: len(logits)][rows])
            on_tokens(len(logits))
        done += len(logits)
    means = {name: total / done for name, total in sums.items()}
    return {name: Quality(float(np.exp(m[0])), *m[1:].tolist()) for name, m in means.items()}


def _sums(first: np.ndarray, logits: np.ndarray, targets: np.ndarray) -> list[float]:
    expected, actual = _log_softmax(first), _log_softmax(logits)
    return [
        -actual[np.arange(len(targets)), targets].sum(),
        (np.exp(expected) * (expected - actual)).sum(),
        (first.argmax(axis=1) == logits.argmax(axis=1)).sum(),
    ]


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))

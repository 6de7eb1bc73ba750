"""How far the formats move a model's predictions."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Self

import numpy as np

from ..reference.slabs import slabs
from .decoder import Ids, Model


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
            own = _Predictions.of(logits)
            first = own if first is None else first
            sums[name] += own.sums(first, targets[done:][: len(logits)])
            on_tokens(len(logits))
        done += len(logits)
    means = {name: total / done for name, total in sums.items()}
    return {name: Quality(float(np.exp(m[0])), *m[1:].tolist()) for name, m in means.items()}


class _Predictions(NamedTuple):
    logits: np.ndarray
    best: np.ndarray
    log_totals: np.ndarray
    """Of each row's exponentials."""

    @classmethod
    def of(cls, logits: np.ndarray) -> Self:
        tops, totals = logits.max(axis=1, keepdims=True), np.empty(len(logits))
        for rows in slabs(*logits.shape):
            totals[rows] = np.exp(logits[rows] - tops[rows]).sum(axis=1, dtype=float)
        return cls(logits, logits.argmax(axis=1), tops[:, 0] + np.log(totals))

    def sums(self, first: Self, targets: np.ndarray) -> list[float]:
        """Of the targets' surprisals, the KLs from `first`, and the agreements with it."""
        kl = (self.log_totals - first.log_totals).sum()
        for rows in slabs(*self.logits.shape):
            shares = np.exp(first.logits[rows] - first.log_totals[rows, None].astype(np.float32))
            kl += np.sum(shares * (first.logits[rows] - self.logits[rows]), dtype=float)
        surprisals = self.log_totals - self.logits[np.arange(len(targets)), targets]
        return [surprisals.sum(), kl, (first.best == self.best).sum()]

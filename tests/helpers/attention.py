"""Causal attention in float64."""

import numpy as np

from helpers import as_float64


def float64_attention(q, k, v, *, window=None, softcap=None, sinks=None, scale=None):
    """Of one request. The queries [tokens, heads, head_dim] are those of its last tokens."""
    q, k, v = map(as_float64, (q, k, v))
    k, v = (side.repeat(q.shape[1] // side.shape[1], axis=1) for side in (k, v))
    scores = np.einsum("qhd,thd->qht", q, k, optimize=True)
    scores *= q.shape[-1] ** -0.5 if scale is None else scale
    if softcap is not None:
        scores = softcap * np.tanh(scores / softcap)
    ages = np.arange(len(k) - len(q), len(k))[:, None, None] - np.arange(len(k))
    scores = np.where((ages >= 0) & (ages < (window or len(k))), scores, -np.inf)
    lse = np.logaddexp.reduce(scores, axis=-1)
    if sinks is not None:
        lse = np.logaddexp(lse, as_float64(sinks))
    return np.einsum("qht,thd->qhd", np.exp(scores - lse[..., None]), v, optimize=True), lse

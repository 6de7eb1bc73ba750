"""y[t] = the sum over t's slots of weight * down(activation(gate(x[t])) * up(x[t])).

Each projection's sum is one chain of tensor-core steps, since the experts fill the GPU among them.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from .. import nvfp4
from ..elementary import silu
from ..floats import F32, fma, round_to
from ..formats.weights import format_of
from ..gemm.twin import products_at_once, quantized_if_asked, result_dtype, scaled_sums
from ..gpu import H100, Gpu
from ..slabs import in_slabs, slabs
from .routing import sort
from .sizes import Sizes

ACTIVATIONS = ("relu2", "silu")


@dataclass(frozen=True, eq=False)
class Experts:
    """Lists of quantised tensors or arrays: gate and up are [I, H], and down is [H, I]."""

    up: Sequence[Any]
    down: Sequence[Any]
    gate: Sequence[Any] | None = None
    activation: str = ""
    """By default "silu" with a gate, and "relu2" without."""
    clamp: float | None = None
    first_id: int = 0
    layer_size: int | None = None

    def __post_init__(self) -> None:
        if not self.activation:
            object.__setattr__(self, "activation", "relu2" if self.gate is None else "silu")

    @property
    def sizes(self) -> Sizes:
        intermediate, hidden = self.up[0].shape
        is_gated, weights = self.gate is not None, format_of(self.up[0])
        return Sizes(len(self.up), hidden, intermediate, is_gated, weights, self.layer_size)


@np.errstate(all="ignore")
def forward(
    x: Any,
    experts: Experts,
    expert_ids: np.ndarray,
    weights: np.ndarray,
    *,
    x_recipe: str | None = None,
    x_amax: ArrayLike | None = None,
    x_global_scale: ArrayLike | None = None,
    intermediate_recipe: str | None = None,
    intermediate_amax: ArrayLike | None = None,
    intermediate_global_scale: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    gpu: Gpu = H100,
) -> np.ndarray:
    """The bytes that `metrale.moe.forward` gives on `gpu`."""
    sizes, top_k, dtype = experts.sizes, expert_ids.shape[-1], result_dtype(x, dtype)
    if expert_ids.size == 0:
        return np.zeros(x.shape, dtype)
    x, experts = quantized_if_asked(x, x_recipe, x_amax, x_global_scale), _padded(experts)
    expert_ids, weights = expert_ids.reshape(-1, top_k), weights.reshape(-1, top_k).astype(F32)
    y = np.empty((len(expert_ids), sizes.hidden), dtype)
    for slab in slabs(len(y), most=sizes.slab_tokens(len(y), top_k)):
        offsets, token_ids, rows = sort(expert_ids[slab], sizes.experts, first_id=experts.first_id)
        tokens = slab.start + token_ids
        middle = _intermediate(x, tokens, experts, offsets, dtype, gpu)
        middle = quantized_if_asked(
            middle, intermediate_recipe, intermediate_amax, intermediate_global_scale
        )
        results = _project(middle, np.arange(len(tokens)), experts.down, offsets, dtype, gpu)
        add_slots = partial(_weighted_sum, results[: offsets[-1]], dtype)
        y[slab] = in_slabs(add_slots, rows.shape[:1], sizes.hidden, rows, weights[slab])
    return y.reshape(x.shape)


@np.errstate(all="ignore")
def grouped_up(
    x: Any,
    experts: Experts,
    offsets: np.ndarray,
    *,
    token_ids: np.ndarray | None = None,
    x_recipe: str | None = None,
    x_amax: ArrayLike | None = None,
    x_global_scale: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    gpu: Gpu = H100,
) -> tuple[np.ndarray | None, np.ndarray]:
    tokens = np.arange(x.shape[0]) if token_ids is None else token_ids
    dtype = result_dtype(x, dtype)
    x = quantized_if_asked(x, x_recipe, x_amax, x_global_scale)
    gate, up = (_project(x, tokens, ws, offsets, dtype, gpu) for ws in (experts.gate, experts.up))
    return None if gate is None else round_to(gate, dtype), round_to(up, dtype)


@np.errstate(all="ignore")
def grouped_down(
    x: Any,
    experts: Experts,
    offsets: np.ndarray,
    *,
    x_recipe: str | None = None,
    x_amax: ArrayLike | None = None,
    x_global_scale: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    gpu: Gpu = H100,
) -> np.ndarray:
    dtype = result_dtype(x, dtype)
    x = quantized_if_asked(x, x_recipe, x_amax, x_global_scale)
    return round_to(_project(x, np.arange(x.shape[0]), experts.down, offsets, dtype, gpu), dtype)


def _padded(experts: Experts) -> Experts:
    """As on the GPU. It shows only where x is infinite: the padding's results are then NaN."""
    extra = experts.sizes.padded_intermediate - experts.sizes.intermediate
    if not extra:
        return experts
    return replace(
        experts,
        up=[np.pad(w, ((0, extra), (0, 0))) for w in experts.up],
        gate=experts.gate and [np.pad(w, ((0, extra), (0, 0))) for w in experts.gate],
        down=[np.pad(w, ((0, 0), (0, extra))) for w in experts.down],
    )


def _project(
    x: Any,
    tokens: np.ndarray,
    matrices: Sequence[Any] | None,
    offsets: np.ndarray,
    dtype: np.dtype,
    gpu: Gpu,
) -> Any:
    """float32 results by sorted row. A row without an expert is zeros."""
    if matrices is None:
        return None
    n, known_tokens = matrices[0].shape[0], int(np.prod(x.shape[:-1]))
    results = np.zeros((len(tokens), n), F32)
    is_known = (tokens >= 0) & (tokens < known_tokens)
    sums = partial(scaled_sums, chains=1, outputs=np.arange(n), dtype=dtype, gpu=gpu)
    by_count = defaultdict(list)
    for w, (first, end) in zip(matrices, pairwise(offsets), strict=True):
        rows = np.arange(first, end)
        if len(known := rows[is_known[rows]]):
            by_count[len(known)].append((w, known))
        if len(unknown := rows[~is_known[rows]]) and known_tokens:
            results[unknown] = sums(_zeros_like_a_token(x), [w], tokens=np.zeros((1, 1), int))[0]
    for count, products in by_count.items():
        for slab in slabs(len(products), most=products_at_once(count, n)):
            ws, own_rows = zip(*products[slab], strict=True)
            rows = np.array(own_rows)
            results[rows] = sums(x, ws, tokens=tokens[rows])
    return results


def _zeros_like_a_token(x: Any) -> Any:
    k = x.shape[-1]
    if isinstance(x, np.ndarray):
        return np.zeros((1, k), x.dtype)
    codes, scales = (np.zeros((1, k // size), np.uint8) for size in (2, nvfp4.BLOCK))
    return nvfp4.Tensor(codes, scales, x.global_scale, x.divides)


def _weighted_sum(
    results: np.ndarray, dtype: np.dtype, rows: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Of each token's rows [tokens, top_k]. A row beyond the results has no expert."""
    total = np.zeros((len(rows), results.shape[1]), F32)
    for slot_rows, weight in zip(rows.T, weights.T, strict=True):
        used = slot_rows < len(results)
        total[used] = fma(weight[used, None], results[slot_rows[used]], total[used])
    return round_to(total, dtype)


def _intermediate(
    x: Any,
    tokens: np.ndarray,
    experts: Experts,
    offsets: np.ndarray,
    dtype: np.dtype,
    gpu: Gpu,
) -> Any:
    def of(up: np.ndarray, gate: np.ndarray | None = None) -> np.ndarray:
        return round_to(_activate(gate, up, experts), dtype)

    projections = (ws for ws in (experts.up, experts.gate) if ws is not None)
    sums = [_project(x, tokens, ws, offsets, dtype, gpu) for ws in projections]
    return in_slabs(of, tokens.shape, experts.sizes.intermediate, *sums)


def _activate(gate: np.ndarray | None, up: np.ndarray, experts: Experts) -> np.ndarray:
    clamp = np.float32(np.inf if experts.clamp is None else experts.clamp)
    z = np.minimum(up if gate is None else gate, clamp)
    activated = silu(z) if experts.activation == "silu" else np.square(np.maximum(z, 0))
    return activated if gate is None else activated * up.clip(-clamp, clamp)

"""The two halves of a decoder's layer. On a GPU each is a chain of dependent launches.

A kernel's boundary costs 0.5 us on an H100, or 1 while memory is busy, and a small kernel 0.7 more.
The norm inside a product costs 0.5. So stages share a kernel wherever no block needs another's
result, with the same bytes. For one token and a plain cache, a layer is then six launches: QKV with
its norm, RoPE and append; attention; its merge; the output projection; gate and up; and down.
"""

import copy
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from .. import kv, turboquant
from ..attention import forward
from ..attention.inputs import Options, checked_options
from ..attention.output import Wanted
from ..common import arrays
from ..common.arrays import FLOATS, Array, Device
from ..formats.weights import Weight, format_of
from ..gemm import fused
from ..gemm.fused import RUN
from ..kv import checks as kv_checks
from ..kv.pool import checked_batch
from ..kv.view import NewTokens, Requests, View
from ..reference.attention.mask import CAUSAL
from ..reference.floats import BF16, F32
from . import checks
from .heads import MAX_HEADS, Heads, checked_rope, checked_rope_dim
from .projections import Norm, Projection, matrix, moved, vector
from .stages import add


class _Block:
    """A norm, a fused projection that widens, and one that leads back to the residual."""

    def __init__(
        self, norm: Array, first: Projection, last: Projection, eps: float, factor: float
    ) -> None:
        name = f"decode.{type(self).__name__}"
        self.hidden = first.weight.shape[1]
        self.eps = checks.epsilon(name, eps)
        self.factor = arrays.real(f"{name}: factor", factor)
        norm = arrays.array(f"{name}: norm", norm, FLOATS)
        self._vectors = {"norm": vector(f"{name}: norm", norm, self.hidden)}
        self._first, self._last = first, last
        self._device: Device = None

    @property
    def device(self) -> str:
        return arrays.device_name(self._device)

    @property
    def nbytes(self) -> int:
        vectors = sum(each.nbytes for each in self._vectors.values() if each is not None)
        return self._first.nbytes + self._last.nbytes + vectors

    @property
    def weights(self) -> tuple[Weight, Weight]:
        """The two fused matrices, in the order that they are used, with their rows as stored."""
        return self._first.weight, self._last.weight

    def to(self, device: str) -> Self:
        block = copy.copy(self)
        block._device = site = arrays.parse_device(f"decode.{type(self).__name__}: device", device)
        block._vectors = {name: moved(each, site) for name, each in self._vectors.items()}
        block._first, block._last = self._first.to(site), self._last.to(site)
        return block

    def _checked(
        self, operation: str, x: Array, residual: Array | bool, out: Array
    ) -> tuple[Array, Array, Array]:
        x, device = checks.rows(f"{operation}: x", x)
        arrays.require_device(f"{operation}: x", device, self._device)
        arrays.require_shape(f"{operation}: x", x.shape, (*x.shape[:-1], self.hidden))
        for weight in self.weights:
            if not (own := format_of(weight)).accepts(x.dtype):
                raise TypeError(
                    f"{operation}: x has dtype {x.dtype}, but the weights are {own.name}"
                )
        if residual is None or residual is False:
            residual = None
        else:
            chosen = x if residual is True else residual
            residual = checks.operand(f"{operation}: residual", chosen, (x.dtype,), x.shape, device)
        return x, residual, arrays.checked_out(f"{operation}: out", out, x.shape, x.dtype, device)

    @property
    def _norm(self) -> Norm:
        return Norm(self._vectors["norm"], self.eps)

    def _finished(self, inner: Array, residual: Array, out: Array) -> Array:
        if residual is not None:
            return self._last.added(inner, residual, self.factor, out)
        y = self._last(inner)
        if self.factor != 1:
            y = add(y, arrays.zeros(y.shape, y.dtype, self._device), factor=self.factor)
        return arrays.deliver(y, out)


class Attention(_Block):
    """The weights of an attention block, on the host until `to` moves them.

    norm: [hidden]. q, k, v: [their heads * head_dim, hidden], of one format. o: the reverse of q.
    q_norm, k_norm: [head_dim], for an RMSNorm of each head.
    scale: of the scores; 1 / sqrt(head_dim) by default.
    factor: multiplies the block's result before the residual is added.
    window, softcap, sinks: as in `attention.attend`.
    rope_dim: if given, RoPE turns only a head's first so many dimensions.
    """

    # Pickles of blocks that have none of these options do not hold them.
    rope_dim: int | None = None
    _mask, _softcap = CAUSAL, None

    def __init__(
        self,
        norm: Array,
        q: Weight,
        k: Weight,
        v: Weight,
        o: Weight,
        *,
        heads: int,
        q_bias: Array = None,
        k_bias: Array = None,
        v_bias: Array = None,
        o_bias: Array = None,
        q_norm: Array = None,
        k_norm: Array = None,
        eps: float = 1e-6,
        scale: float | None = None,
        factor: float = 1.0,
        window: int | None = None,
        softcap: float | None = None,
        sinks: Array = None,
        rope_dim: int | None = None,
    ) -> None:
        name = "decode.Attention"
        self.heads = arrays.integer(f"{name}: heads", heads, 1, MAX_HEADS)
        q, k = matrix(f"{name}: q", q), matrix(f"{name}: k", k)
        width, hidden = q.shape
        if width % heads or len(k) % (width // heads) or width % len(k):
            raise ValueError(
                f"{name}: q has {width} rows and k has {len(k)}; they must be {heads} heads, "
                "and a number of heads of that size that divides it"
            )
        self.head_dim = width // heads
        self.kv_heads = len(k) // self.head_dim
        options = checked_options(name, (heads, self.head_dim), None, scale, window, softcap, None)
        self.scale, self._mask, self._softcap, _ = options
        if checked_rope_dim(name, rope_dim, self.head_dim) < self.head_dim:
            self.rope_dim = rope_dim
        arrays.require_shape(f"{name}: k", k.shape, (len(k), hidden))
        v, o = matrix(f"{name}: v", v, k.shape), matrix(f"{name}: o", o, (hidden, width))
        qkv = Projection.fused(name, {"q": (q, q_bias), "k": (k, k_bias), "v": (v, v_bias)})
        # The product can do RoPE itself if each warp has whole pairs, and needs no others.
        self._is_in_runs = self.head_dim % (2 * RUN) == 0 and q_norm is None and k_norm is None
        self._is_in_runs &= self.rope_dim is None
        if self._is_in_runs:
            qkv = qkv.interleaved(self.head_dim)
        super().__init__(norm, qkv, Projection.fused(name, {"o": (o, o_bias)}), eps, factor)
        for key, value in ("q_norm", q_norm), ("k_norm", k_norm):
            self._vectors[key] = vector(f"{name}: {key}", value, self.head_dim)
        self._vectors["sinks"] = vector(f"{name}: sinks", sinks, self.heads)

    def forward(
        self, x: Array, cache: Any, batch: Any, rope: Any, residual: Array | bool, out: Array
    ) -> Array:
        """The work of `attention`."""
        name = "decode.attention"
        if not isinstance(cache, turboquant.Cache | kv.Pool):
            kind = arrays.type_name(cache)
            raise TypeError(f"{name}: cache is a {kind}; it must be a Cache or a kv.Pool")
        x, residual, out = self._checked(name, x, residual, out)
        arrays.require_device(f"{name}: cache", cache.device_id, self._device)
        checks.require_few(f"{name}: q, k and v", x.size // self.hidden * len(self._first.weight))
        if rope is not None:
            rope = checked_rope(name, rope, self.rope_dim or self.head_dim, self._device)
        if isinstance(cache, kv.Pool):
            view, requests = self._in_pool(name, x, cache, checked_batch(name, batch), rope)
            inner = self._attend(x[None], view, requests, rope)
            cache.written()
            return self._finished(inner[0], residual, out)

        if batch is not None:
            raise TypeError(f"{name}: a batch is given with a Cache, which keeps its own lengths")
        sizes = cache.batch, cache.kv_heads, cache.head_dim
        if x.ndim not in (2, 3) or sizes != (len(x), self.kv_heads, self.head_dim):
            raise ValueError(
                f"{name}: the cache's batch, kv_heads and head_dim are {sizes}, but x has shape "
                f"{x.shape} and the block has {self.kv_heads} KV heads of {self.head_dim}"
            )
        _require_positions(name, rope, cache.capacity, "the cache has room for")
        rows, view = x if x.ndim == 3 else x[:, None], cache.view(cache.dtype_for(x))
        kv_checks.require_safe(f"{name}: x", x.dtype, view.dtype)
        with cache.growing(name, rows.shape[1], view.dtype) as requests:
            inner = self._attend(rows, view, requests, rope)
            return self._finished(inner if x.ndim == 3 else inner[:, 0], residual, out)

    def _in_pool(
        self, name: str, x: Array, pool: kv.Pool, batch: kv.Batch, rope: Any
    ) -> tuple[View, Requests]:
        sizes, view = (pool.kv_heads, pool.head_dim), pool.view(x)
        if x.ndim != 2 or sizes != (self.kv_heads, self.head_dim) or not len(batch):
            raise ValueError(
                f"{name}: the pool's kv_heads and head_dim are {sizes}, x has shape {x.shape} and "
                f"there are {len(batch)} requests; the block needs {self.kv_heads} KV heads of "
                f"{self.head_dim}, packed tokens [tokens, {self.hidden}] and a request"
            )
        kv_checks.require_safe(f"{name}: x", x.dtype, view.dtype)
        requests = batch.requests(name, view, len(x), self._mask, writes=True)
        longest = max((each.length for each in requests.listed if each.count), default=0)
        _require_positions(name, rope, longest, "a request has")
        return view, requests

    def _attend(self, rows: Array, view: View, requests: Requests, rope: Any) -> Array:
        """From rows [batch, tokens, hidden] to the output projection's input."""
        q, new = self._operands(rows, view, requests, rope)
        options = Options(self.scale, self._mask, self._softcap, self._vectors.get("sinks"))
        result, upcoming = Wanted(q.shape, q.dtype, None), self._last.upcoming
        heads, _ = forward.run(view, requests, q, new, options, result, upcoming=upcoming)
        return heads.reshape(*rows.shape[:2], self.heads * self.head_dim)

    def _operands(
        self, rows: Array, view: View, requests: Requests, rope: Any
    ) -> tuple[Array, NewTokens | None]:
        """The queries, and their keys and values unless those are appended already."""
        gains = self._vectors["q_norm"], self._vectors["k_norm"]
        sizes = self.heads, self.kv_heads, self.head_dim, self.rope_dim or self.head_dim
        split = Heads(*sizes, *gains, self.eps, rope, self._is_in_runs)
        if not split.can_append(rows, view, requests):
            q, k, v = split.of_requests(self._first(rows, self._norm), requests)
            return q, NewTokens(k, v)
        if (
            requests.counters
            and self._is_in_runs
            and fused.abilities(rows, self._first.weight).norms
        ):
            params = split.epilogue_params(view, requests.counters, requests.capacity)
            q = self._first.appended(rows, self._norm, params)[..., : self.heads * self.head_dim]
            return q.reshape(1, 1, self.heads, self.head_dim), None
        return split.appending(self._first(rows, self._norm), view, requests), None


def _require_positions(operation: str, rope: Any, needed: int, holder: str) -> None:
    if rope is not None and len(rope[0]) < needed:
        raise ValueError(f"{operation}: rope has {len(rope[0])} positions, but {holder} {needed}")


class Mlp(_Block):
    """The weights of a SwiGLU block, on the host until `to` moves them.

    norm: [hidden]. gate, up: [I, hidden], of one format. down: [hidden, I].
    """

    def __init__(
        self,
        norm: Array,
        gate: Weight,
        up: Weight,
        down: Weight,
        *,
        gate_bias: Array = None,
        up_bias: Array = None,
        down_bias: Array = None,
        eps: float = 1e-6,
        factor: float = 1.0,
    ) -> None:
        name = "decode.Mlp"
        gate = matrix(f"{name}: gate", gate)
        up = matrix(f"{name}: up", up, gate.shape)
        down = matrix(f"{name}: down", down, gate.shape[::-1])
        both = Projection.fused(name, {"gate": (gate, gate_bias), "up": (up, up_bias)})
        last = Projection.fused(name, {"down": (down, down_bias)})
        super().__init__(norm, both.interleaved(2 * len(gate)), last, eps, factor)

    def forward(self, x: Array, residual: Array | bool, out: Array) -> Array:
        """The work of `mlp`."""
        x, residual, out = self._checked("decode.mlp", x, residual, out)
        return self._finished(self._first(x, self._norm, is_gated=True), residual, out)


def attention(
    x: Array,
    block: Attention,
    cache: turboquant.Cache | kv.Pool,
    batch: kv.Batch | None = None,
    *,
    rope: Sequence[Array] | None = None,
    residual: Array | bool = True,
    out: Array = None,
) -> Array:
    """Norm, QKV, RoPE, an append, causal attention, the output projection and the residual.

    x: [batch, tokens, hidden], or [batch, hidden] for one token each. With a pool and its batch,
        the packed tokens [tokens, hidden].
    rope: (cos, sin) from `rope_tables`, for the cache's capacity or the batch's longest request.
        A token's position is its place in its request.
    residual: True for x, another array, or None.
    """
    _require("decode.attention: block", block, Attention)
    return block.forward(x, cache, batch, rope, residual, out)


def mlp(x: Array, block: Mlp, *, residual: Array | bool = True, out: Array = None) -> Array:
    """down(silu(gate(n)) * up(n)) plus the residual, where n is the norm of x [..., hidden]."""
    _require("decode.mlp: block", block, Mlp)
    return block.forward(x, residual, out)


def from_head_major(
    wq: Array, wk: Array, wv: Array, wo: Array, *, hidden: int, head_dim: int
) -> tuple[np.ndarray, ...]:
    """The BF16 q, k, v and o of `Attention`, from arrays whose last two axes may be padded.

    wq, wk, wv: [their heads, head_dim, hidden]. wo: [heads, hidden, head_dim].
    """
    name = "decode.from_head_major"
    hidden = arrays.integer(f"{name}: hidden", hidden, 1, 1 << 28)
    head_dim = arrays.integer(f"{name}: head_dim", head_dim, 1, 1 << 28)

    def unpadded(key: str, value: Array, rows: int, columns: int) -> np.ndarray:
        found = arrays.moved(arrays.array(f"{name}: {key}", value, FLOATS), None)
        if found.ndim != 3 or found.shape[1] < rows or found.shape[2] < columns:
            raise ValueError(
                f"{name}: {key} has shape {found.shape}; it needs (_, {rows}, {columns}) or more"
            )
        return found[:, :rows, :columns].astype(F32).astype(BF16)

    inputs = {"wq": wq, "wk": wk, "wv": wv}
    q, k, v = (unpadded(*pair, head_dim, hidden).reshape(-1, hidden) for pair in inputs.items())
    return q, k, v, unpadded("wo", wo, hidden, head_dim).swapaxes(0, 1).reshape(hidden, -1)


def _require(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} is a {arrays.type_name(value)}; it must be a {kind.__name__}")

"""From a fused QKV product to the operands of attention."""

from collections.abc import Sequence
from typing import NamedTuple

from .. import reference, runtime
from ..common import arrays
from ..common.arrays import FLOATS, Array, Device
from ..gemm.fused import RUN
from ..reference.floats import F32
from ..reference.gpu import ceil_div
from ..reference.turboquant.layout import PLAIN, SIDES
from ..turboquant import Cache
from . import checks, kernels

MAX_HEADS = 1 << 16
MAX_HEAD_DIM = 1024

_NAME = "decode.split_heads"


def split_heads(
    qkv: Array,
    heads: int,
    kv_heads: int,
    *,
    rope: Sequence[Array] | None = None,
    starts: Array = None,
    q_norm: Array = None,
    k_norm: Array = None,
    eps: float = 1e-6,
) -> tuple[Array, Array, Array]:
    """q, k and v, each [batch, tokens, its heads, head_dim], from qkv [batch, tokens, width].

    q_norm, k_norm: [head_dim], the weights of an RMSNorm of each head, which comes before RoPE.
    rope: (cos, sin), float32 [positions, head_dim / 2]. Dimension i turns with i + head_dim / 2.
    starts: [batch], the position of each request's first token. One outside `rope` gives NaN.
    """
    qkv, device = checks.rows(f"{_NAME}: qkv", qkv)
    heads = arrays.integer(f"{_NAME}: heads", heads, 1, MAX_HEADS)
    kv_heads = arrays.integer(f"{_NAME}: kv_heads", kv_heads, 1, MAX_HEADS)
    count = heads + 2 * kv_heads
    head_dim, extra = divmod(qkv.shape[-1], count)
    if qkv.ndim != 3 or extra or not 1 <= head_dim <= MAX_HEAD_DIM:
        raise ValueError(
            f"{_NAME}: qkv has shape {qkv.shape}; it must be (batch, tokens, {count} * head_dim), "
            f"with a head_dim from 1 to {MAX_HEAD_DIM}"
        )
    q_norm, k_norm = (
        _gains(name, value, head_dim, device)
        for name, value in [("q_norm", q_norm), ("k_norm", k_norm)]
    )
    eps, tables = checks.epsilon(_NAME, eps), None
    if (rope is None) != (starts is None):
        raise TypeError(f"{_NAME}: rope and starts must be given together")
    if rope is not None:
        tables = checked_rope(_NAME, rope, head_dim, device)
        starts = checks.positions(f"{_NAME}: starts", starts, qkv.shape[:1], device)
    return Heads(heads, kv_heads, q_norm, k_norm, eps, tables)(qkv, starts)


class Heads(NamedTuple):
    """The checked options of `split_heads`."""

    heads: int
    kv_heads: int
    q_norm: Array
    k_norm: Array
    eps: float
    rope: tuple[Array, Array] | None
    is_in_runs: bool = False
    """Whether a head's two halves alternate in qkv, in runs of RUN."""

    def __call__(self, qkv: Array, starts: Array) -> tuple[Array, Array, Array]:
        if arrays.device_of(qkv) is None:
            options = self._asdict()
            if options.pop("is_in_runs"):
                runs = qkv.reshape(-1, self._head_dim(qkv) // (2 * RUN), 2, RUN)
                qkv = runs.swapaxes(1, 2).reshape(qkv.shape)
            return reference.decode.split_heads(qkv, starts=starts, **options)
        q, k, v = (self._empty(qkv, own) for own in (self.heads, self.kv_heads, self.kv_heads))
        if qkv.size:
            self._launch(arrays.dense(qkv), (q, k, v), starts)
        return q, k, v

    @staticmethod
    def can_append(x: Array, cache: Cache) -> bool:
        """One new token sees the whole cache, so attention needs nothing else of it."""
        layout = cache._layout
        is_as_stored = layout.bits == PLAIN and layout.width == layout.head_dim
        is_one_token = cache._device is not None and x.shape[1] == 1
        return is_as_stored and is_one_token and cache._dtype_for(x) == x.dtype

    def appending(self, qkv: Array, cache: Cache) -> Array:
        """Returns q. The same kernel appends k and v."""
        q = self._empty(qkv, self.heads)
        self._launch(qkv, (q, None, None), cache.device_lengths, cache)
        return q

    def appending_fields(self, cache: Cache) -> tuple[int, ...]:
        """Those of the kernels' Appending, for a product that does the same."""
        stored = (cache._storage[name].data.ptr for name in ("requests", *SIDES))
        return *self._tables(), *stored, self.heads, self.kv_heads, cache.head_dim, cache.capacity

    def _tables(self) -> tuple[int, ...]:
        return (*map(arrays.address, self.rope), len(self.rope[0])) if self.rope else (0, 0, 0)

    def _head_dim(self, qkv: Array) -> int:
        return qkv.shape[2] // (self.heads + 2 * self.kv_heads)

    def _empty(self, qkv: Array, heads: int) -> Array:
        shape = *qkv.shape[:2], heads, self._head_dim(qkv)
        return runtime.empty(shape, qkv.dtype, qkv.data.device_id)

    def _launch(
        self, qkv: Array, outputs: tuple[Array, ...], starts: Array, cache: Cache | None = None
    ) -> None:
        (batch, tokens, width), device = qkv.shape, qkv.data.device_id
        head_dim, site = self._head_dim(qkv), None if cache is None else cache._site(qkv.dtype)
        blocks = ceil_div(tokens * width // head_dim, kernels.HEADS_WARPS)
        gpu = runtime.gpu_of(device)
        launch = kernels.heads(
            batch * blocks, head_dim, qkv.dtype, device, gpu, site, self.is_in_runs
        )
        addresses = map(arrays.address, (qkv, *outputs, self.q_norm, self.k_norm))
        sizes = blocks, tokens, self.heads, self.kv_heads
        stored = () if cache is None else (cache._argument,)
        launch(*addresses, *self._tables(), *checks.strided(starts), *sizes, self.eps, *stored)


def _gains(name: str, value: object, head_dim: int, device: Device) -> Array:
    if value is None:
        return None
    found = checks.operand(f"{_NAME}: {name}", value, FLOATS, (head_dim,), device)
    return found if device is None or found.dtype == F32 else arrays.converted(found, F32)


def checked_rope(
    operation: str, rope: Sequence[Array], head_dim: int, device: Device
) -> tuple[Array, Array]:
    if not isinstance(rope, tuple | list) or len(rope) != 2:
        raise TypeError(f"{operation}: rope must be (cos, sin), as `rope_tables` gives them")
    if head_dim % 2:
        raise ValueError(f"{operation}: head_dim is {head_dim}; RoPE needs an even one")
    cos = arrays.array(f"{operation}: cos", rope[0], (F32,), 2)
    checks.require_few(f"{operation}: cos", cos.size)
    shape = len(cos), head_dim // 2
    return (
        checks.operand(f"{operation}: cos", cos, (F32,), shape, device),
        checks.operand(f"{operation}: sin", rope[1], (F32,), shape, device),
    )

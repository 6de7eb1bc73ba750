"""From a fused QKV product to the operands of attention."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

import numpy as np

from .. import reference, runtime
from ..common import arrays
from ..common.arrays import FLOATS, Array, Device
from ..gemm.fused import RUN
from ..gemm.fusion import RopeAppendParams, RopeTables
from ..kv.view import NO_BATCH, NO_VIEW, PackedBatch, PackedView, Requests, View
from ..reference.floats import F32
from ..reference.gpu import ceil_div
from ..reference.kv.formats import SIDES
from ..reference.turboquant.layout import COUNTER_WORDS
from ..runtime import Kernel
from ..runtime.structs import I32, CType, Float, Pointer, PointerPair, Struct, zeroed
from . import checks

MAX_HEADS = 1 << 16
MAX_HEAD_DIM = 1024

_NAME, _WARPS = "decode.split_heads", 4


class HeadsParams(Struct):
    fused: Pointer
    outputs: Annotated[tuple[int, ...], CType("Q", 8, "POINTER", 3)]
    gains: PointerPair
    rope: RopeTables
    starts: Pointer
    start_stride: I32
    request_blocks: I32
    tokens: I32
    heads: I32
    kv_heads: I32
    eps: Float
    batch: PackedBatch
    view: PackedView


SPLIT_HEADS = Kernel("decode/heads.cu", "decode::split_heads", HeadsParams)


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
    rope_dim: int | None = None,
) -> tuple[Array, Array, Array]:
    """q, k and v, each [batch, tokens, its heads, head_dim], from qkv [batch, tokens, width].

    q_norm, k_norm: [head_dim], the weights of an RMSNorm of each head, which comes before RoPE.
    rope: (cos, sin), float32 [positions, head_dim / 2]. Dimension i turns with i + head_dim / 2.
    rope_dim: if given, only a head's first so many dimensions turn; it replaces head_dim above.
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
    rope_dim = checked_rope_dim(_NAME, rope_dim, head_dim)
    if rope is not None:
        tables = checked_rope(_NAME, rope, rope_dim, device)
        starts = checks.positions(f"{_NAME}: starts", starts, qkv.shape[:1], device)
    return Heads(heads, kv_heads, head_dim, rope_dim, q_norm, k_norm, eps, tables)(qkv, starts)


class Heads(NamedTuple):
    """The checked options of `split_heads`."""

    heads: int
    kv_heads: int
    head_dim: int
    rope_dim: int
    q_norm: Array
    k_norm: Array
    eps: float
    rope: tuple[Array, Array] | None
    is_in_runs: bool = False
    """Whether a head's two halves alternate in qkv, in runs of RUN."""

    def __call__(self, qkv: Array, starts: Array) -> tuple[Array, Array, Array]:
        if arrays.device_of(qkv) is None:
            if self.is_in_runs:
                runs = qkv.reshape(-1, self.head_dim // (2 * RUN), 2, RUN)
                qkv = runs.swapaxes(1, 2).reshape(qkv.shape)
            norms = {"q_norm": self.q_norm, "k_norm": self.k_norm, "eps": self.eps}
            turns = {"rope": self.rope, "starts": starts, "rope_dim": self.rope_dim}
            return reference.decode.split_heads(qkv, self.heads, self.kv_heads, **turns, **norms)
        return self._on_gpu(qkv, checks.strided(starts))

    def of_requests(self, qkv: Array, requests: Requests) -> tuple[Array, Array, Array]:
        """Each token's position is its place in its request, which is yet to take it."""
        if arrays.device_of(qkv) is not None:
            return self._on_gpu(qkv, (requests.counters or 0, COUNTER_WORDS), requests)
        positions = np.zeros(requests.tokens, np.int64)
        for request in requests.listed:
            positions[request.tokens] = range(request.before, request.length)
        return self(qkv.reshape(requests.tokens, 1, qkv.shape[-1]), positions)

    @staticmethod
    def can_append(x: Array, view: View, requests: Requests) -> bool:
        """A cache counts its appending blocks, so it takes this way for one token alone."""
        form = view.store.geometry.format
        is_as_stored = form.is_dense and form.columns == form.head_dim and view.dtype == x.dtype
        is_step = requests.counters is None or requests.most_tokens == 1
        return is_as_stored and is_step and view.store.device is not None

    def appending(self, qkv: Array, view: View, requests: Requests) -> Array:
        """Returns q. The same kernel appends k and v."""
        return self._on_gpu(qkv, (requests.counters or 0, COUNTER_WORDS), requests, view)[0]

    def epilogue_params(self, view: View, counter: int, capacity: int) -> RopeAppendParams:
        """For a product that does the same, for a cache of one request."""
        keys, values = (view.store.storage[side].data.ptr for side in SIDES)
        sizes = self.heads, self.kv_heads, self.head_dim, view.store.geometry.block_tokens
        return RopeAppendParams(self._tables(), counter, keys, values, *sizes, capacity)

    def _tables(self) -> RopeTables:
        if self.rope is None:
            return zeroed(RopeTables)
        cos, sin = self.rope
        return RopeTables(cos.data.ptr, sin.data.ptr, len(cos))

    def _on_gpu(
        self,
        qkv: Array,
        starts: tuple[int, int],
        requests: Requests | None = None,
        view: View | None = None,
    ) -> tuple[Array, Array, Array]:
        """With a view, the keys and values go there, and are None."""
        qkv, (batch, tokens, width), device = arrays.dense(qkv), qkv.shape, qkv.data.device_id
        q, k, v = (
            runtime.empty((batch, tokens, heads, self.head_dim), qkv.dtype, device)
            if heads
            else None
            for heads in (self.heads, *[0 if view else self.kv_heads] * 2)
        )
        if not qkv.size:
            return q, k, v
        blocks = ceil_div(tokens * width // self.head_dim, _WARPS)
        launch = runtime.launch_of(
            SPLIT_HEADS,
            device,
            runtime.gpu_of(device),
            batch * blocks,
            32 * _WARPS,
            Element=qkv.dtype,
            WIDTH=self.head_dim,
            ROPE_WIDTH=self.rope_dim,
            IS_IN_RUNS=self.is_in_runs,
            IS_PACKED=requests is not None and requests.counters is None,
            APPENDS=view is not None,
        )
        params = HeadsParams(
            qkv.data.ptr,
            tuple(map(arrays.address, (q, k, v))),
            (arrays.address(self.q_norm), arrays.address(self.k_norm)),
            self._tables(),
            *starts,
            request_blocks=blocks,
            tokens=tokens,
            heads=self.heads,
            kv_heads=self.kv_heads,
            eps=self.eps,
            batch=requests.packed if requests else NO_BATCH,
            view=view.store.packed if view else NO_VIEW,
        )
        launch(params)
        return q, k, v


def _gains(name: str, value: object, head_dim: int, device: Device) -> Array:
    if value is None:
        return None
    found = checks.operand(f"{_NAME}: {name}", value, FLOATS, (head_dim,), device)
    return found if device is None or found.dtype == F32 else arrays.converted(found, F32)


def checked_rope_dim(operation: str, rope_dim: object, head_dim: int) -> int:
    if rope_dim is None:
        return head_dim
    if (found := arrays.integer(f"{operation}: rope_dim", rope_dim, 2, head_dim)) % 2:
        raise ValueError(f"{operation}: rope_dim is {found}; RoPE needs an even one")
    return found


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

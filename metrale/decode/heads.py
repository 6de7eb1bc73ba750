"""From a fused QKV product to the operands of attention."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

from .. import reference, runtime
from ..common import arrays
from ..common.arrays import FLOATS, Array, Device
from ..gemm.fused import RUN
from ..gemm.fusion import RopeAppendParams, RopeTables
from ..kv.view import Lengths, PackedView, View
from ..reference.floats import F32
from ..reference.gpu import ceil_div
from ..reference.kv.formats import SIDES
from ..reference.kv.view import REQUEST_WORDS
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
    lengths: Pointer
    view: PackedView


SPLIT_HEADS = Kernel("decode/heads.cu", "decode::split_heads", HeadsParams)
_NO_VIEW = zeroed(PackedView)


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
    return Heads(heads, kv_heads, head_dim, q_norm, k_norm, eps, tables)(qkv, starts)


class Heads(NamedTuple):
    """The checked options of `split_heads`."""

    heads: int
    kv_heads: int
    head_dim: int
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
            return reference.decode.split_heads(
                qkv, self.heads, self.kv_heads, rope=self.rope, starts=starts, **norms
            )
        q, k, v = (self._empty(qkv, own) for own in (self.heads, self.kv_heads, self.kv_heads))
        if qkv.size:
            self._launch(arrays.dense(qkv), (q, k, v), checks.strided(starts))
        return q, k, v

    @staticmethod
    def can_append(x: Array, view: View) -> bool:
        """One new token sees the whole cache, so attention needs nothing else of it."""
        form = view.layout.format
        is_as_stored = form.is_dense and form.width == form.head_dim and view.dtype == x.dtype
        return is_as_stored and view.device is not None and x.shape[1] == 1

    def appending(self, qkv: Array, view: View, lengths: Lengths) -> Array:
        """Returns q. The same kernel appends k and v."""
        q = self._empty(qkv, self.heads)
        self._launch(qkv, (q, None, None), (lengths.address, REQUEST_WORDS), view, lengths.address)
        return q

    def epilogue_params(self, view: View, lengths: Lengths) -> RopeAppendParams:
        """For a product that does the same."""
        keys, values = (view.storage[side].data.ptr for side in SIDES)
        sizes = self.heads, self.kv_heads, self.head_dim, view.layout.capacity
        return RopeAppendParams(self._tables(), lengths.address, keys, values, *sizes)

    def _tables(self) -> RopeTables:
        if self.rope is None:
            return zeroed(RopeTables)
        cos, sin = self.rope
        return RopeTables(cos.data.ptr, sin.data.ptr, len(cos))

    def _empty(self, qkv: Array, heads: int) -> Array:
        return runtime.empty((*qkv.shape[:2], heads, self.head_dim), qkv.dtype, qkv.data.device_id)

    def _launch(
        self,
        qkv: Array,
        outputs: tuple[Array, ...],
        starts: tuple[int, int],
        view: View | None = None,
        lengths: int = 0,
    ) -> None:
        (batch, tokens, width), device = qkv.shape, qkv.data.device_id
        blocks = ceil_div(tokens * width // self.head_dim, _WARPS)
        traits = {"Element": qkv.dtype, "WIDTH": self.head_dim, "IS_IN_RUNS": self.is_in_runs}
        grid = device, runtime.gpu_of(device), batch * blocks, 32 * _WARPS
        launch = runtime.launch_of(SPLIT_HEADS, *grid, APPENDS=view is not None, **traits)
        params = HeadsParams(
            qkv.data.ptr,
            tuple(map(arrays.address, outputs)),
            (arrays.address(self.q_norm), arrays.address(self.k_norm)),
            self._tables(),
            *starts,
            request_blocks=blocks,
            tokens=tokens,
            heads=self.heads,
            kv_heads=self.kv_heads,
            eps=self.eps,
            lengths=lengths,
            view=_NO_VIEW if view is None else view.packed,
        )
        launch(params)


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

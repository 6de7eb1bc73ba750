"""From a fused QKV product to the operands of attention."""

from collections.abc import Sequence

from .. import arrays, reference, runtime
from ..arrays import FLOATS, Array, Device
from ..reference.floats import F32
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
    batch, tokens, _ = qkv.shape
    q_norm, k_norm = (
        _gains(name, value, head_dim, device)
        for name, value in [("q_norm", q_norm), ("k_norm", k_norm)]
    )
    eps, tables = checks.epsilon(_NAME, eps), None
    if (rope is None) != (starts is None):
        raise TypeError(f"{_NAME}: rope and starts must be given together")
    if rope is not None:
        tables = checked_rope(_NAME, rope, head_dim, device)
        starts = checks.positions(f"{_NAME}: starts", starts, (batch,), device)
    if device is None:
        return reference.decode.split_heads(
            qkv, heads, kv_heads, rope=tables, starts=starts, q_norm=q_norm, k_norm=k_norm, eps=eps
        )

    qkv = arrays.dense(qkv)
    q, k, v = (
        runtime.empty((batch, tokens, own, head_dim), qkv.dtype, device)
        for own in (heads, kv_heads, kv_heads)
    )
    if qkv.size:
        operands = qkv, q, k, v, q_norm, k_norm, *(tables or (None, None))
        pointers = (0 if array is None else array.data.ptr for array in operands)
        sizes = len(tables[0]) if tables else 0, batch, tokens, heads, kv_heads
        gpu = runtime.gpu_of(device)
        launch = kernels.heads(batch * tokens * count, head_dim, qkv.dtype, device, gpu)
        launch(*pointers, *checks.strided(starts), *sizes, eps)
    return q, k, v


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

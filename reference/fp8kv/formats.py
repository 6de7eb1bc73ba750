"""The two row formats: E4M3 codes with one float32 scale, or with a UE8M0 scale for each 64."""

import numpy as np

from ..floats import BF16, E4M3_NAN, E4M3_VALUES, F32, U8, encode_e4m3, round_to
from ..gpu import ceil_div

SCALE_GROUP = 64
TINY = 1e-12
VLLM_MIN_SCALE = 1e-4 / 448

UE8M0_VALUES = np.append(2.0 ** np.arange(-127, 128), np.nan).astype(F32)


def scale_groups(code_dims: int) -> int:
    return ceil_div(code_dims, SCALE_GROUP)


def default_min_scale(is_ue8m0: bool, *, is_window: bool) -> float:
    if is_ue8m0:
        return VLLM_MIN_SCALE
    return TINY if is_window else 0.0


@np.errstate(over="ignore", invalid="ignore")
def decode(codes: np.ndarray, rope: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """BF16 rows [..., D]. The RoPE values keep their bits."""
    factors = _factors(scales, codes.shape[-1])
    return np.concatenate([round_to(E4M3_VALUES[codes.view(U8)] * factors, BF16), rope], axis=-1)


@np.errstate(invalid="ignore")
def encode(
    rows: np.ndarray, rope_dim: int, *, is_ue8m0: bool, min_scale: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The codes, RoPE values and unpadded scales of rows [..., D].

    NaN or infinity makes NaN of its scale, and of every code that shares the scale.
    """
    code_dims = rows.shape[-1] - rope_dim
    values, rope = np.split(rows.astype(F32), [code_dims], axis=-1)
    starts = np.arange(0, code_dims, SCALE_GROUP if is_ue8m0 else code_dims)
    amax = np.maximum.reduceat(np.abs(values), starts, axis=-1)
    scales = np.maximum(np.where(amax > TINY, amax / 448, TINY), F32.type(min_scale))
    scales = round_to(np.where(np.isfinite(amax), scales, np.nan), F32)
    if is_ue8m0:
        exponents = (scales.view(np.uint32) + 0x7FFFFF) >> 23  # of the next power of two
        scales = np.minimum(exponents, 255).astype(U8)
    else:
        scales = scales[..., 0]
    quotients = values / _factors(scales, code_dims)
    codes = np.where(np.isnan(quotients), U8.type(E4M3_NAN), encode_e4m3(quotients))
    return codes, round_to(rope, BF16), scales


def _factors(scales: np.ndarray, code_dims: int) -> np.ndarray:
    if scales.dtype == F32:
        return scales[..., None]
    return UE8M0_VALUES[scales].repeat(SCALE_GROUP, axis=-1)[..., :code_dims]

"""The variants and launches of kernels/decode."""

from functools import lru_cache

import numpy as np

from .. import runtime
from ..common.arrays import KERNEL_TYPE
from ..reference import Gpu
from ..reference.decode import norm_warps
from ..reference.gpu import ceil_div
from ..turboquant.kernels import CACHE, Site
from ..turboquant.kernels import defines as cache_defines

Variant = tuple[str, dict[str, object]]

HEADS_WARPS = 4

_THREADS = 256
_VALUES_PARAMETERS = {"add": "P P f", "gate": "P I", "embed": "P P I I f"}


def variant(name: str, dtype: np.dtype, gpu: Gpu, **defines: object) -> Variant:
    common = {"ELEMENT": KERNEL_TYPE[dtype], "HOPPER": int(gpu.is_hopper)}
    return f"decode/{name}.cu", common | defines


def _launch(
    chosen: Variant, entry: str, parameters: str, blocks: int, threads: int, device: int
) -> runtime.Launch:
    kernel = runtime.kernel(chosen[0], entry, parameters, device, **chosen[1])
    # Asking for shared memory sets the SMs up as the products do, so that both can be resident.
    return runtime.Launch(kernel, blocks, threads, shared_bytes=16, dependent=True)


@lru_cache(maxsize=4096)
def values(
    entry: str, pieces: int, piece: int, dtype: np.dtype, device: int, gpu: Gpu
) -> runtime.Launch:
    chosen, parameters = variant("values", dtype, gpu, PIECE=piece), _VALUES_PARAMETERS[entry]
    return _launch(chosen, entry, f"P I {parameters}", ceil_div(pieces, _THREADS), _THREADS, device)


@lru_cache(maxsize=4096)
def norm(
    rows: int, width: int, dtype: np.dtype, weight: np.dtype, device: int, gpu: Gpu
) -> runtime.Launch:
    warps, weights = norm_warps(width), KERNEL_TYPE[weight]
    chosen = variant("norm", dtype, gpu, NORM_COLUMNS=width, NORM_SHARES=warps, WEIGHT=weights)
    return _launch(chosen, "rms_norm", "P P P f", rows, 32 * warps, device)


def heads_variant(
    head_dim: int, dtype: np.dtype, gpu: Gpu, cache: Site | None, is_in_runs: bool
) -> Variant:
    stored = {} if cache is None else cache_defines(cache)
    return variant(
        "heads",
        dtype,
        gpu,
        HEAD_DIM=head_dim,
        APPENDS=int(bool(stored)),
        IS_IN_RUNS=int(is_in_runs),
        **stored,
    )


@lru_cache(maxsize=4096)
def heads(
    blocks: int,
    head_dim: int,
    dtype: np.dtype,
    device: int,
    gpu: Gpu,
    cache: Site | None,
    is_in_runs: bool,
) -> runtime.Launch:
    parameters = "8PiP5if" if cache is None else f"8PiP5if {CACHE}"
    chosen = heads_variant(head_dim, dtype, gpu, cache, is_in_runs)
    return _launch(chosen, "split_heads", parameters, blocks, 32 * HEADS_WARPS, device)


@lru_cache(maxsize=4096)
def sample(rows: int, dtype: np.dtype, device: int, gpu: Gpu) -> runtime.Launch:
    return _launch(variant("sample", dtype, gpu), "sample", "P P I fIQQPi", rows, 1024, device)

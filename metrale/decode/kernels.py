"""The variants and launches of kernels/decode."""

from functools import lru_cache

import numpy as np

from .. import runtime
from ..arrays import KERNEL_TYPE
from ..reference import Gpu
from ..reference.decode import norm_threads
from ..reference.gpu import ceil_div

Variant = tuple[str, dict[str, object]]

_THREADS = 256
_VALUES_PARAMETERS = {"add": "P P f", "gate": "P I", "embed": "P P I f"}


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
    entry: str, rows: int, columns: int, dtype: np.dtype, device: int, gpu: Gpu
) -> runtime.Launch:
    blocks, parameters = rows * ceil_div(columns, _THREADS), f"P i {_VALUES_PARAMETERS[entry]}"
    return _launch(variant("values", dtype, gpu), entry, parameters, blocks, _THREADS, device)


@lru_cache(maxsize=4096)
def norm(
    rows: int, width: int, dtype: np.dtype, weight: np.dtype, device: int, gpu: Gpu
) -> runtime.Launch:
    threads = norm_threads(width)
    chosen = variant("norm", dtype, gpu, WIDTH=width, THREADS=threads, WEIGHT=KERNEL_TYPE[weight])
    return _launch(chosen, "rms_norm", "P P P f", rows, threads, device)


@lru_cache(maxsize=4096)
def heads(count: int, head_dim: int, dtype: np.dtype, device: int, gpu: Gpu) -> runtime.Launch:
    chosen = variant("heads", dtype, gpu, HEAD_DIM=head_dim)
    return _launch(chosen, "split_heads", "9P6if", ceil_div(count, 4), 4 * 32, device)


@lru_cache(maxsize=4096)
def sample(rows: int, dtype: np.dtype, device: int, gpu: Gpu) -> runtime.Launch:
    return _launch(variant("sample", dtype, gpu), "sample", "P P I fIQQPi", rows, 1024, device)

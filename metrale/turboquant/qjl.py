"""The pieces of the QJL format that a reader of its bytes needs."""

import math
from functools import lru_cache

import numpy as np

from .. import reference, runtime
from ..common import arrays
from ..common.arrays import FLOATS, Array
from ..kv.view import SignBits, Target, as_rows
from ..reference.floats import F32
from ..reference.gpu import ceil_div
from ..reference.turboquant.layout import QJL
from ..runtime import Kernel, Launch
from ..runtime.structs import I64, Pointer, Struct
from . import checks

_WARPS = 4


class RotateParams(Struct):
    queries: Pointer
    count: I64
    rotated: Pointer
    twice: Pointer
    sums: Pointer
    sign_bits: SignBits


ROTATE = Kernel("turboquant/rotate_queries.cu", "turboquant::rotate_qjl_queries", RotateParams)


def signs(head_dim: int, *, seed: int = 0, layer: int = 0) -> np.ndarray:
    """[2, padded head_dim] of plus or minus one: for the rotation, and for QJL's second one."""
    layout = checks.layout("turboquant.signs", 1, 1, head_dim, 1, QJL, seed, layer)
    width = layout.format.width
    return reference.turboquant.signs(width, seed=layout.seed, layer=layout.layer).copy()


def centroids(head_dim: int) -> np.ndarray:
    """The four values that a coordinate of a rotated unit vector can take, ascending."""
    layout = checks.layout("turboquant.centroids", 1, 1, head_dim, 1, QJL, 0, 0)
    return reference.turboquant.centroids(layout.head_dim)


def rotate_queries(q: Array, *, seed: int = 0, layer: int = 0) -> tuple[Array, Array, Array]:
    """In float32: q [..., head_dim] rotated as the codes are, then as the signs are, and its sum.

    `attend` needs no such call: it rotates its own queries.
    """
    q = arrays.array("turboquant.rotate_queries: q", q, FLOATS, 1)
    layout = checks.layout("turboquant.rotate_queries", 1, 1, q.shape[-1], 1, QJL, seed, layer)
    device, queries = arrays.device_of(q), q.shape[:-1]
    if device is None:
        return reference.turboquant.rotate_queries(q, seed=layout.seed, layer=layout.layer)
    q = as_rows(q, q.dtype, layout.format.width)
    rotated, twice, sums = (runtime.empty(s, F32, device) for s in (q.shape, q.shape, queries))
    if count := math.prod(queries):
        launch = _launch(Target(layout.geometry, q.dtype, device, runtime.gpu_of(device)), count)
        results = rotated.data.ptr, twice.data.ptr, sums.data.ptr
        launch(RotateParams(q.data.ptr, count, *results, layout.format.sign_bits))
    return rotated, twice, sums


@lru_cache(maxsize=1024)
def _launch(target: Target, count: int) -> Launch[RotateParams]:
    return Launch(target.variant(ROTATE), target.device, ceil_div(count, _WARPS), 32 * _WARPS)

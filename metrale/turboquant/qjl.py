"""The pieces of the QJL format that a reader of its bytes needs."""

import math

import numpy as np

from .. import reference, runtime
from ..common import arrays
from ..common.arrays import FLOATS, Array
from ..reference.floats import F32
from ..reference.turboquant.layout import QJL
from . import checks, kernels


def signs(head_dim: int, *, seed: int = 0, layer: int = 0) -> np.ndarray:
    """[2, padded head_dim] of plus or minus one: for the rotation, and for QJL's second one."""
    layout = checks.layout("turboquant.signs", 1, 1, head_dim, 1, QJL, seed, layer)
    return reference.turboquant.signs(layout.width, seed=layout.seed, layer=layout.layer).copy()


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
    q = checks.as_rows(q, q.dtype, layout.width)
    rotated, twice, sums = (runtime.empty(s, F32, device) for s in (q.shape, q.shape, queries))
    if count := math.prod(queries):
        site = kernels.Site(layout, q.dtype, device, runtime.gpu_of(device))
        pointers = (array.data.ptr for array in (rotated, twice, sums))
        launch = kernels.rotate_queries(site, count)
        launch(kernels.cache_argument(layout, {}), q.data.ptr, count, *pointers)
    return rotated, twice, sums

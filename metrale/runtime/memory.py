"""GPU allocations that are safe inside graph capture.

CuPy's pool reuses an array's memory as soon as Python drops it, while a captured graph goes on
writing there at each replay. So whatever is allocated during capture is kept as long as its graph.
"""

import ctypes
import gc
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from . import setup
from .devices import cupy
from .setup import checked

_SEMAPHORE_BYTES = 64


class _Kept(NamedTuple):
    graph_ended: ctypes.c_void_p  # a semaphore
    arrays: dict[object, Any]


_kept: dict[int, _Kept] = {}  # by capture id


def empty(shape: tuple[int, ...], dtype: np.dtype, device: int, *, workspace: str = "") -> Any:
    """A new array. `workspace` names the use of one that only this call's kernels need.

    The calls that one stream captures into a graph share a workspace, as eager calls do
    through the pool.
    """
    cp = cupy()
    cuda = cp.cuda
    if cuda.runtime.getDevice() != device:
        with cuda.Device(device):
            return empty(shape, dtype, device, workspace=workspace)
    stream = cuda.get_current_stream(device)
    if not (stream.ptr and stream.is_capturing()):
        return cp.ndarray(shape, dtype)
    arrays = _kept_for(stream.ptr).arrays
    key = (workspace, shape, dtype, stream.ptr) if workspace else object()
    if key not in arrays:
        arrays[key] = cp.ndarray(shape, dtype)
    return arrays[key]


def is_capturing(device: int) -> bool:
    stream = cupy().cuda.get_current_stream(device)
    return bool(stream.ptr) and stream.is_capturing()


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    return libc


def _kept_for(stream: int) -> _Kept:
    # Collections never overlap, cost the calls nothing, and are what CuPy tries when out of memory.
    if _release_finished_graphs not in gc.callbacks:
        gc.callbacks.append(_release_finished_graphs)
    _, capture, graph, *_ = checked(setup.driver().cuStreamGetCaptureInfo(stream))
    if int(capture) not in _kept:
        _kept[int(capture)] = _Kept(_semaphore_posted_at_end_of(graph), {})
    return _kept[int(capture)]


def _semaphore_posted_at_end_of(graph: Any) -> ctypes.c_void_p:
    """CUDA reports a graph's end from its own thread, perhaps at exit, where Python cannot run."""
    driver, libc = setup.driver(), _libc()
    semaphore = ctypes.c_void_p(libc.malloc(_SEMAPHORE_BYTES))
    libc.sem_init(semaphore, 0, 0)
    post = driver.CUhostFn(ctypes.cast(libc.sem_post, ctypes.c_void_p).value)
    no_sync = int(driver.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC)
    move = int(driver.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE)
    owner = checked(driver.cuUserObjectCreate(semaphore.value, post, 1, no_sync))
    checked(driver.cuGraphRetainUserObject(graph, owner, 1, move))
    return semaphore


def _release_finished_graphs(*_: object) -> None:
    for capture, (semaphore, _arrays) in list(_kept.items()):
        if _libc().sem_trywait(semaphore) == 0:
            del _kept[capture]
            _libc().free(semaphore)

"""Other libraries' GPU arrays, once our kernels have been given them.

DLPack makes our stream wait for the owner's, but not the reverse. Left alone, the owner could read
a result too early, or reuse memory that a queued kernel has yet to read.
"""

import atexit
import contextlib
import sys
import threading
import weakref
from functools import cache
from queue import SimpleQueue
from typing import Any

from .devices import cupy
from .memory import is_capturing

_sources: dict[int, Any] = {}  # by the id of our view
# The collector may drop a view in the middle of any call, and only this kind of queue allows that.
_in_use: SimpleQueue[tuple[Any, Any] | None] = SimpleQueue()


def track(view: Any, source: Any) -> None:
    """`view` is a new CuPy array on the memory of `source`."""
    _start_keeper()
    _sources[id(view)] = source
    weakref.finalize(view, _release, id(view), view.data.device_id).atexit = False


def source_of(array: Any) -> Any | None:
    """The other library's array that `array` is a view of."""
    return _sources.get(id(array if array.base is None else array.base))


def order_owner_after_us(array: Any) -> None:
    """Orders the owner's next work, if `array` is foreign, after what we have queued."""
    if _sources and (source := source_of(array)) is not None:
        _follow(source, array.data.device_id)


def _release(key: int, device: int) -> None:
    _follow(_sources.pop(key), device)


def _follow(source: Any, device: int) -> None:
    cuda, torch = cupy().cuda, sys.modules.get("torch")
    if is_capturing(device):
        return
    with cuda.Device(device):
        ours = cuda.get_current_stream()
        if torch is None or not isinstance(source, torch.Tensor):
            _in_use.put((ours.record(cuda.Event(block=True)), source))
        elif (theirs := torch.cuda.current_stream(device).cuda_stream) != ours.ptr:
            passed = ours.record()
            cuda.runtime.streamWaitEvent(theirs, passed.ptr)


@cache
def _start_keeper() -> None:
    keeper = threading.Thread(target=_keep, daemon=True)
    keeper.start()
    atexit.register(keeper.join)
    atexit.register(_in_use.put, None)  # runs first


def _keep() -> None:
    """Holds each array until the event that came with it has passed."""
    while entry := _in_use.get():
        with contextlib.suppress(RuntimeError):  # the caller's next CUDA call reports it
            entry[0].synchronize()
        del entry
    _in_use.put(None)  # two threads may each have started a keeper

"""Other libraries' GPU arrays, once our kernels have been given them.

DLPack makes our stream wait for the lender's, but not the reverse. Left alone, a lender could read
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

_lent: dict[int, Any] = {}  # by the id of our view
# The collector may end a loan in the middle of any call, and only this kind of queue allows that.
_in_use: SimpleQueue[tuple[Any, Any] | None] = SimpleQueue()


def borrow(view: Any, lent: Any) -> None:
    """`view` is a new CuPy array on the memory of `lent`."""
    _start_keeper()
    _lent[id(view)] = lent
    weakref.finalize(view, _end, id(view), view.data.device_id).atexit = False


def source_of(array: Any) -> Any | None:
    """The other library's array that `array` is a view of."""
    return _lent.get(id(array if array.base is None else array.base))


def show_to_lender(array: Any) -> None:
    """Orders the lender's next work, if `array` has a lender, after what we have queued."""
    if _lent and (lent := source_of(array)) is not None:
        _follow(lent, array.data.device_id)


def _end(key: int, device: int) -> None:
    _follow(_lent.pop(key), device)


def _follow(lent: Any, device: int) -> None:
    cuda, torch = cupy().cuda, sys.modules.get("torch")
    if is_capturing(device):
        return
    with cuda.Device(device):
        ours = cuda.get_current_stream()
        if torch is None or not isinstance(lent, torch.Tensor):
            _in_use.put((ours.record(cuda.Event(block=True)), lent))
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
    while loan := _in_use.get():
        with contextlib.suppress(RuntimeError):  # the caller's next CUDA call reports it
            loan[0].synchronize()
        del loan
    _in_use.put(None)  # two threads may each have started a keeper

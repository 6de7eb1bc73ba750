"""Repeats a decoding step. On a GPU it becomes one graph, which runs a token ahead of the host."""

from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from .. import runtime
from ..common import arrays
from ..common.arrays import Array

# CuPy's pool serves a stream only with memory that the same stream freed, so a new stream for
# each graph would strand what its capture allocated.
_idle_streams: dict[int, list[Any]] = {}  # by device
# The collector finalises all that only an abandoned generator holds, and would destroy its stream.
_all_streams: list[Any] = []


def repeated(step: Callable[[], None], token: Array, count: int) -> Generator[int, None, None]:
    """The first `count` values of token [1], which each step replaces with the next."""
    device = arrays.device_of(token)
    eager = count if device is None else min(count, 2)  # a call must have run before its capture
    for index in range(eager):
        if index:
            step()
        yield int(arrays.moved(token, None)[0])
    if count > eager:
        with _borrowed_stream(token.device) as stream:
            yield from _replayed(step, token, count - eager, stream)


@contextmanager
def _borrowed_stream(device: Any) -> Iterator[Any]:
    """One that nothing else uses meanwhile. No lock, as the collector may end this at any time."""
    idle = _idle_streams.setdefault(device.id, [])
    try:
        stream = idle.pop()
    except IndexError:
        with device:
            stream = runtime.cupy().cuda.Stream(non_blocking=True)
        _all_streams.append(stream)
    try:
        yield stream
    finally:
        idle.append(stream)


def _replayed(step: Callable[[], None], token: Array, count: int, stream: Any) -> Iterator[int]:
    cuda = runtime.cupy().cuda
    seen = np.frombuffer(cuda.alloc_pinned_memory(2 * token.nbytes), token.dtype, 2)
    with token.device, stream:
        stream.begin_capture()
        try:
            step()
        finally:
            graph = stream.end_capture()
        ends = cuda.Event(), cuda.Event()

    def start(turn: int) -> None:
        with token.device:
            graph.launch(stream)
            token.get(stream, out=seen[turn % 2 :][:1], blocking=False)
            ends[turn % 2].record(stream)

    try:
        start(0)
        for turn in range(count):
            if turn + 1 < count:
                start(turn + 1)
            ends[turn % 2].synchronize()
            yield int(seen[turn % 2])
    finally:
        stream.synchronize()  # before the step's memory is freed

"""Repeats a decoding step. On a GPU it becomes one graph, which runs a token ahead of the host."""

from collections.abc import Callable, Iterator

import numpy as np

from .. import arrays, runtime
from ..arrays import Array


def repeated(step: Callable[[], None], token: Array, count: int) -> Iterator[int]:
    """The first `count` values of token [1], which each step replaces with the next."""
    device = arrays.device_of(token)
    eager = count if device is None else min(count, 2)  # a call must have run before its capture
    for index in range(eager):
        if index:
            step()
        yield int(arrays.moved(token, None)[0])
    if count > eager:
        yield from _replayed(step, token, count - eager)


def _replayed(step: Callable[[], None], token: Array, count: int) -> Iterator[int]:
    cuda = runtime.cupy().cuda
    seen = np.frombuffer(cuda.alloc_pinned_memory(2 * token.nbytes), token.dtype, 2)
    with token.device, cuda.Stream(non_blocking=True) as stream:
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

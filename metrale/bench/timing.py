"""How calls are timed."""

import statistics
import time
from collections.abc import Callable, Sequence

from .. import runtime
from ..reference.gpu import ceil_div

_COLD_BYTES = 300_000_000
_MOST_SETS = 48
_LEAST_CALLS = 16
_REPLAYS, _WARM_REPLAYS = 9, 2
# A busy GPU lowers its clock to stay within its power limit, so it rests between measurements.
_REST_SECONDS, _REST_PER_WORK = 0.2, 3


def input_sets(bytes_per_set: float) -> int:
    """How many distinct inputs to rotate over, so that all but the smallest come from DRAM."""
    return min(_MOST_SETS, max(2, ceil_div(_COLD_BYTES, max(1, int(bytes_per_set)))))


def graph_microseconds(
    calls: Sequence[Callable[[], object]], *, before: Callable[[], object] = lambda: None
) -> float:
    """The time of one call, as the median over replays of a graph of all of them in a row.

    `before` is called ahead of each replay, and is not timed.
    """
    cuda = runtime.cupy().cuda
    calls = list(calls) * ceil_div(_LEAST_CALLS, len(calls))
    cuda.Device().synchronize()
    with cuda.Stream(non_blocking=True) as stream:
        before()
        for call in calls:
            call()
        stream.begin_capture()
        try:
            for call in calls:
                call()
        finally:
            graph = stream.end_capture()
        stream.synchronize()
        time.sleep(_REST_SECONDS)
        times = []
        for _ in range(_REPLAYS):
            before()
            start, end = cuda.Event(), cuda.Event()
            start.record()
            graph.launch()
            end.record()
            end.synchronize()
            times.append(cuda.get_elapsed_time(start, end) * 1e3 / len(calls))
    time.sleep(_REST_PER_WORK * sum(times) * len(calls) / 1e6)
    return statistics.median(times[_WARM_REPLAYS:])


def host_microseconds(call: Callable[[], object], repeats: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) * 1e6 / repeats

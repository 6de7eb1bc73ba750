"""How long another library's array is kept, with a stand-in for CuPy."""

import contextlib
import subprocess
import sys
import threading
import weakref
from types import SimpleNamespace

import pytest

from metrale.runtime import foreign_arrays

PATIENCE = 120


class Array:
    base, data = None, SimpleNamespace(device_id=0)


def pretend(patch, synchronize):
    event = SimpleNamespace(synchronize=synchronize)
    cuda = SimpleNamespace(
        Device=contextlib.nullcontext,
        Event=lambda block: event,
        get_current_stream=lambda: SimpleNamespace(record=lambda given: given),
    )
    patch.setattr(foreign_arrays, "cupy", lambda: SimpleNamespace(cuda=cuda))
    patch.setattr(foreign_arrays, "is_capturing", lambda device: False)


@pytest.mark.parametrize("fails", [True, False])
def test_an_array_is_kept_until_the_stream_has_passed(monkeypatch, fails):
    waits, passed, freed = (threading.Event() for _ in range(3))

    def synchronize():
        waits.set()
        passed.wait(PATIENCE)
        if fails:
            raise RuntimeError

    pretend(monkeypatch, synchronize)
    lent = Array()
    weakref.finalize(lent, freed.set)
    foreign_arrays.track(Array(), lent)
    del lent
    assert waits.wait(PATIENCE)
    assert not freed.is_set()
    passed.set()
    assert freed.wait(PATIENCE)


def test_the_collector_may_drop_a_view_during_a_call_and_a_call_may_come_at_exit():
    script = f"""
import atexit, runpy, pytest
globals().update(runpy.run_path({__file__!r}))
pretend(pytest.MonkeyPatch(), lambda: None)
out = Array()
atexit.register(foreign_arrays.order_owner_after_us, out)
foreign_arrays.track(out, Array())
for _ in range(20_000):
    view = Array()
    view.cycle = view
    foreign_arrays.track(view, Array())
    foreign_arrays.order_owner_after_us(out)
"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=PATIENCE)
    assert (ended.returncode, ended.stderr) == (0, b"")

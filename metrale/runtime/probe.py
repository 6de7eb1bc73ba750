"""Which GPU is current, found without initialising CUDA in this process.

A process that has initialised CUDA cannot fork workers that use it. So until the program itself
does that, a short-lived interpreter runs this file, which needs only the standard library.
"""

import ctypes
import subprocess
import sys
from functools import cache

_ATTRIBUTES = 75, 76, 16  # CUdevice_attribute: the compute capability's two parts, and the SMs


@cache
def driver_library() -> ctypes.CDLL | None:
    """Loading it initialises nothing."""
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def arch_and_sms() -> tuple[int, ...]:
    """Of this thread's GPU, or of the first. Empty if there is none."""
    cuda = driver_library()
    return () if cuda is None else _ask(cuda) or _ask_in_another_process()


def _ask(cuda: ctypes.CDLL) -> tuple[int, ...]:
    """Empty before cuInit, when each of these calls returns an error and does nothing."""
    number = ctypes.c_int()
    device = 0 if cuda.cuCtxGetDevice(ctypes.pointer(number)) else number.value
    values = []
    for attribute in _ATTRIBUTES:
        if cuda.cuDeviceGetAttribute(ctypes.pointer(number), attribute, device):
            return ()
        values.append(number.value)
    major, minor, sms = values
    return 10 * major + minor, sms


@cache
def _ask_in_another_process() -> tuple[int, ...]:
    command = [sys.executable, "-P", "-S", __file__]
    try:
        answer = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).stdout
        return tuple(map(int, answer.splitlines()[-1].split()))
    except (OSError, IndexError, ValueError):  # no interpreter, or a driver that crashes it
        return ()


if __name__ == "__main__" and (library := driver_library()):
    library.cuInit(0)
    print(*_ask(library))

"""Which GPU a launch plan is made for."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from typing import Any

from ..reference import H100, Gpu
from . import probe, setup

_assumed: ContextVar[Gpu | None] = ContextVar("assumed_gpu", default=None)


@cache
def cupy() -> Any:
    """The CuPy module. Raises `Unavailable` if no GPU can be used."""
    return setup.usable_cupy()


@cache
def why_unavailable() -> str | None:
    """What keeps the kernels from running here, and how to mend it; None if nothing does."""
    try:
        real_gpu(cupy().cuda.runtime.getDevice())
    except setup.Unavailable as error:
        return str(error)
    return None


def is_available() -> bool:
    """Whether there is a GPU that the kernels can run on. Asking initialises CUDA."""
    return why_unavailable() is None


def name_of(device: int) -> str:
    return cupy().cuda.runtime.getDeviceProperties(device)["name"].decode()


@cache
def real_gpu(device: int) -> Gpu:
    handle = cupy().cuda.Device(device)
    gpu = Gpu(int(handle.compute_capability), handle.attributes["MultiProcessorCount"])
    if gpu.arch < setup.OLDEST_ARCH:
        raise setup.Unavailable(
            f"GPU {device} is sm_{gpu.arch}; the kernels need sm_{setup.OLDEST_ARCH} or newer."
        )
    setup.require_nvrtc_for(gpu.arch)
    return gpu


def on_device(device: int | None) -> AbstractContextManager[object]:
    """Makes a GPU the current one; None stands for the host."""
    return nullcontext() if device is None else cupy().cuda.Device(device)


def bind_context() -> None:
    """The driver's calls need a current context, and a new thread has none."""
    cuda = cupy().cuda.runtime
    cuda.setDevice(cuda.getDevice())


def gpu_of(device: int) -> Gpu:
    """The GPU that kernels on this device are planned for."""
    return _assumed.get() or real_gpu(device)


def current_gpu() -> Gpu:
    """The GPU that twins mirror: the current device if it is sm_80 or newer, or else an H100.

    It never initialises CUDA, and the answer is the same before and after something else does.
    """
    assumed = _assumed.get()
    # Hopper's kernels run on no other tensor cores, while the portable ones run on any.
    if assumed and (assumed.is_hopper or assumed.tensor_cores):
        return assumed
    card = _probed_gpu()
    if assumed and card and card.arch != assumed.arch:
        return assumed._replace(tensor_cores=card.arch)
    return assumed or card or H100


def _probed_gpu() -> Gpu | None:
    found = probe.arch_and_sms()
    return Gpu(*found) if found and found[0] >= setup.OLDEST_ARCH else None


@contextmanager
def assume(gpu: Gpu) -> Iterator[None]:
    """Plan kernels and twins for another GPU. `Gpu(80, 108)` selects the portable kernels.

    If a card here can run those plans, the twins keep its tensor cores' rule and so its bytes,
    unless `gpu.tensor_cores` names others.
    """
    if not (
        isinstance(gpu, Gpu)
        and min(gpu.arch, gpu.tensor_cores or gpu.arch) >= setup.OLDEST_ARCH
        and gpu.sms >= 1
    ):
        raise ValueError(f"assume: gpu is {gpu!r}; it must be a Gpu of sm_80 or newer, with SMs")
    token = _assumed.set(gpu)
    try:
        yield
    finally:
        _assumed.reset(token)

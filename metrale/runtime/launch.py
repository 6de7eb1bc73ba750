"""Loads kernels and launches them on CuPy's current stream."""

import ctypes
import struct
import tempfile
import threading
from functools import cache
from typing import Any, NamedTuple

from ..reference.gpu import PORTABLE_CLUSTER
from . import compiler, setup
from .devices import bind_context, cupy, real_gpu
from .setup import checked

_TAIL_BYTES = 64  # the driver also reads the padding at the end of a structure


@cache
def _module(source: str, defines: tuple[tuple[str, object], ...], device: int) -> Any:
    code = compiler.cubin(source, dict(defines), compiler.target_of(real_gpu(device).arch))
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file, cupy().cuda.Device(device):
        file.write(code)
        file.flush()
        module = cupy().RawModule(path=file.name)
        module.compile()
    return module


class Kernel(NamedTuple):
    function: Any
    handle: Any
    parameters: struct.Struct
    offsets: list[int]
    device: int
    is_hopper: bool


@cache
def kernel(source: str, name: str, parameters: str, device: int, **defines: object) -> Kernel:
    """An `extern "C"` function of a file in `kernels/`, loaded on one device.

    `parameters` has a word for each parameter, in the letters of the `struct` module.
    The define HOPPER turns on the features of sm_90a.
    """
    is_hopper = bool(defines.get("HOPPER"))
    if is_hopper and not real_gpu(device).is_hopper:
        raise ValueError(f"Hopper kernels cannot run on sm_{real_gpu(device).arch}")
    with cupy().cuda.Device(device) as gpu:
        function = _module(source, tuple(defines.items()), device).get_function(name)
        limit = gpu.attributes["MaxSharedMemoryPerBlockOptin"]
        function.max_dynamic_shared_size_bytes = limit - function.shared_size_bytes
        handle = setup.driver().CUfunction(function.kernel.ptr)
    words = [f"{word}0P" for word in parameters.split()]  # "0P" aligns the next word
    offsets = [struct.calcsize("".join(words[:index])) for index in range(len(words))]
    return Kernel(function, handle, struct.Struct("".join(words)), offsets, device, is_hopper)


class Launch(threading.local):
    """A kernel with its grid, ready to be called again and again at little cost to the host.

    With `dependent`, the kernel may start before earlier ones end, and must call
    `wait_for_earlier_kernels`. Each thread gets its own copy of the buffers.

    `shared_percent` of an SM's possible shared memory is set aside, and the rest is L1 cache. Only
    kernels that agree on it can share an SM, and it holds for all launches of the kernel.
    """

    def __init__(
        self,
        kernel: Kernel,
        blocks: int | tuple[int, int],
        threads: int,
        *,
        shared_bytes: int = 0,
        cluster: int = 1,
        dependent: bool = False,
        shared_percent: int = 100,
    ) -> None:
        driver, cuda = setup.driver(), cupy().cuda
        attributes = []
        if dependent and kernel.is_hopper:
            attributes.append(_attribute("PROGRAMMATIC_STREAM_SERIALIZATION"))
            attributes[-1].value.programmaticStreamSerializationAllowed = 1
        if cluster > 1:
            attributes.append(_attribute("CLUSTER_DIMENSION"))
            size = attributes[-1].value.clusterDim
            size.x, size.y, size.z = cluster, 1, 1
        if cluster > PORTABLE_CLUSTER:
            names = driver.CUfunction_attribute
            allowed = names.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
            checked(driver.cuFuncSetAttribute(kernel.handle, allowed, 1))
        if shared_bytes:
            with cuda.Device(kernel.device):
                kernel.function.preferred_shared_memory_carveout = shared_percent
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY = (blocks, 1) if isinstance(blocks, int) else blocks
        config.gridDimZ = 1
        config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
        config.sharedMemBytes = shared_bytes
        config.attrs, config.numAttrs = attributes, len(attributes)

        buffer = ctypes.create_string_buffer(kernel.parameters.size + _TAIL_BYTES)
        addresses = [ctypes.addressof(buffer) + offset for offset in kernel.offsets]
        self._pointers = (ctypes.c_void_p * len(addresses))(*addresses)
        self._stream = 0
        self._state = (kernel, config, buffer, ctypes.addressof(self._pointers), cuda, driver)
        bind_context()

    def __call__(self, *arguments: object) -> None:
        kernel, config, buffer, pointers, cuda, driver = self._state
        if cuda.runtime.getDevice() != kernel.device:
            with cuda.Device(kernel.device):
                return self(*arguments)
        stream = cuda.get_current_stream(kernel.device).ptr
        if stream != self._stream:
            config.hStream, self._stream = driver.CUstream(stream), stream
        kernel.parameters.pack_into(buffer, 0, *arguments)
        result = driver.cuLaunchKernelEx(config, kernel.handle, pointers, 0)
        if result[0]:
            checked(result)


def _attribute(name: str) -> Any:
    driver = setup.driver()
    attribute = driver.CUlaunchAttribute()
    attribute.id = getattr(driver.CUlaunchAttributeID, f"CU_LAUNCH_ATTRIBUTE_{name}")
    return attribute

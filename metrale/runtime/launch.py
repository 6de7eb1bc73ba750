"""Loads kernels and launches them on CuPy's current stream."""

import ctypes
import tempfile
import threading
from functools import cache, lru_cache
from typing import Any, Generic

from ..reference.gpu import PORTABLE_CLUSTER, Gpu
from . import compiler, setup
from .devices import bind_context, cupy, real_gpu
from .kernels import Kernel, P, Variant
from .setup import checked
from .structs import size_of


@cache
def load(variant: Variant, device: int) -> Any:
    """Compiles a variant, unless it is on disk, and gives its function on one device."""
    gpu = real_gpu(device)
    if variant.is_hopper and not gpu.is_hopper:
        raise ValueError(f"Hopper kernels cannot run on sm_{gpu.arch}")
    name, code = compiler.cubin(variant, compiler.target_of(gpu.arch))
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file, cupy().cuda.Device(device) as own:
        file.write(code)
        file.flush()
        function = cupy().RawModule(path=file.name).get_function(name)
        limit = own.attributes["MaxSharedMemoryPerBlockOptin"]
        function.max_dynamic_shared_size_bytes = limit - function.shared_size_bytes
    return function


class Launch(threading.local, Generic[P]):
    """A kernel with its grid, ready to be called again and again at little cost to the host.

    With `pdl`, the kernel may start before earlier ones end, and must call `pdl_wait`.

    `carveout` is the percentage of an SM's possible shared memory that is set aside; the rest is
    L1 cache. Only kernels that agree on it can share an SM. It is set if there are `shared_bytes`,
    and holds for all launches of the variant.
    """

    def __init__(
        self,
        variant: Variant[P],
        device: int,
        blocks: int | tuple[int, int],
        threads: int,
        *,
        shared_bytes: int = 0,
        cluster: int = 1,
        pdl: bool = False,
        carveout: int = 100,
    ) -> None:
        driver, cuda = setup.driver(), cupy().cuda
        function, attributes = load(variant, device), []
        with cuda.Device(device):
            handle = driver.CUfunction(function.kernel.ptr)
        if pdl and variant.is_hopper:
            attributes.append(_attribute("PROGRAMMATIC_STREAM_SERIALIZATION"))
            attributes[-1].value.programmaticStreamSerializationAllowed = 1
        if cluster > 1:
            attributes.append(_attribute("CLUSTER_DIMENSION"))
            size = attributes[-1].value.clusterDim
            size.x, size.y, size.z = cluster, 1, 1
        if cluster > PORTABLE_CLUSTER:
            names = driver.CUfunction_attribute
            allowed = names.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
            checked(driver.cuFuncSetAttribute(handle, allowed, 1))
        if shared_bytes:
            with cuda.Device(device):
                function.preferred_shared_memory_carveout = carveout
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY = (blocks, 1) if isinstance(blocks, int) else blocks
        config.gridDimZ = 1
        config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
        config.sharedMemBytes = shared_bytes
        config.attrs, config.numAttrs = attributes, len(attributes)

        # Each thread has its own, since this class is thread-local.
        buffer = ctypes.create_string_buffer(size_of(variant.kernel.params))
        self._pointer, self._stream = ctypes.c_void_p(ctypes.addressof(buffer)), 0
        packed, pointers = memoryview(buffer).cast("B"), ctypes.addressof(self._pointer)
        self._state = handle, device, config, packed, pointers, cuda, driver
        bind_context()

    def __call__(self, params: P) -> None:
        handle, device, config, packed, pointers, cuda, driver = self._state
        if cuda.runtime.getDevice() != device:
            with cuda.Device(device):
                return self(params)
        stream = cuda.get_current_stream(device).ptr
        if stream != self._stream:
            config.hStream, self._stream = driver.CUstream(stream), stream
        packed[:] = params  # type: ignore[call-overload]
        result = driver.cuLaunchKernelEx(config, handle, pointers, 0)
        if result[0]:
            checked(result)


@lru_cache(maxsize=4096)
def launch_of(
    kernel: Kernel,
    device: int,
    gpu: Gpu,
    blocks: int | tuple[int, int],
    threads: int,
    shared_bytes: int = 1,
    pdl: bool = True,
    **traits: object,
) -> Launch:
    """For the small kernels that run between GEMMs.

    Asking for shared memory gives the SMs the GEMMs' carveout, so that both can be resident.
    """
    variant = kernel.variant(gpu, **traits)
    return Launch(variant, device, blocks, threads, shared_bytes=shared_bytes, pdl=pdl)


def _attribute(name: str) -> Any:
    driver = setup.driver()
    attribute = driver.CUlaunchAttribute()
    attribute.id = getattr(driver.CUlaunchAttributeID, f"CU_LAUNCH_ATTRIBUTE_{name}")
    return attribute

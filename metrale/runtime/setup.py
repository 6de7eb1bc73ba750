"""Finds the driver, CuPy and NVRTC, and says how to mend what is missing."""

import importlib
from types import ModuleType
from typing import Any

OLDEST_ARCH = 80
OLDEST_NVRTC = 12, 4
_LAST_OF_CUDA_12 = 12, 9


class Unavailable(RuntimeError):
    """Something that the GPU path needs is missing. The message says how to get it."""


def install_command(cuda_major: int | None = None) -> str:
    """By default for the CUDA of the installed cuda-bindings, or for 12."""
    try:
        installed = int(importlib.import_module("cuda.bindings").__version__.split(".")[0])
    except ImportError:
        installed = 12
    cuda_major = cuda_major or installed
    return f'pip install "cupy-cuda{cuda_major}x[ctk]>=14" "cuda-bindings=={cuda_major}.*"'


def _import(module: str, package: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        is_absent = isinstance(error, ModuleNotFoundError) and module.startswith(error.name or "?")
        cause = "is not installed" if is_absent else f"cannot be imported ({error})"
        raise Unavailable(f"{package} {cause}. Run: {install_command()}") from error


def checked(result: tuple[Any, ...]) -> Any:
    """The value of a cuda.bindings call, which returns a status and then its outputs."""
    status, *values = result
    if status:
        raise RuntimeError(f"CUDA reported {status.name}")
    return values[0] if len(values) == 1 else values


def driver() -> ModuleType:
    return _import("cuda.bindings.driver", "cuda-bindings")


def driver_version() -> tuple[int, int]:
    """The newest CUDA that the driver supports."""
    bindings = driver()
    try:
        version = checked(bindings.cuDriverGetVersion())
    except RuntimeError as error:
        raise Unavailable(
            "No NVIDIA driver was found. If this machine has an NVIDIA GPU, install its driver "
            "(on Ubuntu: sudo ubuntu-drivers install)."
        ) from error
    return version // 1000, version % 1000 // 10


def nvrtc() -> ModuleType:
    bindings = _import("cuda.bindings.nvrtc", "cuda-bindings")
    try:
        version = tuple(checked(bindings.nvrtcVersion()))
    except RuntimeError as error:
        raise Unavailable(
            f"NVRTC, CUDA's compiler library, was not found. Run: {install_command()}"
        ) from error
    if version < OLDEST_NVRTC:
        raise _too_old(version, "the kernels, which need {}.{}".format(*OLDEST_NVRTC))
    return bindings


def require_nvrtc_for(arch: int) -> None:
    bindings = nvrtc()
    if arch not in checked(bindings.nvrtcGetSupportedArchs()):
        raise _too_old(tuple(checked(bindings.nvrtcVersion())), f"this GPU, which is sm_{arch}")


def _too_old(version: tuple[int, ...], purpose: str) -> Unavailable:
    major, minor = version
    if major == 12 and version >= _LAST_OF_CUDA_12:
        remedy = f"pip uninstall -y cupy-cuda12x && {install_command(13)}"
    else:
        remedy = f'pip install --upgrade "cuda-toolkit[nvrtc]=={major}.*"'
    return Unavailable(f"NVRTC {major}.{minor} is too old for {purpose}. Run: {remedy}")


def import_cupy() -> ModuleType:
    cupy = _import("cupy", "CuPy")
    if int(cupy.__version__.split(".")[0]) < 14:
        raise Unavailable(f"CuPy {cupy.__version__} has no bfloat16. Run: {install_command()}")
    return cupy


def usable_cupy() -> ModuleType:
    """CuPy, once it and NVRTC are known to suit the driver, and a GPU is seen."""
    supported, _ = driver_version()
    cupy = import_cupy()
    built_for = cupy.cuda.driver.get_build_version() // 1000
    if built_for > supported:
        raise Unavailable(
            f"This CuPy is built for CUDA {built_for}, but the driver supports only CUDA "
            f"{supported}. Update the driver, or run: pip uninstall -y cupy-cuda{built_for}x && "
            f"{install_command(12)}"
        )
    compiles_for, _ = checked(nvrtc().nvrtcVersion())
    if compiles_for > supported:
        raise Unavailable(
            f"NVRTC is that of CUDA {compiles_for}, but the driver supports only CUDA {supported}. "
            f"Update the driver, or run: {install_command(12)}"
        )
    try:
        cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        raise Unavailable(
            f"The driver offers no GPU ({error}). Check nvidia-smi and CUDA_VISIBLE_DEVICES."
        ) from error
    return cupy

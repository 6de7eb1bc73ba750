"""Compiles kernels with NVRTC, and keeps the cubins on disk. No GPU is needed."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

from . import setup
from .setup import checked

SOURCES = Path(__file__).parent.parent / "kernels"

_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path:
    if chosen := os.environ.get("METRALE_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "metrale"


def target_of(arch: int) -> str:
    """Hopper's kernels use wgmma, which only sm_90a has. The portable ones need no such target."""
    return "sm_90a" if arch == 90 else f"sm_{arch}"


def cubin(source: str, defines: Mapping[str, object], target: str) -> bytes:
    """The machine code of `kernels/<source>` for a target such as "sm_90a"."""
    # No fused or flushed arithmetic that the source does not spell out: the twins must follow it.
    options = [f"-arch={target}", "-std=c++17", "-default-device", "--fmad=false", "--ftz=false"]
    options += [f"-D{name}={value}" for name, value in sorted(defines.items())]
    text = (SOURCES / source).read_bytes()
    headers = {
        path.relative_to(SOURCES).as_posix(): path.read_bytes()
        for path in sorted(SOURCES.rglob("*.cuh"))
    }
    inputs = (checked(setup.nvrtc().nvrtcVersion()), options, text, headers)
    path = cache_folder() / f"{hashlib.sha256(repr(inputs).encode()).hexdigest()}.cubin"
    if (code := _read(path)) is None:
        code = _compile(source, text, headers, options)
        _write(path, code)
    return code


def _compile(name: str, text: bytes, headers: dict[str, bytes], options: list[str]) -> bytes:
    nvrtc = setup.nvrtc()
    names = [header.encode() for header in headers]
    program = checked(
        nvrtc.nvrtcCreateProgram(text, name.encode(), len(names), list(headers.values()), names)
    )
    try:
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        if failed:
            log = bytes(checked(nvrtc.nvrtcGetProgramLogSize(program)))
            checked(nvrtc.nvrtcGetProgramLog(program, log))
            reason = log.rstrip(b"\0").decode(errors="replace")
            raise RuntimeError(f"{name} did not compile with {' '.join(options)}:\n{reason}")
        code = bytes(checked(nvrtc.nvrtcGetCUBINSize(program)))
        checked(nvrtc.nvrtcGetCUBIN(program, code))
        return code
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _read(path: Path) -> bytes | None:
    """A damaged cubin can crash the driver, so each file ends with the digest of its code."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    code, digest = stored[:-_DIGEST_BYTES], stored[-_DIGEST_BYTES:]
    return code if hashlib.sha256(code).digest() == digest else None


def _write(path: Path, code: bytes) -> None:
    """A cache that cannot be written only costs the next process a compile."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder) / path.name
            draft.write_bytes(code + hashlib.sha256(code).digest())
            draft.replace(path)

"""Compiles kernels with NVRTC, and keeps the cubins on disk. No GPU is needed."""

import contextlib
import hashlib
import os
import re
import tempfile
from pathlib import Path
from typing import NamedTuple

from . import setup
from .kernels import Variant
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


class Cubin(NamedTuple):
    name: str
    """The kernel's mangled name."""
    code: bytes


def cubin(variant: Variant, target: str) -> Cubin:
    """For a target such as "sm_90a"."""
    try:
        return compiled(variant.source(), variant.name, target)
    except RuntimeError as error:
        error.add_note(variant.traits)
        raise


def compiled(source: str, name: str, target: str) -> Cubin:
    """The kernel that `name` instantiates. The source may include any file in `kernels/`."""
    # No fused or flushed arithmetic that the source does not spell out: the twins must follow it.
    options = [f"-arch={target}", "-std=c++17", "-default-device", "--fmad=false", "--ftz=false"]
    headers = _included(source.encode(), {})
    inputs = (checked(setup.nvrtc().nvrtcVersion()), options, name, source, headers)
    path = cache_folder() / f"{hashlib.sha256(repr(inputs).encode()).hexdigest()}.cubin"
    if (found := _read(path)) is None:
        found = _compile(name, source, headers, options)
        _write(path, found)
    return found


def _included(text: bytes, headers: dict[str, bytes]) -> dict[str, bytes]:
    for name in map(bytes.decode, re.findall(rb'^#include "(.+)"', text, re.MULTILINE)):
        if name not in headers:
            headers[name] = (SOURCES / name).read_bytes()
            _included(headers[name], headers)
    return headers


def _compile(name: str, source: str, headers: dict[str, bytes], options: list[str]) -> Cubin:
    nvrtc = setup.nvrtc()
    names = [header.encode() for header in headers]
    program = checked(
        nvrtc.nvrtcCreateProgram(
            source.encode(), b"variant.cu", len(names), list(headers.values()), names
        )
    )
    try:
        checked(nvrtc.nvrtcAddNameExpression(program, name.encode()))
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        if failed:
            log = bytes(checked(nvrtc.nvrtcGetProgramLogSize(program)))
            checked(nvrtc.nvrtcGetProgramLog(program, log))
            reason = log.rstrip(b"\0").decode(errors="replace")
            raise RuntimeError(f"{name} did not compile with {options[0]}:\n{reason}")
        code = bytes(checked(nvrtc.nvrtcGetCUBINSize(program)))
        checked(nvrtc.nvrtcGetCUBIN(program, code))
        return Cubin(checked(nvrtc.nvrtcGetLoweredName(program, name.encode())).decode(), code)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _read(path: Path) -> Cubin | None:
    """A damaged cubin can crash the driver, so each file ends with the digest of the rest."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    contents, digest = stored[:-_DIGEST_BYTES], stored[-_DIGEST_BYTES:]
    name, _, code = contents.partition(b"\n")
    return Cubin(name.decode(), code) if hashlib.sha256(contents).digest() == digest else None


def _write(path: Path, found: Cubin) -> None:
    """A cache that cannot be written only costs the next process a compile."""
    contents = f"{found.name}\n".encode() + found.code
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder) / path.name
            draft.write_bytes(contents + hashlib.sha256(contents).digest())
            draft.replace(path)

"""`metrale doctor`."""

import os
import platform
from collections.abc import Callable

import ml_dtypes
import numpy as np
import typer

from .. import __version__, gemm, nvfp4, runtime
from ..reference.floats import BF16
from ..reference.rules import RULES
from ..runtime import compiler, probe, setup
from ..testing import exponential, tensor_cores
from .options import JsonFlag
from .terminal import print_json, say


def doctor(as_json: JsonFlag = False) -> None:
    """Say what was found on this machine, and how to mend what was not.

    The exit status is 1 if there is an NVIDIA driver but the kernels cannot run, or if the
    card's tensor cores or its exponential do not follow the twins' rules.
    """
    findings: dict[str, dict[str, object]] = {}
    for name, find in _PROBES.items():
        if not all(findings[need]["ok"] for need in _NEEDS.get(name, ())):
            findings[name] = {"ok": False, "detail": "Not tried, for want of the above."}
            continue
        try:
            findings[name] = {"ok": True, "detail": find()}
        except RuntimeError as error:
            findings[name] = {"ok": False, "detail": str(error)}

    runs = findings["kernels"]["ok"]
    works = runs and findings["rule"]["ok"] and findings["ex2"]["ok"]
    if as_json:
        print_json(findings)
    else:
        for name, finding in findings.items():
            say(f"{'ok' if finding['ok'] else 'NO':<3}{name:<9}{finding['detail']}")
        if works:
            say("Kernels and twins work.")
        elif runs:
            say("The kernels run, but the twins may not give their bytes.")
        else:
            say("The NumPy twins work; the kernels do not.")
    if probe.driver_library() and not works:
        raise typer.Exit(1)


def _package() -> str:
    return (
        f"{__version__}, with Python {platform.python_version()}, NumPy {np.__version__} "
        f"and ml_dtypes {ml_dtypes.__version__}"
    )


def _cache() -> str:
    folder = compiler.cache_folder()
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise RuntimeError(
            f"{folder} cannot be written, so each process compiles anew. Set METRALE_CACHE_DIR."
        )
    return f"{folder}, with {len(list(folder.glob('*.cubin')))} compiled files"


def _driver() -> str:
    return "supports CUDA {}.{}".format(*setup.driver_version())


def _cupy() -> str:
    cupy = setup.import_cupy()
    return f"{cupy.__version__}, for CUDA {cupy.cuda.driver.get_build_version() // 1000}"


def _nvrtc() -> str:
    return "{}.{}".format(*setup.checked(setup.nvrtc().nvrtcVersion()))


def _device() -> int:
    return runtime.cupy().cuda.runtime.getDevice()


def _gpu() -> str:
    device = _device()
    gpu = runtime.real_gpu(device)
    return f"{runtime.name_of(device)}, sm_{gpu.arch}, {gpu.sms} SMs"


def _rule() -> str:
    device, operands = _device(), tensor_cores.seeded_operands()
    gpu, sums = runtime.real_gpu(device), tensor_cores.card_sums(operands, device)
    rule, wrong = gpu.rule, tensor_cores.differences(sums, operands, gpu)
    if not wrong:
        return (
            f"{rule.name}'s ({rule.products} products a step, cut at 2^(top-{rule.kept_bits})) "
            f"gave all {sums.size:,} of the tensor cores' BF16 and FP16 sums"
        )
    by_kind = ", ".join(f"{kind}: {count:,}" for kind, count in wrong.items())
    found = (
        f"{sum(wrong.values()):,} of {sums.size:,} sums differ from {rule.name}'s rule, which the "
        f"twins use for sm_{gpu.arch} ({by_kind}). On such inputs the twins' products and "
        "attention will not have this card's bytes, which does not make the kernels wrong."
    )
    for other in (gpu._replace(tensor_cores=arch) for arch in RULES):
        if not tensor_cores.differences(sums, operands, other):
            raise RuntimeError(
                f"{found} {other.rule.name}'s rule gives them all, so run the twins under "
                f"runtime.assume({other})"
            )
    raise RuntimeError(f"{found} No known rule fits, so compare by metrale.testing's bounds.")


def _ex2() -> str:
    inputs = exponential.seeded_inputs()
    wrong = exponential.differences(exponential.card_powers(inputs, _device()), inputs)
    if len(wrong):
        raise RuntimeError(
            f"{len(wrong):,} of {len(inputs):,} results of ex2.approx differ from an H100's, "
            f"which the twins repeat; one is that of {wrong[0]!s}. The twins' attention will not "
            "have this card's bytes, which does not make the kernels wrong. Compare by "
            "metrale.testing's bounds."
        )
    return f"the twins' rule gave all {len(inputs):,} of the card's exponentials"


def _kernels() -> str:
    values = np.random.default_rng(0).standard_normal((64, 256)).astype(BF16)
    twin, gpu = (
        gemm.linear(x[:2], nvfp4.quantize(x)) for x in (values, runtime.cupy().asarray(values))
    )
    if gpu.get().tobytes() != twin.tobytes():
        raise RuntimeError("They run, but their bytes differ from the twin's. Run: metrale check")
    return "a small product ran, and gave the twin's bytes"


_NEEDS = {
    "GPU": ("driver", "CuPy", "NVRTC"),
    "rule": ("GPU",),
    "ex2": ("GPU",),
    "kernels": ("GPU",),
}
_PROBES: dict[str, Callable[[], str]] = {
    "metrale": _package,
    "cache": _cache,
    "driver": _driver,
    "CuPy": _cupy,
    "NVRTC": _nvrtc,
    "GPU": _gpu,
    "rule": _rule,
    "ex2": _ex2,
    "kernels": _kernels,
}

"""Checks a card's `ex2.approx.ftz.f32` against the twins' rule, for `metrale doctor`."""

import numpy as np

from .. import runtime
from ..common import arrays
from ..reference import Gpu
from ..reference.ex2 import ex2
from ..reference.floats import F32, round_to
from ..reference.gpu import ceil_div
from ..runtime import Kernel, Launch, Variant
from ..runtime.structs import I32, Pointer, Struct

_THREADS, _INPUTS_OF_A_KIND = 256, 1 << 15


class Ex2Params(Struct):
    x: Pointer
    y: Pointer
    count: I32


EX2 = Kernel("testing/ex2.cu", "testing::ex2_values", Ex2Params)


def seeded_inputs() -> np.ndarray:
    """Fractions, the whole finite range, any bits, and the edges."""
    random = np.random.default_rng(0)
    fractions, finite = (random.uniform(-most, most, _INPUTS_OF_A_KIND) for most in (1, 130))
    any_bits = random.integers(0, 1 << 32, _INPUTS_OF_A_KIND, np.uint32).view(F32)
    whole = np.arange(-150, 130, dtype=F32)
    beside = [np.nextafter(whole, F32.type(limit)) for limit in (-np.inf, np.inf)]
    specials = np.array([-0.0, np.inf, -np.inf, np.nan], F32)
    parts = fractions.astype(F32), finite.astype(F32), any_bits, whole, *beside, specials
    return np.concatenate(parts)


def variant(gpu: Gpu) -> Variant[Ex2Params]:
    return EX2.variant(gpu, THREADS=_THREADS)


def card_powers(inputs: np.ndarray, device: int) -> np.ndarray:
    """Of a vector of float32, on the host."""
    x, y = arrays.moved(inputs, device), runtime.empty(inputs.shape, F32, device)
    launch = Launch(variant(runtime.real_gpu(device)), device, ceil_div(x.size, _THREADS), _THREADS)
    launch(Ex2Params(x.data.ptr, y.data.ptr, x.size))
    return arrays.moved(y, None)


def differences(powers: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    """The inputs whose powers are not the twin's, NaN payloads aside."""
    actual, expected = (round_to(y, F32).view(np.uint32) for y in (powers, ex2(inputs)))
    return inputs[actual != expected]

"""Each weight format keeps the promises of the interface."""

import pickle

import numpy as np
import pytest
from helpers import any_tensor, assert_same_bytes, gaussian, moe, products

from metrale import nvfp4
from metrale.common import arrays
from metrale.formats.weights import TENSOR_TYPES, format_of
from metrale.reference import H100
from metrale.reference.floats import F16, F32
from metrale.reference.formats import weights as twins

WEIGHTS = {
    "bf16": gaussian(0, 40, 80),
    "fp16": gaussian(0, 40, 80, dtype=F16),
    "nvfp4": nvfp4.quantize(gaussian(0, 40, 80)),
    "nvfp4-divided-by-row": any_tensor(0, 40, 80, divides=True),
}
each_weight = pytest.mark.parametrize("w", WEIGHTS.values(), ids=WEIGHTS)


def values(w):
    return format_of(w).dequantize(w, F32)


def test_every_quantised_format_is_tested_here_and_compiled_into_each_gemm():
    quantized = [w for w in WEIGHTS.values() if format_of(w).is_quantized]
    assert {type(w) for w in quantized} == set(TENSOR_TYPES)
    variants = [*products.variants(H100), *moe.variants(H100)]
    for w in quantized:
        kernels = {each.kernel.source for each in variants if format_of(w).cuda_type in each.traits}
        assert kernels >= {
            "gemm/small_m/kernel.cu",
            "gemm/large_m/kernel.cu",
            "moe/small_m.cu",
            "moe/large_m.cu",
        }


@each_weight
def test_taking_and_joining_rows_keeps_their_values(w):
    own, order = format_of(w), np.arange(40)[::-1]
    joined = own.concatenate([own.take(w, order), own.take(w, slice(3, 9))])
    assert format_of(joined) is own
    assert_same_bytes(values(joined), np.concatenate([values(w)[order], values(w)[3:9]]))


@each_weight
def test_moving_and_copying_keep_the_bytes(w, device):
    own, index = format_of(w), arrays.parse_device("device", device)
    placed = own.moved(w, index)
    assert (format_of(placed), own.device_of(placed)) == (own, index)
    assert_same_bytes(own.frozen_copy(own.moved(placed, None)), w)
    assert sum(own.memory(40 * 80, placed.nbytes).values()) == placed.nbytes


@each_weight
def test_the_twin_decodes_the_same_values(w):
    twin = format_of(w).twin
    assert twins.format_of(w) is twin is pickle.loads(pickle.dumps(twin))
    decoded = twin.decoded(w, slice(None), F32)
    np.testing.assert_allclose(decoded * twin.multipliers(w)[:, None], values(w), rtol=1e-6)
    (chunks,) = twin.chunks(w, slice(None), F32, np.array([[0], [1], [-1]]))
    np.testing.assert_array_equal(np.hstack(chunks), np.pad(decoded, ((0, 0), (0, 112))))

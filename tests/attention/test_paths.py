"""Each variant of the attention and KV kernels against the twin, byte for byte."""

from functools import partial

import numpy as np
import pytest
from helpers import A100, assert_all_same, assert_same_bytes, gaussian, on, wild
from helpers.turboquant import (
    attend_on,
    both,
    every_format,
    exercise,
    filled,
    stored,
    tokens,
)

from metrale import runtime, turboquant
from metrale.reference import H100, Gpu
from metrale.reference.floats import BF16, F16, F32
from metrale.reference.turboquant import Plan, plan

pytestmark = pytest.mark.gpu


@every_format
@pytest.mark.parametrize(
    ("head_dim", "dtype"),
    [
        (32, F16),
        (48, BF16),
        (64, BF16),
        (96, F16),
        (100, F32),
        (128, BF16),
        (240, BF16),
        (256, F16),
    ],
)
def test_every_head_size(bits, head_dim, dtype):
    k, v, q = (
        wild(i, 2, 230, 2 + 4 * (i == 2), head_dim, dtype=dtype, exponents=(-5, 2))
        for i in range(3)
    )

    def run(device):
        cache = filled(
            device, k[:, :200], v[:, :200], counts=[200, 67], spare=31, bits=bits, seed=7
        )
        step = attend_on(device, q[:, :1], cache, k[:, :1], v[:, :1], dtype=F32)
        chunk = attend_on(device, q[:, 200:], cache, k[:, 200:], v[:, 200:], dtype=F32)
        return [*step, *chunk, *stored(cache), *cache.decode()]

    both(run)


@every_format
@pytest.mark.parametrize(
    ("gpu", "lengths", "heads", "group", "count"),
    [
        (H100, [5000], 1, 4, 1),  # many chains
        (H100, [0, 1, 4, 5, 36, 67, 68, 69, 99, 100], 3, 8, 1),
        (Gpu(90, 1), [40000], 1, 1, 1),  # several tiles in each chain
        (H100, [200] * 40, 4, 16, 1),
        (Gpu(90, 2), [9000, 30, 2500, 0, 100, 64, 1100, 3], 1, 1, 1),
        (Gpu(90, 1), [1500, 600] * 9, 1, 2, 1),
        (Gpu(90, 2), [300, 0], 2, 3, 150),
        (H100, [700], 1, 40, 2),
        (A100, [1300, 40], 2, 4, 1),
        (A100, [90], 1, 5, 70),
        (Gpu(89, 4), [500, 90], 1, 5, 30),
    ],
)
def test_every_way_of_sharing_out(bits, gpu, lengths, heads, group, count):
    both(partial(exercise, gpu, bits, lengths, heads, group, count, 64))


@every_format
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_extreme_values(bits, dtype):
    k, v = tokens(0, 8, 120, 1, 64, F32)
    huge, tiny = (1e30, 1e-38) if dtype == BF16 else (15000, 1e-7)
    k[0] *= huge
    v[1] *= huge
    k[2], v[2] = k[2] * tiny, v[2] * tiny
    k[3, :70], v[3, 30:] = 0, -0.0
    k, v = (side.clip(-4 * huge, 4 * huge).astype(dtype) for side in (k, v))
    k[4, 50, 0, 3], v[5, 50, 0, 3], v[6, 9, 0, 0], k[7, 110, 0, 1] = np.nan, np.inf, np.nan, -np.inf
    q = gaussian(5, 8, 120, 2, 64, dtype=dtype)

    def run(device):
        cache = turboquant.Cache(8, 1, 64, 120, bits=bits, device=device)
        return [*attend_on(device, q, cache, k, v, dtype=F32), *stored(cache), *cache.decode()]

    both(run)


@pytest.mark.parametrize(("dtype", "exponents"), [(F16, (-24, 3)), (F32, (-145, -120))])
def test_other_types_are_rounded_into_a_bf16_cache(dtype, exponents):
    k = wild(0, 1, 99, 1, 64, dtype=dtype, exponents=exponents)

    def run(device):
        cache = turboquant.Cache(1, 1, 64, 99, dtype=BF16, device=device)
        return [*attend_on(device, k, cache, k, k), *stored(cache)]

    both(run)


@pytest.mark.parametrize(("head_dim", "dtype"), [(32, F32), (80, BF16), (128, F16), (256, F32)])
def test_rotated_queries(head_dim, dtype):
    q = wild(0, 5, 3, head_dim, dtype=dtype)
    both(lambda device: turboquant.rotate_queries(on(device, q), seed=42, layer=3))


@pytest.mark.parametrize(
    ("parts", "columns", "dtype"), [(1, 1, F32), (3, 200, BF16), (70, 64, F16)]
)
def test_merged_results(parts, columns, dtype):
    outputs, lses = (
        gaussian(0, parts, 5, 7, columns, dtype=dtype),
        gaussian(1, parts, 5, 7, dtype=F32, sigma=9),
    )
    lses[lses < -5], lses[0, 1, 1], lses[0, 2, 2] = -np.inf, np.nan, np.inf
    both(lambda device: turboquant.merge(on(device, outputs), on(device, lses), dtype=F32))


@every_format
def test_a_graph_decodes_and_reports_an_overflow(cp, bits):
    """Each replay is several steps, so that one step's kernels overlap the next's."""
    steps, replays = 10, 8
    (k, v), q = tokens(0, 2, 150, 2, 64), gaussian(5, 2, steps * replays, 4, 64)
    twin = filled("cpu", k[:, :70], v[:, :70], counts=[70, 0], spare=80, bits=bits)
    cache, sources = twin.to("cuda"), (q, k[:, 70:], v[:, 70:])
    inputs = [[on("cuda", x[:, i : i + 1]) for x in sources] for i in range(steps)]
    turboquant.attend(inputs[0][0], twin.to("cuda"), k=inputs[0][1], v=inputs[0][2])
    cp.cuda.Device().synchronize()
    with cp.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        outputs = [turboquant.attend(a, cache, k=b, v=c) for a, b, c in inputs]
        graph = stream.end_capture()
        for first in range(0, steps * replays, steps):
            taken = [[x[:, i : i + 1].copy() for x in sources] for i in range(first, first + steps)]
            for arrays, values in zip(inputs, taken, strict=True):
                for array, value in zip(arrays, values, strict=True):
                    array.set(value)
            graph.launch()
            assert_all_same(outputs, [turboquant.attend(a, twin, k=b, v=c) for a, b, c in taken])
        assert_all_same(stored(cache), stored(twin))

        graph.launch()
        with pytest.raises(ValueError, match=r"request 0 was dropped.*capacity"):
            turboquant.attend(inputs[0][0], cache)
        assert cache.lengths.tolist() == [150, 90]
        assert_same_bytes(cache.decode()[1][0], twin.decode()[1][0])


@pytest.mark.parametrize("count", [4096, 5000])
def test_the_portable_merge_of_thousands_of_queries(cp, count):
    """Hopper's own plan for so many queries is the prefill kernel, which needs no merge here."""
    k, v = tokens(0, 1, 1, 8, 128, BF16)
    cache = filled("cuda", k, v, bits=16)
    assert isinstance(plan(cache.layout, count, 4, gpu=A100), Plan)
    with runtime.assume(A100):
        output = turboquant.attend(cp.zeros((1, count, 32, 128), BF16), cache)
    assert_same_bytes(output, v.repeat(count, axis=1).repeat(4, axis=2))


def test_a_graph_drops_a_wild_count(cp):
    k, v = (on("cuda", x) for x in tokens(0, 3, 5, 1, 32))
    cache, counts = turboquant.Cache(3, 1, 32, 99, device="cuda"), cp.asarray([1, 1, 1])
    cache.append(k, v, counts=counts)
    counts.set(np.array([-1, 4, 2**32 + 1]))
    cp.cuda.Device().synchronize()
    with cp.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        cache.reset(1)
        cache.append(k, v, counts=counts)
        stream.end_capture().launch()
        with pytest.raises(ValueError, match=r"request 0, 2 was dropped.*count"):
            cache.decode()
        assert cache.lengths.tolist() == [1, 4, 1]


@pytest.mark.parametrize(("bits", "capacity"), [(4, 1 << 24), ("qjl", 1 << 26), (16, 1 << 23)])
def test_a_cache_of_over_4_gib(bits, capacity):
    """The second request starts beyond 2^31 bytes, and the third beyond 2^32."""
    (k, v), q = tokens(0, 3, 200, 1, 128), gaussian(5, 3, 1, 4, 128)
    big, small = filled("cuda", k, v, spare=capacity, bits=bits), filled("cpu", k, v, bits=bits)
    assert max(array[0].nbytes for array in big.view(BF16).store.storage.values()) > 2**31
    assert_all_same(
        [*attend_on("cuda", q, big), *stored(big), *big.decode()],
        [*attend_on("cpu", q, small), *stored(small), *small.decode()],
    )

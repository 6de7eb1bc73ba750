"""Streams, graphs and threads."""

import gc
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import any_tensor, assert_same_bytes, gaussian, on
from helpers.moe import choices, layer

from metrale import gemm, moe, nvfp4, runtime
from metrale.reference.floats import BF16, F32

pytestmark = pytest.mark.gpu
every_path = pytest.mark.parametrize(("m", "k"), [(1, 1024), (16, 1024), (70, 1024), (64, 8192)])

SLOW_COPY = """
extern "C" __global__ void slow_copy(unsigned short* to, const unsigned short* from, int count) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
  for (long long start = clock64(); clock64() - start < 20000000;) {}
  for (int i = threadIdx.x; i < count; i += blockDim.x) to[i] = from[i];
}
"""


def arriving_late(cp, values):
    """An array that is NaN until a slow kernel, which lets its successor start early, fills it."""
    source, late = cp.asarray(values), cp.asarray(np.full_like(values, np.nan))
    cp.RawKernel(SLOW_COPY, "slow_copy")((1,), (1024,), (late, source, np.int32(values.size)))
    return late


def captured(stream, call):
    call()
    stream.begin_capture()
    result = call()
    return stream.end_capture(), result


@every_path
@pytest.mark.parametrize("late", ["x", "w", "bias"])
def test_a_slow_producer_is_waited_for(cp, m, k, late):
    given = {"x": gaussian(0, m, k), "w": gaussian(1, 250, k), "bias": gaussian(2, 250)}
    with cp.cuda.Stream(non_blocking=True):
        arguments = {name: cp.asarray(value) for name, value in given.items()}
        gemm.linear(**arguments)
        y = gemm.linear(**arguments | {late: arriving_late(cp, given[late])})
        for value in given.values():  # takes the memory that was just dropped
            cp.full(value.shape, 0x7FFF, np.uint16)
        assert_same_bytes(y, gemm.linear(**given))


@every_path
def test_new_weights_are_used_at_once(cp, m, k):
    x, old, new = gaussian(0, m, k), gaussian(1, 250, k), gaussian(2, 250, k)
    options = {"recipe": "modelopt", "amax": 5}
    with cp.cuda.Stream(non_blocking=True):
        w, x_on_gpu = nvfp4.quantize(cp.asarray(old), **options), cp.asarray(x)
        gemm.linear(x_on_gpu, w)
        y = gemm.linear(x_on_gpu, nvfp4.quantize(arriving_late(cp, new), out=w, **options))
        assert_same_bytes(y, gemm.linear(x, nvfp4.quantize(new, **options)))


@every_path
def test_a_graph_reads_new_values_at_each_replay(cp, m, k):
    def layers(x, values, amax):
        w = nvfp4.quantize(values, recipe="modelopt")
        hidden = gemm.linear(x, w, x_recipe="modelopt", x_amax=amax)
        return gemm.linear(gemm.linear(hidden, values.T), w)

    with cp.cuda.Stream(non_blocking=True) as stream:
        slots = [cp.zeros((m, k), BF16), cp.zeros((256, k), BF16), cp.ones((), F32)]
        graph, y = captured(stream, lambda: layers(*slots))
        for seed in (1, 2):
            inputs = [gaussian(seed, m, k), gaussian(seed + 9, 256, k), np.array(seed + 2, F32)]
            for slot, value in zip(slots, inputs, strict=True):
                slot.set(value)
            graph.launch()
            assert_same_bytes(y, layers(*inputs))


def test_a_replay_does_not_write_into_later_arrays(cp):
    with cp.cuda.Stream(non_blocking=True) as stream:
        x, w = on("cuda", gaussian(0, 8, 512)), on("cuda", any_tensor(1, 512, 512))
        graph, _ = captured(stream, lambda: gemm.linear(gemm.linear(x, w), w, x_recipe="search"))
        later = [cp.zeros(size, np.uint8) for size in (4, x.nbytes) for _ in range(8)]
        graph.launch()
        assert not any(array.any() for array in later)


def test_a_graphs_memory_goes_with_it(cp):
    with cp.cuda.Stream(non_blocking=True) as stream:
        graph, array = captured(stream, lambda: runtime.empty((1024,), F32, 0))
        array = weakref.ref(array)
        gc.collect()
        assert array() is not None
        del graph
        for _ in range(200):  # the driver reports a graph's end from a thread of its own
            gc.collect()
            if array() is None:
                break
            time.sleep(0.01)
        assert array() is None


def test_a_long_chain_of_dependent_calls(cp):
    ws = [nvfp4.quantize(gaussian(seed, 1024, 1024, sigma=1 / 32)) for seed in range(3)]
    on_gpu = [w.to("cuda") for w in ws]
    for m in (2, 40):
        expected = gaussian(9, m, 1024)
        with cp.cuda.Stream(non_blocking=True) as stream:
            cp.cuda.Device().synchronize()
            start, buffers = cp.asarray(expected), [cp.empty((m, 1024), BF16) for _ in range(2)]

            def chain(x=start, buffers=buffers):
                for i in range(12):
                    x = gemm.linear(x, on_gpu[i % 3], out=buffers[i % 2])
                return x

            graph, y = captured(stream, chain)
            for i in range(12):
                expected = gemm.linear(expected, ws[i % 3])
            for _ in range(50):
                graph.launch()
                assert_same_bytes(y, expected)


@every_path
def test_threads_share_nothing(cp, m, k):
    w = any_tensor(0, 250, k)
    w_on_gpu = w.to("cuda")
    cp.cuda.Device().synchronize()

    def work(seed):
        x = gaussian(seed, m, k)
        with cp.cuda.Stream(non_blocking=True):
            x_on_gpu = cp.asarray(x)
            results = [gemm.linear(x_on_gpu, w_on_gpu, x_recipe="modelopt") for _ in range(100)]
            expected = gemm.linear(x, w, x_recipe="modelopt")
            for y in results:
                assert_same_bytes(y, expected)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))


@pytest.mark.parametrize("tokens", [1, 5, 18, 150])
@pytest.mark.parametrize("late", ["x", "logits"])
def test_a_mixture_waits_for_a_slow_producer(cp, tokens, late):
    def run(x, logits, experts):
        return moe.forward(x, experts, *moe.route(logits, 4))

    given = {"x": gaussian(0, tokens, 208), "logits": gaussian(1, tokens, 9)}
    experts = layer(9, 208, 112)
    with cp.cuda.Stream(non_blocking=True):
        arguments = {name: cp.asarray(value) for name, value in given.items()}
        run(**arguments, experts=(placed := experts.to("cuda")))
        y = run(**arguments | {late: arriving_late(cp, given[late])}, experts=placed)
        assert_same_bytes(y, run(**given, experts=experts))


@pytest.mark.parametrize("tokens", [1, 5, 18, 150])
def test_a_graph_of_mixtures_follows_new_routing(cp, tokens):
    def layers(x, ids, weights, experts):
        for _ in range(3):
            x = moe.forward(x, experts, ids, weights)
        return x

    experts, x = layer(9, 208, 112, clamp=1), gaussian(0, tokens, 208)
    with cp.cuda.Stream(non_blocking=True) as stream:
        given = [*map(cp.asarray, (x, *choices(0, tokens, 4, 9))), experts.to("cuda")]
        graph, y = captured(stream, lambda: layers(*given))
        for seed in (1, 2):
            ids, weights = choices(seed, tokens, 4, 9)
            given[1].set(ids)
            given[2].set(weights)
            graph.launch()
            assert_same_bytes(y, layers(x, ids, weights, experts))

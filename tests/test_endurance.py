"""Every family of kernels through many replays, beside other threads, and at memory's limits."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from helpers import any_tensor, assert_all_same, assert_same_bytes, gaussian, host, on
from helpers.decode import attention_weights, mlp_weights, quantized
from helpers.moe import layer
from helpers.paged import MIXED, Case, Scene

from metrale import attention, decode, fp8kv, gemm, kv, moe, nvfp4, reference, runtime, turboquant
from metrale.reference.floats import BF16
from metrale.reference.gemm import LargeM

pytestmark = pytest.mark.gpu
REPLAYS = 1000
WILD = [-1, -(1 << 31), (1 << 31) - 1, 1 << 31, 1 << 32, 1 << 40, -(1 << 63), (1 << 63) - 1]


def product(m, n, k, device, **options):
    x, w = on(device, gaussian(0, m, k)), any_tensor(1, n, k).to(device)
    return lambda: [gemm.linear(x, w, **options)]


def round_trip(device):
    x = on(device, gaussian(0, 130, 208))
    return lambda: [nvfp4.quantize(x).dequantize()]


def mixture(tokens, device):
    x, logits = (on(device, gaussian(0, tokens, width)) for width in (208, 9))
    experts = layer(9, 208, 112).to(device)
    return lambda: [moe.forward(x, experts, *moe.route(logits, 4))]


def decoder(bits, batch, device):
    """A prompt, and a step that chooses a token. The cache starts anew each time."""
    block = decode.Attention(**quantized(attention_weights(512, 6, 2, 64))).to(device)
    mlp = decode.Mlp(**quantized(mlp_weights(512, 352))).to(device)
    cache = turboquant.Cache(batch, 2, 64, 101, bits=bits, device=device)
    rope, x = decode.rope_tables(101, 64, device=device), on(device, gaussian(0, batch, 100, 512))

    def call():
        cache.reset()
        prompt = decode.attention(x, block, cache, rope=rope)
        y = decode.mlp(decode.attention(prompt[:, -1], block, cache, rope=rope), mlp)
        return [prompt, y, decode.sample(y, temperature=1, top_k=40, top_p=0.9)]

    return call


def paged(form, device):
    """Prompts and steps in one call. Each starts anew or goes back, so it can be repeated."""
    requests = [(before, min(count, 32) if before else count) for before, count in MIXED]
    scene = Scene(Case(form, 16, 1, 4, 64, requests), device)
    scene.write_history()
    batch, (q, k, v) = scene.batch(), (on(device, x) for x in (scene.q, *scene.new_tokens()))
    return lambda: attention.attend(q, scene.pool, batch, k=k, v=v, return_lse=True)


def sparse(queries, heads, device):
    pool, rows = fp8kv.new_pool(5, 64, device=device), on(device, gaussian(0, 320, 512))
    places, q = on(device, np.arange(320)), on(device, gaussian(1, queries, heads, 512))
    indices = on(device, np.random.RandomState(0).randint(-9, 320, (queries, 200)))

    def call():
        fp8kv.write_entries(*pool, rows, None, places)
        gathered = fp8kv.gather_top_k(*pool, None, indices)
        return [*gathered, fp8kv.attend(q, fp8kv.TopK(*pool, None, indices))]

    return call


CALLS = {
    "quantize": round_trip,
    "gemm/few": partial(product, 3, 1000, 1024),
    "gemm/many": partial(product, 200, 520, 1024),
    "gemm/split": partial(product, 64, 250, 8192, x_recipe="modelopt"),
    **{f"moe/{tokens}": partial(mixture, tokens) for tokens in (1, 18, 150)},
    **{f"decoder/{bits}": partial(decoder, bits, n) for bits, n in [(16, 1), (4, 2), ("qjl", 1)]},
    **{f"paged/{form}": partial(paged, form) for form in ("bf16", "fp8", "4bit")},
    "fp8kv/few": partial(sparse, 2, 9),
    "fp8kv/many": partial(sparse, 18, 128),
}
every_call = pytest.mark.parametrize("name", CALLS)


def differs(results, expected):
    pairs = zip(results, expected, strict=True)
    return sum((found.view(np.uint8) != wanted.view(np.uint8)).any() for found, wanted in pairs)


@every_call
def test_replays_give_the_twins_bytes(cp, name):
    with cp.cuda.Stream(non_blocking=True) as stream:
        call, expected = CALLS[name]("cuda"), [on("cuda", each) for each in CALLS[name]("cpu")()]
        call()
        stream.begin_capture()
        results = call()
        graph, faults = stream.end_capture(), 0
        for _ in range(REPLAYS):
            for result in results:
                result.data.memset_async(0xFF, result.nbytes)
            graph.launch()
            faults += differs(results, expected)
        assert int(faults) == 0


@every_call
def test_two_threads_with_two_streams_each(cp, name):
    expected, start = CALLS[name]("cpu")(), threading.Barrier(2, timeout=300)

    def work(_):
        lanes, results = (
            [(cp.cuda.Stream(non_blocking=True), CALLS[name]("cuda")) for _ in "ab"],
            [],
        )
        cp.cuda.Device().synchronize()
        start.wait()
        for stream, call in 20 * lanes:
            with stream:
                results.append(call())
        cp.cuda.Device().synchronize()
        for each in results:
            assert_all_same(each, expected)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, range(2)))


@every_call
def test_a_call_works_again_after_running_out_of_memory(cp, name):
    """Each of the call's allocations fails in turn, for real: CUDA is asked for far too much."""
    call, expected = CALLS[name]("cuda"), CALLS[name]("cpu")()
    pool, too_much, sizes = cp.get_default_memory_pool(), 1 << 44, []

    def allocate(failing, size):
        sizes.append(size)
        return pool.malloc(too_much if len(sizes) == failing else size)

    with cp.cuda.using_allocator(partial(allocate, None)):
        call()
    assert sizes
    for failing in range(1, len(sizes) + 1):
        sizes.clear()
        with cp.cuda.using_allocator(partial(allocate, failing)), pytest.raises(MemoryError):
            call()
        assert_all_same(call(), expected)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_wild_indices_leave_the_context_alive(cp, dtype):
    limits = np.iinfo(dtype)
    values = np.array([value for value in WILD if limits.min <= value <= limits.max], dtype)

    def wild(*shape):
        return on("cuda", np.resize(values, shape))

    experts, x = layer(9, 208, 112).to("cuda"), on("cuda", gaussian(0, 150, 208))
    for tokens in 1, 9, 150:
        weights = cp.ones((tokens, 4), np.float32)
        assert not host(moe.forward(x[:tokens], experts, wild(tokens, 4), weights)).any()
    _, up = moe.grouped_up(x, experts, wild(10), token_ids=wild(300))
    down = moe.grouped_down(cp.zeros(up.shape, BF16), experts, wild(10))
    assert np.isnan(host(up)).all()
    assert np.isnan(host(down)).all()
    embedded, is_past = host(decode.embed(wild(20), x)), host(wild(20)) > 0
    assert np.isnan(embedded[is_past]).all()
    assert not embedded[~is_past].any()
    rope, qkv = decode.rope_tables(4, 8, device="cuda"), on("cuda", gaussian(0, 9, 1, 24))
    assert np.isnan(host(decode.split_heads(qkv, 1, 1, rope=rope, starts=wild(9))[0])).all()

    q = on("cuda", gaussian(0, 40, 4, 64))
    for form in "bf16", "4bit":
        pool, starts = kv.Pool(4, 16, 1, 64, form, 2, "cuda"), cp.asarray([0, 39, 40])
        sound = starts, cp.asarray([39, 90]), cp.zeros((2, 6), int), cp.arange(2)
        for index, array in enumerate(sound):
            batch = kv.Batch(*sound[:index], wild(*array.shape), *sound[index + 1 :])
            y = host(attention.attend(q, pool, batch, k=q[:, :1], v=q[:, :1]))
            assert index == 0 or np.isnan(y[-1]).all()

    pool, rows = fp8kv.new_pool(2, 64, device="cuda"), on("cuda", gaussian(0, 128, 512))
    fp8kv.write_entries(*pool, rows, None, cp.arange(128))
    for table, indices in (None, wild(3, 50)), (wild(3, 2), cp.tile(cp.arange(50), (3, 1))):
        assert not host(fp8kv.gather_top_k(*pool, table, indices)[0]).any()
        chosen = fp8kv.TopK(*pool, table, indices), fp8kv.Window(*pool, wild(2, 64), wild(3))
        y = host(fp8kv.attend(rows[:27].reshape(3, 9, 512), *chosen))
        # A negative index is padding, and one past the end asks for a row that is missing.
        asked = host(indices if table is None else table[:, :1])
        is_missing = (asked > 0).any(axis=1) | (host(wild(3)) > 0)
        assert np.isnan(y[is_missing]).all()
        assert not y[~is_missing].any()
    gathered, _ = fp8kv.gather_all(*pool, wild(3, 2), wild(3), entry_counts=wild(3))
    assert not host(gathered).any()
    assert_all_same(CALLS["gemm/few"]("cuda")(), CALLS["gemm/few"]("cpu")())


@pytest.mark.parametrize("is_nvfp4", [True, False], ids=["nvfp4", "bf16"])
def test_experts_of_over_4_gib(is_nvfp4):
    """All experts are one matrix, but for one just past 2^31 bytes and the last, past 2^32."""
    hidden, intermediate = 2048, 4096
    count = int(2**32 / (hidden * intermediate * (9 / 16 if is_nvfp4 else 2))) + 3
    marked = [count // 2 + 1, count - 1]

    def projection(n, k):
        matrices = [any_tensor(n + seed, n, k) for seed in range(3)]
        matrices = matrices if is_nvfp4 else [w.dequantize(dtype=BF16) for w in matrices]
        which = [marked.index(e) if e in marked else 2 for e in range(count)]
        return [[kept[i] for i in which] for kept in (matrices, [on("cuda", w) for w in matrices])]

    ups, downs = projection(intermediate, hidden), projection(hidden, intermediate)
    twin = reference.moe.Experts(ups[0], downs[0], gate=None, activation="relu2")
    experts, gpu = moe.Experts(ups[1], downs[1], activation="relu2"), runtime.current_gpu()
    assert experts.nbytes > 2 * 2**32
    for tokens, is_many in (2, False), (40, False), (5 * count, gpu.is_hopper):
        assert isinstance(moe.plan(tokens, 2, experts).up, LargeM) == is_many
        x = np.resize(gaussian(0, 3, hidden), (tokens, hidden))
        ids, weights = np.full((tokens, 2), -1, np.int32), np.ones((tokens, 2), np.float32)
        ids[0], ids[-1, 0] = marked, marked[-1]
        y = moe.forward(on("cuda", x), experts, on("cuda", ids), on("cuda", weights))
        assert_same_bytes(y, reference.moe.forward(x, twin, ids, weights, gpu=gpu))

"""Attention over a pool: the kernels against the twin, byte for byte."""

from functools import partial

import numpy as np
import pytest
from helpers import PORTABLE_ON_H100, gaussian, host, on, planned_for
from helpers.paged import (
    CHECKPOINT_FP8,
    DRAFTS,
    INFINITY,
    MIXED,
    NAN,
    STEPS,
    Case,
    Scene,
    assert_same_results,
    attend_on,
    attend_unchecked,
    batch_of,
    block_case,
    both,
    new_pool,
)

from metrale import attention, kv
from metrale.reference import H100, Gpu
from metrale.reference.attention.plans import Workload, plans
from metrale.reference.floats import BF16, F16, F32

ONE_SM, SEVEN_SMS, PORTABLE = Gpu(90, 1), Gpu(90, 7), PORTABLE_ON_H100
PROMPTS = [(0, 140), (300, 70), (0, 33)]
CHUNKS = [(1300, 130), (5, 1), (0, 400), (200, 40)]
LONG_AMONG_SHORT = [(100, 20), (8300, 70), (5, 1), (0, 70), (300, 20)]
FORTY = [(request * 37 % 200, request % 3) for request in range(40)]
THOUSAND = [
    (request % 7 + 70 * (request % 400 == 300), request % 50 > 0) for request in range(1100)
]
ALL_OPTIONS = {"window": 100, "softcap": 4, "has_sinks": True}

# Each is (format, block_tokens, kv_heads, gqa_ratio, head_dim, requests).
CASES = {
    "bf16-steps": Case("bf16", 16, 2, 4, 128, STEPS),
    "fp16-drafts": Case("fp16", 32, 1, 8, 64, DRAFTS, padding=3),
    "fp8-steps": Case("fp8", 16, 2, 4, 128, STEPS),
    "checkpoint-drafts": Case(CHECKPOINT_FP8, 64, 3, 3, 96, DRAFTS, SEVEN_SMS),
    "4bit-steps": Case("4bit", 16, 2, 4, 128, STEPS),
    "3bit-drafts": Case("3bit", 48, 1, 3, 80, DRAFTS, padding=1, dtype=F16),
    "2bit-steps": Case("2bit", 256, 4, 1, 256, STEPS[:7], SEVEN_SMS),
    # Both kernels in one call.
    "bf16-mixed": Case("bf16", 16, 1, 4, 64, MIXED, padding=3),
    "fp8-mixed": Case("fp8", 16, 1, 4, 64, MIXED, padding=3),
    "4bit-mixed": Case("4bit", 16, 1, 4, 64, MIXED, padding=3),
    "fp16-mixed-block-17": Case("fp16", 17, 2, 3, 40, MIXED, SEVEN_SMS),
    "bf16-mixed-block-24": Case("bf16", 24, 1, 3, 72, MIXED, ONE_SM, fill=NAN),
    "2bit-mixed": Case("2bit", 32, 1, 3, 40, MIXED, SEVEN_SMS, fill=NAN),
    # The prefill kernel alone.
    "bf16-prompt": Case("bf16", 256, 1, 4, 128, [(0, 290)], ONE_SM, padding=70),
    "fp8-prompt": Case("fp8", 16, 1, 4, 64, [(0, 290)], window=140),
    "4bit-prompt": Case("4bit", 16, 1, 4, 64, [(70, 290)], window=140),
    "bf16-split-chunk": Case("bf16", 64, 4, 1, 32, [(4300, 20)]),
    "4bit-split-chunk": Case("4bit", 64, 4, 1, 32, [(4300, 66)], SEVEN_SMS),
    "checkpoint-chunk": Case(CHECKPOINT_FP8, 32, 2, 1, 128, [(333, 200)], SEVEN_SMS, dtype=F16),
    # Whole and split requests in one call.
    "bf16-prompts-256": Case("bf16", 64, 1, 1, 256, PROMPTS, ONE_SM),
    "3bit-prompts": Case("3bit", 64, 1, 3, 128, PROMPTS, ONE_SM),
    "bf16-long-among-short": Case("bf16", 64, 4, 1, 32, LONG_AMONG_SHORT, SEVEN_SMS, padding=2),
    "4bit-long-among-short": Case("4bit", 64, 4, 1, 32, LONG_AMONG_SHORT),
    # Tiles that are expanded once. The first request has more than its room in the workspace.
    "fp8-expanded": Case("fp8", 16, 1, 4, 64, CHUNKS, ONE_SM, padding=3),
    "4bit-expanded": Case("4bit", 16, 1, 4, 64, CHUNKS, ONE_SM, fill=NAN),
    "2bit-expanded-window": Case("2bit", 48, 2, 3, 80, CHUNKS, SEVEN_SMS, window=500, fill=NAN),
    # Split-KV, with two tiles of queries in one request.
    "bf16-uneven-splits": Case("bf16", 16, 2, 4, 128, [(900, 2), (70, 0), (1000, 1)]),
    "4bit-uneven-splits": Case("4bit", 16, 2, 4, 128, [(900, 2), (70, 0), (1000, 1)], Gpu(90, 30)),
    # The decode kernel's wgmma.
    "4bit-long-drafts": Case("4bit", 64, 4, 1, 32, [(4300, 20)], SEVEN_SMS),
    "2bit-two-query-tiles": Case("2bit", 16, 2, 4, 128, [(700, 13)], window=500, fill=NAN),
    "3bit-drafts-32-rows": Case("3bit", 48, 1, 3, 80, [(400, 9), (30, 8)], ONE_SM, dtype=F16),
    # Prompts that the decode kernel serves.
    "fp8-prompts-200": Case("fp8", 48, 1, 1, 200, PROMPTS, SEVEN_SMS, dtype=F32, fill=NAN),
    "bf16-portable": Case("bf16", 24, 1, 3, 72, MIXED, PORTABLE, padding=2, fill=NAN),
    "fp8-portable": Case("fp8", 16, 2, 3, 72, MIXED, PORTABLE, fill=NAN, **ALL_OPTIONS),
    "4bit-portable": Case("4bit", 16, 1, 4, 96, MIXED, PORTABLE, fill=NAN),
    # Chains of more than one tile.
    "bf16-long": Case("bf16", 64, 4, 1, 32, [(9000, 1), (5, 1), (4200, 2)]),
    "bf16-long-few-sms": Case("bf16", 64, 4, 1, 32, [(9000, 1), (5, 1), (4200, 2)], SEVEN_SMS),
    "bf16-long-chunk": Case("bf16", 64, 4, 1, 32, [(4300, 70)], ONE_SM),
    "fp8-long-two-heads": Case("fp8", 32, 2, 8, 32, [(8500, 1), (100, 1)], ONE_SM),
    "4bit-long-one-head": Case("4bit", 256, 1, 8, 32, [(17000, 2)]),
    "4bit-long-chunk": Case("4bit", 64, 4, 1, 32, [(4300, 70)], ONE_SM),
    # More requests than a warp has lanes, and than two rounds of its search cover.
    "bf16-40-requests": Case("bf16", 16, 2, 4, 128, FORTY),
    "4bit-40-requests": Case("4bit", 16, 2, 4, 128, FORTY, SEVEN_SMS),
    "bf16-1100-requests": Case("bf16", 16, 1, 4, 64, [*THOUSAND, (10, 40), (0, 1)], padding=5),
    "fp8-8-heads": Case("fp8", 64, 8, 4, 64, DRAFTS, ONE_SM),
    "bf16-32-rows": Case("bf16", 32, 4, 8, 128, DRAFTS, PORTABLE),
    "4bit-32-rows": Case("4bit", 64, 4, 8, 64, DRAFTS, PORTABLE),
    # Options. Blocks before a window are freed.
    "bf16-options": Case("bf16", 16, 1, 4, 64, MIXED, **ALL_OPTIONS),
    "4bit-options": Case("4bit", 16, 1, 4, 64, MIXED, **ALL_OPTIONS),
    "bf16-window-1": Case("bf16", 16, 1, 4, 64, MIXED, window=1, fill=NAN),
    "bf16-window-129": Case("bf16", 16, 1, 4, 64, MIXED, window=129, fill=INFINITY),
    "fp8-window-17": Case("fp8", 16, 1, 4, 64, MIXED, window=17, has_sinks=True, fill=NAN),
    "4bit-window-5": Case("4bit", 16, 1, 4, 64, MIXED, window=5, fill=NAN),
    "4bit-window-66": Case("4bit", 16, 1, 4, 64, MIXED, window=66, fill=INFINITY),
    "bf16-long-window": Case("bf16", 64, 4, 1, 32, [(9000, 1), (5, 1), (4200, 2)], window=4200),
    "bf16-negative-scale": Case("bf16", 16, 1, 4, 64, MIXED, scale=-0.3),
    "bf16-zero-scale": Case("bf16", 16, 1, 4, 64, MIXED, scale=0, has_sinks=True),
    "fp8-negative-scale": Case("fp8", 16, 1, 4, 64, MIXED, scale=-0.3, fill=INFINITY),
    "4bit-negative-scale": Case("4bit", 16, 1, 4, 64, MIXED, scale=-0.3),
    "4bit-zero-scale": Case("4bit", 16, 1, 4, 64, MIXED, scale=0),
}
VIEWS = [
    Case("bf16", 16, 2, 4, 128, STEPS, view=("vllm", "NHD")),
    Case("bf16", 16, 2, 4, 128, STEPS, view=("flashinfer", "HND")),
    Case("fp16", 17, 2, 3, 40, MIXED, SEVEN_SMS, view=("flashinfer", "NHD")),
    Case(CHECKPOINT_FP8, 64, 3, 3, 96, DRAFTS, SEVEN_SMS, view=("vllm", "HND")),
    Case(CHECKPOINT_FP8, 32, 2, 1, 128, [(33, 200)], SEVEN_SMS, view=("vllm", "NHD"), dtype=F16),
]
# These share their kernels with the cases above.
mixed_cases = pytest.mark.parametrize(
    "case",
    [CASES[name] for name in ("bf16-mixed", "fp8-mixed", "4bit-mixed", "4bit-portable")],
    ids=["bf16", "fp8", "4bit", "4bit-portable"],
)
step_cases = pytest.mark.parametrize(
    "case", [CASES[f"{form}-steps"] for form in ("bf16", "fp8", "4bit")], ids=lambda c: c.form
)


def plans_of(case):
    scene = Scene(case, "cpu")
    reach = min(scene.table.shape[1] * case.block_tokens, case.window or 1 << 30)
    work = Workload(len(case.requests), len(scene.q), case.gqa_ratio, reach)
    return plans(scene.pool.view(scene.q).store.geometry, work, case.gpu)


def test_the_cases_take_every_path():
    found = [plans_of(case) for case in CASES.values()]
    kernels = {(each.decode is not None, each.prefill is not None) for each in found}
    assert kernels == {(True, False), (False, True), (True, True)}
    assert {each.decode.rows for each in found if each.decode} == {4, 8, 16, 32}
    assert {each.prefill.split_rows > 0 for each in found if each.prefill} == {False, True}
    assert {each.prefill.expanded_tokens for each in found if each.prefill} >= {0, 4, 8}
    assert any(each.routing.short_tiles > 1 for each in found)
    assert {each.decode.buffers for each in found if each.decode} == {2, 3}
    assert {each.decode.splits > 0 for each in found if each.decode} == {False, True}


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_attention(name):
    both(lambda device: Scene(CASES[name], device).run())


@pytest.mark.gpu
@pytest.mark.parametrize("case", VIEWS, ids=lambda case: "-".join([case.form, *case.view]))
def test_a_caller_s_arrays(case):
    def run(device):
        scene = Scene(case, device)
        return scene.run() | {"memory": host(scene.memory)}

    both(run)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["bf16-prompt", "fp16-mixed-block-17", "4bit-steps"])
def test_outputs_of_16_bits(name):
    both(lambda device: Scene(CASES[name], device).run(dtype=None))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["bf16-mixed", "fp8-mixed", "3bit-drafts", "4bit-steps"])
def test_tokens_that_were_written_before(name):
    def run(device):
        scene = Scene(CASES[name], device)
        scene.write_history()
        scene.pool.write(*(on(device, side) for side in scene.new_tokens()), scene.batch())
        output, lse = attend_on(device, scene.q, scene.pool, scene.batch())
        return scene.contents() | {"lse": lse, "output": output}

    both(run)


@pytest.mark.gpu
@mixed_cases
@pytest.mark.parametrize("side", ["keys", "values"])
def test_tokens_that_are_not_finite(case, side):
    """Some are held already, and some lie in the future of the call's first queries."""

    def run(device):
        scene = Scene(case, device)
        rows = getattr(scene, side)
        rows[0][140, 0, 3], rows[1][20, 0, 0], rows[3][170, 0, 9] = np.nan, np.inf, -np.inf
        rows[4][99, 0, 63], rows[6][1, 0, 1], rows[7][510, 0, 5] = np.inf, np.nan, np.nan
        scene.q[7, 1, 0], scene.q[8, 2, 0], scene.q[-1] = np.nan, np.inf, np.nan
        return scene.run()

    both(run)


@pytest.mark.gpu
@mixed_cases
def test_outlier_channels_and_extreme_sizes(case):
    def run(device):
        scene = Scene(case, device)
        for keys in scene.keys:
            keys[..., [3, 35]] *= 64
        scene.q[..., [3, 35]] /= 64
        scene.values[0] *= 1e30
        scene.keys[1] *= 1e-36
        scene.values[3] *= 1e-38
        scene.keys[4][:80], scene.values[7][100:400] = 0, -0.0
        return scene.run()

    both(run)


def spoil_ids(arrays, pool):
    _, _, table, _ = arrays
    table[0, 5], table[1, 3], table[3, 11], table[4, 6] = -1, pool.blocks, 2**31 - 1, -(2**31)


def spoil_lengths(arrays, pool):
    _, lengths, table, _ = arrays
    lengths[[0, 1, 4, 7]] = 149, -1, 2**31 - 1, table.shape[1] * pool.block_tokens + 1


def spoil_slots(arrays, pool):
    arrays[3][[0, 1, 4]] = -1, pool.slots + 7, -(2**31)


def spoil_starts(arrays, pool):
    """The last request takes the padding tokens too."""
    arrays[0][[0, -1]] = -5, 2**31 - 1


def spoil_histories(arrays, pool):
    """Two requests go back too far for a ring, and one goes on from tokens that it never had."""
    arrays[1][[3, 4, 7]] = 100, 105, 300


@pytest.mark.gpu
@mixed_cases
@pytest.mark.parametrize(
    "spoil", [spoil_ids, spoil_lengths, spoil_slots, spoil_starts, spoil_histories]
)
def test_a_bad_batch(case, spoil):
    def run(device):
        scene = Scene(case, device)
        pool, starts = scene.pool, np.r_[0, np.cumsum(scene.counts)]
        arrays = [a.astype(np.int32) for a in (starts, scene.lengths, scene.table, scene.slots)]
        spoil(arrays, pool)
        with planned_for(case.gpu, device):
            scene.write_history()
            batch = kv.Batch(*(on(device, each) for each in arrays))
            output, lse = attend_unchecked(device, scene.q, pool, batch, *scene.new_tokens())
        blocks = {n: host(a) for n, a in pool.arrays.items() if n not in ("exact_rows", "gains")}
        return blocks | {"lse": lse, "output": output}

    both(run)


@pytest.mark.gpu
def test_more_new_tokens_than_the_table_has_room_for_spoil_no_other_request():
    def run(device):
        pool, counts = new_pool(device, "bf16", 32, 16, 1, 64), [1000, 40]
        q, k, v = (gaussian(seed, sum(counts), 1, 64) for seed in range(3))
        batch = batch_of(device, counts, [1000, 256], np.arange(32).reshape(2, 16))
        output, lse = attend_unchecked(device, q, pool, batch, k, v)
        assert np.isnan(lse[:, 0]).tolist() == [True] * 1000 + [False] * 40
        return {"lse": lse, "output": output}

    both(run)


@pytest.mark.gpu
@step_cases
def test_int64_indices_saturate(case):
    def run(device):
        scene = Scene(case, device)
        scene.write_history()
        scene.table[-1, 2] += 1 << 32
        scene.lengths, new = scene.lengths.copy(), scene.new_tokens()
        scene.lengths[2] += 1 << 32
        arrays = np.arange(len(STEPS) + 1), scene.lengths, scene.table, scene.slots
        batch = kv.Batch(*(on(device, each) for each in arrays))
        output, lse = attend_unchecked(device, scene.q, scene.pool, batch, *new)
        assert np.isnan(lse).any(axis=1).nonzero()[0].tolist() == [2, 7]
        return {"lse": lse, "output": output}

    both(run)


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["bf16", "fp8", "4bit"])
def test_one_graph_serves_any_batch(cp, form):
    steps = [[150, 0, 70, 1, 9], [1, 1, 1, 1, 1], [0, 200, 4, 0, 26], [0] * 5, [33, 1, 0, 100, 2]]
    twin, pool = (new_pool(device, form, 80, 16, 1, 64, 5) for device in ("cpu", "cuda"))
    table, lengths = np.random.RandomState(0).permutation(80).reshape(5, 16), np.zeros(5, int)
    batch = batch_of("cuda", lengths, lengths, table)
    q, k, v = (cp.zeros((230, heads, 64), BF16) for heads in (4, 1, 1))
    call = partial(attention.attend, q, pool, batch, k=k, v=v, dtype=F32, return_lse=True)
    call()
    cp.cuda.Device().synchronize()
    with cp.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        output, lse = call()
        graph = stream.end_capture()
        for step, counts in enumerate(steps):
            lengths += counts
            own = batch_of("cpu", counts, lengths, table)
            tokens = [gaussian(3 * step + i, *each.shape) for i, each in enumerate((q, k, v))]
            arrays = q, k, v, batch.query_starts, batch.lengths
            for array, value in zip(arrays, [*tokens, own.query_starts, own.lengths], strict=True):
                array.set(value)
            graph.launch()
            expected = attend_on("cpu", tokens[0], twin, own, *tokens[1:])
            names = f"output {step}", f"lse {step}"
            assert_same_results(
                dict(zip(names, (output, lse), strict=True)),
                dict(zip(names, expected, strict=True)),
            )


@pytest.mark.gpu
@mixed_cases
def test_a_pool_of_over_4_gib(case):
    """The blocks are spread over all of it, past 2^31 and 2^32 bytes of each array."""

    def run(device):
        scene = Scene(case, device)
        if device == "cuda":
            sides = (scene.pool.arrays.get(name) for name in ("keys", "groups"))
            size, pool = next(side for side in sides if side is not None).nbytes, scene.pool
            stride = 9 * 2**29 // size
            sizes = pool.blocks * stride, pool.block_tokens, pool.kv_heads, pool.head_dim
            scene.pool = new_pool(device, case.form, *sizes, pool.slots)
            scene.table = np.where(scene.table < 0, -1, scene.table * stride)
        with planned_for(case.gpu, device):
            scene.write_history()
            output, lse = scene.attend()
            keys, values = map(host, scene.pool.read(scene.batch()))
        return {"keys": keys, "values": values, "lse": lse, "output": output}

    both(run)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("form", "gpu", "options"),
    [
        ("bf16", H100, {"has_extras": False}),
        ("fp16", PORTABLE, {"head_dim": 40, "rope_dim": 10}),
        ("fp8", H100, {"rope_dim": 16, "window": 50}),
        ("4bit", H100, {"softcap": 3, "sinks": gaussian(0, 4)}),
    ],
    ids=["bf16", "fp16", "fp8", "4bit"],
)
def test_the_decode_block(form, gpu, options):
    both(partial(block_case, form, gpu, **options))

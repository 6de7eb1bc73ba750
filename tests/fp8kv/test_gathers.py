"""The FP8 cache's gathers."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest
from helpers import (
    assert_all_same,
    assert_same_bytes,
    both_architectures,
    gaussian,
    host,
    on,
    planned_for,
)
from helpers.fp8kv import (
    DIMS,
    INDEX_TYPES,
    all_rows,
    any_pool,
    both_formats,
    copies_on,
    counting_pool,
    filled_pool,
    gathered,
    marked,
    marks_of,
)
from hypothesis import given
from hypothesis import strategies as st

from metrale import fp8kv
from metrale.reference.floats import BF16, E4M3, F32, U8


@both_architectures
@both_formats
def test_every_code_with_every_scale(device, gpu, scales):
    codes = np.tile(np.arange(256, dtype=U8), (1, 256, 1))
    if scales == "ue8m0":
        stored = np.arange(256, dtype=U8).repeat(4).reshape(1, 256, 4)
        factors = stored[..., 0].view(ml_dtypes.float8_e8m0fnu)
    else:
        factors = stored = (np.linspace(-2, 2, 256) * 2.0 ** np.linspace(-150, 126, 256)).astype(
            F32
        )[None]
        stored[0, :3] = np.nan, np.inf, 0
    pool = copies_on(device, codes, np.zeros((1, 256, 0), BF16), stored)
    with planned_for(gpu, device):
        rows = host(fp8kv.gather_top_k(*pool, None, on(device, np.arange(256)[None]))[0])
    with np.errstate(all="ignore"):
        exact = codes.view(E4M3).astype(float) * factors.astype(float)[..., None]
        expected = exact.astype(F32).astype(BF16).view(np.uint16)
    assert_same_bytes(rows.view(np.uint16), np.where(np.isnan(exact), np.uint16(0x7FFF), expected))


def test_ragged_requests_keep_to_their_own_rows(device):
    table, lens = copies_on(device, [[2, 0], [1, 3]], [2, 1])
    rows, lengths = fp8kv.gather_all(*counting_pool(device, 4, 1), table, lens)
    assert (marks_of(rows), host(lengths).tolist()) == ([[3, 1], [2, 0]], [2, 1])


def test_rows_move_up_and_a_partial_block_ends_early(device):
    table, lens, counts = copies_on(device, [[2, -1, 3, 0, 1]], [4], [7])
    pool = counting_pool(device, 3, 2)
    rows, lengths = fp8kv.gather_all(*pool, table, lens, entry_counts=counts)
    assert (marks_of(rows), host(lengths).tolist()) == ([[5, 6, 1] + [0] * 7], [3])


def test_a_recycled_block_shows_only_its_new_rows(device):
    pool = counting_pool(device, 2, 8)
    rows, table, positions, lens, counts = copies_on(
        device, marked([[99] * 3]), [[1]], [[0, 1, 2]], [1], [3]
    )
    fp8kv.write_entries(*pool, rows, table, positions)
    with pytest.raises(TypeError, match="entry_counts is missing"):
        fp8kv.gather_all(*pool, table, lens)
    rows, lengths = fp8kv.gather_all(*pool, table, lens, entry_counts=counts)
    assert (marks_of(rows), host(lengths).tolist()) == ([[99] * 3 + [0] * 5], [3])


@pytest.mark.parametrize(
    ("columns", "entries"), [(700, 1), (1500, 1), (9000, 1), (300, 7), (3, 80)]
)
def test_a_wide_table_with_holes(device, columns, entries):
    blocks = 240 // entries
    table = np.random.default_rng(0).integers(-blocks // 3, blocks, (1, columns))
    pool = copies_on(
        device,
        *filled_pool(marked(1 + np.arange(blocks * entries).reshape(blocks, -1), 24), "ue8m0", 8),
    )
    *blocks_used, counts = copies_on(device, table, [columns - 1], [columns * entries])
    rows, lengths = fp8kv.gather_all(*pool, *blocks_used, entry_counts=counts)
    expected = [
        1 + block * entries + i for block in table[0, :-1] if block >= 0 for i in range(entries)
    ]
    assert host(lengths).tolist() == [len(expected)]
    assert marks_of(rows) == [expected + [0] * (columns * entries - len(expected))]


def test_top_k_takes_a_table_for_each_query_or_request(device):
    pool = counting_pool(device, 4, 2)
    indices, by_request, by_query, counts = copies_on(
        device, [[[3, 0, -1], [1, 2, 4]]], [[3, 1]], [[[3, 1], [0, -1]]], [[3, 9]]
    )
    for table, options, expected in [
        (by_request, {}, [[4, 7, 0], [8, 3, 0]]),
        (by_request, {"entry_counts": counts}, [[0, 7, 0], [8, 3, 0]]),
        (by_query, {}, [[4, 7, 0], [2, 0, 0]]),
        (None, {}, [[4, 1, 0], [2, 3, 5]]),
    ]:
        rows, valid = fp8kv.gather_top_k(*pool, table, indices, **options)
        assert marks_of(rows) == [expected]
        assert np.array_equal(host(valid)[0], np.array(expected) > 0)


@both_formats
def test_nan_in_unused_rows_is_never_seen(device, scales):
    def results(fill):
        pool = filled_pool(gaussian(0, 3, 4, 512), scales)
        for part in pool:
            part[0].view(U8)[...] = part[2, 2:].view(U8)[...] = fill
        pool = copies_on(device, *pool)
        held, slots = copies_on(device, [[-1] * 4, [4, 5, 2, 3], [0, 1, -1, -1]], [0, 1, 2])
        table, lens, counts, indices = copies_on(device, [[1, 2, 0]], [2], [6], [[-1, 5, 6, 8]])
        return [
            *fp8kv.gather_window(*pool, held, slots),
            *fp8kv.gather_all(*pool, table, lens, entry_counts=counts),
            *fp8kv.gather_top_k(*pool, table, indices, entry_counts=counts),
        ]

    assert_all_same(results(0xFF), results(0))


@pytest.mark.gpu
def test_a_result_of_more_than_2_to_the_32_values(cp):
    pool, count = counting_pool("cuda", 2, 4), (1 << 23) + 64
    for gather, arguments in [
        (fp8kv.gather_top_k, (None, cp.arange(count) % 8)),
        (
            partial(fp8kv.gather_all, entry_counts=cp.full(count // 8, 8)),
            (cp.arange(count // 4).reshape(-1, 2) % 2, cp.full(count // 8, 2)),
        ),
    ]:
        last = gather(*pool, *arguments)[0].reshape(-1, 512)[-8:].get()
        assert marks_of(last) == list(range(1, 9))


def test_out_may_overlap_the_pool(device):
    codes, rope, scales = filled_pool(gaussian(0, 1, 3000, 32), "float32", 16)
    codes, out, scales, indices = copies_on(
        device, codes, np.concatenate([rope, rope], axis=-1), scales, np.arange(3000)[None, ::-1]
    )
    expected = all_rows([codes, rope, scales])[:, ::-1]
    fp8kv.gather_top_k(codes, out[..., 16:], scales, None, indices, out=out)
    assert_same_bytes(out, expected)


@pytest.mark.gpu
@both_architectures
@both_formats
@given(
    dims=st.sampled_from(DIMS),
    entries=st.sampled_from([1, 3, 32, 64]),
    sizes=st.tuples(st.sampled_from([1, 5, 40]), st.sampled_from([1, 2, 9])),
    dtypes=st.sampled_from(INDEX_TYPES),
)
def test_the_gathers_equal_their_twins(gpu, scales, dims, entries, sizes, dtypes):
    pool = any_pool(0, 7, entries, scales, *dims)
    with planned_for(gpu, "cuda"):
        actual = gathered("cuda", copies_on("cuda", *pool), *sizes, dtypes)
    assert_all_same(actual, gathered("cpu", pool, *sizes, dtypes))


@pytest.mark.gpu
def test_a_table_from_the_kernel_ahead_is_waited_for(cp):
    # The first gather's lengths are the second one's table, which it prefetches from too early.
    pool = counting_pool("cuda", 8, 32)
    wide, counts, lens = copies_on("cuda", [[0] * 512] * 4, [3, 1, 7, 2], [512] * 4)
    length, count = copies_on("cuda", np.array(4), np.array(128))
    for _ in range(5):
        table = cp.zeros(4, np.int32)
        fp8kv.gather_all(*pool, wide, lens, entry_counts=counts, out=(None, table))
        rows, _ = fp8kv.gather_all(*pool, table, length, entry_counts=count)
        assert marks_of(rows)[::32] == [97, 33, 225, 65]


@pytest.mark.gpu
def test_mixed_devices_are_refused():
    with pytest.raises(ValueError, match="indices is on cpu"):
        fp8kv.gather_top_k(*counting_pool("cuda", 1, 1), None, np.zeros(1, int))

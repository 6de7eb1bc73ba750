"""The FP8 cache's formats, writers and gathers."""

import mmap

import ml_dtypes
import numpy as np
import pytest
from fp8kv_helpers import (
    all_rows,
    any_pool,
    copies_on,
    filled_pool,
    gathered,
    marked,
    marks_of,
    written,
)
from helpers import (
    assert_all_same,
    assert_same_bytes,
    both_architectures,
    gaussian,
    host,
    on,
    planned_for,
    wild,
)
from hypothesis import given
from hypothesis import strategies as st

from metrale import fp8kv, runtime
from metrale.fp8kv.storage import SCALE_FORMATS
from metrale.reference.floats import BF16, E4M3, F16, F32, U8

both_formats = pytest.mark.parametrize("scales", SCALE_FORMATS)
DIMS = [(512, 64), (64, 0), (1, 0), (77, 5), (96, 16), (1408, 320)]
INDEX_TYPES = [(np.int32,) * 3, (np.int64, np.int32, np.int64), (np.int32, np.int64, np.int32)]


def counting_pool(device, blocks, entries, scales="float32"):
    """Its rows are marked 1, 2, 3 and so on."""
    marks = 1 + np.arange(blocks * entries).reshape(blocks, entries)
    return copies_on(device, *filled_pool(marked(marks), scales))


def encoded(device, rows, scales, *, is_window=False, **options):
    """The codes, RoPE values and scales of rows [T, 512]."""
    pool = fp8kv.new_pool(1, len(rows), scales=scales, device=device)
    held, slot, positions = copies_on(device, [[-1] * len(rows)], np.int32(0), np.arange(len(rows)))
    if is_window:
        fp8kv.append_window(*pool, held, on(device, rows), slot, positions, **options)
    else:
        fp8kv.write_entries(*pool, on(device, rows), None, positions, **options)
    return [host(part)[0] for part in pool]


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


@both_formats
@pytest.mark.parametrize("dtype", [BF16, F16, F32])
def test_the_writers_follow_the_formula(device, scales, dtype):
    rows = wild(0, 40, 512, dtype=dtype, exponents=(-24, 4))
    rows[:20, 64:128] *= dtype.type(2**-20)
    codes, rope, stored = encoded(device, rows, scales)
    values = rows[:, :448].astype(float).reshape(40, 7 if scales == "ue8m0" else 1, -1)
    amax = np.abs(values).max(axis=-1)
    if scales == "ue8m0":
        exponents = np.ceil(np.log2(np.maximum(amax, 1e-4) / 448))
        factors = 2**exponents
        assert stored.tolist() == np.pad(exponents + 127, [(0, 0), (0, 1)]).tolist()
    else:
        factors = (amax / 448).astype(F32)
        assert_same_bytes(stored, factors[:, 0])
    quotients = np.clip(values / factors[..., None], -448, 448).astype(F32)
    assert_same_bytes(codes, quotients.astype(E4M3).view(U8).reshape(40, 448))
    assert_same_bytes(rope, rows[:, 448:].astype(F32).astype(BF16))


def test_known_bytes(device):
    rows = np.zeros((4, 512), F32)
    rows[0, :6] = 448, -1, 17, 19, 2**-9, -(2**-10)
    rows[1:3, 0] = np.nextafter(F32.type(448), F32.type(500)), 1e-11
    codes, _, scales = encoded(device, rows, "ue8m0")
    assert codes[0, :6].tobytes().hex() == "7eb8585a0180"
    assert scales[:, 0].tolist() == [127, 128, 127 - 22, 127 - 22]
    assert encoded(device, rows, "ue8m0", min_scale=1e-4)[2][3, 0] == 127 - 13

    # The window floors the scale, and the other writer the amax.
    for is_window, small in [(True, 1e-12), (False, F32.type(1e-11) / 448)]:
        scales = encoded(device, rows, "float32", is_window=is_window)[2]
        assert_same_bytes(scales[[0, 2, 3]], np.float32([1, small, 1e-12]))


@both_formats
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_what_is_not_finite_makes_nan_of_all_that_share_its_scale(device, scales, value):
    rows = gaussian(0, 3, 512)
    rows[1, 70] = rows[2, 500] = value
    parts = encoded(device, rows, scales)
    expected = np.zeros((3, 512), bool)
    expected[1, slice(64, 128) if scales == "ue8m0" else slice(448)] = True
    assert np.array_equal(parts[0] == 0x7F, expected[:, :448])
    expected[2, 500] = True
    assert np.array_equal(~np.isfinite(all_rows([part[None] for part in parts])[0]), expected)


@pytest.mark.parametrize("shape", [(4, 584), (4, 1, 584), None])
def test_the_bytes_of_a_page(device, shape):
    memory = on(device, np.zeros((3, 5 * 576), U8))
    pages = memory if shape is None else memory[:, : 4 * 584].reshape(3, *shape)
    pool = fp8kv.split_pages(pages, page_size=None if shape else 4)
    row = np.concatenate([448 * 2.0 ** np.arange(7).repeat(64), np.ones(64)]).astype(BF16)
    row_there, position = copies_on(device, row[None], [6])
    fp8kv.write_entries(*pool, row_there, None, position)

    expected = np.zeros((3, 5 * 576), U8)
    expected[1, 2 * 576 : 3 * 576] = [0x7E] * 448 + [0x80, 0x3F] * 64
    expected[1, 4 * 576 + 2 * 8 :][:7] = range(127, 134)
    assert_same_bytes(memory, expected)
    assert_same_bytes(fp8kv.gather_top_k(*pool, None, position)[0], row[None])


def test_new_pages_are_padded_as_flashmla_needs(device):
    pages = fp8kv.new_pages(2, 64, device=device)
    assert (pages.shape, pages.strides[:2]) == ((2, 64, 1, 584), (37440, 584))
    assert not all_rows(fp8kv.split_pages(pages)).view(np.uint16).any()


def test_ragged_requests_keep_to_their_own_rows(device):
    table, lens = copies_on(device, [[2, 0], [1, 3]], [2, 1])
    rows, lengths = fp8kv.gather_all(*counting_pool(device, 4, 1), table, lens)
    assert (marks_of(rows), host(lengths).tolist()) == ([[3, 1], [2, 0]], [2, 1])


def test_rows_move_up_and_a_partial_block_ends_early(device):
    table, lens, counts = copies_on(device, [[2, -1, 3, 0, 1]], [4], [7])
    pool = counting_pool(device, 3, 2)
    rows, lengths = fp8kv.gather_all(*pool, table, lens, entry_counts=counts)
    assert (marks_of(rows), host(lengths).tolist()) == ([[5, 6, 1] + [0] * 7], [3])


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
    rows, lengths = fp8kv.gather_all(*pool, *copies_on(device, table, [columns - 1]))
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


def test_wild_indices_are_skipped(device):
    wild_ones = np.int64([-(2**63), -(2**32), -2, 4, 2**31, 2**32, 2**32 + 1, 2**63 - 1])
    pool = counting_pool(device, 2, 2)
    before = [host(part).copy() for part in pool]
    bad, zeros, held, table = copies_on(device, wild_ones, [0] * 8, [[0, 0]] * 2, [0, 1])
    for rows, report in [
        fp8kv.gather_window(*pool, held, bad),
        fp8kv.gather_all(*pool, bad[:, None], bad),
        fp8kv.gather_top_k(*pool, table, bad),
        fp8kv.gather_top_k(*pool, None, bad),
        fp8kv.gather_top_k(*pool, bad[:, None], zeros[:, None]),
    ]:
        assert not host(report).any()
        assert not host(rows).view(np.uint16).any()
    tables = on(device, np.zeros((8, 2), np.int32))
    for lens, counts in [(bad, None), (on(device, np.full(8, 2)), bad)]:
        lengths = fp8kv.gather_all(*pool, tables, lens, entry_counts=counts)[1]
        assert host(lengths).tolist() == [0] * 3 + [4] * 5

    rows, flag = copies_on(device, marked([99] * 8), np.array(False))
    fp8kv.append_window(*pool, held, rows, bad, zeros)
    fp8kv.append_window(*pool, held, rows[4:], zeros[4:], bad[4:])
    fp8kv.write_entries(*pool, rows, bad[:, None], zeros)
    fp8kv.write_entries(*pool, rows, table, bad, overflow=flag)
    assert_all_same(pool, before)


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


@pytest.mark.parametrize(
    ("blocks", "batch", "columns"), [(2, 3, 2), (2, 3, 0), (2, 0, 2), (0, 3, 2)]
)
def test_nothing_to_gather_or_write(device, blocks, batch, columns):
    pool = fp8kv.new_pool(blocks, 4, device=device)
    table, lens = copies_on(device, np.zeros((batch, columns), int), np.zeros(batch, int))
    out = copies_on(device, marked(np.ones((batch, 4 * columns))), np.ones(batch, np.int32))
    assert not any(host(part).any() for part in fp8kv.gather_all(*pool, table, lens, out=out))
    assert fp8kv.gather_top_k(*pool, table, table)[0].shape == (batch, columns, 512)
    held = on(device, np.full((blocks, 4), -1))
    assert not host(fp8kv.gather_window(*pool, held, lens)[1]).any()
    fp8kv.append_window(*pool, held, on(device, marked(np.ones((batch, columns)))), lens, table)


@both_formats
@pytest.mark.parametrize("tokens", [20, 250, 3000])
def test_the_latest_tokens_win_every_time(device, scales, tokens):
    random = np.random.default_rng(0)
    rows, slots = gaussian(0, tokens, 512), random.integers(0, 2, tokens)
    positions = random.integers(0, tokens // 3, tokens)
    winners, expected_held = np.full((3, 4), -1), np.full((3, 4), -1)
    for token, (slot, position) in enumerate(zip(slots, positions, strict=True)):
        if position >= expected_held[slot, position % 4]:
            winners[slot, position % 4], expected_held[slot, position % 4] = token, position
    expected = all_rows(filled_pool(rows[winners], scales))
    expected[winners < 0] = 0

    for calls in (1, 1, 1, 3):
        pool, held = (
            fp8kv.new_pool(3, 4, scales=scales, device=device),
            on(device, np.full((3, 4), -1)),
        )
        for part in np.array_split(np.arange(tokens), calls):
            fp8kv.append_window(
                *pool, held, *copies_on(device, rows[part], slots[part], positions[part])
            )
        assert_same_bytes(held, expected_held)
        window = fp8kv.gather_window(*pool, held, on(device, np.arange(3)))
        assert_all_same(window, (expected, winners >= 0))


def test_a_long_prefill_leaves_its_last_tokens(device):
    pool = fp8kv.new_pool(2, 128, head_dim=24, rope_dim=8, device=device)
    positions = np.arange(100_000).reshape(2, -1)
    held, slots = copies_on(device, [[-1] * 128] * 2, [1, 0])
    fp8kv.append_window(
        *pool, held, on(device, marked(positions % 251, 24)), slots, on(device, positions)
    )
    assert np.array_equal(np.sort(host(held)), positions[::-1, -128:])
    assert marks_of(all_rows(pool)) == (host(held) % 251).tolist()


def test_entries_go_through_the_table(device):
    pool = fp8kv.new_pool(3, 2, device=device)
    rows, table, positions, mask = copies_on(
        device,
        marked([[1, 2, 3, 4], [5, 6, 7, 8]]),
        [[2, 0], [-1, 1]],
        [[3, 11, 8, 7], [3, 15, 11, 99]],
        np.array([[True, True, True, False], [True, True, False, False]]),
    )
    fp8kv.write_entries(*pool, rows, table, positions, ratio=4, mask=mask)
    assert marks_of(all_rows(pool)) == [[2, 0], [0, 6], [1, 0]]


def test_a_write_past_the_table(device):
    pool = counting_pool(device, 2, 2)
    rows, table, positions, flag = copies_on(device, marked([8, 9]), [1], [7, 8], np.array(False))
    with pytest.raises(ValueError, match="positions has 8, but there is room for only 8"):
        fp8kv.write_entries(*pool, rows, table, positions, ratio=4)
    assert marks_of(all_rows(pool)) == [[1, 2], [3, 4]]
    for count in (1, 2):
        fp8kv.write_entries(*pool, rows[:count], table, positions[:count], ratio=4, overflow=flag)
        assert (marks_of(all_rows(pool)), bool(host(flag))) == ([[1, 2], [3, 8]], count == 2)


@both_formats
def test_a_pool_over_4_gib(device, scales):
    blocks, entries = 150_100, 64  # even the codes alone pass 2^32 bytes

    def zeros(*shape, dtype=U8):
        size = int(np.prod(shape)) * dtype.itemsize
        if device == "cuda":
            return runtime.cupy().zeros(size, U8).view(dtype).reshape(shape)
        return np.frombuffer(mmap.mmap(-1, size), dtype).reshape(shape)  # only touched pages count

    if scales == "ue8m0":
        pool = fp8kv.split_pages(zeros(blocks, 37440), page_size=entries)
    else:
        pool = (
            zeros(blocks, entries, 448),
            zeros(blocks, entries, 64, dtype=BF16),
            zeros(blocks, entries, dtype=F32),
        )
    ids = [0, *(2**bits // pool[0].strides[0] + 1 for bits in (31, 32)), blocks - 1]
    rows = gaussian(0, 4, entries, 512)
    expected = all_rows(filled_pool(rows, scales))
    table, positions, lens = copies_on(
        device, ids, np.arange(4 * entries).reshape(4, -1), np.int32(4)
    )
    fp8kv.write_entries(*pool, on(device, rows), table, positions)
    assert_same_bytes(all_rows([part[ids[2]][None] for part in pool]), expected[2:3])
    assert_same_bytes(fp8kv.gather_all(*pool, table, lens)[0], expected.reshape(-1, 512))
    assert_same_bytes(fp8kv.gather_top_k(*pool, table, positions)[0], expected)


@pytest.mark.gpu
def test_a_result_of_more_than_2_to_the_32_values(cp):
    pool, count = counting_pool("cuda", 2, 4), (1 << 23) + 64
    for gather, arguments in [
        (fp8kv.gather_top_k, (None, cp.arange(count) % 8)),
        (fp8kv.gather_all, (cp.arange(count // 4).reshape(-1, 2) % 2, cp.full(count // 8, 2))),
    ]:
        last = gather(*pool, *arguments)[0].reshape(-1, 512)[-8:].get()
        assert marks_of(last) == list(range(1, 9))


VIEWS = {
    "every other": lambda make, shape: make((*shape[:-1], 2 * shape[-1]))[..., ::2],
    "transposed": lambda make, shape: make(shape[::-1]).T,
    "reversed": lambda make, shape: make(shape)[::-1, ::-1],
    "backwards": lambda make, shape: make(shape)[..., ::-1],
    "misaligned": lambda make, shape: make((int(np.prod(shape)) + 1,))[1:].reshape(shape),
}


def view_like(device, name, values):
    """A view that holds these values, and the whole array that it is a view of."""
    wholes = []

    def make(shape):
        wholes.append(np.ones(shape, values.dtype))
        return wholes[-1]

    VIEWS[name](make, values.shape)[...] = values
    whole = on(device, wholes[0])
    return VIEWS[name](lambda _: whole, values.shape), whole


@both_formats
@pytest.mark.parametrize("name", VIEWS)
def test_a_pool_of_views_is_read_and_written_in_place(device, scales, name):
    plain = any_pool(0, 4, 3, scales)
    views, wholes = zip(*(view_like(device, name, part) for part in plain), strict=True)
    assert_all_same(gathered(device, views, 3, 2), gathered("cpu", plain, 3, 2))
    assert_all_same(written(device, views, 9), written("cpu", plain, 9))
    assert_all_same(wholes, [view_like("cpu", name, part)[1] for part in plain])


@pytest.mark.parametrize("name", VIEWS)
def test_the_other_arrays_may_be_views(device, name):
    def results(device, place):
        pool = fp8kv.new_pool(2, 4, device=device)
        held, slots = place(np.full((2, 4), -1)), place(np.int32([[1], [0]]))
        positions = place(np.int32([[[5, 6]], [[0, 3]]]))
        fp8kv.append_window(*pool, held, place(gaussian(0, 2, 1, 2, 512)), slots, positions)
        out = place(marked(np.ones((2, 1, 4)))), place(np.ones((2, 1, 4), bool))
        returned = fp8kv.gather_window(*pool, held, slots, out=out)
        assert all(part is wanted for part, wanted in zip(returned, out, strict=True))
        return held, *out

    actual = results(device, lambda values: view_like(device, name, values)[0])
    assert_all_same(actual, results("cpu", np.copy))


def test_a_broadcast_pool_is_read_but_not_written(device):
    xp = np if device == "cpu" else runtime.cupy()
    pool = [xp.broadcast_to(part, (3, *part.shape[1:])) for part in counting_pool(device, 1, 2)]
    indices, rows = copies_on(device, [5, 2], marked([1, 1]))
    assert marks_of(fp8kv.gather_top_k(*pool, None, indices)[0]) == [2, 1]
    with pytest.raises(ValueError, match="codes is a broadcast view"):
        fp8kv.write_entries(*pool, rows, None, indices)


def test_out_may_overlap_the_pool(device):
    codes, rope, scales = filled_pool(gaussian(0, 1, 3000, 32), "float32", 16)
    codes, out, scales, indices = copies_on(
        device, codes, np.concatenate([rope, rope], axis=-1), scales, np.arange(3000)[None, ::-1]
    )
    expected = all_rows([codes, rope, scales])[:, ::-1]
    fp8kv.gather_top_k(codes, out[..., 16:], scales, None, indices, out=out)
    assert_same_bytes(out, expected)


@both_formats
@given(dims=st.sampled_from(DIMS), entries=st.integers(1, 9), seed=st.integers(0, 99))
def test_what_is_written_comes_back(device, scales, dims, entries, seed):
    head_dim, rope_dim = dims
    rows = wild(seed, 3 * entries, head_dim, exponents=(-6, 9))
    pool = fp8kv.new_pool(
        5, entries, scales=scales, head_dim=head_dim, rope_dim=rope_dim, device=device
    )
    table, lens, positions = copies_on(device, [4, 0, 2], np.int32(3), np.arange(3 * entries))
    fp8kv.write_entries(*pool, on(device, rows), table, positions)
    back = host(fp8kv.gather_all(*pool, table, lens)[0])
    assert_same_bytes(back[:, head_dim - rope_dim :], rows[:, head_dim - rope_dim :])
    sizes = np.abs(rows.astype(float))
    # Half a step of a code and of BF16, or of the least code.
    bound = sizes * (2**-4 + 2**-8) + np.maximum(sizes.max(axis=1, keepdims=True), 1e-4) * 2**-17
    assert np.all(np.abs(back.astype(float) - rows.astype(float)) <= bound)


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
@both_formats
@given(
    dims=st.sampled_from(DIMS),
    entries=st.sampled_from([1, 3, 128]),
    tokens=st.sampled_from([1, 33, 256, 257, 1500]),
    types=st.sampled_from(list(zip([BF16, F16, F32], INDEX_TYPES, strict=True))),
)
def test_the_writers_equal_their_twins(scales, dims, entries, tokens, types):
    pool = any_pool(0, 7, entries, scales, *dims)
    actual = written("cuda", copies_on("cuda", *pool), tokens, *types)
    assert_all_same(actual, written("cpu", pool, tokens, *types))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [4, 600])
def test_a_graph_follows_new_indices(cp, tokens):
    def state(device):
        window, pool = (copies_on(device, *any_pool(seed, 4, 8, "ue8m0")) for seed in (0, 1))
        return window, pool, *copies_on(device, [[-1] * 8] * 4, np.array(False))

    def inputs(seed):
        random = np.random.default_rng(seed)
        positions = random.integers(0, 20 + 30 * seed, (2, tokens))
        slots, table = random.permutation(4)[:2], random.permutation(4).reshape(2, 2)
        return gaussian(seed, 2, tokens, 512), positions, slots, table

    def step(window, pool, held, flag, rows, positions, slots, table):
        fp8kv.append_window(*window, held, rows, slots, positions)
        fp8kv.write_entries(*pool, rows, table, positions, ratio=2, overflow=flag)
        return [
            flag,
            *fp8kv.gather_window(*window, held, slots),
            *fp8kv.gather_all(*pool, table, slots),
            *fp8kv.gather_top_k(*pool, table, positions),
        ]

    with cp.cuda.Stream(non_blocking=True) as stream:
        on_gpu, on_host, given_arrays = state("cuda"), state("cpu"), copies_on("cuda", *inputs(0))
        assert_all_same(step(*on_gpu, *given_arrays), step(*on_host, *inputs(0)))
        stream.begin_capture()
        results = step(*on_gpu, *given_arrays)
        graph = stream.end_capture()
        for seed in (1, 2):
            for array, values in zip(given_arrays, inputs(seed), strict=True):
                array.set(values)
            graph.launch()
            assert_all_same(results, step(*on_host, *inputs(seed)))


@pytest.mark.gpu
def test_a_table_from_the_kernel_ahead_is_waited_for(cp):
    # The first gather's lengths are the second one's table, which it prefetches from too early.
    pool = counting_pool("cuda", 8, 32)
    wide, counts, lens = copies_on("cuda", [[0] * 512] * 4, [3, 1, 7, 2], [512] * 4)
    length = on("cuda", np.array(4))
    for _ in range(5):
        table = cp.zeros(4, np.int32)
        fp8kv.gather_all(*pool, wide, lens, entry_counts=counts, out=(None, table))
        assert marks_of(fp8kv.gather_all(*pool, table, length)[0])[::32] == [97, 33, 225, 65]


@pytest.mark.gpu
def test_mixed_devices_are_refused():
    with pytest.raises(ValueError, match="indices is on cpu"):
        fp8kv.gather_top_k(*counting_pool("cuda", 1, 1), None, np.zeros(1, int))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"codes": np.zeros((2, 448), U8)}, "codes has shape"),
        ({"rope": np.zeros((2, 4, 64), np.uint16)}, "rope has dtype uint16"),
        ({"rope": np.zeros((2, 3, 64), BF16)}, r"rope has shape .* \[2, 4, dims\]"),
        ({"scales": np.zeros((2, 4, 1), F32)}, r"\[2, 4\] if it is float32"),
        ({"scales": np.zeros((2, 4, 6), U8)}, r"\[2, 4, 7 or more\] if it is uint8"),
        ({"scales": np.frombuffer(bytes(32), F32).reshape(2, 4)}, "scales is read-only"),
        ({"rows": np.zeros((3, 448), BF16)}, r"rows has shape .* \(3, 512\)"),
        ({"block_table": np.zeros((2, 2), int)}, "block_table is for requests of shape"),
        ({"positions": np.zeros(3, F32)}, "positions has dtype float32"),
        ({"mask": np.ones(2, bool)}, "mask has shape"),
        ({"ratio": 0}, "ratio is 0"),
        ({"min_scale": 0}, "min_scale is 0"),
    ],
)
def test_bad_writes(changes, message):
    arguments = dict(zip(("codes", "rope", "scales"), fp8kv.new_pool(2, 4), strict=True))
    arguments |= {"rows": marked([1, 2, 3]), "block_table": None, "positions": np.arange(3)}
    with pytest.raises((TypeError, ValueError), match=f"fp8kv.write_entries: .*{message}"):
        fp8kv.write_entries(**arguments | changes)


def test_bad_gathers_and_pages():
    pool, table, pages = fp8kv.new_pool(2, 4), np.zeros((3, 2), int), np.zeros((2, 4, 584), U8)
    for call, message in [
        (lambda: fp8kv.gather_all(*pool, table, table), "block_lens has shape"),
        (lambda: fp8kv.gather_all(*pool, table, table[:, 0], out=pool[1]), "out has shape"),
        (lambda: fp8kv.gather_top_k(*pool, table, table, out=(None,)), "out must be the rows"),
        (lambda: fp8kv.gather_window(*pool, table, table), "held_positions has shape"),
        (lambda: fp8kv.split_pages(pages[..., :580]), "pages has shape"),
        (lambda: fp8kv.split_pages(pages[:, ::2]), "each page must be contiguous"),
        (lambda: fp8kv.split_pages(pages[0]), "needs page_size"),
        (lambda: fp8kv.split_pages(pages[0], page_size=2), "page_size is 2"),
        (lambda: fp8kv.new_pool(1, 1, scales="e4m3"), "scales is 'e4m3'"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()

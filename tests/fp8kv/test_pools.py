"""The FP8 cache's pools, pages and views, through both the writers and the gathers."""

import mmap
from functools import partial

import numpy as np
import pytest
from helpers import (
    assert_all_same,
    assert_same_bytes,
    gaussian,
    host,
    on,
    wild,
)
from helpers.fp8kv import (
    DIMS,
    all_rows,
    any_pool,
    both_formats,
    copies_on,
    counting_pool,
    filled_pool,
    gathered,
    marked,
    marks_of,
    written,
)
from hypothesis import given
from hypothesis import strategies as st

from metrale import fp8kv, runtime
from metrale.reference.floats import BF16, F32, U8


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


def test_wild_indices_never_leave_the_pool(device):
    wild_ones = np.int64([-(2**63), -(2**32), -2, 4, 2**31, 2**32, 2**32 + 1, 2**63 - 1])
    pool = counting_pool(device, 2, 2)
    before = [host(part).copy() for part in pool]
    bad, zeros, held, table = copies_on(device, wild_ones, [0] * 8, [[0, 0]] * 2, [0, 1])
    for rows, report in [
        fp8kv.gather_window(*pool, held, bad),
        fp8kv.gather_all(*pool, bad[:, None], bad, entry_counts=bad),
        fp8kv.gather_top_k(*pool, table, bad),
        fp8kv.gather_top_k(*pool, None, bad),
        fp8kv.gather_top_k(*pool, bad[:, None], zeros[:, None]),
    ]:
        assert not host(report).any()
        assert not host(rows).view(np.uint16).any()
    tables = on(device, np.zeros((8, 2), np.int32))
    for lens, counts in [(bad, on(device, np.full(8, 4))), (on(device, np.full(8, 2)), bad)]:
        lengths = fp8kv.gather_all(*pool, tables, lens, entry_counts=counts)[1]
        assert host(lengths).tolist() == [0] * 3 + [4] * 5

    rows = on(device, marked([99] * 8))
    for write, words in [
        (partial(fp8kv.append_window, *pool, held, rows, bad, zeros), "slots has an id past"),
        (partial(fp8kv.append_window, *pool, held, rows[4:], zeros[4:], bad[4:]), "positions has"),
        (partial(fp8kv.write_entries, *pool, rows, bad[:, None], zeros), "block_table has an id"),
        (partial(fp8kv.write_entries, *pool, rows, table, bad), "positions has"),
    ]:
        with pytest.raises(ValueError, match=words):
            write()
        write(overflow=(flag := on(device, np.array(False))))
        assert host(flag)
    flag[...] = False
    fp8kv.append_window(*pool, held, rows[:3], bad[:3], zeros[:3], overflow=flag)
    fp8kv.write_entries(*pool, rows[:3], bad[:3, None], zeros[:3], overflow=flag)
    assert not host(flag)
    assert_all_same(pool, before)
    assert not host(held).any()


@pytest.mark.parametrize(
    ("blocks", "batch", "columns"), [(2, 3, 2), (2, 3, 0), (2, 0, 2), (0, 3, 2)]
)
def test_nothing_to_gather_or_write(device, blocks, batch, columns):
    pool = fp8kv.new_pool(blocks, 4, device=device)
    table, lens = copies_on(device, np.zeros((batch, columns), int), np.zeros(batch, int))
    out = copies_on(device, marked(np.ones((batch, 4 * columns))), np.ones(batch, np.int32))
    results = fp8kv.gather_all(*pool, table, lens, entry_counts=lens, out=out)
    assert not any(host(part).any() for part in results)
    assert fp8kv.gather_top_k(*pool, table, table)[0].shape == (batch, columns, 512)
    held = on(device, np.full((blocks, 4), -1))
    assert not host(fp8kv.gather_window(*pool, held, lens)[1]).any()
    rows = on(device, marked(np.ones((batch, columns))))
    fp8kv.append_window(*pool, held, rows, lens if blocks else lens - 1, table)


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
    everything, _ = fp8kv.gather_all(*pool, table, lens, entry_counts=on(device, np.array(256)))
    assert_same_bytes(everything, expected.reshape(-1, 512))
    assert_same_bytes(fp8kv.gather_top_k(*pool, table, positions)[0], expected)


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
    count = on(device, np.array(3 * entries))
    back = host(fp8kv.gather_all(*pool, table, lens, entry_counts=count)[0])
    assert_same_bytes(back[:, head_dim - rope_dim :], rows[:, head_dim - rope_dim :])
    sizes = np.abs(rows.astype(float))
    # Half a step of a code and of BF16, or of the least code.
    bound = sizes * (2**-4 + 2**-8) + np.maximum(sizes.max(axis=1, keepdims=True), 1e-4) * 2**-17
    assert np.all(np.abs(back.astype(float) - rows.astype(float)) <= bound)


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
            *fp8kv.gather_all(*pool, table, slots, entry_counts=positions[:, 0]),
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


def test_bad_gathers_and_pages():
    pool, table, pages = fp8kv.new_pool(2, 4), np.zeros((3, 2), int), np.zeros((2, 4, 584), U8)
    lens = table[:, 0]
    for call, message in [
        (lambda: fp8kv.gather_all(*pool, table, table), "block_lens has shape"),
        (
            lambda: fp8kv.gather_all(*pool, table, lens, entry_counts=lens, out=pool[1]),
            "out has shape",
        ),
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

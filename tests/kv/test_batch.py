"""A batch's arrays, and what the host refuses in them."""

import numpy as np
import pytest
from helpers import assert_all_same, gaussian, host, on
from helpers.paged import assert_same_results, attend_on, batch_of, code_formats

from metrale import attention, kv

TOKENS = gaussian(0, 200, 1, 32)
GOOD = {
    "query_starts": [0, 100, 103],
    "lengths": [100, 3],
    "block_table": [[0, 1, 2, 3], [4, -1, 99, -1]],
    "slots": [1, 0],
}


def write(pool, count, batch):
    pool.write(TOKENS[:count], TOKENS[:count], batch)


def test_a_call_reads_what_the_arrays_then_hold(device):
    pool, table = kv.Pool(2, 16, 1, 32, device=device), on(device, np.array([[0]]))
    batch = kv.Batch(on(device, np.array([0, 3])), on(device, np.array([3])), table)
    table[...] = 1
    pool.write(*[on(device, TOKENS[:3])] * 2, batch)
    assert host(pool.arrays["keys"]).any(axis=(1, 2, 3)).tolist() == [False, True]


def test_indices_may_be_views_of_any_index_type(device):
    def run(batch):
        return attend_on(
            device,
            TOKENS[:103],
            kv.Pool(5, 32, 1, 32, "4bit", 2, device),
            batch,
            *[TOKENS[:103]] * 2,
        )

    doubled = (on(device, np.repeat(np.array(a, np.int64), 2, axis=-1)) for a in GOOD.values())
    assert_all_same(
        run(kv.Batch(*(a[..., ::2] for a in doubled))), run(kv.Batch(**GOOD).to(device))
    )


def test_a_copy_keeps_a_huge_index_out_of_range():
    batch = kv.Batch([0, 1], [1], [[1 << 32, -(1 << 32)]]).to("cpu")
    assert batch.block_table.tolist() == [[2**31 - 1, -1]]
    assert (len(batch), batch.slots) == (1, None)
    assert repr(batch) == "kv.Batch(requests=1, columns=2, device='cpu')"


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"query_starts": [0, 100]}, ValueError, "query_starts has shape"),
        ({"lengths": [100]}, ValueError, "lengths has shape"),
        ({"lengths": [100.0, 3.0]}, TypeError, "lengths has dtype float64"),
        ({"lengths": 3}, TypeError, "lengths is a"),
        ({"block_table": [0, 1]}, ValueError, r"block_table .*\[requests, columns\]"),
        ({"slots": [[0, 1]]}, ValueError, "slots has shape"),
    ],
)
def test_arrays_of_the_wrong_kind_are_refused(changes, error, words):
    with pytest.raises(error, match=f"kv.Batch: {words}"):
        kv.Batch(**GOOD | changes)


@pytest.mark.parametrize("form", ["bf16", "4bit"])
@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"query_starts": [-1, 99, 102]}, "query_starts is"),
        ({"query_starts": [0, 100, 104]}, "within the 103 tokens"),
        ({"query_starts": [0, 100, 99]}, "it must rise"),
        ({"lengths": [100, 2]}, "request 1 has a length of 2"),
        ({"lengths": [129, 3]}, "request 0 has a length of 129.*the 128"),
        ({"block_table": [[0, 5, 2, 3], [4] * 4]}, r"block_table\[0, 1\] is 5.*the pool has 5"),
        ({"block_table": [[0, 1, -1, 3], [4] * 4]}, r"block_table\[0, 2\] is -1"),
        ({"slots": [0, -1]}, "slots is"),
    ],
)
def test_a_bad_batch_is_refused_and_nothing_is_written(form, changes, words):
    pool, batch, x = kv.Pool(5, 32, 1, 32, form, slots=2), kv.Batch(**GOOD | changes), TOKENS[:103]
    with pytest.raises(ValueError, match=f"attention.attend: .*{words}"):
        attention.attend(x, pool, batch, k=x, v=x)
    with pytest.raises(ValueError, match=f"kv.Pool.write: .*{words}"):
        pool.write(x, x, batch)
    assert not any(array.any() for array in pool.arrays.values())


def test_each_request_needs_a_slot_only_in_a_format_that_has_them():
    for slots, words in [(None, "2 requests, but the pool has 1 slots"), ([0, 0], "its own")]:
        batch = kv.Batch(**GOOD | {"slots": slots})
        write(kv.Pool(5, 32, 1, 32, "fp8"), 103, batch)
        with pytest.raises(ValueError, match=words):
            write(kv.Pool(5, 32, 1, 32, "4bit"), 103, batch)


def test_a_block_inside_the_window_is_needed():
    pool, batch = kv.Pool(2, 16, 1, 32), kv.Batch([0, 1], [40], [[-1, 0, 1]])
    attention.attend(TOKENS[:1], pool, batch, window=24)
    with pytest.raises(ValueError, match=r"block_table\[0, 0\] is -1"):
        attention.attend(TOKENS[:1], pool, batch, window=25)
    with pytest.raises(ValueError, match=r"kv.Pool.read: block_table\[0, 0\] is -1"):
        pool.read(batch)


@code_formats
@pytest.mark.parametrize(
    ("before", "slot"), [(100, 0), (201, 0), (64, 1)], ids=["far back", "ahead", "not copied"]
)
def test_a_slot_that_lacks_the_exact_tokens_is_refused(form, before, slot):
    pool = kv.Pool(1, 256, 1, 32, form, slots=2)
    write(pool, 200, batch_of("cpu", [200], [200], [[0]]))
    held = {name: array.copy() for name, array in pool.arrays.items()}
    with pytest.raises(ValueError, match=f"goes on from {before} tokens, but slot {slot} has"):
        write(pool, 1, batch_of("cpu", [1], [before + 1], [[0]], [slot]))
    assert_same_results(pool.arrays, held)


@pytest.mark.gpu
def test_a_batch_must_be_where_the_pool_is():
    pool = kv.Pool(5, 32, 1, 32, device="cuda")
    with pytest.raises((TypeError, ValueError), match="read: batch"):
        pool.read(kv.Batch(**GOOD))


def test_a_slot_that_was_reset_does_not_pass_for_a_copy():
    pool, rows = kv.Pool(8, 32, 1, 32, "4bit", slots=2), np.ones((110, 1, 32), np.float32)
    pool.write(rows, rows, kv.Batch([0, 110], [110], [[0, 1, 2, 3]], [1]))
    pool.reset_slots(1)
    with pytest.raises(ValueError, match="needs copy_slots"):
        pool.write(rows[:1], rows[:1], kv.Batch([0, 1], [97], [[4, 5, 6, 7]], [1]))


def test_a_written_prompt_of_codes_needs_its_keys_and_values():
    pool, rows = kv.Pool(8, 32, 1, 32, "4bit"), np.ones((200, 1, 32), np.float32)
    pool.write(rows, rows, batch := kv.Batch([0, 200], [200], [range(7)]))
    with pytest.raises(ValueError, match="200 queries; beyond 32 this format needs their k and v"):
        attention.attend(rows, pool, batch)


def test_lists_may_be_empty_but_not_ragged():
    assert kv.Batch([0, 0], [0], [[]]).block_table.shape == (1, 0)
    with pytest.raises(ValueError, match="block_table has rows of different sizes; pad with -1"):
        kv.Batch([0, 1, 2], [1, 1], [[1, 2], [3]])

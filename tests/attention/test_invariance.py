"""A query's bytes depend on its request's tokens alone."""

from functools import cache

import numpy as np
import pytest
from helpers import A100, assert_all_same, gaussian, host, planned_for
from helpers.paged import (
    CHECKPOINT_FP8,
    FORMATS,
    attend_on,
    batch_of,
    code_formats,
    every_format,
    new_pool,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from metrale import runtime
from metrale.reference import H100, Gpu
from metrale.reference.floats import BF16, F16
from metrale.reference.gpu import ceil_div

LENGTH, HEADS, HEAD_DIM, SLOTS = 280, 4, 64, 3
OPTIONS = [{}, {"window": 70, "softcap": 5, "sinks": gaussian(9, HEADS)}]


@cache
def text(seed, form):
    """q, k and v [LENGTH, heads, HEAD_DIM]. One channel of the keys is an outlier."""
    dtype, heads = F16 if form == "fp16" else BF16, (HEADS, 1, 1)
    q, k, v = (gaussian(3 * seed + i, LENGTH, heads[i], HEAD_DIM, dtype=dtype) for i in range(3))
    k[..., seed] *= 16
    return q, k, v


def spliced(first, second, at):
    return [np.concatenate([a[:at], b[at:]]) for a, b in zip(first, second, strict=True)]


class Server:
    """A pool in which each slot has its own blocks, until `table` is changed."""

    def __init__(self, device, form, block_tokens=16, seed=0, **options):
        columns = ceil_div(LENGTH, block_tokens)
        self.pool = new_pool(device, form, SLOTS * columns, block_tokens, 1, HEAD_DIM, SLOTS)
        self.table = np.random.RandomState(seed).permutation(SLOTS * columns).reshape(SLOTS, -1)
        self.device, self.options = device, options

    def step(self, *requests):
        """Each is (slot, text, begin, end). Gives each one's output and log-sum-exp."""
        slots, texts, begins, ends = map(list, zip(*requests, strict=True))
        counts = np.subtract(ends, begins)
        q, k, v = (
            np.concatenate([rows[a:b] for rows, a, b in zip(part, begins, ends, strict=True)])
            for part in zip(*texts, strict=True)
        )
        batch = batch_of(self.device, counts, ends, self.table[slots], slots)
        results = attend_on(self.device, q, self.pool, batch, k, v, **self.options)
        return list(zip(*(np.split(each, np.cumsum(counts)[:-1]) for each in results), strict=True))

    def read(self, slot, length=LENGTH):
        batch = batch_of(self.device, [0], [length], self.table[[slot]], [slot])
        return [host(side) for side in self.pool.read(batch)]


def at_once(form, tokens, **options):
    """The twin's results for one prompt, and what its pool then holds."""
    server = Server("cpu", form, **options)
    return server.step((0, tokens, 0, LENGTH))[0], server.read(0)


@cache
def standard(form, seed, options, rule):
    return at_once(form, text(seed, form), **OPTIONS[options])


def expected_of(form, seed, options=0):
    return standard(form, seed, options, runtime.current_gpu().rule)


def assert_rows(found, expected, begin, end):
    assert_all_same(found, [each[begin:end] for each in expected])


@pytest.mark.parametrize(
    ("form", "options", "block_tokens"),
    [
        *((form, 0, 48) for form in [*FORMATS, CHECKPOINT_FP8]),
        ("bf16", 1, 16),
        ("bf16", 0, 17),
        ("fp8", 1, 16),
        ("4bit", 1, 16),
        ("4bit", 0, 256),
    ],
)
@settings(max_examples=2)
@given(seed=st.integers(0, 999))
def test_any_batches_chunks_and_blocks(device, form, options, block_tokens, seed):
    server = Server(device, form, block_tokens, seed, **OPTIONS[options])
    random, lengths = np.random.RandomState(seed), np.zeros(SLOTS, int)
    while lengths[0] < LENGTH:
        ends = np.minimum(lengths + random.choice([0, 1, 1, 4, 32, 33, 70, 130], SLOTS), LENGTH)
        slots = random.permutation(SLOTS)
        requests = [(slot, text(slot % 2, form), lengths[slot], ends[slot]) for slot in slots]
        for slot, found in zip(slots, server.step(*requests), strict=True):
            assert_rows(found, expected_of(form, slot % 2, options)[0], lengths[slot], ends[slot])
        lengths = ends
    assert_all_same(server.read(0), expected_of(form, 0, options)[1])


@pytest.mark.parametrize("form", ["bf16", "fp8", "4bit"])
def test_decoding_token_by_token_is_prefill(device, form):
    server, (results, _) = Server(device, form), expected_of(form, 0)
    for token in range(170):
        assert_rows(*server.step((1, text(0, form), token, token + 1)), results, token, token + 1)


@pytest.mark.parametrize("form", ["bf16", "4bit"])
@pytest.mark.parametrize("gpu", [Gpu(90, 1), Gpu(90, 7), A100._replace(tensor_cores=90)])
def test_no_plan_changes_a_byte(device, form, gpu):
    with runtime.assume(H100):
        results, _ = expected_of(form, 0)
    with planned_for(gpu, device):
        assert_all_same(Server(device, form).step((2, text(0, form), 0, LENGTH))[0], results)


@every_format
@pytest.mark.parametrize(("block_tokens", "shared"), [(16, 48), (32, 128), (48, 144)])
def test_requests_share_the_whole_blocks_of_a_prefix(device, form, block_tokens, shared):
    """Both go on in one call, and a third joins later, from a slot that was set aside."""
    server, first = Server(device, form, block_tokens), text(0, form)
    second = spliced(first, text(1, form), shared)
    server.step((0, first, 0, shared))
    server.table[1:, : shared // block_tokens] = server.table[0, : shared // block_tokens]
    server.pool.copy_slots([0, 0], [1, 2])
    found = server.step((1, second, shared, LENGTH), (0, first, shared, LENGTH))
    found += server.step((2, second, shared, LENGTH))
    other = at_once(form, second)
    for slot, own, (results, held) in zip(
        (1, 0, 2), found, (other, expected_of(form, 0), other), strict=True
    ):
        assert_rows(own, results, shared, LENGTH)
        assert_all_same(server.read(slot), held)


@every_format
@pytest.mark.parametrize("at", [3, 67, 133])
def test_a_fork_copies_the_last_block_and_the_slot(device, form, at):
    server, first = Server(device, form, 48), text(0, form)
    second, whole = spliced(first, text(1, form), at), at // 48
    server.step((2, first, 0, at))
    server.table[0, :whole] = server.table[2, :whole]
    server.pool.copy_blocks([server.table[2, whole]], [server.table[0, whole]])
    server.pool.copy_slots([2], [0])
    found = server.step((2, first, at, LENGTH), (0, second, at, LENGTH))
    for slot, own, (results, held) in zip(
        (2, 0), found, (expected_of(form, 0), at_once(form, second)), strict=True
    ):
        assert_rows(own, results, at, LENGTH)
        assert_all_same(server.read(slot), held)


@every_format
@pytest.mark.parametrize("drafts", [1, 32])
def test_rejected_tokens_leave_no_trace(device, form, drafts):
    """They complete groups, among them the first, from which the channels' gains come."""
    server, (results, held), length = Server(device, form), expected_of(form, 0), 0
    for end in [2, 35, 36, 60, 67, 68, 99, 131, 132, 227, LENGTH]:
        assert_rows(*server.step((1, text(0, form), length, end)), results, length, end)
        server.step((1, text(1, form), end, min(end + drafts, LENGTH)))
        length = end
    assert_all_same(server.read(1), held)


@code_formats
def test_a_request_may_go_back_in_several_steps(device, form):
    server, (results, _) = Server(device, form), expected_of(form, 0)
    server.step((0, spliced(text(0, form), text(1, form), 163), 0, 195))
    for length in (185, 170):
        server.step((0, text(1, form), length, length + 1))
    assert_rows(*server.step((0, text(0, form), 163, LENGTH)), results, 163, LENGTH)


@every_format
def test_recycled_blocks_and_slots_show_nothing_old(device, form):
    server, (results, held) = Server(device, form), expected_of(form, 0)
    server.step((0, [each * np.nan for each in text(1, form)], 0, LENGTH))
    server.step((0, text(1, form), 0, 100))
    server.table[0] = server.table[0, ::-1]
    for begin, end in [(0, 1), (1, 40), (40, 41), (41, LENGTH)]:
        assert_rows(*server.step((0, text(0, form), begin, end)), results, begin, end)
    assert_all_same(server.read(0), held)


@pytest.mark.parametrize(("form", "count"), [("bf16", 200), ("fp8", 200), ("4bit", 32)])
def test_attending_after_a_write_is_attending_with_it(device, form, count):
    server, (results, _) = Server(device, form), expected_of(form, 0)
    server.step((0, text(0, form), 0, LENGTH))
    batch = batch_of(device, [count], [LENGTH], server.table[:1])
    found = attend_on(device, text(0, form)[0][-count:], server.pool, batch)
    assert_rows(found, results, LENGTH - count, LENGTH)

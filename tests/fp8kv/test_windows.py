"""A window's life: prompts, draft tokens and new requests. Rows that are not there."""

import numpy as np
import pytest
from helpers import A100, assert_all_same, assert_same_bytes, gaussian, host, on, planned_for
from helpers.fp8kv import (
    attend_on,
    both_formats,
    copies_on,
    filled_pool,
    marked,
    marks_of,
)
from hypothesis import given
from hypothesis import strategies as st

from metrale import fp8kv, reference, runtime
from metrale.fp8kv import All, TopK, Window
from metrale.reference import H100, Gpu
from metrale.reference.fp8kv.places import ROLLED_BACK

HEAD_DIM = 80


class Rings:
    def __init__(self, device, slots, entries):
        self.device, self.held = device, on(device, np.full((slots, entries), -1, np.int32))
        self.pool = fp8kv.new_pool(slots, entries, head_dim=HEAD_DIM, rope_dim=16, device=device)

    def append(self, slot, first, rows):
        given = copies_on(self.device, rows, np.array(slot), first + np.arange(len(rows)))
        fp8kv.append_window(*self.pool, self.held, *given)

    def marks(self, slot):
        slots = on(self.device, np.array(slot))
        rows, valid = map(host, fp8kv.gather_window(*self.pool, self.held, slots))
        return sorted(marks_of(rows[valid]))

    def attend(self, q, first, size=None):
        indices = copies_on(self.device, np.array(0), first + np.arange(len(q)))
        window = Window(*self.pool, self.held, *indices, size)
        return host(fp8kv.attend(on(self.device, q), window, dtype=np.float32))


@given(
    old=st.sampled_from([1, 10, 16, 40, 300]),
    new=st.sampled_from([1, 10, 17, 300]),
    gap=st.sampled_from([None, 1, 16, 99]),
)
def test_a_reused_slot_holds_only_the_new_request(device, old, new, gap):
    rings = Rings(device, 2, 16)
    for slot in (0, 1):
        rings.append(slot, 0, marked([7] * old, HEAD_DIM))
    rings.append(1, 0 if gap is None else old + gap, marked([1] * new, HEAD_DIM))
    assert rings.marks(1) == [1] * min(new, 16)
    assert rings.marks(0) == [7] * min(old, 16)


@pytest.mark.parametrize("tokens", [6, 400])
def test_one_call_continues_a_request_and_starts_another(device, tokens):
    rings = Rings(device, 3, 256)
    for slot in range(3):
        rings.append(slot, 0, marked([7] * 30, HEAD_DIM))
    order = np.random.default_rng(0).permutation(tokens)
    slots, positions = order % 2, order // 2 + 30 * (order % 2)
    given = copies_on(device, marked([1] * tokens, HEAD_DIM), slots, positions)
    fp8kv.append_window(*rings.pool, rings.held, *given)
    new = [1] * (tokens // 2)
    assert [rings.marks(slot) for slot in range(3)] == [new, new + [7] * 30, [7] * 30]


def by_steps(q, rows, size):
    rings, outputs = Rings("cpu", 1, size), []
    for position in range(len(q)):
        rings.append(0, position, rows[position : position + 1])
        outputs.append(rings.attend(q[position : position + 1], position))
    return np.concatenate(outputs)


@pytest.mark.parametrize("chunk", [1, 5, 50])
def test_a_prompt_in_chunks_gives_the_bytes_of_single_steps(device, chunk):
    q, rows = gaussian(0, 50, 2, HEAD_DIM), gaussian(1, 50, HEAD_DIM)
    rings, outputs = Rings(device, 1, 12 + chunk - 1), []
    for first in range(0, 50, chunk):
        rings.append(0, first, rows[first : first + chunk])
        outputs.append(rings.attend(q[first : first + chunk], first, 12))
    assert_same_bytes(np.concatenate(outputs), by_steps(q, rows, 12))

    stored = fp8kv.gather_top_k(*filled_pool(rows[None], "float32", 16), None, np.arange(50))[0]
    seen = stored[38:].astype(float)
    weights = np.exp(q[49].astype(float) @ seen.T / HEAD_DIM**0.5)
    np.testing.assert_allclose(outputs[-1][-1], weights @ seen / weights.sum(1)[:, None], atol=0.01)


@given(accepted=st.lists(st.integers(1, 4), min_size=3, max_size=9))
def test_rejected_draft_tokens_leave_no_trace(device, accepted):
    total = sum(accepted)
    q, rows = gaussian(0, total + 4, 2, HEAD_DIM), gaussian(1, total + 4, HEAD_DIM)
    rings, outputs, first = Rings(device, 1, 6 + 3), [], 0
    for count in accepted:
        drafts = rows[first : first + 4].copy()
        drafts[count:] = 99
        rings.append(0, first, drafts)
        outputs.append(rings.attend(q[first : first + 4], first, 6)[:count])
        first += count
    assert_same_bytes(np.concatenate(outputs), by_steps(q[:total], rows, 6))


def test_a_prompt_that_has_outrun_its_ring_is_refused(device):
    rings = Rings(device, 1, 8)
    rings.append(0, 0, gaussian(1, 9, HEAD_DIM))
    with pytest.raises(ValueError, match="position 0 needs position 0, which a later token"):
        rings.attend(gaussian(0, 9, 2, HEAD_DIM), 0)
    assert np.isfinite(rings.attend(gaussian(0, 9, 2, HEAD_DIM)[8:], 8)).all()


def test_a_roll_back_without_spare_rows_marks_what_it_lost(device):
    rings = Rings(device, 1, 4)
    rings.append(0, 0, gaussian(1, 6, HEAD_DIM))
    rings.append(0, 3, gaussian(2, 1, HEAD_DIM))
    assert host(rings.held).tolist() == [[ROLLED_BACK, ROLLED_BACK, 2, 3]]
    rings.append(0, 4, gaussian(3, 2, HEAD_DIM))
    assert host(rings.held).tolist() == [[4, 5, 2, 3]]


def lacking(scales):
    """Selections of which only the second query lacks a row."""
    pool, each = filled_pool(gaussian(0, 3, 4, 512), scales), np.array
    held = each([[0, 1, 2, 3], [4, 1, 2, 3], [ROLLED_BACK, 1, 2, 3]])
    table, counts = each([[0, 1], [2, 3]]), each([8, 9])
    return {
        "slot": Window(*pool, held, each([0, 3])),
        "huge slot": Window(*pool, held, each([0, 1 << 32])),
        "replaced": Window(*pool, held, each([1, 1]), each([4, 3])),
        "replaced despite a spare row": Window(*pool, held, each([1, 1]), each([3, 2]), 3),
        "rolled back": Window(*pool, held, each([0, 2])),
        "index past the pool": TopK(*pool, None, each([[11, -1], [0, 12]])),
        "index past the table": TopK(*pool, table[0], each([[7, 8], [0, 8]]), counts),
        "id of the top k": TopK(*pool, table, each([[7], [7]])),
        "id of all": All(*pool, table, each([2, 2]), each([8, 5])),
        "blocks past the table": All(*pool, table[0], each([3, 3]), counts),
    }


@pytest.mark.parametrize("name", lacking("float32"))
def test_a_row_that_is_not_there_is_refused_on_the_host(name):
    q, selection = gaussian(1, 2, 3, 512), lacking("float32")[name]
    with pytest.raises(ValueError, match=r"query \(1,\) needs a row|a later token has replaced"):
        fp8kv.attend(q, selection)
    for result in reference.fp8kv.attend(q, selection):
        assert np.isfinite(result[0]).all()
        assert np.isnan(result[1]).all()


@pytest.mark.gpu
@both_formats
@pytest.mark.parametrize(("gpu", "heads"), [(H100, 3), (Gpu(90, 1), 64), (A100, 3)])
def test_a_row_that_is_not_there_gives_nan_on_a_gpu(scales, gpu, heads):
    q = gaussian(1, 2, heads, 512)
    for selection in lacking(scales).values():
        with planned_for(gpu, "cuda"):
            actual = attend_on("cuda", q, selection)
            expected = reference.fp8kv.attend(q, selection, gpu=runtime.current_gpu())
        assert_all_same(actual, expected)


@pytest.mark.gpu
def test_a_write_that_a_graph_dropped_gives_nan_when_it_is_read(cp):
    pool, q = fp8kv.new_pool(2, 4, device="cuda"), cp.asarray(gaussian(0, 2, 3, 512))
    rows, table, positions = copies_on("cuda", gaussian(1, 2, 512), [[0], [1]], [0, 0])
    chosen = All(*pool, table, *copies_on("cuda", [1, 1], [1, 1]))

    def step():
        fp8kv.write_entries(*pool, rows, table, positions)
        return fp8kv.attend(q, chosen)

    step()
    cp.cuda.Device().synchronize()
    with cp.cuda.Stream() as stream:
        stream.begin_capture()
        y = step()
        graph = stream.end_capture()
        table[1] = 2
        graph.launch()
        assert np.isnan(host(y)).all(axis=(1, 2)).tolist() == [False, True]

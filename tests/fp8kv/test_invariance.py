"""A query's bytes depend on neither its batch, nor its blocks, nor the kernel that runs."""

import numpy as np
import pytest
from helpers import assert_all_same, gaussian, planned_for, wild
from helpers.fp8kv import attend_on, both_formats, filled_pool

from metrale.fp8kv import All, TopK, attention
from metrale.reference.floats import F32
from metrale.reference.fp8kv.plans import Plan, ScoresPlan, ValuesPlan
from metrale.reference.gpu import H100, Gpu

ROWS = 420  # more tiles than any pipeline has stages
PLANS = {
    "one-block": Plan(1),
    "two-blocks": Plan(2),
    "four-blocks": Plan(4),
    "mma": Plan(0, ScoresPlan(16, 1, 3), ValuesPlan(8, 1, 4, 2)),
    "wgmma": Plan(0, ScoresPlan(64, 4, 1), ValuesPlan(32, 2, 2, 3)),
}


def rows():
    return wild(0, ROWS, 512, exponents=(-4, 2))


def batch(queries, heads, scales="ue8m0"):
    """The queries, and for each its own indices, of which some are padding."""
    indices = np.random.RandomState(0).randint(-40, ROWS, (queries, ROWS))
    pool = filled_pool(rows()[None], scales)
    return gaussian(1, queries, heads, 512, sigma=3), TopK(*pool, None, indices)


def test_a_head_alone_is_the_same_as_in_any_batch(device):
    queries, heads = (3, 5) if device == "cpu" else (140, 70)
    (q, chosen), sinks = batch(queries, heads), gaussian(2, heads)
    last = chosen._replace(indices=chosen.indices[-1])
    alone = attend_on(device, q[-1, -1:], last, sinks=sinks[-1:], dtype=F32)
    for count in {min(count, queries) for count in (1, 8, 30, 140)}:
        some = chosen._replace(indices=chosen.indices[-count:])
        together = attend_on(device, q[-count:], some, sinks=sinks, dtype=F32)
        assert_all_same([field[-1, -1:] for field in together], alone)


@pytest.mark.parametrize("gpu", [Gpu(90, 1), Gpu(90, 2), Gpu(90, 8), Gpu(80, 3, tensor_cores=90)])
def test_the_number_of_sms_changes_nothing(device, gpu):
    results = []
    for each in H100, gpu:
        with planned_for(each, device):
            results.append(attend_on(device, *batch(2, 3), dtype=F32))
    assert_all_same(*results)


def test_the_size_and_the_places_of_blocks_change_nothing(device):
    q, count = gaussian(1, 3, 512, sigma=3), 400
    pool = filled_pool(rows()[None], "ue8m0")
    expected = attend_on(device, q, TopK(*pool, None, np.arange(count)), dtype=F32)
    for entries in 1, 60:
        table = np.random.RandomState(entries).permutation(ROWS // entries)
        pool = filled_pool(rows().reshape(-1, entries, 512)[np.argsort(table)], "ue8m0")
        everything = All(*pool, table, np.array(len(table)), np.array(count))
        assert_all_same(attend_on(device, q, everything, dtype=F32), expected)


@pytest.mark.gpu
@both_formats
@pytest.mark.parametrize("name", PLANS)
def test_any_plan_gives_the_twin_s_bytes(name, scales, monkeypatch):
    q, chosen = batch(2, 67, scales)
    monkeypatch.setattr(attention, "plan", lambda *_, gpu: PLANS[name])
    with planned_for(H100, "cuda"):
        results = [attend_on(device, q, chosen, dtype=F32) for device in ("cuda", "cpu")]
        chosen.indices[1, 300] = ROWS
        output, lse = attend_on("cuda", q, chosen, dtype=F32)
    assert_all_same(*results)
    assert_all_same([output[0], lse[0]], [field[0] for field in results[1]])
    assert np.isnan(output[1]).all(), "the second query needs a row that is missing"


@pytest.mark.gpu
def test_queries_take_turns_at_a_small_workspace(monkeypatch):
    q, chosen = batch(5, 3)
    monkeypatch.setattr(attention, "MAX_WORKSPACE_BYTES", 1 << 14)
    with planned_for(Gpu(80, 108), "cuda"):
        assert_all_same(*(attend_on(device, q, chosen, dtype=F32) for device in ("cuda", "cpu")))

"""Attention over the FP8 cache, against float64, transformers, FlashMLA and the twin."""

import hashlib
from functools import partial

import numpy as np
import pytest
from helpers import (
    DATA,
    assert_all_same,
    assert_same_bytes,
    gaussian,
    host,
    on,
    planned_for,
    relative_error,
)
from helpers.fp8kv import (
    ATTENTIONS,
    any_pool,
    attend_on,
    attention_case,
    filled_pool,
    flashmla_case,
)
from hypothesis import given
from hypothesis import strategies as st

from metrale import fp8kv
from metrale.fp8kv import All, TopK, Window
from metrale.fp8kv.storage import SCALE_FORMATS
from metrale.reference.floats import BF16, F16, F32
from metrale.reference.fp8kv.plans import USUAL_ENTRIES, plan
from metrale.reference.gpu import H100, Gpu

both_formats = pytest.mark.parametrize("scales", SCALE_FORMATS)
ROUNDING = 2.0**-8  # of the weights to BF16


def float64_attention(q, rows, valid, sinks=None):
    """q [queries, heads, D] over rows [queries, count, D]."""
    q, rows = q.astype(float), rows.astype(float)
    scores = np.where(valid[:, None], q @ rows.swapaxes(1, 2) / np.sqrt(q.shape[-1]), -np.inf)
    lse = np.logaddexp.reduce(scores, axis=-1, initial=-np.inf)
    lse = lse if sinks is None else np.logaddexp(lse, sinks)
    return np.exp(scores - np.nan_to_num(lse)[..., None]) @ rows, lse


def assert_close(actual, expected):
    assert np.linalg.norm(actual[0] - expected[0]) <= ROUNDING * np.linalg.norm(expected[0])
    np.testing.assert_allclose(actual[1], expected[1], atol=1e-4)


@given(
    seed=st.integers(0, 99),
    heads=st.sampled_from([1, 7, 16, 33, 128]),
    top_k=st.integers(0, 100),
    scales=st.sampled_from(SCALE_FORMATS),
)
def test_a_window_and_the_top_k(device, seed, heads, top_k, scales):
    random = np.random.RandomState(seed)
    pool, ring = (
        filled_pool(gaussian(i, *s, 512), scales) for i, s in enumerate([(9, 4), (3, 40)])
    )
    window = Window(*ring, random.randint(-9, 9, (3, 40)), random.randint(-1, 3, 2))
    chosen = TopK(*pool, random.randint(-1, 9, (2, 5)), random.randint(-2, 20, (2, top_k)))
    q, sinks = gaussian(seed, 2, heads, 512, sigma=2), gaussian(1, heads, dtype=F32, sigma=3)
    gathered = (
        fp8kv.gather_window(*ring, *window[3:5]),
        fp8kv.gather_top_k(*pool, *chosen[3:5]),
    )
    rows, valid = (np.concatenate(parts, axis=1) for parts in zip(*gathered, strict=True))
    actual = attend_on(device, q, window, chosen, sinks=sinks, dtype=F32)
    assert_close(actual, float64_attention(q, rows, valid, sinks))


@both_formats
@pytest.mark.parametrize(("head_dim", "rope_dim"), [(512, 64), (576, 64), (128, 0), (77, 5)])
def test_all_entries_of_ragged_requests(device, scales, head_dim, rope_dim):
    pool = filled_pool(gaussian(0, 9, 32, head_dim), scales, rope_dim)
    table = np.array([[5, 2, 8], [0, 7, 7], [3, -1, 4], [1, 1, 1]])
    lens, counts = np.array([2, 1, 3, 0]), np.array([50, 99, 70, 9])
    rows, lengths = fp8kv.gather_all(*pool, table, lens, entry_counts=counts)
    q = gaussian(1, 4, 5, head_dim)
    actual = attend_on(device, q, All(*pool, table, lens, counts), dtype=F32)
    assert_close(actual, float64_attention(q, rows, np.arange(96) < lengths[:, None]))
    assert not actual[0][3].any()
    assert (actual[1][3] == -np.inf).all()

    wide = np.pad(table, ((0, 0), (0, 500)))
    assert_all_same(attend_on(device, q, All(*pool, wide, lens, counts), dtype=F32), actual)


def test_transformers_gives_the_same(device):
    """The last of 70 tokens in a layer with a window of 32, and the top 8 of 17 entries."""
    with np.load(DATA / "transformers_v4_attention.npz") as file:
        recorded = dict(file)
    rows, rope_dim = recorded["rows"].view(BF16), 2 * recorded["cos"].shape[1]
    ring, held = (
        fp8kv.new_pool(1, 32, head_dim=128, rope_dim=rope_dim),
        np.full((1, 32), -1, np.int32),
    )
    fp8kv.append_window(*ring, held, rows[:70], np.array(0), np.arange(70))
    entries = filled_pool(rows[70:, None], "float32", rope_dim)
    selections = (
        Window(*ring, held, np.array(0)),
        TopK(*entries, None, np.flatnonzero(recorded["seen"][70:])),
    )
    q, cos, sin = recorded["q"].view(BF16), recorded["cos"], recorded["sin"]
    run = partial(attend_on, device, q, *selections, sinks=recorded["sinks"], dtype=F32)
    output, _ = run(inverse_rope=(cos, sin, np.array(69)))
    assert relative_error(output, recorded["output"]) < ROUNDING / 2
    assert_same_bytes(run(inverse_rope=(cos[69], sin[69]))[0], output)
    assert relative_error(run()[0], recorded["output"]) > 0.1

    unknown, _ = run(inverse_rope=(cos, sin, np.array(70)))
    assert (np.isnan(unknown) == (np.arange(128) >= 128 - rope_dim)).all()


def test_flashmla_gives_the_same(device):
    q, sinks, pages, indices = flashmla_case()
    with np.load(DATA / "flashmla.npz") as recorded:
        assert hashlib.sha256(b"".join(p.tobytes() for p in pages)).hexdigest() == recorded["pages"]
        expected, lse_without_sinks = recorded["output"].view(BF16), recorded["lse"]
    chosen = [TopK(*fp8kv.split_pages(p), None, i) for p, i in zip(pages, indices, strict=True)]
    output, lse = attend_on(device, q, *chosen, sinks=sinks, dtype=F32)
    assert relative_error(output, expected) < ROUNDING
    np.testing.assert_allclose(lse, np.logaddexp(lse_without_sinks, sinks), atol=1e-4)


@both_formats
def test_unused_rows_change_nothing(device, scales):
    rows, indices = (
        gaussian(0, 4, 8, 512),
        np.array([[3, 30, -1, 99, 9], [-1, -1, 32, -5, 1 << 40]]),
    )
    is_used = np.isin(np.arange(32), indices).reshape(4, 8)
    results = []
    for filling in (0, 0xFF):
        pool = filled_pool(rows, scales)
        for part in pool:
            part.view(np.uint8).reshape(4, 8, -1)[~is_used] = filling
        chosen = TopK(*pool, None, indices, np.array(32))
        results.append(attend_on(device, gaussian(1, 2, 3, 512), chosen))
    assert_all_same(*results)
    assert np.isfinite(results[0][0]).all()
    assert not results[0][0][1].any()


@both_formats
@pytest.mark.parametrize("gpu", [H100, Gpu(90, 1), Gpu(90, 2)])
def test_unused_slots_and_tails_change_nothing(device, scales, gpu):
    held, table = np.array([[7, -1, 5, -1, -1, 1, -1, -1]]), np.array([2, 1, 0])
    results = []
    for filling in (0, 0xFF):
        ring, pool = (filled_pool(gaussian(n, n, 8, 512), scales) for n in (1, 3))
        for of_ring, of_pool in zip(ring, pool, strict=True):
            for unused in (of_ring[0, 3:5], of_ring[0, 1:2], of_pool[0], of_pool[1, 3:]):
                unused.view(np.uint8)[...] = filling
        selections = Window(*ring, held, np.array(0)), All(*pool, table, np.array(2), np.array(11))
        with planned_for(gpu, device):
            results.append(attend_on(device, gaussian(1, 64, 512), *selections))
    assert_all_same(*results)
    assert np.isfinite(results[0][0]).all()


@pytest.mark.parametrize("gpu", [H100, Gpu(90, 1), Gpu(90, 2)])
def test_no_rows_give_zeros(device, gpu):
    pool, none = filled_pool(gaussian(0, 2, 4, 512), "ue8m0"), np.zeros(0, int)
    for selection in [
        TopK(*pool, None, none),
        TopK(*(part[:0] for part in pool), None, np.arange(-3, 0)),
        All(*pool, none, np.array(5), np.array(0)),
        All(*pool, np.arange(2), np.array(-(1 << 60)), np.array(8)),
    ]:
        with planned_for(gpu, device):
            output, lse = attend_on(device, gaussian(1, 64, 512), selection)
        assert not output.any()
        assert (lse == -np.inf).all()


def test_a_window_forgets_what_a_gap_left_behind(device):
    rows, ring = gaussian(0, 4, 512), fp8kv.new_pool(1, 4)
    held, slot = np.full((1, 4), -1), np.array(0)
    fp8kv.append_window(*ring, held, rows, slot, np.array([0, 1, 2, 103]))
    output, _ = attend_on(device, gaussian(1, 1, 512), Window(*ring, held, slot, np.array(103)))
    assert_same_bytes(output, fp8kv.gather_window(*ring, held, slot)[0][3:])


def test_a_scale_is_a_factor_of_the_query(device):
    chosen = TopK(*filled_pool(gaussian(0, 1, 9, 64), "ue8m0", 0), None, np.arange(9))
    q = gaussian(1, 3, 64)
    assert_all_same(attend_on(device, q, chosen, scale=0.5), attend_on(device, q * 4, chosen))


def test_sinks_of_any_size(device):
    pool, q = filled_pool(gaussian(0, 1, 8, 512), "ue8m0"), gaussian(1, 2, 4, 512)
    chosen = TopK(*pool, None, np.array([[0, 5], [-1, -1]]))
    sinks = np.array([-np.inf, np.inf, 500, 1.5], F32)
    plain, sunk = attend_on(device, q, chosen), attend_on(device, q, chosen, sinks=sinks)
    assert_all_same([a[0, :1] for a in sunk], [a[0, :1] for a in plain])
    assert not sunk[0][0, 1:3].any()
    assert not sunk[0][1].any()
    np.testing.assert_allclose(sunk[1][1, [0, 2, 3]], sinks[[0, 2, 3]], rtol=1e-6)


def test_a_window_hides_later_tokens_from_earlier_queries(device):
    rows, q = gaussian(0, 2, 6, 512), gaussian(1, 2, 6, 3, 512)
    rows[:, 5] = np.nan
    ring, held = fp8kv.new_pool(3, 8), np.full((3, 8), -1, np.int32)
    slots, positions = np.array([2, 0]), np.tile(np.arange(6), (2, 1))
    fp8kv.append_window(*ring, held, rows, slots, positions)
    output, lse = attend_on(device, q, Window(*ring, held, slots, positions), dtype=F32)
    stored = fp8kv.gather_window(*ring, held, slots)[0]
    for i in range(5):
        expected = float64_attention(q[:, i], stored[:, : i + 1], np.ones((2, i + 1), bool))
        assert_close((output[:, i], lse[:, i]), expected)
    assert np.isnan(output[:, 5]).all()


def test_merged_parts_are_the_whole(device):
    pool, q, sinks = (
        filled_pool(gaussian(0, 4, 32, 512), "float32"),
        gaussian(1, 4, 512),
        gaussian(2, 4),
    )
    halves = [TopK(*pool, None, np.arange(first, first + 64)) for first in (0, 64)]
    whole = attend_on(device, q, *halves, sinks=sinks, dtype=F32)
    parts = [
        attend_on(device, q, half, sinks=s, dtype=F32)
        for half, s in zip(halves, (sinks, None), strict=True)
    ]
    merged = fp8kv.merge(*(on(device, np.stack(field)) for field in zip(*parts, strict=True)))
    assert_close([host(field) for field in merged], whole)


@pytest.mark.parametrize(("heads", "queries"), [(3, 2), (64, 132)])
def test_views_types_and_out(device, heads, queries):
    if device == "cpu" and queries > 2:
        pytest.skip("only the kernels have another path for many heads")
    pool = [on(device, part) for part in filled_pool(gaussian(0, 6, 8, 512), "ue8m0")]
    indices = on(device, np.random.RandomState(0).randint(0, 24, (queries, 400)))
    q = on(device, gaussian(1, queries, heads, 512))
    expected = fp8kv.attend(q, TopK(*(part[::2].copy() for part in pool), None, indices))

    spread = [on(device, host(part).repeat(2, axis=-1))[::2, :, ::2] for part in pool]
    out = on(device, np.zeros(q.shape[::-1], BF16)).T
    fp8kv.attend(on(device, host(q).astype(F32)), TopK(*spread, None, indices), dtype=BF16, out=out)
    assert_same_bytes(out, expected)
    assert_same_bytes(
        fp8kv.attend(q, TopK(*(part[::2] for part in pool), None, indices), out=q), expected
    )
    q, indices = on(device, gaussian(1, 1, 4, 512)), indices[:1]
    expected = fp8kv.attend(q, TopK(*pool, None, indices))
    out = pool[1][:4].reshape(q.shape)
    assert_same_bytes(fp8kv.attend(q, TopK(*pool, None, indices), out=out), expected)
    q = on(device, gaussian(1, 1, heads, 512))
    assert fp8kv.attend(q[:0], TopK(*pool, None, indices[:0]), dtype=F16).shape == (0, heads, 512)


def test_bad_arguments_are_refused():
    q, indices, angles = gaussian(0, 2, 4, 512), np.zeros((2, 3), int), np.zeros((2, 32), F32)
    chosen = TopK(*fp8kv.new_pool(1, 4), None, indices)
    everything = All(*chosen[:3], indices, indices[:, 0], indices[:, 0])
    window = Window(*chosen[:3], np.zeros((1, 4), int), indices[:, 0])
    for arguments, options, error, words in [
        ((), {}, TypeError, "0 selections"),
        (([],), {}, TypeError, "must be a fp8kv.Window"),
        ((chosen._replace(indices=indices[:1]),), {}, ValueError, "leading axes"),
        ((chosen._replace(indices=None),), {}, TypeError, "TopK: indices is a NoneType"),
        (
            (TopK(*fp8kv.new_pool(1, 4, head_dim=128), None, indices),),
            {},
            ValueError,
            "but q has 512",
        ),
        (
            (chosen, TopK(*fp8kv.new_pool(1, 4, scales="ue8m0"), None, indices)),
            {},
            ValueError,
            "differ",
        ),
        ((everything,) * 2, {}, TypeError, "only one selection"),
        ((everything._replace(entry_counts=None),), {}, TypeError, "entry_counts is missing"),
        ((window._replace(slots=np.array(0)),), {}, TypeError, "2 queries share each slot"),
        ((window._replace(size=2),), {}, TypeError, "size is given without positions"),
        ((window._replace(positions=window.slots, size=5),), {}, ValueError, "size is 5"),
        ((chosen,), {"inverse_rope": (angles, angles, indices)}, ValueError, "rope's positions"),
        ((chosen,), {"sinks": np.zeros(3, F32)}, ValueError, "sinks has shape"),
        ((chosen,), {"inverse_rope": angles}, TypeError, "inverse_rope must be"),
        ((chosen,), {"inverse_rope": (angles, angles[:1])}, ValueError, "sin has shape"),
    ]:
        with pytest.raises(error, match=words):
            fp8kv.attend(q, *arguments, **options)
    for head_dim, rope_dim, words in [(641, 64, "of 640 dimensions"), (9, 3, "even numbers")]:
        pool = fp8kv.new_pool(1, 4, head_dim=head_dim, rope_dim=rope_dim)
        q = gaussian(0, 2, 4, head_dim)
        with pytest.raises(ValueError, match=words):
            fp8kv.attend(q, TopK(*pool, None, indices), inverse_rope=(angles, angles))


def test_the_cases_take_every_path():
    plans = {
        plan(queries, heads, (70, top_k or USUAL_ENTRIES), (size - rope, rope), gpu=gpu)
        for gpu, queries, heads, top_k, size, rope in ATTENTIONS.values()
    }
    assert {each.fused_blocks for each in plans} == {0, 1, 2, 4}
    assert {each.scores.heads for each in plans if each.scores} >= {8, 16, 64}
    assert {each.values.slices for each in plans if each.values} == {1, 4}


def test_the_plan_knows_how_many_clusters_an_h100_holds():
    """As cuOccupancyMaxActiveClusters reports them."""
    assert [H100.clusters(size) for size in range(2, 11)] == [66, 39, 30, 22, 17, 15, 15, 9, 7]


@pytest.mark.gpu
@both_formats
@pytest.mark.parametrize("name", ATTENTIONS)
def test_each_kernel_gives_the_twin_s_bytes(name, scales):
    assert_all_same(*(attention_case(name, scales, device) for device in ("cuda", "cpu")))


@pytest.mark.gpu
@both_formats
def test_arbitrary_bytes(scales):
    """One row for each query, so that not every result is NaN."""
    pool, q = any_pool(0, 40, 1, scales, 40, 4), gaussian(1, 40, 2, 40, sigma=1e-20)
    if scales == "float32":
        pool[2][0] = np.inf
    chosen = TopK(*pool, None, np.arange(40)[:, None])
    assert_all_same(*(attend_on(device, q, chosen) for device in ("cuda", "cpu")))


@pytest.mark.gpu
def test_a_graph_follows_new_indices_in_a_pool_of_over_4_gib(cp):
    pool = fp8kv.split_pages(fp8kv.new_pages(120_000, 64, device="cuda"))
    rows, q = gaussian(0, 3, 512), gaussian(1, 8, 512)
    places = np.array([5, 60_000 * 64, 120_000 * 64 - 1])
    fp8kv.write_entries(*pool, cp.asarray(rows), None, cp.asarray(places))
    small, indices = filled_pool(rows[None], "ue8m0"), cp.zeros(70, np.int64)
    call = partial(fp8kv.attend, cp.asarray(q), TopK(*pool, None, indices))
    call()
    cp.cuda.Device().synchronize()
    with cp.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        output = call()
        graph = stream.end_capture()
        for seed in range(2):
            picks = np.random.RandomState(seed).randint(0, 3, 70)
            indices.set(places[picks])
            graph.launch()
            assert_same_bytes(output, fp8kv.attend(q, TopK(*small, None, picks)))

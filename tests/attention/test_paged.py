"""Attention over a pool, against float64."""

import numpy as np
import pytest
from helpers import assert_all_same, assert_same_bytes, gaussian, host, on, relative_error
from helpers.attention import float64_attention
from helpers.paged import (
    CHECKPOINT_FP8,
    CODE_FORMATS,
    DRAFTS,
    FORMATS,
    INFINITY,
    MIXED,
    NAN,
    Case,
    Scene,
    assert_same_results,
    attend_on,
    attend_unchecked,
    batch_of,
    code_formats,
    every_format,
    new_pool,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from metrale import attention, kv, turboquant
from metrale.reference.floats import BF16, F16, F32
from metrale.testing import assert_within, attention_bound

OPTIONS = {
    "none": {},
    "window": {"window": 37},
    "window of one": {"window": 1},
    "softcap": {"softcap": 1.5},
    "wide softcap": {"softcap": 1000},
    "sinks": {"has_sinks": True},
    "negative scale": {"scale": -0.4},
    "zero scale": {"scale": 0},
    "all": {"window": 130, "softcap": 4, "has_sinks": True, "scale": 0.3},
}


def by_request(scene, *arrays):
    """Each request that has new tokens, and its rows of these packed arrays."""
    ends = np.cumsum(scene.counts)
    for request in np.flatnonzero(scene.counts):
        own = slice(ends[request] - scene.counts[request], ends[request])
        yield request, *(array[own] for array in arrays)


@pytest.mark.parametrize(
    ("form", "options"), [*(("bf16", name) for name in OPTIONS), ("fp16", "none"), ("fp16", "all")]
)
def test_every_option_is_within_the_bound_of_float64(device, form, options):
    scene = Scene(Case(form, 16, 1, 4, 64, MIXED, **OPTIONS[options]), device)
    found, others = scene.run(), dict(scene.options)
    window = others.pop("window")
    for request, q, output, lse in by_request(scene, scene.q, found["output"], found["lse"]):
        k, v = scene.keys[request], scene.values[request]
        exact, exact_lse = float64_attention(q, k, v, **scene.options)
        is_recent = ~np.tri(len(q), len(k), len(k) - len(q) - (window or len(k)), bool)
        bound = attention_bound(q[None], k[None], v[None], causal=True, mask=is_recent, **others)
        np.testing.assert_allclose(bound.exact[0], exact, atol=1e-12)
        assert_within(output[None], bound)
        assert relative_error(output, exact) < (2.0**-8 if form == "bf16" else 2.0**-11)
        np.testing.assert_allclose(lse, exact_lse, rtol=1e-6, atol=1e-5)


@pytest.mark.parametrize("form", [*FORMATS[2:], CHECKPOINT_FP8])
@pytest.mark.parametrize("options", ["none", "window", "all"])
def test_a_compressed_pool_is_attended_as_it_is_read(device, form, options):
    """A request's last query sees what the pool then holds."""
    scene = Scene(Case(form, 16, 1, 4, 64, MIXED, **OPTIONS[options]), device)
    found = scene.run()
    for request, q, output, lse in by_request(scene, scene.q, found["output"], found["lse"]):
        k, v = (found[side][request, : scene.lengths[request]] for side in ("keys", "values"))
        exact, exact_lse = float64_attention(q[-1:], k, v, **scene.options)
        # The weights are rounded to BF16, and so are rotated queries.
        assert relative_error(output[-1:], exact) < 2.0**-7
        np.testing.assert_allclose(lse[-1:], exact_lse, atol=0.02 if "bit" in form else 1e-5)


@settings(max_examples=15)
@given(
    requests=st.lists(st.tuples(st.integers(0, 300), st.integers(0, 20)), min_size=1, max_size=4),
    sizes=st.sampled_from([(17, 3, 3, 96), (16, 1, 4, 64), (24, 2, 1, 33)]),
    window=st.none() | st.integers(1, 200),
)
def test_any_batch(device, requests, sizes, window):
    scene = Scene(Case("fp16", *sizes, requests, padding=2, window=window, fill=NAN), device)
    found = scene.run()
    for request, q, output in by_request(scene, scene.q, found["output"]):
        exact, _ = float64_attention(q, scene.keys[request], scene.values[request], window=window)
        assert relative_error(output, exact) < 2.0**-11
    assert not found["output"][-2:].any()
    assert (found["lse"][-2:] == -np.inf).all()


def test_chains_of_several_tiles(device):
    scene = Scene(Case("bf16", 64, 4, 1, 32, [(9000, 2)]), device)
    found, (exact, lse) = scene.run(), float64_attention(scene.q, *scene.keys, *scene.values)
    assert relative_error(found["output"], exact) < 2.0**-8
    np.testing.assert_allclose(found["lse"], lse, atol=1e-5)


def test_sinks_of_any_size(device):
    scene = Scene(Case("bf16", 16, 1, 4, 64, [(50, 1)]), device)
    plain = scene.run()
    output, lse = scene.attend(sinks=np.array([-np.inf, -1e30, 200, 3e38], F32))
    assert_all_same([output[:, :2], lse[:, :2]], [plain["output"][:, :2], plain["lse"][:, :2]])
    assert not output[:, 2:].any()
    assert lse[0, 2] == pytest.approx(200)


@every_format
@pytest.mark.parametrize("fill", [NAN, INFINITY])
def test_unused_memory_changes_nothing(device, form, fill):
    case = Case(form, 16, 1, 4, 64, DRAFTS)
    clean, dirty = (Scene(case._replace(fill=bits), device).run() for bits in (0, fill))
    for name in dirty.keys() - {"keys", "values", "output", "lse"}:
        assert (dirty.pop(name).view(np.uint16) == fill).all()
        assert not clean.pop(name).any()
    assert_same_results(dirty, clean)


@every_format
@pytest.mark.parametrize("window", [1, 36, 100])
def test_blocks_before_a_window_may_be_reused(device, form, window):
    case = Case(form, 16, 1, 4, 64, [(290, 1), (259, 40), (195, 1)], window=window)
    kept, freed = Scene(case, device), Scene(case, device)
    kept.write_history()
    freed.write_history()
    ids = np.setdiff1d(freed.table, host(freed.batch_without_old_blocks().block_table))
    assert len(ids) > 25
    for name in freed.pool.arrays.keys() & {"keys", "values", "scales", "groups"}:
        freed.pool.arrays[name].view(np.uint16)[on(device, ids)] = NAN
    whole = attend_on(device, kept.q, kept.pool, kept.batch(), *kept.new_tokens(), window=window)
    assert_all_same(freed.attend(), whole)
    assert np.isfinite(whole[0]).all()


@every_format
@pytest.mark.parametrize("side", ["keys", "values"])
def test_a_token_spoils_only_the_queries_that_see_it(device, form, side):
    case = Case(form, 16, 1, 4, 64, [(0, 150), (20, 3)], window=30)
    clean, scene = Scene(case, device).run(), Scene(case, device)
    getattr(scene, side)[0][70, 0, 5] = np.nan
    found, sees = scene.run(), np.isin(np.arange(153), range(70, 100))
    for name in ("output", "lse"):
        assert np.isnan(found[name][sees]).all()
        assert_same_bytes(found[name][~sees], clean[name][~sees])


@pytest.mark.parametrize("form", ["bf16", "fp8", "4bit"])
@pytest.mark.parametrize("fault", ["id", "length", "slot"])
def test_a_bad_request_gets_nan_and_harms_no_other(device, form, fault):
    """The host refuses such a batch, so there the twin is called directly."""
    case = Case(form, 16, 1, 4, 64, [(100, 2), (130, 3), (70, 1)])
    clean, scene = Scene(case, device).run(), Scene(case, device)
    scene.write_history()
    lengths, table, slots = scene.lengths.copy(), scene.table.copy(), scene.slots.copy()
    array, place = {"id": (table, (1, slice(2, None))), "length": (lengths, 1), "slot": (slots, 1)}[
        fault
    ]
    array[place] = -1 if fault == "slot" else 1 << 20
    batch = batch_of(device, scene.counts, lengths, table, slots)
    output, lse = attend_unchecked(device, scene.q, scene.pool, batch, *scene.new_tokens())
    assert np.isnan(output[2:5]).all()
    assert np.isnan(lse[2:5]).all()
    assert_same_bytes(output[[0, 1, 5]], clean["output"][[0, 1, 5]])
    for name in scene.pool.arrays.keys() & {"keys", "values", "scales", "groups"}:
        assert not host(scene.pool.arrays[name])[scene.spare].any()


@code_formats
@pytest.mark.parametrize("channels", [[5], [5, 37], [0, 1, 62, 63]])
def test_outlier_key_channels_cost_little(device, form, channels):
    """The queries undo the keys' gain, so that exact attention is the same."""

    def error(gain):
        scene = Scene(Case(form, 16, 1, 4, 64, [(600, 8)]), device)
        scene.keys[0][..., channels] *= gain
        scene.q[..., channels] /= gain
        exact, _ = float64_attention(scene.q, *scene.keys, *scene.values)
        return relative_error(scene.run()["output"], exact)

    assert error(32) < 1.3 * error(1)


@pytest.mark.parametrize(
    ("form", "bits"), [("bf16", 16), *zip(CODE_FORMATS, (4, 3, 2), strict=True)]
)
def test_a_cache_gives_a_pool_s_bytes(device, form, bits):
    scene = Scene(Case(form, 16, 1, 4, 64, [(130, 70)]), device)
    found, cache = scene.run(), turboquant.Cache(1, 1, 64, 200, bits=bits, device=device)
    q, k, v = (on(device, each[None]) for each in (scene.q, *scene.keys, *scene.values))
    cache.append(k[:, :130], v[:, :130])
    output = turboquant.attend(q, cache, k=k[:, 130:], v=v[:, 130:], dtype=F32)
    assert_all_same([output[0], *cache.decode()], [found[n] for n in ("output", "keys", "values")])


@pytest.mark.parametrize("form", ["bf16", "fp8", "4bit"])
def test_views_and_out(device, form):
    fused = gaussian(0, 90, 6, 128)

    def run(q, k, v, out=None):
        pool, batch = new_pool(device, form, 6, 16, 2, 64), batch_of(device, [90], [90], [range(6)])
        return [attention.attend(q, pool, batch, k=k, v=v, out=out), *pool.read(batch)]

    def parts(array):
        return array[::-1, :2, ::2], array[:, 2:4, 1:65], array[:, 4:, 1:65]

    expected, out = run(*(on(device, x.copy()) for x in parts(fused))), np.zeros((64, 2, 90), BF16)
    assert_all_same(run(*parts(on(device, fused)), out=(out := on(device, out).T)), expected)
    assert_same_bytes(out, expected[0])
    for overwritten in range(3):
        inputs = [on(device, x.copy()) for x in parts(fused)]
        assert_all_same(run(*inputs, out=inputs[overwritten]), expected)


@every_format
@pytest.mark.parametrize(("requests", "tokens"), [(0, 0), (0, 3), (1, 0), (1, 3)])
def test_no_requests_or_no_tokens(device, form, requests, tokens):
    pool, none = new_pool(device, form, 1, 16, 1, 64), np.zeros(requests, int)
    q = gaussian(0, tokens, 1, 64, dtype=pool.dtype or BF16)
    batch = batch_of(device, none, none, np.zeros((requests, 0)))
    output, lse = attend_on(device, q, pool, batch, q, q)
    assert_all_same([output, lse], [np.zeros(q.shape, F32), np.full((tokens, 1), -np.inf, F32)])
    assert [side.shape for side in pool.read(batch)] == [(requests, 0, 1, 64)] * 2


def test_bad_arguments_are_refused():
    pool, batch = kv.Pool(2, 16, 2, 32), kv.Batch([0, 3], [3], [[1]])
    q, k = gaussian(0, 3, 4, 32), gaussian(1, 3, 2, 32)
    for changes, error, words in [
        ({"pool": turboquant.Cache(1, 2, 32, 9)}, TypeError, "pool is a .*Cache.*kv.Pool"),
        ({"batch": None}, TypeError, "batch is a NoneType"),
        ({"q": q[None]}, ValueError, r"q has shape .*\[tokens, heads, head_dim\]"),
        ({"q": q[:2]}, ValueError, "q has shape"),
        ({"q": q[:, :3]}, ValueError, "q has 3 heads; it needs a multiple of the 2"),
        ({"q": q.view(np.uint16)}, TypeError, "q has dtype uint16"),
        ({"k": q}, ValueError, "k has shape"),
        ({"v": None}, TypeError, "v is a NoneType"),
        ({"v": k.astype(F32)}, TypeError, "v has dtype float32"),
        ({"pool": kv.Pool(2, 16, 2, 32, "fp16")}, TypeError, "q has dtype bfloat16.*float16"),
        ({"window": 0}, ValueError, "window is 0"),
        ({"window": 1.5}, TypeError, "window"),
        ({"softcap": 0}, ValueError, "softcap is 0"),
        ({"softcap": 1e35}, ValueError, "softcap is 1e"),
        ({"sinks": np.zeros(2, F32)}, ValueError, "sinks has shape"),
        ({"scale": np.inf}, ValueError, "scale"),
        ({"dtype": np.int32}, TypeError, "dtype is int32"),
        ({"out": q.astype(F16)}, TypeError, "out has dtype"),
    ]:
        with pytest.raises(error, match=f"attention.attend: {words}"):
            attention.attend(**{"q": q, "pool": pool, "batch": batch, "k": k, "v": k} | changes)
    assert not any(array.any() for array in pool.arrays.values())

"""The routers, the functions that they are made of, and the sort."""

import numpy as np
import pytest
from helpers import DATA, assert_same_bytes, gaussian, host, on
from helpers.batches import assert_batch_invariant, rows_of
from hypothesis import given
from hypothesis import strategies as st

from metrale import moe
from metrale.reference import elementary
from metrale.reference.floats import BF16, F16, F32

SCORINGS = ["softmax", "sigmoid", "sqrt-softplus"]


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("nemotron-h", {"scoring": "sigmoid", "groups": 4, "kept_groups": 2, "scale": 2.5}),
        ("qwen3-moe", {}),
        ("deepseek-v4", {"scoring": "sqrt-softplus", "scale": 1.5}),
    ],
)
def test_the_routers_of_transformers(device, model, options):
    def by_expert(ids, weights):
        dense = np.zeros((24, 16))
        np.put_along_axis(dense, host(ids), host(weights), axis=1)
        return dense

    with np.load(DATA / "transformers_moe.npz") as file:
        logits, bias = (on(device, file.get(f"{model}/{name}")) for name in ("logits", "bias"))
        expected = by_expert(file[f"{model}/ids"], file[f"{model}/weights"])
    actual = by_expert(*moe.route(logits, 3, bias=bias, **options))
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


@pytest.mark.parametrize("scoring", SCORINGS)
def test_the_lower_id_wins_a_tie(device, scoring):
    logits = np.zeros((1, 70), F32)
    logits[0, [69, 37]] = 1
    assert host(moe.route(on(device, logits), 4, scoring=scoring)[0]).tolist() == [[37, 69, 0, 1]]


def test_nan_loses(device):
    ids, _ = moe.route(on(device, np.float32([np.nan, -50, 3])), 3, scoring="sigmoid")
    assert host(ids).tolist() == [2, 1, 0]


def test_nan_spreads_through_a_softmax(device):
    _, weights = moe.route(on(device, np.float32([[np.nan, 1, 5], [0, np.inf, 3], [0, 1, 2]])), 2)
    assert np.isnan(host(weights)).tolist() == [[True, True], [True, True], [False, False]]


@pytest.mark.gpu
@pytest.mark.parametrize("scoring", SCORINGS)
@given(
    sizes=st.tuples(st.integers(1, 8), st.integers(1, 70)),
    dtype=st.sampled_from([BF16, F16, F32]),
    sigma=st.sampled_from([0.01, 3, 60]),
    data=st.data(),
)
def test_a_router_equals_its_twin(scoring, sizes, dtype, sigma, data):
    groups, size = sizes
    kept, normalize = data.draw(st.integers(1, groups)), data.draw(st.booleans())
    top_k = data.draw(st.integers(1, min(64, kept * size)))
    logits = gaussian(0, 200, groups * size, dtype=dtype, sigma=sigma)
    logits[:3, 0], logits[3], logits[4] = [np.nan, np.inf, -np.inf], np.nan, -np.inf
    bias = gaussian(1, groups * size, dtype=F32, sigma=0.1) if data.draw(st.booleans()) else None
    options = {"scoring": scoring, "groups": groups, "kept_groups": kept, "normalize": normalize}
    actual = moe.route(on("cuda", logits), top_k, bias=on("cuda", bias), scale=2.5, **options)
    expected = moe.route(logits, top_k, bias=bias, scale=2.5, **options)
    for part, twin in zip(actual, expected, strict=True):
        assert_same_bytes(part, twin)


@pytest.mark.gpu
@pytest.mark.parametrize("scoring", SCORINGS[1:])
def test_scores_equal_the_twin_across_all_floats(scoring):
    logits = np.arange(0, 1 << 32, 1021).astype(np.uint32).view(F32)[:, None]
    options = {"scoring": scoring, "normalize": False}
    actual = moe.route(on("cuda", logits), 1, **options)
    assert_same_bytes(actual[1], moe.route(logits, 1, **options)[1])


@pytest.mark.parametrize(
    ("function", "exact"),
    [
        (elementary.exp, np.exp),
        (elementary.sigmoid, lambda x: 1 / (1 + np.exp(-x))),
        (elementary.softplus, lambda x: np.logaddexp(x, 0)),
    ],
)
def test_elementary_functions(function, exact):
    x = np.linspace(-80, 80, 100_001).astype(F32)
    error = np.abs(function(x) / exact(x.astype(np.float64)) - 1)
    assert np.all(error <= (3 + np.abs(x)) * 2.0**-23)  # x log2(e) is rounded first


@given(
    shape=st.tuples(st.sampled_from([0, 1, 7, 100, 3000]), st.integers(1, 8)),
    experts=st.sampled_from([1, 5, 128, 1500]),
    first_id=st.integers(0, 3),
    dtype=st.sampled_from([np.int32, np.int64]),
)
def test_the_sort(device, shape, experts, first_id, dtype):
    ids = np.random.RandomState(0).randint(-1, experts + 4, shape).astype(dtype)
    offsets, token_ids, rows = map(host, moe.sort(on(device, ids), experts, first_id=first_id))
    keys = [i - first_id if 0 <= i - first_id < experts else experts for i in ids.flat]
    order = sorted(range(ids.size), key=keys.__getitem__)
    assert rows.reshape(-1)[order].tolist() == list(range(ids.size))
    assert token_ids.tolist() == [slot // shape[1] for slot in order]
    assert offsets.tolist() == [0, *np.bincount(keys, minlength=experts + 1).cumsum()[:-1]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_k": 9}, "top_k is 9"),
        ({"scoring": "tanh"}, "scoring is 'tanh'"),
        ({"groups": 3, "kept_groups": 1}, "must divide the 8 experts"),
        ({"groups": 4}, "without kept_groups"),
        ({"groups": 4, "kept_groups": 1, "top_k": 3}, "top_k is 3"),
        ({"bias": np.zeros(7, F32)}, "bias has shape"),
    ],
)
def test_bad_routers(options, message):
    with pytest.raises(ValueError, match=message):
        moe.route(np.zeros((2, 8), F32), **{"top_k": 2} | options)


@pytest.mark.parametrize("scoring", SCORINGS)
def test_a_token_s_route_does_not_depend_on_the_batch(device, scoring):
    bias = gaussian(1, 96, dtype=F32, sigma=0.01)

    def routed(device, logits):
        return moe.route(logits, 6, scoring=scoring, bias=on(device, bias), groups=8, kept_groups=3)

    assert_batch_invariant(device, routed, rows_of(0, 96, BF16))

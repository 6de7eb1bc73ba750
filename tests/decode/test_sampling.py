"""`decode.sample` with a seed and settings for each row."""

import numpy as np
import pytest
from helpers import (
    assert_same_bytes,
    both_architectures,
    gaussian,
    host,
    on,
    only_on_a_gpu,
    planned_for,
)
from hypothesis import given
from hypothesis import strategies as st

from metrale import decode, reference, runtime
from metrale.reference import elementary
from metrale.reference.floats import BF16, F32
from metrale.testing import Case

REALS, INTEGERS = ["float32", "float64"], ["int32", "uint32", "int64", "uint64"]


def sampled(device, logits, **options):
    placed = {key: on(device, v) if isinstance(v, np.ndarray) else v for key, v in options.items()}
    return host(decode.sample(on(device, logits), **placed))


def rows_alone(device, logits, positions=None, **options):
    """A call for each row, with its settings as Python numbers."""
    ids = []
    for row in range(len(logits)):
        own = {key: v[row].item() if np.ndim(v) else v for key, v in options.items()}
        position = None if positions is None else positions[[row]]
        ids.append(sampled(device, logits[[row]], positions=position, **own)[0])
    return np.array(ids)


def settings_of(seed, *shape):
    """A quarter of the rows are greedy."""
    random = np.random.RandomState(seed)
    return {
        "temperature": random.choice([0, 0.7, 1, 3], shape),
        "top_k": random.choice([0, 5, 40, 1 << 20], shape),
        "top_p": random.choice([1, 0.5, 0.9], shape),
        "seed": random.randint(0, 1 << 64, shape, np.uint64),
        "positions": random.randint(0, 1 << 20, shape),
    }


@st.composite
def calls(draw, rows=6):
    """Each row has a seed. Any other setting may be one number."""

    def array(values, dtype):
        return np.array(draw(st.lists(values, min_size=rows, max_size=rows)), dtype)

    def setting(values, dtypes):
        dtype = draw(st.sampled_from([*dtypes, None]))
        return draw(values) if dtype is None else array(values, dtype)

    seed_type = draw(st.sampled_from(INTEGERS))
    size, dtype = draw(st.sampled_from([9, 300, 5003])), draw(st.sampled_from([BF16, F32]))
    return gaussian(size, rows, size, dtype=dtype), {
        "temperature": setting(st.sampled_from([0.7, 0, 1e-30, 3e38]) | st.floats(0.1, 9), REALS),
        "top_k": setting(st.sampled_from([0, 1, 9, 50, 6000]), INTEGERS),
        "top_p": setting(st.sampled_from([0.9, 1, 1e-40]) | st.floats(0.1, 1), REALS),
        "seed": array(st.integers(0, np.iinfo(seed_type).max), seed_type),
        "positions": array(st.integers(0, 1 << 20), np.int32),
    }


@given(call=calls())
def test_a_row_with_its_own_seed_draws_as_it_does_alone(device, call):
    logits, options = call
    assert_same_bytes(sampled(device, logits, **options), rows_alone("cpu", logits, **options))


@given(call=calls(), chosen=st.permutations(range(6)) | st.lists(st.integers(0, 5), max_size=40))
def test_any_order_or_subset_of_the_rows_draws_the_same(device, call, chosen):
    logits, options = call
    some = {key: value[chosen] if np.ndim(value) else value for key, value in options.items()}
    whole = sampled(device, logits, **options)
    assert_same_bytes(sampled(device, logits[chosen], **some), whole[chosen])


@pytest.mark.gpu
@both_architectures
def test_more_rows_than_run_at_once(gpu):
    logits, options = gaussian(0, 8193, 51), settings_of(0, 8193)
    with planned_for(gpu, "cuda"):
        assert_same_bytes(sampled("cuda", logits, **options), sampled("cpu", logits, **options))


def test_each_row_follows_its_own_distribution(device):
    logits, count = np.array([0.1, 2, -1, 1.5, 0.8, -0.3], F32), 800
    kinds = [(0, 0, 1), (1, 0, 1), (0.5, 0, 1), (2, 3, 1), (1, 0, 0.7), (3, 4, 0.5)]
    names = "temperature", "top_k", "top_p"
    options = {name: np.tile(each, (count, 1)) for name, *each in zip(names, *kinds, strict=True)}
    seeds = np.arange(count * len(kinds)).reshape(count, -1)
    ids = sampled(device, np.tile(logits, (*seeds.shape, 1)), seed=seeds, **options)
    order = np.argsort(-logits)
    for (temperature, top_k, top_p), drawn in zip(kinds, ids.T, strict=True):
        weights = np.exp((logits[order] - logits.max()).astype(float) / (temperature or 1e-9))
        weights[top_k or len(logits) :] = 0
        weights[weights.cumsum() - weights > top_p * weights.sum()] = 0
        shares, expected = np.bincount(drawn, minlength=6)[order] / count, weights / weights.sum()
        assert (np.abs(shares - expected) <= 4 * np.sqrt(expected * (1 - expected) / count)).all()


@pytest.mark.parametrize("dtype", REALS)
def test_the_last_bits_of_a_row_s_temperature_and_top_p_count(device, dtype):
    """Each top_p lies within 1e-10 of the best token's share, which a factor's last bit moves."""
    logits = np.tile(np.array([0] + [-5] * 999, F32), (64, 1))
    heats = np.random.RandomState(0).uniform(1, 2, 64).astype(dtype)
    factors = np.array([reference.decode.sampling_numbers(heat, 1)[0] for heat in heats.tolist()])
    shares = 1 / (1 + 999 * elementary.exp2_of_negative(-5 * factors).astype(float))
    below, above = (
        {"temperature": heats, "top_p": shares * scale, "seed": np.arange(64)}
        for scale in (1 - 1e-10, 1 + 1e-10)
    )
    assert not sampled(device, logits, **below).any()
    ids = sampled(device, logits, **above)
    assert np.count_nonzero(ids) > 48
    assert_same_bytes(ids, rows_alone(device, logits, **above))


def test_rows_that_share_one_seed_differ_as_with_numbers(device):
    logits, numbers = np.zeros((8, 999), BF16), {"temperature": 0.7, "top_p": 0.9, "seed": 3}
    expected = sampled(device, logits, **numbers)
    assert len(set(expected)) == 8
    assert_same_bytes(sampled(device, logits, **numbers | {"top_p": np.full(8, 0.9)}), expected)
    for shape in (), (1,):
        singles = {key: np.full(shape, value) for key, value in numbers.items()}
        assert_same_bytes(sampled(device, logits, **singles), expected)
    seeds = on(device, np.array([3]))
    library = np if device == "cpu" else runtime.cupy()
    ids = sampled(device, logits, temperature=0.7, seed=library.broadcast_to(seeds, (8,)))
    assert set(ids) == {expected[0]}


def test_lists_and_several_axes(device):
    logits, options = gaussian(0, 2, 3, 300), settings_of(0, 2, 3)
    flat = {key: value.ravel() for key, value in options.items()}
    expected = rows_alone("cpu", logits.reshape(6, -1), **flat).reshape(2, 3)
    lists = {key: value.tolist() for key, value in options.items() if key != "positions"}
    assert_same_bytes(sampled(device, logits, **options), expected)
    assert_same_bytes(sampled(device, logits, **options | lists), expected)
    seeds = range(len(logits[0]))
    assert_same_bytes(
        *(sampled(device, logits[0], temperature=1, seed=s) for s in (seeds, [*seeds]))
    )


def test_torch_tensors(device, torch):
    logits, options = gaussian(0, 6, 300, dtype=F32), settings_of(0, 6)
    options["seed"] = (options["seed"] >> 1).astype(np.int64)
    tensors = {key: torch.from_numpy(value).to(device) for key, value in options.items()}
    ids = decode.sample(torch.from_numpy(logits).to(device), **tensors)
    assert_same_bytes(ids, rows_alone("cpu", logits, **options))


def test_out_may_overlap_a_setting(device):
    logits, seeds = gaussian(0, 2000, 64), np.arange(3000, dtype=np.int32)
    expected = sampled(device, logits, temperature=1, seed=seeds[:2000])
    shared = on(device, seeds)
    decode.sample(on(device, logits), temperature=1, seed=shared[:2000], out=shared[1000:])
    assert_same_bytes(shared[1000:], expected)


@pytest.mark.parametrize("seed", range(12))
def test_hard_cases_in_poisoned_views(device, seed):
    dtypes = {"temperature_of_rows": REALS[seed % 2], "seed_of_rows": INTEGERS[seed % 4]}
    Case("decode.sample", seed, views=True, **dtypes).check(device=device)


@pytest.mark.parametrize(
    ("name", "dtype", "bad"),
    [
        ("temperature", "float32", [-1e-45, np.nan, np.inf, -np.inf]),
        ("temperature", "float64", [-1e-300, np.nan, 3.5e38]),
        ("top_p", "float32", [0, -0.5, 1 + 2**-23, np.nan]),
        ("top_p", "float64", [-0.0, 1 + 2**-52, np.inf]),
        ("top_k", "int32", [-1, -1 << 31]),
        ("top_k", "uint32", [(1 << 31) + 1]),
        ("top_k", "int64", [-1, 1 << 32, (1 << 32) + 5]),
        ("seed", "int32", [-1]),
        ("seed", "int64", [-1, -1 << 63]),
    ],
)
def test_a_bad_value_is_refused_on_the_host_and_gives_no_token_on_a_gpu(device, name, dtype, bad):
    logits, options = gaussian(0, 12, 300), settings_of(0, 12)
    options[name] = np.ones(12, dtype)
    expected, rows = sampled("cpu", logits, **options), 1 + 2 * np.arange(len(bad))
    expected[rows], options[name][rows] = -1, bad
    assert_same_bytes(reference.decode.sample(logits, **options), expected)
    if device != "cpu":
        assert_same_bytes(sampled(device, logits, **options), expected)
    for value in bad:
        values = np.array([1, value], dtype)
        with pytest.raises(ValueError, match=rf"decode.sample: {name}\[1\] is"):
            sampled(device, logits[:2], **{name: values if device == "cpu" else values.tolist()})


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"seed": np.arange(2)}, ValueError, r"seed has shape \(2,\); it must be \(3,\)"),
        ({"seed": [1]}, ValueError, "seed has 1 items; it must have 3"),
        ({"seed": [1, 2, 1 << 64]}, ValueError, r"seed\[2\] is 18446744073709551616"),
        ({"seed": np.ones(3)}, TypeError, "seed has dtype float64; it must be int32"),
        ({"top_k": [1, 2.5, 3]}, TypeError, r"top_k\[1\] is 2.5; it must be an integer"),
        ({"top_p": [1, None, 1]}, TypeError, r"top_p\[1\] is None; it must be a number"),
        ({"temperature": [[1], [1], [1]]}, TypeError, r"temperature\[0\] is \[1\]"),
        ({"temperature": "1"}, TypeError, "temperature is '1'; it must be a number"),
    ],
)
def test_settings_of_the_wrong_form_are_refused(device, options, error, words):
    with pytest.raises(error, match=words):
        sampled(device, gaussian(0, 3, 9), **options)


@only_on_a_gpu
def test_a_host_array_does_not_go_with_gpu_logits(device):
    with pytest.raises(ValueError, match="seed is on cpu"):
        decode.sample(on(device, gaussian(0, 3, 9)), seed=np.arange(3))


@pytest.mark.gpu
def test_a_graph_is_replayed_with_new_settings(cp):
    logits = gaussian(0, 16, 5003)
    with cp.cuda.Stream() as stream:
        moved = on("cuda", logits)
        options = {key: on("cuda", value) for key, value in settings_of(0, 16).items()}
        options["top_p"] = cp.ones(32)[::2]  # a view, whose copy is captured too
        decode.sample(moved, **options)
        stream.begin_capture()
        try:
            with pytest.raises(TypeError, match="seed is a list"):
                decode.sample(moved, seed=[0] * 16)
            ids = decode.sample(moved, **options)
        finally:
            graph = stream.end_capture()
        for seed in 1, 2, 3:
            new = settings_of(seed, 16)
            for key, value in new.items():
                options[key][...] = on("cuda", value)
            graph.launch()
            assert_same_bytes(ids, rows_alone("cpu", logits, **new))

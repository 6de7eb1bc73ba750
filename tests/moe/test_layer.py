"""The layer and its grouped projections: against float64, transformers and the twin."""

import pickle

import numpy as np
import pytest
from helpers import (
    DATA,
    any_tensor,
    assert_is_product,
    assert_same_bytes,
    both_architectures,
    gaussian,
    host,
    on,
    planned_for,
    relative_error,
    wild,
)
from helpers.moe import cancelling_layer, choices, doubled, exact_forward, forward_on, layer
from hypothesis import given, settings
from hypothesis import strategies as st

from metrale import moe, nvfp4, reference
from metrale.reference.floats import BF16, F16, F32
from metrale.reference.moe import plans

# Two roundings to BF16, each of at most 2^-8 and on average of less than half that.
ROUNDING = 2.0**-8
every_path = pytest.mark.parametrize("tokens", [1, 5, 18, 150])
KINDS = {
    "relu2": {"gated": False},
    "swiglu": {},
    "clamped": {"clamp": 0.5, "stored": "compressed-tensors"},
    "bf16": {"stored": BF16},
}


@every_path
@pytest.mark.parametrize("kind", KINDS)
def test_the_formula(device, tokens, kind):
    experts, x = layer(9, 208, 112, **KINDS[kind]), gaussian(0, tokens, 208)
    routing = choices(0, tokens, 4, 9)
    y = forward_on(device, x, experts, *routing)
    assert relative_error(y, exact_forward(x, experts, *routing)) < ROUNDING
    assert_same_bytes(y, moe.forward(x, experts, *routing))


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("nemotron-h", {"activation": "relu2"}),
        ("qwen3-moe", {"activation": "silu"}),
        ("deepseek-v4", {"activation": "silu", "clamp": 1.0}),
    ],
)
def test_the_layers_of_transformers(device, model, options):
    with np.load(DATA / "transformers_moe.npz") as file:
        data = {key.split("/")[1]: file[key] for key in file if key.startswith(model)}
    if "up_proj" in data:
        gate, up = None, data["up_proj"].view(BF16)
    else:
        gate, up = np.split(data["gate_up_proj"].view(BF16), 2, axis=1)
    experts = moe.Experts(up, data["down_proj"].view(BF16), gate, **options)
    y = forward_on(device, data["x"].view(BF16), experts, data["ids"], data["weights"])
    assert relative_error(y, data["y"]) < ROUNDING


@pytest.mark.gpu
@both_architectures
@settings(max_examples=10)
@given(
    tokens=st.sampled_from([1, 2, 9, 33, 70, 300]),
    top_k=st.integers(1, 5),
    count=st.integers(1, 9),
    sizes=st.tuples(st.integers(1, 300), st.integers(1, 300)),
    gated=st.booleans(),
    stored=st.sampled_from(["modelopt", BF16]),
    dtype=st.sampled_from([BF16, F16]),
)
def test_any_shape_equals_the_twin(gpu, tokens, top_k, count, sizes, gated, stored, dtype):
    hidden, intermediate = sizes if stored is BF16 else (16 * (1 + s // 16) for s in sizes)
    experts = layer(count, hidden, intermediate, gated=gated, stored=stored)
    x, (ids, weights) = gaussian(0, tokens, hidden, dtype=dtype), choices(0, tokens, top_k, count)
    with planned_for(gpu, "cuda"):
        y = forward_on("cuda", x, experts, ids.astype(np.int64), weights)
        assert_same_bytes(y, moe.forward(x, experts, ids, weights))


@every_path
def test_w4a4(device, tokens):
    experts, x, routing = layer(9, 208, 112), gaussian(0, tokens, 208), choices(0, tokens, 4, 9)
    y = forward_on(device, x, experts, *routing, x_recipe="modelopt")
    rounded = nvfp4.quantize(x, recipe="modelopt")
    assert_same_bytes(y, forward_on(device, rounded, experts, *routing))
    assert relative_error(y, exact_forward(rounded, experts, *routing)) < ROUNDING
    for static in ({}, {"intermediate_amax": 20}):
        options = {"x_recipe": "modelopt", "intermediate_recipe": "search"} | static
        both = forward_on(device, x, experts, *routing, **options)
        assert_same_bytes(both, moe.forward(x, experts, *routing, **options))
        assert 0.02 < relative_error(both, y) < 0.12


def test_an_unused_slot_adds_nothing_whatever_its_weight(device):
    experts, x = layer(9, 208, 112), gaussian(0, 2, 208)
    ids, weights = np.int32([[0, -1], [-1, -1]]), np.float32([[1, np.nan], [np.nan, np.nan]])
    for rows in (slice(None), slice(0, 1), slice(1, 2)):
        y = host(forward_on(device, x[rows], experts, ids[rows], weights[rows]))
        alone = moe.forward(x[rows], experts, ids[rows], np.nan_to_num(weights[rows]))
        assert_same_bytes(y, alone)
        np.testing.assert_array_equal(y.astype(F32).any(axis=1), ids[rows, 0] == 0)


@every_path
def test_one_expert_takes_all_after_a_call_that_left_nan_behind(device, tokens):
    experts, x = layer(9, 208, 112), gaussian(0, tokens, 208)
    ids, weights = choices(0, tokens, 4, 9)
    assert np.isnan(host(forward_on(device, x * BF16.type(np.nan), experts, ids, weights))).all()
    ids = np.where(ids < 0, ids, 5)
    y = forward_on(device, x, experts, ids, weights)
    assert relative_error(y, exact_forward(x, experts, ids, weights)) < ROUNDING


@every_path
def test_nan_stays_with_its_token(device, tokens):
    experts, x, routing = layer(9, 208, 112), gaussian(0, tokens, 208), choices(0, tokens, 4, 9)
    clean = moe.forward(x, experts, *routing)
    x[0, 3] = np.inf
    y = host(forward_on(device, x, experts, *routing))
    assert np.isnan(y[0]).all()
    assert_same_bytes(y[1:], clean[1:])
    assert_same_bytes(y, moe.forward(x, experts, *routing))


@every_path
def test_shards_add_up_to_the_layer(device, tokens):
    whole, x, routing = layer(9, 208, 112), gaussian(0, tokens, 208), choices(0, tokens, 4, 9)
    total = 0
    for own in (slice(0, 3), slice(3, 9)):
        parts = whole.up[own], whole.down[own], whole.gate[own]
        shard = moe.Experts(*parts, activation="silu", first_id=own.start, layer_size=9)
        total += host(forward_on(device, x, shard, *routing)).astype(F32)
    assert relative_error(total, exact_forward(x, whole, *routing)) < ROUNDING


def test_a_shard_is_planned_for_its_share():
    whole, shard = layer(9, 32, 16), layer(9, 32, 16, layer_size=256)
    assert (moe.plan(64, 6, whole).up.tokens, moe.plan(64, 6, shard).up.tokens) == (128, 8)


@pytest.mark.gpu
def test_padding_and_missing_tokens_equal_the_twin_beside_infinities():
    finite = layer(3, 40, 20, gated=False, stored=BF16)
    up = np.array(finite.up)
    x, routing, offsets = gaussian(0, 4, 40), choices(0, 4, 2, 3), np.int32([0, 3, 3, 3])
    x[0, 3] = up[0, 5, 7] = np.inf
    experts = moe.Experts(up, finite.down, clamp=2)
    assert_same_bytes(forward_on("cuda", x, experts, *routing), moe.forward(x, experts, *routing))
    ups = [
        moe.grouped_up(on(d, x), experts.to(d), on(d, offsets), token_ids=on(d, offsets * 2 - 1))[1]
        for d in ("cuda", "cpu")
    ]
    assert_same_bytes(*ups)


def test_an_id_is_not_cut_to_32_bits(device):
    ids, weights = np.int64([[1 << 32, -(1 << 32)]]), np.ones((1, 2), F32)
    y = forward_on(device, gaussian(0, 1, 208), layer(9, 208, 112), ids, weights)
    assert not host(y).astype(F32).any()


def test_slabs(device, monkeypatch):
    monkeypatch.setattr(reference.moe.sizes, "WORKSPACE_BYTES", 300_000)
    monkeypatch.setattr(reference.moe, "plan", plans.plan.__wrapped__)
    experts, x, routing = layer(9, 208, 112), gaussian(0, 155, 208), choices(0, 155, 4, 9)
    chosen = moe.plan(155, 4, experts)
    assert chosen.slab_tokens < 155
    assert chosen.workspace_bytes <= 300_000
    y = forward_on(device, x, experts, *routing)
    assert relative_error(y, exact_forward(x, experts, *routing)) < ROUNDING
    assert_same_bytes(y, moe.forward(x, experts, *routing))


@pytest.mark.parametrize(("tokens", "top_k"), [((0,), 4), ((3,), 0), ((), 4), ((2, 3), 4)])
def test_leading_axes_and_out(device, tokens, top_k):
    experts, x = layer(9, 208, 112), gaussian(0, *tokens, 208)
    ids, weights = (a.reshape(*tokens, top_k) for a in choices(0, x.size // 208, top_k, 7))
    expected, x = moe.forward(x, experts, ids, weights), on(device, x)
    assert moe.forward(x, experts.to(device), on(device, ids), on(device, weights), out=x) is x
    assert_same_bytes(x, expected)


@pytest.mark.parametrize("offsets", [[0, 0, 3, 3, 3], [2, 9, 9, 20, 21], [0, 1, 290, 291, 330]])
@pytest.mark.parametrize("gated", [False, True])
def test_grouped_projections(device, offsets, gated):
    experts, rows = layer(4, 208, 112, gated=gated), offsets[-1] + 1
    x, middle, offsets = gaussian(0, 11, 208), gaussian(1, rows, 112), np.int32(offsets)
    token_ids = np.random.RandomState(0).randint(0, 11, rows)

    def projections(device):
        placed = experts.to(device), on(device, offsets)
        gathered = moe.grouped_up(on(device, x), *placed, token_ids=on(device, token_ids))
        gate, up = moe.grouped_up(on(device, x[token_ids]), *placed)
        assert (gate is not None) == gated
        assert_same_bytes(gathered[1], up)
        return [up, moe.grouped_down(on(device, middle), *placed), gathered[0]][: 2 + gated]

    operands = [(x[token_ids], experts.up), (middle, experts.down), (x[token_ids], experts.gate)]
    for y, twin, (a, ws) in zip(projections(device), projections("cpu"), operands, strict=False):
        assert_same_bytes(y, twin)
        assert not twin[: offsets[0]].astype(F32).any()
        assert not twin[-1].astype(F32).any()
        for w, first, end in zip(ws, offsets[:-1], offsets[1:], strict=True):
            assert_is_product(twin[first:end], a[first:end], w)


@pytest.mark.parametrize("rows", [3, 200])
@pytest.mark.parametrize("recipe", [None, "modelopt"])
def test_a_token_id_outside_x_reads_zeros(device, rows, recipe):
    x, experts = on(device, gaussian(0, 2, 208)), layer(4, 208, 112).to(device)
    token_ids = np.resize([-1, 1, 2], rows)
    offsets = on(device, np.int64([0, rows, rows, rows, rows]))
    _, up = moe.grouped_up(x, experts, offsets, token_ids=on(device, token_ids), x_recipe=recipe)
    np.testing.assert_array_equal(host(up).astype(F32).any(axis=1), token_ids == 1)


@pytest.mark.parametrize("layout", ["plain", "swizzled", "transposed-scales", "input-major"])
def test_tensors_from_parts(device, layout):
    given = [any_tensor(seed, 48, 80) for seed in range(3)]
    codes, scales = np.stack([w.codes for w in given]), np.stack([w.scales for w in given])
    expected = [nvfp4.Tensor(codes[e], scales[e], e + 1.0) for e in range(3)]
    if layout == "swizzled":
        scales = np.stack([nvfp4.swizzle_scales(s).reshape(-1) for s in scales])
    elif layout != "plain":
        scales = scales.transpose(0, 2, 1)
    if layout == "input-major":
        nibbles = np.stack([codes & 15, codes >> 4], axis=-1).reshape(3, 48, 80).transpose(0, 2, 1)
        codes = nibbles[..., 0::2] | nibbles[..., 1::2] << 4
    parts = (on(device, a) for a in (codes, scales, np.float32([1, 2, 3])))
    for actual, w in zip(moe.tensors_from_parts(*parts, layout=layout), expected, strict=True):
        assert_same_bytes(actual, w)


@pytest.mark.parametrize("kind", KINDS)
def test_experts_give_back_their_weights(device, kind):
    given = layer(3, 208, 112, **KINDS[kind], first_id=4)
    placed = [[on(device, w) for w in ws] for ws in (given.up, given.down, given.gate) if ws]
    built = moe.Experts(*placed, activation=given.activation, clamp=given.clamp, first_id=4)
    kept = pickle.loads(pickle.dumps(built))
    assert (kept.sizes, kept.clamp, kept.first_id) == (given.sizes, given.clamp, 4)
    for side in ("up", "down", "gate"):
        for actual, w in zip(getattr(kept, side) or [], getattr(given, side) or [], strict=True):
            assert_same_bytes(actual, w)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda e: {"up": []}, "up has 0 experts"),
        (lambda e: {"down": e.down[1:]}, "down has 2 experts, and up 3"),
        (lambda e: {"down": e.up}, r"down\[0\] has shape"),
        (lambda e: {"gate": [w.dequantize(dtype=BF16) for w in e.gate]}, r"gate\[0\] is bfloat16"),
        (lambda e: {"activation": "gelu"}, "activation is 'gelu'"),
        (lambda e: {"up": None}, "up is a"),
        (lambda e: {"layer_size": 2}, "layer_size is 2"),
        (lambda e: {"clamp": 0}, "must be positive"),
    ],
)
def test_bad_experts(change, message):
    good = layer(3, 32, 16)
    with pytest.raises((TypeError, ValueError), match=message):
        moe.Experts(**{"up": good.up, "down": good.down, "gate": good.gate} | change(good))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": gaussian(0, 2, 48)}, "x has shape"),
        ({"experts": []}, "experts is a list"),
        ({"expert_ids": np.zeros((2, 2), F32)}, "expert_ids"),
        ({"expert_ids": np.zeros((3, 2), np.int32)}, "expert_ids has shape"),
        ({"weights": np.zeros((2, 3), F32)}, "weights has shape"),
        ({"intermediate_amax": 1.0}, "intermediate"),
    ],
)
def test_bad_calls(change, message):
    ids, weights = choices(0, 2, 2, 3)
    good = {"x": gaussian(0, 2, 32), "experts": layer(3, 32, 16)}
    with pytest.raises((TypeError, ValueError), match=message):
        moe.forward(**good | {"expert_ids": ids, "weights": weights} | change)


@pytest.mark.parametrize(
    "offsets", [[0, 2, 1, 3], [-1, 0, 0, 3], [0, 0, 0, 4], [0, 2**63 - 1, -2, 3]]
)
def test_bad_offsets_are_refused_or_give_nan(device, offsets):
    experts, offsets = layer(3, 32, 16, gated=True).to(device), on(device, np.int64(offsets))
    if device == "cpu":
        with pytest.raises(ValueError, match="offsets must not decrease"):
            moe.grouped_down(gaussian(0, 3, 16), experts, offsets)
        return
    down = moe.grouped_down(on(device, gaussian(0, 3, 16)), experts, offsets)
    for y in down, *moe.grouped_up(on(device, gaussian(0, 3, 32)), experts, offsets):
        assert np.isnan(host(y)).all()


def test_experts_with_a_gate_are_swiglu_by_default():
    up, down, gate = ([gaussian(seed, 16, 16)] for seed in range(3))
    assert moe.Experts(up, down, gate).activation == "silu"
    assert moe.Experts(up, down).activation == "relu2"


@pytest.mark.gpu
def test_groups_of_every_width():
    counts = [1, 32, 33, 48, 64, 65, 80, 96, 97, 112, 113, 128, 129, 150, 200, 225]
    ids = np.repeat(np.arange(len(counts), dtype=np.int32), counts)[:, None]
    experts = cancelling_layer(len(counts), 128, 64, gated=True, is_nvfp4=True)
    x = doubled(wild(0, len(ids), 64, exponents=(-4, 2)))
    results = (forward_on(d, x, experts, ids, np.ones(ids.shape, F32)) for d in ("cuda", "cpu"))
    assert_same_bytes(*results)

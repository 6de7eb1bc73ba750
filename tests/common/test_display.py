"""The reprs, and the explanation of a block."""

import pickle
import re
from xml.etree import ElementTree

import numpy as np
import pytest
from helpers import any_tensor, assert_same_bytes, gaussian, host, on, wild, with_peak
from helpers.decode import recorded_model, tiny
from helpers.moe import layer
from hypothesis import given
from hypothesis import strategies as st

from metrale import fp8kv, models, nvfp4, turboquant
from metrale.common import display
from metrale.nvfp4.tensor import from_parts
from metrale.reference.floats import BF16, F16, F32, U8, encode_e2m1


def page(shown):
    return ElementTree.fromstring(shown._repr_html_())


def table(shown):
    return {row[0].text: [cell.text for cell in row[1:]] for row in page(shown).iter("tr")}


def memory(shown):
    _header, *parts, _total = table(shown).items()
    return {name: int(cells[0].replace(",", "")) for name, cells in parts}


def assert_counts(shown, values, nbytes):
    cost = re.search(r"([\d,]+) values in .*, ([\d.]+) bits a value", repr(shown))
    assert cost.groups() == (f"{values:,}", f"{8 * nbytes / values:.2f}")
    assert cost[0] in page(shown).itertext()
    assert sum(memory(shown).values()) == nbytes
    assert table(shown)["in all"] == [f"{nbytes:,}", f"{8 * nbytes / values:.3f}"]


def quantized(recipe, device="cpu", **options):
    return nvfp4.quantize(on(device, gaussian(0, 32, 64)), recipe=recipe, **options)


def test_a_tensor_in_words():
    assert repr(quantized("modelopt")) == (
        "<nvfp4.Tensor: shape=(32, 64), recipe='modelopt', device='cpu'; "
        "2,048 values in 1.2 kB, 4.52 bits a value>"
    )


def test_a_tensor_counts_its_scales_and_padding(device):
    w = any_tensor(0, 5, 48).to(device)
    padding = {} if device == "cpu" else {"padding": (32 * 64 - 5 * 48) * 9 // 16}
    assert memory(w) == {"codes": 120, "block scales": 15, "global scale": 20} | padding
    assert_counts(w, 5 * 48, w.nbytes)
    assert f"device='{w.device}'" in repr(w)
    assert "recipe" not in repr(w)


def test_the_recipe_follows_the_bytes(device):
    w = quantized("torchao", device)
    for each in w.to("cpu"), w[3:5], pickle.loads(pickle.dumps(w)), nvfp4.concatenate([w, w]):
        assert "recipe='torchao'" in repr(each)
    assert "recipe" not in repr(nvfp4.concatenate([w, quantized("search", device)]))
    assert "recipe='modelopt'" in repr(quantized("modelopt", device, out=w))


@given(
    bits=st.sampled_from([2, 3, 4, 16, "qjl"]),
    head_dim=st.sampled_from([32, 40]),
    counts=st.lists(st.integers(0, 110), min_size=1, max_size=3).filter(any),
)
def test_a_cache_counts_what_its_tokens_use(device, bits, head_dim, counts):
    cache = turboquant.Cache(len(counts), 2, head_dim, 200, bits=bits, device=device)
    tokens = on(device, gaussian(0, len(counts), 110, 2, head_dim))
    cache.append(tokens, tokens, counts=counts)
    assert_counts(cache, sum(counts) * 2 * 2 * head_dim, cache.bytes_used)
    assert f"{sum(counts)} tokens held, {display.size_text(cache.nbytes)} allocated" in repr(cache)


def test_a_cache_shows_its_exact_tokens_apart():
    cache = turboquant.Cache(1, 1, 64, 100)
    cache.append(*gaussian(0, 2, 1, 100, 1, 64))
    pages = {"codes and scales": 2 * 64 * (32 + 2), "mean keys": 2 * (64 + 4)}
    assert memory(cache) == {"exact tokens": 2 * 68 * 64 * 2} | pages


@pytest.mark.gpu
def test_showing_a_cache_disturbs_neither_a_capture_nor_a_fault(cp):
    cache = turboquant.Cache(1, 1, 64, 1, device="cuda")
    token = on("cuda", gaussian(0, 1, 1, 1, 64))
    with cp.cuda.Stream(non_blocking=True) as stream:
        cp.cuda.Device().synchronize()
        cache.append(token, token)
        stream.begin_capture()
        cache.append(token, token)
        during = repr(cache)
        stream.end_capture().launch()
        stream.synchronize()
    assert "lengths left to a graph" in during
    assert repr(cache) == during
    with pytest.raises(ValueError, match="was dropped"):
        cache.decode()


@pytest.mark.parametrize("stored", ["modelopt", BF16], ids=str)
@pytest.mark.parametrize("gated", [False, True])
def test_experts_count_every_matrix(device, stored, gated):
    experts = layer(3, 48, 16, gated=gated, stored=stored, first_id=6, layer_size=12).to(device)
    assert_counts(experts, 3 * (2 + gated) * 48 * 16, experts.nbytes)
    assert "experts=3, first_id=6, layer_size=12, hidden=48, intermediate=16" in repr(experts)
    assert ("weights='bfloat16'" if stored is BF16 else "recipe='modelopt'") in repr(experts)


@pytest.mark.parametrize(("scales", "row_bytes"), [("float32", 580), ("ue8m0", 584)])
def test_a_pool_counts_its_rope_values_and_scales(device, scales, row_bytes):
    pool = fp8kv.new_pool(3, 4, scales=scales, device=device)
    assert_counts(pool, 12 * 512, 12 * row_bytes)
    assert f"scales={scales!r}" in repr(pool)


@pytest.mark.parametrize("family", ["llama3", "granite-moe"])
@pytest.mark.parametrize("weights", ["nvfp4", "bf16"])
def test_a_model_counts_each_matrix_of_its_checkpoint_once(device, tmp_path, family, weights):
    _, shapes = recorded_model(family)
    model = models.load(tiny(tmp_path, family), weights=weights, device=device)
    values = sum(int(np.prod(shape)) for shape in shapes.values() if len(shape) > 1)
    assert f"weights={weights!r}" in repr(model)
    assert ("recipe='search'" in repr(model)) == (weights == "nvfp4")
    assert f"; {values:,} values" in repr(model)
    if (weights, device) == ("bf16", "cpu"):
        vectors = sum(shape[0] for shape in shapes.values() if len(shape) == 1)
        assert_counts(model, values, 2 * values + 4 * vectors)
        assert "copies" not in repr(model)
        model.logits([1])
        assert "float32 copies" in repr(model)


def test_what_holds_no_values_has_no_bits_a_value(device):
    for empty in (
        nvfp4.quantize(on(device, gaussian(0, 0, 16))),
        turboquant.Cache(2, 1, 32, 8, device=device),
        fp8kv.split_pages(fp8kv.new_pages(0, 4, device=device)),
    ):
        assert f"device='{device}" in repr(empty)
        assert "bits a value" not in repr(empty) + empty._repr_html_()


def test_a_repr_copies_nothing():
    codes, scales = (np.broadcast_to(U8.type(1), (1 << 20, size)) for size in (1 << 19, 1 << 16))
    huge = from_parts(codes, scales, np.float32(1), False)
    shown, peak = with_peak(lambda: (repr(huge), huge._repr_html_()))
    assert all("618.5 GB" in each for each in shown)
    assert peak < 1 << 20


def test_text_stays_text():
    text = "<script>alert(\"a\" & 'b')</script>"
    card = ElementTree.fromstring(display.html_card(text, [text], [[text, text]]))
    assert list(card.itertext()) == [text] * 4


@given(
    recipe=st.sampled_from(nvfp4.RECIPES),
    dtype=st.sampled_from([BF16, F16, F32]),
    seed=st.integers(0, 99),
    index=st.tuples(st.integers(-2, 1), st.integers(0, 2), st.integers(-48, 47)),
    option=st.sampled_from([{}, {"amax": 3.0}, {"global_scale": 0.01}]),
)
def test_an_explanation_has_the_bytes_of_quantize(device, recipe, dtype, seed, index, option):
    x = wild(seed, 2, 3, 48, dtype=dtype)
    options = {"recipe": recipe} | ({} if recipe == "single-level" else option)
    w = host(nvfp4.quantize(on(device, x), **options))
    told = nvfp4.explain(on(device, x), index, **options)
    row, block = index[:2], index[2] % 48 // 16
    assert told.start == (index[0] % 2, index[1], 16 * block)
    assert (told.scale_byte, told.global_scale) == (w.scales[row][block], w.global_scale)
    assert_same_bytes(told.packed, w.codes[row].reshape(3, 8)[block])
    assert_same_bytes(told.decoded, w.dequantize()[row].reshape(3, 16)[block])
    assert_same_bytes(told.values, x[row].reshape(3, 16)[block].astype(F32))
    assert_same_bytes(told.codes, encode_e2m1(told.scaled, ties_down=recipe == "single-level"))


@pytest.mark.parametrize(("recipe", "global_scale"), [("modelopt", 0.5), ("compressed-tensors", 2)])
def test_a_block_in_words(recipe, global_scale):
    x = np.zeros((2, 32), F32)
    x[1, 16:20] = 12.5, -5, 0.25, 7
    told = nvfp4.explain(x, (1, 20), recipe=recipe, global_scale=global_scale)
    lines = repr(told).splitlines()
    assert lines[0] == f"x[1, 16:32] by the recipe {recipe!r}"
    assert lines[2] == "block amax = 12.5"
    assert lines[3].endswith("global scale = 4.166667")
    assert lines[4] == "scale = 4.0, the E4M3 byte 0x48"
    assert lines[8:11] == [
        "column  input  scaled  E2M1  code  byte  decoded      error",
        "    16   12.5    6.25     6   0x7             12  -5.00e-01",
        "    17     -5    -2.5    -2   0xc  0xc7       -4  +1.00e+00",
    ]
    assert table(told)["17"] == lines[10].split()[1:]
    assert set(lines[:7]) < set(page(told).itertext())


@pytest.mark.parametrize("recipe", nvfp4.RECIPES)
@pytest.mark.parametrize("value", [0, np.nan, np.inf, 3.3e38, 1e-45])
def test_an_extreme_block_is_explained(recipe, value):
    x = np.full(16, value, F32)
    told = nvfp4.explain(x, 0, recipe=recipe)
    assert f"byte {nvfp4.quantize(x, recipe=recipe).scales[0]:#04x}" in repr(told)
    assert ("NaN scale" in told._repr_html_()) == (not np.isfinite(value))


@pytest.mark.parametrize(
    ("shape", "index", "options", "message"),
    [
        ((2, 32), 5, {}, r"index is 5; it must name one value of x, which is \(2, 32\)"),
        ((0, 32), (0, 0), {}, "it must name one value"),
        ((2, 32), (2, 0), {}, r"index\[0\] is 2; it must be from -2 to 1"),
        ((2, 24), (0, 0), {}, "multiple of 16"),
        ((2, 32), (0, 0), {"recipe": "best"}, "recipe is 'best'"),
    ],
)
def test_explain_names_a_bad_argument(shape, index, options, message):
    with pytest.raises(ValueError, match=f"nvfp4.explain: .*{message}"):
        nvfp4.explain(np.ones(shape, F32), index, **options)

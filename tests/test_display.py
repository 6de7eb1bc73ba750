"""The reprs, and the explanation of a block."""

import json
import pickle
import re
import tracemalloc
from xml.etree import ElementTree

import numpy as np
import pytest
from decode_helpers import write_model
from helpers import DATA, any_tensor, gaussian, on
from hypothesis import given
from hypothesis import strategies as st
from moe_helpers import layer

from metrale import display, fp8kv, models, nvfp4, turboquant
from metrale.fp8kv.pool import PoolArrays
from metrale.nvfp4.tensor import from_parts
from metrale.reference.floats import BF16, U8


def page(shown):
    return ElementTree.fromstring(shown._repr_html_())


def table(shown):
    return {row[0].text: [cell.text for cell in row[1:]] for row in page(shown).iter("tr")}


def memory(shown):
    rows = table(shown)
    return {name: int(rows[name][0].replace(",", "")) for name in rows if name != "memory"}


def assert_counts(shown, values, nbytes):
    cost = re.search(r"([\d,]+) values in .*, ([\d.]+) bits a value", repr(shown))
    assert cost.groups() == (f"{values:,}", f"{8 * nbytes / values:.2f}")
    assert cost[0] in page(shown).itertext()
    assert sum(memory(shown).values()) == nbytes


def labelled(recipe):
    w = nvfp4.quantize(gaussian(0, 32, 64), recipe=recipe)
    return from_parts(w.codes, w.scales, w.global_scale, w.divides, recipe)


def test_a_tensor_in_words():
    assert repr(labelled("modelopt")) == (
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
    w = labelled("torchao").to(device)
    for each in w.to("cpu"), w[3:5], pickle.loads(pickle.dumps(w)), nvfp4.concatenate([w, w]):
        assert "recipe='torchao'" in repr(each)
    assert "recipe" not in repr(nvfp4.concatenate([w, labelled("search").to(device)]))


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
    assert ("weights='bfloat16'" if stored is BF16 else "weights='nvfp4'") in repr(experts)


@pytest.mark.parametrize(("scales", "row_bytes"), [("float32", 580), ("ue8m0", 584)])
def test_a_pool_counts_its_rope_values_and_scales(device, scales, row_bytes):
    pool = PoolArrays(*fp8kv.new_pool(3, 4, scales=scales, device=device))
    assert_counts(pool, 12 * 512, 12 * row_bytes)
    assert f"scales={scales!r}" in repr(pool)


@pytest.mark.parametrize("family", ["llama3", "granite-moe"])
@pytest.mark.parametrize("weights", ["nvfp4", "bf16"])
def test_a_model_counts_each_matrix_of_its_checkpoint_once(device, tmp_path, family, weights):
    with np.load(DATA / "transformers_models.npz") as file:
        config, shapes = json.loads(file[f"{family}.json"].tobytes())
    model = models.load(write_model(tmp_path, config, shapes), weights=weights, device=device)
    values = sum(int(np.prod(shape)) for shape in shapes.values() if len(shape) > 1)
    assert f"weights={weights!r}" in repr(model)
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
        PoolArrays(*fp8kv.new_pool(0, 4, device=device)),
    ):
        assert f"device='{device}" in repr(empty)
        assert "bits a value" not in repr(empty) + empty._repr_html_()


def test_a_repr_copies_nothing():
    codes, scales = (np.broadcast_to(U8.type(1), (1 << 20, size)) for size in (1 << 19, 1 << 16))
    huge = from_parts(codes, scales, np.float32(1), False)
    tracemalloc.start()
    shown = repr(huge), huge._repr_html_()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert all("618.5 GB" in each for each in shown)
    assert peak < 1 << 20


def test_text_stays_text():
    text = "<script>alert(\"a\" & 'b')</script>"
    card = ElementTree.fromstring(display.html_card(text, [text], [[text, text]]))
    assert list(card.itertext()) == [text] * 4

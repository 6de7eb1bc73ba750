import json
import os
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
from helpers import DATA, assert_same_bytes, gaussian, relative_error
from helpers.checkpoints import ATTENTION, CONFIG, MLP, WEIGHTS, contents, save_model
from helpers.decode import tiny
from hypothesis import given
from hypothesis import strategies as st

from metrale import checkpoints, models, nvfp4
from metrale.checkpoints import CheckpointError, quantize
from metrale.reference.floats import BF16, E4M3, F16, F32

LAYOUTS = ["modelopt", "compressed-tensors"]
IDS = list(range(3, 20))
every_layout = pytest.mark.parametrize("layout", LAYOUTS)


@pytest.fixture
def source(tmp_path):
    return save_model(tmp_path / "source")


def decoded_copy(folder, target):
    """The same model with its NVFP4 layers decoded."""
    found = checkpoints.load(folder)
    decoded = {f"{m}.weight": found.weight(m).dequantize() for m in found.nvfp4_modules()}
    parts = {part for m, layout in found.nvfp4_modules().items() for part in layout.parts(m)}
    others = {name: found[name] for name in found.keys() - parts}
    config = {key: value for key, value in found.config.items() if key != "quantization_config"}
    (save_model(target, others | decoded) / "config.json").write_text(json.dumps(config))
    return target


@every_layout
def test_the_vendor_s_recipe_gives_the_vendor_s_file(device, tmp_path, layout):
    with np.load(DATA / "checkpoints" / layout / "expected.npz") as expected:
        modules = [f"{ATTENTION}.{part}_proj" for part in "qkv"]
        weights = {f"{m}.weight": expected[f"source/{m}"].view(BF16) for m in modules}
    source = save_model(tmp_path / "source", weights)
    quantize(source, tmp_path / "new", layout=layout, recipe=layout, device=device)
    ours, theirs = map(checkpoints.load, (tmp_path / "new", DATA / "checkpoints" / layout))
    assert set(ours) == {n for n in theirs if n.startswith(tuple(modules)) and "input" not in n}
    for name in ours:
        assert_same_bytes(ours[name], theirs[name])


@every_layout
def test_the_description_is_the_vendor_s_without_the_activations(source, tmp_path, layout):
    quantize(source, tmp_path / "new", layout=layout)
    ours, theirs = map(checkpoints.load, (tmp_path / "new", DATA / "checkpoints" / layout))
    assert ours.config == CONFIG | {"quantization_config": ours.quantization}
    (group,), (their_group,) = (c.quantization["config_groups"].values() for c in (ours, theirs))
    their_group["weights"].pop("observer", None)
    assert group.pop("input_activations", None) is None
    assert group.items() <= their_group.items()
    assert ours.quantization["ignore"] == ["lm_head", "model.embed_tokens"]  # the head is tied
    for key in ours.quantization.keys() - {"config_groups", "ignore", "quant_algo"}:
        assert ours.quantization[key] == theirs.quantization[key]
    if layout == "modelopt":
        producer, older = json.loads(
            (tmp_path / "new" / "hf_quant_config.json").read_text()
        ).values()
        assert producer == {"name": "modelopt", "written_by": "metrale"}
        assert older["quant_algo"] == ours.quantization["quant_algo"] == "W4A16_NVFP4"
        assert older["exclude_modules"] == ours.quantization["ignore"]


@given(
    layout=st.sampled_from(LAYOUTS),
    recipe=st.sampled_from(nvfp4.RECIPES),
    dtype=st.sampled_from([BF16, F16, F32]),
    ratio=st.sampled_from([0, 0.01, 1, 30]),
)
def test_any_recipe_fits_either_layout_with_one_amax_for_gate_and_up(layout, recipe, dtype, ratio):
    sigmas = {f"{MLP}.gate_proj": 1, f"{MLP}.up_proj": ratio}
    weights = {m: gaussian(0, 5, 32, dtype=dtype, sigma=sigma) for m, sigma in sigmas.items()}
    amax = None if recipe == "single-level" else max(abs(w).max() for w in weights.values())
    with TemporaryDirectory() as folder:
        source = save_model(Path(folder) / "source", {f"{m}.weight": w for m, w in weights.items()})
        new = checkpoints.load(
            quantize(source, f"{folder}/new", layout=layout, recipe=recipe).folder
        )
        for module, weight in weights.items():
            actual, expected = new.weight(module), nvfp4.quantize(weight, recipe=recipe, amax=amax)
            assert_same_bytes(actual.codes, expected.codes)
            assert_same_bytes(actual.scales, expected.scales)
            scale = expected.global_scale
            assert actual.global_scale == (
                scale if actual.divides == expected.divides else 1 / scale
            )


@every_layout
@pytest.mark.parametrize("value", [0, 1e-38, 1e38])
def test_extreme_weights_keep_a_usable_global_scale(tmp_path, layout, value):
    source = save_model(tmp_path / "source", {f"{MLP}.fc.weight": np.full((2, 16), value, BF16)})
    written = quantize(source, tmp_path / "new", layout=layout)
    decoded = checkpoints.load(written.folder).weight(f"{MLP}.fc").dequantize()
    assert np.abs(decoded - value).max() <= 0.01 * value + 1e-37


@every_layout
@pytest.mark.parametrize("shard_bytes", [3000, 10**9])
def test_the_result_runs_as_a_model(device, source, tmp_path, layout, shard_bytes):
    written = quantize(source, tmp_path / "new", layout=layout, shard_bytes=shard_bytes)
    model = models.load(written.folder, device=device)
    decoded = models.load(decoded_copy(written.folder, tmp_path / "decoded"), weights="bf16")
    assert model.is_quantized
    assert relative_error(model.logits(IDS), decoded.logits(IDS)) < 0.02


@every_layout
@pytest.mark.parametrize("family", ["qwen3-moe", "granite-moe"])
def test_a_mixture_of_experts_runs(tmp_path, layout, family):
    source = tiny(tmp_path / "source", family)
    written = quantize(source, tmp_path / "new", layout=layout)
    assert any(module.endswith(".experts.1.up_proj") for module in written.quantized)
    assert "it routes between experts" in written.left.values()
    assert not checkpoints.inspect(written.folder).findings
    logits = models.load(written.folder).logits(IDS)
    decoded = models.load(decoded_copy(written.folder, tmp_path / "decoded"), weights="bf16")
    assert relative_error(logits, decoded.logits(IDS)) < 0.02


def with_experts(folder, *sigmas):
    weights = (gaussian(index, 64, 256, sigma=sigma) for index, sigma in enumerate(sigmas))
    return save_model(folder, {f"{MLP}.experts.{i}.w2.weight": w for i, w in enumerate(weights)})


def as_marlin_decodes(weight):
    """It takes a scale below 2^-6 for 0."""
    return weight.dequantize() * (weight.scales.view(E4M3).astype(F32) >= 2**-6).repeat(16, -1)


@every_layout
@pytest.mark.parametrize("sigma", [1e-5, 0.003, 0.02, 1000])
def test_experts_of_any_size_survive_marlin(device, tmp_path, layout, sigma):
    source, module = with_experts(tmp_path / "source", 1, sigma), f"{MLP}.experts.1.w2"
    written = quantize(source, tmp_path / "new", layout=layout, device=device)
    decoded = as_marlin_decodes(checkpoints.load(written.folder).weight(module))
    assert relative_error(decoded, checkpoints.load(source).weight(module)) < 0.085
    assert checkpoints.inspect(written.folder).findings == []


@every_layout
def test_an_outlier_leaves_no_subnormal_scale(device, tmp_path, layout):
    weight = gaussian(0, 64, 256, sigma=0.02)
    weight[0, 0] = 700
    source = save_model(tmp_path / "source", {f"{MLP}.fc.weight": weight})
    written = quantize(source, tmp_path / "new", layout=layout, device=device)
    stored = checkpoints.load(written.folder).weight(f"{MLP}.fc")
    assert_same_bytes(as_marlin_decodes(stored), stored.dequantize())
    assert relative_error(stored.dequantize()[1:], weight[1:]) < 0.11
    assert relative_error(as_marlin_decodes(nvfp4.quantize(weight))[1:], weight[1:]) > 0.3


@pytest.mark.parametrize(
    ("options", "layout", "is_warned"),
    [
        ({}, "modelopt", False),
        ({"ignore": ["*.experts.*"]}, "compressed-tensors", False),
        ({"layout": "compressed-tensors"}, "compressed-tensors", True),
        ({"recipe": "compressed-tensors"}, "compressed-tensors", True),
    ],
)
@pytest.mark.parametrize("expert", ["experts.0", "text_experts.0", "moe.0", "experts.expert_0"])
def test_experts_get_the_layout_that_transformers_refuses(
    tmp_path, expert, options, layout, is_warned
):
    name = f"{MLP}.{expert}.w2"
    options = {key: [name] if key == "ignore" else value for key, value in options.items()}
    source = save_model(tmp_path / "source", WEIGHTS | {f"{name}.weight": gaussian(0, 32, 32)})
    written = quantize(source, tmp_path / "new", **options)
    assert written.layout == checkpoints.load(written.folder).quantization["quant_method"] == layout
    assert any("transformers" in warning for warning in written.warnings) == is_warned


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", nvfp4.RECIPES)
def test_a_gpu_writes_the_same_files(source, tmp_path, recipe):
    runs = [quantize(source, tmp_path / on, recipe=recipe, device=on) for on in ("cpu", "cuda")]
    assert contents(runs[0].folder) == contents(runs[1].folder)


@pytest.mark.parametrize("family", ["qwen3-moe", "granite-moe"])
def test_transformers_refuses_a_mixture_of_experts(tmp_path, family):
    pytest.importorskip("torch")
    folder = quantize(tiny(tmp_path / "source", family), tmp_path / "new").folder
    with pytest.raises(RuntimeError, match="mismatched"):
        pytest.importorskip("transformers").AutoModelForCausalLM.from_pretrained(folder)


def test_transformers_loads_the_same_weights(tmp_path):
    pytest.importorskip("compressed_tensors")
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    folder = quantize(
        tiny(tmp_path / "source", "llama3"), tmp_path / "new", shard_bytes=3000
    ).folder
    load = partial(transformers.AutoModelForCausalLM.from_pretrained, dtype=torch.bfloat16)
    model, complaints = load(folder, output_loading_info=True)
    assert not any(complaints.values())
    decoded, ids = load(decoded_copy(folder, tmp_path / "decoded")), torch.tensor([IDS])
    assert torch.equal(model(ids).logits, decoded(ids).logits)


@pytest.mark.parametrize("value", [np.nan, -np.nan, np.inf, -np.inf])
def test_a_weight_that_is_not_finite_is_named(tmp_path, value):
    weight = gaussian(0, 32, 32)
    weight[3, 5] = value
    source = save_model(tmp_path / "source", WEIGHTS | {f"{ATTENTION}.v_proj.weight": weight})
    with pytest.raises(CheckpointError, match=rf"v_proj\.weight holds {abs(value)}"):
        quantize(source, tmp_path / "new", shard_bytes=1)
    assert os.listdir(tmp_path) == ["source"]


@pytest.mark.parametrize(
    ("changes", "options", "words"),
    [
        ({"quantization_config": {"quant_method": "awq"}}, {}, "quantised already"),
        ({"tensors": {"a.0.b.weight_scale": np.ones((1, 1), E4M3)}}, {}, r"it has a\.0\.b"),
        ({"tensors": {"a.0.b.weight": np.ones((1, 16), E4M3)}}, {}, r"it has a\.0\.b"),
        ({"text_config": {"quantization_config": {"bits": 4}}}, {}, "quantised already"),
        ({"tensors": WEIGHTS | {f"{MLP}.up_proj.scale": np.ones(1, F32)}}, {}, "has a scale"),
        (
            {"tensors": {"h.0.c.weight": gaussian(0, 16, 48), "h.0.c.bias": gaussian(0, 48)}},
            {},
            "not the weight",
        ),
        ({"model_type": "gpt2"}, {}, "no layer to quantise .*not the weight of a linear layer"),
        ({}, {"ignore": ["down_proj"]}, "'down_proj' matches no"),
        ({}, {"layout": "gguf"}, "layout is 'gguf'"),
        ({}, {"recipe": "best"}, "recipe is 'best'"),
        ({}, {"shard_bytes": 0}, "shard_bytes is 0"),
    ],
)
def test_what_cannot_be_done_is_refused(tmp_path, changes, options, words):
    with pytest.raises(ValueError, match=words):
        quantize(save_model(tmp_path / "source", **changes), tmp_path / "new", **options)
    assert os.listdir(tmp_path) == ["source"]


def test_a_lone_file_is_no_model(source, tmp_path):
    with pytest.raises(CheckpointError, match=r"has no config\.json"):
        quantize(source / "model.safetensors", tmp_path / "new")

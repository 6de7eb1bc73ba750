import json
import os
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
from checkpoint_helpers import ATTENTION, CONFIG, MLP, WEIGHTS, contents, save_model
from decode_helpers import tiny
from helpers import DATA, assert_same_bytes, gaussian, relative_error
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
@pytest.mark.parametrize(
    ("family", "has_nvfp4_experts"), [("qwen3-moe", True), ("granite-moe", False)]
)
def test_a_mixture_of_experts_runs(tmp_path, layout, family, has_nvfp4_experts):
    written = quantize(tiny(tmp_path / "source", family), tmp_path / "new", layout=layout)
    assert any("experts" in module for module in written.quantized) == has_nvfp4_experts
    assert "it routes between experts" in written.left.values()
    decoded = models.load(decoded_copy(written.folder, tmp_path / "decoded"), weights="bf16")
    assert relative_error(models.load(written.folder).logits(IDS), decoded.logits(IDS)) < 0.02


def with_experts(folder, *sigmas):
    weights = (gaussian(index, 64, 256, sigma=sigma) for index, sigma in enumerate(sigmas))
    return save_model(folder, {f"{MLP}.experts.{i}.w2.weight": w for i, w in enumerate(weights)})


@pytest.mark.parametrize("sigma", [0.003, 0.02, 1])
def test_experts_are_right_without_their_global_scales(device, tmp_path, sigma):
    source, module = with_experts(tmp_path / "source", sigma, sigma), f"{MLP}.experts.1.w2"
    written = quantize(source, tmp_path / "new", device=device)
    weight = checkpoints.load(written.folder).weight(module)
    assert weight.global_scale == 1
    assert relative_error(weight.dequantize(), checkpoints.load(source).weight(module)) < 0.125
    assert (written.warnings, checkpoints.inspect(written.folder).findings) == ([], [])


@pytest.mark.parametrize(
    ("sigma", "words"), [(0.001, r"experts\.\*\.w2 .* error of 0.2"), (1000, "would be clipped")]
)
def test_experts_that_need_a_global_scale_are_refused_by_default(tmp_path, sigma, words):
    source = with_experts(tmp_path / "source", sigma)
    with pytest.raises(CheckpointError, match=words):
        quantize(source, tmp_path / "new")
    quantize(source, tmp_path / "a", layout="modelopt")
    quantize(source, tmp_path / "b", recipe="compressed-tensors")
    for folder in "ab":
        assert max(checkpoints.compare(tmp_path / folder, source).errors.values()) < 0.1


def test_one_dead_expert_is_no_obstacle(tmp_path):
    assert quantize(with_experts(tmp_path / "source", 0.02, 1e-5), tmp_path / "new").quantized


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", nvfp4.RECIPES)
def test_a_gpu_writes_the_same_files(source, tmp_path, recipe):
    runs = [quantize(source, tmp_path / on, recipe=recipe, device=on) for on in ("cpu", "cuda")]
    assert contents(runs[0].folder) == contents(runs[1].folder)


@pytest.mark.parametrize("family", ["llama3", "qwen3-moe"])
def test_transformers_loads_the_same_weights(tmp_path, family):
    pytest.importorskip("compressed_tensors")
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    folder = quantize(tiny(tmp_path / "source", family), tmp_path / "new", shard_bytes=3000).folder
    load = partial(transformers.AutoModelForCausalLM.from_pretrained, dtype=torch.bfloat16)
    model, complaints = load(folder, output_loading_info=True)
    assert not any(complaints.values())
    decoded, ids = load(decoded_copy(folder, tmp_path / "decoded")), torch.tensor([IDS])
    assert torch.equal(model(ids).logits, decoded(ids).logits)


@pytest.mark.parametrize(
    ("name", "weight", "reason"),
    [
        ("lm_head.weight", gaussian(0, 4, 32), "outside the numbered layers"),
        (f"{MLP}.gate.weight", gaussian(0, 4, 32), "routes"),
        (f"{MLP}.router.layer.weight", gaussian(0, 4, 32), "routes"),
        (f"{MLP}.experts.gate_up_proj", gaussian(0, 2, 4, 32), "stack of experts"),
        (f"{MLP}.input_linear.weight", gaussian(0, 2, 4, 32), "stack of experts"),
        (f"{MLP}.A_log", gaussian(0, 4, 32), "not the weight of a linear layer"),
        (f"{ATTENTION}.q_norm.weight", gaussian(0, 4, 32), "not the weight of a linear layer"),
        (f"{ATTENTION}.relative_attention_bias.weight", gaussian(0, 4, 32), "not the weight"),
        (f"{MLP}.down_proj.weight", gaussian(0, 32, 24), "a multiple of 16"),
        (f"{MLP}.down_proj.weight", np.ones((4, 32)), "float64"),
        ("visual.blocks.0.fc.weight", gaussian(0, 4, 32), "no part of the language model"),
    ],
)
def test_what_is_left_is_copied_and_reported(tmp_path, name, weight, reason):
    written = quantize(save_model(tmp_path / "source", WEIGHTS | {name: weight}), tmp_path / "new")
    new = checkpoints.load(written.folder)
    assert set(written.left) == {name, "model.embed_tokens.weight"}
    assert reason in written.left[name]
    assert_same_bytes(new[name], weight)
    assert (name.removesuffix(".weight") in new.quantization["ignore"]) == name.endswith(".weight")


def test_what_one_kernel_runs_keeps_one_format(tmp_path):
    experts = {
        f"layers.{layer}.experts.{index}.{part}.weight": gaussian(index, 4, 32)
        for layer in range(2)
        for index in range(2)
        for part in ("w1", "w2", "w3")
    }
    experts["layers.1.experts.0.w2.weight"] = gaussian(0, 4, 24)
    source = save_model(tmp_path / "source", WEIGHTS | experts)
    written = quantize(source, tmp_path / "new", ignore=["*.k_proj", f"{MLP}.*"])
    first_layer = [name.removesuffix(".weight") for name in experts if "layers.0" in name]
    assert written.quantized == [*first_layer, f"{ATTENTION}.o_proj"]
    assert not checkpoints.inspect(written.folder).findings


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

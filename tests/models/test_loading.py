"""What a model's weights may look like, and what is refused."""

import math
import shutil

import numpy as np
import pytest
from helpers import DATA, assert_same_bytes
from helpers.decode import tiny
from helpers.models import IDS, rewritten, tensors_of
from hypothesis import given, settings
from hypothesis import strategies as st

from metrale import models, nvfp4
from metrale.checkpoints import CheckpointError
from metrale.checkpoints.layouts import LAYOUTS
from metrale.reference.floats import BF16, E4M3, F32

MIXTURES = {"qwen3-moe": "mlp", "granite-moe": "block_sparse_moe"}


def vendor(folder, layout):
    source = DATA / "checkpoints" / layout
    return shutil.copytree(source, folder / layout, copy_function=shutil.copyfile)


def logits(folder, device="cpu", weights="bf16"):
    return models.load(folder, weights=weights, device=device).logits(IDS)


def taken_experts(tensors, block):
    """Removes a block's tensors. Returns its router, and the stacks of gate, up and down."""
    own = {n[len(block) + 1 :]: tensors.pop(n) for n in list(tensors) if n.startswith(block + ".")}
    if "input_linear.weight" in own:
        gate, up = np.split(own["input_linear.weight"], 2, axis=1)
        return own["router.layer.weight"], gate, up, own["output_linear.weight"]
    experts = range(len(own["gate.weight"]))
    sides = (
        np.stack([own[f"experts.{e}.{side}_proj.weight"] for e in experts])
        for side in ("gate", "up", "down")
    )
    return own["gate.weight"], *sides


def stored(module, matrices, layout, is_bare=False):
    """The tensors of a matrix [parts, N, K], or of a stack [experts, parts, N, K].

    Each part gets the global scale that `models.load` would give it.
    """
    leading, (n, k) = matrices.shape[:-2], matrices.shape[-2:]
    rows = (*leading[:-1], leading[-1] * n)
    if layout is None:
        return {module if is_bare else f"{module}.weight": matrices.reshape(*rows, k)}
    parts = [LAYOUTS[layout].tensors("m", nvfp4.quantize(m)) for m in matrices.reshape(-1, n, k)]
    codes, scales, factors = map(np.stack, zip(*(part.values() for part in parts), strict=True))
    if len(leading) == 1:
        factors = factors.ravel().repeat(n if len(parts) > 1 else 1)
    else:
        factors = factors.reshape(leading).squeeze()
    values = codes.reshape(*rows, -1), scales.reshape(*rows, -1), factors
    names = LAYOUTS[layout].parts(module)
    if is_bare:
        names = [f"{module}_{field}".removesuffix("_weight") for field in LAYOUTS[layout].fields]
    return dict(zip(names, values, strict=True))


SPLIT = "experts.{}.gate_proj", "experts.{}.up_proj", "experts.{}.down_proj"
ARRANGEMENTS = {
    "one by one": ("gate", *SPLIT),
    "Mixtral's names": ("router.layer", "experts.{}.w1", "experts.{}.w3", "experts.{}.w2"),
    "fused, one by one": ("router", "experts.{}.gate_up_proj", "experts.{}.down_proj"),
    "in lists": ("router.layer", "input_linear.experts.{}", "output_linear.experts.{}"),
    "transformers 4": ("router.layer", "input_linear", "output_linear"),
    "transformers 5": ("router", "experts.gate_up_proj", "experts.down_proj"),
    "three stacks": ("gate", "experts.gate_proj", "experts.up_proj", "experts.down_proj"),
}


def arranged(folder, family, arrangement, layout):
    tensors = tensors_of(tiny(folder, family))
    router_name, *names = ARRANGEMENTS[arrangement]
    markers = ".gate.weight", ".router.layer.weight"
    for block in [n.removesuffix(m) for n in tensors for m in markers if n.endswith(m)]:
        router, gate, up, down = taken_experts(tensors, block)
        tensors[f"{block}.{router_name}.weight"] = router
        groups = [[gate], [up], [down]] if len(names) == 3 else [[gate, up], [down]]
        for name, group in zip(names, groups, strict=True):
            module, stack = f"{block}.{name}", np.stack(group, axis=1)
            if "{}" not in name:
                tensors |= stored(module, stack, layout, is_bare=name.startswith("experts"))
                continue
            for index, matrices in enumerate(stack):
                tensors |= stored(module.format(index), matrices, layout)
    return rewritten(folder, tensors)


@pytest.mark.parametrize("family", MIXTURES)
@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
@pytest.mark.parametrize("weights", ["bf16", "nvfp4"])
def test_experts_in_any_arrangement(device, tmp_path, family, arrangement, weights):
    found = logits(arranged(tmp_path / "a", family, arrangement, None), device, weights)
    assert_same_bytes(found, logits(tiny(tmp_path / "b", family), device, weights))


@pytest.mark.parametrize("family", MIXTURES)
@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_nvfp4_experts_in_any_arrangement(device, tmp_path, family, arrangement, layout):
    model = models.load(arranged(tmp_path / "a", family, arrangement, layout), device=device)
    expected = models.load(tiny(tmp_path / "b", family))
    found, wanted = (each.weights.layers[-1].mlp.experts.to("cpu") for each in (model, expected))
    for side in "gate", "up", "down":
        for ours, theirs in zip(getattr(found, side), getattr(wanted, side), strict=True):
            assert_same_bytes(ours.codes, theirs.codes)
            assert_same_bytes(ours.scales, theirs.scales)
            scale = theirs.global_scale
            assert (
                ours.global_scale == (1 / scale if ours.divides != theirs.divides else scale)
            ).all()
    assert model.is_quantized
    usual = arranged(tmp_path / "c", family, "one by one", layout)
    assert_same_bytes(model.logits(IDS), logits(usual, device))


def test_experts_that_do_not_fit_are_refused(tmp_path):
    folder = arranged(tmp_path, "granite-moe", "transformers 5", None)
    tensors, name = tensors_of(folder), "model.layers.0.block_sparse_moe.experts.gate_up_proj"
    for change, words in [
        ({name: tensors[name][1:]}, "gate_up_proj has shape"),
        ({name: tensors[name][:, :, :32]}, "not those that config.json describes"),
        ({f"{name}_bias": tensors[name][:, :, 0]}, "gate_up_proj_bias is no part"),
        ({f"{name}_scale_inv": np.ones(1, F32)}, "has a scale_inv"),
    ]:
        with pytest.raises(CheckpointError, match=words):
            models.load(rewritten(folder, tensors | change))


CALIBRATION = [
    *(f"{x}_{what}" for x in "qkv" for what in ("scale", "zero_point", "global_scale")),
    *(f"{x}_proj.{x}_scale" for x in "qkv"),
    *(f"{x}_proj.output_scale" for x in "qkv"),
    *(f"{x}_bmm_quantizer._amax" for x in "qkvp"),
    *("k_proj.k_bias", "v_proj.v_bias", "k_proj.input_scale", "o_proj.input_global_scale"),
    *("kv_scale", "prob_output_scale", "attn.prob_scale", "kv_cache_scaling_factor", "q_max"),
    *("k_cache.scale", "softmax_quantizer._amax"),
]


@pytest.mark.parametrize("layout", [None, *LAYOUTS])
def test_calibration_changes_nothing(device, tmp_path, layout):
    folder = vendor(tmp_path, layout) if layout else tiny(tmp_path, "qwen3")
    expected = logits(folder, device)
    more = {f"model.layers.1.self_attn.{name}": np.full(1, 0.01, F32) for name in CALIBRATION}
    more["model.layers.0.mlp.up_proj.weight_zero_point"] = np.zeros((1, 1), E4M3)
    assert_same_bytes(logits(rewritten(folder, tensors_of(folder) | more), device), expected)


@pytest.mark.parametrize("name", ["q_proj.bias", "k_bias", "scale", "q_proj.lora_A.weight"])
def test_other_tensors_of_a_quantised_layer_are_not_dropped(tmp_path, name):
    folder = vendor(tmp_path, "modelopt")
    more = {f"model.layers.0.self_attn.{name}": np.ones(128, F32)}
    with pytest.raises(CheckpointError, match=name):
        models.load(rewritten(folder, tensors_of(folder) | more))


@pytest.mark.parametrize(
    ("quantization", "words"),
    [
        ({"quant_method": "bitnet"}, "quant_method 'bitnet'"),
        ({"transform_config": {"apply": [{"location": "input"}]}}, "transforms the layers' input"),
    ],
)
def test_floats_that_would_be_changed_as_the_model_runs_are_refused(tmp_path, quantization, words):
    with pytest.raises(CheckpointError, match=words):
        models.load(tiny(tmp_path, "qwen3", quantization_config=quantization))


@pytest.mark.parametrize("weights", ["bf16", "nvfp4"])
@pytest.mark.parametrize("family", ["qwen2", "qwen3-moe", "granite-moe"])
@settings(max_examples=15)
@given(data=st.data(), value=st.sampled_from([math.nan, math.inf, -math.inf]))
def test_a_weight_that_is_not_finite_is_named(tmp_path, family, weights, data, value):
    tensors = tensors_of(tiny(tmp_path, family))
    name = data.draw(st.sampled_from(sorted(tensors)))
    tensors[name].flat[data.draw(st.integers(0, tensors[name].size - 1))] = value
    with pytest.raises(CheckpointError, match=f"{name} in .* must be finite"):
        models.load(rewritten(tmp_path, tensors), weights=weights)


@pytest.mark.parametrize(
    ("layout", "name", "value"),
    [
        ("modelopt", "model.layers.1.mlp.up_proj.weight_scale", math.nan),
        ("modelopt", "model.layers.1.mlp.up_proj.weight_scale_2", math.inf),
        ("modelopt", "model.layers.1.mlp.up_proj.weight_scale_2", 1e38),
        ("compressed-tensors", "model.layers.1.mlp.up_proj.weight_global_scale", math.nan),
        ("compressed-tensors", "model.layers.1.mlp.up_proj.weight_global_scale", 1e-38),
        ("compressed-tensors", "model.embed_tokens.weight", math.nan),
    ],
)
def test_a_quantised_weight_that_is_not_finite_is_named(tmp_path, layout, name, value):
    tensors = tensors_of(folder := vendor(tmp_path, layout))
    tensors[name].flat[-1] = value
    with pytest.raises(CheckpointError, match=name.rpartition(".")[0]):
        models.load(rewritten(folder, tensors))


def test_a_float32_weight_that_bf16_cannot_hold_is_named(tmp_path):
    tensors = tensors_of(tiny(tmp_path, "qwen3"))
    tensors["lm_head.weight"] = np.full(tensors["lm_head.weight"].shape, 3.4e38, F32)
    with pytest.raises(CheckpointError, match=r"lm_head\.weight .* infinite as bfloat16"):
        models.load(rewritten(tmp_path, tensors))


def quantized_throughout(folder):
    """The head and the routers too."""
    tensors = tensors_of(tiny(folder, "qwen3-moe"))
    for name in [name for name, tensor in tensors.items() if tensor.ndim == 2]:
        tensors |= stored(name.removesuffix(".weight"), tensors.pop(name)[None], "modelopt")
    return rewritten(folder, tensors)


@pytest.mark.parametrize("weights", ["bf16", "nvfp4"])
@pytest.mark.parametrize("family", ["llama3", "qwen2", "qwen3-moe", "granite-moe", None])
@pytest.mark.parametrize("dtype", [BF16, F32])
def test_a_model_outlives_its_file(device, tmp_path, family, weights, dtype):
    folder = tiny(tmp_path, family) if family else quantized_throughout(tmp_path)
    tensors = {n: t.astype(dtype) if t.dtype == BF16 else t for n, t in tensors_of(folder).items()}
    expected = logits(rewritten(folder, tensors), device, weights)
    model, file = models.load(folder, weights=weights, device=device), folder / "model.safetensors"
    file.write_bytes(b"\x11" * file.stat().st_size)
    assert_same_bytes(model.logits(IDS), expected)

import json

import numpy as np
import pytest
from helpers import DATA, gaussian
from helpers.checkpoints import ATTENTION, MLP, save_model
from hypothesis import given
from hypothesis import strategies as st

from metrale import checkpoints, nvfp4
from metrale.checkpoints.layers import largest_magnitude
from metrale.checkpoints.layouts import COMPRESSED_TENSORS, LAYOUTS, MODELOPT
from metrale.reference.floats import BF16, E4M3, F16, F32

WEIGHT = gaussian(0, 64, 512, sigma=0.02)
FC, DOWN = f"{MLP}.fc", f"{MLP}.down_proj"


def findings(folder, tensors, **config):
    """Without settings, of the tensors alone."""
    save_model(folder, tensors, **config)
    if not config:
        (folder / "config.json").unlink()
    summary = checkpoints.inspect(folder)
    return [f"{finding.problem}: {finding.message}" for finding in summary.findings]


def layer(module=FC, weight=WEIGHT, layout=MODELOPT, **options):
    return layout.tensors(module, nvfp4.quantize(weight, **{"recipe": "modelopt"} | options))


def with_scale(byte):
    tensors = layer()
    tensors[f"{FC}.weight_scale"].view(np.uint8)[3, 5] = byte
    return tensors


@pytest.mark.parametrize("vendor", LAYOUTS)
def test_the_vendors_checkpoints_are_summarised_and_sound(vendor):
    summary = checkpoints.inspect(DATA / "checkpoints" / vendor)
    assert (summary.model_type, summary.layouts, summary.findings) == ("llama", [vendor], [])
    assert summary.has_input_scales
    down = summary.kinds[0]
    assert (down.name, down.format, down.shape) == ("mlp.down_proj", "NVFP4", (128, 256))
    assert (down.count, down.nbytes) == (2, 2 * (128 * 256 * 9 // 16 + 4))
    assert summary.nbytes == sum(
        a.nbytes for a in checkpoints.load(DATA / "checkpoints" / vendor).values()
    )


@pytest.mark.parametrize("recipe", ["search", "modelopt", "compressed-tensors", "torchao"])
def test_healthy_weights_are_not_flagged(tmp_path, recipe):
    random = np.random.default_rng(0)
    weights = [
        WEIGHT,
        WEIGHT[:1, :16],  # its only block has the largest scale
        random.uniform(-1, 1, (256, 1024)),  # as untrained layers are
        random.standard_t(3, (64, 512)),
        WEIGHT * (np.arange(64) % 4 == 0)[:, None],  # pruned
    ]
    tensors = {}
    for index, weight in enumerate(weights):
        tensors |= layer(f"layers.{index}.fc", weight.astype(BF16), recipe=recipe)
    assert findings(tmp_path, tensors) == []


@pytest.mark.parametrize(
    ("tensors", "start"),
    [
        (with_scale(0x7F), f"unusable: {FC}.weight_scale holds a NaN, first at [3, 5]"),
        (with_scale(0xB8), f"unusable: {FC}: nvfp4.Tensor: scales holds the byte 0xb8"),
        (with_scale(0), f"zero: {FC}: 1 of 2,048 blocks have the scale 0"),
        (layer(amax=0.03), f"saturated: {FC}"),
        (layer(amax=0.03 * 256 / 448, recipe="search"), f"saturated: {FC}"),
        (layer(amax=1e4), f"underflow: {FC}"),
        (layer(amax=1e4, recipe="torchao"), f"underflow: {FC}"),
        (layer(weight=gaussian(0, 8, 64, sigma=1e-3), global_scale=1), f"underflow: {FC}"),
        (layer(global_scale=1), f"subnormal: {FC}"),
        (
            layer(weight=WEIGHT / np.where(np.arange(64) < 8, 2e4, 1).astype(BF16)[:, None]),
            "subnormal",
        ),
        (layer(amax=1e9), f"zero: {FC}: every code is zero"),
        (layer() | {f"{FC}.weight_scale_2": np.array(3e4, F32)}, f"inverted: {FC}"),
        (layer() | {f"{FC}.weight_scale_2": np.array(0, F32)}, f"unusable: {FC}.weight_scale_2"),
        (layer() | {f"{FC}.weight_scale_2": None}, f"unusable: {FC} has a weight_scale but no"),
        (layer() | {f"{FC}.weight": None}, f"unusable: {FC}.weight is missing"),
        (layer() | {f"{FC}.pre_quant_scale": WEIGHT[0]}, f"unusable: {FC}.pre_quant_scale"),
        (layer() | {f"{FC}.input_scale": np.array(0, F32)}, f"zero: {FC}.input_scale"),
        (layer() | {f"{FC}.input_scale": np.array(np.nan, F32)}, f"not-finite: {FC}.input_scale"),
        ({"norm.weight": np.array([1, -np.inf], F16)}, "not-finite: norm.weight holds inf"),
        (layer() | layer("b", layout=COMPRESSED_TENSORS), "config: the layers are in two layouts"),
        (layer() | {f"{ATTENTION}.k_scale": np.zeros(1, F32)}, f"zero: {ATTENTION}.k_scale"),
    ],
)
def test_each_fault_is_flagged_once(tmp_path, tensors, start):
    (found,) = findings(tmp_path, tensors)
    assert found.startswith(start)


def test_fused_parts_must_agree(tmp_path):
    q, k = (f"{ATTENTION}.{part}_proj" for part in "qk")
    shared = layer(q, amax=0.2) | layer(k, amax=0.2)
    assert findings(tmp_path, shared | layer("model.layers.1.self_attn.v_proj")) == []
    for tensors, words in [
        (layer(q) | layer(k, amax=0.2), f"{k}.weight_scale_2 is 7.44"),
        (shared | {f"{q}.input_scale": np.array(2, F32)}, f"{k}.input_scale is missing"),
        (layer(q) | {f"{k}.weight": WEIGHT}, f"fused with {k}, which is not NVFP4"),
    ]:
        (found,) = findings(tmp_path, tensors)
        assert found.startswith("fused: ")
        assert words in found


@pytest.mark.parametrize("layout", LAYOUTS.values())
def test_a_model_that_does_not_say_it_is_quantised_is_flagged(tmp_path, layout):
    (found,) = findings(tmp_path, layer(layout=layout), model_type="llama")
    assert found.startswith("config: config.json has no quantization_config")


def test_a_config_of_the_other_vendor_is_flagged(tmp_path):
    found = findings(tmp_path, layer(), quantization_config={"quant_method": "compressed-tensors"})
    assert found == ["config: config.json says compressed-tensors, but the layout is modelopt"]


def ones(dtype, *shape):
    return np.ones(shape or (16, 16), dtype)


@pytest.mark.parametrize(
    ("tensors", "problem"),
    [
        ({"weight": ones(E4M3), "weight_scale": ones(F32, 1)}, "format"),
        ({"weight": ones(E4M3), "weight_scale_inv": ones(F32, 1, 1)}, "format"),
        ({"weight": ones(E4M3), "scale": ones(F32, 1, 1)}, "format"),
        ({"qweight": ones("i4"), "qzeros": ones("i4"), "scales": ones(F16)}, "format"),
        ({"weight": ones("u4"), "scales": ones(F16), "biases": ones(F16)}, "format"),
        ({"weight_packed": ones("u1"), "weight_scale": ones("u1", 16, 1)}, "format"),
        ({"up_blocks": ones("u1", 2, 4, 2, 16), "up_scales": ones("u1", 2, 4, 2)}, "format"),
        ({"weight": ones("u1"), "input_scale": ones(F32, 1)}, "unusable"),
        ({"weight": ones(E4M3), "bias": ones(F32, 16)}, "unusable"),
        ({"weight_packed": ones("u1")}, "unusable"),
        ({"gate_up_proj": ones("u1", 2, 16, 16)}, "unusable"),
    ],
)
def test_codes_that_are_not_nvfp4_are_flagged(tmp_path, tensors, problem):
    (found,) = findings(tmp_path, {f"{FC}.{field}": value for field, value in tensors.items()})
    assert found.startswith(f"{problem}: {FC}")


def test_masks_and_ids_are_no_codes(tmp_path):
    assert findings(tmp_path, {"h.0.attn.bias": ones("u1"), "position_ids": ones("i8")}) == []


def vendor_s(layout):
    file = checkpoints.load(DATA / "checkpoints" / layout)
    return {name: np.array(file[name]) for name in file}, file.config


def without(tensors, start):
    return {name: value for name, value in tensors.items() if not name.startswith(start)}


@pytest.mark.parametrize("vendor", LAYOUTS)
@pytest.mark.parametrize("module", [DOWN, f"{MLP}.up_proj", "model.layers."])
def test_a_missing_input_scale_is_flagged(tmp_path, vendor, module):
    tensors, config = vendor_s(vendor)
    lost = [n for n in tensors if n.startswith(module) and n.endswith(LAYOUTS[vendor].input_scale)]
    found = findings(tmp_path, tensors | dict.fromkeys(lost), **config)
    assert len(found) == len(lost) > 0
    assert all(any(f"{name} is missing" in each for each in found) for name in lost)


@pytest.mark.parametrize("vendor", LAYOUTS)
@pytest.mark.parametrize(
    "scale", [ones(F32, 2), ones(F32, 0), ones("i4", 1), ones(F32, 1) * 1e-40, ones(F32, 1) * 3e38]
)
def test_an_unusable_input_scale_is_flagged(tmp_path, vendor, scale):
    (tensors, config), name = vendor_s(vendor), f"{DOWN}.{LAYOUTS[vendor].input_scale}"
    (found,) = findings(tmp_path, tensors | {name: scale}, **config)
    assert found.startswith(f"input-scale: {name}")


@pytest.mark.parametrize(
    ("vendor", "entry"),
    [
        *((vendor, DOWN) for vendor in LAYOUTS),
        ("modelopt", "*layers.0.mlp.down*"),
        ("modelopt", "layers.0.mlp.down_proj"),
        ("compressed-tensors", r"re:.*\.0\..*down_proj$"),
    ],
)
def test_the_ignore_list_must_agree_with_the_tensors(tmp_path, vendor, entry):
    tensors, config = vendor_s(vendor)
    floats = without(tensors, DOWN) | {f"{DOWN}.weight": gaussian(0, 128, 256)}
    (found,) = findings(tmp_path, floats, **config)
    assert found.startswith(f"ignore-list: {DOWN} is BF16, but by config.json it is NVFP4")
    config["quantization_config"]["ignore"].append(entry)
    assert findings(tmp_path, floats, **config) == []
    (found,) = findings(tmp_path, tensors, **config)
    assert found == f"ignore-list: {DOWN} is NVFP4, but by config.json it is not quantised"


@pytest.mark.parametrize("vendor", LAYOUTS)
def test_a_head_and_stacked_experts_must_be_listed(tmp_path, vendor):
    tensors, config = vendor_s(vendor)
    config["quantization_config"]["ignore"] = []
    found = findings(
        tmp_path, tensors | {f"{MLP}.experts.down_proj": ones(BF16, 2, 16, 16)}, **config
    )
    assert [each.split()[1] for each in found] == ["lm_head", f"{MLP}.experts.down_proj"]


def test_a_layer_that_no_group_targets_is_flagged(tmp_path):
    tensors, config = vendor_s("compressed-tensors")
    config["quantization_config"]["config_groups"]["group_0"]["targets"] = ["re:.*[^n]_proj$"]
    found = findings(tmp_path, tensors, **config)
    assert [each.split()[1] for each in found] == [DOWN, DOWN.replace("0", "1")]


def test_modelopt_s_own_file_is_held_to_the_tensors(tmp_path):
    older = {"quant_algo": "W4A16_NVFP4", "exclude_modules": [f"{MLP}*"]}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": older}))
    (found,) = findings(tmp_path, layer(), model_type="llama")
    assert found == f"ignore-list: {FC} is NVFP4, but by hf_quant_config.json it is not quantised"


def test_mixed_precision_needs_input_scales_only_where_it_says(tmp_path):
    layers = {FC: {"quant_algo": "W4A16_NVFP4"}, DOWN: {"quant_algo": "NVFP4"}}
    mixed = {
        "quant_method": "modelopt",
        "quant_algo": "MIXED_PRECISION",
        "quantized_layers": layers,
    }
    (found,) = findings(tmp_path, layer() | layer(DOWN), quantization_config=mixed)
    assert found.startswith(f"input-scale: {DOWN}.input_scale is missing")


@pytest.mark.parametrize(
    ("settings", "start"),
    [
        ({"quant_method": "bitnet"}, "format: config.json names quant_method bitnet"),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, "format: config.json names quant_algo"),
        ({"config_groups": {"a": {"weights": {"num_bits": 8}}}}, "format: config.json names"),
        ({"ignore": "lm_head"}, "config: config.json: ignore is no JSON array"),
        ({"ignore": ["re:("]}, "config: config.json: '(' is no regular expression"),
        ({"ignore": ["re:(.*)*x"]}, "config: config.json: the pattern '(.*)*x' could take"),
    ],
)
def test_settings_that_are_not_understood_are_flagged(tmp_path, settings, start):
    settings = {"quant_method": "compressed-tensors"} | settings
    (found,) = findings(tmp_path, {f"{FC}.weight": WEIGHT}, quantization_config=settings)
    assert found.startswith(start)


@pytest.mark.parametrize(
    "pair",
    [("wq_a", "wkv"), ("in_proj_qkv", "in_proj_z"), ("in_proj_a", "in_proj_b"), ("wq", "wv")],
)
def test_parts_that_other_families_fuse_must_agree(tmp_path, pair):
    first, second = (f"{ATTENTION}.{part}" for part in pair)
    (found,) = findings(tmp_path, layer(first) | layer(second, amax=0.2))
    assert found.startswith("fused: ")


@given(st.binary(max_size=64), st.sampled_from([E4M3, BF16, F16, F32, np.dtype(float)]))
def test_the_largest_magnitude_from_the_bits(data, dtype):
    values = np.frombuffer(data, dtype, len(data) // dtype.itemsize)
    with np.errstate(invalid="ignore"):
        expected = np.abs(values.astype(float)).max(initial=0)
    np.testing.assert_equal(largest_magnitude(values), expected)

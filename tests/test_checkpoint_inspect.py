import numpy as np
import pytest
from checkpoint_helpers import ATTENTION, MLP, save_model
from helpers import DATA, gaussian
from hypothesis import given
from hypothesis import strategies as st

from metrale import checkpoints, nvfp4
from metrale.checkpoints.layers import largest_magnitude
from metrale.checkpoints.layouts import COMPRESSED_TENSORS, LAYOUTS, MODELOPT
from metrale.reference.floats import BF16, E4M3, F16, F32

WEIGHT = gaussian(0, 64, 512, sigma=0.02)
FC = f"{MLP}.fc"


def findings(folder, tensors, **config):
    summary = checkpoints.inspect(save_model(folder, tensors, **config))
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
        (layer(layout=COMPRESSED_TENSORS), "config: config.json has no quantization_config"),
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


def test_a_config_of_the_other_vendor_is_flagged(tmp_path):
    found = findings(tmp_path, layer(), quantization_config={"quant_method": "compressed-tensors"})
    assert found == ["config: config.json says compressed-tensors, but the layout is modelopt"]


def test_another_format_is_listed_and_not_flagged(tmp_path):
    tensors = {f"{FC}.weight": WEIGHT.astype(E4M3), f"{FC}.weight_scale": np.array(1, F32)}
    summary = checkpoints.inspect(save_model(tmp_path, tensors))
    assert [kind.format for kind in summary.kinds] == ["F8_E4M3", "F32"]
    assert summary.findings == []


@given(st.binary(max_size=64), st.sampled_from([E4M3, BF16, F16, F32, np.dtype(float)]))
def test_the_largest_magnitude_from_the_bits(data, dtype):
    values = np.frombuffer(data, dtype, len(data) // dtype.itemsize)
    with np.errstate(invalid="ignore"):
        expected = np.abs(values.astype(float)).max(initial=0)
    np.testing.assert_equal(largest_magnitude(values), expected)

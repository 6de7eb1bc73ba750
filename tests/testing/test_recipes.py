"""The vendors' own bytes must be traced to their recipes."""

import dataclasses
import json

import numpy as np
import pytest
from helpers import DATA, gaussian, wild
from hypothesis import given
from hypothesis import strategies as st

from metrale import nvfp4
from metrale.reference.floats import BF16, F16, F32
from metrale.testing import Match, identify_recipe

RECORDED = np.load(DATA / "nvfp4_recipes.npz")
VENDORS = {
    "modelopt": ("modelopt", "bfloat16"),
    "ct": ("compressed-tensors", "bfloat16"),
    "ct_f32": ("compressed-tensors", "float32"),
    "torchao": ("torchao", "bfloat16"),
}


def recorded(case, vendor):
    parts = tuple(RECORDED[f"{case}/{vendor}/{p}"] for p in ("codes", "scales", "global_scale"))
    return RECORDED[f"{case}/input"].view(BF16), parts


def spread(seed, dtype=BF16):
    """Zero blocks and tiny ones, on which all the recipes differ."""
    x = wild(seed, 32, 128, dtype=dtype, exponents=(-18, 4))
    x[0, :16] = 0
    return x


@pytest.mark.parametrize("vendor", VENDORS)
@pytest.mark.parametrize("case", RECORDED["cases"])
def test_the_vendors_bytes(case, vendor):
    x, parts = recorded(case, vendor)
    found = identify_recipe(x, parts)
    (match,) = (
        m for m in found.matches if (m.recipe, m.dtype, m.inverted) == (*VENDORS[vendor], 0)
    )
    amax = float(RECORDED[f"{case}/amax"])
    assert match.amax == (None if amax == found.amax else pytest.approx(amax, rel=2**-6))
    assert "search" not in found.recipes


@given(st.sampled_from(nvfp4.RECIPES), st.sampled_from([BF16, F16, F32]), st.integers(0, 1000))
def test_each_recipe_is_told_from_the_others(recipe, dtype, seed):
    x = spread(seed, dtype)
    assert identify_recipe(x, nvfp4.quantize(x, recipe=recipe)).recipes == [recipe]


@given(st.sampled_from(nvfp4.RECIPES[:4]), st.floats(0.3, 9), st.booleans())
def test_a_shared_or_lowered_amax_in_either_convention(recipe, factor, inverted):
    x = spread(0, F32)
    amax = float(np.abs(x).max()) * (factor + 0.01)
    w = nvfp4.quantize(x, recipe=recipe, amax=amax)
    stored = 1 / w.global_scale if inverted else w.global_scale
    (match,) = identify_recipe(x, (w.codes, w.scales, stored)).matches
    assert match == Match(recipe, "float32", inverted, pytest.approx(amax, rel=1e-6))


def test_bf16_weights_that_were_widened_afterwards():
    x = spread(0)
    found = identify_recipe(x.astype(F32), nvfp4.quantize(x, recipe="compressed-tensors"))
    assert found.matches[0] == Match("compressed-tensors", "bfloat16", False, None)


def test_a_fused_weight(device):
    parts = [spread(0), spread(1) / 8]
    w = nvfp4.concatenate(nvfp4.quantize(part, recipe="torchao") for part in parts)
    found = identify_recipe(np.concatenate(parts), w.to(device))
    assert str(found) == "the bytes of 'torchao' on bfloat16, with the input's own amax"


def test_one_wrong_code_leaves_only_a_nearest():
    x = np.tile(spread(0), (40, 1))
    w = nvfp4.quantize(x, recipe="modelopt")
    w.codes[-1, -1] ^= 0x10
    found = identify_recipe(x, w)
    assert not found
    assert found.nearest.recipe == "modelopt"
    assert found.comparison.differences[0].first == (1279, 127)
    assert json.loads(json.dumps(dataclasses.asdict(found)))["matches"] == []


def test_the_nearest_recipe_explains_a_bug():
    x = spread(0)
    w = nvfp4.quantize(x, recipe="torchao")
    found = identify_recipe(x, (w.codes << 4 | w.codes >> 4, w.scales, w.global_scale))
    assert found.nearest.recipe == "torchao"
    assert "swapped nibbles" in str(found)


@pytest.mark.parametrize("global_scale", [0.0, np.nan, np.inf, -1.0])
def test_a_broken_global_scale_matches_nothing(global_scale):
    x = spread(0)
    w = nvfp4.quantize(x)
    assert identify_recipe(x, (w.codes, w.scales, global_scale)).matches == []


def test_shapes_must_fit():
    x = gaussian(0, 4, 32)
    w = nvfp4.quantize(x)
    with pytest.raises(ValueError, match=r"shape \(512,\); they must be \(4, 2\).*unswizzle"):
        identify_recipe(x, (w.codes, nvfp4.swizzle_scales(w.scales), 1.0))
    with pytest.raises(ValueError, match="whole blocks of 16"):
        identify_recipe(x[:, :24], w)

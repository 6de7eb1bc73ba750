"""A token's bytes do not depend on the batch, the other tokens' routing or the number of SMs."""

import numpy as np
import pytest
from helpers import A100, assert_same_bytes, planned_for, wild
from helpers.moe import cancelling_layer, choices, doubled, forward_on

from metrale import moe, runtime
from metrale.reference import H100, Gpu

EXPERTS, DISTINCT_TOKENS = 9, 13


@pytest.mark.parametrize("kind", ["nvfp4", "bf16", "w4a4"])
def test_a_token_at_any_place_among_up_to_8192_others(device, kind):
    experts = cancelling_layer(EXPERTS, 608, 160, gated=True, is_nvfp4=kind != "bf16")
    x = doubled(wild(0, DISTINCT_TOKENS, 304, exponents=(-4, 2)))
    ids, weights = choices(0, DISTINCT_TOKENS, 4, EXPERTS)
    options = {"x_recipe": "modelopt", "x_amax": 16} if kind == "w4a4" else {}
    expected = moe.forward(x, experts, ids, weights, **options)
    assert np.count_nonzero(expected) > expected.size / 2

    experts, is_twin = experts.to(device), device == "cpu"
    for gpu in [runtime.current_gpu()] if is_twin else [A100, Gpu(86, 3), H100, Gpu(90, 2)]:
        for count in (1, 40) if is_twin else (1, 2, 9, 17, 133, 8193):
            tokens = np.random.RandomState(count).randint(0, DISTINCT_TOKENS, count)
            with planned_for(gpu, device):
                y = forward_on(device, x[tokens], experts, ids[tokens], weights[tokens], **options)
            assert_same_bytes(y, expected[tokens])

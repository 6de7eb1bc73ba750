"""What a model's config.json may say, and what is refused."""

import math

import numpy as np
import pytest
from helpers.decode import recorded_model

from metrale import decode, models
from metrale.checkpoints import CheckpointError

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}


def config_with(**changes):
    config = recorded_model("qwen3")[0] | {"head_dim": 32, "max_position_embeddings": 1024}
    return models.Config.from_json(config | {"rope_parameters": None} | changes)


# transformers 5.27.1's inv_freq[[2, 4, 15]] and attention_scaling, for a theta of 50,000.
PLAIN_YARN = [0.19395, 0.033437, 9.83231e-06]


@pytest.mark.parametrize(
    ("options", "speeds", "gain"),
    [
        ({"mscale": 1.0, "mscale_all_dim": 0.707}, PLAIN_YARN, 1.036993),
        ({"mscale": 0.707}, PLAIN_YARN, 1.138629),
        ({"mscale": 1, "mscale_all_dim": 0}, PLAIN_YARN, 1.138629),
        ({"attention_factor": 0.9, "mscale": 2, "mscale_all_dim": 1}, PLAIN_YARN, 0.9),
        ({"factor": None}, PLAIN_YARN, 1.138629),
        ({"partial_rotary_factor": 1.0, "extrapolation_factor": 1}, PLAIN_YARN, 1.138629),
        ({"truncate": False}, [0.196431, 0.0312244, 9.83231e-06], 1.138629),
        ({"truncate": None}, [0.196431, 0.0312244, 9.83231e-06], 1.138629),
        ({"beta_fast": 0, "beta_slow": 2}, [0.18102, 0.0267496, 9.83231e-06], 1.138629),
    ],
)
def test_yarn_s_options_give_transformers_values(device, options, speeds, gain):
    config = config_with(rope_scaling=YARN | options, rope_theta=5e4)
    tables = decode.rope_tables(2, 32, theta=5e4, scaling=config.rope_scaling, device=device)
    cos, sin = (np.array(table.tolist()) for table in tables)
    assert np.arctan2(sin, cos)[1, [2, 4, 15]] == pytest.approx(speeds, rel=1e-5)
    assert cos[0, 0] == pytest.approx(gain, rel=1e-6)


def test_an_option_that_transformers_ignores_is_named():
    with pytest.warns(UserWarning, match="attn_factor is not applied"):
        config = config_with(rope_scaling=YARN | {"attn_factor": 0.878})
    assert config == config_with(rope_scaling=YARN)


def test_a_theta_that_rope_parameters_overrides_is_named():
    with pytest.warns(UserWarning, match="rope_theta 500000.0 is not applied"):
        config = config_with(rope_parameters={"rope_theta": 1e4}, rope_theta=5e5)
    assert config.rope_theta == 1e4


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}, "rope_scaling": YARN},
        {"rope_parameters": YARN | {"rope_theta": 1e6}, "rope_scaling": YARN},
        {"rope_parameters": YARN, "rope_scaling": {"rope_theta": 1e6}},
        {"rope_parameters": YARN | {"partial_rotary_factor": 1.0}, "rope_theta": 1e6},
        {"rope_parameters": {"full_attention": YARN | {"rope_theta": 1e6}}},
        {
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
            "rope_scaling": {"type": "yarn", "factor": 4},
            "original_max_position_embeddings": 256,
        },
    ],
)
def test_rope_s_settings_may_be_in_several_places(changes):
    assert config_with(**changes) == config_with(rope_scaling=YARN, rope_theta=1e6)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"rope_parameters": YARN, "rope_scaling": YARN | {"factor": 2}}, "4.0 in rope_param"),
        ({"rope_parameters": YARN, "rope_scaling": {"type": "default"}}, "'yarn' in rope_param"),
        (
            {"rope_parameters": {"rope_theta": 1e6}, "rope_scaling": YARN, "rope_theta": 1e4},
            "rope_theta is 1000000.0 in rope_parameters",
        ),
        ({"rope_scaling": {"factor": 2}}, "factor 2 is not implemented"),
        ({"rope_scaling": YARN | {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings is 'false'"),
    ],
)
def test_settings_that_would_be_lost_are_refused(changes, words):
    with pytest.raises(CheckpointError, match=words):
        config_with(**changes)


ODD = [10**400, -(10**400), 1e300, 3e38, 1e-320, 1e-37, math.inf, math.nan, -1, 0, 0.5, 1 << 24]
ODD += [1 + 1e-15, True, "1", [], [[]], {"a": 1}]


@pytest.mark.parametrize("family", ["llama3", "qwen2", "qwen3-moe", "granite-moe"])
@pytest.mark.filterwarnings("ignore:.*rope_theta .* is not applied")
def test_an_odd_value_in_the_config_is_accepted_or_named(family):
    config = recorded_model(family)[0]
    rope = config["rope_parameters"] | (YARN if family == "qwen2" else {})
    keys = [*config, "rope_theta", "rope_scaling", "auto_map", "layer_types", "head_dim"]
    inner = [*rope, "mscale", "beta_fast", "beta_slow", "attention_factor", "truncate"]
    changes = [(key, {key: value}) for key in keys for value in ODD]
    changes += [(key, {"rope_parameters": rope | {key: value}}) for key in inner for value in ODD]
    for key, change in changes:
        try:
            found, message = models.Config.from_json(config | change), None
        except CheckpointError as error:
            message = str(error)
        if message:
            assert any(word in message for word in (key, "head_dim", "the scaling")), message
        else:
            tables = decode.rope_tables(3, 32, theta=found.rope_theta, scaling=found.rope_scaling)
            assert np.isfinite(tables).all()

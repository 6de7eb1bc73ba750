"""What a model's weights and config.json may look like, and what is refused."""

import gc
import json
import math
import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice

import numpy as np
import pytest
from helpers import DATA, assert_same_bytes
from helpers.decode import recorded_model, tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

from metrale import checkpoints, decode, models, nvfp4
from metrale.checkpoints import CheckpointError
from metrale.checkpoints.layouts import LAYOUTS
from metrale.reference.floats import BF16, E4M3, F32

IDS = list(range(3, 20))
MIXTURES = {"qwen3-moe": "mlp", "granite-moe": "block_sparse_moe"}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}


def tensors_of(folder):
    return {name: np.array(tensor) for name, tensor in checkpoints.load(folder).items()}


def rewritten(folder, tensors):
    dense = {name: np.array(tensor, order="C") for name, tensor in tensors.items()}
    save_file(dense, folder / "model.safetensors")
    return folder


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


def counting_model(folder, last, size):
    """It follows each id with the next. After `last`, the logit of id 0 is 8 * size."""
    tensors = tensors_of(tiny(folder, "qwen3", eos_token_id=None))
    for name, tensor in tensors.items():
        tensor[...] = name.endswith("norm.weight")
    shape = tensors["lm_head.weight"].shape
    tensors["model.embed_tokens.weight"][...] = np.eye(*shape)
    tensors["lm_head.weight"][...] = np.eye(*shape, k=-1)
    tensors["lm_head.weight"][0, last] = size
    return rewritten(folder, tensors)


@pytest.mark.parametrize("size", [3e38, -3e38])
@pytest.mark.parametrize("last", [1, 2, 3, 9])  # from 3 on, a GPU is replaying its graph
@pytest.mark.parametrize("temperature", [0, 0.01])
def test_one_logit_that_overflows_is_an_error(device, tmp_path, size, last, temperature):
    model = models.load(counting_model(tmp_path, last, size), weights="bf16", device=device)
    words = f"position {last - 1} hold a NaN or an infinity"
    stream = model.stream([1], max_tokens=20, temperature=temperature)
    assert list(islice(stream, last - 1)) == list(range(2, last + 1))
    with pytest.raises(ValueError, match=words):
        next(stream)
    with pytest.raises(ValueError, match=words):
        model.logits(range(1, 12))
    assert model.generate([20], max_tokens=5) == [21, 22, 23, 24, 25]


@pytest.mark.parametrize("family", ["qwen3", "granite-moe"])
@pytest.mark.parametrize("kv", ["bf16", "4bit"])
@pytest.mark.parametrize("weights", ["bf16", "nvfp4"])
def test_activations_that_overflow_are_an_error(device, tmp_path, family, kv, weights):
    tensors = tensors_of(tiny(tmp_path, family))
    tensors["model.layers.0.post_attention_layernorm.weight"][...] = BF16.type(1e30)
    model = models.load(rewritten(tmp_path, tensors), weights=weights, kv=kv, device=device)
    for call in model.logits, partial(model.generate, max_tokens=5):
        with pytest.raises(ValueError, match="NaN or an infinity"):
            call(IDS)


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


def with_settings(folder, **given):
    (folder / "generation_config.json").write_text(json.dumps(given))
    return models.load(folder, weights="bf16", device="cpu")


def test_the_model_s_sampling_settings_are_used_or_named(tmp_path):
    folder, own = tiny(tmp_path, "qwen3"), {"temperature": 3.0, "top_k": 9, "top_p": 0.7}
    plain, common = models.load(folder, weights="bf16"), {"max_tokens": 16, "stop_ids": ()}
    greedy, sampled = plain.generate(IDS, **common), plain.generate(IDS, **common, **own)
    assert not with_settings(folder, **own).generation.sampling
    model = with_settings(folder, do_sample=True, **own)
    with pytest.warns(UserWarning, match=r"applied: temperature=3.0, top_k=9, top_p=0.7$"):
        assert model.generate(IDS, **common) == greedy != sampled
    with pytest.warns(UserWarning, match=r"applied: top_p=0.7$"):
        model.stream(IDS, **common, temperature=1, top_k=0)
    with warnings.catch_warnings(action="error"):
        assert model.generate(IDS, **common, temperature=0) == greedy
        assert model.generate(IDS, **common, **model.generation.sampling) == sampled


def test_generation_settings_that_are_not_applied_are_named(tmp_path):
    folder = tiny(tmp_path, "qwen3", suppress_tokens=[5])
    with pytest.warns(UserWarning, match=r"of config\.json .*suppress_tokens=\[5\]"):
        models.load(folder).stream(IDS, max_tokens=1)
    model = with_settings(folder, repetition_penalty=1.05, min_p=0.1, num_beams=1)
    with pytest.warns(UserWarning, match=r"applied: repetition_penalty=1.05, min_p=0.1$"):
        model.stream(IDS, max_tokens=1)
    with warnings.catch_warnings(action="error"):
        with_settings(folder, repetition_penalty=1.0, min_p=0, top_p=0).stream(IDS, max_tokens=1)


def test_a_bad_stop_id_is_named(tmp_path):
    with pytest.raises(CheckpointError, match=r"generation_config\.json: eos_token_id is"):
        with_settings(tiny(tmp_path, "qwen3"), eos_token_id=["2"])


def in_turn(model):
    return [model.generate(IDS, max_tokens=8, stop_ids=()) for _ in range(2)]


def interleaved(model):
    streams = [model.stream(IDS, max_tokens=8, stop_ids=()) for _ in range(3)]
    return [list(reply) for reply in zip(*zip(*streams, strict=True), strict=True)]


def abandoned(model):
    cycle = [model.stream(IDS, max_tokens=20, stop_ids=())]
    cycle.append(cycle)  # so that only the collector ends it
    return [
        list(islice(cycle[0], 8)),
        list(islice(model.stream(IDS, max_tokens=20, stop_ids=()), 8)),
    ]


def in_threads(model):
    """A new thread each time, and one at a time, so that the peak is fixed."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(interleaved, model).result()


@pytest.mark.gpu
@pytest.mark.parametrize("use", [in_turn, interleaved, abandoned, in_threads])
def test_the_gpu_s_pool_stays_flat(cp, tmp_path, use):
    model = models.load(tiny(tmp_path, "granite-moe"), device="cuda")
    expected, pool, sizes, others = in_turn(model)[0], cp.get_default_memory_pool(), [], []
    for _ in range(40):
        assert all(reply == expected for reply in use(model))
        others.append(cp.cuda.Stream())  # takes the address of any stream that was destroyed
        cp.cuda.runtime.deviceSynchronize()
        gc.collect()
        sizes.append(pool.total_bytes())
    # A graph's memory returns when the driver reports its end, so one round may come late.
    assert np.count_nonzero(np.diff(sizes[10:]) > 0) <= 2


@pytest.mark.gpu
def test_threads_generate_at_once_on_a_few_streams(tmp_path, monkeypatch):
    monkeypatch.setattr(models.steps, "_idle_streams", idle := {})
    model = models.load(tiny(tmp_path, "qwen3"), device="cuda")
    expected = in_turn(model)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(in_turn, [model] * 24)) == [expected] * 24
    assert 1 <= sum(map(len, idle.values())) <= 4

"""What `quantize` takes, what shares a global scale, and how it tells loaders what it left."""

import re
from fnmatch import fnmatchcase
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
from helpers import assert_same_bytes, gaussian, relative_error
from helpers.checkpoints import ATTENTION, MLP, WEIGHTS, save_model
from hypothesis import given
from hypothesis import strategies as st

from metrale import checkpoints

LAYER = "model.layers.0"
ATTENTION_WEIGHTS = {name: value for name, value in WEIGHTS.items() if ".mlp." not in name}
every_layout = pytest.mark.parametrize("layout", ["modelopt", "compressed-tensors"])


def quantized(tensors, config=(), **options):
    """What was written, and the new checkpoint, in which `inspect` finds nothing."""
    with TemporaryDirectory() as folder:
        source = save_model(Path(folder) / "source", tensors, **dict(config))
        written = checkpoints.quantize(source, Path(folder) / "new", **options)
        assert checkpoints.inspect(written.folder).findings == []
        assert checkpoints.compare(written.folder, source, tolerance=0.12)
        return written, checkpoints.load(written.folder)


def is_ignored(new, module):
    """By the strictest loader's rule: an entry must match the whole name."""
    entries = new.quantization["ignore"]
    if new.quantization["quant_method"] == "modelopt":
        return any(fnmatchcase(module, entry) for entry in entries)
    return any(re.match(e[3:], module) if e.startswith("re:") else e == module for e in entries)


def matrices(*modules, shape=(16, 32)):
    return {f"{m}.weight": gaussian(i, *shape, sigma=0.02 * 3**i) for i, m in enumerate(modules)}


@pytest.mark.parametrize(
    ("name", "weight", "reason"),
    [
        ("lm_head.weight", gaussian(0, 4, 32), "outside the numbered layers"),
        (f"{MLP}.gate.weight", gaussian(0, 4, 32), "routes"),
        (f"{MLP}.gate.wg.weight", gaussian(0, 4, 32), "routes"),
        (f"{MLP}.router.layer.weight", gaussian(0, 4, 32), "routes"),
        (f"{LAYER}.router.weight", gaussian(0, 64, 32), "routes"),
        (f"{MLP}.experts.gate_up_proj", gaussian(0, 2, 4, 32), "stack of experts"),
        (f"{MLP}.input_linear.weight", gaussian(0, 2, 4, 32), "stack of experts"),
        (f"{MLP}.A_log", gaussian(0, 4, 32), "not the weight of a linear layer"),
        (f"{ATTENTION}.q_norm.weight", gaussian(0, 4, 32), "not the weight of a linear layer"),
        (f"{ATTENTION}.relative_attention_bias.weight", gaussian(0, 4, 32), "not the weight"),
        (f"{ATTENTION}.kv_b_proj.weight", gaussian(0, 4, 32), "only as floats"),
        (f"{ATTENTION}.indexer.wk.weight", gaussian(0, 4, 32), "only as floats"),
        (f"{LAYER}.table.weight", gaussian(0, 40, 32), "a row for each token"),
        (f"{MLP}.down_proj.weight", gaussian(0, 32, 24), "a multiple of 16"),
        (f"{MLP}.down_proj.weight", np.ones((4, 32)), "float64"),
        ("visual.blocks.0.fc.weight", gaussian(0, 4, 32), "no part of the language model"),
        ("ear.blocks.0.fc.weight", gaussian(0, 999, 64), "no part of the language model"),
        ("model.mtp_layers.0.fc.weight", gaussian(0, 4, 32), "no part of the language model"),
        ("model.layers.1.eh_proj.weight", gaussian(0, 4, 32), "further tokens"),
    ],
)
def test_what_is_left_is_copied_and_reported(name, weight, reason):
    written, new = quantized(WEIGHTS | {name: weight})
    assert set(written.left) == {name, "model.embed_tokens.weight"}
    assert reason in written.left[name]
    assert_same_bytes(new[name], weight)
    assert (name.removesuffix(".weight") in new.quantization["ignore"]) == name.endswith(".weight")


unseen_names = st.from_regex(r"x[a-c_]{1,6}", fullmatch=True)


@given(st.lists(unseen_names, min_size=2, max_size=3, unique=True), unseen_names)
def test_siblings_of_any_name_share_a_global_scale_and_a_format(names, block):
    modules = [f"{LAYER}.{block}.{name}" for name in names]
    tensors = WEIGHTS | matrices(*modules)
    _, new = quantized(tensors)
    assert len({float(new.weight(module).global_scale) for module in modules}) == 1
    written, _ = quantized(tensors, ignore=modules[:1])
    assert {*modules}.isdisjoint(written.quantized)


@given(unseen_names, st.sampled_from(["", ".proj"]))
def test_a_router_of_any_name_is_left_and_the_shared_expert_is_not(name, inside):
    router, others = f"{MLP}.{name}{inside}", [f"{MLP}.experts.0.w1", f"{MLP}.shared_experts.fc"]
    written, new = quantized(matrices(router, *others))
    assert written.quantized == others
    assert is_ignored(new, router)


def test_a_router_apart_from_its_experts_is_told_by_its_rows():
    tensors = matrices(f"{LAYER}.chooser", f"{LAYER}.experts.0.w1", f"{ATTENTION}.k_proj")
    written, _ = quantized(tensors, {"text_config": {"num_experts": 16}})
    assert list(written.left) == [f"{LAYER}.chooser.weight"]


@pytest.mark.parametrize(
    ("pair", "config"), [(("gate", "up"), {}), (("g_proj", "q_proj"), {"num_experts": 16})]
)
def test_what_only_looks_like_a_router_keeps_its_siblings_format(pair, config):
    tensors = matrices(*(f"{LAYER}.block.{name}" for name in pair), f"{MLP}.down_proj")
    assert quantized(tensors, config)[0].quantized == [f"{MLP}.down_proj"]


def test_what_one_kernel_runs_keeps_one_format():
    experts = {
        f"layers.{layer}.experts.{index}.{part}.weight": gaussian(index, 4, 32)
        for layer in range(2)
        for index in range(2)
        for part in ("w1", "w2", "w3")
    }
    experts["layers.1.experts.0.w2.weight"] = gaussian(0, 4, 24)
    ignore = ["*.k_proj", f"{MLP}.*"]
    written, _ = quantized(WEIGHTS | experts, {"num_hidden_layers": 2}, ignore=ignore)
    first_layer = [name.removesuffix(".weight") for name in experts if "layers.0" in name]
    assert written.quantized == [*first_layer, f"{ATTENTION}.o_proj"]


@given(
    names=st.sampled_from(
        [
            ("mlp", "experts.gate_up_proj", "experts.down_proj"),
            ("block_sparse_moe", "input_linear.weight", "output_linear.weight"),
        ]
    ),
    hidden=st.sampled_from([32, 64]),
    width=st.sampled_from([16, 32, 64]),  # so that either stack may be square
    is_transposed=st.booleans(),
)
def test_stacked_experts_are_written_one_by_one(names, hidden, width, is_transposed):
    gate, up = gaussian(0, 2, 3, width, hidden, sigma=0.02)
    down, block = gaussian(1, 3, hidden, width, sigma=0.02), f"{LAYER}.{names[0]}"
    stacks = {f"{block}.{names[1]}": np.hstack([gate, up]), f"{block}.{names[2]}": down}
    if is_transposed:
        stacks = {name: stack.swapaxes(1, 2).copy() for name, stack in stacks.items()}
    written, new = quantized(stacks)
    assert (written.quantized_share, written.layout) == (1, "modelopt")
    for index in range(3):
        parts = [new.weight(f"{block}.experts.{index}.{p}_proj") for p in ("gate", "up", "down")]
        assert parts[0].global_scale == parts[1].global_scale
        for part, stack in zip(parts, (gate, up, down), strict=True):
            assert relative_error(part.dequantize(), stack[index]) < 0.1


def stacks_of(block):
    shapes = {"gate_up_proj": (2, 32, 64), "down_proj": (2, 32, 32)}
    return {f"{block}.experts.{name}": gaussian(0, *shape) for name, shape in shapes.items()}


@every_layout
@pytest.mark.parametrize(
    ("more", "config", "ignore"),
    [
        ({f"{MLP}.experts.gate_up_proj_bias": gaussian(0, 2, 64)}, {}, []),
        ({}, {"model_type": "gpt_oss"}, []),  # whose gates and ups are interleaved
        ({}, {}, ["*.experts.down_proj"]),
        ({}, {}, ["*.experts.1.up_proj"]),
    ],
)
def test_stacks_that_are_left_are_listed_as_loaders_ask(layout, more, config, ignore):
    stacks = stacks_of(MLP) | more
    _, new = quantized(ATTENTION_WEIGHTS | stacks, config, layout=layout, ignore=ignore)
    for name, stack in stacks.items():
        assert_same_bytes(new[name], stack)
    for experts in (f"{MLP}.experts", f"language_model.{LAYER}.moe.experts"):
        assert is_ignored(new, experts)
        assert is_ignored(new, f"{experts}.0.gate_proj")
    for other in (f"{MLP}.shared_experts.up_proj", "model.layers.10.mlp.experts"):
        assert not is_ignored(new, other)


@every_layout
def test_granite_s_stacks_are_listed_under_the_servers_name(layout):
    block = f"{LAYER}.block_sparse_moe"
    stacks = {f"{block}.{side}_linear.weight": gaussian(0, 2, 8, 8) for side in ("input", "output")}
    _, new = quantized(ATTENTION_WEIGHTS | stacks, {"num_local_experts": 2}, layout=layout)
    assert is_ignored(new, f"{block}.experts")


def test_experts_are_all_stacked_or_none():
    tensors = stacks_of(MLP) | stacks_of("model.layers.1.mlp")
    written, new = quantized(tensors, {"num_hidden_layers": 2}, ignore=[f"{MLP}.*"])
    assert len(written.quantized) == 6
    assert_same_bytes(
        new[f"{MLP}.experts.1.down_proj.weight"], tensors[f"{MLP}.experts.down_proj"][1].T
    )


def test_llama_4_gets_what_its_loaders_read():
    tensors, config = ATTENTION_WEIGHTS | stacks_of(MLP), {"model_type": "llama4_text"}
    written, new = quantized(tensors, config, ignore=["*.experts.*"])
    assert (written.quantized, written.warnings) == ([f"{ATTENTION}.o_proj"], [])
    assert f"{MLP}.experts.0.gate_proj.weight" in new
    assert "routing weights twice" in quantized(tensors, config)[0].warnings[0]


@every_layout
def test_what_is_left_is_listed_whatever_a_loader_puts_before_it(layout):
    text, config = "language_model.model.layers", {"text_config": {"num_hidden_layers": 1}}
    tensors = matrices(f"{text}.0.mlp.fc", f"{text}.0.mlp.router", f"{text}.1.fc", "eye.0.fc")
    written, new = quantized(
        tensors | {f"{text}.0.a.weight": gaussian(0, 64, 32)}, config, layout=layout
    )
    text = "model.language_model.layers"
    for module in (f"{text}.0.mlp.router", f"{text}.1.mtp_block.qkv", "model.eye.tower.0.fc"):
        assert is_ignored(new, module)
    assert len(written.quantized) == 2
    assert not any(is_ignored(new, module) for module in (f"{text}.0.mlp.fc", *written.quantized))


@every_layout
def test_a_tower_is_listed_whatever_a_loader_calls_it(layout):
    tower = matrices("vision_model.encoder.layers.0.attn.qkv", "mlp_AR.linear_1")
    written, new = quantized(WEIGHTS | tower, layout=layout)
    for module in "model.vision_tower.layers.0.attention.k_proj", "model.projector.linear_1":
        assert is_ignored(new, module)
    assert is_ignored(new, "model.connector.fc") or layout == "modelopt"
    assert not any(is_ignored(new, module) for module in written.quantized)


def test_a_family_whose_matrices_transformers_splits_gets_the_layout_that_it_refuses():
    config = {"model_type": "nomic_bert"}
    written, _ = quantized(WEIGHTS, config)
    assert (written.layout, written.warnings) == ("modelopt", [])
    written, _ = quantized(WEIGHTS, config, layout="compressed-tensors")
    assert "runs this family in this layout wrongly" in written.warnings[0]


def test_a_key_and_a_value_without_a_query_are_not_fused():
    mlp = matrices(f"{MLP}.key", shape=(64, 32)) | matrices(f"{MLP}.value", shape=(32, 64))
    mlp[f"{MLP}.value.weight"] *= 2
    _, new = quantized(mlp)
    assert new.weight(f"{MLP}.key").global_scale != new.weight(f"{MLP}.value").global_scale

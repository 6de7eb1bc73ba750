"""Whole models, against transformers and against the twin."""

import json

import numpy as np
import pytest
import tokenizers
from helpers import DATA, assert_same_bytes, relative_error
from helpers.decode import tiny
from typer.testing import CliRunner

from metrale import models, reference
from metrale.checkpoints import CheckpointError
from metrale.cli import app
from metrale.models import decoder

with np.load(DATA / "transformers_models.npz") as file:
    RECORDED = dict(file)
IDS = RECORDED["ids"]
FAMILIES = [name.removesuffix(".json") for name in RECORDED if name.endswith(".json")]
GREEDY = json.loads((DATA / "transformers_greedy.json").read_text())
BF16_ACTIVATIONS = 0.02


@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_gives_the_same_logits(device, tmp_path, family):
    model = models.load(tiny(tmp_path, family), weights="bf16", device=device)
    assert relative_error(model.logits(IDS), RECORDED[family]) < BF16_ACTIVATIONS


@pytest.mark.parametrize("vendor", ["modelopt", "compressed-tensors"])
def test_the_vendors_checkpoints_load_as_they_are(device, vendor):
    model = models.load(DATA / "checkpoints" / vendor, weights="bf16", device=device)
    with np.load(DATA / "checkpoints" / vendor / "expected.npz") as expected:
        error = relative_error(model.logits(expected["tokens"]), expected["logits_w4a16"])
    assert model.is_quantized
    assert error < BF16_ACTIVATIONS


@pytest.mark.parametrize("name", GREEDY)
def test_real_models_choose_as_transformers_does(device, request, name):
    if not request.config.getoption("--real-models"):
        pytest.skip("give --real-models, which downloads 3 GB")
    prompt, new, margins = (GREEDY[name][key] for key in ("prompt", "new", "margins"))
    logits = models.load(name, weights="bf16", device=device).logits(prompt + new[:-1])
    is_clear = np.array(margins) > 0.3
    assert is_clear.mean() > 0.5
    assert (logits[len(prompt) - 1 :].argmax(axis=1) == new)[is_clear].all()


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "kv"), [("llama3", "4bit"), ("granite-moe", "bf16")])
def test_the_gpu_gives_the_exact_twin_s_bytes(tmp_path, family, kv):
    folder, options = tiny(tmp_path, family), {"temperature": 2, "top_k": 9, "stop_ids": ()}
    on_gpu, twin = (models.load(folder, kv=kv, device=device) for device in ("cuda", "cpu"))
    with reference.arithmetic("exact"):
        assert_same_bytes(on_gpu.logits(IDS), twin.logits(IDS))
        new = twin.generate(IDS, max_tokens=20, **options)
    assert on_gpu.generate(IDS, max_tokens=20, **options) == new


def test_generating_follows_the_logits_and_stops(device, tmp_path, monkeypatch):
    monkeypatch.setattr(decoder, "CHUNK_TOKENS", 10)
    model = models.load(tiny(tmp_path, "qwen3"), weights="bf16", device=device)
    assert relative_error(model.logits(IDS), RECORDED["qwen3"]) < BF16_ACTIVATIONS
    new = model.generate(IDS, max_tokens=12, stop_ids=())
    logits = model.logits([*IDS, *new[:-1]])[len(IDS) - 1 :]
    assert (logits[np.arange(12), new] >= logits.max(axis=1) - 0.05).all()
    assert model.generate(IDS, max_tokens=12, stop_ids={new[6]}) == new[: new.index(new[6]) + 1]
    assert model.generate(IDS, max_tokens=0) == []


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "gemma"}, "model_type is 'gemma'"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"use_sliding_window": True, "max_window_layers": 1}, "use_sliding_window"),
        ({"layer_types": ["sliding_attention"]}, "sliding_attention"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "'dynamic'"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"num_hidden_layers": 1}, r"layers\.1.* is no part"),
        ({"num_hidden_layers": 3}, r"layers\.2.* is missing"),
        ({"num_key_value_heads": 2}, "k_proj has shape"),
        ({"is_causal": False}, "is_causal"),
        ({"head_dim": 16}, "head_dim is 16"),
        ({"tensors": {"model.layers.0.self_attn.q_proj.bias": [96]}}, "bias is no part"),
        ({"hidden_size": "64"}, "hidden_size"),
        ({"tensors": {"model.layers.0.self_attn.sinks": [2]}}, "sinks is no part"),
    ],
)
def test_what_is_not_implemented_is_refused(tmp_path, changes, words):
    with pytest.raises(CheckpointError, match=words):
        models.load(tiny(tmp_path, "qwen3", **changes))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3", {"tie_word_embeddings": True}),  # but the head is stored, and differs
        (
            "qwen3",
            {"use_sliding_window": True, "tensors": {"model.layers.0.self_attn.k_scale": [1]}},
        ),
        (
            "qwen2",
            {
                "rope_scaling": {"type": "yarn", "factor": 4, "finetuned": True},
                "rope_theta": 100,
                "original_max_position_embeddings": 16,
            },
        ),
    ],
)
def test_other_ways_to_describe_a_model(tmp_path, family, changes):
    model = models.load(tiny(tmp_path, family, **changes), weights="bf16")
    assert relative_error(model.logits(IDS), RECORDED[family]) < BF16_ACTIVATIONS


def test_bad_ids_are_refused(tmp_path):
    model = models.load(tiny(tmp_path, "qwen3"))
    for ids, words in [
        ([], "one or more"),
        ([0.5], "integers"),
        ([48], "48"),
        ([1] * 60, "64 pos"),
    ]:
        with pytest.raises(ValueError, match=words):
            model.stream(ids, max_tokens=5)


@pytest.fixture
def chat_model(tmp_path):
    """Its words are w0 to w45, a question mark, and one that would colour a terminal."""
    words = {f"w{i}": i for i in range(46)} | {"?": 46, "\x1b[31m": 47}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Split(" ", "removed")
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    template = "{{ bos_token }}{% for m in messages %} {{ m.content }}{% endfor %} w9"
    settings = {"chat_template": template, "bos_token": {"content": "w1", "single_word": True}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    return tiny(tmp_path, "qwen3", eos_token_id=None)


def test_a_chat_template_runs_in_a_sandbox(chat_model):
    messages = [{"role": "user", "content": "w5 {{7}}"}]
    assert models.Tokenizer(chat_model).chat(messages) == [1, 5, 46, 9]
    (chat_model / "chat_template.jinja").write_text("{{ messages.__class__.__name__ }}")
    with pytest.raises(CheckpointError, match="unsafe"):
        models.Tokenizer(chat_model).chat(messages)


def test_named_templates_and_special_tokens_in_their_own_file(chat_model):
    template = "{% if tools is none %}{% generation %}{{ eos_token }}{% endgeneration %}{% endif %}"
    named = [{"name": "tool_use", "template": "w7"}, {"name": "default", "template": template}]
    (chat_model / "tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    (chat_model / "special_tokens_map.json").write_text('{"eos_token": "w2"}', "utf-8-sig")
    tokenizer = models.Tokenizer(chat_model)
    assert tokenizer.chat([]) == [2]
    with pytest.raises(ValueError, match="not valid UTF-8"):
        tokenizer.encode("caf\udce9")


def test_the_generate_command(device, chat_model):
    command = ["generate", "w5", "--model", str(chat_model), "--device", device]
    command += ["--max-tokens", "60", "--temperature", "9", "--seed", "1"]
    report = json.loads(CliRunner().invoke(app, [*command, "--json"]).stdout)
    new = models.load(chat_model, device=device).generate(
        [1, 5, 9], max_tokens=60, temperature=9, seed=1
    )
    assert report["text"] == " " + models.Tokenizer(chat_model).decode(new)
    assert (report["prompt_tokens"], report["new_tokens"]) == (3, 60)
    assert "\x1b" in report["text"]
    assert CliRunner().invoke(app, command).stdout == report["text"].replace("\x1b", r"\x1b") + "\n"


def test_the_perplexity_command(chat_model):
    text, command = chat_model / "text", ["perplexity", "--model", str(chat_model), "--json"]
    text.write_text(" ".join(f"w{i}" for i in IDS % 46), "utf-8-sig")
    formats = json.loads(CliRunner().invoke(app, [*command, str(text)]).stdout)["formats"]
    logits = models.load(chat_model, weights="bf16").logits(IDS % 46)[:-1].astype(float)
    likelihoods = np.exp(logits[np.arange(23), IDS[1:] % 46]) / np.exp(logits).sum(axis=1)
    perplexity = np.prod(likelihoods) ** (-1 / 23)
    assert formats["bf16/bf16"] == {
        "perplexity": pytest.approx(perplexity, 0.01),
        "kl": 0,
        "same_best": 1,
    }
    assert formats["nvfp4/bf16"]["kl"] > 1e-3
    text.write_text("w1 w2", "utf-16")
    assert "not UTF-8" in str(CliRunner().invoke(app, [*command, str(text)]).exception)

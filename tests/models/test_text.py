"""Tokenizers, streamed text, and the commands that join them to a model."""

import json

import pytest
import tokenizers
from helpers.decode import tiny
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import decoders
from typer.testing import CliRunner

from metrale import checkpoints, models
from metrale.checkpoints import CheckpointError
from metrale.cli import app

LETTERS = "<>abcehi "
NEXT = len(LETTERS)


def with_tokenizer(folder, words=LETTERS, decoder=None, special=(), **files):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({w: i for i, w in enumerate(words)}, []))
    tokenizer.decoder = decoder or decoders.Fuse()
    tokenizer.add_special_tokens(list(special))
    tokenizer.save(str(folder / "tokenizer.json"))
    for name, value in files.items():
        (folder / f"{name}.json").write_text(json.dumps(value))
    return folder


def by_id(id_, content="<e>", **flags):
    return {"added_tokens_decoder": {str(id_): {"content": content, **flags}}}


@pytest.mark.parametrize(
    ("files", "id_", "text"),
    [
        ({"tokenizer_config": by_id(NEXT, special=True)}, NEXT, "hi"),
        ({"tokenizer_config": by_id(NEXT, special=False)}, NEXT, "h<e>i"),
        ({"tokenizer_config": by_id(40, special=True)}, 40, "hi"),
        ({"tokenizer_config": by_id(NEXT, special=False) | {"pad_token": "<e>"}}, NEXT, "hi"),
        ({"tokenizer_config": {"eos_token": "<e>", "bos_token": "<b>"}}, NEXT + 1, "hi"),
        ({"tokenizer_config": {"additional_special_tokens": ["<e>"]}}, NEXT, "hi"),
        ({"tokenizer_config": {"extra_special_tokens": {"image_token": "<e>"}}}, NEXT, "hi"),
        ({"tokenizer_config": {"model_specific_special_tokens": {"a_token": "<e>"}}}, NEXT, "hi"),
        ({"added_tokens": {"<e>": NEXT + 1, "<b>": NEXT}}, NEXT + 1, "h<e>i"),
        ({"special_tokens_map": {"pad_token": {"content": "<e>"}}}, NEXT, "hi"),
        ({"special_tokens_map": {"eos_token": "<e>"}, "added_tokens": {"<e>": 12}}, 12, "hi"),
        ({"tokenizer_config": by_id(12, special=True), "added_tokens": {"<e>": 10}}, 12, "hi"),
    ],
)
def test_a_token_that_tokenizer_json_lacks_stays_whole(tmp_path, files, id_, text):
    tokenizer = models.Tokenizer(with_tokenizer(tmp_path, **files))
    for file in tmp_path.iterdir():
        file.write_text("")
    assert tokenizer.encode("h<e>i") == [6, id_, 7]
    assert tokenizer.decode([6, id_, 7]) == text


def test_a_declared_token_keeps_its_flags(tmp_path):
    folder = with_tokenizer(tmp_path, special=["<e>"], tokenizer_config=by_id(NEXT, lstrip=True))
    assert models.Tokenizer(folder).encode("h <e> i") == [6, NEXT, 8, 7]


@pytest.mark.parametrize("id_", [3, 10**8])
def test_a_token_whose_id_is_not_free_is_refused_where_it_is_used(tmp_path, id_):
    tokenizer = models.Tokenizer(with_tokenizer(tmp_path, tokenizer_config=by_id(id_)))
    assert tokenizer.encode("hi") == [6, 7]
    with pytest.raises(CheckpointError, match=f"tokenizer_config.json gives <e> the id {id_}"):
        tokenizer.encode("h<e>")


@pytest.mark.parametrize(
    "given", [by_id(-1), by_id(10**400), by_id(9, 5), by_id(9, "\ud800"), {"eos_token": {"a": 1}}]
)
def test_a_malformed_token_is_named(tmp_path, given):
    with pytest.raises(CheckpointError, match=r"tokenizer_config\.json: .* is no "):
        models.Tokenizer(with_tokenizer(tmp_path, tokenizer_config=given))


def test_a_bos_that_only_the_settings_ask_for_is_named(tmp_path):
    folder = with_tokenizer(tmp_path, tokenizer_config={"bos_token": "<b>", "add_bos_token": True})
    with pytest.warns(UserWarning, match="add_bos_token"):
        assert models.Tokenizer(folder).encode("hi") == [6, 7]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("is_added", [False, True])
def test_a_prefix_space_that_the_files_disagree_on_is_named(tmp_path, is_added):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "Ġ": 1}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=is_added)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (file := tmp_path / "tokenizer_config.json").write_text(
        json.dumps({"add_prefix_space": is_added})
    )
    assert models.Tokenizer(tmp_path).encode("a") == [1] * is_added + [0]
    file.write_text(json.dumps({"add_prefix_space": not is_added}))
    with pytest.warns(UserWarning, match="add_prefix_space"):
        models.Tokenizer(tmp_path)


def test_a_processor_s_chat_template_is_found(tmp_path):
    folder = with_tokenizer(tmp_path, chat_template={"chat_template": "hi"})
    assert models.Tokenizer(folder).chat([]) == [6, 7]
    (folder / "chat_template.jinja").write_text("{{ 1 // 0 }}")
    with pytest.raises(CheckpointError, match="chat template failed"):
        models.Tokenizer(folder).chat([])


SPACED = ["<s>", "▁", "a", "▁a", "▁▁", "a▁b", "é", "\N{REPLACEMENT CHARACTER}"]
BYTES = [f"<0x{byte:02X}>" for byte in "\n é😀".encode()]
FALLBACK = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
STYLES = {
    "byte fallback": (SPACED + BYTES, decoders.Sequence([*FALLBACK, decoders.Strip(" ", 1, 0)])),
    "metaspace": (SPACED, decoders.Metaspace()),
    # é is Ã©, and 😀 is ðŁĺĢ.
    "byte level": (["<s>", "Ġ", "a", "Ġa", "Ã", "©", "©Ã", "aðŁ", "ĺ", "Ģ"], decoders.ByteLevel()),
    "word pieces": (["<s>", "a", "##a", ".", "'s"], decoders.WordPiece()),
}
some_ids = st.lists(st.integers(0, 16), max_size=12)


@pytest.mark.parametrize("style", STYLES)
@settings(max_examples=150)
@given(prompt=some_ids, new=some_ids)
@example(prompt=[3], new=[0, 3, 8, 12, 13, 3])  # a newline, then half a character
@example(prompt=[0], new=[1, 1, 3, 12, 13, 0, 14, 15])  # a special token inside a character
def test_pieces_join_to_what_the_ids_add(tmp_path, style, prompt, new):
    tokenizer = models.Tokenizer(with_tokenizer(tmp_path, *STYLES[style], special=["<s>"]))
    if tokenizer.decode(prompt).endswith("\N{REPLACEMENT CHARACTER}"):
        prompt = [*prompt, 2]  # as text does, it ends with a whole character
    before, whole = tokenizer.decode(prompt), tokenizer.decode(prompt + new)
    pieces = list(tokenizer.pieces(iter(new), prompt=prompt))
    assert "".join(pieces) == whole[len(before) :]
    assert len(pieces) == len(new)


def test_a_piece_comes_as_soon_as_it_is_certain(tmp_path):
    tokenizer = models.Tokenizer(with_tokenizer(tmp_path, *STYLES["byte level"]))
    ids = iter([5, 3, 4, 5, 2])
    pieces = tokenizer.pieces(ids, prompt=[2, 4])  # which ends inside a character
    assert [next(pieces) for _ in range(4)] == ["é", " a", "", "é"]
    assert list(ids) == [2]


WORDS = [*LETTERS, *(chr(0x3B1 + index) for index in range(48 - NEXT))]


@pytest.fixture
def folder(tmp_path):
    """A model of 64 positions, with a token for each letter."""
    return with_tokenizer(tiny(tmp_path, "qwen3", eos_token_id=None), WORDS)


def run(folder, *arguments):
    return CliRunner().invoke(app, [*map(str, arguments), "--model", str(folder), "--json"])


@pytest.mark.parametrize("file", ["tokenizer_config", "special_tokens_map"])
def test_the_tokenizer_s_eos_token_stops_a_reply(device, folder, file):
    options = {"max_tokens": 9, "temperature": 9}
    new = models.load(folder, device=device).generate([6, 7], **options)
    end = next(index for index in range(3, 8) if new[index] not in (6, 7, *new[:index]))
    (folder / f"{file}.json").write_text(json.dumps({"eos_token": WORDS[new[end]]}))
    assert models.load(folder, device=device).generate([6, 7], **options) == new[: end + 1]
    done = run(folder, "generate", "hi", "--max-tokens", 9, "--temperature", 9, "--device", device)
    assert json.loads(done.stdout)["text"] == "".join(WORDS[id_] for id_ in new[:end])
    assert not json.loads(done.stdout)["truncated"]


def test_an_eos_token_s_id_needs_no_tokenizer_json(tmp_path):
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(by_id(7) | {"eos_token": "<e>"}))
    assert models.load(tiny(tmp_path, "qwen3", eos_token_id=[2, 3])).stop_ids == {2, 3, 7}


def test_offline_a_model_loads_without_its_tokenizer(tmp_path, monkeypatch):
    def cached(_, allow_patterns):
        if "tokenizer.json" in allow_patterns:
            raise OSError("tokenizer.json is not in the cache")
        return str(tmp_path)

    tiny(tmp_path, "qwen3", eos_token_id=2)
    monkeypatch.setattr("huggingface_hub.snapshot_download", cached)
    with pytest.warns(UserWarning, match="eos_token may not stop a reply"):
        assert models.load("someone/model").stop_ids == {2}


def test_the_command_names_what_it_does_not_use(folder):
    (folder / "generation_config.json").write_text('{"repetition_penalty": 1.1}')
    done = run(folder, "generate", "hi", "--max-tokens", 1)
    assert "no default chat template" in done.stderr
    assert "warning: these settings of generation_config.json are not applied" in done.stderr
    assert json.loads(done.stdout).items() >= {"chat": False, "truncated": True}.items()
    assert "template" not in run(folder, "generate", "hi", "--max-tokens", 1, "--no-chat").stderr


def test_too_many_tokens_are_refused_before_any_work(folder, monkeypatch):
    (text := folder / "text").write_text("hi " * 100_000)
    sizes, encode = [], models.Tokenizer.encode
    monkeypatch.setattr(
        models.Tokenizer, "encode", lambda self, text: sizes.append(len(text)) or encode(self, text)
    )
    monkeypatch.delattr(checkpoints, "load")
    assert "64 positions" in str(run(folder, "generate", "hi", "--max-tokens", 10**6).exception)
    assert "64 positions" in str(run(folder, "perplexity", text, "--tokens", 500_000).exception)
    assert sum(sizes) < 2000


def test_perplexity_takes_the_tokens_that_the_file_has(folder):
    (text := folder / "text").write_text(("h" + "?" * 500) * 65)  # "?" gives no token
    for tokens, expected in (500_000, 65), (40, 40):
        done = run(folder, "perplexity", text, "--tokens", tokens, "--format", "bf16/bf16")
        assert json.loads(done.stdout)["tokens"] == expected


def test_the_commands_fail_on_logits_that_are_not_finite(tmp_path):
    folder = with_tokenizer(tiny(tmp_path, "granite-moe", residual_multiplier=3e38), WORDS)
    (text := folder / "text").write_text("hi abc")
    for command in ["generate", "hi", "--max-tokens", 4], ["perplexity", text]:
        assert "NaN or an infinity" in str(run(folder, *command).exception)

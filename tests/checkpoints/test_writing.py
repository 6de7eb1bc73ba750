"""The folder that `quantize` writes, and what it must leave alone."""

import json
import os
import signal
import subprocess
import sys
from fnmatch import fnmatchcase

import huggingface_hub
import pytest
from helpers import gaussian, with_peak
from helpers.checkpoints import contents, save_model

from metrale import checkpoints
from metrale.checkpoints import quantize


@pytest.fixture
def source(tmp_path):
    return save_model(tmp_path / "source")


def test_shards_are_bounded_listed_and_hold_the_same(source, tmp_path):
    whole, cut = (
        quantize(source, tmp_path / "a"),
        quantize(source, tmp_path / "b", shard_bytes=3000),
    )
    assert whole.files == ["config.json", "model.safetensors", "vocab.json"]
    index = json.loads((cut.folder / "model.safetensors.index.json").read_text())
    shards = {file.name: checkpoints.load(file) for file in cut.folder.glob("*.safetensors")}
    sizes = [sum(map(shard.nbytes_of, shard)) for shard in shards.values()]
    assert sorted(shards) == [f"model-0000{i}-of-00003.safetensors" for i in (1, 2, 3)]
    assert max(sizes) <= 3000
    assert index["metadata"]["total_size"] == sum(sizes)
    assert index["weight_map"] == {name: file for file, shard in shards.items() for name in shard}
    assert checkpoints.compare(cut.folder, whole.folder).equal


def test_memory_is_bounded_by_a_shard(tmp_path):
    tensors = dict.fromkeys((f"layers.{i}.fc.weight" for i in range(200)), gaussian(0, 64, 512))
    source = save_model(tmp_path / "source", tensors, num_hidden_layers=200)
    written, peak = with_peak(
        lambda: quantize(source, tmp_path / "new", recipe="modelopt", shard_bytes=200_000)
    )
    assert peak < written.nbytes / 2


def test_auxiliary_files_are_carried_over_and_not_run(source, tmp_path):
    kept = {
        "tokenizer.json": b"{}",
        "tokenizer.model": b"\r\n\xff",
        "generation_config.json": b"{}",
        "LICENSE": b"terms",
        "modeling_own.py": b"raise SystemExit",
        "additional_chat_templates/tools.jinja": b"{{ tools }}",
    }
    dropped = ["pytorch_model.bin", "pytorch_model.bin.index.json", "README.md", ".secret.json"]
    dropped.append("params.json")  # which would send vLLM looking for Mistral's own weights
    (source / "vocab.json").unlink()
    for name, data in (kept | dict.fromkeys(dropped, b"")).items():
        blob = tmp_path / name.replace("/", "-")  # as in the hub's cache
        blob.write_bytes(data)
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).symlink_to(blob)
    folder = quantize(source, tmp_path / "deep" / "new").folder
    found = contents(folder)
    assert found.keys() - kept.keys() == {"config.json", "model.safetensors"}
    assert kept.items() <= found.items()
    assert not any(path.is_symlink() for path in folder.rglob("*"))
    assert (folder / "model.safetensors").stat().st_mode == (folder / "LICENSE").stat().st_mode
    assert folder.stat().st_mode == source.stat().st_mode


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them_give_the_same_model(source, tmp_path, encoding):
    (source / "tokenizer_config.json").write_text('{\n"bos_token": "é"\n}', "utf-8")
    (source / "tokenizer.model").write_bytes(b"\xff")
    clean = quantize(source, tmp_path / "clean")
    for file in list(source.iterdir()):
        if file.suffix == ".json":
            file.write_text(file.read_text("utf-8"), encoding, newline="\r\n")
        file.rename(source / file.name.title())
    assert contents(quantize(source, tmp_path / "new").folder) == contents(clean.folder)


class Hub:
    """Has one model. Offline, it refuses if a wanted file is not cached, as the real one does."""

    def __init__(self, source, snapshot):
        self.source, self.snapshot, self.is_offline = source, snapshot, False

    def download(self, _, allow_patterns):
        for name, data in contents(self.source).items():
            is_wanted = any(fnmatchcase(name, pattern) for pattern in allow_patterns)
            if is_wanted and not (self.snapshot / name).exists():
                if self.is_offline:
                    raise OSError(f"{name} is not in the cache")
                (self.snapshot / name).write_bytes(data)
        return str(self.snapshot)


@pytest.fixture
def hub(source, tmp_path, monkeypatch):
    hub = Hub(source, tmp_path / "models--someone--model" / "snapshots" / "main")
    hub.snapshot.mkdir(parents=True)
    (source / "vocab.json").unlink()
    for name in ("tokenizer.json", "LICENSE", "pytorch_model.bin"):
        (source / name).write_text("{}")
    monkeypatch.setattr(huggingface_hub, "snapshot_download", hub.download)
    monkeypatch.chdir(tmp_path)
    return hub


def test_a_hub_model_is_fetched_with_its_tokenizer(hub):
    for target in (hub.snapshot / "new", hub.snapshot.parent / "new"):
        with pytest.raises(ValueError, match="choose a folder elsewhere"):
            quantize("someone/model", target)
    assert os.listdir(hub.snapshot) == ["config.json"]
    written = quantize("someone/model", "someone/model/nvfp4")
    assert written.files == ["LICENSE", "config.json", "model.safetensors", "tokenizer.json"]
    assert written.warnings == []
    assert not (hub.snapshot / "pytorch_model.bin").exists()


def test_offline_the_files_that_generate_fetched_are_enough(hub):
    hub.download("", ["config.json", "model.safetensors", "tokenizer.json"])
    hub.is_offline = True
    written = quantize("someone/model", "new")
    assert written.files == ["config.json", "model.safetensors", "tokenizer.json"]
    assert "only the cached files" in written.warnings[0]


def test_offline_a_tokenizer_that_was_never_fetched_is_an_error(hub):
    hub.download("", ["config.json", "model.safetensors"])
    hub.is_offline = True
    with pytest.raises(ValueError, match="the tokenizer of someone/model is not in the cache"):
        quantize("someone/model", "new")
    assert not os.path.exists("new")


def test_a_model_without_a_tokenizer_is_not_written_in_silence(source, tmp_path):
    (source / "vocab.json").rename(source / "tokenizer_config.json")
    (warning,) = quantize(source, tmp_path / "new").warnings
    assert "no tokenizer was found" in warning


@pytest.mark.parametrize(
    ("target", "words"),
    [
        *((name, "is the source") for name in ("source", "source/a/b", "link", "link/a")),
        ("empty/../source", "is the source"),
        *((name, "exists") for name in (".", "empty", "file", "dangling", "absent/../file")),
    ],
)
def test_nothing_is_written_over(source, tmp_path, target, words):
    (tmp_path / "empty").mkdir()
    (tmp_path / "file").write_text("mine")
    (tmp_path / "link").symlink_to(source)
    (tmp_path / "dangling").symlink_to(tmp_path / "nowhere")
    before = contents(tmp_path), sorted(tmp_path.rglob("*"))
    for given_source in (source, tmp_path / "link"):
        with pytest.raises((ValueError, FileExistsError), match=words):
            quantize(given_source, tmp_path / target)
    assert (contents(tmp_path), sorted(tmp_path.rglob("*"))) == before


def test_a_target_that_appears_meanwhile_is_kept(source, tmp_path):
    with pytest.raises(OSError, match=r"cannot write .*new"):
        quantize(source, tmp_path / "new", progress=lambda *_: save_model(tmp_path / "new"))
    assert contents(tmp_path / "new") == contents(source)
    assert sorted(os.listdir(tmp_path)) == ["new", "source"]


STOPPED_RUN = """
import os, resource, signal, sys
from metrale import checkpoints, cli
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would ignore it
real, how = checkpoints.quantize, sys.argv.pop()
def stop(done, total):
    if done == total - 1 and how == "full":
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
    elif done == total - 1:
        os.kill(os.getpid(), signal.Signals[how])
checkpoints.quantize = lambda *a, **k: real(*a, **k | {"progress": stop, "shard_bytes": 1})
cli.main()
"""


@pytest.mark.parametrize(
    ("how", "status"),
    [("SIGINT", 130), ("SIGTERM", 143), ("SIGKILL", -signal.SIGKILL), ("full", 2)],
)
def test_a_stopped_run_leaves_no_model(source, tmp_path, how, status):
    before = contents(source)
    arguments = ["quantize", source, tmp_path / "new", "--device", "cpu", how]
    run = subprocess.run([sys.executable, "-c", STOPPED_RUN, *arguments], capture_output=True)
    assert run.returncode == status, run.stderr
    assert list(tmp_path.rglob("config.json")) == [source / "config.json"]
    assert how == "SIGKILL" or os.listdir(tmp_path) == ["source"]
    assert contents(source) == before
    assert quantize(source, tmp_path / "new").quantized

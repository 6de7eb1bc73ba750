import hashlib
import json
import mmap
import os
import shutil
import struct

import huggingface_hub
import numpy as np
import pytest
from helpers import DATA, assert_same_bytes, gaussian
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file

from metrale import checkpoints, turboquant
from metrale.checkpoints import CheckpointError
from metrale.reference.floats import BF16, E4M3, F16, F32

TENSORS = {
    "a.weight": gaussian(0, 4, 32),
    "b.weight": gaussian(1, 3, 16, dtype=F16),
    "scalar": np.array(2.5, F32),
    "nothing": np.zeros((0, 3), np.int64),
}
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
INDEX = "model.safetensors.index.json"


@pytest.fixture
def sharded(tmp_path):
    shard_of = {name: SHARDS[index % 2] for index, name in enumerate(TENSORS)}
    for shard in SHARDS:
        save_file({n: t for n, t in TENSORS.items() if shard_of[n] == shard}, tmp_path / shard)
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": shard_of}, indent=1))
    (tmp_path / "config.json").write_text(json.dumps({"name": "café"}, indent=1))
    return tmp_path


def assert_holds_the_tensors(checkpoint):
    assert set(checkpoint) == set(TENSORS)
    for name, tensor in TENSORS.items():
        assert_same_bytes(checkpoint[name], tensor)


def test_one_file_or_its_folder(tmp_path):
    save_file(TENSORS, tmp_path / "Weights.SafeTensors")
    assert_holds_the_tensors(checkpoints.load(tmp_path / "Weights.SafeTensors"))
    assert_holds_the_tensors(checkpoints.load(str(tmp_path)))


def test_shards_with_and_without_an_index(sharded):
    assert_holds_the_tensors(checkpoints.load(sharded))
    (sharded / INDEX).unlink()
    assert_holds_the_tensors(checkpoints.load(sharded))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(sharded, encoding):
    for file in sharded.glob("*.json"):
        file.write_text(file.read_text(), encoding=encoding, newline="\r\n")
    checkpoint = checkpoints.load(sharded)
    assert_holds_the_tensors(checkpoint)
    assert checkpoint.config == {"name": "café"}


def test_tensors_are_mapped_and_read_only(sharded):
    owner = tensor = checkpoints.load(sharded)["a.weight"]
    while isinstance(owner, np.ndarray):
        owner = owner.base
    assert isinstance(owner, mmap.mmap)
    assert not tensor.flags.writeable


@pytest.fixture(params=["folder", "hub"])
def source_of(request, monkeypatch, tmp_path_factory):
    """A folder itself, or its name on a mock hub, which hands over only what it is asked for."""
    snapshot = tmp_path_factory.mktemp("hub") / "snapshot"

    def publish(folder):
        def download(_, allow_patterns):
            for file in (file for pattern in allow_patterns for file in folder.glob(pattern)):
                snapshot.mkdir(exist_ok=True)
                if not (snapshot / file.name).exists():
                    shutil.copy(file, snapshot)
            return str(snapshot)

        monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
        monkeypatch.setattr(huggingface_hub, "file_exists", lambda _, n: (folder / n).exists())
        return "someone/model" if request.param == "hub" else folder

    publish.snapshot = snapshot
    return publish


def test_only_the_listed_shards_are_used(sharded, source_of):
    save_file({"other": TENSORS["scalar"]}, sharded / "consolidated.safetensors")
    (sharded / "config.json").unlink()
    assert_holds_the_tensors(checkpoints.load(source_of(sharded)))
    assert not (source_of.snapshot / "consolidated.safetensors").exists()
    with pytest.raises(CheckpointError, match="does not exist"):
        checkpoints.load("./someone/model")


@pytest.mark.parametrize("has_shards", [True, False])
def test_a_single_file_beats_an_old_index(sharded, source_of, has_shards):
    save_file({"new": TENSORS["scalar"]}, sharded / "model.safetensors")
    if not has_shards:
        (sharded / SHARDS[0]).unlink()
    assert list(checkpoints.load(source_of(sharded))) == ["new"]
    assert not (source_of.snapshot / SHARDS[1]).exists()


@pytest.mark.parametrize("chosen", ["tuned.safetensors", "tuned.safetensors.index.json"])
def test_the_config_may_choose_the_weights(sharded, source_of, chosen):
    save_file({"old": TENSORS["scalar"]}, sharded / "model.safetensors")
    save_file(TENSORS, sharded / "tuned.safetensors")
    (sharded / INDEX).rename(sharded / "tuned.safetensors.index.json")
    (sharded / "config.json").write_text(json.dumps({"transformers_weights": chosen}))
    checkpoint = checkpoints.load(source_of(sharded))
    assert_holds_the_tensors(checkpoint)
    assert checkpoint.config == {}


@pytest.mark.parametrize("chosen", ["../model.safetensors", "/model.safetensors", 5])
def test_chosen_weights_must_be_in_the_folder(sharded, chosen):
    (sharded / "config.json").write_text(json.dumps({"transformers_weights": chosen}))
    with pytest.raises(CheckpointError, match="transformers_weights"):
        checkpoints.load(sharded)


@pytest.mark.parametrize("reader", ["load", "inspect", "compare", "quantize"])
def test_an_adapter_is_never_dropped(sharded, source_of, tmp_path_factory, reader):
    (sharded / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    source, target = source_of(sharded), tmp_path_factory.mktemp("out") / "new"
    others = {"compare": [source], "quantize": [target]}.get(reader, [])
    with pytest.raises(CheckpointError, match=r"adapter_config\.json describes an adapter"):
        getattr(checkpoints, reader)(source, *others)


@pytest.mark.parametrize(
    "name", ["pytorch_model.bin", "pytorch_model.bin.index.json", "adapter_model.safetensors"]
)
def test_unlisted_files_beside_other_weights_are_refused(sharded, source_of, name):
    (sharded / INDEX).unlink()
    save_file({"other": TENSORS["scalar"]}, sharded / name)
    with pytest.raises(CheckpointError, match=name):
        checkpoints.load(source_of(sharded))


def test_shards_must_agree_on_a_tensor_that_both_hold(sharded):
    save_file(TENSORS, sharded / SHARDS[1])
    assert_holds_the_tensors(checkpoints.load(sharded))
    save_file(TENSORS | {"a.weight": gaussian(9, 4, 32)}, sharded / SHARDS[1])
    with pytest.raises(CheckpointError, match=rf"a\.weight differs between .*{SHARDS[1]}"):
        checkpoints.load(sharded)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_broken_link_is_not_passed_over(sharded, name):
    (sharded / name).unlink(missing_ok=True)
    (sharded / name).symlink_to("gone")
    with pytest.raises(CheckpointError, match=f"{name} is missing"):
        checkpoints.load(sharded)


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [
        *((E4M3, n) for n in ("m.scale", "m.weight_scale_inv", "m_scale", "scales.m", "m.alpha")),
        (np.int8, "m.SCB"),
        (np.uint8, "m.weight.absmax"),
        (np.int32, "m.scales"),
        *((BF16, n) for n in ("m.scale", "m.scale_weight", "m_scale", "m.pre_quant_scale")),
        (BF16, "m.row_scale"),
    ],
)
def test_codes_are_never_taken_for_weights(tmp_path, dtype, scale):
    tensors = {"m.weight": np.ones((16, 16), dtype), scale: np.full(1, 0.5, F32)}
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(checkpoints.OtherFormatError, match=r"model\.safetensors"):
        checkpoints.load(tmp_path).weight("m")


def test_a_weight_s_scale_is_told_from_a_parameter_of_the_model(tmp_path):
    def beside(weight, field):
        tensors = {"m.weight": weight, f"m.{field}": np.full(1, 0.5, F32)}
        save_file(tensors, tmp_path / "model.safetensors")
        return checkpoints.load(tmp_path).weight("m")

    weight = gaussian(0, 16, 16)
    for field in "logit_scale", "global_scale":
        assert_same_bytes(beside(weight, field), weight)
        assert checkpoints.inspect(tmp_path).findings == []
        with pytest.raises(checkpoints.OtherFormatError, match=field):
            beside(weight.astype(E4M3).astype(BF16), field)
    for field in "scale", "w_scales", "scale_weight", "pre_quant_scale":
        with pytest.raises(checkpoints.OtherFormatError, match=field):
            beside(weight, field)


def test_a_lora_matrix_inside_a_module_is_refused(tmp_path):
    tensors = {"m.weight": gaussian(0, 4, 16), "m.lora_A.weight": gaussian(1, 2, 16)}
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match=r"m\.lora_A\.weight .* not applied"):
        checkpoints.load(tmp_path).weight("m")


@pytest.mark.parametrize("module", ["model.norm", "model.layers.0.mlp.up_proj"])
def test_a_weight_outlives_its_file(tmp_path, module):
    source = DATA / "checkpoints" / "modelopt" / "model.safetensors"
    file = shutil.copyfile(source, tmp_path / source.name)
    weight = checkpoints.load(file).weight(module)
    file.write_bytes(bytes(file.stat().st_size))
    assert_same_bytes(weight, checkpoints.load(source).weight(module))


@pytest.mark.parametrize("has_index", [True, False])
@pytest.mark.parametrize("shard", SHARDS)
def test_a_missing_shard_is_named(sharded, has_index, shard):
    (sharded / shard).unlink()
    if not has_index:
        (sharded / INDEX).unlink()
    with pytest.raises(CheckpointError, match=f"{shard} is missing"):
        checkpoints.load(sharded)


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ('{"weight_map": {"a.weight": "../other.safetensors"}}', "outside its folder"),
        (json.dumps({"weight_map": {"absent": SHARDS[0]}}), "lacks absent"),
        ("{}", "no weight_map"),
        ("[]", "no JSON object"),
        ("{", "cannot be read as JSON"),
    ],
)
def test_a_bad_index_is_refused(sharded, index, message):
    (sharded / INDEX).write_text(index)
    with pytest.raises(CheckpointError, match=message):
        checkpoints.load(sharded)


@given(share=st.floats(0, 0.999))
def test_a_truncated_file_is_refused(sharded, share):
    whole = (sharded / SHARDS[0]).read_bytes()
    (sharded / "cut").write_bytes(whole[: int(share * len(whole))])
    with pytest.raises(CheckpointError, match="cut is not a whole"):
        checkpoints.load(sharded / "cut")


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"dtype": "U8", "shape": [1 << 40], "data_offsets": [0, 1 << 40]}, "is not a whole"),
        ({"dtype": "U8", "shape": [1 << 62, 1 << 62], "data_offsets": [0, 4]}, "is not a whole"),
        ({"dtype": "U8", "shape": [4] + [1] * 70, "data_offsets": [0, 4]}, "NumPy cannot hold"),
        ({"dtype": "F4", "shape": [8], "data_offsets": [0, 4]}, "has dtype F4"),
        ({"dtype": {"U8": None}, "shape": [4], "data_offsets": [0, 4]}, "malformed entry for a"),
        (["U8", [4], [0, 4]], "malformed entry for a"),
    ],
)
def test_a_lying_header_is_refused(tmp_path, entry, message):
    header = json.dumps({"a": entry}).encode()
    (tmp_path / "lie").write_bytes(struct.pack("<Q", len(header)) + header + bytes(4))
    with pytest.raises(CheckpointError, match=f"lie .*{message}"):
        checkpoints.load(tmp_path / "lie")["a"]


@pytest.mark.parametrize("name", ["config.json", INDEX, SHARDS[0]])
def test_a_pipe_is_refused_and_not_waited_for(sharded, name):
    (sharded / name).unlink()
    os.mkfifo(sharded / name)
    with pytest.raises(CheckpointError, match=f"{name} is not a regular file"):
        checkpoints.load(sharded)
    with pytest.raises(OSError, match=f"{name} is not a regular file"):
        turboquant.Cache.load(sharded / name)


def test_names_in_another_letter_case(sharded):
    for file in list(sharded.iterdir()):
        file.rename(sharded / file.name.upper())
    assert checkpoints.load(sharded).config == {"name": "café"}
    assert_holds_the_tensors(checkpoints.load(sharded))
    (sharded / INDEX.upper()).unlink()
    assert_holds_the_tensors(checkpoints.load(sharded))


def test_a_tensor_that_the_index_forgets_is_kept(sharded):
    (sharded / INDEX).write_text(
        json.dumps({"weight_map": dict(zip(TENSORS, SHARDS, strict=False))})
    )
    assert_holds_the_tensors(checkpoints.load(sharded))


def test_arrays_outlive_the_dropping_of_their_pages(sharded, monkeypatch):
    monkeypatch.setattr(checkpoints.checkpoint, "_RESIDENT_BYTES", 0)
    assert_holds_the_tensors(dict(checkpoints.load(sharded)))


def test_a_folder_without_tensors_is_refused(tmp_path):
    (tmp_path / "pytorch_model.bin").write_bytes(b"never opened")
    with pytest.raises(CheckpointError, match=r"no \.safetensors"):
        checkpoints.load(tmp_path)


def test_a_tensor_in_two_files_is_refused(sharded):
    (sharded / INDEX).unlink()
    shutil.copy(sharded / SHARDS[0], sharded / "copy.safetensors")
    with pytest.raises(CheckpointError, match="is in both"):
        checkpoints.load(sharded)


@pytest.mark.parametrize(("vendor", "dtype"), [("modelopt", F32), ("compressed-tensors", BF16)])
def test_the_vendors_checkpoints_decode_as_the_vendors_do(vendor, dtype):
    checkpoint = checkpoints.load(DATA / "checkpoints" / vendor)
    expected = np.load(DATA / "checkpoints" / vendor / "expected.npz")
    assert set(expected["modules"]) < set(checkpoint.modules())
    for module, digest in zip(expected["modules"], expected["sha256"], strict=True):
        values = checkpoint.weight(module).dequantize(dtype=dtype).astype(F32) + np.float32(0)
        assert hashlib.sha256(values.tobytes()).hexdigest() == digest


def test_a_multiplier_and_its_divisor_give_the_same_values(tmp_path):
    codes, scales = np.arange(16, dtype=np.uint8).reshape(2, 8) * 17, np.full((2, 1), 1.25, E4M3)
    tensors = {
        "a.weight": codes,
        "a.weight_scale": scales,
        "a.weight_scale_2": np.array(2.0**-12, F32),
    }
    tensors |= {
        "b.weight_packed": codes,
        "b.weight_scale": scales,
        "b.weight_global_scale": np.array([4096], F32),
    }
    save_file(tensors, tmp_path / "model.safetensors")
    a, b = (checkpoints.load(tmp_path).weight(module).dequantize() for module in "ab")
    assert_same_bytes(a, b)
    assert a[0, -1] == 6 * 1.25 / 4096


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q.weight_scale": np.full((2, 1), np.nan, E4M3)}, r"q\.weight_scale holds a NaN"),
        ({"q.weight_scale": np.ones((1, 2), E4M3)}, r"q: .*scales has shape"),
        ({"q.weight_scale": None}, r"q\.weight_scale is missing"),
        ({"q.weight_scale_2": None}, "q has a weight_scale but no NVFP4 global scale"),
        ({"q.weight_scale_2": np.array(0, F32)}, "weight_scale_2 is not positive"),
        ({"q.v_input.weight": np.eye(16, dtype=F32)}, r"q\.v_input\.weight .* not applied"),
        ({"q.weight_zero_point": np.ones((2, 1), E4M3)}, r"q\.weight_zero_point .* not applied"),
        ({"q.input_quantizer._pre_quant_scale": np.ones(16, F32)}, "_pre_quant_scale .* not app"),
        ({"q.pre_quant_scale": np.ones(16, F32)}, r"q\.pre_quant_scale .* not applied"),
    ],
)
def test_an_unusable_nvfp4_layer_is_named(tmp_path, change, message):
    layer = {
        "q.weight": np.zeros((2, 8), np.uint8),
        "q.weight_scale": np.ones((2, 1), E4M3),
        "q.weight_scale_2": np.array(1, F32),
    } | change
    save_file({n: t for n, t in layer.items() if t is not None}, tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match=message):
        checkpoints.load(tmp_path).weight("q")


def test_a_transform_of_the_activations_is_refused(tmp_path):
    folder = shutil.copytree(DATA / "checkpoints" / "compressed-tensors", tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())

    def load_with(location):
        groups = {
            "v": {"type": "hadamard", "apply": [{"targets": ["Linear"], "location": location}]}
        }
        config["quantization_config"]["transform_config"] = {"config_groups": groups}
        (folder / "config.json").write_text(json.dumps(config))
        return checkpoints.load(folder).weight("model.layers.0.mlp.up_proj")

    assert load_with("weight_output").shape == (256, 128)
    with pytest.raises(CheckpointError, match=r"config\.json transforms the layers' input"):
        load_with("input")

"""A damaged or lying file is either read, or refused with an error that says what is at fault."""

import io
import json
import math
import random
import struct
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
import tokenizers
from helpers import gaussian
from helpers.checkpoints import contents, save_model
from hypothesis import given, settings
from hypothesis import strategies as st

from metrale import checkpoints, models, turboquant
from metrale.checkpoints import CheckpointError

NUMBERS = [0, 1, -1, 2, 16, 33, 255, 1 << 16, 1 << 28, 1 << 31, (1 << 32) - 1, 1 << 63, 1 << 64]
WORDS = ["", ".", "..", "\0", "\ud800", "\x1b[2J", "x" * 300, "qjl", "float16", "F4", "U8", "BF16"]
VALUES = [*NUMBERS, *WORDS, None, True, 0.5, math.nan, [], [[]], [1] * 70, {}, {"": None}]
DTYPES = {
    1: ["U8", "BOOL", "F8_E4M3", "F8_E8M0"],
    2: ["BF16", "F16", "U16"],
    4: ["F32", "I32"],
    8: ["F64", "C64"],
}
FIELDS = ["weight", "weight_packed", "weight_scale", "weight_scale_2", "weight_global_scale"]


def damaged(data, chance):
    """Cut short, or with some bytes changed. Headers are at either end."""
    at = chance.randrange(chance.choice([min(16, len(data)), min(200, len(data)), len(data)]))
    at = chance.choice([at, at, len(data) - 1 - at])
    number = struct.pack("<I", chance.choice(NUMBERS) % (1 << 32))
    new = chance.choice([chance.randbytes(1), chance.randbytes(8), b"\x7f", b"\xff" * 4, number])
    return chance.choice([data[:at], *[data[:at] + new + data[at + len(new) :]] * 4])


def lying(value, chance):
    """JSON with one part replaced, dropped, or in another form."""
    if not value or not isinstance(value, dict | list) or chance.random() < 0.1:
        reformed = list(value.values()) if isinstance(value, dict) else {str(value): None}
        return chance.choice([reformed, *chance.sample(VALUES, 4)])
    key, value = (
        chance.choice(list(value if isinstance(value, dict) else range(len(value)))),
        value.copy(),
    )
    if chance.random() < 0.15:
        del value[key]
    else:
        value[key] = lying(value[key], chance)
    return value


def with_lying_header(data, chance):
    """Most of these lies agree with the file's size, so that safetensors lets them through."""
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    metadata = header.pop("__metadata__", {})
    name = chance.choice(sorted(header))
    entry, other = (
        header[name],
        f"{name.rpartition('.')[0]}.{chance.choice([*FIELDS, 'input_scale'])}",
    )
    size, width = entry["data_offsets"][1] - entry["data_offsets"][0], chance.choice(list(DTYPES))
    match chance.randrange(7):
        case 0:
            header = lying(header, chance)
        case 1:
            values = math.prod(entry["shape"])
            entry["shape"] = chance.choice(
                [[values], [1, 1, values], [values, 1], [values] + [1] * 70]
            )
        case 2:
            entry |= {"dtype": chance.choice(DTYPES[width]), "shape": [size // width]}
        case 3:
            entry |= {"dtype": "F4", "shape": [2, size]}
        case 4:
            header[chance.choice([other, *WORDS])] = header.pop(name)
        case 5:
            shape = chance.sample([0, chance.choice(NUMBERS)], 2)
            header["spare"] = header.pop(other, None) or header.pop(name)
            header[other] = {"dtype": entry["dtype"], "shape": shape, "data_offsets": [0, 0]}
        case 6 if "metrale.turboquant" in metadata:
            description = json.loads(metadata["metrale.turboquant"])
            metadata["metrale.turboquant"] = json.dumps(lying(description, chance))
    text = json.dumps(header | {"__metadata__": metadata} if isinstance(header, dict) else header)
    return struct.pack("<Q", len(text)) + text.encode() + data[end:]


def mutated(name, data, chance):
    if chance.random() < 0.3:
        return damaged(data, chance)
    if name.endswith(".json"):
        return json.dumps(lying(json.loads(data), chance)).encode()
    return with_lying_header(data, chance)


@cache
def sound_models():
    with TemporaryDirectory() as name:
        folders = [save_model(Path(name) / "source")]
        for layout in ("modelopt", "compressed-tensors"):
            folders.append(Path(name) / layout)
            checkpoints.quantize(folders[0], folders[-1], layout=layout, shard_bytes=5000)
        return [contents(folder) for folder in folders]


@cache
def sound_cache(bits):
    found = turboquant.Cache(2, 1, 32, 80, bits=bits)
    found.append(gaussian(0, 2, 70, 1, 32), gaussian(1, 2, 70, 1, 32), counts=[70, 3])
    return found


def written(folder, files):
    folder.mkdir()
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return folder


def refusal(errors, function, *arguments):
    """The message of the error; None if there was none."""
    try:
        function(*arguments)
    except errors as error:
        return str(error)
    return None


def fuzz_checkpoint(folder, chance):
    files = chance.choice(sound_models())
    name = chance.choice(sorted(files))
    bad = written(folder / "bad", files | {name: mutated(name, files[name], chance)})
    good = written(folder / "good", chance.choice(sound_models()))

    def read():
        checkpoint = checkpoints.load(bad)
        return list(checkpoint.values()), list(map(checkpoint.weight, checkpoint.modules()))

    messages = [
        refusal(CheckpointError, read),
        refusal(CheckpointError, checkpoints.inspect, bad),
        refusal(CheckpointError, checkpoints.compare, *chance.sample([bad, good], 2)),
        refusal(CheckpointError, checkpoints.quantize, bad, folder / "new"),
    ]
    assert (folder / "new").exists() == (messages[-1] is None)
    return [(message, (str(bad), "model.")) for message in messages]


MODEL_SETTINGS = {
    "generation_config.json": {"do_sample": True, "top_k": 5, "top_p": 0.9, "eos_token_id": [2]},
    "tokenizer_config.json": {
        "added_tokens_decoder": {"2": {"content": "<e>", "special": True}},
        "additional_special_tokens": ["<a>"],
        "chat_template": [{"name": "default", "template": "a{{ eos_token }}"}],
    },
    "special_tokens_map.json": {"eos_token": {"content": "<e>", "lstrip": False}},
    "added_tokens.json": {"<a>": 3},
}


def fuzz_model(folder, chance):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 1}, "?"))
    files = {name: json.dumps(value).encode() for name, value in MODEL_SETTINGS.items()}
    files |= chance.choice(sound_models())
    name = chance.choice(sorted(files))
    files |= {name: mutated(name, files[name], chance), "tokenizer.json": words.to_str().encode()}
    bad = written(folder / "bad", files)
    messages = [
        refusal(CheckpointError, lambda: models.Tokenizer(bad).chat([])),
        refusal(ValueError, lambda: models.load(bad).generate([0], max_tokens=1)),
    ]
    culprits = str(bad), name, "model.", "lm_head", "chat template", "Model.generate"
    return [(message, culprits) for message in messages]


def fuzz_numpy_file(folder, chance):
    array, data = gaussian(0, 4, 6, dtype=np.float32), io.BytesIO()
    save = chance.choice([np.save, np.savez, np.savez_compressed])
    save(data, array)
    np.save(folder / "good.npy", array)
    bad = folder / ("bad.npy" if save is np.save else "bad.npz")
    bad.write_bytes(damaged(data.getvalue(), chance))
    message = refusal(CheckpointError, checkpoints.compare, bad, folder / "good.npy")
    return [(message, (str(bad), "cannot be compared"))]


def fuzz_saved_cache(folder, chance):
    file = folder / "cache"
    sound_cache(chance.choice([4, 3, 2, 16, "qjl"])).save(file)
    file.write_bytes(mutated("cache", file.read_bytes(), chance))
    message = refusal((ValueError, MemoryError), lambda: turboquant.Cache.load(file).decode())
    return [(message, (str(file), "turboquant.Cache: a capacity"))]


def fuzz_snapshots(_, chance):
    sides, seed = list(sound_cache("qjl").snapshots(chance.randrange(2))), chance.random()
    for side in chance.choice([[0], [1], [0, 1]]):
        sides[side] = damaged(sides[side], random.Random(seed))  # both may tell the same lie
    message = refusal(ValueError, lambda: turboquant.Cache.from_snapshots(*sides).decode())
    return [(message, ("turboquant.Cache.from_snapshots",))]


@pytest.mark.parametrize(
    "fuzz", [fuzz_checkpoint, fuzz_model, fuzz_numpy_file, fuzz_saved_cache, fuzz_snapshots]
)
@settings(max_examples=60)
@given(seed=st.integers(0, 1 << 32))
def test_a_mutated_file_is_read_or_clearly_refused(fuzz, seed):
    with TemporaryDirectory() as folder:
        for message, culprits in fuzz(Path(folder), random.Random(seed)):
            assert message is None or any(culprit in message for culprit in culprits), message

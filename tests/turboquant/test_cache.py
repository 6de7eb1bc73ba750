"""What a cache holds: appends, resets, distortion, size and files."""

import copy
import json
import pickle

import numpy as np
import pytest
from helpers import assert_all_same, assert_same_bytes, gaussian, host, on, relative_error
from helpers.turboquant import (
    FORMATS,
    attend_on,
    code_formats,
    every_format,
    filled,
    stored,
    tokens,
)
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.numpy import save_file

from metrale import turboquant
from metrale.reference import H100
from metrale.reference.floats import BF16, F16, F32
from metrale.reference.turboquant import rotation

LLOYD_MAX = {2: 0.1175, 3: 0.0345, 4: 0.0095}


@given(
    bits=st.sampled_from(FORMATS),
    chunks=st.lists(st.tuples(st.integers(0, 75), st.integers(0, 75)), min_size=1, max_size=4),
)
def test_any_chunks_give_the_same_cache(device, bits, chunks):
    lengths = np.sum(chunks, axis=0)
    k, v = tokens(0, 2, lengths.max() + 75, 2, 64)
    cache = turboquant.Cache(2, 2, 64, int(lengths.max()), bits=bits, device=device)
    for counts in chunks:
        sides = (
            np.stack([side[i, at : at + max(counts)] for i, at in enumerate(cache.lengths)])
            for side in (k, v)
        )
        cache.append(*(on(device, side) for side in sides), counts=counts)
    assert cache.lengths.tolist() == lengths.tolist()
    assert_all_same(stored(cache), stored(filled("cpu", k, v, counts=lengths, bits=bits)))


@code_formats
def test_the_first_and_the_latest_tokens_stay_exact(device, bits):
    """One append of far more tokens than the ring holds."""
    k, v = tokens(0, 1, 324, 2, 64, F16)
    cache = filled(device, k, v, bits=bits)
    assert cache.dtype == F16
    for decoded, given_ in zip(cache.decode(), (k, v), strict=True):
        is_exact = (host(decoded) == given_.astype(F32)).all(axis=(0, 2, 3))
        assert np.flatnonzero(is_exact).tolist() == [*range(4), *range(292, 324)]


@code_formats
@pytest.mark.parametrize("head_dim", [96, 128, 256])
def test_distortion_is_that_of_lloyd_max(device, bits, head_dim):
    k, v = (
        x / np.linalg.norm(x, axis=-1, keepdims=True) for x in tokens(0, 1, 548, 2, head_dim, F32)
    )
    keys, values = (host(x)[:, 4:516] for x in filled(device, k, v, bits=bits).decode())
    distortion = relative_error(values, v[:, 4:516]) ** 2
    # The table is for a Gaussian. A short unit vector has lighter tails, and does better.
    assert (0.95 if head_dim >= 128 else 0.9) < distortion / LLOYD_MAX[bits] < 1.05
    # A group's mean takes a thirty-second of random keys' energy away.
    assert relative_error(keys, k[:, 4:516]) ** 2 == pytest.approx(distortion * 31 / 32, rel=0.03)


@pytest.mark.parametrize("width", range(32, 257, 16))
def test_the_rotation_is_orthogonal_and_spreads_every_channel(width):
    matrix = rotation.transform(np.eye(width, dtype=F32)).astype(float)
    np.testing.assert_allclose(matrix @ matrix.T / width, np.eye(width), atol=1e-6)
    assert np.abs(matrix).max() <= np.sqrt(2) + 1e-6
    flips = rotation.signs(width)[0]
    np.testing.assert_allclose(
        rotation.rotate(np.eye(width, dtype=F32)[None], flips[None], BF16, H100)[0],
        flips[:, None] * matrix,
        atol=1e-6,
    )


@pytest.mark.parametrize(("bits", "limit"), [(4, 4.3), (3, 3.3), (2, 2.3)])
def test_bits_an_element(bits, limit):
    short, long = (filled("cpu", *tokens(0, 1, n, 1, 128), bits=bits) for n in (68, 68 + 64))
    assert bits < 8 * (long.bytes_used - short.bytes_used) / (64 * 256) <= limit
    # What a full cache has beside its tokens does not grow, but for the groups' padding.
    spare = [
        cache.nbytes - cache.bytes_used
        for cache in (filled("cpu", *tokens(0, 1, n, 1, 128), bits=bits) for n in (128, 128 + 320))
    ]
    assert spare[0] < 32 * 2 * 128 * 2 + 3 * 32 * 256  # the ring's spare rows, and three groups
    assert spare[1] - spare[0] < 320
    assert turboquant.Cache(1, 1, 128, 4096, bits=bits).bytes_used == 0


@code_formats
@pytest.mark.parametrize(("dtype", "size"), [(F16, 15000), (BF16, 1e30), (BF16, 1e-25)])
def test_any_norm_keeps_its_precision(device, bits, dtype, size):
    k, v = ((x.clip(-4, 4) * size).astype(dtype) for x in tokens(0, 1, 100, 1, 128, F32))
    for decoded, given_ in zip(filled(device, k, v, bits=bits).decode(), (k, v), strict=True):
        assert relative_error(decoded, given_) ** 2 < LLOYD_MAX[bits]


@code_formats
def test_a_token_that_is_not_finite_spoils_no_other(device, bits):
    k, v = tokens(0, 1, 100, 1, 64)
    k[0, 9, 0, 1], v[0, 40, 0, 2] = np.inf, np.nan
    for decoded, position in zip(filled(device, k, v, bits=bits).decode(), (9, 40), strict=True):
        assert np.flatnonzero(~np.isfinite(host(decoded)).all(axis=(0, 2, 3))).tolist() == [
            position
        ]


@every_format
def test_a_reset_touches_one_request(device, bits):
    k, v = tokens(0, 2, 100, 1, 64)
    cache, q = filled(device, k, v, bits=bits), gaussian(5, 2, 1, 2, 64)
    before, _ = attend_on(device, q, cache)
    cache.reset(0)
    assert cache.lengths.tolist() == [0, 100]
    after, _ = attend_on(device, q, cache)
    assert not after[0].any()
    assert_same_bytes(after[1], before[1])

    cache.append(on(device, k), on(device, v), counts=[70, 0])
    assert_all_same(stored(cache), stored(filled("cpu", k, v, counts=[70, 100], bits=bits)))
    cache.reset()
    assert cache.bytes_used == 0


@every_format
def test_an_append_past_the_capacity_changes_nothing(device, bits):
    k, v = tokens(0, 2, 70, 1, 32)
    cache = filled(device, k, v, counts=[10, 70], spare=5, bits=bits)
    before = stored(cache)
    with pytest.raises(ValueError, match="request 1 would hold 76 tokens, but the capacity is 75"):
        cache.append(on(device, k[:, :6]), on(device, v[:, :6]))
    with pytest.raises(ValueError, match="capacity"):
        attend_on(device, k[:, :6], cache, k[:, :6], v[:, :6])
    with pytest.raises(ValueError, match="q has shape"):
        attend_on(device, k[:, :2], cache, k[:, :3], v[:, :3])
    assert_all_same(stored(cache), before)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"bits": 5}, ValueError, "bits is 5"),
        ({"bits": 4.0}, ValueError, "bits is 4.0"),
        ({"head_dim": 16}, ValueError, "head_dim is 16; it must be from 32 to 256"),
        ({"batch": 0}, ValueError, "batch is 0"),
        ({"capacity": 1 << 40}, ValueError, "capacity"),
        ({"seed": -1}, ValueError, "seed"),
        ({"dtype": F32}, TypeError, "dtype is float32"),
        ({"device": "gpu"}, ValueError, "device"),
    ],
)
def test_a_bad_cache_is_refused(options, error, words):
    with pytest.raises(error, match=words):
        turboquant.Cache(**{"batch": 1, "kv_heads": 1, "head_dim": 64, "capacity": 8} | options)


def test_a_bad_append_is_refused(device):
    cache = turboquant.Cache(2, 1, 32, 9, dtype=F16, device=device)
    k, v = (on(device, x) for x in tokens(0, 2, 3, 1, 32, F16))
    with pytest.raises(TypeError, match="float16 cache"):
        cache.append(*(on(device, x) for x in tokens(0, 2, 3, 1, 32, BF16)))
    with pytest.raises(ValueError, match=r"k has shape \(2, 1, 32\)"):
        cache.append(k[:, 0], v[:, 0])
    with pytest.raises(ValueError, match="v has shape"):
        cache.append(k, v[:, :2])
    for counts in ([1, 4], [1], on(device, np.array([1, -1])), on(device, np.array([1, 1 << 32]))):
        with pytest.raises(ValueError, match="counts"):
            cache.append(k, v, counts=counts)
    with pytest.raises(ValueError, match="request is 2"):
        cache.reset(2)
    assert cache.lengths.tolist() == [0, 0]


@every_format
def test_a_saved_cache_goes_on_as_it_would_have(device, bits, tmp_path):
    k, v = tokens(0, 3, 150, 2, 96, F16)
    cache = filled(device, k, v, counts=[110, 0, 3], bits=bits, seed=2**64 - 1, layer=5)
    cache.save(tmp_path / "kv")
    assert [path.name for path in tmp_path.iterdir()] == ["kv"]
    assert (tmp_path / "kv").stat().st_size < cache.bytes_used + 2048

    loaded = turboquant.Cache.load(tmp_path / "kv", device=device)
    assert repr(loaded) == repr(cache)
    grown = turboquant.Cache.load(tmp_path / "kv", capacity=999).to(device)
    q = gaussian(7, 3, 40, 4, 96, dtype=F16)
    results = [
        [*attend_on(device, q, each, k[:, 110:], v[:, 110:]), *stored(each)]
        for each in (copy.deepcopy(cache), cache, loaded, grown)
    ]
    for result in results[1:]:
        assert_all_same(result, results[0])
    with pytest.raises(ValueError, match="a request holds 110 tokens"):
        turboquant.Cache.load(tmp_path / "kv", capacity=100)


@code_formats
@pytest.mark.parametrize("length", [4, 67, 68, 101, 163, 195])
def test_a_file_keeps_the_gains_and_the_ring_wherever_it_starts(bits, length, tmp_path):
    (k, v), q = tokens(0, 1, 250, 1, 32), gaussian(5, 1, 250 - length, 1, 32)
    k[..., 7] *= 64
    cache = filled("cpu", k, v, counts=[length], bits=bits)
    cache.save(tmp_path / "kv")
    loaded, rest = turboquant.Cache.load(tmp_path / "kv"), (k[:, length:], v[:, length:])
    assert_all_same(*([*attend_on("cpu", q, c, *rest), *stored(c)] for c in (loaded, cache)))
    assert loaded.used()[0]["gains"][0, 7]


@every_format
def test_a_file_holds_nothing_of_a_request_that_was_reset(bits, tmp_path):
    k, v = tokens(0, 1, 9, 1, 32)
    reused = filled("cpu", *tokens(1, 1, 200, 1, 32), bits=bits)
    reused.reset()
    reused.append(k, v)
    reused.save(tmp_path / "reused")
    filled("cpu", k, v, spare=191, bits=bits).save(tmp_path / "new")
    assert (tmp_path / "reused").read_bytes() == (tmp_path / "new").read_bytes()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"version": 3}, "its version is 3"),
        ({"version": 1}, "no tensor 0.keys"),
        ({"lengths": [36]}, "no tensor 0.groups"),
        ({"lengths": [101]}, "a length is 101"),
        ({"lengths": 5}, "cannot be read"),
        ({"batch": 2}, "list of lengths"),
        ({"bits": 3}, "no tensor 0.groups"),
        ({"dtype": "object"}, "'object' is missing or unknown"),
        ({"dtype": None}, "None is missing or unknown"),
        ({"capacity": 1 << 50}, "capacity"),
    ],
)
def test_a_lying_file_is_refused(change, words, tmp_path):
    filled("cpu", *tokens(0, 1, 100, 1, 32)).save(tmp_path / "kv")
    with safe_open(tmp_path / "kv", "numpy") as file:
        ((key, text),) = file.metadata().items()
        names = file.keys()
        tensors = {name: file.get_tensor(name) for name in names}
    save_file(tensors, tmp_path / "lie", {key: json.dumps(json.loads(text) | change)})
    with pytest.raises(ValueError, match=words):
        turboquant.Cache.load(tmp_path / "lie")


def test_other_files_are_refused(tmp_path):
    cache = filled("cpu", *tokens(0, 1, 100, 1, 32))
    cache.save(tmp_path / "kv")
    (tmp_path / "cut").write_bytes((tmp_path / "kv").read_bytes()[:-1])
    save_file({"weight": np.zeros(1)}, tmp_path / "model")
    with pytest.raises(ValueError, match="cut is damaged"):
        turboquant.Cache.load(tmp_path / "cut")
    with pytest.raises(ValueError, match="model is not a saved cache"):
        turboquant.Cache.load(tmp_path / "model")
    with pytest.raises(FileNotFoundError, match="absent"):
        turboquant.Cache.load(tmp_path / "absent")
    with pytest.raises(OSError, match=r"cannot write .*absent"):
        cache.save(tmp_path / "absent" / "kv")


@every_format
def test_an_interrupted_call_appends_nothing(bits, monkeypatch):
    k, v = tokens(0, 1, 200, 1, 32, F16)
    cache = filled("cpu", k[:, :90], v[:, :90], spare=200, bits=bits)
    before = stored(cache)

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("metrale.reference.attention.twin._of_request", interrupt)
        with pytest.raises(KeyboardInterrupt):
            turboquant.attend(k, cache, k=k, v=v)
    assert_all_same(stored(cache), before)
    cache.append(k[:, 90:], v[:, 90:])
    assert_all_same(stored(cache), stored(filled("cpu", k, v, bits=bits)))


@pytest.mark.parametrize("duplicate", [copy.copy, lambda cache: pickle.loads(pickle.dumps(cache))])
def test_a_copy_goes_its_own_way(device, duplicate):
    k, v = tokens(0, 1, 80, 1, 32)
    cache = filled(device, k, v, spare=80)
    before, other = stored(cache), duplicate(cache)
    assert_all_same(stored(other), before)
    other.append(on(device, v), on(device, k))
    assert other.lengths.tolist() == [160]
    assert_all_same(stored(cache), before)


def test_saving_keeps_a_file_s_mode_and_replaces_only_files(tmp_path):
    cache, path = turboquant.Cache(1, 1, 32, 1), tmp_path / "kv"
    (tmp_path / "usual").touch()
    cache.save(path)
    assert path.stat().st_mode == (tmp_path / "usual").stat().st_mode
    path.chmod(0o640)
    cache.save(path)
    assert path.stat().st_mode & 0o777 == 0o640
    with pytest.raises(OSError, match="not a regular file"):
        cache.save(tmp_path)


def test_a_path_may_start_at_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    turboquant.Cache(1, 1, 32, 7).save("~/kv")
    assert (tmp_path / "kv").is_file()
    assert turboquant.Cache.load("~/kv").capacity == 7

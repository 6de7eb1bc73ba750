"""What a pool holds: its formats, views of a caller's arrays, and copies."""

import copy
import pickle

import numpy as np
import pytest
from helpers import assert_all_same, assert_same_bytes, gaussian, host, on, relative_error, wild
from helpers.paged import (
    CHECKPOINT_FP8,
    DRAFTS,
    Case,
    Scene,
    assert_same_results,
    batch_of,
    every_format,
    new_pool,
    scales_of,
)
from ml_dtypes import float8_e4m3fn

from metrale import kv
from metrale.reference.floats import BF16, F16, F32


def written(device, form, k, v, **options):
    """A pool of one block that holds these tokens, and what it gives back."""
    (count, heads, head_dim), tokens = k.shape, 16 * len(k)
    pool = new_pool(device, form, 1, tokens, heads, head_dim, **options)
    batch = batch_of(device, [count], [count], [[0]])
    pool.write(on(device, k), on(device, v), batch)
    return pool, [host(side)[0] for side in pool.read(batch)]


def codes_of(pool, side, rows):
    return host(pool.arrays[side])[0, :, : len(rows), : pool.head_dim].swapaxes(0, 1)


@pytest.mark.parametrize(("form", "held"), [("bf16", BF16), ("fp16", F16)])
def test_a_plain_pool_gives_its_tokens_back(device, form, held):
    k, v = wild(0, 2, 20, 2, 33, dtype=F32 if held == BF16 else F16)
    assert_all_same(written(device, form, k, v)[1], [x.astype(held).astype(F32) for x in (k, v)])


@pytest.mark.parametrize(
    ("form", "most"), [("fp8", 0.03), ("4bit", 0.1), ("3bit", 0.19), ("2bit", 0.35)]
)
def test_the_error_of_each_format(device, form, most):
    k, v = gaussian(0, 2, 500, 1, 128)
    for found, given in zip(written(device, form, k, v)[1], (k, v), strict=True):
        assert most / 2 < relative_error(found, given) < most


@pytest.mark.parametrize("dtype", [BF16, F16, F32])
def test_fp8_rows_are_those_of_ml_dtypes_under_the_least_safe_scale(device, dtype):
    k, v = wild(0, 2, 40, 2, 72, dtype=dtype, exponents=(-12, 9) if dtype == F16 else (-60, 60))
    k[0], k[1], k[2, :, 0] = 448, 480, 1
    pool, read = written(device, "fp8", k, v)
    scales = host(pool.arrays["scales"])[0, :, :40].view(BF16).astype(float).T
    for side, rows, own, found in zip(("keys", "values"), (k, v), scales, read, strict=True):
        exact, own = rows.astype(float), own[..., None]
        largest = np.abs(exact).max(axis=-1, keepdims=True)
        np.testing.assert_array_equal(own, 2 ** np.ceil(np.log2(largest / 448)))
        expected = (exact / own).astype(F32).astype(float8_e4m3fn)
        assert_same_bytes(codes_of(pool, side, rows), expected.view(np.uint8))
        np.testing.assert_array_equal(found, expected.astype(float) * own)


def test_fp8_rows_under_a_checkpoint_s_scales_saturate(device):
    k, v = wild(0, 2, 40, 2, 64)
    pool, read = written(device, CHECKPOINT_FP8, k, v)
    scales = (np.array(scale, F32).reshape(-1, 1) for scale in scales_of(2).values())
    for side, rows, own, found in zip(("keys", "values"), (k, v), scales, read, strict=True):
        scaled = rows.astype(F32) / own
        assert np.abs(scaled).max() > 1000
        expected = scaled.clip(-448, 448).astype(float8_e4m3fn)
        assert_same_bytes(codes_of(pool, side, rows), expected.view(np.uint8))
        assert_same_bytes(found, expected.astype(F32) * own)


@pytest.mark.parametrize("form", ["fp8", CHECKPOINT_FP8])
def test_fp8_keeps_zeros_and_turns_infinity_into_nan(device, form):
    k = gaussian(0, 4, 1, 32)
    k[0], k[1, 0, 3], k[2, 0, 3] = 0, np.inf, np.nan
    found, _ = written(device, form, k, k)[1]
    assert not found[0].any()
    assert np.isnan(found[1:3, 0, 3]).all()
    assert np.isfinite(found[3]).all()


@pytest.mark.parametrize("form", ["bf16", "fp16", CHECKPOINT_FP8])
@pytest.mark.parametrize("owner", ["vllm", "flashinfer"])
@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_a_caller_s_arrays_are_the_pool(device, form, owner, layout):
    case = Case(form, 16, 2, 4, 128, DRAFTS[2:])
    scene = Scene(case._replace(view=(owner, layout)), device)
    found = scene.run()
    assert_same_results(found, Scene(case, device).run())

    memory = host(scene.memory) if owner == "vllm" else host(scene.memory).swapaxes(0, 1)
    memory = memory if layout == "NHD" else memory.swapaxes(2, 3)
    values = memory[1, scene.table[0]].reshape(-1, 2, 128)[:70]
    if form == CHECKPOINT_FP8:
        values = values.view(float8_e4m3fn).astype(F32) * F32.type(scales_of(2)["value_scale"])
    assert_same_bytes(values.astype(F32), found["values"][0, :70])


@every_format
@pytest.mark.parametrize(
    "duplicate",
    [copy.copy, lambda p: pickle.loads(pickle.dumps(p)), lambda p: p.to("cpu").to(p.device)],
    ids=["copy", "pickle", "to"],
)
def test_a_copy_goes_on_as_the_pool_would_and_leaves_it_alone(device, form, duplicate):
    case = Case(form, 16, 1, 4, 64, [(99, 3), (0, 2)])
    scene = Scene(case, device)
    scene.write_history()
    original, scene.pool = scene.pool, duplicate(scene.pool)
    before = {name: host(array).copy() for name, array in original.arrays.items()}
    assert repr(scene.pool) == repr(original)
    found = [*scene.attend(), *scene.contents().values()]
    assert_same_results(original.arrays, before)
    scene.pool = original
    assert_all_same(found, [*scene.attend(), *scene.contents().values()])


def test_a_copy_keeps_the_rotation_and_the_dtype():
    k, v = gaussian(0, 2, 99, 1, 32, dtype=F16)
    pool, read = written("cpu", "4bit", k, v, dtype=F16, seed=2**64 - 1, layer=3)
    assert_all_same([side[0] for side in copy.copy(pool).read(kv.Batch([0, 0], [99], [[0]]))], read)
    assert (written("cpu", "4bit", k, v, dtype=F16)[1][0] != read[0]).any()


def test_a_copy_of_a_view_owns_its_memory():
    scene = Scene(Case("bf16", 17, 2, 1, 32, [(40, 1)], view=("flashinfer", "NHD")), "cpu")
    expected, scene.pool = scene.run(), scene.pool.to("cpu")
    scene.memory[...] = 0
    assert_same_bytes(scene.contents()["keys"], expected["keys"])


@pytest.mark.parametrize(
    ("form", "bits"), [("bf16", 16), ("fp8", 8.125), ("4bit", 4.3), ("3bit", 3.3), ("2bit", 2.3)]
)
def test_bits_a_value(form, bits):
    small, large = (kv.Pool(blocks, 16, 2, 128, form).nbytes for blocks in (1, 2))
    assert bits - 0.3 < 8 * (large - small) / (16 * 2 * 2 * 128) <= bits + 0.02


def test_copies_read_all_their_sources_first(device):
    pool = kv.Pool(3, 16, 1, 32, device=device)
    pool.arrays["keys"][...] = on(device, np.arange(3, dtype=np.uint16).reshape(3, 1, 1, 1))
    pool.copy_blocks(on(device, np.array([0, 1])), [1, 2])
    pool.copy_blocks([], [])
    assert host(pool.arrays["keys"])[:, 0, 0, 0].tolist() == [0, 0, 1]


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"format": "int8"}, ValueError, "format is 'int8'; it must be one of"),
        ({"format": 4}, ValueError, "format is 4"),
        ({"blocks": 0}, ValueError, "blocks is 0"),
        ({"block_tokens": 8}, ValueError, "block_tokens is 8"),
        ({"block_tokens": 24, "format": "4bit"}, ValueError, "4bit needs a multiple of 16"),
        ({"head_dim": 257}, ValueError, "head_dim is 257; it must be from 32 to 256"),
        ({"slots": 0}, ValueError, "slots is 0"),
        ({"dtype": F16}, TypeError, "dtype is float16"),
        ({"device": "gpu"}, ValueError, "device"),
        ({"key_scale": 1, "value_scale": 1}, TypeError, "are for 'fp8'"),
        ({"format": "fp8", "key_scale": 1}, TypeError, "come together"),
        ({"format": "fp8", "key_scale": 0, "value_scale": 1}, ValueError, "key_scale is"),
        ({"format": "fp8", "key_scale": 1, "value_scale": [1] * 3}, ValueError, "1 or 2 positive"),
        ({"blocks": 1 << 28, "block_tokens": 1 << 28}, MemoryError, "too large"),
    ],
)
def test_a_bad_pool_is_refused(options, error, words):
    with pytest.raises(error, match=f"kv.Pool: .*{words}"):
        kv.Pool(**{"blocks": 2, "block_tokens": 16, "kv_heads": 2, "head_dim": 64} | options)


def test_bad_arrays_are_refused():
    keys, values = np.zeros((2, 3, 16, 2, 64), BF16)
    for arguments, options, error, words in [
        ((keys, values), {"layout": "nhd"}, ValueError, "layout is 'nhd'"),
        ((keys, values), {"layout": "HND"}, ValueError, "block_tokens is 2"),
        ((keys, keys), {}, ValueError, "same memory"),
        ((keys[0], values[0]), {}, ValueError, "four dimensions"),
        ((keys, values[1:]), {}, ValueError, "values has shape"),
        ((keys, values.astype(F16)), {}, TypeError, "values has dtype float16"),
        ((keys.astype(F32), values.astype(F32)), {}, TypeError, "keys has dtype float32"),
        ((keys[..., ::2], values[..., ::2]), {}, ValueError, "contiguous rows"),
        ((keys[..., :36], values[..., :36]), {}, ValueError, "16-byte"),
        ((keys[::-1], values[::-1]), {}, ValueError, "strides"),
        ((keys, np.broadcast_to(values, values.shape)), {}, ValueError, "values .*read-only"),
        ((keys.view(np.uint8), values.view(np.uint8)), {}, TypeError, "need their key_scale"),
    ]:
        with pytest.raises(error, match=f"kv.Pool.from_arrays: .*{words}"):
            kv.Pool.from_arrays(*arguments, **options)


def test_a_bad_copy_is_refused():
    pool = kv.Pool(4, 16, 1, 32, "4bit", slots=2)
    for method, ends, words in [
        (pool.copy_blocks, ([4], [0]), "copy_blocks: sources is 4"),
        (pool.copy_blocks, ([0], [-1]), "copy_blocks: destinations is -1"),
        (pool.copy_blocks, ([0, 1], [2]), "copy_blocks: destinations has shape"),
        (pool.copy_blocks, ([0, 1], [2, 2]), "none may be there twice"),
        (pool.copy_slots, (0, 2), "copy_slots: destinations is 2"),
    ]:
        with pytest.raises(ValueError, match=words):
            method(*ends)

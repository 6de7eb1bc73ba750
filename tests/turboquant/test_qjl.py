"""The QJL format, against its published vectors and its estimator."""

import struct

import numpy as np
import pytest
from helpers import assert_all_same, gaussian, host, on, relative_error
from helpers.turboquant import attend_on, filled, stored, tokens

from metrale import turboquant
from metrale.reference.floats import BF16, F16, F32

GOLDEN = bytes.fromhex(
    "54514b31 01000000 40000000 01000000b25d7a19e1cb62b68eada7e952426e6b 69510dfb9f4a5d2c 9f47 dd34"
)


def golden_vector(a, b):
    i = np.arange(64)
    return (
        ((a * i * i + b * i + 3) % 101 / 32 - 1.5 + (i == 0) / 64).astype(F32).reshape(1, 1, 1, 64)
    )


@pytest.mark.parametrize(
    ("seed", "layer", "expected"),
    [
        (0, 0, "902b08fa9b1e406c2be9734267caf309 99f57b74c3ba3e75096aa7a53d0bb071"),
        (42, 0, "8c4ef540b0b78765ea2012c39b44f632 214a6aeddb53fcc7bea18073342b5f21"),
        (43, 1, "8c4ef540b0b78765ea2012c39b44f632 214a6aeddb53fcc7bea18073342b5f21"),
    ],
)
def test_the_signs(seed, layer, expected):
    signs = turboquant.signs(128, seed=seed, layer=layer)
    assert np.packbits(signs > 0, bitorder="little").tobytes() == bytes.fromhex(expected)
    assert (turboquant.signs(32, seed=seed, layer=layer) == signs[:, :32]).all()


@pytest.mark.parametrize("head_dim", [32, 64, 128, 256])
def test_each_centroid_is_the_mean_of_its_cell(head_dim):
    centroids, x = turboquant.centroids(head_dim), np.linspace(-1, 1, 400_000)
    cells, density = (
        np.abs(x[:, None] - centroids).argmin(axis=1),
        (1 - x * x) ** ((head_dim - 3) / 2),
    )
    means = np.bincount(cells, density * x) / np.bincount(cells, density)
    np.testing.assert_allclose(centroids, means, rtol=1e-4)


@pytest.mark.parametrize("dtype", [F32, BF16, F16])
def test_the_golden_vector(device, dtype):
    k, q = golden_vector(7, 5), golden_vector(11, 2)
    cache = filled(device, k.astype(dtype), k.astype(dtype), bits="qjl", seed=42)
    keys, values = cache.snapshots()
    assert keys == GOLDEN
    assert values == b"TQV1" + GOLDEN[4:32] + GOLDEN[40:42]

    estimate = host(cache.decode()[0])
    for query, score in [(q, 4.05631), (k, 58.0143)]:
        assert np.vdot(query, estimate) == pytest.approx(score, abs=1e-4)
        _, lse = attend_on(device, query.astype(dtype), cache, scale=1)
        assert lse.item() == pytest.approx(score, abs=0.05)  # the rotated query is BF16


def test_rotated_queries_score_the_regions(device):
    """What another reader of the format would do."""
    heads, count, capacity, d = 2, 5, 7, 64
    cache = filled(device, *tokens(0, 1, count, heads, d), spare=2, bits="qjl", seed=3, layer=9)
    keys, values = (host(words)[0] for words in cache.regions())
    assert (keys.size, values.size) == (heads * capacity * 7, heads * capacity * 5)
    codes, signs, norms = (
        np.ascontiguousarray(region.reshape(heads, capacity, -1)[:, :count])
        for region in np.split(keys, [heads * capacity * 4, heads * capacity * 6])
    )
    codes = np.unpackbits(codes.view(np.uint8), -1, bitorder="little").reshape(heads, count, d, 2)
    signs = np.unpackbits(signs.view(np.uint8), -1, bitorder="little")
    norm, residual_norm = np.moveaxis(norms.view(F16).astype(float), -1, 0)

    q = gaussian(5, d, dtype=F32)
    rotated, twice, total = map(host, turboquant.rotate_queries(on(device, q), seed=3, layer=9))
    assert np.linalg.norm(twice) == pytest.approx(np.linalg.norm(q))
    residual = residual_norm * np.sqrt(np.pi / (2 * d)) * (2 * (signs @ twice) - total)
    scores = norm * (turboquant.centroids(d)[codes @ [1, 2]] @ rotated + residual)
    np.testing.assert_allclose(scores.T, host(cache.decode()[0])[0] @ q, atol=1e-4)


def test_scores_are_unbiased(device):
    k, v = tokens(0, 64, 1, 16, 128)
    q = (k.astype(F32) + gaussian(9, 64, 1, 16, 128, dtype=F32)).astype(BF16)
    _, scores = attend_on(device, q, filled(device, k, v, bits="qjl"), scale=1)
    true = (q.astype(float) * k.astype(float)).sum(axis=-1)
    assert np.vdot(scores, true) / np.vdot(true, true) == pytest.approx(1, abs=0.01)


def test_zero_huge_and_broken_vectors(device):
    k = gaussian(0, 1, 4, 1, 32, dtype=F32) * np.array([1e-14, 1e5, 1e30, 1], F32)[:, None, None]
    k[0, 3, 0, 0] = np.inf
    cache = filled(device, k, k, bits="qjl")
    assert not any(view[:, 0].any() for view in stored(cache)[1:])
    for decoded in map(host, cache.decode()):
        assert np.isfinite(decoded[0, :3]).all()
        assert np.isnan(decoded[0, 3]).all()
    saturated = k[0, 1] * (65504 / np.linalg.norm(k[0, 1]))
    assert relative_error(decoded[0, 1], saturated) < 0.5


@pytest.mark.parametrize("count", [0, 37])
def test_snapshots_round_trip(device, count):
    k, v = tokens(0, 2, 37, 3, 128)
    cache = filled(device, k, v, counts=[9, count], bits="qjl", seed=8)
    keys, values = cache.snapshots(1)
    assert (len(keys), len(values)) == (16 + 3 * count * 52, 16 + 3 * count * 34)
    loaded = turboquant.Cache.from_snapshots(keys, values, seed=8, device=device, capacity=50)
    assert loaded.snapshots() == (keys, values)
    assert_all_same(
        stored(loaded), stored(filled("cpu", k[1:, :count], v[1:, :count], bits="qjl", seed=8))
    )


def test_bad_snapshots_are_refused():
    k, v = tokens(0, 1, 3, 1, 32)
    keys, values = filled("cpu", k, v, bits="qjl").snapshots()
    huge = b"TQK1" + struct.pack("<3I", *[2**32 - 8] * 3)
    for pair, words in [
        ((values, keys), "keys does not start with a TQK1 header"),
        ((keys, b""), "values does not start"),
        ((keys + b"\0", values), "keys has 65 bytes, but its header describes 64"),
        ((huge, values), "header describes"),
        ((keys, filled("cpu", k[:, :2], v[:, :2], bits="qjl").snapshots()[1]), "for values"),
        ([magic + struct.pack("<3I", 1, 0, 0) for magic in (b"TQK1", b"TQV1")], "head_dim is 0"),
        ([magic + struct.pack("<3I", 1, 96, 0) for magic in (b"TQK1", b"TQV1")], "power of two"),
    ]:
        with pytest.raises(ValueError, match=words):
            turboquant.Cache.from_snapshots(*pair)
    with pytest.raises(ValueError, match="needs bits='qjl'"):
        filled("cpu", k, v).snapshots()

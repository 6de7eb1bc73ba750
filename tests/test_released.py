"""What release 0.1.0 stored still opens, and what its manual showed still works."""

import json
import pickle
import pkgutil

import numpy as np
import pytest
from helpers import DATA, assert_same_bytes, gaussian, host, on, relative_error
from helpers.attention import float64_attention

from metrale import decode, fp8kv, moe, turboquant
from metrale.reference.floats import BF16, F32
from metrale.reference.kv.ring import ring_start_at

FOLDER = DATA / "released"
EXPECTED = np.load(FOLDER / "expected.npz")
DOCS = json.loads((FOLDER / "docs.json").read_text("utf-8"))


def unpickled(name):
    return pickle.loads((FOLDER / name).read_bytes())


def decoded(cache):
    return np.stack([host(side) for side in cache.decode()])


@pytest.mark.parametrize("bits", [2, 3, 4, 16, "qjl"])
def test_a_saved_cache(device, bits):
    cache = turboquant.Cache.load(FOLDER / f"cache-{bits}.safetensors", device=device)
    assert_same_bytes(decoded(cache), EXPECTED[f"cache-{bits}"])


@pytest.mark.parametrize("bits", [2, 3, 4, 16, "qjl"])
def test_a_saved_cache_goes_on_and_is_saved_anew(device, bits, tmp_path):
    cache = turboquant.Cache.load(FOLDER / f"cache-{bits}.safetensors", device=device, capacity=999)
    before, shape = cache.lengths, (cache.batch, 70, cache.kv_heads, cache.head_dim)
    q, k, v = (on(device, gaussian(seed, *shape, dtype=cache.dtype or BF16)) for seed in range(3))
    output = host(turboquant.attend(q, cache, k=k, v=v, dtype=F32))
    cache.save(tmp_path / "kv")
    held = decoded(turboquant.Cache.load(tmp_path / "kv"))
    assert_same_bytes(held, decoded(cache))
    for request, length in enumerate(before):
        own, old = held[:, request, : length + 70], EXPECTED[f"cache-{bits}"][:, request, :length]
        kept = length if bits in (16, "qjl") else min(ring_start_at(length), length)
        assert_same_bytes(own[:, :kept], old[:, :kept])
        given = np.concatenate([old, [host(k)[request], host(v)[request]]], axis=1, dtype=F32)
        assert relative_error(own, given) < {16: 1e-9, 4: 0.1, 3: 0.2, 2: 0.35, "qjl": 0.45}[bits]
        exact, _ = float64_attention(q[request, -1:], *own)
        assert relative_error(output[request, -1:], exact) < 2.0**-7


def test_snapshots(device):
    saved = turboquant.Cache.load(FOLDER / "cache-qjl.safetensors")
    snapshots = [(FOLDER / name).read_bytes() for name in ("keys.tqk1", "values.tqv1")]
    options = {"seed": saved.seed, "layer": saved.layer, "device": device}
    cache = turboquant.Cache.from_snapshots(*snapshots, **options)
    assert_same_bytes(decoded(cache), EXPECTED["cache-qjl"][:, :1])


def test_a_pickled_cache_and_tensor(device):
    assert_same_bytes(decoded(unpickled("cache-4.pickle").to(device)), EXPECTED["cache-4"])
    assert_same_bytes(unpickled("tensor.pickle").to(device).dequantize(), EXPECTED["tensor"])


@pytest.mark.parametrize("weights", ["bf16", "nvfp4"])
def test_pickled_blocks_and_experts(device, weights):
    objects, x = unpickled("objects.pickle"), on(device, gaussian(0, 1, 3, 64))
    cache = turboquant.Cache(1, 1, 32, 3, bits=16, device=device)
    for name, call in {
        "attention": lambda block: decode.attention(x, block, cache),
        "mlp": lambda block: decode.mlp(x, block),
        "experts": lambda experts: moe.forward(x, experts, *moe.route(x[..., :1], 1)),
    }.items():
        stored, expected = objects[f"{name}/{weights}"]
        assert_same_bytes(call(stored.to(device)), expected)


def test_a_pickled_pool_and_model():
    objects = unpickled("objects.pickle")
    (pool, rows), (model, ids) = objects["pool/float32"], objects["model/nvfp4"]
    assert_same_bytes(fp8kv.gather_top_k(*pool, None, np.arange(3))[0], rows)
    assert model.generate([3, 4, 5], max_tokens=4) == ids.tolist()


@pytest.mark.parametrize("page", DOCS["examples"])
def test_the_examples_run(page):
    exec(compile(DOCS["examples"][page], page, "exec"), {})


def test_every_documented_name_resolves():
    for name in DOCS["names"]:
        assert pkgutil.resolve_name(f"metrale:{name}") is not None

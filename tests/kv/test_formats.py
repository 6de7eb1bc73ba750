"""Each KV format keeps to the interface, and attention needs nothing else of it."""

import ast
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_all_same, gaussian
from helpers.turboquant import every_format, filled, tokens

import metrale
from metrale import reference
from metrale.reference.floats import BF16
from metrale.reference.kv import Geometry, Plain, View, requests_of
from metrale.reference.kv.view import Sequence


@every_format
@pytest.mark.parametrize("length", [0, 3, 67, 68, 150])
def test_the_used_arrays_are_those_described_and_hold_each_token_once(bits, length):
    cache = filled("cpu", *tokens(0, 1, length, 2, 48), spare=9, bits=bits)
    (stored,), (request,) = cache.used(), cache.requests(0).listed
    found = {name: (view.shape, view.dtype.name) for name, view in stored.items()}
    assert found == cache.layout.used_arrays(length)
    pieces = cache.layout.format.pieces(Sequence(cache.view(BF16).twin(), request))
    positions = [p for some, _ in pieces for p in some]
    assert sorted(positions) == list(range(length))


@pytest.mark.parametrize("count", [2, 70], ids=["decode", "prefill"])
def test_attention_reads_arrays_that_no_cache_owns(count):
    (k, v), q = tokens(0, 1, count, 2, 32), gaussian(5, 1, count, 4, 32)
    storage = {side: np.zeros((1, 2, count, 32), np.uint16) for side in ("keys", "values")}
    view = View(Geometry(Plain(32), 1, count, 2, 1), BF16, storage)
    requests = requests_of(view.geometry, count, *map(np.array, ([0, count], [count], [[0]])))
    cache = metrale.turboquant.Cache(1, 2, 32, count, bits=16)
    expected = metrale.turboquant.attend(q, cache, k=k, v=v, return_lse=True)
    found = reference.attention.attend(q[0], view, requests, k=k[0], v=v[0])
    assert_all_same(found, [each[0] for each in expected])


@pytest.mark.parametrize("family", ["attention", "kv", "reference/attention", "reference/kv"])
def test_only_the_pool_that_names_the_formats_imports_turboquant(family):
    package = Path(metrale.__file__).parent
    paths = set((package / family).glob("*.py")) - {package / "kv" / "pool.py"}
    assert paths
    for path in paths:
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert "turboquant" not in ast.unparse(node), path

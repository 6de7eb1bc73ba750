"""Each KV format keeps to the interface, and attention needs nothing else of it."""

import ast
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from helpers import assert_all_same, gaussian
from helpers.turboquant import every_format, filled, tokens

import metrale
from metrale import reference
from metrale.reference.floats import BF16
from metrale.reference.kv import Format, Plain, View


@every_format
@pytest.mark.parametrize("length", [0, 3, 67, 68, 150])
def test_the_used_arrays_are_those_described_and_hold_each_token_once(bits, length):
    cache = filled("cpu", *tokens(0, 1, length, 2, 48), spare=9, bits=bits)
    form, (stored,) = cache.layout.format, cache.used()
    found = {name: (view.shape, view.dtype.name) for name, view in stored.items()}
    assert found == form.used_arrays(2, length)
    positions = [p for some, _ in form.pieces(stored, BF16, length) for p in some]
    assert sorted(positions) == list(range(length))


class Sizes(NamedTuple):
    format: Format
    batch: int
    kv_heads: int
    capacity: int


@pytest.mark.parametrize("count", [2, 70], ids=["decode", "prefill"])
def test_attention_reads_arrays_that_no_cache_owns(count):
    (k, v), q = tokens(0, 1, count, 2, 32), gaussian(5, 1, count, 4, 32)
    storage = {side: np.zeros((1, 2, count, 32), np.uint16) for side in ("keys", "values")}
    storage["requests"] = np.zeros((1, 4), np.int32)
    view = View(Sizes(Plain(32), 1, 2, count), BF16, storage)
    cache = metrale.turboquant.Cache(1, 2, 32, count, bits=16)
    expected = metrale.turboquant.attend(q, cache, k=k, v=v, return_lse=True)
    assert_all_same(reference.attention.attend(q, view, k=k, v=v), expected)


@pytest.mark.parametrize("family", ["attention", "kv", "reference/attention", "reference/kv"])
def test_nothing_of_turboquant_is_imported(family):
    paths = list((Path(metrale.__file__).parent / family).glob("*.py"))
    assert paths
    for path in paths:
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert "turboquant" not in ast.unparse(node), path

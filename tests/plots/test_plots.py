"""Each plot draws the numbers that it says it draws."""

import json
import subprocess
import sys

import numpy as np
import pytest
from helpers import any_tensor, gaussian, on, relative_error
from helpers.turboquant import float64_attention
from hypothesis import given, settings
from hypothesis import strategies as st

from metrale import bench, nvfp4, plots, turboquant
from metrale.reference.floats import F32, U8

Figure = pytest.importorskip("matplotlib.figure").Figure

RESULTS = [
    {"case": "gemm/win", "us": 4.0, "floor_us": 2.0},
    {"case": "gemm/loss", "us": 1000.0, "floor_us": 1010.0},
    {"case": "twin/host", "us": 5.0},
    {"case": "moe/tie", "us": 30.0, "floor_us": 10.0},
    {"case": "moe/alone", "us": 7.0, "floor_us": 1.0},
]
PEERS = {"gemm/win": {"a": 16, "b": 8}, "gemm/loss": {"a": 960}, "moe/tie": {"c": 30.1}}


def blank():
    return Figure().subplots()


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_code_use_counts_both_nibbles(device):
    w = nvfp4.Tensor(np.array([[0x71] * 4 + [0xF1] * 2 + [0x08] * 2], U8), np.ones((1, 1), U8))
    ax = plots.code_use({"mine": w.to(device), "other": any_tensor(0, 4, 32)}, ax=blank())
    mine, other = ([bar.get_height() for bar in bars] for bars in ax.containers)
    shares = dict(zip((label.get_text() for label in ax.get_xticklabels()), mine, strict=True))
    used = {value: share for value, share in shares.items() if share}
    assert used == {"-6": 12.5, "-0": 12.5, "0": 12.5, "0.5": 37.5, "6": 25}
    assert sum(other) == pytest.approx(100)
    assert legend(ax) == ["mine", "other"]


def test_scale_use_counts_each_byte_and_names_nan(device):
    w = nvfp4.Tensor(np.zeros((4, 8), U8), np.array([[0x38], [0x38], [0], [0x7F]], U8))
    ax = plots.scale_use(w.to(device), ax=blank())
    shares = ax.patches[0].get_data().values
    assert {byte: shares[byte] for byte in np.flatnonzero(shares)} == {0: 25, 0x38: 50, 0x7F: 25}
    assert "25% NaN" in legend(ax)[0]


def test_error_is_by_size_and_leaves_out_blocks_without_one(device):
    x = np.zeros((3, 16), F32)
    x[0, :4], x[1, 0] = (6, 5, -5, 3), np.nan
    w = nvfp4.quantize(on(device, x), recipe="single-level")
    ax = plots.error(on(device, x), w, ax=blank())
    expected = [[0, 0], [3 / 6, 0], [5 / 6, 100 / 6], [1, 0]]
    np.testing.assert_allclose(ax.lines[0].get_xydata(), expected)
    assert legend(ax) == [f"relative L2 error {(2 / 95) ** 0.5:.3f}"]


@settings(max_examples=8)
@given(rows=st.integers(1, 400), blocks=st.integers(1, 300), choice=st.integers(0, 999))
def test_the_swizzle_follows_the_documented_formula(rows, blocks, choice):
    across = -(-blocks // 4)
    patch = choice % (-(-rows // 128) * across)
    matrix, memory = plots.swizzle((rows, blocks), patch=patch, ax=blank()).child_axes
    top, left = patch // across * 128, patch % across * 4
    expected = {
        (n // 32 * 4 + g, n % 32): f"{n},{g}" if top + n < rows and left + g < blocks else "-"
        for n in range(128)
        for g in range(4)
    }
    assert {text.get_position(): text.get_text() for text in memory.texts} == expected
    assert f"from row {top} and block {left}" in memory.get_title()
    coloured = np.zeros((rows, blocks), bool)
    coloured[top : top + 128, left : left + 4] = True
    assert ((matrix.images[0].get_array() != 255).any(axis=-1) == coloured).all()


def test_attention_error_has_true_bits_and_agrees_with_float64(device):
    q, (k, v) = gaussian(0, 1, 2, 2, 64), gaussian(1, 2, 1, 164, 1, 64)
    ax = plots.attention_error(*(on(device, x) for x in (q, k, v)), label="first", ax=blank())
    points = [line.get_xydata()[0] for line in ax.lines if len(line.get_xydata()) == 1]
    costs, errors = np.transpose(points)
    paged = [(68 * 16 + 128 * (bits + 16 / 64) + 4 * (8 + 32 / 64) / 2) / 164 for bits in (4, 3, 2)]
    np.testing.assert_allclose(costs, [*paged, 3])
    cache = turboquant.Cache(1, 1, 64, 164, bits=3)
    cache.append(k, v)
    error = relative_error(turboquant.attend(q, cache), float64_attention(q, k, v)[0])
    assert errors[1] == pytest.approx(error, rel=0.02)
    plots.attention_error(q, k[:, :40], v[:, :40], label="second", ax=ax)
    assert legend(ax) == ["bits=4", "bits=3", "bits=2", "bits='qjl'", "first", "second"]


def test_the_benchmark_shows_wins_losses_and_the_best_peer(tmp_path):
    (path := tmp_path / "bench.json").write_text(json.dumps(RESULTS))
    ax = plots.benchmark(path, peers=PEERS, ax=blank())
    ours, theirs = (line.get_xdata() for line in ax.lines[:2])
    np.testing.assert_allclose(ours, [2, 1000 / 1010, 3, 7])
    np.testing.assert_allclose(theirs, [4, 960 / 1010, 3.01, np.nan])
    assert ax.get_xlim()[0] < 960 / 1010 < 7 < ax.get_xlim()[1]
    assert ax.get_title().endswith("faster in 1, level in 1, slower in 1")
    table = [[text.get_text() for text in ax.texts if text.xy[1] == y] for y in range(4)]
    assert table == [
        ["4.0", "8.0", "2.00x", "b"],
        ["1,000", "960", "0.96x", "a"],
        ["30.0", "30.1", "1.00x", "c"],
        ["7.0"],
    ]
    bold = [label.get_text() for label in ax.get_yticklabels() if label.get_weight() == "bold"]
    assert bold == ["gemm/loss"]


def test_eighty_rows_fit_the_figure_and_do_not_overlap():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    pyplot.switch_backend("agg")
    results = [{"case": case, "us": 2000, "floor_us": 50} for case in bench.NAMES[:80]]
    ax = plots.benchmark(results, peers={case: {"a long name": 1900} for case in bench.NAMES})
    ax.figure.draw_without_rendering()
    texts = [*ax.texts, *ax.get_yticklabels(), ax.title, ax.get_legend()]
    boxes = [text.get_window_extent() for text in texts]
    pyplot.close(ax.figure)
    assert len(boxes) > 400
    assert all(box.count_overlaps(boxes) == 1 for box in boxes)
    assert all(ax.figure.bbox.count_contains(box.corners()) == 4 for box in boxes)


def test_a_label_is_no_formula():
    label, w = r"$\nonsense$", any_tensor(0, 1, 16)
    ax = plots.code_use({label: w}, ax=blank())
    ax.figure.draw_without_rendering()
    assert legend(ax) == [r"\$\nonsense\$"]


W, TOKENS = any_tensor(0, 2, 16), gaussian(0, 1, 2, 1, 32)


@pytest.mark.parametrize(
    ("plot", "arguments", "options", "message"),
    [
        (plots.code_use, [W.codes], {}, "w is a numpy.ndarray"),
        (plots.code_use, [{}], {}, "w is empty"),
        (plots.scale_use, [{"a": W[:0]}], {}, r"w\['a'\] has shape \(0, 16\)"),
        (plots.error, [np.ones((2, 32), F32), W], {}, r"w has shape \(2, 16\)"),
        (plots.error, [np.zeros((2, 16), F32), W], {}, "x has no block"),
        (plots.swizzle, [128], {}, "shape is 128"),
        (plots.swizzle, [(128, 8)], {"patch": 2}, "patch is 2; it must be from 0 to 1"),
        (plots.attention_error, [TOKENS, TOKENS[0], TOKENS], {}, "k has shape"),
        (plots.attention_error, [TOKENS, TOKENS, 0 * TOKENS], {}, "the output has norm 0"),
        (plots.benchmark, [{}], {}, "results is a dict"),
        (plots.benchmark, [["moe/tie"]], {}, r"results\[0\] is 'moe/tie'"),
        (plots.benchmark, [RESULTS[2:3]], {}, "results has no case with a floor"),
        (plots.benchmark, [RESULTS], {"peers": {"moe/tie": 3}}, "peers.* is 3; it must map"),
        (plots.benchmark, [RESULTS], {"peers": {"moe/tie": {"a": 0}}}, "peers.* must be positive"),
    ],
)
def test_a_bad_argument_is_named(plot, arguments, options, message):
    with pytest.raises((TypeError, ValueError), match=f"plots.{plot.__name__}: {message}"):
        plot(*arguments, **options)


def test_only_drawing_needs_matplotlib():
    script = (
        "import sys; sys.modules['matplotlib'] = None; "
        "from metrale import plots; plots.swizzle((1, 1))"
    )
    failed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "ImportError: metrale.plots needs matplotlib: pip install matplotlib" in failed.stderr

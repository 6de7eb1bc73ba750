"""The FP8 cache's writers."""

import numpy as np
import pytest
from helpers import (
    assert_all_same,
    assert_same_bytes,
    gaussian,
    host,
    on,
    wild,
)
from helpers.fp8kv import (
    DIMS,
    INDEX_TYPES,
    all_rows,
    any_pool,
    both_formats,
    copies_on,
    counting_pool,
    filled_pool,
    marked,
    marks_of,
    written,
)
from hypothesis import given
from hypothesis import strategies as st

from metrale import fp8kv
from metrale.reference.floats import BF16, E4M3, F16, F32, U8


def encoded(device, rows, scales, *, is_window=False, **options):
    """The codes, RoPE values and scales of rows [T, 512]."""
    pool = fp8kv.new_pool(1, len(rows), scales=scales, device=device)
    held, slot, positions = copies_on(device, [[-1] * len(rows)], np.int32(0), np.arange(len(rows)))
    if is_window:
        fp8kv.append_window(*pool, held, on(device, rows), slot, positions, **options)
    else:
        fp8kv.write_entries(*pool, on(device, rows), None, positions, **options)
    return [host(part)[0] for part in pool]


@both_formats
@pytest.mark.parametrize("dtype", [BF16, F16, F32])
def test_the_writers_follow_the_formula(device, scales, dtype):
    rows = wild(0, 40, 512, dtype=dtype, exponents=(-24, 4))
    rows[:20, 64:128] *= dtype.type(2**-20)
    codes, rope, stored = encoded(device, rows, scales)
    values = rows[:, :448].astype(float).reshape(40, 7 if scales == "ue8m0" else 1, -1)
    amax = np.abs(values).max(axis=-1)
    if scales == "ue8m0":
        exponents = np.ceil(np.log2(np.maximum(amax, 1e-4) / 448))
        factors = 2**exponents
        assert stored.tolist() == np.pad(exponents + 127, [(0, 0), (0, 1)]).tolist()
    else:
        factors = (amax / 448).astype(F32)
        assert_same_bytes(stored, factors[:, 0])
    quotients = np.clip(values / factors[..., None], -448, 448).astype(F32)
    assert_same_bytes(codes, quotients.astype(E4M3).view(U8).reshape(40, 448))
    assert_same_bytes(rope, rows[:, 448:].astype(F32).astype(BF16))


def test_known_bytes(device):
    rows = np.zeros((4, 512), F32)
    rows[0, :6] = 448, -1, 17, 19, 2**-9, -(2**-10)
    rows[1:3, 0] = np.nextafter(F32.type(448), F32.type(500)), 1e-11
    codes, _, scales = encoded(device, rows, "ue8m0")
    assert codes[0, :6].tobytes().hex() == "7eb8585a0180"
    assert scales[:, 0].tolist() == [127, 128, 127 - 22, 127 - 22]
    assert encoded(device, rows, "ue8m0", min_scale=1e-4)[2][3, 0] == 127 - 13

    # The window floors the scale, and the other writer the amax.
    for is_window, small in [(True, 1e-12), (False, F32.type(1e-11) / 448)]:
        scales = encoded(device, rows, "float32", is_window=is_window)[2]
        assert_same_bytes(scales[[0, 2, 3]], np.float32([1, small, 1e-12]))


@both_formats
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_what_is_not_finite_makes_nan_of_all_that_share_its_scale(device, scales, value):
    rows = gaussian(0, 3, 512)
    rows[1, 70] = rows[2, 500] = value
    parts = encoded(device, rows, scales)
    expected = np.zeros((3, 512), bool)
    expected[1, slice(64, 128) if scales == "ue8m0" else slice(448)] = True
    assert np.array_equal(parts[0] == 0x7F, expected[:, :448])
    expected[2, 500] = True
    assert np.array_equal(~np.isfinite(all_rows([part[None] for part in parts])[0]), expected)


@both_formats
@pytest.mark.parametrize("tokens", [20, 250, 3000])
def test_the_latest_tokens_win_every_time(device, scales, tokens):
    random = np.random.default_rng(0)
    rows, slots = gaussian(0, tokens, 512), np.empty(tokens, int)
    positions = random.permutation(np.arange(tokens) // 4)
    slots[np.argsort(positions, kind="stable")] = np.arange(tokens) % 2  # twice for each slot
    winners, expected_held = np.full((3, 4), -1), np.full((3, 4), -1)
    for token, (slot, position) in enumerate(zip(slots, positions, strict=True)):
        if position >= expected_held[slot, position % 4]:
            winners[slot, position % 4], expected_held[slot, position % 4] = token, position
    expected = all_rows(filled_pool(rows[winners], scales))
    expected[winners < 0] = 0

    for calls in (1, 1, 1, 3):
        pool, held = (
            fp8kv.new_pool(3, 4, scales=scales, device=device),
            on(device, np.full((3, 4), -1)),
        )
        for part in np.array_split(np.argsort(positions, kind="stable"), calls):
            part.sort()
            fp8kv.append_window(
                *pool, held, *copies_on(device, rows[part], slots[part], positions[part])
            )
        assert_same_bytes(held, expected_held)
        window = fp8kv.gather_window(*pool, held, on(device, np.arange(3)))
        assert_all_same(window, (expected, winners >= 0))


def test_a_long_prefill_leaves_its_last_tokens(device):
    pool = fp8kv.new_pool(2, 128, head_dim=24, rope_dim=8, device=device)
    positions = np.arange(100_000).reshape(2, -1)
    held, slots = copies_on(device, [[-1] * 128] * 2, [1, 0])
    fp8kv.append_window(
        *pool, held, on(device, marked(positions % 251, 24)), slots, on(device, positions)
    )
    assert np.array_equal(np.sort(host(held)), positions[::-1, -128:])
    assert marks_of(all_rows(pool)) == (host(held) % 251).tolist()


def test_entries_go_through_the_table(device):
    pool = fp8kv.new_pool(3, 2, device=device)
    rows, table, positions, mask = copies_on(
        device,
        marked([[1, 2, 3, 4], [5, 6, 7, 8]]),
        [[2, 0], [-1, 1]],
        [[3, 11, 8, 7], [3, 15, 11, 99]],
        np.array([[True, True, True, False], [True, True, False, False]]),
    )
    fp8kv.write_entries(*pool, rows, table, positions, ratio=4, mask=mask)
    assert marks_of(all_rows(pool)) == [[2, 0], [0, 6], [1, 0]]


def test_a_write_past_the_table(device):
    pool = counting_pool(device, 2, 2)
    rows, table, positions, flag = copies_on(device, marked([8, 9]), [1], [7, 8], np.array(False))
    with pytest.raises(ValueError, match="positions has 8, but there is room for only 8"):
        fp8kv.write_entries(*pool, rows, table, positions, ratio=4)
    assert marks_of(all_rows(pool)) == [[1, 2], [3, 4]]
    for count in (1, 2):
        fp8kv.write_entries(*pool, rows[:count], table, positions[:count], ratio=4, overflow=flag)
        assert (marks_of(all_rows(pool)), bool(host(flag))) == ([[1, 2], [3, 8]], count == 2)


@pytest.mark.gpu
@both_formats
@given(
    dims=st.sampled_from(DIMS),
    entries=st.sampled_from([1, 3, 128]),
    tokens=st.sampled_from([1, 33, 256, 257, 1500]),
    types=st.sampled_from(list(zip([BF16, F16, F32], INDEX_TYPES, strict=True))),
)
def test_the_writers_equal_their_twins(scales, dims, entries, tokens, types):
    pool = any_pool(0, 7, entries, scales, *dims)
    actual = written("cuda", copies_on("cuda", *pool), tokens, *types)
    assert_all_same(actual, written("cpu", pool, tokens, *types))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"codes": np.zeros((2, 448), U8)}, "codes has shape"),
        ({"rope": np.zeros((2, 4, 64), np.uint16)}, "rope has dtype uint16"),
        ({"rope": np.zeros((2, 3, 64), BF16)}, r"rope has shape .* \[2, 4, dims\]"),
        ({"scales": np.zeros((2, 4, 1), F32)}, r"\[2, 4\] if it is float32"),
        ({"scales": np.zeros((2, 4, 6), U8)}, r"\[2, 4, 7 or more\] if it is uint8"),
        ({"scales": np.frombuffer(bytes(32), F32).reshape(2, 4)}, "scales is read-only"),
        ({"rows": np.zeros((3, 448), BF16)}, r"rows has shape .* \(3, 512\)"),
        ({"block_table": np.zeros((2, 2), int)}, "block_table is for requests of shape"),
        ({"positions": np.zeros(3, F32)}, "positions has dtype float32"),
        ({"mask": np.ones(2, bool)}, "mask has shape"),
        ({"ratio": 0}, "ratio is 0"),
        ({"min_scale": 0}, "min_scale is 0"),
    ],
)
def test_bad_writes(changes, message):
    arguments = dict(zip(("codes", "rope", "scales"), fp8kv.new_pool(2, 4), strict=True))
    arguments |= {"rows": marked([1, 2, 3]), "block_table": None, "positions": np.arange(3)}
    with pytest.raises((TypeError, ValueError), match=f"fp8kv.write_entries: .*{message}"):
        fp8kv.write_entries(**arguments | changes)

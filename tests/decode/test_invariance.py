"""A stage gives a token the same bytes, whatever the batch and the number of SMs."""

import numpy as np
import pytest
from helpers import on
from helpers.batches import ROWS, assert_batch_invariant, rows_of
from helpers.decode import gains

from metrale import decode


@pytest.mark.parametrize("width", [77, 576])
def test_rms_norm(device, width):
    weight = gains(1, width)

    def normed(device, x):
        return [decode.rms_norm(x, on(device, weight))]

    assert_batch_invariant(device, normed, rows_of(0, width))


def test_the_norms_and_rope_of_requests(device):
    q_norm, k_norm, rope = gains(1, 128), gains(2, 128), decode.rope_tables(50, 128)

    def split(device, qkv, starts):
        norms = {"q_norm": on(device, q_norm), "k_norm": on(device, k_norm)}
        tables = [on(device, table) for table in rope]
        return decode.split_heads(qkv[:, None], 3, 1, rope=tables, starts=starts, **norms)

    assert_batch_invariant(device, split, rows_of(0, 5 * 128), np.arange(ROWS) % 50)


def test_the_norms_of_one_request_s_tokens(device):
    q_norm, k_norm = gains(1, 128), gains(2, 128)

    def split(device, qkv):
        norms = {"q_norm": on(device, q_norm), "k_norm": on(device, k_norm)}
        return [part[0] for part in decode.split_heads(qkv[None], 3, 1, **norms)]

    assert_batch_invariant(device, split, rows_of(0, 5 * 128))


def test_gate(device):
    assert_batch_invariant(device, lambda _, x: [decode.gate(x)], rows_of(0, 96))


def test_add(device):
    def added(_, x, residual):
        return [decode.add(x, residual, factor=0.3)]

    # At this width the number of rows decides whether a thread takes one value or eight.
    assert_batch_invariant(device, added, rows_of(0, 52), rows_of(1, 52))

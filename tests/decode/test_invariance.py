"""A stage or an MLP block gives a token the same bytes, whatever the batch and the SMs."""

import numpy as np
import pytest
from helpers import A100, assert_same_bytes, gaussian, on, planned_for
from helpers.batches import ROWS, assert_batch_invariant, rows_of
from helpers.decode import gains, mlp_weights, quantized

from metrale import decode, runtime
from metrale.reference import H100, Gpu
from metrale.reference.floats import F16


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


def test_the_mlp_block(device):
    """Its steps are fused into the products for few tokens, and kernels of their own for many."""
    block = decode.Mlp(**quantized(mlp_weights(1040, 528)))
    x = gaussian(0, 29, 1040, dtype=F16)
    expected, block, is_twin = decode.mlp(x, block), block.to(device), device == "cpu"
    for gpu in [runtime.current_gpu()] if is_twin else [A100, H100, Gpu(90, 2)]:
        for count in (1, 40) if is_twin else (1, 9, 33, 1000, ROWS):
            for seed in range(29 if count == 1 and not is_twin else 1):
                tokens = (np.arange(count) + seed) % len(x)
                with planned_for(gpu, device):
                    assert_same_bytes(decode.mlp(on(device, x[tokens]), block), expected[tokens])

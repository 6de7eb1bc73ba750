import copy
import pickle

import numpy as np
import pytest
from helpers import DATA, any_tensor, assert_same_bytes, gaussian, host, on
from hypothesis import given
from hypothesis import strategies as st

from metrale import nvfp4
from metrale.reference.floats import BF16, E4M3, F32


def test_every_code_and_scale_decodes_and_survives(device):
    codes = np.tile(np.arange(256, dtype=np.uint8), (128, 1))
    scales = np.arange(128, dtype=np.uint8)[:, None].repeat(32, axis=1)
    w = nvfp4.Tensor(on(device, codes), on(device, scales), 0.5)
    assert_same_bytes(w.codes, codes)
    assert_same_bytes(w.scales, scales)

    value_of_code = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
    values = value_of_code[np.stack([codes & 15, codes >> 4], -1).reshape(128, -1)]
    expected = values * scales[:, :1].view(E4M3).astype(float) * 0.5
    np.testing.assert_array_equal(host(w.dequantize()), expected)


def test_a_divisor_is_kept_as_it_is(device):
    parts = any_tensor(0, 4, 32)
    multiplied = nvfp4.Tensor(parts.codes, parts.scales, 2.0**-12).to(device)
    divided = nvfp4.Tensor(parts.codes, parts.scales, 4096, divides=True).to(device)
    assert_same_bytes(divided.dequantize(), multiplied.dequantize())
    assert (host(divided).global_scale, host(divided).divides) == (4096, True)


def test_transposed_scales_go_in_and_out(device):
    w = any_tensor(0, 70, 80).to(device)
    k_major = nvfp4.transpose(w.scales)
    assert k_major.shape == (5, 70)
    assert_same_bytes(nvfp4.Tensor(w.codes, k_major.T, w.global_scale), w)


@pytest.mark.parametrize("recipe", ["search", "compressed-tensors"])
def test_joined_parts_keep_their_values(device, recipe):
    shapes_and_amaxes = [(50, 5.25), (7, 4.97), (33, 0.66)]
    parts = [
        nvfp4.quantize(
            on(device, gaussian(rows, rows, 48, sigma=amax / 4)), recipe=recipe, amax=amax
        )
        for rows, amax in shapes_and_amaxes
    ]
    joined = nvfp4.concatenate(parts)
    assert_same_bytes(joined.dequantize(), np.concatenate([host(p.dequantize()) for p in parts]))
    assert_same_bytes(joined[50:57].dequantize(), parts[1].dequantize())


@given(rows=st.slices(90) | st.integers(-90, 89))
def test_slices_are_those_of_the_values(device, rows):
    w = any_tensor(0, 90, 80)
    assert_same_bytes(w.to(device)[rows].dequantize(), w.dequantize()[rows])


def test_a_stack_of_matrices_is_indexed_and_joined(device):
    w = nvfp4.quantize(on(device, gaussian(0, 3, 20, 32)))
    values = host(w.dequantize())
    assert_same_bytes(w[1].dequantize(), values[1])
    assert_same_bytes(nvfp4.concatenate([w[2:], w[:1]])[0].dequantize(), values[2])
    assert len(list(w)) == 3


def test_overwriting_a_slice_leaves_its_parent_alone(device):
    x = on(device, gaussian(0, 40, 32))
    w = nvfp4.quantize(x)
    nvfp4.quantize(on(device, gaussian(1, 8, 32, sigma=99)), out=w[:8])
    assert_same_bytes(w, nvfp4.quantize(x))
    with pytest.raises(AttributeError):
        w.global_scale = 2


def test_copies_are_equal(device):
    w = any_tensor(0, 40, 48, divides=True).to(device)
    for other in (copy.deepcopy(w), pickle.loads(pickle.dumps(w))):
        assert other.device == w.device
        assert_same_bytes(other, w)


def test_a_weight_takes_four_and_a_half_bits(device):
    w = nvfp4.quantize(on(device, gaussian(0, 256, 512)))
    assert w.nbytes == 256 * 512 * 9 // 16 + 4


@pytest.mark.gpu
def test_a_weight_is_resident_once(cp):
    w, pool = any_tensor(0, 1024, 2048), cp.get_default_memory_pool()
    before = pool.used_bytes()
    moved = w.to("cuda")
    assert 0 < pool.used_bytes() - before <= moved.nbytes + 1024


def test_dequantize_fills_a_strided_out(device):
    w = any_tensor(0, 5, 32)
    whole = on(device, np.zeros((32, 5), BF16))
    w.to(device).dequantize(dtype=BF16, out=whole.T)
    assert_same_bytes(host(whole).T, w.dequantize(dtype=BF16))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"codes": np.zeros((2, 12), np.uint8)}, ValueError, "multiple of 16"),
        ({"codes": np.zeros((2, 16), np.int8)}, TypeError, "codes has dtype int8"),
        (
            {"scales": np.zeros((2, 3), np.uint8)},
            ValueError,
            r"scales has shape \(2, 3\).*\(2, 2\)",
        ),
        ({"scales": np.full((2, 2), 0xB8, np.uint8)}, ValueError, "0xb8.*no sign"),
        ({"global_scale": np.ones(3, F32)}, ValueError, "one for each row"),
        ({"global_scale": np.array(np.inf)}, ValueError, "holds inf"),
    ],
)
def test_bad_parts_are_named(device, change, error, message):
    parts = {"codes": np.zeros((2, 16), np.uint8), "scales": np.zeros((2, 2), np.uint8)} | change
    with pytest.raises(error, match=message):
        nvfp4.Tensor(**{name: on(device, part) for name, part in parts.items()})


def test_bad_uses_are_named():
    w = any_tensor(0, 4, 32)
    with pytest.raises(ValueError, match="'gpu'"):
        w.to("gpu")
    with pytest.raises(TypeError, match="only rows"):
        w[:, :16]
    with pytest.raises(IndexError, match="row 4"):
        w[4]
    with pytest.raises(ValueError, match=r"parts\[1\] has shape"):
        nvfp4.concatenate([w, any_tensor(0, 4, 16)])
    with pytest.raises(ValueError, match="cannot be joined"):
        nvfp4.concatenate([w, any_tensor(0, 4, 32, divides=True)])
    with pytest.raises(ValueError, match="not zero"):
        nvfp4.Tensor(w.codes, w.scales, 0, divides=True)


def test_swizzle_gives_torchaos_bytes(device):
    vendors = np.load(DATA / "nvfp4_recipes.npz")
    for case in vendors["cases"]:
        swizzled = nvfp4.swizzle_scales(on(device, vendors[f"{case}/torchao/scales"]))
        assert_same_bytes(swizzled, vendors[f"{case}/torchao/scales_swizzled"])


def test_swizzle_clears_its_padding(device):
    out = on(device, np.full(512, 0x7F, np.uint8))
    nvfp4.swizzle_scales(on(device, np.array([[1, 2, 3]], np.uint8)), out=out)
    assert host(out).tolist() == [1, 2, 3] + [0] * 509


batches = st.lists(st.integers(0, 3), max_size=2)


@given(batch=batches, rows=st.integers(0, 300), blocks=st.integers(0, 11))
def test_swizzle_follows_its_formula_and_inverts(device, batch, rows, blocks):
    scales = np.random.default_rng(0).integers(1, 256, (*batch, rows, blocks), np.uint8)
    swizzled = nvfp4.swizzle_scales(on(device, scales))
    n, g = np.indices((rows, blocks))
    offsets = (n // 128 * -(-blocks // 4) + g // 4) * 512 + n % 32 * 16 + n % 128 // 32 * 4 + g % 4
    assert_same_bytes(host(swizzled)[..., offsets], scales)
    assert np.count_nonzero(host(swizzled)) == scales.size
    assert_same_bytes(nvfp4.unswizzle_scales(swizzled, (rows, blocks)), scales)


@given(batch=batches, rows=st.integers(0, 140), columns=st.integers(0, 140))
def test_transpose(device, batch, rows, columns):
    codes = np.random.default_rng(0).integers(0, 256, (*batch, rows, columns), np.uint8)
    turned = nvfp4.transpose(on(device, codes))
    assert turned.flags.c_contiguous
    assert_same_bytes(turned, codes.swapaxes(-1, -2))


def test_transpose_onto_itself(device):
    codes = np.random.default_rng(0).integers(0, 256, (200, 200), np.uint8)
    square = on(device, codes.copy())
    assert_same_bytes(nvfp4.transpose(square, out=square), codes.T)

"""The seeded cases are valid and varied, and the harness catches planted bugs."""

import numpy as np
import pytest
from helpers import assert_same_bytes, gaussian, host
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided

from metrale import attention, decode, fp8kv, gemm, moe, nvfp4, runtime, turboquant
from metrale.reference import Gpu
from metrale.reference.floats import BF16, E4M3, F32, U8
from metrale.reference.gemm import SmallM, plan
from metrale.testing import (
    OPERATIONS,
    Case,
    Poisoned,
    assert_within,
    gemm_bound,
    poisoned_allocations,
)
from metrale.testing.poison import LAYOUTS


def failures(function, operation, seeds=range(12), same_bytes=False, **options):
    found = []
    for seed in seeds:
        try:
            Case(operation, seed, **options).check(function, same_bytes=same_bytes)
        except AssertionError as error:
            found.append(str(error))
    return "\n".join(found)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_the_twin_is_the_same_on_views_and_in_dirty_memory(operation):
    assert failures(None, operation, range(5)) == ""
    assert failures(None, operation, [5], plain=True) == ""


@pytest.mark.parametrize("operation", OPERATIONS)
def test_any_choice_can_be_pinned_for_any_seed(operation):
    first, *others = (Case(operation, seed, plain=seed == 3).choices for seed in range(4))
    assert all(other.keys() == first.keys() and other != first for other in others)
    assert Case(operation, 9, **first).choices == first


def test_a_case_follows_from_its_repr():
    case = Case("gemm.linear", 7, plain=True, k=48)
    again = eval(repr(case))
    assert again.arguments()["w"].shape[1] == 48
    assert_same_bytes(again.expected(), case.expected())


def test_products_are_varied():
    cases = [Case("gemm.linear", seed) for seed in range(80)]
    shapes = [tuple(case.choices[size] for size in "mnk") for case in cases]
    # A whole H100 gives such small products to one kernel. test_stress.py plans these for two SMs.
    plans = [plan(*shape, gpu=Gpu(90, 2)) for shape in shapes[1::4] if all(shape)]
    assert {isinstance(each, SmallM) for each in plans} == {True, False}
    assert any(0 in shape for shape in shapes)
    assert any(k % 8 for _, _, k in shapes)
    assert len({case.choices["values"] for case in cases}) == 6


def test_a_users_function_may_return_its_result_or_fill_out():
    def returning(x, *, recipe):
        w = nvfp4.quantize(x, recipe=recipe)
        return w.codes, w.scales.ravel(), float(w.global_scale)

    def filling(x, w, *, out):
        gemm.linear(x, w, out=out)

    assert failures(returning, "nvfp4.quantize", plain=True, out=False) == ""
    assert failures(filling, "gemm.linear", range(3), plain=True) == ""
    assert "result is None" in failures(
        lambda x, w: None, "gemm.linear", [0], plain=True, out=False
    )


def test_another_order_of_sums_differs_from_the_twin_but_is_within_the_bound():
    def blas(x, w, *, out):
        out[...] = x.astype(F32) @ w.dequantize().T

    options = {"seeds": range(3), "plain": True, "cancels": True}
    assert "is not the twin's" in failures(blas, "gemm.linear", same_bytes=True, **options)
    assert failures(blas, "gemm.linear", **options) == ""
    for seed in range(6):
        case = Case("gemm.linear", seed, plain=True)
        assert_within(case.run(blas), gemm_bound(**case.arguments()))


def test_swapped_nibbles_are_named():
    def swapped(x, *, recipe):
        w = nvfp4.quantize(x, recipe=recipe)
        return w.codes << 4 | w.codes >> 4, w.scales, w.global_scale

    message = failures(swapped, "nvfp4.quantize", [1], plain=True, out=False)
    assert "likely cause: swapped nibbles" in message
    assert "in Case('nvfp4.quantize', 1, plain=True, out=False)" in message


def test_an_unwritten_tail_is_named():
    def whole_tiles(x, w, *, out):
        out[:, :128] = gemm.linear(x, w)[:, :128]

    message = failures(whole_tiles, "gemm.linear", [0], plain=True, m=5, n=130, k=64)
    assert "unwritten tail tile. All values from index 128 of axis 1 hold NaN" in message


def test_padding_that_is_not_zeroed_is_caught():
    def lazy(scales, *, out):
        is_real = nvfp4.swizzle_scales(np.ones_like(scales)) == 1
        out[is_real] = nvfp4.swizzle_scales(scales)[is_real]

    assert "255, expected 0" in failures(lazy, "nvfp4.swizzle_scales", [0], plain=True, rows=3)


def test_a_write_past_the_end_is_caught():
    def overrunning(array, *, out):
        nvfp4.transpose(array, out=out)
        as_strided(out, (out.size + 2,), (1,))[-2:] = 0

    message = failures(overrunning, "nvfp4.transpose", [0], plain=True, rows=3, columns=5)
    assert "2 bytes outside out were written, the first at +15" in message


def test_a_read_past_the_end_is_caught():
    def overreading(x, w, *, out):
        gemm.linear(x, w, out=out)
        out += as_strided(x.view(np.uint16), (x.size + 1,), (2,)).view(x.dtype)[-1] * 0

    assert "only one side is NaN" in failures(overreading, "gemm.linear", [0], plain=True, m=2)


def one_past(array):
    """The byte after a dense array."""
    return as_strided(array, (array.size + 1,), (1,))[-1:]


def tensors_in(value):
    if isinstance(value, moe.Experts):
        return [*value.up, *value.down, *(value.gate or [])]
    return [value] if isinstance(value, nvfp4.Tensor) else list(value.weights)


WITH_WEIGHTS = {
    "gemm.linear": gemm.linear,
    "moe.forward": moe.forward,
    "moe.grouped_down": moe.grouped_down,
    "decode.mlp": decode.mlp,
    "decode.attention": decode.attention,
}


@pytest.mark.parametrize("operation", WITH_WEIGHTS)
def test_a_scale_that_is_read_past_k_is_caught_on_every_seed(operation):
    def overreading(x, weights, *others, out, **options):
        WITH_WEIGHTS[operation](x, weights, *others, out=out, **options)
        strays = np.concatenate([one_past(w.scales) for w in tensors_in(weights)]).view(E4M3)
        out += (0 * np.fmax.reduce(strays.astype(F32))).astype(out.dtype)  # as x's padding is zero

    assert failures(overreading, operation, range(8), plain=True).count("one side is NaN") >= 8


@pytest.mark.parametrize("operation", WITH_WEIGHTS)
@pytest.mark.parametrize("is_inside", [False, True])
def test_a_write_to_the_weights_or_past_them_is_caught(operation, is_inside):
    def scribbling(x, weights, *others, **options):
        WITH_WEIGHTS[operation](x, weights, *others, **options)
        codes = tensors_in(weights)[-1].codes
        (codes if is_inside else one_past(codes))[...] ^= 1

    message = failures(scribbling, operation, [0], plain=True)
    assert ("is not the twin's" if is_inside else "1 bytes outside") in message


def test_a_write_past_a_quantised_out_or_a_cache_is_caught():
    def quantizing(x, *, out, **options):
        one_past(nvfp4.quantize(x, out=out, **options).scales)[...] = 0

    def appending(cache, k, v):
        cache.append(k, v)
        one_past(cache.view(cache.dtype).store.storage["values"].view(U8))[...] = 0

    assert "bytes outside out" in failures(quantizing, "nvfp4.quantize", [0], plain=True)
    assert "bytes outside" in failures(appending, "turboquant.append", [0], plain=True, bits=16)


def test_a_cases_arguments_are_copies():
    case = Case("gemm.linear", 0, plain=True)
    before = case.expected()
    case.arguments()["w"].codes[...] = 0
    assert_same_bytes(case.expected(), before)


@pytest.mark.gpu
def test_a_tensors_scales_have_margins_on_a_gpu(cp):
    def looking(x, w, *, out):
        scales = w.scales
        around = cp.ndarray((scales.size + 2,), U8, scales.data + -1).get()
        assert around[[0, -1]].tolist() == [0xFF, 0xFF]
        assert (around[1:-1] < 0x80).all()
        gemm.linear(x, w, out=out)

    Case("gemm.linear", 0, plain=True, m=3, n=32, k=256).check(looking, device="cuda")


def test_ignoring_strides_is_caught():
    def careless(array, **options):
        return nvfp4.transpose(array.ravel("K").reshape(array.shape), **options)

    assert failures(careless, "nvfp4.transpose", views=False) == ""
    assert "array is transposed" in failures(careless, "nvfp4.transpose", range(30), views=True)


def test_a_changed_input_is_caught():
    def destructive(array, *, out):
        nvfp4.transpose(array, out=out)
        array += 1

    assert "array is not the twin's" in failures(destructive, "nvfp4.transpose", [0], plain=True)


def test_a_trusted_index_is_caught():
    def clamping(x, experts, ids, weights, **options):
        return moe.forward(x, experts, ids.clip(0), weights, **options)

    assert failures(clamping, "moe.forward", range(2), plain=True) == ""
    assert "NaN" in failures(clamping, "moe.forward", range(3), plain=True, stray_indices=True)


def test_what_is_written_in_place_is_compared():
    def nothing(*args, **options):
        pass

    def first_wins(codes, rope, scales, rows, table, positions):
        fp8kv.write_entries(codes, rope, scales, rows[:, ::-1], table, positions[:, ::-1])

    def mixed_up(cache, k, v):
        cache.append(v, k)

    assert "codes is not the twin's" in failures(nothing, "fp8kv.append_window", [0], plain=True)
    assert "codes is not" in failures(first_wins, "fp8kv.write_entries", range(4), plain=True)
    assert "is not the twin's" in failures(mixed_up, "turboquant.append", [0], plain=True)


def test_a_cache_is_dirty_beyond_its_tokens():
    def is_dirty(q, cache, **options):
        assert np.isnan(
            cache.view(cache.dtype).store.storage["values"].view(cache.dtype).astype(F32)
        ).any()
        return turboquant.attend(q, cache, **options)

    assert failures(is_dirty, "turboquant.attend", [0], plain=True, bits=16) == ""


@pytest.mark.parametrize("form", ["bf16", "4bit"])
def test_a_pool_that_was_not_written_is_caught(form):
    def forgetful(q, pool, batch, **options):
        return attention.attend(q, pool.to("cpu"), batch, **options)

    message = failures(forgetful, "attention.attend", [0], plain=True, format=form)
    assert "pool[0] is not the twin's" in message


def test_an_error_in_the_function_names_the_case():
    with pytest.raises(TypeError) as caught:
        Case("decode.add", 3).check(lambda: None)
    assert "Case('decode.add', 3)" in caught.value.__notes__[0]


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        (("linear", 0), {}, ValueError, "operation is 'linear'.*gemm.linear"),
        (("gemm.linear", -1), {}, ValueError, "seed is -1"),
        (("gemm.linear", 0), {"rows": 1}, TypeError, "no choice 'rows'; it has values"),
        (("gemm.linear", 0), {"values": "odd"}, ValueError, "values is 'odd'"),
    ],
)
def test_a_bad_case_is_refused(arguments, options, error, message):
    with pytest.raises(error, match=message):
        Case(*arguments, **options)


@given(layout=st.sampled_from(LAYOUTS), shape=st.lists(st.integers(0, 5), max_size=3).map(tuple))
def test_a_poisoned_array_holds_its_values_or_nan(device, layout, shape):
    values = np.asarray(gaussian(0, *shape))
    buffer = Poisoned(shape, BF16, values=values, layout=layout, device=device)
    assert_same_bytes(buffer.read(), values)
    assert host(buffer.array).tobytes() == values.tobytes()
    assert np.isnan(Poisoned(shape, F32, layout=layout, device=device).read()).all()


@pytest.mark.parametrize("operation", ["gemm.linear", "fp8kv.write_entries", "turboquant.attend"])
def test_an_input_can_be_a_broadcast(device, operation):
    for seed in range(3):
        Case(operation, seed, plain=True, broadcast=True).check(device=device)


def test_a_kernel_that_ignores_a_stride_of_zero_is_caught():
    def as_if_dense(x, *, recipe):
        return nvfp4.quantize(as_strided(x, strides=x.copy().strides), recipe=recipe)

    options = {"plain": True, "out": False, "n": 3, "k": 32}
    assert failures(as_if_dense, "nvfp4.quantize", [0], **options) == ""
    assert "x is broadcast" in failures(
        as_if_dense, "nvfp4.quantize", [0], broadcast=True, **options
    )


def test_a_write_between_rows_is_caught():
    buffer = Poisoned((2, 3), U8, layout="padded")
    as_strided(buffer.array, (4,), (1,))[3] = 0
    with pytest.raises(AssertionError, match=r"the first at \+3"):
        buffer.read()


@pytest.mark.gpu
def test_allocations_are_poisoned(cp):
    cp.zeros(1000, F32)
    with poisoned_allocations():
        fresh, zeros = runtime.empty((1000,), F32, 0), cp.zeros(1000, F32)
    assert np.isnan(fresh.get()).all()
    assert not zeros.get().any()


@pytest.mark.gpu
def test_a_users_cuda_kernel_is_held_to_the_twin(cp):
    kernel = cp.RawKernel(
        """extern "C" __global__ void turn(const char* in, char* out, int rows, int columns) {
          out[blockIdx.x * rows + threadIdx.x] = in[threadIdx.x * columns + blockIdx.x];
        }""",
        "turn",
    )

    def turning(columns):
        def turn(array, *, out):
            kernel((columns,), (len(array),), (array, out, *np.int32(array.shape)))

        return turn

    case = Case("nvfp4.transpose", 0, plain=True, rows=20, columns=35)
    case.check(turning(35), device="cuda")
    with pytest.raises(AssertionError, match="unwritten tail tile"):
        case.check(turning(32), device="cuda")
    with pytest.raises(AssertionError, match="bytes outside out were written"):
        case.check(turning(36), device="cuda")

"""Views, other libraries' arrays, and `out`."""

import ctypes
import subprocess
import sys

import numpy as np
import pytest
from helpers import any_tensor, assert_same_bytes, gaussian, host, on

from metrale import gemm, nvfp4
from metrale.common import interop
from metrale.reference.floats import BF16, F16, F32

VIEWS = {
    "transposed": lambda a: a[:32, :48].T,
    "every other column": lambda a: a[:48, ::2],
    "reversed": lambda a: a[:48, :32][::-1],
    "broadcast": lambda a: sys.modules[type(a).__module__].broadcast_to(a[0, :32], (48, 32)),
    "misaligned": lambda a: a.reshape(-1)[1 : 1 + 48 * 32].reshape(48, 32),
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_acts_as_its_copy(device, name):
    values = gaussian(0, 64, 64)
    view, copy = VIEWS[name](on(device, values)), VIEWS[name](values).copy()
    w = any_tensor(1, 48, 32)
    assert_same_bytes(nvfp4.quantize(view), nvfp4.quantize(copy))
    assert_same_bytes(gemm.linear(view, view), gemm.linear(copy, copy))
    y = gemm.linear(view[:3], w.to(device), bias=view[:, 1])
    assert_same_bytes(y, gemm.linear(copy[:3], w, bias=copy[:, 1]))

    some_bytes = np.random.default_rng(0).integers(0, 0x7F, (64, 64), np.uint8)
    view, copy = VIEWS[name](on(device, some_bytes)), VIEWS[name](some_bytes).copy()
    assert_same_bytes(nvfp4.Tensor(view, view[:, :4]), nvfp4.Tensor(copy, copy[:, :4]))
    assert_same_bytes(nvfp4.swizzle_scales(view), nvfp4.swizzle_scales(copy))
    assert_same_bytes(nvfp4.transpose(view), copy.T)


@pytest.mark.parametrize("name", sorted(VIEWS.keys() - {"broadcast"}))
def test_out_may_be_a_view(device, name):
    x, w = gaussian(0, 48, 64), any_tensor(1, 32, 64)
    whole, expected = on(device, np.zeros((64, 64), BF16)), np.zeros((64, 64), BF16)
    gemm.linear(on(device, x), w.to(device), out=VIEWS[name](whole))
    VIEWS[name](expected)[...] = gemm.linear(x, w)
    assert_same_bytes(whole, expected)


@pytest.mark.parametrize("m", [4, 300])
def test_out_may_be_the_input(device, m):
    x, w = gaussian(0, m, 512), any_tensor(1, 512, 512)
    both = on(device, x.copy())
    assert gemm.linear(both, w.to(device), out=both) is both
    assert_same_bytes(both, gemm.linear(x, w))


class Foreign:
    """An array known only through DLPack; BF16 is labelled as DLPack's own type for it."""

    def __init__(self, array):
        self.is_bf16 = array.dtype == BF16
        self.array = array.view(np.uint16) if self.is_bf16 else array

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, **options):
        capsule = self.array.__dlpack__(**options)
        if self.is_bf16:
            name = interop._capsule_name(capsule)
            tensor = interop._capsule_pointer(capsule, name) + (32 if b"versioned" in name else 0)
            assert (
                ctypes.string_at(tensor + 20, 4) == b"\x01\x10\x01\x00"
            )  # unsigned, 16 bits, 1 lane
            ctypes.memset(tensor + 20, 4, 1)
        return capsule


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_dlpack_arrays_are_used_in_place(device, dtype):
    x, w = gaussian(0, 3, 64, dtype=dtype), any_tensor(1, 32, 64)
    out = on(device, np.zeros((3, 32), dtype))
    gemm.linear(Foreign(on(device, x)), w.to(device), out=Foreign(out))
    assert_same_bytes(out, gemm.linear(x, w))


@pytest.mark.gpu
def test_the_cuda_array_interface_is_used_in_place():
    class Described:
        def __init__(self, array):
            self.owner, self.__cuda_array_interface__ = array, array.__cuda_array_interface__

    x, w = gaussian(0, 3, 64, dtype=F16), any_tensor(1, 32, 64)
    out = on("cuda", np.zeros((3, 32), F16))
    gemm.linear(Described(on("cuda", x)), w.to("cuda"), out=Described(out))
    assert_same_bytes(out, gemm.linear(x, w))


@pytest.mark.gpu
def test_mixed_devices_are_refused():
    x, w, bias = gaussian(0, 3, 64), any_tensor(1, 32, 64), np.zeros(32, F32)
    with pytest.raises(ValueError, match=r"w is on cpu.*cuda:0"):
        gemm.linear(on("cuda", x), w)
    with pytest.raises(ValueError, match="bias is on cuda:0"):
        gemm.linear(x, w, bias=on("cuda", bias))
    with pytest.raises(ValueError, match="amax is on cuda:0"):
        nvfp4.quantize(x, amax=on("cuda", np.ones((), F32)))


def test_inputs_are_left_alone(device):
    x = gaussian(0, 16, 16, dtype=F32)
    x[0, 0] = np.nan
    given = on(device, x.copy())
    nvfp4.quantize(given)
    assert host(given).tobytes() == x.tobytes()


def test_importing_loads_no_cuda():
    # cuda-bindings 12 makes its empty namespace as Python starts.
    script = (
        "import sys; before = set(sys.modules); import metrale;"
        "print([m for m in set(sys.modules) - before if m.startswith(('cupy', 'cuda'))])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"

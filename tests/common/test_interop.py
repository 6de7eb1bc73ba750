"""Other libraries' arrays, and NCCL. Each test is skipped where its library is missing."""

import os
import runpy
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import (
    ROOT,
    any_tensor,
    assert_same_bytes,
    gaussian,
    host,
    on,
    only_on_a_gpu,
    relative_error,
)

from metrale import fp8kv, gemm, nvfp4, runtime
from metrale.common import interop
from metrale.reference.floats import BF16, F16
from metrale.runtime import foreign_arrays

EXAMPLE = ROOT / "examples" / "shards.py"
CLOCKS = 200_000_000
SPIN = 'extern "C" __global__ void spin(int n) { for (auto t = clock64(); clock64() - t < n;) {} }'
X, W = gaussian(0, 5, 512), any_tensor(1, 256, 512)


def in_torch(torch, array, device):
    return torch.from_numpy(array.view(np.int16)).view(getattr(torch, array.dtype.name)).to(device)


def from_torch(torch, tensor):
    return tensor.view(torch.int16).cpu().numpy().view(BF16)


def hold_up_cupys_stream(cp):
    cp.RawKernel(SPIN, "spin")((1,), (1,), (np.int32(CLOCKS),))


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_torch_tensors_are_used_in_place(torch, device, dtype):
    x, out = (in_torch(torch, a.astype(dtype), device) for a in (X, np.zeros((5, 256))))
    y = gemm.linear(x, W.to(device), out=out)
    assert (y.ctypes.data if device == "cpu" else y.data.ptr) == out.data_ptr()
    assert_same_bytes(from_torch(torch, out).view(dtype), gemm.linear(X.astype(dtype), W))


def test_torchs_fp4_and_fp8_types_make_a_tensor(torch, device):
    codes = torch.from_numpy(W.codes).to(device).view(torch.float4_e2m1fn_x2)
    scales = torch.from_numpy(W.scales).to(device).view(torch.float8_e4m3fn)
    assert_same_bytes(nvfp4.Tensor(codes, scales, on(device, W.global_scale)), W)


@only_on_a_gpu
@pytest.mark.parametrize("slow", ["torch", "cupy"])
@pytest.mark.parametrize("has_out", [False, True])
def test_torch_and_cupy_on_streams_of_their_own(cp, torch, slow, has_out):
    source, w = in_torch(torch, X, "cuda"), W.to("cuda")
    with torch.cuda.stream(torch.cuda.Stream()), cp.cuda.Stream(non_blocking=True):
        for _ in range(2):  # loading a kernel may wait for the GPU, and so hide a fault
            x, out = torch.full_like(source, torch.nan), source.new_full((5, 256), torch.nan)
            torch.cuda.synchronize()
            torch.cuda._sleep(CLOCKS) if slow == "torch" else hold_up_cupys_stream(cp)
            y = gemm.linear(x.copy_(source), w, out=out if has_out else None)
            x.fill_(torch.nan)
            result = out if has_out else torch.from_dlpack(y)
            assert result.data_ptr() == y.data.ptr
            assert_same_bytes(from_torch(torch, result), gemm.linear(X, W))


@only_on_a_gpu
def test_torch_sees_a_write_to_its_pool(cp, torch):
    expected, positions = fp8kv.new_pool(1, 5), np.arange(5)
    fp8kv.write_entries(*expected, X, None, positions)
    rows, places = on("cuda", X), on("cuda", positions)
    with torch.cuda.stream(torch.cuda.Stream()), cp.cuda.Stream(non_blocking=True):
        for _ in range(2):
            pool = [torch.from_dlpack(part) for part in fp8kv.new_pool(1, 5, device="cuda")]
            hold_up_cupys_stream(cp)
            fp8kv.write_entries(*pool, rows, None, places)
            assert_same_bytes(pool[0].cpu().numpy(), expected.codes)


@only_on_a_gpu
def test_torchs_graph_captures_a_call(cp, torch):
    x, w, graph = in_torch(torch, 0 * X, "cuda"), W.to("cuda"), torch.cuda.CUDAGraph()
    out = x.new_empty((5, 256))
    gemm.linear(x, w, out=out)
    with torch.cuda.graph(graph), cp.cuda.Stream.from_external(torch.cuda.current_stream()):
        gemm.linear(x, w, out=out)
    x.copy_(in_torch(torch, X, "cuda"))
    graph.replay()
    assert_same_bytes(from_torch(torch, out), gemm.linear(X, W))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_jax_arrays_are_used_in_place(jax, dtype):
    x = jax.numpy.asarray(X.astype(dtype))
    assert interop.view_of(x).data.ptr == x.unsafe_buffer_pointer()
    y = gemm.linear(x, W.to("cuda"))
    result = jax.numpy.from_dlpack(y)
    assert result.unsafe_buffer_pointer() == y.data.ptr
    assert_same_bytes(np.asarray(result), gemm.linear(X.astype(dtype), W))


@pytest.mark.gpu
@pytest.mark.parametrize("slow", ["jax", "cupy"])
def test_jax_and_cupy_on_streams_of_their_own(cp, jax, slow):
    jnp, source, w = jax.numpy, jax.numpy.asarray(X), W.to("cuda")

    @jax.jit
    def slowly(x, busy):
        for _ in range(8):
            busy = busy @ busy
        return jnp.where(busy[0, 0] == 0, x, jnp.nan)

    zeros = jnp.zeros((8192, 8192) if slow == "jax" else (1, 1))
    with cp.cuda.Stream(non_blocking=True):
        for _ in range(2):
            if slow == "cupy":
                hold_up_cupys_stream(cp)
            y = gemm.linear(slowly(source, zeros), w)
            jax.block_until_ready([source * jnp.nan for _ in range(8)])  # would take x's memory
            assert_same_bytes(np.asarray(jnp.from_dlpack(y)), gemm.linear(X, W))


class Threads:
    """Stands in for NCCL, which refuses two ranks on one GPU."""

    def __init__(self, rank, board, barrier):
        self.rank, self.board, self.barrier = rank, board, barrier

    def _everyones(self, part):
        self.board[self.rank] = host(part).copy()
        self.barrier.wait()
        parts = np.stack(self.board)
        self.barrier.wait()
        return parts

    def all_reduce(self, part, whole):
        whole[...] = sys.modules[type(whole).__module__].asarray(self._everyones(part).sum(axis=0))

    def all_gather(self, part, whole, count):
        assert count == part.size
        whole[...] = sys.modules[type(whole).__module__].asarray(self._everyones(part))


def test_the_examples_shards_add_up(device):
    example, xp = runpy.run_path(str(EXAMPLE)), np if device == "cpu" else runtime.cupy()
    board, barrier = [None] * 3, threading.Barrier(3, timeout=120)
    with ThreadPoolExecutor(3) as pool:
        groups = [Threads(rank, board, barrier) for rank in range(3)]
        results = list(pool.map(lambda g: example["joined"](xp, g, g.rank, 3), groups))
    for y, heads in results:
        assert relative_error(host(y), example["own_experts"](np, 0, 1)) < 2.0**-8
        assert relative_error(host(heads), example["own_context"](np, 0, 1)[0]) < 2.0**-8


@pytest.mark.gpu
def test_the_example_runs_on_nccl(cp):
    if not pytest.importorskip("cupy.cuda.nccl").available:
        pytest.skip("needs NCCL")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    printed = subprocess.check_output([sys.executable, EXAMPLE], env=environment, text=True)
    errors = [float(line.split()[6]) for line in printed.splitlines() if line.startswith("GPU ")]
    assert len(errors) == 2 * cp.cuda.runtime.getDeviceCount()
    assert max(errors) < 2.0**-8


def with_only_the_cuda_array_interface(array):
    return SimpleNamespace(__cuda_array_interface__=array.__cuda_array_interface__, owner=array)


@pytest.fixture
def two_gpus(monkeypatch):
    """A stand-in for CuPy, in which an address tells its GPU. `asarray` copies as CuPy's does."""
    current, holders = [0], {0x100: 0, 0x200: 1}

    @contextmanager
    def on_device(index):
        current.append(index)
        yield
        current.pop()

    def asarray(value):
        address = value.__cuda_array_interface__["data"][0]
        is_here = not address or holders[address] == current[-1]
        data = SimpleNamespace(ptr=address if is_here else 0xC0B1, device_id=current[-1])
        return SimpleNamespace(data=data, base=None)

    cuda = SimpleNamespace(
        getDevice=lambda: current[-1],
        pointerGetAttributes=lambda address: SimpleNamespace(device=holders.get(address, -2)),
    )
    cupy, lent = SimpleNamespace(asarray=asarray, cuda=SimpleNamespace(runtime=cuda)), {}
    monkeypatch.setattr(runtime, "cupy", lambda: cupy)
    monkeypatch.setattr(runtime, "on_device", on_device)
    monkeypatch.setattr(foreign_arrays, "_sources", lent)
    monkeypatch.setattr(
        foreign_arrays, "track", lambda view, source: lent.update({id(view): source})
    )


def lying_at(address, read_only=False):
    return SimpleNamespace(__cuda_array_interface__={"data": (address, read_only)})


@pytest.mark.parametrize(("address", "index"), [(0x100, 0), (0x200, 1), (0, 0)])
def test_an_array_stays_on_its_gpu(two_gpus, address, index):
    data = interop.view_of(lying_at(address)).data
    assert (data.ptr, data.device_id) == (address, index)


def test_an_address_on_no_gpu_is_refused(two_gpus):
    with pytest.raises(ValueError, match="0x300, which is not GPU memory"):
        interop.view_of(lying_at(0x300))


@pytest.mark.parametrize("read_only", [False, True])
def test_an_array_may_say_that_it_is_read_only(two_gpus, read_only):
    assert interop.is_writable(interop.view_of(lying_at(0x100, read_only))) != read_only


@pytest.mark.gpu
def test_jax_arrays_are_read_only(jax):
    assert not interop.is_writable(interop.view_of(jax.numpy.asarray(X)))


@pytest.mark.gpu
def test_a_write_reaches_an_array_on_the_last_gpu(cp):
    with cp.cuda.Device(cp.cuda.runtime.getDeviceCount() - 1):
        source, out = on("cuda", W.scales), cp.zeros(W.scales.T.shape, np.uint8)
    given = [with_only_the_cuda_array_interface(array) for array in (source, out)]
    assert nvfp4.transpose(given[0], out=given[1]).data.ptr == out.data.ptr
    with out.device:
        assert_same_bytes(out, W.scales.T.copy())

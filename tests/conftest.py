import pytest
from hypothesis import HealthCheck, settings

from metrale import runtime

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--real-models", action="store_true", help="also test models from the hub")
    parser.addoption(
        "--stress-seeds",
        metavar="[START:]STOP",
        help="the seeds of test_stress.py; by default just enough to reach each GPU's plans",
    )
    parser.addoption(
        "--record-digests",
        metavar="FILE",
        help="on an H100, write the digests of the kernels' outputs to FILE",
    )


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not runtime.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Runs a test on the twin, and on the kernel."""
    return request.param


@pytest.fixture
def cp():
    return runtime.cupy()


@pytest.fixture
def torch(device):
    module = pytest.importorskip("torch")
    if device == "cuda" and not module.cuda.is_available():
        pytest.skip("torch was built without CUDA")
    return module


@pytest.fixture
def jax(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    module = pytest.importorskip("jax")
    if module.default_backend() != "gpu":
        pytest.skip("JAX was installed without CUDA")
    return module


@pytest.fixture
def nvrtc():
    try:
        return runtime.setup.nvrtc()
    except runtime.Unavailable as error:
        pytest.skip(str(error))

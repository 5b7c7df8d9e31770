import importlib.util
import os

import pytest
import torch

GPU = torch.cuda.is_available()
if not GPU:
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

pytest.register_assert_rewrite("harness", "paging")
from harness import Runner  # noqa: E402

from attnkit import selection  # noqa: E402
from attnkit.backend import BACKENDS  # noqa: E402

if not GPU and importlib.util.find_spec("triton"):
    import interpreting  # noqa: F401

RUNNERS = {"torch-cpu": ("torch", "cpu")}
if GPU:
    RUNNERS |= {name: (name, "cuda") for name in ("hopper", "triton", "torch")}
else:
    RUNNERS |= {"triton-interpreter": ("triton", "cpu"), "torch-device-path": ("torch", "cpu")}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(params=RUNNERS)
def run(request, monkeypatch):
    """Each back end on each device that it has here."""
    if request.param == "torch-device-path":
        monkeypatch.setattr("attnkit.kernels.eager.spans.on_host", lambda problem: False)
    return Runner(*RUNNERS[request.param], name=request.param)


@pytest.fixture(params=["hopper", "triton", "torch", "auto"])
def gpu(request):
    if not GPU:
        pytest.skip("needs a GPU")
    return Runner(request.param, "cuda", name=request.param)


@pytest.fixture(params=["hopper", "triton"])
def kernel(request):
    if not GPU:
        pytest.skip("needs a GPU")
    return Runner(request.param, "cuda", name=request.param)


@pytest.fixture(params=["hopper", "triton"] if GPU else ["triton"])
def eight(request, monkeypatch):
    """Each back end that has 8-bit kernels, made to use them on calls of a test's size."""
    pytest.importorskip("triton")
    monkeypatch.setattr(type(BACKENDS[request.param]), "gains_nothing", lambda *_: None)
    selection.plan.cache_clear()
    yield Runner(request.param, "cuda" if GPU else "cpu", name=request.param)
    selection.plan.cache_clear()


@pytest.fixture
def eager_to_share(monkeypatch):
    """Look for prefixes in caches of a test's size."""
    pytest.importorskip("triton")
    monkeypatch.setattr("attnkit.kernels.paged.config.SHARING_BYTES", 0)
    for cached in (selection.plan, selection.schedule):
        cached.cache_clear()
    yield
    for cached in (selection.plan, selection.schedule):
        cached.cache_clear()

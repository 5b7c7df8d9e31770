import dataclasses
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

RUNNERS = {"torch-cpu": ("torch", "cpu")}
if GPU:
    RUNNERS |= {name: (name, "cuda") for name in ("hopper", "triton", "torch")}
else:
    RUNNERS |= {"triton-interpreter": ("triton", "cpu"), "torch-device-path": ("torch", "cpu")}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def interpreter():
    """Triton's interpreter spends three quarters of its time on checks for overflow that are never raised, and on
    patching its language anew for each call of a helper. And NumPy's float32 products depend on a row's place."""
    if GPU or not importlib.util.find_spec("triton"):
        return
    from triton.runtime import interpreter

    builder, patched = interpreter.interpreter_builder, set()
    patch, launch, dot = interpreter._patch_lang, interpreter.GridExecutor.__call__, builder.create_dot

    def once(function):
        if (kind := "tl" in function.__globals__) not in patched:
            patched.add(kind)
            return patch(function)

    def wide_dot(a, b, total, *rest):
        wide = dot(a, b, dataclasses.replace(total, data=total.data.astype("float64")), *rest)
        return dataclasses.replace(wide, data=wide.data.astype(total.data.dtype))

    builder.options, builder.create_dot = dataclasses.replace(builder.options, sanitize_overflow=False), wide_dot
    interpreter._patch_lang = once
    interpreter.GridExecutor.__call__ = lambda *args, **kwargs: patched.clear() or launch(*args, **kwargs)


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

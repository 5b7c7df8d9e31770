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
from ranks import Ranks  # noqa: E402
from stand_ins import put_in_place  # noqa: E402

from attnkit import dispatch, operators, recalling, registry  # noqa: E402
from attnkit.backend import BACKENDS  # noqa: E402
from attnkit.selection import forget_plans  # noqa: E402

if not GPU and importlib.util.find_spec("triton"):
    import interpreting  # noqa: F401

RUNNERS = {"torch-cpu": ("torch", "cpu")}
if GPU:
    RUNNERS |= {name: (name, "cuda") for name in ("hopper", "triton", "torch")}
else:
    RUNNERS |= {"triton-interpreter": ("triton", "cpu"), "torch-device-path": ("torch", "cpu")}
OUTSIDE = [f"{name}-stand-in" for name in ("flash-attn", "fa3", "fa4", "aiter", "hpu")]
if GPU:
    OUTSIDE += ["fa", "fa3", "cudnn", "flashinfer", "xformers", *(name for name in BACKENDS if name.startswith("sage"))]
else:
    OUTSIDE += ["flashinfer-stand-in", "sage-stand-in"]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def pytest_generate_tests(metafunc):
    if "run" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("outside")
        outside = [name for name in OUTSIDE if marker and name in (marker.args or OUTSIDE)]
        metafunc.parametrize("run", [*RUNNERS, *outside], indirect=True)


@pytest.fixture
def stand_in(monkeypatch):
    """Puts a library's stand-in in its place, and returns the runner of its back end."""

    def install(name):
        backend = put_in_place(monkeypatch, name)
        monkeypatch.setattr(type(BACKENDS[backend]), "wrong_device", lambda self, device: None)
        forget_plans()
        return Runner(backend, "cuda" if GPU else "cpu", name=f"{name} stand-in")

    yield install
    forget_plans()


@pytest.fixture
def own_registry(monkeypatch):
    """Forgets the back ends that a test registers, and the imports that it makes fail."""
    before = dict(BACKENDS)
    monkeypatch.setattr("attnkit.backend.outside.libraries._failures", {})
    yield
    BACKENDS.clear()
    BACKENDS.update(before)
    forget_plans()
    registry._with_processor.cache_clear()


def outside_runner(request):
    if request.param.endswith("-stand-in"):
        return request.getfixturevalue("stand_in")(request.param.removesuffix("-stand-in"))
    if reason := BACKENDS[request.param].missing(torch.device("cuda", 0)):
        pytest.skip(reason)
    # The fa3-fwd wheel has no float16.
    return Runner(request.param, "cuda", request.param, torch.bfloat16 if request.param == "fa3" else torch.float16)


@pytest.fixture
def run(request, monkeypatch):
    """Each back end on each device that it has here. A test that is marked `outside` also gets other libraries'."""
    if request.param in OUTSIDE:
        return outside_runner(request)
    if request.param == "torch-device-path":
        monkeypatch.setattr("attnkit.kernels.eager.spans.on_host", lambda problem: False)
    return Runner(*RUNNERS[request.param], name=request.param)


@pytest.fixture(params=OUTSIDE)
def library(request):
    return outside_runner(request)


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
    forget_plans()
    yield Runner(request.param, "cuda" if GPU else "cpu", name=request.param)
    forget_plans()


@pytest.fixture
def eager_to_share(monkeypatch):
    """Look for prefixes in caches of a test's size."""
    pytest.importorskip("triton")
    monkeypatch.setattr("attnkit.kernels.paged.config.SHARING_BYTES", 0)
    forget_plans()
    yield
    forget_plans()


@pytest.fixture
def calls(monkeypatch):
    """The arguments of each call that reaches attnkit, compiled or not. A model that bypasses it leaves this short."""
    seen, look_up, known = [], dispatch.look_up, recalling._known

    def counting(given, run, *rest):
        def counted(tensors):
            seen.append(arguments | {name: tensors[name] for name in {"bias"} & tensors.keys()})
            return run(tensors)

        arguments = seen[-1] if "q" in given else None
        return known(given, counted if arguments else run, *rest)

    for module in (dispatch, operators):
        monkeypatch.setattr(module, "look_up", lambda plan, given: seen.append(given) or look_up(plan, given))
    monkeypatch.setattr(recalling, "_known", counting)
    recalling._alike.cache_clear()
    yield seen
    recalling._alike.cache_clear()


@pytest.fixture(scope="session")
def ranks():
    yield (pool := Ranks())
    pool.stop()

"""One trial, beside every peer that can run it, timed as its interface is."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...registry import use_backend
from ..accuracy import Sample, StepSample
from ..hooked import flex
from ..lossy import ROW_ERRORS, sage
from ..measurement import OURS, Measurement, excused
from ..peers import Call, compiled, cudnn, peers, sdpa
from ..serving import Served
from ..serving_peers import appending, ragged, serving_peers
from ..timing import Method, race
from ..workloads import Inputs
from .interfaces import direct, new_tokens, paged
from .sample import Trial

Layered = Callable[[int], Any]
"""Takes a layer's number. Its output may come in parts."""

_TRACED = ("sdpa", "fa2")
"""torch.compile knows these. It gets the other peers as an operator, as it does in servers."""
_opaque: list[Callable[[], object]] = []
_library = torch.library.Library("attnkit_bench", "DEF")
_library.define("peer(Tensor(a!) marker) -> ()")


@torch.library.impl(_library, "peer", "CompositeExplicitAutograd")
def _peer(marker: Tensor) -> None:
    _opaque[0]()


torch.library.register_fake("attnkit_bench::peer", lambda marker: None)


def _direct_peers(trial: Trial, x: Inputs) -> dict[str, Callable[[Inputs], Call]]:
    found = {"sdpa": sdpa} | peers(x, True)
    if not x.q.is_cuda or x.q.dtype == torch.float32:
        return found
    if x.variant:
        return {"sdpa": sdpa, "cudnn": cudnn}  # With T5's bias, FlexAttention's kernel does not fit shared memory.
    if x.offsets is not None:
        del found["cudnn"]  # Its packed call takes 50 ms, whatever the size.
        if len(x.offsets) > 5:
            del found["sdpa"]
    if x.rules.window and not x.causal and x.offsets is None:
        found["flex"] = flex(None)
    if x.rules.window and x.causal and importlib.util.find_spec("flashinfer"):
        found["flashinfer"] = ragged
    if trial.precision and importlib.util.find_spec("sageattention"):
        found["sage"] = lambda x: sage(x).call
    return found


def _rivals(trial: Trial, x: Inputs | Served) -> dict[str, Callable[[], Layered]]:
    """What prepares each."""

    def without_layers(prepare: Callable[[Inputs], Call]) -> Layered:
        assert isinstance(x, Inputs)
        call = prepare(x)
        return lambda _: call()

    def with_layers(prepare: Any) -> Layered:
        assert isinstance(x, Served)
        run = prepare(x).run
        if trial.interface != "layer":
            return run
        store = appending(x, *new_tokens(x))
        return lambda layer: store(layer) or run(layer)

    if isinstance(x, Inputs):
        return {name: functools.partial(without_layers, each) for name, each in _direct_peers(trial, x).items()}
    library = "flashinfer " * x.q.is_cuda
    return {library + name: functools.partial(with_layers, each) for name, each in serving_peers(x).items()}


def _under_compile(name: str, run: Layered, q: Tensor) -> Layered:
    if name == "flex":
        return run
    if name in _TRACED:
        traced = compiled(lambda: run(0))
        return lambda _: traced()
    function, marker = compiled(lambda marker: torch.ops.attnkit_bench.peer(marker)), q.new_empty(1)

    def call(layer: int) -> None:
        _opaque[:] = [functools.partial(run, layer)]
        function(marker)

    return call


def measure_trial(trial: Trial, device: torch.device, method: Method, backend: str) -> Measurement:
    """Most peers lack sinks, so all run without. Only the fastest peer of each kind is compiled."""
    device = torch.device("cpu") if trial.interface == "CPU" else device
    x, method = trial.inputs(device), replace(method, eager=trial.interface != "graph")
    plain = x._replace(rules=x.rules._replace(sinks=None))
    kind: Any = StepSample if isinstance(x, Served) else Sample
    sample, layers = kind(plain), range(len(x.layers) if isinstance(x, Served) else 1)
    row_error = (ROW_ERRORS[trial.precision],) if trial.precision else ()

    def error(run: Layered, sample: Any) -> float:
        out = run(0)
        out = torch.cat(out) if isinstance(out, tuple) else out
        return sample.error(out.reshape(*x.q.shape[:-1], -1), *row_error)

    def each_layer(run: Layered) -> None:
        for layer in layers:
            run(layer)

    def timed(runs: dict[str, Layered], method: Method) -> dict[str, float]:
        calls = {name: functools.partial(each_layer, run) for name, run in runs.items()}
        # Sage launches on the default stream, so a graph would miss its kernels.
        return {name: time / len(layers) for name, time in race(calls, device, method, ["sage"]).items()}

    runs, errors, left_out = dict[str, Layered](), dict[str, float](), dict[str, str]()
    for name, prepare in _rivals(trial, plain).items():
        with excused(name, left_out):
            run = prepare()
            errors[name], runs[name] = error(run, sample), run
    if trial.interface == "compile":
        eager, runs = runs, {}
        ranked = sorted(eager, key=timed(eager, replace(method, rounds=1)).__getitem__)
        for name in [name for name in ranked if name in _TRACED][:1] + [n for n in ranked if n not in _TRACED][:1]:
            with excused(name, left_out):
                run = _under_compile(name, eager[name], x.q)
                run(0)
                runs[name] = run
    with use_backend(backend):
        call = paged(trial, x) if isinstance(x, Served) else direct(trial, x)
        own: Any = call if isinstance(x, Served) else lambda _: call()  # type: ignore[call-arg]
        errors[OURS] = error(own, sample if x.rules.sinks is None else kind(x))
        return Measurement(trial, backend, timed({OURS: own, **runs}, method), errors, left_out)

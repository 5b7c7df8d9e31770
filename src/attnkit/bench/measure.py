"""One workload: every candidate's result is checked, and those that pass are timed."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from dataclasses import replace

import torch

from ..api import attention, explain
from ..cache import PagedKVCache
from ..distributed import gather
from ..variant import Variant
from .accuracy import Sample, StepSample
from .adapted import Adapted
from .hooked import Hooked
from .lossy import ROW_ERRORS, Candidate, Lossy
from .measurement import OURS, Measurement, excused
from .models import Model
from .peers import Call, ours, peers
from .serving import Step
from .serving_peers import GRAPHED, Planned, own_ways, serving_peers
from .spread import Spread, kernels, loop
from .sweep.measure import measure_trial
from .sweep.sample import Trial
from .timing import Method, race
from .workloads import Inputs, Workload

PLAIN = "no variant"
IDEAL = f"{OURS}: one device / ranks"
AnyWorkload = Workload | Step | Hooked | Lossy | Adapted | Model | Spread | Trial
MODEL_DRIFT = 0.1
"""Two right kernels round differently, and dozens of bfloat16 layers grow that to a few percent."""


def measure(
    workload: Workload,
    device: torch.device,
    method: Method,
    backend: str = "auto",
    rivals: dict[str, Callable[[Inputs], Call]] | None = None,
    variant: Variant | None = None,
) -> Measurement:
    """`rivals` are by default all peers that are installed. A wrong result of attnkit's own raises."""
    x = workload.inputs(device)._replace(variant=variant)
    own = ours(x, backend)
    out, sample = own(), Sample(x)
    calls: dict[str, Callable[[], object]] = {OURS: own}
    errors, left_out = {OURS: sample.error(out)}, dict[str, str]()
    for name, prepare in (peers(x, method.eager) if rivals is None else rivals).items():
        with excused(name, left_out):
            call = prepare(x)
            errors[name], calls[name] = sample.error(call()), call
    if variant and not rivals:
        plain = x._replace(variant=None)
        calls[PLAIN], errors[PLAIN] = ours(plain, backend), Sample(plain).error(ours(plain, backend)())
    offsets = dict.fromkeys(["cu_seqlens_q", "cu_seqlens_k"], x.offsets) | {
        "max_seqlen_q": x.lengths and max(x.lengths)
    }
    chosen = explain(*x[:3], **offsets, causal=x.causal, variant=variant, backend=backend).backend
    # Capturing cuDNN's packed call fails.
    times = race(calls, device, method, uncapturable=["cudnn"] if x.lengths else [])
    return Measurement(workload, chosen, times, errors, left_out)


def measure_step(
    step: Step, device: torch.device, method: Method, backend: str = "auto", variant: Variant | None = None
) -> Measurement:
    """A call for each layer in turn, so that the caches rotate. Or the step's planning, as the host sees it."""
    plain = step.inputs(device)
    x = plain._replace(variant=variant)
    sample, layers = StepSample(x), range(len(x.layers))
    ways = {OURS + suffix: way for suffix, way in own_ways(x, backend).items() if not (variant and suffix)}
    errors, left_out = {name: sample.error(way.output()) for name, way in ways.items()}, dict[str, str]()
    if variant:
        ways[PLAIN] = own_ways(plain, backend)[""]
        errors[PLAIN] = StepSample(plain).error(ways[PLAIN].output())
    for name, prepare in ({} if variant else serving_peers(x)).items():
        with excused(name, left_out):
            way = prepare(x)
            errors[name], ways[name] = sample.error(way.output()), way

    def each_layer(way: Planned) -> None:
        for layer in layers:
            way.run(layer)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if step.planning:
            plans = {name + suffix: plan for name, way in ways.items() for suffix, plan in way.plans}
            times = race(plans, device, method, uncapturable=plans.keys() - {OURS + GRAPHED})
        else:
            calls = {name: functools.partial(each_layer, way) for name, way in ways.items()}
            times = {name: time / len(layers) for name, time in race(calls, device, method).items()}
    chosen = explain(x.q, PagedKVCache(*x.layers[0]), x.page_table, x.kv_lens, cu_seqlens_q=x.offsets, backend=backend)
    return Measurement(step, chosen.backend, times, errors, left_out)


def measure_lossy(workload: Lossy, device: torch.device, method: Method, backend: str = "auto") -> Measurement:
    """A sparse call is checked within the blocks that it keeps, so its error is only that of its precision."""
    x = workload.base.inputs(device)
    explanation, dense = explain(*x[:3], backend=backend, **workload.options(x)), Sample(x)

    def error(candidate: Candidate) -> float:
        sample = Sample(x._replace(variant=candidate.mask)) if candidate.mask else dense
        return sample.error((candidate.checked or candidate.call)(), candidate.row_error)

    predicts = not any(note.startswith("dense") for note in explanation.notes)
    own = {OURS + suffix: candidate for suffix, candidate in workload.ours(x, backend, predicts).items()}
    calls, errors = {name: one.call for name, one in own.items()}, {name: error(one) for name, one in own.items()}
    left_out = dict[str, str]()
    for name, prepare in workload.rivals(x).items():
        with excused(name, left_out):
            candidate = prepare(x)
            errors[name], calls[name] = error(candidate), candidate.call
    # These two launch on the default stream, so a graph would miss their kernels.
    times = race(calls, device, method, uncapturable=["sage", "sparge"])
    return Measurement(workload, f"{explanation.backend} {explanation.precision}", times, errors, left_out)


def measure_adapted(workload: Adapted, device: torch.device, method: Method) -> Measurement:
    """As Python calls, since it is their host time that differs."""
    x = workload.base.inputs(device)
    direct, sample = workload.direct(x), Sample(x)
    calls = {OURS: ours(x, workload.backend), "direct": direct.call}
    errors = {name: sample.error(call(), direct.row_error) for name, call in calls.items()}
    return Measurement(workload, workload.backend, race(calls, device, replace(method, eager=True)), errors, {})


@torch.inference_mode()
def measure_model(workload: Model, device: torch.device, method: Method, backend: str) -> Measurement:
    """As Python calls. The error is against the model's own attention."""
    prepare = workload.prepare(device, backend)
    calls = {OURS: prepare(None), workload.rival: prepare(workload.rival)}
    out, theirs = (call().float() for call in calls.values())
    if not (error := float((out - theirs).norm() / theirs.norm())) < MODEL_DRIFT:
        raise ArithmeticError(f"{workload} differs from the same model on {workload.rival} by {error:.2g}")
    return Measurement(workload, backend, race(calls, device, replace(method, eager=True)), {OURS: error}, {})


def measure_spread(workload: Spread, device: torch.device, method: Method, backend: str) -> Measurement:
    """As Python calls, beside a ring of each peer's kernel. A replay is also beside the one-device call."""
    x, size, left_out = workload.base.inputs(device), workload.size, dict[str, str]()
    if x.lengths is not None or x.q.shape[1] < size:
        raise ValueError("a distributed workload is a dense batch with a query for each rank")
    rank, sample = size // 2 if workload.ranks else torch.distributed.get_rank(), Sample(x)
    whole = functools.partial(attention, *x[:3], causal=x.causal, precision=workload.precision, backend=backend)
    own = {"": workload.replayed(x, rank, backend=backend)} if workload.ranks else workload.real(x, backend)

    def error(call: Call) -> float:
        if not workload.ranks:
            return sample.error(gather(call(), layout=workload.layout))
        rows = workload.shard(torch.arange(x.q.shape[1], device=device)[None], rank)[0]
        return Sample(x, rows).error(call(), ROW_ERRORS.get(workload.precision))

    calls = {OURS + suffix: call for suffix, call in own.items()}
    errors = {name: error(call) for name, call in calls.items()}
    for name, kernel in kernels(device).items():
        with excused(name, left_out):
            call = loop(workload, x, rank, kernel)
            errors[name], calls[name] = error(call), call
    if workload.ranks:
        errors[IDEAL], calls[IDEAL] = sample.error(whole(), ROW_ERRORS.get(workload.precision)), whole

    def slowest(seconds: float) -> float:
        return seconds if workload.ranks else float(gather(torch.tensor([seconds], device=device), dim=0).max())

    times = race(calls, device, replace(method, eager=True), slowest=slowest)
    times = {name: time / (size if name == IDEAL else 1) for name, time in times.items()}
    return Measurement(workload, backend, times, errors, left_out)


def measure_any(workload: AnyWorkload, device: torch.device, method: Method, backend: str) -> Measurement:
    if isinstance(workload, Workload):
        return measure(workload, device, method, backend)
    if isinstance(workload, Trial):
        return measure_trial(workload, device, method, backend)
    if isinstance(workload, Spread):
        return measure_spread(workload, device, method, backend)
    if isinstance(workload, Model):
        return measure_model(workload, device, method, backend)
    if isinstance(workload, Adapted):
        return measure_adapted(workload, device, method)
    if isinstance(workload, Lossy):
        return measure_lossy(workload, device, method, backend)
    if isinstance(workload, Step):
        return measure_step(workload, device, method, backend)
    base, variant = workload.base, workload.variant(device)
    if isinstance(base, Step):
        return replace(measure_step(base, device, method, backend, variant), workload=workload)
    return replace(measure(base, device, method, backend, workload.rivals(), variant), workload=workload)

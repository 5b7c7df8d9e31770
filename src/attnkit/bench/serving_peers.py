"""Ways to run a step over a paged cache. FlashInfer's are planned beforehand, and told all that they can use."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..api import attention, paged_attention, plan
from ..cache import PagedKVCache
from .peers import Call, sdpa
from .serving import Served
from .workloads import Inputs

GRAPHED = " in a graph"
DENSE_FROM = 1024
"""Prefill of this many tokens is also timed as a dense call, which shows what the pages cost."""


class Planned(NamedTuple):
    run: Callable[[int], Tensor | tuple[Tensor, ...]]
    """Takes a layer's number. The output may come in parts, to be joined."""
    plans: tuple[tuple[str, Callable[[], object]], ...] = ()
    """Its ways to plan, by the ends of their names."""

    def output(self) -> Tensor:
        out = self.run(0)
        return out if isinstance(out, Tensor) else torch.cat(out)


def own_ways(x: Served, backend: str) -> dict[str, Planned]:
    """The plain call, which plans for itself, and then its variations, by the ends of their names."""
    caches = [PagedKVCache(k, v, x.scale, x.scale) for k, v in x.layers]
    options: dict[str, Any] = {"cu_seqlens_q": x.offsets, "causal": True, "variant": x.variant, "backend": backend}
    shared = plan(x.q, caches[0], x.page_table, x.kv_lens, **options)

    def way(**more: Any) -> Callable[[int], Tensor]:
        return lambda layer: paged_attention(x.q, caches[layer], x.page_table, x.kv_lens, **options, **more)

    ways = {
        "": Planned(way(), (("", shared.refresh), (GRAPHED, shared.refresh))),
        " planned": Planned(way(plan=shared)),
    }
    if x.q.is_cuda and backend != "torch":
        ways[" invariant"] = Planned(way(batch_invariant=True))
    (count, new, _), *others = x.step.requests
    if new >= DENSE_FROM and not others:
        q, k, v = map(torch.cat, zip(*(x.dense(i)[:3] for i in range(count)), strict=True))
        ways[" dense"] = Planned(lambda _: attention(q, k, v, causal=True, backend=backend).flatten(0, 1))
    return ways


def _workspace(x: Served | Inputs) -> Tensor:
    return x.q.new_zeros(256 << 20, dtype=torch.uint8)


def _listed(x: Served, table: Tensor, lens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Offsets into a flat list of pages, that list, and each last page's length."""
    size = x.step.page_size
    used = torch.arange(table.shape[1], device=table.device) * size < lens[:, None]
    return F.pad(used.sum(1).cumsum(0), (1, 0)).int(), table[used], (lens - 1) % size + 1


def _offsets(x: Served) -> Tensor:
    return torch.arange(len(x.q) + 1, dtype=torch.int32, device=x.q.device) if x.offsets is None else x.offsets


def _rules(x: Served | Inputs) -> dict[str, Any]:
    x.rules.refuse("sinks")
    given = {"window_left": x.rules.window and x.rules.window[0], "logits_soft_cap": x.rules.softcap}
    return {name: value for name, value in given.items() if value}


def _planned(x: Served, wrapper: Any, *arguments: Any, **options: Any) -> Planned:
    options |= {"q_data_type": x.q.dtype, "kv_data_type": x.layers[0][0].dtype}
    options |= _rules(x)
    prepare = functools.partial(wrapper.plan, *arguments, **options)
    # Its planner works on the host, so it is faster if the metadata is there already.
    on_host = functools.partial(wrapper.plan, *tree_map_only(Tensor, Tensor.cpu, arguments), **options)
    plans = (("", prepare), (" on host", on_host)) if x.step.planning else ()
    for _, each in plans:
        each()
    prepare()
    scales = {"k_scale": x.scale, "v_scale": x.scale} if x.scale else {}
    return Planned(lambda layer: wrapper.run(x.q, x.layers[layer], **scales), plans)


def _shape(x: Served) -> tuple[int, int, int, int]:
    return x.step.heads, x.step.kv_heads, x.step.dim, x.step.page_size


def decode(x: Served) -> Planned:
    import flashinfer

    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(_workspace(x), use_tensor_cores=True)
    return _planned(x, wrapper, *_listed(x, x.page_table, x.kv_lens), *_shape(x))


def prefill(backend: str, x: Served) -> Planned:
    import flashinfer

    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(_workspace(x), backend=backend)
    return _planned(x, wrapper, _offsets(x), *_listed(x, x.page_table, x.kv_lens), *_shape(x), causal=True)


def balanced(x: Served) -> Planned:
    import flashinfer

    heads, kv_heads, dim, page_size = _shape(x)
    pages = _listed(x, x.page_table, x.kv_lens)[:2]
    arguments = (_offsets(x), *pages, x.kv_lens, heads, kv_heads, dim, dim, page_size)
    run, plans = _planned(x, flashinfer.BatchAttention(), *arguments, causal=x.offsets is not None)
    return Planned(lambda layer: run(layer)[0], plans)


def xqa(x: Served) -> Planned:
    from flashinfer.decode import xqa_batch_decode_with_kv_cache as run

    x.rules.refuse("softcap")
    scale, options = x.scale or 1.0, _rules(x)
    rest = (_workspace(x), x.page_table, x.kv_lens, max(x.step.lengths()[1]), scale * x.step.dim**-0.5, scale)
    return Planned(lambda layer: run(x.q, x.layers[layer], *rest, **options))


def cascade(x: Served) -> Planned:
    import flashinfer

    shared, rows = x.step.shared, _offsets(x)
    prefix = _listed(x, x.page_table[:1], torch.full_like(x.kv_lens[:1], shared))
    rest = _listed(x, x.page_table[:, shared // x.step.page_size :], x.kv_lens - shared)
    wrapper = flashinfer.MultiLevelCascadeAttentionWrapper(2, _workspace(x))
    return _planned(x, wrapper, [rows[[0, -1]], rows], *zip(prefix, rest, strict=True), *_shape(x))


def _apart(x: Served) -> tuple[Served, Served]:
    """A step's first request, which is its prefill, and the rest, which decode."""
    new = x.step.requests[0][1]
    rows = torch.tensor([0, new], dtype=torch.int32, device=x.q.device)
    first = x._replace(q=x.q[:new], page_table=x.page_table[:1], kv_lens=x.kv_lens[:1], offsets=rows)
    return first, x._replace(q=x.q[new:], page_table=x.page_table[1:], kv_lens=x.kv_lens[1:], offsets=None)


def two_calls(x: Served) -> Planned:
    first, rest = _apart(x)
    runs: list[Any] = [prefill("fa3", first).run, decode(rest).run]
    return Planned(lambda layer: tuple(run(layer) for run in runs))


def pod(x: Served) -> Planned:
    import flashinfer

    parts, wrapper = _apart(x), flashinfer.BatchPODWithPagedKVCacheWrapper(_workspace(x))
    lists = [each for part in parts for each in (_offsets(part), *_listed(part, part.page_table, part.kv_lens))]
    wrapper.plan(*lists, *_shape(x), q_data_type=x.q.dtype, kv_data_type=x.q.dtype)
    x.rules.refuse(*x.rules._fields)
    return Planned(lambda i: wrapper.run(parts[0].q, x.layers[i], parts[1].q, x.layers[i], causal_p=True))


def latent(backend: str, x: Served) -> Planned:
    import flashinfer

    heads, _, dim, page_size = _shape(x)
    width = x.layers[0][1].shape[3]
    wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(_workspace(x), backend=backend)
    lists = (_offsets(x), *_listed(x, x.page_table, x.kv_lens)[:2], x.kv_lens.cpu())
    causal = x.offsets is not None
    wrapper.plan(*lists, heads, width, dim - width, page_size, causal, dim**-0.5, x.q.dtype, x.q.dtype)
    q = x.q.split(width, 2)
    keys = [k[:, :, 0].split(width, 2) for k, _ in x.layers]
    return Planned(lambda layer: wrapper.run(query=q, kv_cache=keys[layer]))


def ragged(x: Inputs) -> Call:
    """With no pages. It has the windows that some builds of FlashAttention-3 lack."""
    import flashinfer

    q, k, v = (t.flatten(0, -3) for t in x[:3])
    whole = (torch.arange(len(x.q) + 1, dtype=torch.int32, device=q.device) * t.shape[1] for t in x[:2])
    offsets = whole if x.offsets is None else (x.offsets, x.offsets)
    wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(_workspace(x), backend="fa3")
    wrapper.plan(*offsets, q.shape[1], *k.shape[1:], causal=x.causal, q_data_type=q.dtype, **_rules(x))
    return functools.partial(wrapper.run, q, k, v)


def gathered(x: Served) -> Planned:
    """SDPA on a copy of each request's pages, which is all that there is for a CPU."""

    def run(layer: int) -> tuple[Tensor, ...]:
        own = x._replace(layers=[x.layers[layer]])
        return tuple(sdpa(own.dense(request))()[0] for request in range(len(x.kv_lens)))

    return Planned(run)


def appending(x: Served, k: Tensor, v: Tensor) -> Callable[[int], None]:
    """Stores the step's new tokens in a layer."""
    import flashinfer

    offsets, pages, last = _listed(x, x.page_table, x.kv_lens)
    places = flashinfer.get_batch_indices_positions(_offsets(x), x.kv_lens, len(k))
    return lambda layer: flashinfer.append_paged_kv_cache(k, v, *places, x.layers[layer], pages, offsets, last)


def serving_peers(x: Served) -> dict[str, Callable[[Served], Planned]]:
    if not x.q.is_cuda:
        return {"sdpa": gathered}
    if not importlib.util.find_spec("flashinfer"):
        return {}
    kernel = latent if x.step.latent else prefill
    found: dict[str, Callable[[Served], Planned]] = {name: functools.partial(kernel, name) for name in ("fa2", "fa3")}
    if x.step.latent:
        return found
    if x.offsets is None:
        found = {"decode": decode, "xqa": xqa}
    if x.scale is None:
        found["balanced"] = balanced
    if x.offsets is not None and [new > 1 for _, new, _ in x.step.requests[:2]] == [True, False]:
        found |= {"two calls": two_calls, "pod": pod}
    if x.step.shared:
        found["cascade"] = cascade
    return found

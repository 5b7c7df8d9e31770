"""After `precompile`, no size needs another kernel."""

import random

import paging
import pytest
import torch
from conftest import GPU
from harness import Runner

import attnkit
from attnkit import selection

TOKENS, SEQUENCES = 3000, 40
SHAPE = {"heads": 4, "kv_heads": 2}
RUN = Runner("auto" if GPU else "triton", "cuda" if GPU else "cpu", "auto")


@pytest.fixture
def kernels(monkeypatch):
    """Each that a plan has loaded."""
    program, found = pytest.importorskip("attnkit.kernels.program").Program, set()
    load = program.load

    def noted(self):
        found.update(launch.identity for launch in self.launches + self.spares)
        return load(self)

    monkeypatch.setattr(program, "load", noted)
    return found


def empty(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype, device=RUN.device)


def dense(count, queries, keys):
    return {"q": empty(count, queries, 4, 64), "k": empty(count, keys, 2, 64), "v": empty(count, keys, 2, 64)}


def biased(count, queries, keys):
    mask = empty(count, 1, 1, keys, dtype=torch.bool)
    return dense(count, queries, keys) | {"bias": empty(1, 4, queries, keys), "mask": mask}


def packed(count, queries, keys):
    offsets = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), RUN.ints([0] * (count + 1)))
    return {name: x.flatten(0, 1) for name, x in dense(count, queries, keys).items()} | offsets | {"causal": True}


def paged(count, queries, keys):
    cache, table = attnkit.PagedKVCache(*empty(2, 9, 16, 2, 64)), RUN.ints([0]).repeat(count, keys // 16 + 1)
    q, lens, offsets = empty(count * queries, 4, 64), RUN.ints([0] * count), RUN.ints([0] * (count + 1))
    return attnkit.api.paged_arguments(q, cache, table, lens, offsets, causal=True)


@pytest.mark.parametrize("kind", [dense, biased, packed, paged])
def test_no_other_size_needs_a_new_kernel(kernels, kind):
    def plan(*sizes):
        selection.look_up(selection.plan, kind(*sizes) | {"backend": RUN.backend})

    attnkit.precompile(lambda: plan(2, 5, 9), max_tokens=TOKENS, max_sequences=SEQUENCES)
    ready, rng = set(kernels), random.Random(0)
    for _ in range(150):
        count, queries, keys = (round(most ** rng.random()) for most in (SEQUENCES, TOKENS, TOKENS))
        plan(count, queries + 1, max(queries + 1, keys))
    assert kernels == ready and len(ready) > 3


def test_a_planned_step_through_a_layer(kernels):
    layer = attnkit.nn.DecoderAttention(4, 64, 2, backend=RUN.backend)

    def decode(lens):
        step = paging.step(RUN, lens, **SHAPE)
        q, new = step.q.flatten(1), step.q[:, :2].flatten(1)
        out = layer(q, new, new, *step.arguments[1:], plan=layer.plan(q, *step.arguments[1:]))
        step.assert_right(out.view_as(step.q), None, return_lse=False)

    attnkit.precompile(lambda: decode([3]), max_tokens=100, max_sequences=SEQUENCES)
    ready = set(kernels)
    decode([20] * 35)
    assert kernels == ready


@pytest.mark.parametrize(
    ("example", "sizes", "error", "message"),
    [
        (None, {}, TypeError, "example must be a function"),
        (lambda: None, {}, ValueError, "made no call to attnkit"),
        (lambda: None, {"max_tokens": 0}, ValueError, "max_tokens must be a positive int"),
        (lambda: None, {"max_sequences": 2.0}, ValueError, "max_sequences must be a positive int"),
    ],
)
def test_bad_arguments(example, sizes, error, message):
    with pytest.raises(error, match=message):
        attnkit.precompile(example, **{"max_tokens": 8} | sizes)

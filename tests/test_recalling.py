"""A call that is like an earlier one goes straight to that one's plan. Any that differs must not."""

import gc
import random
import time
import weakref

import paging
import pytest
import torch
from conftest import GPU
from harness import Runner, same
from torch.overrides import BaseTorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

import attnkit
from attnkit import dispatch, recalling, variants
from attnkit.selection import forget_plans, plan, signature
from attnkit.unrolling import unrolled

RUN = Runner("auto", "cuda" if GPU else "cpu", "auto")


@pytest.fixture
def looked_up(monkeypatch):
    seen, look_up = [], dispatch.look_up
    monkeypatch.setattr(dispatch, "look_up", lambda *given: seen.append(1) or look_up(*given))
    forget_plans()
    return seen


def test_equal_options_and_other_tensors_are_recognised(looked_up):
    for _ in range(3):
        q, k, v, offsets = RUN.packed([5, 9])
        offsets["cu_seqlens_k"] = offsets["cu_seqlens_q"]
        options = {"scale": float("0.3"), "window": [3, 0], "variant": variants.alibi(RUN.randn(1)), **offsets}
        RUN.check(q, k, v, **options)
    assert len(looked_up) == 1


def test_layers_that_take_turns_are_all_recognised(looked_up):
    inputs = RUN.dense(9, 9)
    for window in [(2, 0), (4, 0), None] * 3:
        RUN.check(*inputs, window=window)
    assert len(looked_up) == 3


def test_calls_are_alike_only_if_their_keys_are_equal():
    """Each remembered run says which key it was made for."""
    rng, base = random.Random(0), RUN.randn(2, 4, 2, 32)
    tensors = [base[..., :16], base[..., 16:], base[..., 1:17], base[..., ::2], base[:1, ..., :16]]
    tensors += [base[..., :16].clone(), base.float()[..., :16], base.to("meta")[..., :16]]
    choices = dict.fromkeys("kv", tensors) | {
        "page_table": [None, RUN.ints([[0]])],
        "causal": [None, True, 1, 1.0, False, torch.tensor(True)],
        "window": [None, (1, 0), [1, 0], (True, False), (1.0, 0), (2, 0)],
        "longest": [None, 0, 3, 4, 5],
    }
    forget_plans()
    arguments, hits = {"q": tensors[0]} | {name: values[0] for name, values in choices.items()}, 0
    for _ in range(3000):
        name = rng.choice(list(choices))
        arguments[name] = rng.choice(choices[name])
        with attnkit.use_backend(rng.choice(["auto"] * 9 + ["torch"])):
            key = signature(arguments)[0]
            if found := recalling.recall(arguments):
                assert found[0] == key
                hits += 1
            else:
                recalling.remember(arguments, lambda tensors, key=key: (key, None))
    forget_plans()
    assert hits > 300


def test_a_window_that_is_changed_in_place():
    inputs, window = RUN.dense(9, 9), [1, 0]
    for window[0] in (1, 1, 5):
        RUN.check(*inputs, window=window)


@pytest.mark.parametrize(
    ("wrong", "error"),
    [({"causal": 1}, TypeError), ({"window": (1.0, 0)}, (TypeError, ValueError)), ({"q": None}, TypeError)],
)
def test_a_wrong_call_is_refused_after_a_right_one(wrong, error):
    right = dict(zip("qkv", RUN.dense(9, 9), strict=True), causal=True, window=(1, 0))
    attnkit.attention(**right)
    with pytest.raises(error):
        attnkit.attention(**right | wrong)


def test_out_is_claimed_on_every_call():
    q, k, v, out = RUN.randn(4, 1, 9, 1, 64)
    for _ in range(2):
        version = out._version
        assert attnkit.attention(q, k, v, out=out).data_ptr() == out.data_ptr() and out._version > version
    with pytest.raises(ValueError, match="out shares memory with k"):
        attnkit.attention(q, k, v, out=k)


def test_autograd_sees_a_call_that_ran_without_it_before():
    (q, k, v), sinks = RUN.dense(9, 9), torch.nn.Parameter(RUN.randn(1))
    with torch.no_grad():
        attnkit.attention(q, k, v, sinks=sinks)
    with pytest.raises(RuntimeError, match="forward only"):
        attnkit.attention(q, k, v, sinks=sinks).sum().backward()


@pytest.mark.parametrize("mode", [BaseTorchFunctionMode, lambda: FlopCounterMode(display=False)])
def test_under_torchs_modes(mode):
    """On an H100 the call is long enough to zero a counter, which is an operation that the mode sees."""
    inputs = RUN.dense(*[4096 if GPU else 9] * 2, heads=32, dim=128)
    want = attnkit.attention(*inputs, causal=True)
    with mode():
        results = [attnkit.attention(*inputs, causal=True) for _ in range(2)]
    assert all(same(out, want) for out in results)


def test_what_an_unrolled_function_calls_may_import():
    assert unrolled([], ["return parse('7', '%d').tm_mday"], {"parse": time.strptime})() == 7


def test_no_tensor_is_kept():
    forget_plans()
    s, slopes = paging.step(RUN, [40, 7]), RUN.randn(4)
    s(variant=variants.alibi(slopes))
    s.cache.append(*RUN.randn(2, 2, 1, 64), s.table, s.lens)
    held = [weakref.ref(x) for x in (s.q, s.cache.key, s.table, s.lens, slopes)]
    del s, slopes
    gc.collect()
    assert plan.cache_info().currsize == 1 and not any(x() is not None for x in held)


def test_a_latent_cache_and_one_whose_values_lie_elsewhere():
    latent = paging.step(RUN, [40, 7], dim=64, v_dim=32, layout="latent")
    latent.check()
    latent.cache.value = (2 * latent.cache.key)[..., :32]
    latent.check()


def test_plans_that_share_a_graph_keep_their_own_arguments(kernel):
    """All are queued behind a wait, so each sets the graph's arguments while earlier launches have yet to run."""
    steps = [paging.step(kernel, [900 + 50 * i, 70] * (1 + i % 3)) for i in range(6)]
    wanted, streams = [s.check()[0] for s in steps], [torch.cuda.Stream() for _ in range(2)]
    torch.cuda.synchronize()
    results = []
    for turn in range(60):
        with torch.cuda.stream(streams[turn % 5 % 2]):
            torch.cuda._sleep(30_000_000 * (turn < 2))
            results.append(steps[turn % 6]()[0])
    torch.cuda.synchronize()
    assert all(same(out, wanted[turn % 6]) for turn, out in enumerate(results))

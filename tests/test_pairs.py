"""Every pair of features meets in some case, which runs at random lengths against the oracle."""

import itertools
import random

import paging
import pytest
import torch
from conftest import GPU
from harness import assert_near
from hooked import variants

import attnkit
from attnkit.backend import BACKENDS
from attnkit.selection import forget_plans
from attnkit.sparse import Blocks

FEATURES = {
    "layout": ["dense", "padded", "packed", "paged"],
    "dtype": ["bfloat16", "float16", "float32"],
    "dims": [(64, 64), (72, 72), (128, 128), (192, 128)],
    "heads": [(2, 2), (4, 2), (3, 1)],
    "queries": ["one", "few", "many"],
    "storage": ["plain", "heads first"],
    "band": [None, "causal", "window", "offsets"],
    "scale": [None, -0.1],
    "softcap": [None, 3.0],
    "sinks": [None, True],
    "bias": [None, True],
    "mask": [None, "pairs", "keys"],
    "variant": [None, "relative", "documents", "vectors", "ending", "no softmax"],
    "blocks": [None, 64, (24, 40)],
    "precision": [None, "int8", "fp8"],
    "batch_invariant": [None, True],
    "cache": [None, "fp8", "drafts"],
}
LONGEST = 700 if GPU else 90


def clash(a, b):
    """Whether two (feature, value) cannot meet."""
    pair = dict([a, b])
    lossy, paged = pair.get("precision"), pair.get("layout", "paged") == "paged"
    return bool(
        (pair.get("cache") and (not paged or lossy))
        or (pair.get("cache") == "fp8" and pair.get("dtype") == "float32")
        or (pair.get("sinks") and pair.get("variant") == "no softmax")
        or (lossy and (pair.get("layout") == "paged" or pair.get("dtype") == "float32"))
        or (lossy and (pair.get("batch_invariant") or pair.get("dims") == (192, 128)))
    )


def covering(seed=0):
    """Greedily: each case takes the values that add the most pairs that no case has yet."""
    rng, values = random.Random(seed), [(name, value) for name, each in FEATURES.items() for value in each]
    left = {
        frozenset(pair): None
        for pair in itertools.combinations(values, 2)
        if pair[0][0] != pair[1][0] and not clash(*pair)
    }
    while left:
        case = list(next(iter(left)))
        for name in rng.sample(list(FEATURES), len(FEATURES)):
            if name not in dict(case):
                able = [
                    x for x in rng.sample(values, len(values)) if x[0] == name and not any(clash(x, y) for y in case)
                ]
                case.append(max(able, key=lambda x: sum(frozenset((x, y)) in left for y in case)))
        for pair in itertools.combinations(case, 2):
            left.pop(frozenset(pair), None)
        yield {name: dict(case)[name] for name in FEATURES}


CASES = list(covering())


def options_of(run, case, q, q_lens, kv_lens):
    count, (heads, dim), keys = len(kv_lens), q.shape[-2:], max(kv_lens)
    options = {name: case[name] for name in ("scale", "softcap", "batch_invariant")}
    options |= {
        None: {},
        "causal": {"causal": True},
        "window": {"window": (LONGEST // 4, 5)},
        "offsets": {"causal": True, "q_offset": run.ints([(k - n) // 2 for n, k in zip(q_lens, kv_lens, strict=True)])},
    }[case["band"]]
    pairs = (count, heads, q.shape[1], keys) if q.ndim == 4 else (len(q), heads, keys)
    each_key = (count, 1, 1, keys) if q.ndim == 4 else (keys,)
    blocks = (
        count,
        heads,
        *(
            -(-n // side)
            for n, side in zip((max(q_lens), keys), torch.tensor(case["blocks"] or 1).expand(2).tolist(), strict=True)
        ),
    )
    makers = {
        "sinks": lambda: run.randn(heads),
        "bias": lambda: run.randn(*pairs),
        "mask": lambda: run.randn(*(pairs if case["mask"] == "pairs" else each_key)) > -1,
        "variant": lambda: variants(run.device, count, LONGEST, dim)[case["variant"]],
    }
    options |= {name: make() for name, make in makers.items() if case[name]}
    if case["blocks"]:
        options["sparsity"] = Blocks(run.randn(*blocks) > -0.7, case["blocks"])
    if case["cache"] == "drafts":
        options["draft_mask"] = run.randn(len(q), 5) > -0.5
    return {name: x for name, x in options.items() if x is not None}


def check(run, case, lengths):
    dtype = getattr(torch, case["dtype"].replace("bfloat", "float" if run.name == "triton-interpreter" else "bfloat"))
    most = {"one": 1, "few": 5, "many": LONGEST}[case["queries"]]
    kv_lens = [keys for _, keys in lengths]
    q_lens = [max(round(min(most, keys) * share), 1) for share, keys in lengths]
    shape = dict(zip(("heads", "kv_heads", "dim", "v_dim"), (*case["heads"], *case["dims"]), strict=True), dtype=dtype)
    if case["layout"] == "paged":
        scales = {"cache_dtype": paging.FP8[0], "k_scale": 0.5, "v_scale": 2.0} if case["cache"] == "fp8" else {}
        step = paging.step(run, kv_lens, None if most == 1 else q_lens, layout=case["storage"], **shape, **scales)
        return step.check(**options_of(run, case, step.q, q_lens, kv_lens))
    if case["layout"] == "packed":
        *tensors, batch = run.packed(q_lens, kv_lens, **shape)
    elif case["layout"] == "padded":
        tensors = run.dense(max(q_lens), max(kv_lens), len(lengths), **shape)
        batch = {"q_lens": run.ints(q_lens), "kv_lens": run.ints(kv_lens)}
    else:
        q_lens, kv_lens, batch = q_lens[:1] * len(lengths), kv_lens[:1] * len(lengths), {}
        tensors = run.dense(q_lens[0], kv_lens[0], len(lengths), **shape)
    if case["storage"] == "heads first":
        tensors = [x.transpose(-2, -3).contiguous().transpose(-2, -3) for x in tensors]
    options = batch | options_of(run, case, tensors[0], q_lens, kv_lens)
    used = attnkit.explain(*tensors, precision=case["precision"], backend=run.backend, **options).precision
    if used == "exact":
        return run.check(*tensors, **options)
    return assert_near(*run(*tensors, precision=used, **options), *tensors, used, slack=2, **options)


@pytest.fixture
def any_size_gains(monkeypatch):
    for name in ("hopper", "triton"):
        monkeypatch.setattr(type(BACKENDS[name]), "gains_nothing", lambda *_: None)
    forget_plans()
    yield
    forget_plans()


@pytest.mark.usefixtures("any_size_gains")
@pytest.mark.parametrize("number", range(len(CASES)))
def test_pairs(run, number):
    """Lengths are odd, so that they share a kernel."""
    rng = random.Random(number)
    for _ in range(3 if GPU else 2):
        check(run, CASES[number], [(rng.uniform(0.3, 1), rng.randrange(LONGEST // 6, LONGEST) | 1) for _ in range(3)])


def test_all_pairs_that_can_meet_do():
    for a, b in itertools.combinations([(name, value) for name, each in FEATURES.items() for value in each], 2):
        met = any(case[a[0]] == a[1] and case[b[0]] == b[1] for case in CASES)
        assert met == (a[0] != b[0] and not clash(a, b)), (a, b)

"""Ring, Ulysses and both give the one-device result, in real groups of processes."""

import math
import random

import paging
import pytest
import ranks as processes
import torch
from harness import assert_right, assert_rows, pair
from oracle import reference
from sharding import (
    CALLS,
    GPU,
    across,
    check,
    group_of,
    hidden,
    members,
    rank_in,
    runner,
    small_calls_in_8_bits,
    traffic,
)

import attnkit
from attnkit import Variant, distributed, variants
from attnkit.sparse import Blocks, Predicted

N = 1000 if GPU else 50
BLOCK = 128 if GPU else 8
SHAPE = {"batch": 2, "heads": 6, "kv_heads": 3, "dim": 64 if GPU else 16}
TEAMS = [("ring", 2), ("ring", 3), ("ring", 4), ("ulysses", 2), ("ulysses", 3), ("ulysses", 4), ("mesh", 4)]
PACKED = [N // 10, 0, N // 2 + 1, 1, N // 4]


def dense(r, q_len=N, kv_len=N, **shape):
    return r.dense(q_len, kv_len, **SHAPE | shape)


def packed(r, kv_lens=None):
    q, k, v, offsets = r.packed(PACKED, kv_lens, tail=3, **{**SHAPE, "batch": 1})
    return (q, k, v), offsets if kv_lens else {"cu_seqlens_q": offsets["cu_seqlens_q"]}


def padded(r, q_len=N, **options):
    (q, k, v), lens = dense(r, q_len), r.ints([N - 3, N // 3])
    return (q, hidden(k, lens), hidden(v, lens)), {"kv_lens": lens, **options}


def self_padded(r, **options):
    inputs, own = padded(r, **options)
    return inputs, {**own, "q_lens": own["kv_lens"]}


def key_mask(r):
    (q, k, v), keep = dense(r), r.randn(2, N) > -0.5
    keep[1, : N // 2 + 5] = False
    k[~keep], v[~keep] = math.nan, math.nan
    return (q, k, v), {"mask": keep[:, None, None]}


def every_hook(r):
    """Each looks at the sequence, the head and the position."""
    w = r.randn(5, 6, N + 3, dtype=torch.float32)
    return variants.rope(r.randn(4, dtype=torch.float32)) & Variant(
        query=lambda x, b, h, i: x * (1 + w[b, h, i] / 4),
        key=lambda x, b, h, j: x * (1 - w[b, h, j] / 4),
        score=lambda s, b, h, i, j: s + w[b, h, j] * w[b, h, i] / 2 - (i - j).abs() * (h + 1) / (8 * N),
        mask=lambda b, h, i, j: (i + j - 5 + h) % 7 != 0,
        state=lambda m, d, b, h, i: (m, d + torch.exp(w[b, h, i] - m)),
        output=lambda o, b, h, i, lse: o * torch.sigmoid(lse / 4 + w[b, h, i]),
    )


def blocks(r, batch):
    return Blocks(r.randn(batch, 6, -(-N // BLOCK), -(-N // BLOCK)) > 0, BLOCK)


def predicted(**settings):
    return Predicted(**settings, always=True, block_size=BLOCK // 2)


def with_options(case, **options):
    return case[0], case[1] | options


CASES = {
    "plain": lambda r: (dense(r, v_dim=40), {"scale": 0.2, "return_lse": False}),
    "causal": lambda r: (dense(r), {"causal": True}),
    "window": lambda r: (dense(r), {"window": (N // 5, N // 7), "softcap": 2.0}),
    "sinks": lambda r: (dense(r), {"causal": True, "q_offset": -N // 3, "sinks": r.randn(6)}),
    "fewer queries": lambda r: (dense(r, 7), {"causal": True}),
    "fewer keys": lambda r: (dense(r, N, 3), {"causal": True}),
    "no keys": lambda r: (dense(r, 5, 0), {"sinks": r.randn(6)}),
    "no sequences": lambda r: (dense(r, batch=0), {}),
    "offsets": lambda r: (dense(r), {"window": (N // 2, 0), "q_offset": r.ints([9, -4])}),
    "kv_lens": padded,
    "padded": lambda r: self_padded(r, causal=True, sinks=r.randn(6)),
    "new tokens": lambda r: padded(r, 9, q_lens=r.ints([9, 4]), causal=True),
    "key mask": key_mask,
    "bias and mask": lambda r: (dense(r), {"bias": r.randn(6, N, N), "mask": r.randn(2, 1, N, N) > -1}),
    "every hook": lambda r: (dense(r), {"variant": every_hook(r), "sinks": r.randn(6)}),
    "every hook, padded": lambda r: self_padded(r, variant=every_hook(r), causal=True),
    "t5 in chunks": lambda r: (dense(r), {"variant": variants.t5_bias(r.randn(32, 6)) & variants.chunked(N // 3)}),
    "no softmax": lambda r: (dense(r), {"variant": variants.sigmoid(-3.0), "causal": True}),
    "packed": lambda r: with_options(packed(r), causal=True, sinks=r.randn(6)),
    "packed, other keys": lambda r: with_options(packed(r, [N // 2, 4, 0, 9, N // 5]), window=(N // 9, 2)),
    "packed, every hook": lambda r: with_options(packed(r), variant=every_hook(r)),
    "packed blocks": lambda r: with_options(packed(r), sparsity=blocks(r, 5)),
    "blocks": lambda r: (dense(r), {"sparsity": blocks(r, 2), "window": (N // 2, 3)}),
    "predicted": lambda r: (dense(r), {"sparsity": predicted(share=r.randn(6).float().sigmoid(), keep=(3, 5))}),
    "predicted, padded": lambda r: self_padded(r, sparsity=predicted(mass=0.3), causal=True),
    "predicted, key mask": lambda r: with_options(key_mask(r), sparsity=predicted(), variant=variants.qk_norm()),
    "joint": lambda r: (dense(r), {"joint": 7, "causal": True, "variant": every_hook(r)}),
    "joint behind": lambda r: with_options(key_mask(r), joint=11, joint_side="rear", sparsity=blocks(r, 1)),
    "one KV head": lambda r: (dense(r, heads=3, kv_heads=1), {"variant": variants.alibi(r.randn(3).abs() / N)}),
    "two KV heads": lambda r: (dense(r, heads=6, kv_heads=2), {"variant": every_hook(r)}),
    "one head": lambda r: (dense(r, heads=1, kv_heads=1), {"sinks": r.randn(1), "sparsity": predicted()}),
    "even heads": lambda r: (dense(r, 48, 48, batch=1, heads=12, kv_heads=12), {"causal": True}),
}


def case_on_a_rank(name, kind, size, backend):
    inputs, options = CASES[name](runner(backend))
    for layout in ("contiguous", "zigzag"):
        check(kind, size, *inputs, **options, layout=layout, backend=backend)
    if len({x.shape[-3] for x in inputs}) == 1:
        total = inputs[0].shape[-3] - options.get("joint", 0)
        lens = (
            [0, total] if size == 2 else [total - 1, 0, 1] if size == 3 else [3, total // 2, 0, total - total // 2 - 3]
        )
        check(
            kind,
            size,
            *inputs,
            **options,
            layout=("zigzag", "contiguous")[size % 2],
            lens=lens,
            tell=True,
            backend=backend,
        )


@pytest.mark.parametrize(("kind", "size"), TEAMS[2::2] if GPU else TEAMS)
@pytest.mark.parametrize("name", CASES)
def test_each_option(ranks, name, kind, size):
    ranks(case_on_a_rank, name, kind, size, "hopper" if GPU else "auto", **members(size))


@pytest.mark.parametrize("name", ["sinks", "packed, every hook", "packed blocks", "predicted, padded", "joint"])
def test_on_the_portable_kernel(ranks, name):
    pytest.importorskip("triton")
    ranks(case_on_a_rank, name, "ring", 2, "triton", **members(2))


def drawn_at_random(seed):
    """Options in pairs and more, on awkward shards."""
    torch.manual_seed(seed)
    r, pick = runner(), random.Random(seed).choice
    kind, size = pick([team for team in TEAMS if team[1] == 4])
    lens, joint = [pick([0, 1, 2, 7, 8, 13]) for _ in range(size)], pick([0, 0, 1, 11])
    total, kv_heads, is_packed = sum(lens) + joint, pick([1, 2, 3]), not joint and pick([False, True])
    heads, batch = kv_heads * pick([1, 2]), 3 if is_packed else pick([1, 2])
    q, k, v = r.dense(total, total, batch, heads, kv_heads, SHAPE["dim"])
    options = {"causal": pick([False, True]), "window": pick([None, (5, 0), (0, 9), (None, 3)])}
    options |= {"sinks": pick([None, r.randn(heads)]), "q_offset": pick([None, None, -3, r.ints([2] * batch)])}
    given = Blocks(r.randn(batch, heads, -(-total // 4), -(-total // 3)) > -0.5, (4, 3))
    options |= {"variant": pick([None, None, variants.chunked(6), variants.alibi(r.randn(heads).abs() / 8)])}
    options |= {"sparsity": pick([None, given]), "layout": pick(["contiguous", "zigzag"]), "tell": pick([False, True])}
    ends = r.ints(sorted(pick(range(total + 1)) for _ in range(batch)))
    if is_packed:
        q, k, v, options["cu_seqlens_q"] = q[0], k[0], v[0], torch.cat([r.ints([0]), ends])
    else:
        options |= pick([{}, {"q_lens": ends, "kv_lens": ends}, {"q_lens": ends.flip(0), "kv_lens": ends}])
        options |= pick([{}, {"mask": r.randn(batch, 1, 1, total) > -0.5}, {"bias": r.randn(heads, total, total)}])
    check(kind, size, q, k, v, lens=lens, joint=joint, joint_side=pick(["front", "rear"]), **options)


@pytest.mark.parametrize("seed", range(12 if GPU else 60))
def test_calls_drawn_at_random(ranks, seed):
    ranks(drawn_at_random, seed)


def known_values(kind):
    r = runner()
    for length in (10, 3):
        assert_rows(
            across(kind, 4, *r.ramp(length, length), return_lse=True), [(length + 1) / 2] * length, [length] * length
        )
    q, k, v = r.dense(8, 8)
    v[:, :4], v[:, 4:] = 0, 2
    assert (across(kind, 4, q.zero_(), k, v)[0] == 1).all()


@pytest.mark.parametrize("kind", CALLS)
def test_known_values(ranks, kind):
    ranks(known_values, kind)


def stand_ins(kind):
    (q, k, v), options = dense(runner()), {"sparsity": predicted(share=0.3, stand_in=True, negligible=1e-6)}
    want = attnkit.attention(q, k, v, **options, return_lse=True)
    tolerance = {"rtol": 2e-3, "atol": 2e-3} if GPU else {}
    torch.testing.assert_close(across(kind, 4, q, k, v, **options, return_lse=True), want, **tolerance)


@pytest.mark.parametrize("kind", CALLS)
def test_blocks_that_stand_in(ranks, kind):
    ranks(stand_ins, kind)


def on_other_meshes(shape, names):
    """With a dim of other work, or with the ring's ranks next to each other."""
    mesh, (q, k, v) = processes.mesh(shape, names), dense(runner())
    own = [distributed.shard(x, mesh, layout="zigzag") for x in (q, k, v)]
    out = distributed.mesh_attention(*own, mesh, layout="zigzag", causal=True)
    assert_right(distributed.gather(out, mesh, layout="zigzag"), None, q, k, v, causal=True, return_lse=False)


@pytest.mark.parametrize(("shape", "names"), [((2, 2), ("ulysses", "ring")), ((2, 2, 1), ("data", "ring", "ulysses"))])
def test_other_meshes(ranks, shape, names):
    ranks(on_other_meshes, shape, names)


def in_8_bits(backend, precision, name, kind):
    r = runner(backend)
    inputs, options = CASES[name](r)
    inputs = [x.repeat_interleave(64 // x.shape[-1], -1) + (0.5 * (i == 1)) for i, x in enumerate(inputs)]
    inputs = [x * 0 + r.randn(*x.shape) for x in inputs] if not GPU else inputs
    if backend == "hopper":
        inputs = [torch.cat([x, x * 0 + r.randn(*x.shape)], -1) for x in inputs]
    size = 4 if kind == "mesh" or GPU else 2
    with small_calls_in_8_bits(backend), traffic() as events:
        check(kind, size, *inputs, **options, layout="zigzag", precision=precision, backend=backend)
    steps = [tensors for what, tensors in events if what == "attend"]
    assert all("k8" in tensors and ("v8" in tensors) == (precision == "fp8") for tensors in steps)
    return len(steps)


@pytest.mark.parametrize(
    ("precision", "name", "kind"),
    [
        ("fp8", "causal", "ring"),
        ("int8", "window", "ring"),
        ("fp8", "key mask", "mesh"),
        ("fp8", "packed", "ring"),
        ("int8", "padded", "ring"),
        ("fp8", "predicted", "ring"),
    ],
)
@pytest.mark.parametrize("backend", ["hopper", "triton"] if GPU else ["triton"])
def test_keys_are_quantised_once_by_their_owner(ranks, backend, precision, name, kind):
    pytest.importorskip("triton")
    assert sum(ranks(in_8_bits, backend, precision, name, kind, **members(4 if kind == "mesh" or GPU else 2)))


def what_moves(case, layout):
    """The keys that it sends to each rank, its calls, and whether all transfers start a step early."""
    r, group = runner(), group_of("ring", 4)
    q, k, v = r.dense(40, 40, heads=8, kv_heads=2, dim=16)
    options = {
        "plain": {},
        "causal": {"causal": True},
        "window": {"window": (3, 2)},
        "chunks": {"variant": variants.chunked(20)},
        "packed": {"cu_seqlens_q": torch.tensor([0, 10, 26, 40])},
    }[case]
    own = [distributed.shard(x, group, layout=layout)[0 if case == "packed" else ...] for x in (q, k, v)]
    with traffic() as events:
        distributed.ring_attention(*own, group, layout=layout, **options)
    order = [what for what, _ in events]
    assert case != "plain" or order == ["send", "send", "attend", "send", "attend", "attend", "attend"]
    sent = {rank: n // (2 * 32 * k.itemsize) for what, each in events if what == "send" for rank, n in each.items()}
    return sent, order.count("attend")


@pytest.mark.parametrize(
    ("case", "layout", "sent", "calls"),
    [
        ("plain", "zigzag", [{other: 10 for other in range(4) if other != rank} for rank in range(4)], [4] * 4),
        ("causal", "contiguous", [{1: 10, 2: 10, 3: 10}, {2: 10, 3: 10}, {3: 10}, {}], [1, 2, 3, 4]),
        (
            "causal",
            "zigzag",
            [{1: 5, 2: 5, 3: 5}, {0: 10, 2: 5, 3: 5}, {0: 10, 1: 10, 3: 5}, {0: 10, 1: 10, 2: 10}],
            [4] * 4,
        ),
        ("window", "contiguous", [{1: 3}, {0: 2, 2: 3}, {1: 2, 3: 3}, {2: 2}], [2, 3, 3, 2]),
        ("chunks", "contiguous", [{1: 10}, {0: 10}, {3: 10}, {2: 10}], [2] * 4),
        ("packed", "contiguous", [{}, {2: 10}, {1: 6, 3: 4}, {2: 10}], [1, 2, 3, 2]),
    ],
)
def test_only_keys_that_are_seen_travel_with_their_own_heads(ranks, case, layout, sent, calls):
    assert ranks(what_moves, case, layout) == list(zip(sent, calls, strict=True))


def error_of_a_ring(size, dtype):
    q, k, v = runner().dense(512, 512, heads=2, dtype=dtype)
    want = reference(q, k, v)[0]
    return float((across("ring", size, q, k, v)[0] - want).norm() / want.norm())


def test_the_error_does_not_grow_with_the_ring(ranks):
    one, *more = (ranks(error_of_a_ring, size, torch.bfloat16, **members(size))[0] for size in (1, 2, 3, 4))
    assert max(more) < 1.35 * one and more[-1] < 1.03 * more[0]
    if not GPU:
        assert ranks(error_of_a_ring, 4, torch.float64)[0] < 1e-14


def with_out_and_gradients(kind):
    group, (q, k, v) = group_of(kind, 4), dense(runner())
    own = [distributed.shard(x, group) for x in (q, k, v)]
    given = torch.empty_like(own[0].mT.contiguous()).mT
    assert CALLS[kind](*own, group, out=given, check=False, shard_lens=[len(x) for x in q[0].tensor_split(4)]) is given
    out = CALLS[kind](own[0].clone().requires_grad_(), *own[1:], group)
    assert torch.equal(out, given)
    with pytest.raises(RuntimeError, match="forward only"):
        out.sum().backward()


@pytest.mark.parametrize("kind", CALLS)
def test_out_and_gradients(ranks, kind):
    ranks(with_out_and_gradients, kind)


def with_a_table_that_requires_grad():
    r = runner()
    q, variant = r.randn(1, 4, 2, 64), variants.alibi(r.randn(2).requires_grad_())
    step = paging.step(r, [5], heads=2)
    for out in (
        distributed.ring_attention(q, q, q, variant=variant),
        distributed.paged_attention(*step.arguments, variant=variant),
    ):
        with pytest.raises(RuntimeError, match="forward only"):
            out.sum().backward()


def test_a_variants_tables_get_no_silent_gradient(ranks):
    ranks(with_a_table_that_requires_grad)


def compiled(kind):
    r, group = runner(), group_of(kind, 4)
    (q, k, v), slopes = dense(r), r.randn(6).abs() / N
    own, joint = [distributed.shard(x[:, 2:], group) for x in (q, k, v)], [x[:, :2] for x in (q, k, v)]

    def call(*own):
        out, lse = CALLS[kind](*own, group, joint=joint, causal=True, variant=variants.alibi(slopes), return_lse=True)
        return out * 2, lse

    got = torch.compile(call, fullgraph=True, backend="aot_eager")(*own)
    assert all(map(torch.equal, got, call(*own)))


@pytest.mark.parametrize("kind", CALLS)
def test_it_compiles_whole(ranks, kind):
    ranks(compiled, kind)


DECODES = {
    "plain": lambda r: (None, {"causal": True, "sinks": r.randn(6)}),
    "window": lambda r: (None, {"window": (N // 3, 0), "softcap": 3.0}),
    "several tokens": lambda r: ([4, 1, 0, 2], {"causal": True}),
    "every hook": lambda r: ([4, 1, 0, 2], {"variant": every_hook(r), "causal": True}),
    "no softmax": lambda r: (None, {"variant": variants.sigmoid(-2.0)}),
    "blocks": lambda r: ([4, 1, 0, 2], {"sparsity": blocks(r, 4)}),
}


def sharded_decode(name, size, compile_it=False):
    r, rank, lens = runner(), rank_in(size), [N, 1, 0, N // 2]
    q_lens, options = DECODES[name](r)
    step = paging.step(r, lens, q_lens, page_size=4, heads=6, kv_heads=3, dim=SHAPE["dim"], v_dim=24)
    pages = [torch.arange(-(-n // 4)).tensor_split(size)[rank].tolist() for n in lens]
    table = torch.full_like(step.table, paging.JUNK_PAGE)
    for request, own in enumerate(pages):
        table[request, : len(own)] = step.table[request, own]
    held = r.ints([sum(min(n - 4 * page, 4) for page in own) for n, own in zip(lens, pages, strict=True)])
    options["return_lse"], group = name != "no softmax", group_of("ring", size)

    def call(q):
        return distributed.paged_attention(q, step.cache, table, held, group, **step.ragged, **options)

    out, lse = pair((torch.compile(call, fullgraph=True, backend="aot_eager") if compile_it else call)(step.q))
    step.assert_right(out, lse, **options)
    return out.tolist()


@pytest.mark.parametrize("size", [2, 3, 4])
@pytest.mark.parametrize("name", DECODES)
def test_decoding_over_a_sharded_cache(ranks, name, size):
    first, *others = ranks(sharded_decode, name, size, (name, size) == ("window", 4), **members(size))
    assert all(other == first for other in others)

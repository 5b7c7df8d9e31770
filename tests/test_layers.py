"""The encoder, decoder and cross-attention layers."""

import math

import pytest
import torch
from harness import Runner, assert_right, captured
from oracle import reference
from paging import bits

import attnkit
from attnkit.nn import CrossAttention, DecoderAttention, EncoderAttention

DEVICE = str(attnkit.hardware.default_device())
AUTO = Runner("auto", DEVICE, "auto", torch.float32)
HEADS, KV_HEADS, DIM = 6, 2, 24
SHAPE = {"heads": HEADS, "kv_heads": KV_HEADS, "dim": DIM}


def flat(*tensors):
    return [x.flatten(-2) for x in tensors]


def heads(out):
    return out.unflatten(-1, (HEADS, -1))


def pages(run, requests, dtype=None, v_dim=None):
    """A cache of NaN, and four shuffled pages for each request."""
    shape = {"dtype": dtype or run.dtype, "device": run.device}
    cache = attnkit.PagedKVCache.allocate(4 * requests, 8, KV_HEADS, DIM, v_dim, **shape)
    for x in (cache.key, cache.value):
        bits(x).fill_(-1)
    return cache, torch.randperm(4 * requests).view(requests, 4).to(run.device)


def t5(run, bidirectional):
    return attnkit.variants.t5_bias(run.randn(8, HEADS, dtype=torch.float32), bidirectional=bidirectional)


@pytest.mark.parametrize("kind", [EncoderAttention, DecoderAttention])
def test_a_padded_batch_equals_its_sequences_alone_and_packed(run, kind):
    lens, causal = [13, 0, 1, 20], kind is DecoderAttention
    options = {"variant": t5(run, not causal), "backend": run.backend}
    layer, (q, k, v) = kind(**SHAPE, **options, return_lse=True), run.dense(20, 20, 4, **SHAPE)
    real = torch.arange(20, device=run.device) < run.ints(lens)[:, None]
    run.settled(q, k, v, **options)
    for x in (q, k, v):
        x[~real] = math.nan
    out, lse = layer(*flat(q, k, v), kv_lens=run.ints(lens))
    assert not out[~real].any()
    for b, n in enumerate(lens):
        alone = (x[b : b + 1, :n] for x in (q, k, v))
        assert_right(heads(out[b : b + 1, :n]), lse[b : b + 1, :, :n].contiguous(), *alone, causal=causal, **options)
    offsets, tokens = run.offsets(lens), [x[real] for x in (q, k, v)]
    out, lse = layer(*flat(*tokens), cu_seqlens_q=offsets)
    assert_right(heads(out), lse, *tokens, cu_seqlens_q=offsets, cu_seqlens_k=offsets, causal=causal, **options)


@pytest.mark.parametrize("chunks", [[1] * 7, [4, 1, 2], [7]], ids=str)
@pytest.mark.parametrize("with_bias", [False, True])
def test_many_token_decode_equals_one_token_steps(run, chunks, with_bias):
    q, k, v = run.dense(7, 7, 2, v_dim=40, **SHAPE)
    options = {"variant": t5(run, False), "window": (4, 0), "backend": run.backend}
    run.settled(q, k, v, **options)
    layer, (cache, table) = DecoderAttention(**SHAPE, v_dim=40, **options), pages(run, 2, v_dim=40)
    bias, done, outs = run.randn(1, HEADS, 7, 32) if with_bias else None, 0, []
    for n in chunks:
        new, done = slice(done, done + n), done + n
        given = {"bias": bias[:, :, new]} if with_bias else {}
        outs.append(layer(*flat(q[:, new], k[:, new], v[:, new]), cache, table, run.ints([done] * 2), **given))
    options |= {"bias": bias[..., :7] if with_bias else None, "causal": True, "return_lse": False}
    assert_right(heads(torch.cat(outs, 1)), None, q, k, v, **options)


@pytest.mark.parametrize("packed", [False, True])
def test_a_ragged_prompt_and_then_a_step(packed):
    (q, k, v), lens = AUTO.dense(10, 10, 3, **SHAPE), AUTO.ints([9, 0, 4])
    layer, (cache, table) = DecoderAttention(**SHAPE, return_lse=True), pages(AUTO, 3)
    want, want_lse = (x.float() for x in reference(q, k, v, causal=True))
    real, row = torch.arange(10, device=DEVICE) < lens[:, None], torch.arange(3)
    if packed:
        out, lse = layer(*flat(q[real], k[real], v[real]), cache, table, lens, cu_seqlens_q=AUTO.offsets([9, 0, 4]))
    else:
        out, lse = layer(*flat(q, k, v), cache, table, lens, q_lens=lens)
        assert not out[~real].any()
        out, lse = out[real], lse.mT[real].mT
    torch.testing.assert_close((heads(out), lse.mT), (want[real], want_lse.mT[real]))
    step = flat(*(x[row, lens] if packed else x[row, lens, None] for x in (q, k, v)))
    plan = layer.plan(step[0], cache, table, lens + 1)
    torch.testing.assert_close(layer(*step, cache, table, lens + 1, plan=plan)[0].view(3, HEADS, DIM), want[row, lens])


@pytest.mark.parametrize("kind", [DecoderAttention, CrossAttention])
def test_a_latent_cache_takes_no_values(run, kind):
    (q, k, _), (whole, table) = run.dense(5, 5, 2, **SHAPE), pages(run, 2)
    cache = attnkit.PagedKVCache(whole.key, whole.key[..., :16])
    layer, lens = kind(**SHAPE, v_dim=16, backend=run.backend, return_lse=True), run.ints([5, 5])
    for _ in range(2):
        out, lse = layer(*flat(q, k), None, cache, table, lens)
        assert_right(heads(out), lse, q, k, k[..., :16], causal=kind is DecoderAttention)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("name", "qk")
def test_out_is_never_an_input(name, cached, compiled):
    tokens = dict(zip("qkv", flat(*AUTO.dense(3, 3, 2, heads=KV_HEADS, kv_heads=KV_HEADS, dim=DIM)), strict=True))
    (cache, table), layer, before = pages(AUTO, 2), DecoderAttention(KV_HEADS, DIM), tokens[name].clone()
    step = {"cache": cache, "page_table": table, "kv_lens": AUTO.ints([3, 3])} if cached else {}
    with pytest.raises(ValueError, match="never changed"):
        (torch.compile(layer, backend="aot_eager") if compiled else layer)(**tokens, **step, out=tokens[name])
    assert torch.equal(tokens[name], before) and cache.key.isnan().all()


def test_a_tree_of_drafts_in_a_padded_batch():
    (q, k, v), (cache, table) = AUTO.dense(3, 3, 2, **SHAPE), pages(AUTO, 2)
    tree = AUTO.ints([[1, 0, 0], [1, 1, 0], [1, 0, 1]], torch.bool)
    out = DecoderAttention(**SHAPE)(*flat(q, k, v), cache, table, AUTO.ints([3, 3]), draft_mask=tree[None])
    assert_right(heads(out), None, q, k, v, mask=tree, return_lse=False)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("dtype", [None, torch.float8_e4m3fn], ids=str)
def test_cross_attention_stores_once_and_beams_share_the_pages(run, packed, dtype):
    (q, k, v), lens = run.dense(3, 19, 2, **SHAPE), run.ints([19, 5])
    k, v = (x.to(dtype or run.dtype).to(run.dtype) for x in (k, v))
    run.settled(q, k, v)
    layer, (cache, table) = CrossAttention(**SHAPE, backend=run.backend), pages(run, 2, dtype)
    real = torch.arange(19, device=run.device) < lens[:, None]
    first = layer(q.flatten(2), *flat(*(x[real] if packed else x for x in (k, v))), cache, table, lens)
    assert_right(heads(first), None, q, k, v, kv_lens=lens, return_lse=False)
    stored, beams, q = bits(cache.key).clone(), run.ints([0, 0, 1, 1, 1]), run.randn(5, 1, HEADS, DIM)
    out = layer(q.flatten(2), cache=cache, page_table=table[beams], kv_lens=lens[beams])
    assert_right(heads(out), None, q, k[beams], v[beams], kv_lens=lens[beams], return_lse=False)
    assert torch.equal(bits(cache.key), stored)


def test_cross_attention_with_no_cache_keeps_the_two_lengths_apart():
    (q, k, v), lens = AUTO.dense(6, 6, 2, **SHAPE), AUTO.ints([6, 2])
    out = CrossAttention(**SHAPE)(*flat(q, k, v), kv_lens=lens)
    assert_right(heads(out), None, q, k, v, kv_lens=lens, return_lse=False)


def test_a_cross_cache_that_was_never_filled_is_an_error():
    cpu = Runner("auto", "cpu", "cpu", torch.float32)
    (q, k, v), layer, (cache, table) = flat(*cpu.dense(1, 9, **SHAPE)), CrossAttention(**SHAPE), pages(cpu, 2)
    with pytest.raises(ValueError, match="this cache was never filled"):
        layer(q, None, None, cache, table[:1], cpu.ints([9]))
    layer.store(k, v, cache, table[:1], cpu.ints([9]))
    own, lens = table[:1].clone(), cpu.ints([9])
    assert layer(q, None, None, cache, own, lens).isfinite().all()
    for other in ((table[1:], lens), (own, cpu.ints([10])), (own.copy_(table[1:]), lens)):
        with pytest.raises(ValueError, match="pages that were never filled"):
            layer(q, None, None, cache, *other)


def test_tensors_among_the_options_move_with_the_layer():
    sinks = torch.nn.Parameter(torch.randn(HEADS))
    layer = EncoderAttention(**SHAPE, sinks=sinks, bias=torch.randn(5, 5)).double()
    assert list(layer.state_dict()) == ["sinks"] and layer.bias.dtype == torch.float64
    q, k, v = Runner("auto", "cpu", "cpu", torch.float64).dense(5, 5, **SHAPE)
    assert_right(heads(layer(*flat(q, k, v))), None, q, k, v, sinks=sinks, bias=layer.bias, return_lse=False)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: EncoderAttention(6, 8, 4), ValueError, "multiple of kv_heads"),
        (lambda: EncoderAttention(0, 8), ValueError, "heads must be a positive int"),
        (lambda: EncoderAttention(2, 8, causal=True), ValueError, "use DecoderAttention"),
        (lambda: DecoderAttention(2, 8, casual=True), TypeError, "casual"),
        (lambda: EncoderAttention(2, 8)(*torch.ones(3, 1, 4, 17)), ValueError, r"q must be \[batch, seq, 2 \* 8\]"),
        (lambda: EncoderAttention(2, 8)(*torch.ones(3, 4, 16)), ValueError, "packed input needs cu_seqlens_q"),
        (lambda: CrossAttention(2, 8)(torch.ones(1, 4, 16)), TypeError, "needs the encoder's k and v"),
        (lambda: DecoderAttention(2, 8)(*torch.ones(3, 1, 4, 16), None, torch.ones(1, 1)), TypeError, "need a cache"),
    ],
)
def test_bad_layers_and_calls(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.parametrize(
    "wrong",
    [
        {"scale": "1"},
        {"kv_lens": torch.tensor([1, 3])},
        {"kv_lens": torch.tensor([3, 33])},
        {"q_lens": torch.tensor([4, 1])},
        {"page_table": torch.full((2, 4), 8)},
        {"out": torch.empty(2, 3, HEADS * DIM, dtype=torch.float16)},
        {"cu_seqlens_q": torch.tensor([0, 3, 6])},
        {"v": torch.ones(2, 2, KV_HEADS * DIM)},
    ],
    ids=lambda wrong: next(iter(wrong)),
)
def test_a_refused_step_stores_nothing(wrong):
    cpu = Runner("auto", "cpu", "cpu", torch.float32)
    (q, k, v), (cache, table) = flat(*cpu.dense(3, 3, 2, **SHAPE)), pages(cpu, 2)
    with pytest.raises((TypeError, ValueError), match=next(iter(wrong))):
        DecoderAttention(**SHAPE)(
            q, k, cache=cache, **{"v": v, "page_table": table, "kv_lens": cpu.ints([3, 3])} | wrong
        )
    assert cache.key.isnan().all()


def three_layers(run):
    """A step, the tensors that it reads, and what it should give."""
    encoder, decoder, cross = (kind(**SHAPE) for kind in (EncoderAttention, DecoderAttention, CrossAttention))
    (own, own_table), (source, source_table) = pages(run, 2), pages(run, 2)
    (q, k, v), (_, *memory), source_lens = run.dense(9, 9, 2, **SHAPE), run.dense(1, 12, 2, **SHAPE), run.ints([12, 3])
    cross.store(*flat(*memory), source, source_table, source_lens)
    new, lens = [x[:, :1].flatten(2).clone() for x in (q, k, v)], run.ints([1, 1])

    def step():
        encoded = encoder(*flat(q, k, v), kv_lens=lens)
        return (
            encoded,
            decoder(*new, own, own_table, lens),
            cross(new[0], None, None, source, source_table, source_lens),
        )

    def check(step):
        for n in range(1, 10):
            for held, x in zip(new, (q, k, v), strict=True):
                held.copy_(x[:, n - 1 : n].flatten(2))
            lens.fill_(n)
            encoded, decoded, crossed = map(heads, step())
            assert_right(encoded, None, q, k, v, q_lens=lens, kv_lens=lens, return_lse=False)
            assert_right(decoded, None, q[:, n - 1 : n], k[:, :n], v[:, :n], return_lse=False)
            assert_right(crossed, None, q[:, n - 1 : n], *memory, kv_lens=source_lens, return_lse=False)

    return step, check


def test_a_step_through_the_three_layers_compiles_whole():
    step, check = three_layers(AUTO)
    check(torch.compile(step, fullgraph=True, backend="inductor" if DEVICE != "cpu" else "aot_eager"))


@pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
def test_a_step_through_the_three_layers_never_waits_and_is_captured():
    step, check = three_layers(Runner("auto", DEVICE, "auto"))
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    check(captured(step))

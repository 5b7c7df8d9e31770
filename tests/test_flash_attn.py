"""The functions with FlashAttention-2's signatures."""

import pytest
import torch
from harness import Runner, assert_right

import attnkit
from attnkit.integrations import flash_attn as fa

RUN = Runner("auto", str(attnkit.hardware.default_device()), "auto")
SHAPE = {"heads": 4, "kv_heads": 2, "dim": 32}
SLOPES = attnkit.variants.alibi_slopes(4, RUN.device)
THEIRS = (0.3, True, (5, 0), 20.0, SLOPES)
OURS = {"scale": 0.3, "causal": True, "window": (5, 0), "softcap": 20.0, "variant": attnkit.variants.alibi(SLOPES)}


def test_dense_with_every_argument_by_position():
    q, k, v = RUN.dense(5, 12, 2, **SHAPE)
    out, lse, _ = fa.flash_attn_func(q, k, v, 0.0, *THEIRS, False, True)
    assert_right(out, lse, q, k, v, **OURS)
    assert torch.equal(fa.flash_attn_kvpacked_func(q, torch.stack([k, v], 2), 0.0, *THEIRS), out)


def test_packed_with_every_argument_by_position():
    q, k, v, offsets = RUN.packed([3, 0, 9], [7, 2, 9], **SHAPE)
    out, lse, _ = fa.flash_attn_varlen_func(q, k, v, *offsets.values(), 9, 9, 0.0, *THEIRS, False, True)
    assert_right(out, lse, q, k, v, **offsets, **OURS)
    joined = torch.stack([k, v], 1)
    assert torch.equal(fa.flash_attn_varlen_kvpacked_func(q, joined, *offsets.values(), 9, 9, 0.0, *THEIRS), out)


def test_qkv_in_one_tensor():
    qkv, offsets = RUN.randn(2, 6, 3, 4, 32), RUN.offsets([6, 6])
    dense = fa.flash_attn_qkvpacked_func(qkv, causal=True)
    packed = fa.flash_attn_varlen_qkvpacked_func(qkv.flatten(0, 1), offsets, 6, causal=True)
    for out in (dense, packed.view_as(dense)):
        assert_right(out, None, *qkv.unbind(2), causal=True, return_lse=False)


def test_packed_queries_over_a_block_table():
    (_, k, v), q, table = RUN.dense(1, 8, 4, **SHAPE), RUN.randn(5, 4, 32), RUN.ints([[2, 0], [3, 1]])
    offsets = {"cu_seqlens_q": RUN.offsets([2, 3]), "cu_seqlens_k": RUN.offsets([16, 11])}
    out = fa.flash_attn_varlen_func(q, k, v, *offsets.values(), 3, 16, causal=True, block_table=table)
    assert_right(out, None, q, *(x[table].flatten(0, 2) for x in (k, v)), causal=True, return_lse=False, **offsets)


@pytest.mark.parametrize("new", [0, 1, 3])
@pytest.mark.parametrize(
    "kind", ["rows", "cache_batch_idx", "block_table", "cache_leftpad", "cache_batch_idx cache_leftpad"]
)
def test_a_cache_takes_the_new_tokens_and_keeps_the_rest(kind, new):
    (q, k, v), (_, *caches) = RUN.dense(new or 2, new, 2, **SHAPE), RUN.dense(1, 16, 4, **SHAPE)
    given = {"cache_batch_idx": [3, 1], "block_table": [[2, 0], [3, 1]], "cache_leftpad": [2, 0]}
    given = {name: RUN.ints(x) for name, x in given.items() if name in kind}
    table = given.get("block_table", given.get("cache_batch_idx", RUN.ints([0, 1]))[:, None])
    held, want = RUN.ints([15 if kind == "block_table" else 9, 2]), [x.clone() for x in caches]
    for b, n in ((b, n) for b in range(2) for n in range(new)):
        for cache, x in zip(want, (k, v), strict=True):
            cache[table[b, (held[b] + n) // 16], (held[b] + n) % 16] = x[b, n]
    keywords = {"causal": True, "window_size": (9, 0), "alibi_slopes": SLOPES, "return_softmax_lse": True, **given}
    out, lse = fa.flash_attn_with_kvcache(q, *caches, *(k, v)[: 2 * bool(new)], cache_seqlens=held, **keywords)
    assert all(map(torch.equal, caches, want))
    options = {"causal": True, "window": (9, 0), "variant": OURS["variant"], "kv_lens": held + new}
    if "cache_leftpad" in given:
        options["mask"] = torch.arange(16, device=RUN.device) >= given["cache_leftpad"][:, None, None, None]
    assert_right(out, lse, q, *(x[table].flatten(1, 2) for x in want), **options)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("causal", [False, True])
def test_rotary_tables(interleaved, causal):
    """Queries move on with their keys only if the call is causal."""
    (q, k, v), (_, keys, values) = RUN.dense(3, 3, **SHAPE), RUN.dense(1, 8, **SHAPE)
    angles = RUN.randn(8, 6, dtype=torch.float32)

    def turned(x, positions):
        pairs = x[..., :12].float().unflatten(-1, (6, 2) if interleaved else (2, 6))
        pairs = pairs if interleaved else pairs.mT.contiguous()
        pairs = torch.view_as_real(torch.view_as_complex(pairs) * (1j * angles[positions, None]).exp())
        return torch.cat([(pairs if interleaved else pairs.mT).flatten(-2).half(), x[..., 12:]], -1)

    keywords = {"causal": causal, "rotary_interleaved": interleaved}
    out = fa.flash_attn_with_kvcache(q, keys, values, k, v, angles.cos(), angles.sin(), 5, **keywords)
    torch.testing.assert_close(keys[:, 5:], turned(k, [5, 6, 7]))
    assert_right(out, None, turned(q, [5, 6, 7] if causal else [5] * 3), keys, values, causal=causal, return_lse=False)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"cache_seqlens": 8}, "kv_lens"),
        ({"cache_seqlens": None}, "need cache_seqlens"),
        ({"v": None}, "together"),
        ({"softcap": -1.0}, "softcap"),
        ({"softcap": -1.0, "cache_leftpad": torch.tensor([0])}, "softcap"),
        ({"softcap": -1.0, "cache_leftpad": torch.tensor([0]), "cache_batch_idx": torch.tensor([0])}, "softcap"),
        ({"cache_batch_idx": torch.tensor([1])}, "page_table"),
        ({"cache_batch_idx": torch.tensor([-1]), "cache_leftpad": torch.tensor([0])}, "cache_batch_idx"),
        ({"cache_seqlens": 2.7}, "cache_seqlens must be an int"),
        ({"cache_seqlens": [2]}, "cache_seqlens must be an int"),
        ({"rotary_cos": torch.ones(3, 4), "rotary_sin": torch.ones(3, 4)}, "within the 3 positions"),
    ],
    ids=str,
)
def test_a_refused_call_stores_nothing(wrong, message):
    x, caches = torch.ones(1, 1, 2, 8), torch.zeros(2, 1, 8, 2, 8)
    with pytest.raises((TypeError, ValueError), match=message):
        fa.flash_attn_with_kvcache(x, *caches, **{"k": x, "v": x, "cache_seqlens": 3} | wrong)
    assert not caches.any()


def test_dropout_is_refused():
    q, k, v, offsets = RUN.packed([3])
    with pytest.raises(ValueError, match="dropout_p must be 0"):
        fa.flash_attn_func(q[None], k[None], v[None], 0.1)
    with pytest.raises(ValueError, match="dropout_p must be 0"):
        fa.flash_attn_varlen_func(q, k, v, *offsets.values(), 3, 3, 0.1)

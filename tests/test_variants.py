"""The built-in variants against their published definitions, and functions that were written for FlexAttention."""

import itertools
import math
import re
from pathlib import Path

import draw_variants
import paging
import pytest
import torch
import torch.nn.functional as F
from conftest import GPU
from harness import assert_right
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import attnkit
from attnkit import Variant, variants

N = 384 if GPU else 48
HEADS = 2


def distances(run, q_len, kv_len):
    """Key minus query."""
    return (torch.arange(kv_len) - torch.arange(kv_len - q_len, kv_len)[:, None]).to(run.device)


def assert_like(run, variant, q, k, v, options=None, **plain):
    """The variant gives what the oracle does with plain options."""
    options = options or {}
    assert_right(*run(q, k, v, variant=variant, **options), q, k, v, **options, **plain)


def test_alibi_slopes():
    assert variants.alibi_slopes(8).tolist() == [2.0**-n for n in range(1, 9)]
    torch.testing.assert_close(variants.alibi_slopes(6), 2 ** -torch.tensor([2.0, 4, 6, 8, 1, 3]))


@pytest.mark.parametrize("shape", [(HEADS,), (2, HEADS)])
def test_alibi(run, shape):
    slopes = torch.rand(shape, device=run.device) / 4
    bias = -slopes[..., None, None].double() * distances(run, N // 2, N).abs()
    assert_like(run, variants.alibi(slopes), *run.dense(N // 2, N, batch=2, heads=HEADS), bias=bias)


@pytest.mark.parametrize("bidirectional", [True, False])
@pytest.mark.parametrize(("buckets", "farthest"), [(32, 128), (16, 20)])
def test_t5_bias_has_the_buckets_of_transformers(run, bidirectional, buckets, farthest):
    t5 = pytest.importorskip("transformers.models.t5.modeling_t5")
    q_len, kv_len, table = N, 3 * N, 2 * run.randn(buckets, HEADS, dtype=torch.float32)
    distance = distances(run, q_len, kv_len).cpu() + N
    bucket = t5.T5Attention._relative_position_bucket(distance, bidirectional, buckets, farthest).to(run.device)
    variant = variants.t5_bias(table, bidirectional=bidirectional, max_distance=farthest)
    inputs = run.dense(q_len, kv_len, heads=HEADS)
    assert_like(run, variant, *inputs, {"q_offset": N}, bias=table[bucket].permute(2, 0, 1))


def boxes(shape, window):
    """As NATTEN defines them: on each axis, the `window` nearest places."""
    seen = torch.ones(1, 1)
    for size, width in zip(shape, window, strict=True):
        nearest = (torch.arange(size)[:, None] - torch.arange(size) - 0.1).abs().argsort(1)[:, :width]
        seen = torch.kron(seen, torch.zeros(size, size).scatter_(1, nearest, 1))
    return seen.bool()


def blocks(*sizes):
    return torch.block_diag(*(torch.ones(n, n) for n in sizes)).bool()


def masks(device):
    lower, column = torch.ones(N, N).tril().bool(), torch.arange(N)
    lengths = [(5, N // 2, N // 2 - 5), (N - 1, 1, 0)]
    ids = torch.stack([torch.tensor([7, -3, 1 << 40]).repeat_interleave(torch.tensor(n)) for n in lengths]).to(device)
    return {
        "prefix_lm": (variants.prefix_lm(9), lower | (column < 9)),
        "prefix_lm of each": (
            variants.prefix_lm(torch.tensor([0, N // 2], device=device)),
            torch.stack([lower, lower | (column < N // 2)])[:, None],
        ),
        "documents": (variants.documents(ids[0]), blocks(*lengths[0])),
        "documents of each": (variants.documents(ids), torch.stack([blocks(*n) for n in lengths])[:, None]),
        "chunked": (variants.chunked(N // 3 + 1), blocks(*[N // 3 + 1] * 3)[:N, :N]),
        "sliding_window": (variants.sliding_window(11, 3), lower.triu(-10) | lower & (column < 3)),
        "2-D": (variants.neighbourhood((N // 8, 8), (5, 3)), boxes((N // 8, 8), (5, 3))),
        "3-D": (variants.neighbourhood((N // 12, 3, 4), (3, 3, 2)), boxes((N // 12, 3, 4), (3, 3, 2))),
    }


@pytest.mark.parametrize("name", masks("cpu"))
def test_masks(run, name):
    variant, seen = masks(run.device)[name]
    assert_like(run, variant, *run.dense(N, N, batch=2), mask=seen.to(run.device))


def test_sigmoid(run):
    (q, k, v), bias = run.dense(N, N, heads=HEADS), run.randn(HEADS, dtype=torch.float32) - 3
    s = torch.einsum("bihd,bjhd->bhij", q.double(), k.double()) / 8
    want = torch.einsum("bhij,bjhd->bihd", (s + bias[:, None, None]).sigmoid().tril(), v.double())
    out, _ = run(q, k, v, variant=variants.sigmoid(bias), causal=True)
    torch.testing.assert_close(out.double(), want, rtol=0, atol=2e-3 * float(want.abs().max()))


def turned(x, frequencies, first, interleaved):
    """RoPE as a product of complex numbers."""
    n, x = len(frequencies), x.double().clone()
    real, imaginary = (x[..., : 2 * n : 2], x[..., 1 : 2 * n : 2]) if interleaved else (x[..., :n], x[..., n : 2 * n])
    angle = (torch.arange(x.shape[1], device=x.device)[:, None, None] + first) * frequencies.double()
    z = torch.complex(real, imaginary) * torch.exp(1j * angle)
    real.copy_(z.real), imaginary.copy_(z.imag)
    return x


def assert_near(result, q, k, v, **options):
    want, _ = attnkit.attention(q.cpu(), k.cpu(), v.cpu().double(), return_lse=True, **options)
    torch.testing.assert_close(result[0].cpu().double(), want, rtol=0, atol=5e-3)


@pytest.mark.parametrize(("pairs", "interleaved"), [(32, False), (32, True), (12, False)])
def test_rope(run, pairs, interleaved):
    frequencies = 1e4 ** (-torch.arange(pairs, device=run.device) / pairs)
    q, k, v = run.dense(N // 2, N, heads=4, kv_heads=2)
    result = run(q, k, v, variant=variants.rope(frequencies, interleaved=interleaved), causal=True)
    q, k = turned(q, frequencies, N // 2, interleaved), turned(k, frequencies, 0, interleaved)
    assert_near(result, q, k, v, causal=True)


def test_qk_norm(run):
    q, k, v = run.dense(N // 2, N, heads=4, kv_heads=2)
    weights = run.randn(64) / 4 + 1, run.randn(2, 64) / 4 + 1
    result = run(q * 9, k / 9, v, variant=variants.qk_norm(*weights))
    q, k = (x.double() for x in (q * 9, k / 9))
    q, k = (w * x / (x.square().mean(-1, True) + 1e-6).sqrt() for x, w in zip((q, k), weights, strict=True))
    assert_near(result, q, k, v)


@pytest.mark.parametrize("name", ["alibi", "t5", "rope", "sigmoid"])
def test_decoding_step_by_step_gives_the_rows_of_one_causal_pass(run, name):
    variant = {
        "alibi": variants.alibi(variants.alibi_slopes(4, run.device)) & variants.sliding_window(20, 2),
        "t5": variants.t5_bias(run.randn(32, 4), bidirectional=False),
        "rope": variants.qk_norm() & variants.rope(torch.rand(32, device=run.device)),
        "sigmoid": variants.sigmoid(-3.0) & variants.chunked(24),
    }[name]
    step, q = paging.step(run, [N]), run.randn(N, 4, 64)
    k, v = (x.half()[None] for x in step.packed())
    whole, _ = run.check(q[None], k, v, variant=variant, causal=True)
    for length in (1, 17, N):
        step.q, step.lens = q[length - 1 : length], run.ints([length])
        torch.testing.assert_close(step(variant=variant, causal=True)[0][0], whole[0, length - 1], rtol=0, atol=6e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("causal", [False, True])
def test_a_far_key_that_outweighs_its_alibi_penalty_counts(kernel, dtype, causal):
    """The Hopper kernel leaves out keys whose weight must underflow. Here that is so only in the second sequence."""
    q, k, v = kernel.dense(4200, 4200, batch=2, heads=4, kv_heads=2, dim=128, dtype=dtype)
    q[0, 4000, :, 0], k[0, 7, :, 0], k[0, 8:, :, 0] = 160, 160, 0
    slopes = torch.tensor([0.5, 0.05, 0.0, -0.001], device="cuda")
    out, _ = kernel.check(q, k, v, variant=variants.alibi(slopes), causal=causal)
    assert torch.equal(out[0, 4000, 0], v[0, 7, 0])


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"q_offset": -700}, {"window": (900, 300)}], ids=str)
def test_tiles_where_a_t5_bias_is_flat(kernel, dim, options):
    q, k, v = kernel.dense(1500, 2100, heads=HEADS, dim=dim, dtype=torch.bfloat16)
    kernel.check(q, k, v, variant=variants.t5_bias(3 * torch.randn(32, HEADS, device="cuda")), **options)


@pytest.mark.parametrize("name", ["t5_bias", "documents"])
def test_memory_is_linear(kernel, name):
    q, k, v = kernel.dense(32768, 32768, heads=4, dtype=torch.bfloat16)
    table = torch.randn(32, 4, device="cuda") if name == "t5_bias" else torch.arange(32768, device="cuda") // 999
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    kernel(q, k, v, variant=getattr(variants, name)(table))
    assert torch.cuda.max_memory_allocated() - before < 2 * q.nbytes


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: variants.alibi([0.5]), TypeError, "slopes must be a torch.Tensor"),
        (lambda: variants.t5_bias(torch.ones(32)), ValueError, r"\[buckets, heads\]"),
        (lambda: variants.t5_bias(torch.ones(32, 2), max_distance=8), ValueError, "max_distance"),
        (lambda: variants.chunked(0), ValueError, "size must be 1 or more"),
        (lambda: variants.sliding_window(2.5), TypeError, "size must be an int"),
        (lambda: variants.neighbourhood((4, 4), (3,)), ValueError, "same axes"),
        (lambda: variants.neighbourhood((4, 4), (3, 5)), ValueError, "5 or more"),
        (lambda: variants.rope(torch.ones(5)), ValueError, "more than the head dim"),
        (lambda: variants.alibi(torch.ones(1)), ValueError, "1 entries, but there are 2 heads"),
        (lambda: variants.documents(torch.ones(3)), ValueError, "3 entries, but there are 4 keys"),
    ],
)
def test_bad_arguments(make, error, message):
    q = torch.randn(1, 4, 2, 8)
    with pytest.raises(error, match=message):
        attnkit.attention(q, q, q, variant=make())


def gym_masks(gym, device):
    offsets, side = torch.tensor([0, 7, N // 2, N], device=device), N // 8
    tiles = torch.randint(N // 8, (2, HEADS, N // 8, 3), device=device)
    return [
        gym.causal_mask,
        gym.generate_sliding_window(9),
        gym.generate_dilated_sliding_window(12, 3),
        gym.generate_global_sliding_window(5, torch.rand(N, device=device) < 0.1),
        gym.generate_prefix_lm_mask(11),
        gym.generate_doc_mask_mod(gym.causal_mask, offsets),
        gym.generate_packed_causal_doc_mask_mod(offsets),
        gym.generate_shared_prefix_mask_mod(offsets, torch.tensor([0, 0, 1], device=device)),
        gym.batchify_mask_mod(gym.causal_mask, 10),
        gym.generate_block_diffusion_mask(N // 2, 4),
        gym.generate_vision_cross_attention_mask_mod(torch.stack([offsets[:-1], offsets[1:]], 1), N // 3),
        gym.generate_jetspec_tree_causal_mask_mod(5, torch.rand(N, N, device=device) < 0.3),
        gym.generate_jetspec_training_mask_mod(8, 4),
        gym.generate_natten(side, 8, 3, 5),
        gym.generate_tiled_natten(side, 8, 3, 3, 2, 4),
        gym.generate_morton_natten(32, 32, 5, 3),
        gym.generate_sta_mask_mod_2d((side - 2, 8), (2, 6), (2, 2), 16),
        gym.generate_sta_mask_mod_3d((side, 2, 4), (6, 2, 2), (2, 2, 2)),
        gym.generate_spatial_head_mask_mod(8, 4, side, 1, True, 4),
        gym.generate_temporal_head_mask_mod(8, 4, side, 1),
        gym.generate_vsa_mask_mod(tiles, 8, torch.randint(1, 9, (N // 8,), device=device)),
    ]


def gym_scores(gym, device):
    def randn(*shape):
        return torch.randn(shape, device=device)

    hops = torch.randint(3, (2, N, N), device=device)
    return [
        gym.generate_alibi_bias(HEADS),
        gym.generate_tanh_softcap(3),
        gym.generate_sandwich_bias(HEADS, N, device=device),
        gym.generate_activation_score_mod(),
        gym.generate_graphormer_spatial_bias(randn(HEADS, 3), hops),
        gym.generate_graphormer_edge_bias(randn(HEADS, 2, 4), torch.randint(4, (2, N, N, 2), device=device), hops),
        gym.generate_mla_rope_score_mod(randn(2, HEADS, N, 4), randn(2, 1, N, 4), HEADS, 0.3),
    ]


@pytest.mark.parametrize("number", range(21))
def test_attention_gym(run, number):
    gym = pytest.importorskip("attn_gym")
    mask, scores = gym_masks(gym.masks, run.device)[number], gym_scores(gym.mods, run.device)
    variant = Variant(score=scores[number // 3] if number % 3 == 0 else None, mask=mask)
    run.check(*run.dense(N, N, batch=2, heads=HEADS, kv_heads=1), variant=variant)


def test_attention_gyms_approximate_softcap(run):
    mods = pytest.importorskip("attn_gym.mods")
    variant, (q, k, v) = Variant(score=mods.generate_tanh_softcap(3, approx=True)), run.dense(N, N)
    assert_like(run, variant, q, k, v, softcap=3.0)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_agrees():
    from torch.nn.attention.flex_attention import and_masks, noop_mask, or_masks

    (q, k, v), table = (torch.randn(2, n, 4, 16) for n in (20, 33, 33)), torch.randn(4, 53)
    mask = and_masks(noop_mask, or_masks(lambda b, h, i, j: i >= j, lambda b, h, i, j: j % (h + 2) == b))

    def score(s, b, h, i, j):
        return F.softplus(s) + table[h, i - j]

    want = flex_attention(*(x.transpose(1, 2) for x in (q, k, v)), score, create_block_mask(mask, 2, 4, 20, 33, "cpu"))
    out = attnkit.attention(q, k, v, variant=Variant(score=score, mask=mask), q_offset=0)
    torch.testing.assert_close(out, want.transpose(1, 2))


def test_draw(tmp_path):
    variant = variants.alibi(torch.tensor([9.0, 0.5])) & variants.sliding_window(3, 1)
    figure = attnkit.draw(variant, 4, 6, head=1)
    seen, scores = (axes.images[0].get_array() for axes in figure.axes[:2])
    for i, j in itertools.product(range(4), range(6)):
        assert seen[i, j] == (j == 0 or i <= j <= i + 2)
        assert scores[i, j] == (j - i - 2) / 2 if seen[i, j] else scores.mask[i, j]
    figure.savefig(tmp_path / "variant.png")
    assert (tmp_path / "variant.png").read_bytes().startswith(b"\x89PNG")


def test_draw_the_scores_of_tensors():
    q, k = torch.randn(2, 1, 600, 1, 8)
    drawn = attnkit.draw(variants.qk_norm(), q, k).axes[1].images[0].get_array()
    want = F.cosine_similarity(q[0], k[0].transpose(0, 1), 2) * math.sqrt(8)
    torch.testing.assert_close(torch.tensor(drawn.data), want, rtol=0, atol=1e-4)


def test_the_manual_has_a_picture_of_each(tmp_path):
    draw_variants.main(tmp_path)
    docs = Path(__file__).parent.parent / "docs"
    shown = set(re.findall(r"pictures/(\w+\.png)", (docs / "variants.md").read_text()))
    assert shown == {x.name for x in tmp_path.iterdir()} and all((docs / "pictures" / name).exists() for name in shown)


def test_t5_over_200_steps_of_a_growing_cache(run):
    options = {"variant": variants.t5_bias(run.randn(32, 1), bidirectional=False), "scale": 1, "causal": True}
    q, k, v = (x / 4 for x in run.dense(200, 200))
    whole, _ = run.check(q, k, v, **options)
    steps = range(1, 201, 7 if run.name == "triton-interpreter" else 1)
    rows = [run(q[:, n - 1 : n], k[:, :n], v[:, :n], **options)[0] for n in steps]
    torch.testing.assert_close(torch.cat(rows, 1), whole[:, :: steps.step], rtol=0, atol=1e-3)

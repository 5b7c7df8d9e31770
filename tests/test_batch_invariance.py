"""With batch_invariant=True a sequence has the same bits alone and among any others."""

import itertools

import pytest
import torch
from paging import FP8, LONG, step

import attnkit
from attnkit.selection import forget_plans

OPTIONS = {"batch_invariant": True, "causal": True}


@pytest.mark.parametrize(
    "shape",
    [
        {"dtype": torch.bfloat16, "dim": 128, "heads": 8, "kv_heads": 2},
        {},
        {"cache_dtype": FP8[0]},
        {"heads": 32, "dim": 576, "v_dim": 512, "layout": "latent"},
    ],
    ids=str,
)
def test_paged_decoding(run, shape):
    on_gpu = run.device == "cuda"
    count, length = (64, 4097) if on_gpu else (4, 450)
    s = step(
        run, [length, *torch.randint(1, length, (count - 2,)).tolist(), 2 * length], [1] * (count - 1) + [9], **shape
    )
    want = s.picked([0], False)[0].check(**OPTIONS)
    orders = [[1, 0], [*range(1, 8), 0], [*range(1, 30), 0, *range(30, 63)]] if on_gpu else [[1, 2, 0]]
    for order, ragged in [*((order, False) for order in orders), ([count - 1, 0, 1], True)]:
        batch, rows = s.picked(order, ragged)
        at = sum(map(len, rows[: order.index(0)]))
        for plan in (None, batch.plan(**OPTIONS))[: 1 + on_gpu]:
            out, lse = batch(plan=plan, **OPTIONS)
            assert torch.equal(out[at], want[0][0]) and torch.equal(lse[:, at], want[1][:, 0])


@pytest.mark.parametrize("window", [None, (100, 0)])
def test_paged_drafts_and_prefill(run, window):
    s = step(run, [700, 333, 900, 40], [3, 11, LONG, 1])
    together = s.check(window=window, **OPTIONS)[0]
    for request in range(3):
        alone, (rows,) = s.picked([request], True)
        assert torch.equal(alone(window=window, **OPTIONS)[0], together[rows])


@pytest.mark.parametrize("left", [37, 100, 300])
def test_a_decoding_request_in_a_window_beside_a_draft(run, left):
    s, options = step(run, [703, 333], [1, 3]), OPTIONS | {"window": (left, 0)}
    assert torch.equal(s.picked([0], False)[0](**options)[0][0], s.check(**options)[0][0])


@pytest.mark.parametrize("cache", [{"page_size": 1}, {"cache_dtype": FP8[0]}], ids=str)
def test_prefill_that_is_copied_first(kernel, cache, monkeypatch):
    """The first and last requests have few enough keys to be copied, and the second has too many."""
    monkeypatch.setattr("attnkit.kernels.paged.config.STAGED_BYTES", 0)
    s = step(kernel, [1600, 1601, 77, 1000], [200, 200, 1, 150], **cache)
    together = s.check(**OPTIONS)[0]
    for order in ([0], [1], [3], [3, 0, 0, 0, 0, 1]):
        batch, rows = s.picked(order, True)
        assert torch.equal(batch(**OPTIONS)[0], together[torch.tensor([*itertools.chain(*rows)])])


@pytest.mark.parametrize("limit", ["hooks.walks.LEAST_BITS", "hopper.config.LEAST_LISTS"])
def test_a_mask_whose_lists_outgrow_their_room(kernel, limit, monkeypatch):
    """A batch that is large enough has the same effect as a lower limit."""
    q, k, v = kernel.dense(2, 20000, heads=2, kv_heads=1)
    options = {"variant": attnkit.Variant(mask=lambda b, h, i, j: (j + h) % 3 != 0), **OPTIONS}
    want, _ = kernel.check(q, k, v, **options)
    monkeypatch.setattr(f"attnkit.kernels.{limit}", 0)
    forget_plans()
    assert torch.equal(attnkit.attention(q, k, v, backend=kernel.backend, **options), want)


def test_a_relative_bias_that_is_flat_only_within_the_shorter_sequence(kernel):
    q, k, v = kernel.dense(3000, 3000, batch=2, heads=2, kv_heads=1)
    table, lens = kernel.randn(8, dtype=torch.float32), kernel.ints([3000, 900])
    options = {"variant": attnkit.Variant(score=lambda s, b, h, i, j: s + table[(i - j).abs() // 1000]), **OPTIONS}
    together = kernel.check(q, k, v, q_lens=lens, kv_lens=lens, **options)
    alone = kernel(q[1:, :900], k[1:, :900], v[1:, :900], **options)
    assert torch.equal(alone[0][0], together[0][1, :900]) and torch.equal(alone[1][0], together[1][1, :, :900])


@pytest.mark.parametrize("window", [None, (100, 0)])
@pytest.mark.parametrize("q_len", [1, 70])
def test_dense(run, q_len, window):
    q, k, v = run.dense(140, 1200, batch=3, heads=2, kv_heads=1)
    lens = {"q_lens": run.ints([140, q_len, 5]), "kv_lens": run.ints([1200, 700, 9])}
    together = run.check(q, k, v, **lens, window=window, **OPTIONS)[0]
    alone = run(q[1:2, :q_len], k[1:2, :700], v[1:2, :700], window=window, **OPTIONS)[0]
    assert torch.equal(alone[0], together[1, :q_len])


@pytest.mark.parametrize("window", [None, (40, 0)])
def test_packed(run, window):
    q, k, v, offsets = run.packed([7, 150, 30], [21, 333, 30], heads=2, kv_heads=1)
    together = run.check(q, k, v, **offsets, window=window, **OPTIONS)[0]
    own = {"cu_seqlens_q": run.offsets([150]), "cu_seqlens_k": run.offsets([333])}
    alone = run(q[7:157], k[21:354], v[21:354], **own, window=window, **OPTIONS)[0]
    assert torch.equal(alone, together[7:157])

"""With batch_invariant=True a sequence has the same bits alone and among any others."""

import pytest
import torch
from paging import FP8, LONG, Step, step

OPTIONS = {"batch_invariant": True, "causal": True}


def picked(s, order, ragged):
    """The step of these requests alone, with a table just wide enough, and the rows of each."""
    cu = s.ragged["cu_seqlens_q"].tolist()
    rows = [list(range(cu[i], cu[i + 1])) for i in order]
    offsets = {"cu_seqlens_q": s.run.offsets(map(len, rows))} if ragged else {}
    width = -(-int(s.lens[order].max()) // s.cache.page_size)
    return Step(s.run, s.q[sum(rows, [])], s.cache, s.table[order, :width], s.lens[order], offsets), rows  # noqa: RUF017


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
    want = picked(s, [0], False)[0].check(**OPTIONS)
    orders = [[1, 0], [*range(1, 8), 0], [*range(1, 30), 0, *range(30, 63)]] if on_gpu else [[1, 2, 0]]
    for order, ragged in [*((order, False) for order in orders), ([count - 1, 0, 1], True)]:
        batch, rows = picked(s, order, ragged)
        at = sum(map(len, rows[: order.index(0)]))
        for plan in (None, batch.plan(**OPTIONS))[: 1 + on_gpu]:
            out, lse = batch(plan=plan, **OPTIONS)
            assert torch.equal(out[at], want[0][0]) and torch.equal(lse[:, at], want[1][:, 0])


@pytest.mark.parametrize("window", [None, (100, 0)])
def test_paged_drafts_and_prefill(run, window):
    s = step(run, [700, 333, 900, 40], [3, 11, LONG, 1])
    together = s.check(window=window, **OPTIONS)[0]
    for request in range(3):
        alone, (rows,) = picked(s, [request], True)
        assert torch.equal(alone(window=window, **OPTIONS)[0], together[rows])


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

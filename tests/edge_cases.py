"""Edge cases to run under compute-sanitizer, as docs/contributing.md shows: python edge_cases.py [BACKEND] [CASE]"""

import itertools
import math
import sys

import pytest
import torch
from harness import Runner, assert_near, assert_right
from hooked import HEADS, KV_HEADS, variants
from paging import FP8, step
from stand_ins import put_in_place

import attnkit
from attnkit.backend import BACKENDS
from attnkit.bench.spread import Spread
from attnkit.bench.workloads import Workload
from attnkit.integrations.flash_attn import flash_attn_varlen_func


def lengths(run):
    for dim, (q_len, kv_len), causal in itertools.product((64, 128), [(1, 1), (1, 777), (257, 129)], (False, True)):
        run.check(*run.dense(q_len, kv_len, batch=2, heads=2, kv_heads=1, dim=dim), causal=causal)


def packed(run):
    q, k, v, offsets = run.packed([3, 0, 140, 1], [9, 4, 300, 0], tail=5, heads=2, dim=72, dtype=torch.bfloat16)
    run.check(q, k, v, **offsets, window=(100, 3), sinks=run.randn(2))
    want = run(q, k, v, **offsets)
    v[9:13] = math.nan
    assert torch.equal(attnkit.merge([run(q, k, v, **offsets)])[0], want[0])


def padding(run):
    q, k, v = run.dense(130, 301, batch=3, dim=96)
    options = {"mask": run.randn(3, 1, 1, 301) > 0, "q_lens": run.ints([130, 0, 3]), "kv_lens": run.ints([301, 7, 0])}
    dirty = v.masked_fill(~options["mask"].view(3, 301, 1, 1), math.nan)
    assert_right(*run(q, k, dirty, **options), q, k, v, **options)


def pairwise(run):
    for kv_len in (144, 145):
        options = {"bias": run.randn(2, 70, kv_len), "mask": run.randn(70, kv_len) > -1, "softcap": 9.0}
        run.check(*run.dense(70, kv_len, heads=2), **options)


def second_attempts(run):
    q, k, v = run.dense(200, 640, batch=5, heads=64, kv_heads=1, dim=256, dtype=torch.bfloat16)
    q[..., 0], k[:, 100, :, 0] = 16 * (run.randn(5, 200, 64) > 3), 300
    run.check(q, k, v, causal=True)


def pages(run):
    for shape in ({"page_size": 16}, {"page_size": 3, "cache_dtype": FP8[0], "k_scale": 0.5}):
        s = step(run, [300, 0, 411, 77, 64], [1, 0, 200, 3, 20], tail=2, spare_columns=0, **shape)
        s.cache.write(s.q[:2, :1], s.q[:2, :1], run.ints([-1, 0]))
        s.check(window=(150, 0), draft_mask=run.randn(len(s.q), 3) > 0)


def shared_latents(run):
    s = step(run, [700, 530, 0, 600], heads=32, dim=576, v_dim=512, layout="latent", spare_columns=2000)
    s.share([0, 1, 3], 512).check()
    step(run, [700, 3, 0], [6, 1, 0], heads=32, dim=576, v_dim=512, layout="latent", spare_columns=0).check(causal=True)


def drop_in_steps(run):
    """The second call derives its lengths in a kernel."""
    s = step(run, [300, 0, 77], spare_columns=0)
    s.check(window=(100, 0), sinks=run.randn(4))
    batch = run.offsets([1] * 3), run.offsets([300, 0, 77]), 1, 300
    with attnkit.use_backend(run.backend):
        for _ in range(2):
            out = flash_attn_varlen_func(s.q, s.cache.key, s.cache.value, *batch, block_table=s.table)
    s.assert_right(out, None, return_lse=False)


def hooks(run):
    every, shape = variants("cuda", 2, 301), {"heads": HEADS, "kv_heads": KV_HEADS}
    variant = every["relative"] & every["tables"] & every["documents"] & every["vectors"] & every["ending"]
    run.check(*run.dense(130, 301, batch=2, **shape), variant=variant)
    step(run, [301, 77], [1, 3], spare_columns=0, **shape).check(variant=variant)
    run.check(*run.dense(1030, 4100, **shape), variant=every["leaning"])


def lossy(run):
    attnkit.backend.BACKENDS[run.backend].gains_nothing = lambda *_: None
    q, k, v, offsets = run.packed([3, 0, 140, 1], [9, 4, 300, 0], tail=5, heads=2, dim=72, dtype=torch.bfloat16)
    options = {**offsets, "sparsity": attnkit.sparse.Blocks(run.randn(4, 2, 2, 3) > -1), "causal": True}
    for precision in ("int8", "fp8"):
        assert_near(*run(q, k, v, precision=precision, **options), q, k, v, precision, **options)
    q, k, v = run.dense(130, 901)
    sparsity = attnkit.sparse.Predicted(always=True)
    assert_right(*run(q, k, v, sparsity=sparsity), q, k, v, sparsity=attnkit.sparse.predict(q, k, sparsity))


def around_a_library(run):
    if run.backend == "triton":
        run = Runner("fa", "cuda", "fa")
        q, k, v, offsets = run.packed([3, 0, 140, 1], [9, 4, 300, 0], tail=5, heads=2, dim=72)
        run.check(q, k, v, **offsets, causal=True, sinks=run.randn(2), max_seqlen_q=3)
        run.check(*run.dense(130, 301, batch=3), q_lens=run.ints([130, 0, 3]), kv_lens=run.ints([301, 7, 0]))
        with pytest.MonkeyPatch.context() as patch:
            run = Runner(put_in_place(patch, "fa3"), "cuda", "fa3")
            step(run, [300, 0, 77], [1, 0, 20], tail=2, page_size=3, spare_columns=0).check(window=(150, 0))
            step(run, [300, 0, 77], spare_columns=0).check()


def appending_and_rings(run):
    cache, (_, k, v) = (
        attnkit.PagedKVCache.allocate(3, 5, 1, 72, dtype=run.dtype, device="cuda"),
        run.dense(1, 9, dim=72),
    )
    cache.append(k[0], v[0], run.ints([[2, -1], [-1, -1], [0, 1]]), run.ints([1, 0, 10]), run.offsets([1, 0, 7]))
    assert torch.equal(cache.key[:2].flatten(0, 1)[3:], k[0, 1:8])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(BACKENDS[run.backend]), "gains_nothing", lambda *_: None)
        for precision in ("exact", "int8", "fp8"):
            ring = Spread(Workload(2, 777, 2, 128, True, 1), 3, precision)
            x = ring.base.inputs(torch.device("cuda"))
            want = ring.shard(attnkit.attention(*x[:3], causal=True), 1)
            assert (ring.replayed(x, 1, backend=run.backend)() - want).norm() < 0.06 * want.norm()


CASES = (
    lengths,
    packed,
    padding,
    pairwise,
    second_attempts,
    pages,
    shared_latents,
    drop_in_steps,
    hooks,
    lossy,
    around_a_library,
    appending_and_rings,
)

if __name__ == "__main__":
    for backend, case in itertools.product(("hopper", "triton"), CASES):
        if not {backend, case.__name__} >= set(sys.argv[1:]):
            continue
        torch.manual_seed(0)
        case(Runner(backend, "cuda", backend))
        print(backend, case.__name__, "is right", flush=True)

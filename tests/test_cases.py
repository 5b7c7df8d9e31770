"""One table of calls, on every back end, against float64."""

import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

pytestmark = pytest.mark.outside

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
GROUPED = {"batch": 2, "heads": 4, "kv_heads": 2}

OPTIONS = {
    "plain": {},
    "causal": {"causal": True},
    "top-left": {"causal": True, "q_offset": 0},
    "negative-offset": {"causal": True, "q_offset": -70},
    "offset-past-keys": {"window": (40, 0), "q_offset": 290},
    "far-offset": {"window": (2**40 + 5, None), "q_offset": 2**40},
    "window": {"window": (200, 17)},
    "right-window": {"window": (-1, 5)},
    "causal-window": {"causal": True, "window": (31, 9)},
    "diagonal": {"window": (0, 0)},
    "scale": {"scale": 0.7},
    "negative-scale": {"scale": -0.3, "causal": True},
    "zero-scale": {"scale": 0.0, "causal": True},
    "softcap": {"softcap": 2.0, "causal": True},
    "huge-softcap": {"softcap": 1e4},
}


@pytest.mark.parametrize("dtype", [FP16, BF16, FP32], ids=str)
@pytest.mark.parametrize("name", OPTIONS)
def test_dense_options(run, name, dtype):
    run.check(*run.dense(150, 333, dtype=dtype, **GROUPED), **OPTIONS[name])


@pytest.mark.parametrize("name", OPTIONS)
def test_packed_options(run, name):
    q, k, v, offsets = run.packed([3, 0, 140, 1, 20, 7], [9, 4, 300, 0, 20, 2], tail=5, heads=4, kv_heads=2)
    run.check(q, k, v, **offsets, **OPTIONS[name])


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("q_len", "kv_len"), [(1, 1), (1, 700), (5, 1100), (64, 64), (129, 127), (257, 65), (600, 600)]
)
def test_lengths(run, q_len, kv_len, causal):
    run.check(*run.dense(q_len, kv_len, heads=2, kv_heads=1), causal=causal)


@pytest.mark.parametrize("dtype", [FP16, BF16, FP32], ids=str)
@pytest.mark.parametrize(
    ("dim", "v_dim"),
    [(d, d) for d in (1, 8, 40, 72, 80, 96, 128, 160, 192, 256, 512)] + [(192, 128), (64, 256), (256, 32), (576, 512)],
)
def test_head_dims_with_nan_just_past_each_head(run, dim, v_dim, dtype):
    inputs = run.dense(70, 290, heads=2, kv_heads=1, dim=dim, v_dim=v_dim, dtype=dtype)
    q, k, v = (torch.nn.functional.pad(x, (0, 8), value=math.nan)[..., :-8] for x in inputs)
    run.check(q, k, v, causal=True)


@pytest.mark.parametrize("q_len", [1, 37])
@pytest.mark.parametrize(("heads", "kv_heads"), [(5, 1), (14, 2), (20, 1), (3, 3)])
def test_head_ratios(run, heads, kv_heads, q_len):
    run.check(*run.dense(q_len, 90, heads=heads, kv_heads=kv_heads), causal=True)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": (20, 3)}], ids=str)
def test_padded_lengths(run, options, dtype):
    lens = {"q_lens": run.ints([200, 0, 70, 5], dtype), "kv_lens": run.ints([290, 9, 0, 0, 0, 0, 130, 0], dtype)[::2]}
    run.check(*run.dense(200, 290, batch=4, heads=2), **lens, **options)


@pytest.mark.parametrize(("dim", "v_dim"), [(32, 24), (64, 64), (96, 88), (192, 128), (256, 200)])
@pytest.mark.parametrize("q_lens", [[601, 0, 256, 257, 1] * 4, [0, 0, 0]], ids=["mixed", "all padding"])
def test_whole_tiles_of_padding(kernel, dim, v_dim, q_lens):
    """They get 0 and their sink, and nothing beside `out` is written."""
    (q, k, v), lens = kernel.dense(601, 300, len(q_lens), 5, 1, dim, v_dim), kernel.ints(q_lens)
    room = q.new_full((len(q_lens), 605, 5, v_dim + 8), math.nan)
    options = {"q_lens": lens, "kv_lens": lens.flip(0) // 3, "sinks": kernel.randn(5, dtype=torch.float32)}
    out, lse = kernel(q, k, v, out=room[:, :601, :, :v_dim], **options)
    kernel.assert_right(out, lse, q, k, v, **options)
    assert room[:, 601:].isnan().all() and room[..., v_dim:].isnan().all()


def test_more_padded_sequences_than_one_pass_ranks(kernel):
    lens = torch.randint(0, 301, (1100,), device="cuda", dtype=torch.int32)
    q, k, v = (x.expand(1100, -1, -1, -1) for x in kernel.dense(300, 20))
    whole, out = kernel.check(q[:1], k[:1], v[:1])[0], kernel(q, k, v, q_lens=lens, out=torch.full_like(q, math.nan))[0]
    torch.testing.assert_close(out, whole * (torch.arange(300, device="cuda") < lens[:, None])[..., None, None])


def test_an_offset_for_each_sequence(run):
    q, k, v = run.dense(40, 200, batch=3)
    run.check(q, k, v, kv_lens=run.ints([200, 90, 41]), q_offset=run.ints([160, -7, 1]), causal=True)
    run.check(q, k, v, q_offset=run.ints(5), causal=True)
    q, k, v, offsets = run.packed([40, 9, 3], [50, 9, 100], tail=2)
    run.check(q, k, v, **offsets, q_offset=run.ints([0, -4, 50]), window=(12, 2))


@pytest.mark.parametrize(
    "shape",
    [(2, 4, 70, 150), (1, 4, 70, 150), (2, 1, 70, 150), (70, 150), (4, 1, 150), (2, 1, 1, 150), (70, 1), ()],
    ids=str,
)
def test_bias_and_mask_broadcast(run, shape):
    q, k, v = run.dense(70, 150, **GROUPED)
    run.check(q, k, v, bias=run.randn(*shape))
    run.check(q, k, v, mask=run.randn(*shape) > -0.3)


@pytest.mark.parametrize(("dim", "dtype"), [(64, FP16), (64, FP32), (128, BF16), (192, FP16), (256, FP16)], ids=str)
def test_a_bias_and_mask_whose_rows_load_in_whole_vectors(run, dim, dtype):
    q, k, v = run.dense(150, 304, dim=dim, **GROUPED)
    bias, mask = run.randn(1, 4, 150, 320, dtype=dtype)[..., 16:], run.randn(2, 1, 150, 304) > -1
    run.check(q, k, v, bias=bias, window=(101, 30))
    run.check(q, k, v, mask=mask, q_lens=run.ints([150, 7]), kv_lens=run.ints([299, 1]), causal=True)
    run.check(q, k, v, bias=bias[:, :, :1], mask=mask[0, 0])
    q, k, v, offsets = run.packed([140, 1, 9], [301, 20, 0], dim=dim, heads=4, kv_heads=2)
    run.check(q, k, v, **offsets, bias=bias[0].transpose(0, 1), window=(37, None))


@pytest.mark.parametrize("shape", [(101, 4, 150), (101, 1, 160), (4, 150), (150,), (101, 4, 1)], ids=str)
def test_packed_bias_and_mask_count_keys_within_each_sequence(run, shape):
    q, k, v, offsets = run.packed([30, 1, 70], [150, 20, 70], heads=4, kv_heads=2)
    run.check(q, k, v, **offsets, bias=run.randn(*shape, dtype=FP32), mask=run.randn(*shape) > -1)


@pytest.mark.parametrize("dtype", [FP16, BF16, FP32], ids=str)
@pytest.mark.parametrize(("q_len", "dim"), [(2, 64), (140, 128), (70, 256)])
def test_everything_at_once(run, q_len, dim, dtype):
    run.check(
        *run.dense(q_len, 600, dim=dim, dtype=dtype, **GROUPED),
        q_lens=run.ints([q_len, q_len - 1]),
        kv_lens=run.ints([600, 333]),
        scale=0.2,
        window=(400, 11),
        softcap=3.0,
        sinks=run.randn(4, dtype=dtype) + 4,
        bias=run.randn(1, 4, q_len, 600, dtype=dtype),
        mask=run.randn(2, 1, 1, 600) > -1,
    )


@pytest.mark.parametrize("sinks", [[0.5, -3.0], [-math.inf, 90.0], [-1e4, 1e4]], ids=str)
@pytest.mark.parametrize(("q_len", "kv_len"), [(1, 1200), (140, 100)])
def test_sinks_count_once_and_are_the_lse_of_keyless_rows(run, q_len, kv_len, sinks):
    run.check(*run.dense(q_len, kv_len, heads=2), causal=True, sinks=torch.tensor(sinks, device=run.device))


def test_packed_decoding(run):
    q, k, v, offsets = run.packed([1, 1, 2, 1], [900, 3, 0, 1400], heads=4, kv_heads=1)
    run.check(q, k, v, **offsets, causal=True, sinks=run.randn(4))


def test_float64_on_the_cpu(run):
    if run.device != "cpu":
        pytest.skip("float64 is for the CPU")
    q, k, v = run.dense(50, 80, dtype=torch.float64, **GROUPED)
    for options in ({}, {"causal": True, "softcap": 5.0}, {"bias": run.randn(50, 80, dtype=torch.float64)}):
        run.check(q, k, v, **options)


def test_blocks_of_the_torch_back_end_join_up(run, monkeypatch):
    if run.backend != "torch":
        pytest.skip("about the torch back end")
    monkeypatch.setattr("attnkit.kernels.eager.blocks.BLOCK_SCORES", 4096)
    monkeypatch.setattr("attnkit.kernels.eager.spans.WORTH_CUTTING", 0)
    q, k, v = run.dense(150, 170, dtype=FP32, **GROUPED)
    run.check(q, k, v, window=(60, 3), sinks=run.randn(4), bias=run.randn(150, 170))
    run.check(q, k, v, mask=torch.arange(170, device=run.device) >= run.ints([9, 100]).view(2, 1, 1, 1), causal=True)
    run.check(q, k, v, softcap=4.0, causal=True, q_lens=run.ints([150, 20]))


sides = st.one_of(st.none(), st.integers(0, 300))


@settings(max_examples=20, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
@given(
    lengths=st.lists(st.tuples(st.integers(0, 200), st.integers(0, 400)), min_size=1, max_size=4),
    layout=st.sampled_from(["packed", "padded", "key mask"]),
    causal=st.booleans(),
    window=st.tuples(sides, sides),
    q_offset=st.one_of(st.none(), st.integers(-50, 300)),
)
def test_random_batches(run, lengths, layout, causal, window, q_offset):
    torch.manual_seed(0)
    q_lens, kv_lens = map(list, zip(*lengths, strict=True))
    if layout == "packed":
        q, k, v, options = run.packed(q_lens, kv_lens, heads=2, kv_heads=1)
    else:
        q, k, v = run.dense(max(q_lens), max(kv_lens), batch=len(lengths), heads=2, kv_heads=1)
        options = {"q_lens": run.ints(q_lens), "kv_lens": run.ints(kv_lens)}
        if layout == "key mask":
            options["mask"] = run.randn(len(lengths), 1, 1, max(kv_lens)) > 0
    run.check(q, k, v, causal=causal, window=window, q_offset=q_offset, **options)


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": (2, 1), "softcap": 3.0}], ids=str)
@pytest.mark.parametrize("count", [12, 64, 65])
def test_many_packed_sequences_of_a_few_lengths(run, options, count):
    q_lens, kv_lens = ([lengths[i % len(lengths)] for i in range(count)] for lengths in ([3, 5, 0], [7, 0, 3, 7]))
    q, k, v, offsets = run.packed(q_lens, kv_lens, tail=2, heads=2, kv_heads=1)
    run.check(q, k, v, **offsets, **options)
    run.check(q, k, v, **offsets, **options, q_offset=run.ints([i // 12 % 2 for i in range(count)]), sinks=run.randn(2))

"""The largest calls that run, and quick refusals past each limit. docs/usage.md lists them."""

import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from conftest import GPU
from harness import assert_right

import attnkit

MILLION = 1 << 20


@pytest.mark.parametrize("layout", ["dense", "packed", "paged"])
def test_a_million_tokens(kernel, layout):
    q, k, v = torch.randn(3, MILLION, 1, 128, dtype=torch.bfloat16, device="cuda")
    options = {"causal": True, "return_lse": True, "backend": kernel.backend}
    offsets = kernel.offsets([MILLION])
    if layout == "dense":
        out, lse = (x[0] for x in attnkit.attention(q[None], k[None], v[None], **options))
    elif layout == "packed":
        out, lse = attnkit.varlen_attention(q, k, v, offsets, offsets, **options)
    else:
        cache = attnkit.PagedKVCache(k.view(-1, 16, 1, 128), v.view(-1, 16, 1, 128))
        step = cache, kernel.ints(range(MILLION // 16))[None], offsets[1:]
        out, lse = attnkit.paged_attention(q, *step, cu_seqlens_q=offsets, **options)
        last = attnkit.paged_attention(q[-1:], *step, **options)
        assert_right(*(x[None] for x in (*last, q[-1:], k, v)))
    for stop in (8, MILLION // 2 + 3, MILLION):
        rows = slice(stop - 8, stop)
        assert_right(*(x[None] for x in (out[rows], lse[:, rows], q[rows], k[:stop], v[:stop])), causal=True)


def test_a_million_tokens_with_a_window_on_the_cpu():
    q, k, v = torch.randn(3, 1, MILLION, 1, 8)
    out, lse = attnkit.attention(q, k, v, window=(30, 0), return_lse=True)
    assert_right(out[:, -9:], lse[..., -9:], q[:, -9:], k[:, -99:], v[:, -99:], window=(30, 0))


def huge(*shape, dtype=torch.bfloat16):
    """It has one element."""
    return torch.zeros((), dtype=dtype, device="cuda" if GPU else "cpu").expand(shape)


def paged(tokens, columns, pages=4):
    ints = [huge(*shape, dtype=torch.int32) for shape in ((1, columns), (1,), (2,))]
    cache = attnkit.PagedKVCache(*huge(2, pages, 16, 1, 64))
    return attnkit.paged_attention(huge(tokens, 8, 64), cache, *ints[:2], cu_seqlens_q=ints[2])


@pytest.mark.skipif(not GPU, reason="needs a GPU")
@pytest.mark.parametrize(
    "call",
    [
        lambda: attnkit.attention(*huge(3, 1, 1 << 30, 1, 8)),
        lambda: attnkit.attention(huge(1, 1, 1, 8), *huge(2, 1, 1 << 30, 1, 8)),
        lambda: attnkit.attention(*huge(3, 1 << 20, 1, 1 << 10, 8)),
        lambda: paged(1, 1 << 26),
        lambda: paged(1, 1, pages=1 << 30),
        lambda: paged(MILLION, MILLION // 16),
    ],
    ids=["queries", "keys", "tiles", "table", "pages", "paged tiles"],
)
def test_past_what_the_kernels_count(call):
    with pytest.raises(ValueError, match=r"(?s)no back end can run.*2\*\*30"):
        call()


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((1, 1, 1, 577), {}, "from 1 to 576"),
        ((1, 1, 1, 8), {"q_offset": 1 << 60}, r"within ±2\*\*60"),
        ((1, 1, 1, 8), {"scale": math.inf}, "within ±1e30"),
        ((1, (1 << 28) + 1, 1, 8), {"variant": attnkit.variants.chunked(8)}, r"at most 2\*\*28"),
    ],
)
def test_past_what_any_device_takes(shape, options, message):
    with pytest.raises(ValueError, match=message):
        attnkit.attention(*huge(3, *shape), **options)


def test_a_number_never_wraps_round_in_a_kernels_argument():
    word = pytest.importorskip("attnkit.kernels.driver").word
    assert [word(-1, "i32"), word(2**32 - 1, "u32"), word(1.0, "fp32")] == [2**64 - 1, 2**32 - 1, 0x3F800000]
    with pytest.raises(ValueError, match="too large"):
        word(1 << 31, "i32")


def test_a_short_soak():
    """In a process of its own, whose memory no other test has used."""
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
    done = subprocess.run([sys.executable, Path(__file__).with_name("soak.py"), "2000"], env=env, capture_output=True)
    assert done.returncode == 0 and b'"calls": 2000' in done.stdout, done.stderr[-3000:]

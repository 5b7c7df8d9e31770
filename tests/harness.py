"""Makes inputs, runs a call on one back end, and holds it against the oracle row by row."""

import itertools
import math
from dataclasses import dataclass

import pytest
import torch
from oracle import reference

import attnkit
from attnkit.backend import BACKENDS


@dataclass
class Runner:
    backend: str
    device: str
    name: str
    dtype: torch.dtype = torch.float16

    @property
    def lossy(self):
        return self.backend.startswith("sage")

    def randn(self, *shape, dtype=None):
        return torch.randn(shape, dtype=torch.float64).to(dtype or self.dtype).to(self.device)

    def ints(self, values, dtype=torch.int32):
        return torch.tensor(values, dtype=dtype, device=self.device)

    def offsets(self, lengths, dtype=torch.int32):
        return self.ints([0, *itertools.accumulate(lengths)], dtype)

    def dense(self, q_len, kv_len, batch=1, heads=1, kv_heads=None, dim=64, v_dim=None, dtype=None):
        shapes = (q_len, heads, dim), (kv_len, kv_heads or heads, dim), (kv_len, kv_heads or heads, v_dim or dim)
        return [self.randn(batch, *shape, dtype=dtype) for shape in shapes]

    def packed(self, q_lens, kv_lens=None, tail=0, **shape):
        """q, k, v, and the offsets as keyword arguments."""
        kv_lens = q_lens if kv_lens is None else kv_lens
        q, k, v = (x[0] for x in self.dense(sum(q_lens) + tail, sum(kv_lens) + tail, **shape))
        return q, k, v, {"cu_seqlens_q": self.offsets(q_lens), "cu_seqlens_k": self.offsets(kv_lens)}

    def ramp(self, q_len, kv_len, **shape):
        """q = 0 and v[j] = j + 1: the output is the mean of the visible values, and the LSE is ln(their count)."""
        q, k, v = self.dense(q_len, kv_len, **shape)
        return q.zero_(), k, v.copy_(torch.arange(1, kv_len + 1)[:, None, None])

    def settled(self, *arguments, **options):
        """The call's options, with an LSE if there can be one. Skips the test if the back end refuses the call."""
        outside = self.backend != "auto" and BACKENDS[self.backend].outside
        for lse in (has_lse(options), *[False] * outside):
            tried = {"backend": self.backend, "return_lse": lse, **options}
            explanation = attnkit.explain(*arguments, **tried)
            if explanation.backend is not None:
                return tried
        pytest.skip(explanation.rejected[self.backend])

    def __call__(self, q, k, v, **options):
        """(out, lse)."""
        options = self.settled(q, k, v, **options)
        return pair((attnkit.varlen_attention if "cu_seqlens_q" in options else attnkit.attention)(q, k, v, **options))

    def check(self, q, k, v, **options):
        inputs = [x for x in (q, k, v, *options.values()) if torch.is_tensor(x)]
        before = [x.clone() for x in inputs]
        # NaN in the output shows any row that is never written.
        out, lse = self(q, k, v, out=q.new_full((*q.shape[:-1], v.shape[-1]), math.nan), **options)
        assert all(map(same, inputs, before)), "an input changed"
        self.assert_right(out, lse, q, k, v, **options)
        return out, lse

    def assert_right(self, out, lse, q, k, v, **options):
        """As closely as the back end promises."""
        options = self.settled(q, k, v, **options)
        if self.lossy and out.numel():
            # Larger scores have larger errors.
            slack = 1.5 * max(abs(options.get("scale") or 0) * q.shape[-1] ** 0.5, 1)
            options["precision"] = attnkit.explain(q, k, v, **options).precision
            assert_near(out, lse, q, k, v, slack=slack, **options)
        else:
            assert_right(out, lse, q, k, v, **options)


def has_lse(options):
    return options.get("return_lse", getattr(options.get("variant"), "softmax", True))


def pair(result):
    return result if isinstance(result, tuple) else (result, None)


def same(a, b):
    return a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())


def assert_right(out, lse, q, k, v, **options):
    """Each row may err by a few roundings of its own size, or by twice what plain torch loses in q's dtype."""
    want, want_lse = reference(q, k, v, **options)
    assert (out.shape, out.dtype) == (want.shape, q.dtype)
    if has_lse(options):
        assert (lse.shape, lse.dtype, lse.is_contiguous()) == (want_lse.shape, torch.float32, True)
    if out.numel() == 0:
        return
    plain, plain_lse = reference(q, k, v, dtype=q.dtype, **options)
    size = want.abs().amax(-1)
    # xFormers makes a float32 product of three TF32 ones.
    roundings = 3 if q.dtype.itemsize == 2 else 48 if options.get("backend") == "xformers" else 24
    plain_error = (plain - want).abs().nan_to_num(0, 0, 0).amax(-1)
    # With few columns a row's size can cancel to almost nothing, so the typical row sets a floor.
    floor = size.mean() * (v.shape[-1] < 16) * (want_lse.mT > -math.inf)
    allowed = roundings * torch.finfo(q.dtype).eps * torch.maximum(size, floor) + 2 * plain_error
    error = (out - want).abs().amax(-1)
    wrong = ~(error <= allowed + (size > 0) * torch.finfo(q.dtype).tiny * 2**-9)
    assert not wrong.any(), f"{int(wrong.sum())} rows, first {wrong.nonzero()[0].tolist()}: {error[wrong][0]:.3g}"
    tolerance = 1e-3 if options.get("softcap") and q.dtype.itemsize == 2 else 2e-4
    if variant := options.get("variant"):
        # Hooks' results are rounded to q's dtype, and their tanh is approximate.
        rounds = variant.query or variant.key
        tolerance = 5 * tolerance + 2 * float((plain_lse - want_lse).nan_to_num(0, 0, 0).abs().max()) * bool(rounds)
    if has_lse(options):
        torch.testing.assert_close(lse.double(), want_lse, rtol=1e-5, atol=tolerance)


def assert_near(out, lse, q, k, v, precision, slack=1, **options):
    """In 8 bits. On random inputs the whole errs by about 0.012 in int8 and 0.04 in fp8, and no row by far more."""
    want, want_lse = reference(q, k, v, **options)
    allowed = slack * {"int8": 0.017, "fp8": 0.048}[precision]
    error, size = (out - want).norm(dim=-1), want.norm(dim=-1)
    assert out.dtype == q.dtype and not out[size == 0].any()
    assert error.norm() <= allowed * size.norm() + torch.finfo(q.dtype).tiny, (
        f"{error.norm() / size.norm():.3g} over all"
    )
    wrong = ~(error <= 4 * allowed * torch.maximum(size, size.median()) + torch.finfo(q.dtype).tiny)
    assert not wrong.any(), (
        f"{int(wrong.sum())} rows, first {wrong.nonzero()[0].tolist()}: {(error / size)[wrong][0]:.3g}"
    )
    if has_lse(options):
        torch.testing.assert_close(lse.double(), want_lse, rtol=3e-3, atol=0.07 * slack)


def assert_rows(result, values, counts=None, rounding=None):
    """For a ramp: each row's value, and how many keys it saw."""
    out, lse = result
    want = torch.tensor(values, dtype=torch.float64)[:, None, None].expand(out.shape)
    torch.testing.assert_close(out.cpu().double(), want, rtol=rounding or torch.finfo(out.dtype).eps * 2, atol=0)
    if counts is not None and lse is not None:
        torch.testing.assert_close(lse.cpu(), torch.tensor(counts).float().log().expand(lse.shape), rtol=0, atol=1e-4)


def captured(call):
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()

    def replay():
        graph.replay()
        return result

    return replay

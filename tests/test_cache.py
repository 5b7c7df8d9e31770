"""Making a cache, and writing to it."""

import math

import pytest
import torch
from harness import Runner
from paging import FP8, Step, bits, storage

import attnkit
from attnkit import writing
from attnkit.problem import Spec, starts

DEVICE = attnkit.hardware.default_device()


@pytest.fixture(params=["torch", "kernel"])
def writer(request, monkeypatch):
    """`cache.write` takes the kernel on a GPU and torch elsewhere. This makes it take one or the other."""
    if request.param == "torch":
        monkeypatch.setattr(writing, "_plan", lambda signature, aliased: writing._with_torch)
    elif DEVICE.type == "cpu":
        program = pytest.importorskip("attnkit.kernels.paged.write").program

        def interpreted(tensors):
            specs = {name: Spec.of(x) for name, x in tensors.items()}
            latent = tensors["key"].data_ptr() == tensors["value"].data_ptr() and starts(specs["value"], specs["key"])
            program(specs, latent, attnkit.hardware.usable(DEVICE))(tensors)

        monkeypatch.setattr(writing, "_plan", lambda signature, aliased: interpreted)
    return Runner("auto", str(DEVICE), request.param)


@pytest.mark.parametrize("layout", ["plain", "heads first", "joined", "joined in heads", "tokens last", "unaligned"])
@pytest.mark.parametrize("slots", [[7, -1, 0, 14, 4], [-1, 9], [-1, -1], []], ids=str)
def test_only_the_slots_change(writer, layout, slots):
    cache = attnkit.PagedKVCache(*storage(layout, 3, 5, 3, 40, 40 if layout == "joined" else 300, writer.randn))
    want = [x.flatten(0, 1).clone() for x in (cache.key, cache.value)]
    new = [writer.randn(3, len(slots), x.shape[2]).transpose(0, 1) for x in want]
    cache.write(*new, writer.ints(slots))
    for stored, expected, x in zip((cache.key, cache.value), want, new, strict=True):
        for token, slot in enumerate(slots):
            if slot >= 0:
                expected[slot] = x[token]
        assert torch.equal(stored.flatten(0, 1), expected)


@pytest.mark.parametrize(
    ("counts", "lens"), [(None, [2, 0, 7]), ([4, 0, 1], [9, 3, 1]), ([0, 0, 6], [0, 1, 6]), ([2, 3, 1], [0, 10, 5])]
)
def test_append_stores_each_requests_last_tokens(writer, counts, lens):
    cache = attnkit.PagedKVCache(*storage("heads first", 7, 5, 2, 40, 24, writer.randn))
    table, new = writer.ints([[3, 0], [6, 2], [1, 5]]), [writer.randn(6, 2, dim) for dim in (40, 24)]
    want = [x.clone() for x in (cache.key, cache.value)]
    tokens = [(b, at) for b, n in enumerate(counts or [2] * 3) for at in range(lens[b] - n, lens[b])]
    for expected, x in zip(want, new, strict=True):
        for token, (b, at) in enumerate(tokens):
            if lens[b]:
                expected[table[b, at // 5], at % 5] = x[token]
    cache.append(*new, table, writer.ints(lens), counts and writer.offsets(counts))
    assert torch.equal(cache.key, want[0]) and torch.equal(cache.value, want[1])


def test_a_latent_cache_takes_keys_alone(writer):
    key, k = writer.randn(2, 4, 1, 576), writer.randn(2, 1, 576)
    cache = attnkit.PagedKVCache(key, key[..., :512])
    cache.write(k[:1], None, writer.ints([5]))
    cache.write(k[1:], k[1:, :, :512], writer.ints([2], torch.int64))
    assert torch.equal(key.flatten(0, 1)[[5, 2]], k)


@pytest.mark.parametrize("dtype", FP8, ids=str)
def test_fp8_rounds_every_float16_as_torch_does_but_saturates(writer, dtype):
    x = torch.arange(-(2**15), 2**15, device=DEVICE).short().view(torch.float16).view(128, 2, 256)
    scale = torch.tensor([1.0, 0.3], device=DEVICE)
    cache = attnkit.PagedKVCache.allocate(8, 16, 2, 256, dtype=dtype, device=DEVICE, v_scale=scale)
    cache.write(x, x, torch.arange(128, device=DEVICE))
    largest = torch.finfo(dtype).max
    for stored, true in ((cache.key, x.float()), (cache.value, x.float() / scale[:, None])):
        want = true.clamp(-largest, largest).to(dtype).float()
        torch.testing.assert_close(stored.float().view_as(want), want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", FP8, ids=str)
@pytest.mark.parametrize("value", [1, 3.5, 0.25, 1e6, -math.inf])
def test_an_fp8_value_comes_back(run, dtype, value):
    cache = attnkit.PagedKVCache.allocate(2, 16, 1, 64, dtype=dtype, device=run.device, k_scale=0.125, v_scale=0.5)
    cache.write(run.randn(1, 1, 64), torch.full((1, 1, 64), float(value), device=run.device), run.ints([16]))
    out, _ = Step(run, run.randn(1, 4, 64), cache, run.ints([[1]]), run.ints([1]))()
    largest = 0.5 * torch.finfo(dtype).max
    assert (out == min(max(value, -largest), largest)).all()


def test_a_cache_is_a_view_and_a_scale_may_change_in_place():
    joined, scale = torch.zeros(2, 3, 4, 1, 8).to(FP8[0]), torch.ones(())
    cache = attnkit.PagedKVCache(*joined, v_scale=scale)
    scale.fill_(2)
    cache.write(torch.ones(1, 1, 8), torch.ones(1, 1, 8), torch.tensor([5]))
    assert joined[:, 1, 1].float().mean((1, 2)).tolist() == [1, 0.5]


def test_writing_tells_autograd_and_takes_inputs_that_require_grad():
    cache = attnkit.PagedKVCache.allocate(1, 4, 1, 8, dtype=torch.float32, device=DEVICE)
    k, version = torch.ones(1, 1, 8, requires_grad=True, device=DEVICE), cache.key._version
    cache.write(k, k, torch.tensor([2], device=DEVICE))
    assert cache.key.sum() == 8 and not cache.key.requires_grad and cache.key._version > version


PAGES, NEW, SLOTS = torch.zeros(2, 4, 2, 8), torch.ones(3, 2, 8), torch.tensor([0, 1, 2])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((PAGES.to(torch.int8),) * 2, TypeError, "a cache of torch.int8 is not supported; use .*float8_e4m3fn"),
        ((PAGES.to(torch.float8_e4m3fnuz),) * 2, TypeError, "a cache of torch.float8_e4m3fnuz"),
        ((PAGES, None), TypeError, "value must be a torch.Tensor"),
        ((PAGES[0], PAGES[0]), ValueError, r"key must be \[pages, page_size, kv_heads, dim\]"),
        ((PAGES[:, :0], PAGES[:, :0]), ValueError, r"got \[2, 0, 2, 8\]"),
        ((PAGES, PAGES[:1]), ValueError, "agree on every axis but the last"),
        ((PAGES, PAGES.half()), TypeError, "one dtype"),
        ((PAGES, PAGES, 2.0), TypeError, "k_scale is for an FP8 cache"),
        ((*[PAGES.to(FP8[0])] * 2, 0.0), ValueError, "k_scale must be positive"),
        ((*[PAGES.to(FP8[0])] * 2, torch.tensor([1.0, -1.0])), ValueError, "k_scale must be positive.*index 1"),
        ((*[PAGES.to(FP8[0])] * 2, None, torch.ones(3)), ValueError, r"v_scale must hold one value, or \[2\]"),
        ((*[PAGES.to(FP8[0])] * 2, torch.ones(2).half()), TypeError, "k_scale must be a number or a float32 tensor"),
    ],
)
def test_a_bad_cache_is_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        attnkit.PagedKVCache(*arguments)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((NEW, NEW, torch.tensor([0, 8, 1])), ValueError, r"slots must be -1, or lie from 0 to 7; got \[0, 8, 1\]"),
        ((NEW, NEW, torch.tensor([0, -2, 1])), ValueError, "slots must be -1"),
        ((NEW, NEW, SLOTS.float()), TypeError, "slots must have dtype"),
        ((NEW, NEW, [0, 1, 2]), TypeError, "slots must be a torch.Tensor"),
        ((NEW, NEW[:2], SLOTS), ValueError, r"v must be \[tokens, kv_heads, dim\] = \[3, 2, 8\]"),
        ((NEW, NEW.half(), SLOTS), TypeError, "v must have dtype torch.float32"),
        ((NEW, None, SLOTS), TypeError, "v must be a torch.Tensor, unless"),
    ],
)
def test_a_bad_write_changes_nothing(arguments, error, message):
    cache = attnkit.PagedKVCache.allocate(2, 4, 2, 8, dtype=torch.float32)
    with pytest.raises(error, match=message):
        cache.write(*arguments)
    assert not bits(cache.key).any() and not bits(cache.value).any()


@pytest.mark.parametrize(
    ("table", "lens", "offsets", "message"),
    [
        ([[0], [1]], [3, 3], None, "not an equal number"),
        ([[0], [1]], [2, 5], [0, 1, 3], "kv_lens must count"),
        ([[0], [1]], [1, 1], [0, 1, 3], "kv_lens must count"),
        ([[0], [2]], [2, 2], [0, 1, 3], "page_table must name pages from 0 to 1"),
        ([[0], [1]], [2, 2], [0, 2, 4], "cu_seqlens must start at 0"),
        ([[0], [1]], [2], [0, 1, 3], r"kv_lens must be \[2\]"),
    ],
)
def test_a_bad_append_changes_nothing(table, lens, offsets, message):
    cache = attnkit.PagedKVCache.allocate(2, 4, 2, 8, dtype=torch.float32)
    with pytest.raises(ValueError, match=message):
        cache.append(NEW, NEW, torch.tensor(table), torch.tensor(lens), offsets and torch.tensor(offsets))
    assert not cache.key.any()


def test_an_expanded_cache_cannot_be_written():
    shared = PAGES[:, :, :1].expand(2, 4, 2, 8)
    with pytest.raises(ValueError, match="overlaps itself"):
        attnkit.PagedKVCache(shared, PAGES).write(NEW, NEW, SLOTS)

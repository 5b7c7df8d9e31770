"""Builds paged steps whose unused memory is all NaN, and holds their results against the oracle."""

import math
from dataclasses import dataclass, field

import torch
from harness import Runner, assert_right, pair, same

import attnkit

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
JUNK_PAGE = 2**31 - 7
LONG = 200 if torch.cuda.is_available() else 34
"""Tokens of a prefill chunk: two tiles of rows, on the Hopper loop or in Triton's slow interpreter."""


def bits(x):
    return x.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[x.itemsize])


def storage(layout, pages, page_size, heads, dim, v_dim, make):
    """Key and value views, [pages, page_size, heads, dim], of the ways in which servers keep them."""
    if layout == "heads first":
        return [make(pages, heads, page_size, n).transpose(1, 2) for n in (dim, v_dim)]
    if layout == "heads outside":
        return [make(heads, pages, page_size, n).permute(1, 2, 0, 3) for n in (dim, v_dim)]
    if layout == "joined":
        return make(2, pages, page_size, heads, dim).unbind(0)
    if layout == "joined in pages":
        return make(pages, 2, page_size, heads, dim).unbind(1)
    if layout == "joined in heads":
        return make(pages, page_size, heads, dim + v_dim).split([dim, v_dim], 3)
    if layout == "tokens last":
        return [make(pages, heads, n, page_size).permute(0, 3, 1, 2) for n in (dim, v_dim)]
    if layout == "unaligned":
        return [make(pages, page_size, heads, n + 3)[..., 1 : n + 1] for n in (dim, v_dim)]
    key = make(pages, page_size, heads, dim)
    return key, key[..., :v_dim] if layout == "latent" else make(pages, page_size, heads, v_dim)


@dataclass
class Step:
    run: Runner
    q: torch.Tensor
    cache: attnkit.PagedKVCache
    table: torch.Tensor
    lens: torch.Tensor
    ragged: dict = field(default_factory=dict)
    """cu_seqlens_q, if there is one."""

    @property
    def arguments(self):
        return self.q, self.cache, self.table, self.lens

    def __call__(self, **options):
        options = self.run.settled(*self.arguments, **self.ragged | options)
        return pair(attnkit.paged_attention(*self.arguments, **options))

    def plan(self, **options):
        return attnkit.plan(*self.arguments, **{"backend": self.run.backend, **self.ragged, **options})

    def picked(self, order, ragged):
        """The step of these requests alone, with a table just wide enough, and the rows of each."""
        cu = self.ragged["cu_seqlens_q"].tolist()
        rows = [list(range(cu[i], cu[i + 1])) for i in order]
        offsets = {"cu_seqlens_q": self.run.offsets(map(len, rows))} if ragged else {}
        width = -(-int(self.lens[order].max()) // self.cache.page_size)
        q = self.q[[row for each in rows for row in each]]
        return Step(self.run, q, self.cache, self.table[order, :width], self.lens[order], offsets), rows

    def places(self, request):
        key = torch.arange(int(self.lens[request]), device=self.run.device)
        return self.table[request].long()[key // self.cache.page_size], key % self.cache.page_size

    def packed(self):
        """The true keys and values of all requests, one after another. Pages that were given back count as 0."""
        page, offset = map(torch.cat, zip(*map(self.places, range(len(self.lens))), strict=True))
        held = (page >= 0) & (page < self.cache.pages)
        sides = (self.cache.key, self.cache.k_scale), (self.cache.value, self.cache.v_scale)
        for pages, scale in sides:
            x = bits(pages)[page * held, offset].view(pages.dtype).double().masked_fill(~held[:, None, None], 0)
            yield x if scale is None else x * scale[:, None]

    def assert_right(self, out, lse, draft_mask=None, plan=None, **options):
        cu_q = self.ragged.get("cu_seqlens_q", torch.arange(len(self.q) + 1))
        lens = self.lens.tolist()
        if draft_mask is not None:
            given = options.get("mask")
            tree = torch.ones(len(self.q), 1, max(lens) if given is None else given.shape[-1], dtype=torch.bool)
            for start, stop, length in zip(cu_q.tolist(), cu_q[1:].tolist(), lens, strict=False):
                if (new := stop - start) <= draft_mask.shape[1]:
                    tree[start:stop, 0, max(length - new, 0) : length] = draft_mask[
                        start:stop, max(new - length, 0) : new
                    ]
            options["mask"] = tree.to(self.run.device) & (True if given is None else given)
        assert_right(
            out, lse, self.q, *self.packed(), cu_seqlens_q=cu_q, cu_seqlens_k=self.run.offsets(lens), **options
        )

    def check(self, **options):
        inputs = [self.q, bits(self.cache.key), bits(self.cache.value), self.table, self.lens]
        before = [x.clone() for x in inputs]
        out, lse = self(out=self.q.new_full((*self.q.shape[:2], self.cache.value.shape[3]), math.nan), **options)
        assert all(map(same, inputs, before)), "an input changed"
        self.assert_right(
            out, lse, **options, return_lse=self.run.settled(*self.arguments, **self.ragged | options)["return_lse"]
        )
        return out, lse

    def ramp(self):
        """q = 0 and v[j] = j + 1, as in `Runner.ramp`."""
        self.q.zero_()
        for request, length in enumerate(self.lens.tolist()):
            values = torch.arange(1, length + 1, device=self.run.device).to(self.cache.value.dtype)
            bits(self.cache.value)[self.places(request)] = bits(values)[:, None, None]
        return self

    def share(self, requests, keys):
        """Give these requests the first one's leading pages."""
        pages = keys // self.cache.page_size
        self.table[list(requests), :pages] = self.table[requests[0], :pages].clone()
        return self


def step(
    run, kv_lens, q_lens=None, tail=0, page_size=16, heads=4, kv_heads=1, dim=64, v_dim=None,
    dtype=None, cache_dtype=None, layout="plain", fill=math.nan, spare_columns=1, **scales,
):  # fmt: skip
    counts = [-(-length // page_size) for length in kv_lens]
    pages, cache_dtype = sum(counts) + 2, cache_dtype or dtype or run.dtype

    def make(*shape):
        return bits(torch.tensor(fill).to(cache_dtype)).to(run.device).repeat(shape).view(cache_dtype)

    cache = attnkit.PagedKVCache(*storage(layout, pages, page_size, kv_heads, dim, v_dim or dim, make), **scales)
    table = torch.full((len(kv_lens), max(counts) + spare_columns), JUNK_PAGE, dtype=torch.int32)
    # Page 0 stays unused, since that is where a masked read of the table would lead.
    table[torch.arange(table.shape[1]) < torch.tensor(counts)[:, None]] = 1 + torch.randperm(pages - 2).int()
    q = run.randn(len(kv_lens) if q_lens is None else sum(q_lens) + tail, heads, dim, dtype=dtype)
    ragged = {} if q_lens is None else {"cu_seqlens_q": run.offsets(q_lens)}
    built = Step(run, q, cache, table.to(run.device), run.ints(kv_lens), ragged)
    at = tuple(map(torch.cat, zip(*map(built.places, range(len(kv_lens))), strict=True)))
    for x in (cache.key, cache.value):
        bits(x)[at] = bits(torch.randn(len(at[0]), *x.shape[2:]).to(cache_dtype)).to(run.device)
    return built

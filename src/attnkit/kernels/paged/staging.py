"""Copies the keys and values of long prefill out of pages that its kernel cannot read, such as FP8 or tiny ones.

Prefill reads each key once for every tile of rows, so one more copy costs little. FP8 is widened but not scaled,
which keeps it exact. A key hook is applied on the way.
"""

from __future__ import annotations

import triton
import triton.language as tl

from ..addressing import View, row_of
from ..chaining import follow
from ..pages import key_rows, load_part, pages_of
from .attention import PROBED
from .config import STAGED_KEYS
from .jobs import Request, Step, cdiv, request, search
from .keys import Keys, hooked_keys
from .rows import Tensors

KEYS = tl.constexpr(STAGED_KEYS)


@triton.jit
def staged_blocks(r: Request) -> tuple[tl.tensor, tl.tensor]:
    """The first block of keys that a request's rows see, and how many there are from there to its end."""
    first = tl.maximum(r.low, 0) // KEYS
    return first, cdiv(r.kv_len, KEYS) - first


@triton.jit
def staging_kernel(
    x: Tensors,
    targets: tl.tuple,
    step: Step,
    stages: tl.tuple,
    kv_heads: tl.tensor,
    sizes: tl.constexpr,
    tile: tl.constexpr,
    code: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = tile.v_width
    follow(sizes.chained)
    count, probes = step.meta.sequences, tl.arange(0, PROBED)
    before = tl.load(step.staged + tl.minimum(probes * step.stride, count))
    for unit in range(tl.program_id(0), tl.load(step.staged + count) * kv_heads, tl.num_programs(0)):
        block, head = unit // kv_heads, unit % kv_heads
        index, start = search(step.staged, step, probes, before, block)
        r = request(step, index, sizes)
        key = (staged_blocks(r)[0] + block - start) * KEYS + tl.arange(0, KEYS)
        page = pages_of(step.table, index, key, r.kv_len, sizes.page_size)
        real, at = (key >= r.low) & (key < r.kv_len), key_rows(x.k, step.table, page, key, head, sizes.page_size)
        if code.key is None:
            k = load_part(x.k, at, real, 0, WIDTH, tile.dim, tile)[0]
        else:
            k = hooked_keys(x.k, x.k_scale, stages, index, Keys(key, at, real, head), tl.arange(0, WIDTH), tile, code)[
                0
            ]
        store(targets[0], k, block * KEYS, head, tile.dim)
        at = key_rows(x.v, step.table, page, key, head, sizes.page_size)
        store(targets[1], load_part(x.v, at, real, 0, WIDTH, tile.v_dim, tile)[0], block * KEYS, head, tile.v_dim)


@triton.jit
def store(target: View, x: tl.tensor, first: tl.tensor, head: tl.tensor, DIM: tl.constexpr) -> None:
    columns = tl.arange(0, x.shape[1])[None, :]
    tl.store(row_of(target, 0, first + tl.arange(0, KEYS), head)[:, None] + columns, x.to(tl.float32), columns < DIM)

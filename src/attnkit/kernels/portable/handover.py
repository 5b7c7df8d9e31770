"""Checks a call's offsets, lengths and page ids, and writes them as other libraries take them, in int32.

`cu_q` and `cu_k` are offsets. A padded batch is one run of tokens, in which each sequence makes three: its real tokens,
its padding queries with no key, and its padding keys with no query. A paged call has `cu_q`, `lens`, and `pages`, a
table in which every entry names a page of that request.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ...problem import Problem, Spec
from ..batch import Batch, Sequence
from ..launch import Launch, Pointer
from ..lengths import Metadata, measure
from ..pages import bounded, entries, table
from ..survey import survey_kernel

CHUNK = tl.constexpr(256)


class Handed(NamedTuple):
    cu_q: Any
    cu_k: Any
    lens: Any
    pages: Any
    table: Any
    """The caller's."""
    width: Any
    page_size: Any


def handover(problem: Problem, survey: Launch) -> tuple[Launch, dict[str, Spec]]:
    """To launch in place of the survey, whose work it also does."""
    count = problem.sequences * (1 if problem.packed else 3)
    shapes: dict[str, tuple[int, ...]] = {"cu_q": (count + 1,)}
    shapes |= (
        {"lens": (count,), "pages": problem.specs["page_table"].shape} if problem.paged else {"cu_k": (count + 1,)}
    )
    pointers = (Pointer(name, torch.int32) if name in shapes else None for name in Handed._fields[:4])
    paging = (table(problem), shapes["pages"][1], problem.k.shape[1]) if problem.paged else (None, 0, 0)
    arguments = (*survey.arguments[:2], Handed(*pointers, *paging), survey.arguments[5])
    launch = Launch(handover_kernel, survey.programs, arguments, survey.target, num_warps=4, debug=True)
    return launch, {name: Spec.new(shape, torch.int32, problem.q.device) for name, shape in shapes.items()}


@triton.jit
def handover_kernel(meta: Metadata, batch: Batch, handed: Handed, ALIGN: tl.constexpr) -> None:
    survey_kernel(meta, batch, None, 0, 0, ALIGN, False)
    index = tl.program_id(0)
    seq = measure(meta, index, batch.q_size, batch.k_size)
    if meta.paged is not None:
        tl.store(handed.cu_q + index, seq.q_start)
        if meta.cu_q is None:
            tl.store(handed.cu_q + meta.sequences, meta.sequences, index == 0)
        if index < meta.sequences:
            list_pages(handed, index, seq)
    elif meta.cu_q is not None:
        tl.store(handed.cu_q + index, seq.q_start)
        tl.store(handed.cu_k + index, seq.k_start)
    else:
        part = tl.arange(0, 4)
        wanted = (part < 3) | (index == meta.sequences - 1)
        rows = tl.where(part == 0, 0, tl.where(part == 1, seq.q_len, batch.q_size))
        keys = tl.where(part == 0, 0, tl.where(part == 3, batch.k_size, seq.end))
        tl.store(handed.cu_q + 3 * index + part, index * batch.q_size + rows, wanted)
        tl.store(handed.cu_k + 3 * index + part, index * batch.k_size + keys, wanted)


@triton.jit
def list_pages(handed: Handed, index: tl.tensor, seq: Sequence) -> None:
    length = tl.where(seq.q_len > 0, seq.end, 0)
    tl.store(handed.lens + index, length)
    first, last = tl.maximum(seq.low, 0) // handed.page_size, (length - 1) // handed.page_size
    for start in range(0, handed.width, CHUNK):
        column = start + tl.arange(0, CHUNK)
        page = entries(handed.table, index, tl.minimum(tl.maximum(column, first), last), length > 0)
        tl.device_assert((page >= 0) & (page < handed.table.pages), "page_table names a page outside the cache")
        tl.store(handed.pages + index * handed.width + column, bounded(handed.table, page), column < handed.width)

"""Reads a sequence from a call's offsets and lengths, and asserts that they are sound."""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..problem import Problem
from .addressing import Vector, element, vector, view
from .batch import Sequence
from .launch import Number


class Metadata(NamedTuple):
    sequences: Any
    key_capacity: Any
    cu_q: Any
    cu_k: Any
    q_lens: Any
    kv_lens: Any
    q_offsets: Any
    q_offset: Any
    left: Any
    right: Any
    key_mask: Any
    paged: Any
    position_limit: Any
    row_limit: Any


def metadata(problem: Problem) -> Metadata:
    def distance(keys: int) -> Number | int:
        """The default offset is within 2**30, so its sums fit 32 bits."""
        return (
            min(keys, (1 << 30) - 1) if problem.q_offset is None and "q_offset" not in problem.specs else Number(keys)
        )

    return Metadata(
        problem.sequences,
        problem.key_capacity,
        cu_q=vector(problem.specs, "cu_seqlens_q"),
        cu_k=vector(problem.specs, "cu_seqlens_k"),
        q_lens=vector(problem.specs, "q_lens"),
        kv_lens=vector(problem.specs, "kv_lens"),
        q_offsets=vector(problem.specs, "q_offset"),
        q_offset=None if problem.q_offset is None else Number(problem.q_offset),
        left=distance(problem.left),
        right=distance(problem.right),
        key_mask=view("mask", problem.specs["mask"]) if problem.pads_keys else None,
        paged=1 if problem.paged else None,
        position_limit=problem.position_limit,
        row_limit=problem.hooks.limits.get("row"),
    )


@triton.jit
def measure(
    meta: Metadata, index: tl.tensor, q_size: tl.tensor, k_size: tl.tensor, ASSERTS: tl.constexpr = True
) -> Sequence:
    """A sequence, as its offsets and lengths give it. Only a kernel compiled with `debug` asserts."""
    zero, real = index * 0, index * (index < meta.sequences)
    if meta.cu_q is not None:
        q_start, q_len = packed_span(meta.cu_q, index, meta.sequences, q_size, ASSERTS)
        rows = tl.where(index < meta.sequences, q_len, q_size - q_start)
    elif meta.paged is not None:
        q_start, q_len, rows = index, zero + 1, zero + 1
    else:
        q_start, q_len, rows = zero, padded_length(meta.q_lens, index, q_size, ASSERTS), q_size
    if meta.cu_k is not None:
        k_start, kv_len = packed_span(meta.cu_k, index, meta.sequences, k_size, ASSERTS)
    else:
        k_start, kv_len = zero, padded_length(meta.kv_lens, real, k_size, ASSERTS)
    if ASSERTS:
        tl.device_assert(kv_len <= meta.key_capacity, "a sequence has more keys than the bias, mask, blocks or a table")
    if ASSERTS and meta.row_limit is not None:
        tl.device_assert(q_len <= meta.row_limit, "a sequence has more queries than the blocks cover")
    kv_len = tl.minimum(kv_len, meta.key_capacity)

    offset = offset_of(meta, real, q_len, kv_len)
    if ASSERTS and meta.position_limit is not None:
        within = (offset >= -meta.position_limit) & (offset <= meta.position_limit - q_len)
        tl.device_assert((q_len == 0) | within, "a query's position is outside the variant's table, or past 2**28")
    low = tl.minimum(tl.maximum(offset - meta.left, -q_len), kv_len).to(tl.int32)
    high = tl.minimum(tl.maximum(offset + meta.right + 1, -q_len), kv_len).to(tl.int32)
    return Sequence(q_start, rows, q_len, k_start, zero, kv_len, low, high, zero, offset.to(tl.int32))


@triton.jit
def offset_of(meta: Metadata, index: tl.tensor, q_len: tl.tensor, kv_len: tl.tensor) -> tl.tensor:
    if meta.q_offsets is not None:
        return element(meta.q_offsets, index).to(tl.int64)
    elif meta.q_offset is not None:
        return meta.q_offset
    else:
        return kv_len - q_len


@triton.jit
def packed_span(
    cu: Vector, index: tl.tensor, sequences: tl.tensor, size: tl.tensor, ASSERTS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """(start, length). A bad span becomes an empty one, since other threads run on until the assertion lands."""
    start, stop = element(cu, index), element(cu, tl.minimum(index + 1, sequences))
    valid = (start >= 0) & (start <= stop) & (stop <= size) & ((index > 0) | (start == 0))
    if ASSERTS:
        tl.device_assert(valid, "cu_seqlens must start at 0, never fall, and end within the tokens")
    return tl.where(valid, start, size).to(tl.int32), tl.where(valid, stop - start, 0).to(tl.int32)


@triton.jit
def padded_length(lens: Vector, index: tl.tensor, size: tl.tensor, ASSERTS: tl.constexpr) -> tl.tensor:
    if lens is None:
        return size
    else:
        length = element(lens, index)
        valid = (length >= 0) & (length <= size)
        if ASSERTS:
            tl.device_assert(valid, "q_lens and kv_lens must lie from 0 to the room that there is")
        return tl.where(valid, length, 0).to(tl.int32)

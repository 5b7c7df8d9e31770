"""The rules for offsets, lengths and page ids, which only their values can break."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .problem import Problem, Tensors


class Requests(NamedTuple):
    """A call's lengths and offsets, with an int64 for each sequence."""

    q_start: Tensor
    q_len: Tensor
    kv_len: Tensor
    offset: Tensor
    """The position of its first new token."""

    @classmethod
    def of(cls, problem: Problem, tensors: Tensors) -> "Requests":
        def lengths(lens: str, offsets: str, size: int) -> Tensor:
            if offsets in tensors:
                return tensors[offsets].long().diff()
            return tensors[lens].long() if lens in tensors else torch.full_like(index, size)

        index = torch.arange(problem.sequences, device=problem.q.device)
        q_len = lengths("q_lens", "cu_seqlens_q", 1 if problem.paged else problem.q.shape[1])
        kv_len = lengths("kv_lens", "cu_seqlens_k", problem.key_size)
        q_start = tensors["cu_seqlens_q"][:-1].long() if "cu_seqlens_q" in tensors else index * problem.paged
        if "q_offset" in tensors:
            offset = problem.view(tensors, "q_offset").long()
        else:
            offset = kv_len - q_len if problem.q_offset is None else torch.full_like(kv_len, problem.q_offset)
        return cls(q_start, q_len, kv_len, offset)


def check_metadata(problem: Problem, tensors: Tensors) -> None:
    for name, valid, rule in _rules(problem, tensors):
        require(name, tensors[name], valid, rule)
    if problem.position_limit is not None:
        check_positions(problem, Requests.of(problem, tensors))


def check_positions(problem: Problem, each: Requests) -> None:
    if (limit := problem.position_limit) is not None:
        _, q_len, _, offset = each
        valid = (q_len == 0) | ((offset >= -limit) & (offset <= limit - q_len))
        require("q_offset", offset, valid, f"must put all queries from {-limit} to {limit - 1}, as the variant needs")


def require(name: str, values: Tensor, valid: Tensor, rule: str) -> None:
    """Raise ValueError on the CPU. Elsewhere, and in compiled code, assert on the device: the host never waits."""
    if not valid.is_cpu or torch.compiler.is_compiling():
        torch._assert_async(valid.all(), f"{name} {rule}")
    elif not valid.all():
        *row, at = (~valid).nonzero()[0].tolist()
        near = values[tuple(row)][max(at - 3, 0) : at + 4].tolist()
        raise ValueError(f"{name} {rule}; got {near} around index {', '.join(map(str, [*row, at]))}")


def offsets_rule(cu: Tensor, into: str, size: int) -> tuple[Tensor, str]:
    valid = torch.cat([cu[:1] == 0, cu[1:] >= cu[:-1]]) & (cu <= size)
    return valid, f"must start at 0, never fall, and end within {into}'s {size} tokens"


def _rules(problem: Problem, tensors: Tensors) -> Iterator[tuple[str, Tensor, str]]:
    for x, lens, offsets in (("q", "q_lens", "cu_seqlens_q"), ("k", "kv_lens", "cu_seqlens_k")):
        size = problem.q.shape[1] if x == "q" else problem.key_size
        if lens in tensors:
            limit = "the keys that a row of page_table holds" if problem.paged else f"{x}'s length"
            yield lens, (tensors[lens] >= 0) & (tensors[lens] <= size), f"must lie from 0 to {limit}, {size}"
        if offsets in tensors:
            yield offsets, *offsets_rule(tensors[offsets], x, size)
    if problem.key_capacity < problem.key_size:
        rule = (
            f"must give no sequence more keys than the bias, mask, blocks or a variant covers, {problem.key_capacity}"
        )
        name = "kv_lens" if "kv_lens" in tensors else "cu_seqlens_k"
        yield name, Requests.of(problem, tensors).kv_len <= problem.key_capacity, rule
    if (rows := problem.hooks.limits.get("row")) is not None and "cu_seqlens_q" in tensors:
        rule = f"must give no sequence more queries than the blocks cover, {rows}"
        yield "cu_seqlens_q", Requests.of(problem, tensors).q_len <= rows, rule
    if problem.paged:
        table, (pages, size, _, _) = tensors["page_table"], problem.k.shape
        _, q_len, kv_len, offset = (x[:, None] for x in Requests.of(problem, tensors))
        key = torch.arange(table.shape[1], device=table.device) * size
        used = (q_len > 0) & (key < kv_len) & ((key + size).minimum(kv_len) > offset - problem.left)
        yield "page_table", ~used | ((table >= 0) & (table < pages)), f"must name pages from 0 to {pages - 1}"

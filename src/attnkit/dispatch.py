"""Runs a call: directly when eager, and as a custom operator when a compiler or autograd is watching."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .arguments import check_flag, check_precision, wrong_sparsity, wrong_variant
from .backend import BACKENDS
from .backend.base import Run
from .forward_only import forward_only, needs_grad, recording
from .hooks.tape import Tape, table_name
from .problem import Result, Tensors
from .selection import look_up, plan, tokens_first
from .sparsity import Blocks, Predicted
from .variant import Variant, recorded

_TENSORS = (
    *("q", "k", "v", "q_lens", "kv_lens", "cu_seqlens_q", "cu_seqlens_k", "sinks", "bias", "mask"),
    *("page_table", "draft_mask", "k_scale", "v_scale", "plan", "q_offset"),
)
SCHEMA = (
    f"Tensor q, Tensor k, Tensor v, {''.join(f'Tensor? {name}, ' for name in _TENSORS[3:-1])}Tensor? q_offsets, "
    "SymInt? q_offset, SymInt[]? window, float? scale, float? softcap, bool causal, bool batch_invariant, "
    "str? plan_terms, bool return_lse, str backend, "
    "str? variant=None, SymInt[]? integers=None, float[]? floats=None, Tensor[]? tables=None, "
    "str? precision=None, float[]? sparse=None, Tensor? blocks=None, Tensor? amounts=None, SymInt? longest=None"
)
"""Exported programs hold calls of this form, so a new operand goes at the end and has a default."""
OPERANDS = [operand.split()[1].removesuffix("=None") for operand in SCHEMA.split(", ")]


def dispatch(arguments: dict[str, Any], first: Callable[[], None] | None = None) -> Tensor | tuple[Tensor, Tensor]:
    """`first` runs once the arguments have passed their checks, so that a refused call writes nothing to a cache."""
    if recording():
        out, lse = through_operator(arguments, first)
    else:
        run, tensors = _planned(arguments)
        if first is not None:
            first()
        out, lse = through_operator(arguments) if needs_grad(tensors.values()) else run(tensors)
    return out if lse is None else (out, lse)


def _planned(arguments: dict[str, Any]) -> tuple[Run, Tensors]:
    run, tensors = look_up(plan, arguments)
    if "out" in tensors:
        claim_out(tensors)
    return run, tensors


def claim_out(tensors: Tensors) -> None:
    """Before it is written."""
    out = tensors["out"]
    storage = out.untyped_storage().data_ptr()
    for name, x in tensors.items():
        if name != "out" and x.untyped_storage().data_ptr() == storage and _overlap(x, out):
            raise ValueError(f"out shares memory with {name}, and inputs are never changed: give it its own tensor")
    # Autograd cannot see a kernel write, and may have saved the old values.
    torch.autograd.graph.increment_version(out)


def _overlap(a: Tensor, b: Tensor) -> bool:
    """Views of one buffer are apart if their bytes are, either outright or within every period of some stride."""
    if a.numel() == 0 or b.numel() == 0:
        return False
    steps = [[(stride * x.itemsize, size) for stride, size in zip(x.stride(), x.shape, strict=True)] for x in (a, b)]
    for period in {1 << 62, *(stride for stride, _ in steps[0] if stride)}:
        a_reach, b_reach = (
            x.itemsize + sum(stride % period * (size - 1) for stride, size in axes)
            for x, axes in zip((a, b), steps, strict=True)
        )
        if a_reach <= (b.data_ptr() - a.data_ptr()) % period <= period - b_reach:
            return False
    return True


def through_operator(
    arguments: dict[str, Any], first: Callable[[], None] | None = None, name: str = "attention", *more: Any
) -> Result:
    """The operator of that name has the operands of SCHEMA, and then `more`."""
    # It checks the rest when it runs, but its schema would convert these.
    for flag in ("causal", "batch_invariant", "return_lse"):
        check_flag(arguments, flag)
    if first is not None:
        first()
    get = (tokens_first(arguments) if arguments.get("heads_first") else arguments).get
    offset, return_lse, given = get("q_offset"), bool(get("return_lse")), get("out")
    shared_offset = None if isinstance(offset, Tensor) else offset
    window = get("window")
    operands = (
        *(get(name) for name in _TENSORS[:-1]),
        offset if isinstance(offset, Tensor) else None,
        shared_offset,
        None if window is None else [-1 if side is None else side for side in window],
        get("scale"),
        get("softcap"),
        bool(get("causal")),
        bool(get("batch_invariant")),
        get("plan_terms"),
        return_lse,
        "auto" if get("backend") is None else get("backend"),
    )
    precision = None if get("precision") is None else check_precision(arguments)
    # torch.compile records a CUDA graph for each value of an integer operand.
    longest = get("longest") if getattr(BACKENDS.get(get("backend", "auto")), "outside", False) else None
    out, lse = _with_variant(name, operands, get("variant"), (precision, *_sparse(get("sparsity")), longest, *more))
    if given is not None:
        if given.shape != out.shape or given.dtype != out.dtype or given.device != out.device:
            raise ValueError("out must have the output's shape, and q's dtype and device")
        if any(given is get(name) for name in _TENSORS):
            raise ValueError("out is one of the inputs, which are never changed: give it its own tensor")
        out = given.copy_(out)
    return out, lse if return_lse else None


def _sparse(sparsity: Any) -> tuple[Any, ...]:
    if sparsity is None:
        return None, None, None
    if not isinstance(sparsity, (Blocks, Predicted)):
        raise wrong_sparsity(sparsity)
    given = sparsity.arguments
    return [float(x) for x in given["sparse"]], given.get("blocks"), given.get("share or mass")


def _with_variant(
    name: str, operands: tuple[Any, ...], variant: Variant | None, later: tuple[Any, ...]
) -> tuple[Tensor, Tensor]:
    """The variant's operands go between the others."""
    if variant is None:
        return getattr(torch.ops.attnkit, name)(*operands, None, None, None, None, *later)
    if not isinstance(variant, Variant):
        raise wrong_variant(variant)
    if torch.compiler.is_dynamo_compiling():
        from .tracing import attend

        return attend(name, operands, variant, later)
    tape, tables = recorded(variant, operands[0], operands[2])
    return getattr(torch.ops.attnkit, name)(*operands, tape.text, tape.integers, tape.floats, tables, *later)


def arguments_of(operands: tuple[Any, ...]) -> dict[str, Any]:
    arguments = dict(zip(OPERANDS, operands, strict=False))
    if (text := arguments.get("variant")) is not None:
        arguments["variant"] = Tape(text, tuple(arguments.pop("integers")), tuple(arguments.pop("floats")))
        arguments |= {table_name(number): table for number, table in enumerate(arguments.pop("tables"))}
    arguments["share or mass"] = arguments.pop("amounts", None)
    if (offsets := arguments.pop("q_offsets")) is not None:
        arguments["q_offset"] = offsets
    return arguments


@torch.library.custom_op("attnkit::attention", mutates_args=(), schema=f"({SCHEMA}) -> (Tensor, Tensor)")
def attention_operator(*operands: Any) -> tuple[Tensor, Tensor]:
    run, tensors = _planned(arguments_of(operands))
    with torch.no_grad():
        out, lse = run(tensors)
    return out, out.new_empty(0, dtype=torch.float32) if lse is None else lse


def shapes(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return_lse = rest[OPERANDS.index("return_lse") - 3]
    lse_shape = (*q.shape[:-3], q.shape[-2], q.shape[-3]) if return_lse else (0,)
    return q.new_empty(*q.shape[:-1], v.shape[-1]), q.new_empty(lse_shape, dtype=torch.float32)


attention_operator.register_fake(shapes)
forward_only(attention_operator)

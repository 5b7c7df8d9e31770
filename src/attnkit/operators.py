"""A call as a custom operator, for when a compiler or autograd is watching."""

from __future__ import annotations

import functools
import itertools
import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from .arguments import check_flag, check_precision, wrong_sparsity, wrong_variant
from .backend import BACKENDS
from .claiming import refuse_input_as_out
from .forward_only import forward_only, needs_grad
from .hooks.tape import Tape, table_name
from .problem import Result
from .recalling import recall, remember
from .selection import look_up, plan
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


def through_operator(
    arguments: dict[str, Any], first: Callable[[], None] | None = None, name: str = "attention", *more: Any
) -> Result:
    """The operator of that name has the operands of SCHEMA, and then `more`."""
    # It checks the rest when it runs, but its schema would convert these.
    for flag in ("causal", "batch_invariant", "return_lse"):
        check_flag(arguments, flag)
    if first is not None:
        first()
    get = arguments.get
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
    name = "choose" if name == "attention" and torch.compiler.is_dynamo_compiling() else name
    out, lse = _with_variant(name, operands, get("variant"), (precision, *_sparse(get("sparsity")), longest, *more))
    if given is not None:
        if given.shape != out.shape or given.dtype != out.dtype or given.device != out.device:
            raise ValueError("out must have the output's shape, and q's dtype and device")
        refuse_input_as_out(arguments)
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
    arguments = arguments_of(operands)
    with torch.no_grad():
        out, lse = recall(arguments) or _first_time(arguments)
    return out, out.new_empty(0, dtype=torch.float32) if lse is None else lse


def _first_time(arguments: dict[str, Any]) -> Result:
    run, tensors = look_up(plan, arguments)
    remember(arguments, run)
    return run(tensors)


def shapes(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return_lse = rest[OPERANDS.index("return_lse") - 3]
    lse_shape = (*q.shape[:-3], q.shape[-2], q.shape[-3]) if return_lse else (0,)
    return q.new_empty(*q.shape[:-1], v.shape[-1]), q.new_empty(lse_shape, dtype=torch.float32)


attention_operator.register_fake(shapes)
forward_only(attention_operator)


# That operator costs the host as much as four small calls. So a compiler is given `choose`, which it looks into, and
# which picks `fixed` where only tensors can change and none needs a gradient.
_library = torch.library.Library("attnkit", "FRAGMENT")
_library.define(f"choose({SCHEMA}) -> (Tensor, Tensor)")
_library.define("fixed(Tensor[] tensors, str operands) -> Tensor")


@torch.library.impl(_library, "choose", "CompositeImplicitAutograd")
def _choose(*operands: Any) -> tuple[Tensor, Tensor]:
    leaves = tree_leaves(operands)
    tensors = [x for x in leaves if isinstance(x, Tensor)]
    varies = any(isinstance(x, torch.SymInt) for x in leaves) or torch.compiler.is_exporting()
    if varies or needs_grad(tensors) or operands[OPERANDS.index("return_lse")]:
        return torch.ops.attnkit.attention(*operands)
    from . import inductor  # noqa: F401

    numbers = itertools.count()
    out = torch.ops.attnkit.fixed(tensors, json.dumps(operands, default=lambda _: {"tensor": next(numbers)}))
    return out, out.new_empty(0, dtype=torch.float32)


@functools.lru_cache(maxsize=1024)
def _parsed(text: str) -> tuple[dict[str, Any], list[str]]:
    """The arguments that are no tensors, and the names of the others in their order."""
    given = arguments_of(json.loads(text)).items()
    arguments: dict[str, Any] = {name: tuple(x) if type(x) is list else x for name, x in given if x is not None}
    names = sorted(
        (name for name, x in arguments.items() if type(x) is dict), key=lambda name: arguments[name]["tensor"]
    )
    return arguments, names


def _fixed(given: list[Tensor], text: str) -> Tensor:
    arguments, names = _parsed(text)
    arguments = arguments.copy()
    arguments.update(zip(names, given, strict=True))
    return (recall(arguments) or _first_time(arguments))[0]


_library.impl("fixed", _fixed, "CompositeExplicitAutograd")
# For `inductor`, whose caches hold code with this name.
torch.ops.attnkit.fixed.direct = _fixed  # type: ignore[attr-defined]


@torch.library.register_fake("attnkit::fixed")
def _fixed_shape(tensors: list[Tensor], text: str) -> Tensor:
    return tensors[0].new_empty(*tensors[0].shape[:-1], tensors[2].shape[-1])

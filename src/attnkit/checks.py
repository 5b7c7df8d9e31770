"""Turns a call's arguments into a `Problem`, or says which one is wrong, what came and what would work."""

from __future__ import annotations

import difflib
import itertools
from collections.abc import Iterable
from typing import Any, get_type_hints

import torch

from .arguments import (
    check_flag,
    check_number,
    check_offset,
    check_precision,
    check_tensor,
    check_vector,
    check_window,
    shown,
    wrong_sparsity,
    wrong_variant,
)
from .hooks.graph import POSITIONS
from .hooks.lowering import NO_HOOKS, Hooks, lower, with_blocks
from .hooks.placing import entry_of, placed
from .hooks.tape import Tape, table_name
from .options import Options
from .problem import FAR, FP8, Prediction, Problem, Spec, starts

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
INTEGERS = (torch.int32, torch.int64)
TABLE_TYPES = (*FLOATS, *INTEGERS, torch.int16, torch.int8, torch.uint8, torch.bool)
MAX_DIM = 576
_SETTINGS = get_type_hints(Prediction).values()
OPTIONS = tuple(Options.__annotations__)
_KNOWN = frozenset(OPTIONS)
_OF_PARTS = ("first_rows", "first_keys", "k8")
"""Where each sequence's part starts, and the keys' 8-bit copies if they were made elsewhere."""


def check_names(given: Iterable[str]) -> None:
    for name in given:
        if name not in _KNOWN:
            close = difflib.get_close_matches(name, OPTIONS, 1, 0.5)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            raise TypeError(f"unknown option {name!r}.{hint} The options are: {', '.join(OPTIONS)}")


def describe(arguments: dict[str, Any]) -> Problem:
    """`arguments` has a `Spec` for each tensor, and leaves out what is None."""
    paged = "page_table" in arguments
    packed = "cu_seqlens_q" in arguments or "cu_seqlens_k" in arguments
    q, k, v = _cached(arguments) if paged else _tokens(arguments, packed)
    specs = {"q": q.as_tokens(), "k": k.as_tokens(), "v": v.as_tokens()}
    _, q_size, heads, dim = specs["q"].shape
    sequences = _requests(arguments, specs) if paged else _offsets(arguments, specs) if packed else q.shape[0]

    each_sequence = ["q_lens", "kv_lens"] + ["q_offset"] * isinstance(arguments.get("q_offset"), Spec)
    for name in each_sequence:
        if name in arguments:
            specs[name] = check_vector(arguments, name, INTEGERS, sequences, "sequence")
    if "sinks" in arguments:
        specs["sinks"] = check_vector(arguments, "sinks", FLOATS, heads, "query head")
    for name, dtypes in (("bias", FLOATS), ("mask", (torch.bool,))):
        if name in arguments:
            specs[name] = _pairwise(check_tensor(arguments, name, dtypes), name, q, k)

    if part := arguments.get("part"):
        specs |= {name: arguments[name] for name in _OF_PARTS if name in arguments}

    out_shape, lse_shape = (*q.shape[:-1], v.shape[-1]), (*q.shape[:-3], heads, q_size)
    outputs = {} if "out" in arguments else {"out": Spec.new(out_shape, q.dtype, q.device)}
    specs["out"] = (outputs.get("out") or _out(arguments, out_shape, q)).as_tokens()
    if check_flag(arguments, "return_lse"):
        # A part's is merged, so it keeps all the precision that there is.
        dtype = torch.promote_types(q.dtype, torch.float32) if part else torch.float32
        outputs["lse"] = Spec.new(lse_shape, dtype, q.device)
        specs["lse"] = outputs["lse"].as_rows()

    left, right = check_window(arguments.get("window", (None, None)))
    right = 0 if check_flag(arguments, "causal") else right
    hooks = _hooks(arguments, specs) if "variant" in arguments else NO_HOOKS
    block_size, prediction = _sparsity(arguments, specs, sequences)
    if block_size and not prediction:
        first = [entry_of(name) for name in _OF_PARTS[:2] if name in specs]
        hooks = with_blocks(hooks, specs["blocks"].shape, block_size, first)
    left, right = (mine if its is None else min(mine, its) for mine, its in ((left, hooks.left), (right, hooks.right)))
    unplaced = "kv_lens" in arguments and not arguments.keys() & {"q_lens", "q_offset", "page_table"}
    if unplaced and q_size > 1 and (min(left, right) < FAR or hooks.placed):
        raise ValueError(
            f"kv_lens with {q_size} queries and causal, window or a hook that reads q_pos is ambiguous: pass "
            f"q_lens=kv_lens for padded self-attention, or q_offset=kv_lens - {q_size} for new tokens over a cache"
        )
    softcap = check_number(arguments, "softcap", 0.0)
    if softcap and softcap < 1e-8:
        raise ValueError(f"softcap must be positive (1e-8 or more), or 0 or None for no cap; got {softcap}")
    problem = Problem(
        specs=specs,
        outputs=outputs,
        sequences=sequences,
        scale=check_number(arguments, "scale", dim**-0.5),
        softcap=softcap or None,
        left=left,
        right=right,
        q_offset=None if "q_offset" in specs else check_offset(arguments.get("q_offset")),
        backend=arguments.get("backend", "auto"),
        invariant=check_flag(arguments, "batch_invariant"),
        latent=arguments.get("aliased", False) and starts(v, k),
        hooks=hooks,
        allowed=check_precision(arguments),
        strict="precision" in arguments,
        longest=arguments.get("longest"),
        block_size=block_size,
        prediction=prediction,
        part=part,
    )
    if hooks is not NO_HOOKS:
        _check_reach(problem)
    return problem


def _hooks(arguments: dict[str, Any], specs: dict[str, Spec]) -> Hooks:
    """Lower the variant, and check the tensors that it reads into `specs`."""
    if not isinstance(tape := arguments["variant"], Tape):
        raise wrong_variant(tape)
    names = list(itertools.takewhile(arguments.__contains__, map(table_name, itertools.count())))
    specs |= {name: check_tensor(arguments, name, TABLE_TYPES) for name in names}
    tables = tuple((specs[name].shape, specs[name].dtype) for name in names)
    offset = arguments.get("q_offset")
    if offset is None and not specs.keys() & {"kv_lens", "cu_seqlens_k", "page_table"}:
        offset = specs["k"].shape[1] - specs["q"].shape[1]
    signed = "part" in arguments or not (isinstance(offset, int) and offset >= 0)
    hooks = lower(tape, tables, specs["q"].shape[3], specs["v"].shape[3], "bias" in specs, signed)
    for name, spec in (("return_lse", "lse"), ("sinks", "sinks")):
        if spec in specs and not hooks.softmax:
            raise ValueError(f"{name} needs a softmax, and the variant has none: its parts merge by adding them")
    return placed(hooks, arguments["part"], "first_keys" in specs) if "part" in arguments else hooks


def _sparsity(arguments: dict[str, Any], specs: dict[str, Spec], sequences: int) -> tuple[Any, Prediction | None]:
    """The block size and the prediction. Checks the tensors of either into `specs`."""
    if "sparsity" in arguments:
        raise wrong_sparsity(arguments["sparsity"])
    if "sparse" not in arguments:
        return None, None
    rows, keys, *rest = arguments["sparse"]
    size, (_, q_size, heads, _) = (int(rows), int(keys)), specs["q"].shape
    if rest:
        if "share or mass" in arguments:
            specs["share or mass"] = check_vector(arguments, "share or mass", FLOATS, heads, "query head")
        # An operator has made floats of them all.
        return size, Prediction(*(kind(x) for kind, x in zip(_SETTINGS, rest, strict=True)))
    given = check_tensor(arguments, "blocks", (torch.bool,))
    blocks = specs["blocks"] = given.arranged(*(axis if -axis <= len(given.shape) else None for axis in range(-4, 0)))
    # The lengths of a packed batch are on the device, and are checked there.
    ragged = "page_table" in arguments or "cu_seqlens_q" in arguments
    counts = blocks.shape[2:] if ragged else (-(-q_size // size[0]), -(-specs["k"].shape[1] // size[1]))
    wanted = [sequences, heads, *counts]
    if any(count not in (1, full) for count, full in zip(blocks.shape, wanted, strict=True)):
        raise ValueError(
            f"with blocks of {size[0]} x {size[1]}, their mask must broadcast to [batch, heads, q_blocks, k_blocks] = "
            f"{wanted}; got {list(given.shape)}"
        )
    return size, None


def _check_reach(problem: Problem) -> None:
    """What the shapes alone tell of an index that would leave a variant's table. `metadata` has the rest."""
    (_, q_size, heads, _), limits = problem.q.shape, problem.hooks.limits
    counts = {"b": (problem.sequences, "sequences"), "h": (heads, "heads"), "kv_h": (problem.k.shape[2], "KV heads")}
    if not (problem.packed or "kv_lens" in problem.specs):
        counts["kv"] = problem.key_size, "keys"
    for name, (count, what) in counts.items():
        if count > limits.get(name, count):
            raise ValueError(f"the variant reads a table that has {limits[name]} entries, but there are {count} {what}")
    if max(problem.sequences, heads, q_size, problem.key_size) > POSITIONS:
        raise ValueError("with a variant, a call has at most 2**28 sequences, heads, queries and keys")
    first, limit = problem.offset(q_size, problem.key_size), problem.position_limit
    if limit is not None and q_size and not problem.has_lengths and not -limit <= first <= limit - q_size:
        raise ValueError(
            f"the variant takes q_pos from {-limit} to {limit - 1}, but the queries lie from {first} to "
            f"{first + q_size - 1}. FlexAttention counts them from 0, as q_offset=0 does"
        )


def _queries(arguments: dict[str, Any]) -> Spec:
    q = check_tensor(arguments, "q", FLOATS)
    if q.dtype == torch.float64 and q.device.type != "cpu":
        raise TypeError(f"q is torch.float64 on {q.device}, but float64 runs only on the CPU: use float32")
    return q


def _tokens(arguments: dict[str, Any], packed: bool) -> tuple[Spec, Spec, Spec]:
    q = _queries(arguments)
    k, v = (check_tensor(arguments, name, (q.dtype,)) for name in "kv")
    for name, spec in zip("qkv", (q, k, v), strict=True):
        if len(spec.shape) != (3 if packed else 4):
            layout = "[tokens, heads, dim]" if packed else "[batch, seq, heads, dim]"
            other = "dense batches go to attention" if packed else "packed batches go to varlen_attention"
            raise ValueError(f"{name} must be {layout}; got shape {list(spec.shape)} ({other})")
        if not 1 <= spec.shape[-1] <= MAX_DIM:
            raise ValueError(f"{name}'s head dim must be from 1 to {MAX_DIM}; got shape {list(spec.shape)}")
    shapes = f"got q {list(q.shape)}, k {list(k.shape)}, v {list(v.shape)}"
    if k.shape[:-1] != v.shape[:-1]:
        raise ValueError(f"k and v must agree on every axis but the last; {shapes}")
    if q.shape[:-3] != k.shape[:-3]:
        raise ValueError(f"q and k must have the same batch size; {shapes}")
    if q.shape[-1] != k.shape[-1]:
        raise ValueError(f"q and k must have the same head dim; {shapes}")
    if k.shape[-2] == 0 or q.shape[-2] % k.shape[-2]:
        raise ValueError(
            f"q's heads must be a multiple of k's; {shapes} (pass [batch, heads, seq, dim] as .transpose(1, 2))"
        )
    return q, k, v


def _cached(arguments: dict[str, Any]) -> tuple[Spec, Spec, Spec]:
    """q, and the pages of a cache, which has checked itself."""
    q, k, v = _queries(arguments), arguments["k"], arguments["v"]
    if k.device != q.device:
        raise ValueError(f"cache is on {k.device} but q is on {q.device}: they must be on one device")
    if k.dtype not in (q.dtype, *FP8):
        raise TypeError(f"q is {q.dtype} but cache holds {k.dtype}: they must agree, unless the cache is FP8")
    if len(q.shape) != 3 or q.shape[2] != k.shape[3] or q.shape[1] % k.shape[2]:
        raise ValueError(
            f"q must be [tokens, heads, {k.shape[3]}], with heads a multiple of the cache's {k.shape[2]}; "
            f"got shape {list(q.shape)}"
        )
    return q, k, v


def _requests(arguments: dict[str, Any], specs: dict[str, Spec]) -> int:
    """Check a paged call's own arguments into `specs`, and count its requests."""
    table = specs["page_table"] = check_tensor(arguments, "page_table", INTEGERS)
    if len(table.shape) != 2:
        raise ValueError(f"page_table must be [requests, max_pages]; got {shown(table)}")
    requests, tokens = table.shape[0], specs["q"].shape[1]
    check_vector(arguments, "kv_lens", INTEGERS, requests, "row of page_table")
    if "cu_seqlens_q" in arguments:
        specs["cu_seqlens_q"] = check_vector(arguments, "cu_seqlens_q", INTEGERS, requests + 1, "request, after a 0")
    elif tokens != requests:
        raise ValueError(
            f"q has {tokens} tokens but page_table has {requests} requests: without cu_seqlens_q each has one token"
        )
    if "draft_mask" in arguments:
        tree = specs["draft_mask"] = check_tensor(arguments, "draft_mask", (torch.bool,))
        if len(tree.shape) != 2 or tree.shape[0] != tokens:
            raise ValueError(f"draft_mask must be [tokens, max_draft] = [{tokens}, max_draft]; got {list(tree.shape)}")
    specs |= {name: arguments[name] for name in ("k_scale", "v_scale", "plan") if name in arguments}
    if "plan" in specs and specs["plan"].device != table.device:
        raise ValueError(f"plan was made on {specs['plan'].device} but q is on {table.device}: make one there")
    if arguments["aliased"] and len(specs.keys() & {"k_scale", "v_scale"}) == 1:
        raise ValueError("the cache's value is the start of its key, so give it both k_scale and v_scale, or neither")
    return requests


def _offsets(arguments: dict[str, Any], specs: dict[str, Spec]) -> int:
    """Check a packed call's offsets into `specs`, and count its sequences."""
    if "q_lens" in arguments or "kv_lens" in arguments:
        raise TypeError("q_lens and kv_lens are for dense batches; a packed one takes its lengths from cu_seqlens_*")
    for name in ("cu_seqlens_q", "cu_seqlens_k"):
        spec = specs[name] = check_tensor(arguments, name, INTEGERS)
        if len(spec.shape) != 1 or spec.shape[0] == 0:
            raise ValueError(f"{name} must be [sequences + 1] offsets that start at 0; got {shown(spec)}")
    (q_count,), (k_count,) = specs["cu_seqlens_q"].shape, specs["cu_seqlens_k"].shape
    if q_count != k_count:
        raise ValueError(f"cu_seqlens_q and cu_seqlens_k must be equally long; got {q_count} and {k_count} offsets")
    return q_count - 1


def _pairwise(spec: Spec, name: str, q: Spec, k: Spec) -> Spec:
    """A bias or mask as [batch, query, head, key]."""
    packed = len(q.shape) == 3
    if packed:
        full = (*q.shape[:2], *(spec.shape[-1:] or (1,)))
        wanted = f"[tokens, heads, max_kv] = [{q.shape[0]}, {q.shape[1]}, max_kv]"
    else:
        full = (q.shape[0], q.shape[2], q.shape[1], k.shape[1])
        wanted = f"[batch, heads, q_len, kv_len] = {list(full)}"
    rank = len(spec.shape)
    if rank > len(full) or any(n not in (1, size) for n, size in zip(spec.shape[::-1], full[::-1], strict=False)):
        hint = "" if packed else f" (pass a [batch, kv_len] one as {name}[:, None, None, :])"
        raise ValueError(f"{name} must broadcast to {wanted}; got {list(spec.shape)}{hint}")
    axes = (-4, -3, -2, -1) if packed else (-4, -2, -3, -1)
    return spec.arranged(*(axis if -axis <= rank else None for axis in axes))


def _out(arguments: dict[str, Any], shape: tuple[int, ...], q: Spec) -> Spec:
    out = check_tensor(arguments, "out", (q.dtype,))
    if out.shape != shape:
        raise ValueError(f"out must have shape {list(shape)}; got {list(out.shape)}")
    if overlaps_itself(out):
        raise ValueError(f"out's elements must not overlap; got strides {out.strides}: use torch.empty")
    return out


def overlaps_itself(x: Spec) -> bool:
    reach = 0
    for stride, size in sorted(zip(x.strides, x.shape, strict=True)):
        if size > 1 and stride <= reach and 0 not in x.shape:
            return True
        reach += stride * (size - 1)
    return False

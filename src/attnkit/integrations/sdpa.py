"""torch's `scaled_dot_product_attention`, and a context in which a model's own calls of it come here."""

from __future__ import annotations

import math
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from typing_extensions import Unpack

from ..arguments import refuse_dropout
from ..checks import MAX_DIM
from ..shortcuts import Arguments, Finish, dispatch_as
from .common import Settings, autocast_type, checked, heads_first, mask_option


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    **settings: Unpack[Settings],
) -> Tensor:
    """As torch's: `[..., heads, seq, dim]` tensors that broadcast, and a causal mask that starts at the top left."""
    refuse_dropout("dropout_p", dropout_p)
    options = checked(settings) if settings else {}
    if is_causal:
        options.update(causal=True, q_offset=0)
    if type(attn_mask) is not Tensor and hasattr(attn_mask, "variant"):
        _causal_bias(attn_mask, options)
    else:
        options.update(mask_option(attn_mask))
    options["q"], options["k"], options["v"], options["scale"] = query, key, value, scale
    return dispatch_as(_form, options, (autocast_type(query), bool(enable_gqa)))


def _form(given: Arguments, cast: torch.dtype | None, enable_gqa: bool) -> tuple[Arguments, Finish]:
    arguments, shape = dict(given), None
    query, key, value = given["q"], given["k"], given["v"]
    if not _is_plain(query, key, value, enable_gqa):
        query, key, value, shape = _broadcast(query, key, value, enable_gqa, arguments)
    arguments = heads_first({**arguments, "q": query, "k": key, "v": value}, cast)[0]
    batch, heads, q_len, _ = query.shape
    if heads > 1 and q_len > 1 and query.is_contiguous():
        # As in torch, the result is laid out as the query is, since callers go on to `view` it.
        arguments["out"] = arguments["q"].new_empty(batch, heads, q_len, value.shape[3]).transpose(1, 2)
    return arguments, lambda out, lse: (out.transpose(1, 2) if shape is None else out.transpose(1, 2).view(shape), lse)


def _causal_bias(bias: Any, options: dict[str, Any]) -> None:
    """From `torch.nn.attention.bias`, which is slow to import."""
    if "causal" in options:
        raise ValueError("is_causal=True does not go with a CausalBias: leave one out")
    options.update(causal=True, q_offset=0 if bias.variant.name == "UPPER_LEFT" else None)


def _is_plain(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> bool:
    for name, x in (("query", query), ("key", key), ("value", value)):
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a torch.Tensor; got {type(x).__name__}")
    if query.is_nested:
        raise TypeError("nested tensors are not supported: pass their values and offsets to attnkit.varlen_attention")
    q, k, v = query.shape, key.shape, value.shape
    if not (len(q) == len(k) == len(v) == 4 and q[0] == k[0] == v[0] and k[1] == v[1]):
        return False
    return q[1] == k[1] or (enable_gqa and k[1] > 0 and q[1] % k[1] == 0)


def _broadcast(
    query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool, options: dict[str, Any]
) -> tuple[Tensor, Tensor, Tensor, tuple[int, ...]]:
    """With one batch axis and as many heads in key as in value. Also the result's shape."""
    given = (query, key, value)
    shapes = f"got query {list(query.shape)}, key {list(key.shape)} and value {list(value.shape)}"
    if min(x.ndim for x in given) < 2:
        raise ValueError(f"query, key and value must be [..., seq, dim]; {shapes}")
    rank = max(x.ndim for x in given)
    q, k, v = (x[(None,) * (max(rank, 4) - x.ndim)] for x in given)
    sizes = [x.shape[-3] for x in (q, k, v)]
    heads = sizes[0] if enable_gqa or sizes[0] != 1 else max(sizes)
    if any(n not in (1, heads) and not (enable_gqa and n and heads % n == 0) for n in sizes):
        raise ValueError(f"the heads must broadcast, or with enable_gqa=True divide query's; {shapes}")
    try:
        batch = torch.broadcast_shapes(*(x.shape[:-3] for x in (q, k, v)))
    except RuntimeError:
        raise ValueError(f"the axes before the heads must broadcast; {shapes}") from None

    def flat(x: Tensor, count: int) -> Tensor:
        if x.shape[-3] not in (1, count):
            x = x.repeat_interleave(count // x.shape[-3], -3)
        return x.expand(*batch, count, *x.shape[-2:]).flatten(0, -4)

    for name in ("bias", "mask"):
        if name in options and len(batch) > 1 and (x := options[name]).ndim > 3:
            options[name] = x.flatten(0, -4) if math.prod(x.shape[:-3]) == 1 else flat(x, x.shape[-3])
    shape = (*batch, heads, q.shape[-2], v.shape[-1])[-rank:]
    kv_heads = math.lcm(*sizes[1:]) or 1
    return flat(q, heads), flat(k, kv_heads), flat(v, kv_heads), shape


class route(TorchFunctionMode):
    """A context in which this thread's calls of torch's SDPA run on attnkit, however the function was imported.

    Those that attnkit has no kernel for stay with torch: nested tensors, dims over 576, and float64 on a GPU.
    """

    def __init__(self, **settings: Unpack[Settings]) -> None:
        super().__init__()
        self.settings = checked(settings)
        self.calls = 0
        """Those that came to attnkit, outside compiled code."""
        # torch leaves a mode while it runs a function that the mode has seen, so this one's own call would escape.
        original = F.multi_head_attention_forward
        names = {**vars(F), "scaled_dot_product_attention": self._attend}
        self._multi_head = FunctionType(original.__code__, names, None, original.__defaults__)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.scaled_dot_product_attention:
            function = self._attend
        elif function is F.multi_head_attention_forward:
            function = self._multi_head
        return function(*args, **kwargs) if kwargs else function(*args)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        too_exact = query.dtype == torch.float64 and not query.is_cpu
        if query.is_nested or too_exact or max(query.shape[-1], value.shape[-1]) > MAX_DIM:
            return F.scaled_dot_product_attention(query, key, value, *args, **kwargs)
        if not torch.compiler.is_compiling():
            self.calls += 1
        return scaled_dot_product_attention(query, key, value, *args, **kwargs | self.settings)

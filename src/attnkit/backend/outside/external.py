"""A third party's attention function as a back end."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from ...arguments import check_precision
from ...checks import FLOATS, MAX_DIM
from ...problem import Problem, Result, Tensors
from ..base import using
from .adapter import Adapter, unmendable
from .call import Attend, Call

KEYWORDS = {"causal": "causal", "window": "window_size", "softcap": "softcap", "alibi": "alibi_slopes"}


class External(Adapter):
    """Wraps functions that take FlashAttention's arguments, for `attnkit.register_backend`.

    A function is trusted with the keywords that it names, of `softmax_scale`, `causal`, `window_size`, `softcap` and
    `alibi_slopes`. Calls that need another are refused, since `**kwargs` may swallow it. Masks count from the bottom
    right corner, and K and V may have fewer heads than q.

    Args:
        dense: `(q, k, v, **keywords)` on `[batch, seq, heads, dim]`. It returns `out` or `(out, lse)`.
        packed: Likewise `(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, **keywords)`.
        lse: Whether they return one, in natural logarithms, as `[batch, heads, seq]` or `[heads, tokens]`.
        device: The type of device that they run on, if not all.
    """

    name = "external"
    summary = "a third party's"
    ran_on = "unknown"

    def __init__(
        self,
        dense: Callable[..., Any],
        packed: Callable[..., Any] | None = None,
        *,
        lse: bool = True,
        dtypes: tuple[torch.dtype, ...] = FLOATS,
        max_dim: int = MAX_DIM,
        device: str | None = None,
        precision: Literal["exact", "int8", "fp8"] = "exact",
    ) -> None:
        if not callable(dense) or not (packed is None or callable(packed)):
            raise TypeError(f"a back end is made of functions; got {dense!r:.60} and {packed!r:.60}")
        self.functions = [dense] if packed is None else [dense, packed]
        self.parameters = [_parameters(function) for function in self.functions]
        self.dtypes, self.max_dim, self.device, self.level = (
            tuple(dtypes),
            max_dim,
            device,
            check_precision({"precision": precision}),
        )
        named = (option for option, keyword in KEYWORDS.items() if any(keyword in x for x in self.parameters))
        self.has = (*["packed"] * (packed is not None), *named, *["sinks", "return_lse"] * lse)

    def wrong_device(self, device: torch.device) -> str | None:
        return None if self.device in (None, device.type) else f"runs on {self.device}, and the tensors are on {device}"

    def precision(self, problem: Problem) -> tuple[str, str | None]:
        return super().precision(problem) if self.level == "exact" else (self.level, None)

    def misfit(self, call: Call) -> str | None:
        needed = [KEYWORDS[name] for name in call.needs if name in KEYWORDS]
        needed += ["softmax_scale"] * call.scaled
        absent = [keyword for keyword in needed if keyword not in self.parameters[call.ragged]]
        return f"its function does not name {' or '.join(absent)}" if absent else unmendable(call)

    def bind(self, call: Call) -> Attend:
        function, parameters, problem = self.functions[call.ragged], self.parameters[call.ragged], call.problem
        options: dict[str, Any] = {"softmax_scale": problem.scale, "causal": call.causal, "window_size": call.window}
        options |= {"softcap": problem.softcap or 0.0, "alibi_slopes": None, "dropout_p": 0.0, "return_softmax": False}
        if not any(x.kind is x.VAR_KEYWORD for x in parameters.values()):
            options = {name: value for name, value in options.items() if name in parameters}
        # SageAttention's functions would otherwise take heads for tokens.
        options |= {"tensor_layout": "NHD"} if "tensor_layout" in parameters else {}

        def attend(q: Tensor, k: Tensor, v: Tensor, tensors: Tensors) -> Result:
            batch = (tensors["cu_q"], tensors["cu_k"], *call.longest) if call.ragged else ()
            slopes = {"alibi_slopes": tensors["slopes"]} if "slopes" in tensors else {}
            # The function may call attnkit itself.
            with using("auto"):
                result = function(q, k, v, *batch, **options | slopes)
            out, lse = (*result, None)[:2] if isinstance(result, (tuple, list)) else (result, None)
            shape = (*q.shape[:-1], v.shape[-1])
            if not isinstance(out, Tensor) or (out.shape, out.dtype, out.device) != (shape, q.dtype, q.device):
                raise ValueError(f"backend={self.name!r} must return a {q.dtype} tensor of shape {list(shape)}")
            return out, self._lse(lse, q) if call.lse else None

        return attend

    def _lse(self, lse: Any, q: Tensor) -> Tensor:
        """It may be padded, or end in an axis of size 1."""
        planes, rows = (*q.shape[:-3], q.shape[-2]), q.shape[-3]
        if isinstance(lse, Tensor) and lse.ndim == q.ndim and lse.shape[-1] == 1:
            lse = lse[..., 0]
        if not isinstance(lse, Tensor) or lse.shape[:-1] != planes or lse.shape[-1] < rows:
            raise ValueError(f"backend={self.name!r} must return an LSE of shape {[*planes, rows]}, or have lse=False")
        return lse[..., :rows].float()


def _parameters(function: Any) -> dict[str, inspect.Parameter]:
    return dict(inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function).parameters)

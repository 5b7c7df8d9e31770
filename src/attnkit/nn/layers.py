"""The layers. Tokens are `[batch, seq, heads * dim]`, or packed, `[tokens, heads * dim]`, as is the result."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Unpack

from ..api import paged_arguments
from ..arguments import check_precision
from ..cache import PagedKVCache
from ..checks import MAX_DIM, check_names
from ..metadata import require
from ..options import Options
from ..packing import Packing, check_lengths, even_offsets, offsets_of
from ..planning import Plan
from ..shortcuts import Form, dispatch_as
from . import forms
from .filling import check_filled, mark_filled

_MIRRORED = ("q_lens", "kv_lens"), ("cu_seqlens_q", "cu_seqlens_k")


class _Layer(torch.nn.Module):
    causal: bool | None = None
    """What its kind fixes."""

    def __init__(
        self, heads: int, dim: int, kv_heads: int | None = None, *, v_dim: int | None = None, **options: Unpack[Options]
    ) -> None:
        """`options` are those of every call, which `forward` may override. Tensors among them move with the layer."""
        super().__init__()
        self.heads, self.kv_heads = heads, heads if kv_heads is None else kv_heads
        self.dim, self.v_dim = dim, dim if v_dim is None else v_dim
        for name in ("heads", "kv_heads", "dim", "v_dim"):
            if type(size := getattr(self, name)) is not int or size < 1:
                raise ValueError(f"{name} must be a positive int; got {size!r}")
        if heads % self.kv_heads or max(dim, self.v_dim) > MAX_DIM:
            raise ValueError(
                f"heads must be a multiple of kv_heads, and dims at most {MAX_DIM}; got {self.extra_repr()}"
            )
        check_names(options)
        check_precision(dict(options))
        self.options = {name: x for name, x in options.items() if not isinstance(x, Tensor)}
        self._held = tuple(name for name in options if name not in self.options)
        for name, x in options.items():
            if isinstance(x, torch.nn.Parameter):
                self.register_parameter(name, x)
            elif isinstance(x, Tensor):
                self.register_buffer(name, x, persistent=False)
        self._options({})

    def extra_repr(self) -> str:
        return f"heads={self.heads}, dim={self.dim}, kv_heads={self.kv_heads}, v_dim={self.v_dim}"

    def _options(self, given: dict[str, Any]) -> dict[str, Any]:
        options = self.options.copy()
        for name in self._held:
            options[name] = getattr(self, name)
        for name, x in given.items():
            if x is not None:
                options[name] = x
        if self.causal is not None and options.setdefault("causal", self.causal) is not self.causal:
            other = "EncoderAttention" if self.causal else "DecoderAttention"
            raise ValueError(f"{type(self).__name__} has causal={self.causal}: use {other}")
        return options

    def _sizes(self) -> tuple[int, int, int, int]:
        return self.heads, self.kv_heads, self.dim, self.v_dim

    def _run(self, form: Form, arguments: dict[str, Any], first: Callable[[], None] | None = None) -> Any:
        sizes = self._sizes()
        return dispatch_as(form, arguments, sizes, sizes[2:], first)

    def _direct(self, q: Tensor, k: Any, v: Any, options: dict[str, Any], mirrored: bool = True) -> Any:
        """With no cache. If `mirrored`, q and k are the same tokens, so the lengths of one serve for both."""
        for one, other in _MIRRORED if mirrored else ():
            if (one in options) != (other in options) and getattr(q, "shape", ())[:-1] == getattr(k, "shape", ())[:-1]:
                options[one] = options[other] = options[one if one in options else other]
        options["q"], options["k"], options["v"] = q, k, v
        return self._run(forms.direct, options)


class EncoderAttention(_Layer):
    """Self-attention in which every token sees all others of its sequence."""

    causal = False

    def forward(self, q: Tensor, k: Tensor, v: Tensor, **arguments: Any) -> Any:
        """`arguments` are the options, and the lengths of `attention` or the offsets of `varlen_attention`.

        Those of q also serve for k, and the other way round.
        """
        return self._direct(q, k, v, self._options(arguments))


class _Cached(_Layer):
    def plan(self, q: Tensor, cache: PagedKVCache, page_table: Tensor, kv_lens: Tensor, **arguments: Any) -> Plan:
        """`attnkit.plan` for this layer's calls, and those of all layers like it."""
        step = _step(q, cache, page_table, kv_lens, self._options(arguments))
        return Plan(forms.paged(step, *self._sizes())[0])


def _step(q: Tensor, cache: Any, page_table: Any, kv_lens: Any, options: dict[str, Any]) -> dict[str, Any]:
    """What `forms.paged` takes."""
    q_lens, _, _ = options.pop("q_lens", None), options.pop("max_seqlen_q", None), options.pop("max_seqlen_k", None)
    arguments = paged_arguments(q, cache, page_table, kv_lens, **options)
    arguments["q_lens"] = q_lens
    if q_lens is None and arguments["cu_seqlens_q"] is None and isinstance(q, Tensor) and q.ndim == 3:
        arguments["cu_seqlens_q"], arguments["even"] = even_offsets(q), True
    return arguments


def _uncached(page_table: Any, kv_lens: Tensor | None, options: dict[str, Any]) -> dict[str, Any]:
    if page_table is not None or "plan" in options or "draft_mask" in options:
        raise TypeError("page_table, plan and draft_mask need a cache")
    return options if kv_lens is None else {**options, "kv_lens": kv_lens}


class DecoderAttention(_Cached):
    """Causal self-attention. With a cache it stores the new tokens, and they attend to all that it holds."""

    causal = True

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor | None,
        cache: PagedKVCache | None = None,
        page_table: Tensor | None = None,
        kv_lens: Tensor | None = None,
        **arguments: Any,
    ) -> Any:
        """Without a cache, `arguments` are as for `EncoderAttention`. With one, they are those of `paged_attention`.

        Args:
            kv_lens: With a cache, each request's keys, the new ones included.
            arguments: Also `q_lens`, the real new tokens in each row of a padded batch.
        """
        options = self._options(arguments)
        if cache is None:
            return self._direct(q, k, v, _uncached(page_table, kv_lens, options))
        step = _step(q, cache, page_table, kv_lens, options)
        step["new_k"], step["new_v"] = k, v
        return self._run(forms.paged, step)


class CrossAttention(_Cached):
    """A decoder's tokens attend to an encoder's. A cache keeps those, so that they are projected and stored once."""

    def store(
        self,
        k: Tensor,
        v: Tensor | None,
        cache: PagedKVCache,
        page_table: Tensor,
        kv_lens: Tensor,
        cu_seqlens_k: Tensor | None = None,
    ) -> None:
        """Put each source's `kv_lens` tokens in its pages. For beams, repeat its row of the table and its length."""
        if not isinstance(cache, PagedKVCache):
            raise TypeError(f"cache must be an attnkit.PagedKVCache(key, value); got {type(cache).__name__}")
        sizes = forms.Sizes(*self._sizes())
        packing = Packing(k, kv_lens, "kv_lens") if sizes.split("k", k).ndim == 4 else None
        check_lengths("kv_lens", kv_lens, None, k.device)
        offsets = offsets_of(kv_lens)
        if cu_seqlens_k is not None:
            check_lengths("cu_seqlens_k", cu_seqlens_k, len(kv_lens) + 1, k.device)
            require("cu_seqlens_k", cu_seqlens_k, cu_seqlens_k.eq(offsets), "must give each source its kv_lens tokens")
        cache.append(sizes.packed("k", k, packing), sizes.packed("v", v, packing), page_table, kv_lens, offsets)
        mark_filled(cache, page_table, kv_lens)

    def forward(
        self,
        q: Tensor,
        k: Tensor | None = None,
        v: Tensor | None = None,
        cache: PagedKVCache | None = None,
        page_table: Tensor | None = None,
        kv_lens: Tensor | None = None,
        **arguments: Any,
    ) -> Any:
        """With a cache, pass k and v on the first step only, which calls `store`.

        Args:
            page_table: The encoder's pages, not those of self-attention.
            kv_lens: The encoder's lengths.
            arguments: As for `DecoderAttention`, but nothing of q's serves for k.
        """
        options = self._options(arguments)
        if cache is None:
            options = _uncached(page_table, kv_lens, options)
            if k is None:
                raise TypeError("CrossAttention needs the encoder's k and v, or a cache that holds them")
            return self._direct(q, k, v, options, mirrored=False)
        offsets = options.pop("cu_seqlens_k", None) if k is not None else None
        step = _step(q, cache, page_table, kv_lens, options)
        places = cache, step["page_table"], step["kv_lens"]
        if k is None and v is None:
            return self._run(forms.paged, step, functools.partial(check_filled, *places))
        return self._run(forms.paged, step, lambda: self.store(k, v, *places, offsets))  # type: ignore[arg-type]

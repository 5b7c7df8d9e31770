"""The layers. Tokens are `[batch, seq, heads * dim]`, or packed, `[tokens, heads * dim]`, as is the result."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Unpack

from ..api import attention, paged_arguments, varlen_attention
from ..cache import PagedKVCache
from ..checks import MAX_DIM, check_names
from ..dispatch import dispatch
from ..metadata import require
from ..options import Options
from ..packing import Packing, check_lengths, offsets_of
from ..planning import Plan
from .filling import check_filled, mark_filled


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
        options = {**self.options, **{name: getattr(self, name) for name in self._held}, **given}
        if self.causal is not None and options.setdefault("causal", self.causal) is not self.causal:
            other = "EncoderAttention" if self.causal else "DecoderAttention"
            raise ValueError(f"{type(self).__name__} has causal={self.causal}: use {other}")
        return options

    def _split(self, name: str, x: Any) -> Tensor:
        heads, dim = (
            self.kv_heads if name in ("k", "v") else self.heads,
            self.v_dim if name in ("v", "out") else self.dim,
        )
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a torch.Tensor; got {type(x).__name__}")
        *tokens, width = x.shape or (0,)
        if len(tokens) not in (1, 2) or width != heads * dim:
            wanted = f"[batch, seq, {heads} * {dim}], or packed [tokens, {heads} * {dim}]"
            raise ValueError(f"{name} must be {wanted}; got shape {list(x.shape)}")
        return x.view(*tokens, heads, dim)

    def _direct(self, q: Tensor, k: Any, v: Any, options: dict[str, Any], mirrored: bool = True) -> Any:
        """With no cache. If `mirrored`, q and k are the same tokens, so the lengths of one serve for both."""
        q, k, v = self._split("q", q), self._split("k", k), self._split("v", v)
        if mirrored and q.shape[:-2] == k.shape[:-2]:
            for one, other in (("q_lens", "kv_lens"), ("cu_seqlens_q", "cu_seqlens_k")):
                if one in options or other in options:
                    options.setdefault(one, options.get(other))
                    options.setdefault(other, options[one])
        if "out" in options:
            options["out"] = self._split("out", options["out"])
        if q.ndim == 4:
            result = attention(q, k, v, **options)
        elif "cu_seqlens_q" in options and "cu_seqlens_k" in options:
            result = varlen_attention(q, k, v, **options)
        else:
            raise ValueError("packed input needs cu_seqlens_q, and cu_seqlens_k if its keys are other tokens")
        return (result[0].flatten(-2), result[1]) if isinstance(result, tuple) else result.flatten(-2)


def _given(**arguments: Any) -> dict[str, Any]:
    return {name: x for name, x in arguments.items() if x is not None}


class EncoderAttention(_Layer):
    """Self-attention in which every token sees all others of its sequence."""

    causal = False

    def forward(self, q: Tensor, k: Tensor, v: Tensor, **arguments: Any) -> Any:
        """`arguments` are the options, and the lengths of `attention` or the offsets of `varlen_attention`.

        Those of q also serve for k, and the other way round.
        """
        return self._direct(q, k, v, self._options(_given(**arguments)))


class _Cached(_Layer):
    def plan(self, q: Tensor, cache: PagedKVCache, page_table: Tensor, kv_lens: Tensor, **arguments: Any) -> Plan:
        """`attnkit.plan` for this layer's calls, and those of all layers like it."""
        return Plan(self._step(q, cache, page_table, kv_lens, self._options(_given(**arguments)))[0])

    def _step(
        self, q: Tensor, cache: Any, page_table: Any, kv_lens: Any, options: dict[str, Any]
    ) -> tuple[dict[str, Any], Packing | None]:
        """The paged call's arguments, and how its tokens were packed."""
        q, packing = self._split("q", q), None
        if q.ndim == 4:
            if "cu_seqlens_q" in options:
                raise ValueError("cu_seqlens_q is for packed input, [tokens, heads * dim]: a padded batch has q_lens")
            packing = Packing(q, options.pop("q_lens", None))
            q, options["cu_seqlens_q"] = packing.pack(q), packing.offsets
            for name in ("bias", "mask"):
                if options.get(name) is not None:
                    options[name] = packing.pack_pairs(name, options[name])
            if isinstance(tree := options.get("draft_mask"), Tensor) and tree.ndim == 3:
                options["draft_mask"] = packing.pack_pairs("draft_mask", tree[:, None])[:, 0].expand(len(q), -1)
        elif "q_lens" in options:
            raise ValueError("q_lens is for a padded batch, [batch, seq, heads * dim]: packed input has cu_seqlens_q")
        for hint in ("max_seqlen_q", "max_seqlen_k"):
            options.pop(hint, None)
        arguments = paged_arguments(q, cache, page_table, kv_lens, **options)
        if (cache.key.shape[2], cache.value.shape[3]) != (self.kv_heads, self.v_dim):
            raise ValueError(f"the cache must have {self.kv_heads} KV heads, with a v_dim of {self.v_dim}; got {cache}")
        return arguments, packing

    def _paged(self, arguments: dict[str, Any], packing: Packing | None, first: Callable[[], None]) -> Any:
        given = arguments.get("out")
        if given is not None:
            arguments["out"] = self._split("out", given)
            if packing is not None:
                del arguments["out"]
                wanted, q = (packing.batch, packing.size, self.heads * self.v_dim), arguments["q"]
                if (given.shape, given.dtype, given.device) != (wanted, q.dtype, q.device):
                    got = f"{list(given.shape)} of {given.dtype} on {given.device}"
                    raise ValueError(f"out must have shape {list(wanted)}, and q's dtype and device; got {got}")
        result = dispatch(arguments, first)
        out, lse = result if isinstance(result, tuple) else (result, None)
        out = out.flatten(-2)
        if packing is not None:
            out, lse = packing.unpack(out), None if lse is None else packing.unpack_lse(lse)
            out = out if given is None else given.copy_(out)
        return out if lse is None else (out, lse)

    def _new_tokens(self, k: Any, v: Any, packing: Packing | None) -> tuple[Tensor, Tensor | None]:
        """Packed. A cache whose value is the start of its key takes no v."""
        return self._packed("k", k, packing), None if v is None else self._packed("v", v, packing)

    def _packed(self, name: str, x: Any, packing: Packing | None) -> Tensor:
        x = self._split(name, x)
        if x.shape[:-2] != ((packing.batch, packing.size) if packing else x.shape[:1]):
            raise ValueError(f"{name} must be laid out as the other new tokens are; got shape {list(x.shape[:-2])}")
        return packing.pack(x) if packing else x


def _needs_cache(page_table: Any, arguments: dict[str, Any]) -> None:
    if page_table is not None or "plan" in arguments or "draft_mask" in arguments:
        raise TypeError("page_table, plan and draft_mask need a cache")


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
        options = self._options(_given(**arguments))
        if cache is None:
            _needs_cache(page_table, options)
            return self._direct(q, k, v, options | _given(kv_lens=kv_lens))
        step, packing = self._step(q, cache, page_table, kv_lens, options)
        new = self._new_tokens(k, v, packing)
        if len(new[0]) != len(step["q"]):
            raise ValueError(f"k and v must be q's own {len(step['q'])} tokens; got {len(new[0])}")
        places = step["page_table"], step["kv_lens"], step["cu_seqlens_q"]
        return self._paged(step, packing, lambda: cache.append(*new, *places))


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
        packing = Packing(k, kv_lens, "kv_lens") if self._split("k", k).ndim == 4 else None
        check_lengths("kv_lens", kv_lens, None, k.device)
        offsets = offsets_of(kv_lens)
        if cu_seqlens_k is not None:
            check_lengths("cu_seqlens_k", cu_seqlens_k, len(kv_lens) + 1, k.device)
            require("cu_seqlens_k", cu_seqlens_k, cu_seqlens_k.eq(offsets), "must give each source its kv_lens tokens")
        cache.append(*self._new_tokens(k, v, packing), page_table, kv_lens, offsets)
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
        options = self._options(_given(**arguments))
        if cache is None:
            _needs_cache(page_table, options)
            if k is None:
                raise TypeError("CrossAttention needs the encoder's k and v, or a cache that holds them")
            return self._direct(q, k, v, options | _given(kv_lens=kv_lens), mirrored=False)
        offsets = options.pop("cu_seqlens_k", None) if k is not None else None
        step, packing = self._step(q, cache, page_table, kv_lens, options)
        places = cache, step["page_table"], step["kv_lens"]
        if k is None and v is None:
            return self._paged(step, packing, functools.partial(check_filled, *places))
        return self._paged(step, packing, lambda: self.store(k, v, *places, offsets))  # type: ignore[arg-type]

"""Keys and values, kept in pages."""

from __future__ import annotations

from numbers import Integral, Real

import torch
from torch import Tensor

from .checks import FLOATS, MAX_DIM
from .forward_only import recording
from .metadata import require
from .problem import FP8
from .writing import write


class PagedKVCache:
    """Views of the caller's own storage, with any strides. Nothing is copied.

    Args:
        key: `[pages, page_size, kv_heads, dim]`, in a float type, `float8_e4m3fn` or `float8_e5m2`.
        value: `[pages, page_size, kv_heads, v_dim]`. For MLA, `key[..., :v_dim]`.
        k_scale: For an FP8 cache: a true key is the stored one times this. A number, or a float32 tensor with one
            value or one for each KV head. The default is 1.
        v_scale: Likewise for values.
    """

    def __init__(
        self, key: Tensor, value: Tensor, k_scale: float | Tensor | None = None, v_scale: float | Tensor | None = None
    ) -> None:
        for name, x in (("key", key), ("value", value)):
            if not isinstance(x, Tensor):
                raise TypeError(f"{name} must be a torch.Tensor; got {type(x).__name__}")
            _check_dtype(x.dtype)
            if x.ndim != 4 or 0 in x.shape[1:] or x.shape[3] > MAX_DIM:
                raise ValueError(
                    f"{name} must be [pages, page_size, kv_heads, dim], with a dim up to {MAX_DIM}; got {list(x.shape)}"
                )
        if key.shape[:3] != value.shape[:3]:
            shapes = f"{list(key.shape)} and {list(value.shape)}"
            raise ValueError(f"key and value must agree on every axis but the last; got {shapes}")
        if key.dtype != value.dtype:
            raise TypeError(f"key and value must have one dtype; got {key.dtype} and {value.dtype}")
        if key.device != value.device:
            raise ValueError(f"key and value must be on one device; got {key.device} and {value.device}")
        self.key, self.value = key, value
        self.k_scale, self.v_scale = _scale("k_scale", k_scale, key), _scale("v_scale", v_scale, key)
        self.filled: bool | Tensor = False
        """What `CrossAttention` may read: nothing, anything, or so many tokens of each page."""
        self.checked: tuple[object, ...] = (None,)
        """The last table that it has held against that."""

    @classmethod
    def allocate(
        cls,
        pages: int,
        page_size: int,
        kv_heads: int,
        dim: int,
        v_dim: int | None = None,
        dtype: torch.dtype = torch.bfloat16,
        device: torch.device | str | None = None,
        k_scale: float | Tensor | None = None,
        v_scale: float | Tensor | None = None,
    ) -> PagedKVCache:
        """A new cache, filled with zeros."""
        v_dim = dim if v_dim is None else v_dim
        for name, size in {
            "pages": pages,
            "page_size": page_size,
            "kv_heads": kv_heads,
            "dim": dim,
            "v_dim": v_dim,
        }.items():
            if not isinstance(size, Integral) or size < 1:
                raise ValueError(f"{name} must be a positive int; got {size!r}")
        _check_dtype(dtype)
        key, value = (torch.zeros(pages, page_size, kv_heads, n, dtype=dtype, device=device) for n in (dim, v_dim))
        return cls(key, value, k_scale, v_scale)

    @property
    def pages(self) -> int:
        return self.key.shape[0]

    @property
    def page_size(self) -> int:
        return self.key.shape[1]

    def write(self, k: Tensor, v: Tensor | None, slots: Tensor) -> None:
        """Store tokens. An FP8 cache divides them by its scales, and saturates.

        Args:
            k: `[tokens, kv_heads, dim]`.
            v: `[tokens, kv_heads, v_dim]`. None if `value` is the start of `key`.
            slots: For each token, `page * page_size + offset`, or -1 to skip it. No two may be the same.
        """
        write(self.key, self.value, self.k_scale, self.v_scale, k, v, slots)
        self.filled = True

    def append(
        self, k: Tensor, v: Tensor | None, page_table: Tensor, kv_lens: Tensor, cu_seqlens: Tensor | None = None
    ) -> None:
        """Store tokens as the last ones of their requests. This is `write`, with the metadata of `paged_attention`.

        Args:
            kv_lens: Each request's keys, these included. A request with none is padding, and stores nothing.
            cu_seqlens: `[requests + 1]` offsets into k. By default all requests have an equal number of tokens.
        """
        write(self.key, self.value, self.k_scale, self.v_scale, k, v, None, page_table, kv_lens, cu_seqlens)

    def __repr__(self) -> str:
        shapes = f"key={list(self.key.shape)}, value={list(self.value.shape)}"
        return f"PagedKVCache({shapes}, dtype={self.key.dtype}, device={self.key.device})"


def _check_dtype(dtype: torch.dtype) -> None:
    if dtype not in (*FLOATS, *FP8):
        raise TypeError(
            f"a cache of {dtype} is not supported; use {' or '.join(map(str, (*FLOATS, *FP8)))} "
            "(FP8 kept as bytes can be passed as .view(torch.float8_e4m3fn))"
        )


def _scale(name: str, scale: float | Tensor | None, key: Tensor) -> Tensor | None:
    """One for each KV head. A tensor is not copied, so it may change in place."""
    heads = key.shape[2]
    if scale is None:
        return None
    if key.dtype not in FP8:
        raise TypeError(f"{name} is for an FP8 cache, and this one is {key.dtype}: leave it out")
    if isinstance(scale, Real):
        if not 1e-30 <= float(scale) <= 1e30:
            raise ValueError(f"{name} must be positive and finite; got {scale}")
        return torch.full((heads,), float(scale), dtype=torch.float32, device=key.device)
    if not isinstance(scale, Tensor) or scale.dtype != torch.float32:
        raise TypeError(f"{name} must be a number or a float32 tensor; got {getattr(scale, 'dtype', type(scale))}")
    if scale.shape not in ((), (1,), (heads,)):
        raise ValueError(f"{name} must hold one value, or [{heads}], one for each KV head; got {list(scale.shape)}")
    if scale.device != key.device:
        raise ValueError(f"{name} is on {scale.device} but key is on {key.device}: use {name}.to(key.device)")
    scale = scale.expand(heads)
    if not recording():
        require(name, scale, (scale >= 1e-30) & (scale <= 1e30), "must be positive and finite")
    return scale

"""transformers describes a mask by a function of positions and a padding mask. Here they become options."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import masking_utils as theirs
from transformers.utils.import_utils import is_tracing

from ...variant import Variant


class Mask:
    """Stands for eager attention's `[batch, 1, queries, keys]` mask, and holds the options that mean the same.

    Some models compute with their mask, or attend for themselves. For them it turns into that tensor.
    """

    ndim = 4

    def __init__(self, options: dict[str, Any], request: dict[str, Any]) -> None:
        self.options, self.request = options, request
        self.built: Tensor | None = None
        """Once it is, the model may have changed it, so it counts instead of the options."""
        self.packed: tuple[Any, ...] = (None, None)
        """The last offsets that came with it, and the variant for both."""
        self.bias: tuple[Any, ...] = (None, None)
        """The last position bias that came with it, and its aligned copy. T5's layers all bring the same."""

    @property
    def shape(self) -> torch.Size:
        return torch.Size([self.request["batch_size"], 1, self.request["q_length"], self.request["kv_length"]])

    @property
    def dtype(self) -> torch.dtype:
        return self.request.get("dtype", torch.float32)

    @property
    def device(self) -> torch.device:
        return torch.device(self.request.get("device", "cpu"))

    def contiguous(self) -> Mask:
        return self

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """A model that is spread over devices moves every argument of every layer."""
        like = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if (like.dtype, like.device) == (self.dtype, self.device):
            return self
        if like.dtype != self.dtype or self.built is not None or "variant" in self.options:
            return self.tensor().to(*args, **kwargs)
        options, request = tree_map_only(Tensor, lambda x: x.to(like.device), (self.options, self.request))
        return Mask(options, {**request, "device": like.device})

    def tensor(self) -> Tensor:
        if self.built is None:
            self.built = theirs.eager_mask(**{**self.request, "allow_is_bidirectional_skip": False})
        return self.built

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.tensor(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Mask, Mask.tensor, (args, kwargs or {}))
        return function(*args, **kwargs)


def _operator(name: str) -> Callable[..., Any]:
    return lambda self, *others: getattr(self.tensor(), name)(*others)


for _name in "getitem setitem neg add radd sub rsub mul rmul truediv eq ne lt le gt ge".split():
    setattr(Mask, f"__{_name}__", _operator(f"__{_name}__"))


def mask_function(attention_mask: Tensor | Mask | None = None, **request: Any) -> Mask:
    if isinstance(attention_mask, Mask):
        return attention_mask  # `generate` makes a static cache's mask, and the model hands it in again.
    if isinstance(offset := request.get("q_offset"), Tensor):
        request["q_offset"] = offset.clone()  # The cache moves its own on as soon as the first layer writes.
    request["attention_mask"] = attention_mask
    options = _options(request)
    keys = options.get("mask")
    may_look = request.get("allow_is_causal_skip") or request.get("allow_is_bidirectional_skip")
    # This waits for the GPU, once for all layers, and only where transformers' mask for SDPA does.
    if keys is not None and may_look and not is_tracing(keys) and keys.all():
        del options["mask"]
    return Mask(options, request)


def _options(request: dict[str, Any]) -> dict[str, Any]:
    q_len, kv_len, first_key = request["q_length"], request["kv_length"], request.get("kv_offset", 0)
    function, offset = _simplest(request), request.get("q_offset", 0) - first_key
    plain = function is theirs.causal_mask_function or function is theirs.bidirectional_mask_function
    if not plain and (q_len == 1 or request.get("use_vmap")):
        # One query's mask only pads keys. A model's own function may do what no hook can.
        return {
            "mask": theirs.sdpa_mask(**{**request, "allow_is_causal_skip": False, "allow_is_bidirectional_skip": False})
        }
    options: dict[str, Any] = {}
    if (keys := theirs.prepare_padding_mask(request["attention_mask"], kv_len, first_key)) is not None:
        options["mask"] = keys[:, None, None, first_key : first_key + kv_len]
    if isinstance(offset, Tensor):
        offset = offset.reshape(-1).expand(request["batch_size"])
    elif function is theirs.causal_mask_function and offset + 1 >= kv_len:
        return options
    if function is theirs.causal_mask_function:
        options.update(causal=True, q_offset=offset)
    elif not plain:
        variant = Variant(mask=lambda b, h, i, j: function(b, h, i + first_key, j + first_key))
        options.update(variant=variant, q_offset=offset)
    return options


def _simplest(request: dict[str, Any]) -> Callable[..., Any]:
    """The mask's function, without a window or chunks that all tokens fit in. Tracing one costs a short call dearly."""
    size, offset = request.get("local_size"), request.get("q_offset", 0)
    if size is not None and not isinstance(offset, Tensor) and not request.get("kv_offset"):
        fits = max(offset + request["q_length"], request["kv_length"]) <= size
        # These flags also say that nothing else is laid over the mask.
        if fits and request.get("allow_is_causal_skip"):
            return theirs.causal_mask_function
        if fits and request.get("allow_is_bidirectional_skip"):
            return theirs.bidirectional_mask_function
    return request.get("mask_function", theirs.causal_mask_function)

"""A back end for diffusers' attention dispatcher."""

from __future__ import annotations

from typing import Any

from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry
from torch import Tensor
from typing_extensions import Unpack

from ..api import attention
from ..arguments import refuse_dropout
from ..distributed import gather, mesh_attention
from .common import Settings, adapted, checked, mask_option

_ours: set[str] = set()


def register(name: str = "attnkit", **settings: Unpack[Settings]) -> str:
    """Returns the name, for `model.set_attention_backend`. Registering a name again replaces its settings."""
    given = checked(settings)
    taken = name not in _ours and name in [member.value for member in AttentionBackendName]
    if not isinstance(name, str) or name != name.lower() or not name or taken:
        raise ValueError(f"name must be in lower case, and not one of diffusers' own; got {name!r}")

    # The dispatcher passes only the arguments that are named here.
    def backend(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
        return_lse: bool = False,
        _parallel_config: Any = None,
    ) -> Any:
        refuse_dropout("dropout_p", dropout_p)
        parallel = _parallel_config and _parallel_config.context_parallel_config
        if attn_mask is not None and attn_mask.ndim == 2 and len(attn_mask) == len(key):
            attn_mask = attn_mask[:, None, None]
        if parallel and attn_mask is not None and attn_mask.shape[-2:] == (1, key.shape[1]):
            attn_mask = gather(attn_mask, parallel._mesh, dim=-1)  # Some models shard it with their keys.
        options = {**given, **mask_option(attn_mask), "scale": scale, "return_lse": return_lse}
        if is_causal:
            options.update(causal=True, q_offset=0)
        tensors = adapted(query, key, value, options, 1)
        result = mesh_attention(*tensors, parallel._mesh, **options) if parallel else attention(*tensors, **options)
        return (result[0], result[1].mT) if return_lse else result

    _AttentionBackendRegistry.register(_member(name), supports_context_parallel=True)(backend)
    return name


def _member(name: str) -> AttentionBackendName:
    """The names are a closed enum, and diffusers has no public way to add one."""
    if name not in _ours:
        member = str.__new__(AttentionBackendName, name)
        member._name_, member._value_ = name, name
        AttentionBackendName._member_map_[name] = AttentionBackendName._value2member_map_[name] = member
        _ours.add(name)
    return AttentionBackendName(name)

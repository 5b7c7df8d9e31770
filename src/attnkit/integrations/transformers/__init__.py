"""Attention and mask functions for transformers."""

from __future__ import annotations

import functools
import re

from transformers import AttentionInterface, AttentionMaskInterface
from typing_extensions import Unpack

from ..common import Settings, checked
from .attention import attention_function
from .masks import mask_function


def register(name: str = "attnkit", **settings: Unpack[Settings]) -> str:
    """Returns the name, for `attn_implementation=`. Registering a name again replaces its settings."""
    if not isinstance(name, str) or not re.fullmatch(r"[\w.-]+", name) or re.search("flash|sdpa|flex|eager", name):
        raise ValueError(
            f"name must be a word without flash, sdpa, flex or eager, which transformers acts on; got {name!r}"
        )
    AttentionInterface.register(name, functools.partial(attention_function, checked(settings)))
    AttentionMaskInterface.register(name, mask_function)
    return name

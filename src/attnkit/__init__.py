"""Attention for inference in PyTorch."""

from . import distributed, integrations, nn, sparse, variants
from .ahead import precompile
from .allocator import OutOfPages, PageAllocator
from .api import attention, explain, paged_attention, plan, varlen_attention
from .backend.outside.external import External
from .cache import PagedKVCache
from .drawing import draw
from .flash_style import select_backend
from .options import Options
from .partial import merge
from .planning import Plan
from .registry import register_backend, use_backend
from .selection import Explanation, backends
from .variant import Variant

__version__ = "0.1.0"
__all__ = [
    "Explanation",
    "External",
    "Options",
    "OutOfPages",
    "PageAllocator",
    "PagedKVCache",
    "Plan",
    "Variant",
    "attention",
    "backends",
    "distributed",
    "draw",
    "explain",
    "integrations",
    "merge",
    "nn",
    "paged_attention",
    "plan",
    "precompile",
    "register_backend",
    "select_backend",
    "sparse",
    "use_backend",
    "variants",
    "varlen_attention",
]

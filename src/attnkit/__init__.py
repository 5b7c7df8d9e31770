"""Attention for inference in PyTorch."""

from . import sparse, variants
from .allocator import OutOfPages, PageAllocator
from .api import attention, explain, paged_attention, plan, varlen_attention
from .cache import PagedKVCache
from .drawing import draw
from .options import Options
from .partial import merge
from .planning import Plan
from .selection import Explanation, backends
from .variant import Variant

__version__ = "0.1.0"
__all__ = [
    "Explanation",
    "Options",
    "OutOfPages",
    "PageAllocator",
    "PagedKVCache",
    "Plan",
    "Variant",
    "attention",
    "backends",
    "draw",
    "explain",
    "merge",
    "paged_attention",
    "plan",
    "sparse",
    "variants",
    "varlen_attention",
]

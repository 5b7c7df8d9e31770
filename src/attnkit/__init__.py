"""Attention for inference in PyTorch."""

from .api import attention, explain, varlen_attention
from .options import Options
from .partial import merge
from .selection import Explanation, backends

__version__ = "0.1.0"
__all__ = ["Explanation", "Options", "attention", "backends", "explain", "merge", "varlen_attention"]

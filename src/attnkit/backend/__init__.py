"""The back ends, in the order in which `auto` tries them."""

from .base import Backend
from .hopper import Hopper
from .torch import Torch
from .triton import Triton

BACKENDS: dict[str, Backend] = {backend.name: backend for backend in (Hopper(), Triton(), Torch())}

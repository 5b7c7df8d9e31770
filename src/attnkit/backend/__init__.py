"""The back ends, in the order in which `auto` tries them."""

from .base import Backend
from .hopper import Hopper
from .outside.aiter import Aiter
from .outside.cudnn import Cudnn
from .outside.fa import FlashAttention
from .outside.fa3 import FlashAttention3
from .outside.fa4 import FlashAttention4
from .outside.flashinfer import FlashInfer
from .outside.hpu import Hpu
from .outside.sage import SAGES
from .outside.sparge import Sparge
from .outside.xformers import Xformers
from .torch import Torch
from .triton import Triton

_VENDORS = (FlashAttention4(), FlashAttention3(), FlashAttention(), Aiter(), Hpu())
_NAMED = (Cudnn(), FlashInfer(), Xformers(), *SAGES, Sparge())

BACKENDS: dict[str, Backend] = {backend.name: backend for backend in (Hopper(), *_VENDORS, Triton(), Torch(), *_NAMED)}

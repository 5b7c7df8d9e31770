"""What a device offers to the kernels. Triton is imported only when a GPU, or its interpreter, is used."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch


class Hardware(NamedTuple):
    vendor: str
    """Triton's name for it: "cuda" or "hip". "interpreter" runs the portable kernels on the CPU."""
    arch: int | str
    """90 for sm90, or AMD's name, such as "gfx942"."""
    processors: int
    shared_bytes: int
    """The most shared memory that one block may have."""
    warp: int = 32

    @property
    def has_fp8(self) -> bool:
        """Whether it multiplies float8_e4m3fn. AMD's gfx942 has another format."""
        return self.arch in ("", "gfx950") or (isinstance(self.arch, int) and self.arch >= 89)

    @property
    def branches(self) -> bool:
        """Whether a loop may branch around a product. AMD's compiler fails on that."""
        return self.vendor != "hip"

    @property
    def chains(self) -> bool:
        """Whether a kernel can start before the one ahead of it ends: see `kernels.chaining`."""
        return isinstance(self.arch, int) and self.arch >= 90


@functools.cache
def hardware(device: torch.device) -> Hardware | str:
    """The device as Triton sees it, or why Triton cannot run there."""
    try:
        import triton
    except ImportError as error:
        return f"Triton does not import ({error}); torch's CUDA and ROCm builds for Linux bring it"
    if device.type == "cpu" and triton.knobs.runtime.interpret:
        return Hardware("interpreter", "", 4, 1 << 20)
    if device.type != "cuda":
        return f"needs an NVIDIA or AMD GPU, and the tensors are on {device}"
    if triton.knobs.runtime.interpret:
        return "TRITON_INTERPRET is set, which is for CPU tensors"
    card: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        arch = card.gcnArchName.split(":")[0]
        return Hardware("hip", arch, card.multi_processor_count, card.shared_memory_per_block, card.warp_size)
    if card.major < 8:
        return f"needs compute capability 8.0 or later, and {card.name} has {card.major}.{card.minor}"
    return Hardware(
        "cuda", card.major * 10 + card.minor, card.multi_processor_count, card.shared_memory_per_block_optin
    )


def usable(device: torch.device) -> Hardware:
    target = hardware(device)
    if isinstance(target, str):
        raise RuntimeError(target)
    return target


def default_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")

"""Runs one copy of the consumer's code on several warpgroups.

Gluon gives each warpgroup that keeps its own pace its own code. More copies overflow the SM's instruction cache,
which then sets the speed of short sequences, and are slow to compile. So the kernel has one consumer, in threads
0-127, and producers in 128-255. More warpgroups are launched behind those, and its PTX tells each that it is the first.

That is sound while a consumer touches only shared memory that it picks by `consumer_index`. Triton's own
scratch memory would be common to all, so a consumer must not reduce or move data across its warps.
"""

from __future__ import annotations

import hashlib
import inspect
import re
import sys
import threading
from dataclasses import dataclass
from typing import Any

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource

from ..launch import compile_source
from .config import Config

FIRST_GROUP_BARRIER = gl.constexpr(4)
"""Triton takes named barriers 0 and 1."""

_HOOK_LOCK = threading.Lock()

_PROLOGUE = f"""
	.reg .b32 %thread, %consumer, %consumer_barrier;
	.reg .pred %replica;
	mov.u32 %thread, %tid.x;
	shr.u32 %consumer, %thread, 7;
	max.u32 %consumer, %consumer, 1;
	sub.u32 %consumer, %consumer, 1;
	add.u32 %consumer_barrier, %consumer, {FIRST_GROUP_BARRIER.value};
	setp.ge.u32 %replica, %thread, 256;
	@%replica and.b32 %thread, %thread, 127;
"""


@gluon.jit
def consumer_index() -> gl.tensor:
    """Which consumer this warpgroup is, from 0."""
    # The reduction changes no value. It moves it to a uniform register, and all that is derived from it too.
    barrier = gl.inline_asm_elementwise("redux.sync.min.u32 $0, %consumer_barrier, -1;", "=r", [], gl.int32, False, 1)
    return barrier - FIRST_GROUP_BARRIER


def _replicated(ptx: str, config: Config) -> str:
    def replace(pattern: str, by: Any) -> None:
        nonlocal ptx
        ptx, count = re.subn(pattern, by, ptx)
        if not count:
            raise RuntimeError(
                f"this Triton's PTX lacks {pattern!r}, so the Hopper kernel cannot be built: use backend='triton'"
            )

    consumer, producer = config.registers
    replace(r"%tid\.x", "%thread")
    replace(r"bar\.sync\s+0, 128;", "bar.sync %consumer_barrier, 128;")
    replace(r"(setmaxnreg\S+\s+)(\d+)", lambda m: f"{m[1]}{consumer if int(m[2]) > 128 else producer}")
    replace(r"\.reqntid 256\b([^{]*\{)", lambda m: f".reqntid {config.threads}{m[1]}{_PROLOGUE}")
    return ptx


class _Source(GluonASTSource):
    def hash(self) -> str:
        """Triton's disk cache must also depend on this file."""
        return hashlib.sha256((super().hash() + inspect.getsource(sys.modules[__name__])).encode()).hexdigest()


@dataclass(frozen=True)
class Replicating:
    """A compiler for `Launch`."""

    config: Config

    def __call__(self, source: tuple[Any, ...], target: Any, options: dict[str, Any]) -> Any:
        def hook(backend: Any = None, stages: Any = None, *_: Any) -> tuple[str, str]:
            if stages is not None and threading.get_ident() == thread:
                make_ptx = stages["ptx"]

                def make_replicated(module: Any, metadata: dict[str, Any]) -> str:
                    metadata["num_warps"] = self.config.threads // 32
                    return _replicated(make_ptx(module, metadata), self.config)

                stages["ptx"] = make_replicated
            return "", ""  # Triton 3.7 and later also call it with no arguments, for a part of their cache key.

        thread = threading.get_ident()
        registers = 65536 // self.config.threads // 8 * 8
        with _HOOK_LOCK, triton.knobs.runtime.scope():
            triton.knobs.runtime.add_stages_inspection_hook = hook
            return compile_source(_Source(*source), target, {**options, "num_warps": 4, "maxnreg": registers})

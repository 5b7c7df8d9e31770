"""Functions that are written out for one plan. On the host, a loop over a few tensors costs more than its body."""

from __future__ import annotations

import builtins
import functools
from collections.abc import Iterable
from types import CodeType, FunctionType
from typing import Any


def unrolled(parameters: Iterable[str], lines: Iterable[str], values: dict[str, Any]) -> FunctionType:
    """`values` are its globals. Sizes belong there, so that few texts are ever compiled."""
    text = "\n    ".join([f"def unrolled({', '.join(parameters)}):", *lines])
    # Python tunes a code object to one set of globals. C code that imports a module looks there for the built-ins.
    return FunctionType(_compiled(text).replace(), {**values, "__builtins__": builtins})


@functools.lru_cache(maxsize=1024)
def _compiled(text: str) -> CodeType:
    return compile(text, "<attnkit>", "exec").co_consts[0]


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]

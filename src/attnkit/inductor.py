"""Has Inductor's code call the operator `fixed` directly. The dispatcher would nearly double its host time.

This module loads Inductor, so it is imported only when a compiler has met the operator.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch._inductor.codegen.custom_extern_kernel_codegen import CUSTOM_EXTERN_KERNEL_CODEGEN, CustomCodegen


def _call(node: Any, write: Callable[[str], None]) -> None:
    write(f"{node.get_name()} = torch.ops.attnkit.fixed.direct({', '.join(node.codegen_args())})")


CUSTOM_EXTERN_KERNEL_CODEGEN["torch.ops.attnkit.fixed.default"] = CustomCodegen(python=_call)

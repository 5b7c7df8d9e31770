"""The options that every entry point shares."""

from typing import Literal, TypedDict

from torch import Tensor

from .sparsity import Blocks, Predicted
from .variant import Variant


class Options(TypedDict, total=False):
    """Keyword options of every entry point. None means the default."""

    scale: float | None
    """Multiplies q·k. The default is `dim ** -0.5`."""
    causal: bool
    """A query sees no key at a later position."""
    q_offset: int | Tensor | None
    """Position of query 0, for all sequences or for each. The default is `kv_len - q_len`."""
    window: tuple[int | None, int | None] | None
    """Inclusive distances to the left and right. None or -1 is unbounded."""
    softcap: float | None
    """Scores become `softcap * tanh(score / softcap)`. 0 turns it off."""
    sinks: Tensor | None
    """One logit for each query head, which joins the softmax's denominator."""
    bias: Tensor | None
    """Added to the scores. Broadcasts to `[B,H,Sq,Sk]`; packed and paged, to `[T,H,max_kv]`."""
    mask: Tensor | None
    """True is visible. Broadcasts as `bias` does."""
    variant: Variant | None
    """Hooks that change what is computed."""
    precision: Literal["exact", "int8", "fp8"] | None
    """The lowest that is allowed. Both take q·k in INT8; "int8" keeps P·V in 16 bits, and "fp8" takes it in FP8."""
    sparsity: Blocks | Predicted | None
    """Which blocks of scores to compute."""
    backend: str
    """`"auto"`, or a name from `attnkit.backends()`."""
    batch_invariant: bool
    """A sequence's bits do not depend on its batch mates."""
    return_lse: bool
    """Also return each row's log-sum-exp: float32, `[B,H,Sq]` or packed and paged `[H,T]`."""
    out: Tensor | None
    """Where to write the result."""

"""From a layer's tokens, whose heads are joined in one axis, to an entry point's arguments, and back."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from ..api import dense_arguments, packed_arguments
from ..packing import Packing
from ..problem import Result
from ..shortcuts import Arguments, Finish


class Sizes(NamedTuple):
    heads: int
    kv_heads: int
    dim: int
    v_dim: int

    def split(self, name: str, x: Any) -> Tensor:
        heads = self.kv_heads if name in ("k", "v") else self.heads
        dim = self.v_dim if name in ("v", "out") else self.dim
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a torch.Tensor; got {type(x).__name__}")
        *tokens, width = x.shape or (0,)
        if len(tokens) not in (1, 2) or width != heads * dim:
            wanted = f"[batch, seq, {heads} * {dim}], or packed [tokens, {heads} * {dim}]"
            raise ValueError(f"{name} must be {wanted}; got shape {list(x.shape)}")
        return x.view(*tokens, heads, dim)

    def packed(self, name: str, x: Any, packing: Packing | None) -> Any:
        """New keys or values. A cache whose value is the start of its key takes no v."""
        if x is None and name == "v":
            return None
        x = self.split(name, x)
        if x.shape[:-2] != ((packing.batch, packing.size) if packing else x.shape[:1]):
            raise ValueError(f"{name} must be laid out as the other new tokens are; got shape {list(x.shape[:-2])}")
        return packing.pack(x) if packing else x


def direct(given: Arguments, *numbers: int) -> tuple[Arguments, Finish]:
    """With no cache."""
    sizes, options = Sizes(*numbers), dict(given)
    q, k, v = (sizes.split(name, options.pop(name)) for name in "qkv")
    if "out" in options:
        options["out"] = sizes.split("out", options["out"])
    if q.ndim == 4:
        arguments = dense_arguments(q, k, v, options.pop("q_lens", None), options.pop("kv_lens", None), options)
    elif "cu_seqlens_q" in options and "cu_seqlens_k" in options:
        batch = [options.pop(name, None) for name in ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")]
        arguments = packed_arguments(q, k, v, batch, options)
    else:
        raise ValueError("packed input needs cu_seqlens_q, and cu_seqlens_k if its keys are other tokens")
    return arguments, lambda out, lse: (out.flatten(-2), lse)


def paged(given: Arguments, *numbers: int) -> tuple[Arguments, Finish]:
    """`given` is a paged call's, but for the shapes of its tokens. It may have `q_lens`, `new_k` and `new_v`,
    and `even` says that `cu_seqlens_q` only spans the rows of a dense batch."""
    sizes, arguments = Sizes(*numbers), dict(given)
    q, q_lens, kv_shape = sizes.split("q", given["q"]), arguments.pop("q_lens"), given["v"].shape[2:]
    if kv_shape != (sizes.kv_heads, sizes.v_dim):
        wanted = f"{sizes.kv_heads} KV heads, with a v_dim of {sizes.v_dim}"
        raise ValueError(f"the cache must have {wanted}; got {kv_shape[0]} and {kv_shape[1]}")
    if q.ndim == 3 and q_lens is not None:
        raise ValueError("q_lens is for a padded batch, [batch, seq, heads * dim]: packed input has cu_seqlens_q")
    packing = _pack(arguments, q, q_lens) if q.ndim == 4 else None
    arguments["q"] = q = packing.pack(q) if packing else q
    if "new_k" in given:
        arguments.update({f"new_{name}": sizes.packed(name, given[f"new_{name}"], packing) for name in "kv"})
        if len(arguments["new_k"]) != len(q):
            raise ValueError(f"k and v must be q's own {len(q)} tokens; got {len(arguments['new_k'])}")
    if (target := given.get("out")) is not None:
        arguments["out"] = sizes.split("out", target)
    if target is not None and packing is not None:
        del arguments["out"]
        shape = (packing.batch, packing.size, sizes.heads * sizes.v_dim)
        if (target.shape, target.dtype, target.device) != (shape, q.dtype, q.device):
            got = f"{list(target.shape)} of {target.dtype} on {target.device}"
            raise ValueError(f"out must have shape {list(shape)}, and q's dtype and device; got {got}")

    def finish(out: Tensor, lse: Tensor | None) -> Result:
        if packing is None:
            return out.flatten(-2), lse
        out = packing.unpack(out.flatten(-2))
        return out if target is None else target.copy_(out), None if lse is None else packing.unpack_lse(lse)

    return arguments, finish


def _pack(arguments: Arguments, q: Tensor, q_lens: Tensor | None) -> Packing:
    """Changes the arguments of a padded batch that have an axis of queries."""
    even = arguments.pop("even", False)
    if arguments["cu_seqlens_q"] is not None and not even:
        raise ValueError("cu_seqlens_q is for packed input, [tokens, heads * dim]: a padded batch has q_lens")
    packing = Packing(q, q_lens)
    arguments["cu_seqlens_q"] = arguments["cu_seqlens_q"] if even else packing.offsets
    for name in ("bias", "mask"):
        if arguments.get(name) is not None:
            arguments[name] = packing.pack_pairs(name, arguments[name])
    if isinstance(tree := arguments["draft_mask"], Tensor) and tree.ndim == 3:
        tokens = packing.batch * packing.size
        arguments["draft_mask"] = packing.pack_pairs("draft_mask", tree[:, None])[:, 0].expand(tokens, -1)
    return packing

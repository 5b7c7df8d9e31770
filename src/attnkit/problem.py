"""One call, described without its data: all that selection and planning may look at."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor

from .hooks.analysis import relative_part
from .hooks.graph import POSITIONS, Node
from .hooks.lowering import Hooks
from .hooks.placing import Part

Tensors = dict[str, Tensor]
"""A call's tensors, by argument name."""

Result = tuple[Tensor, Tensor | None]
"""The output, and the LSE if it was asked for."""

FAR = 1 << 61
"""An unbounded distance, which still adds to an offset within int64."""

ALIGNED_KEYS = 16

TILE = 128
"""The keys that share 8-bit scales, and the side of the sparse blocks that kernels take most quickly."""

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


class Spec(NamedTuple):
    """A tensor without its data. `aligned` says that its address is a multiple of 16 bytes."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    aligned: bool

    @classmethod
    def of(cls, x: Tensor) -> Spec:
        return cls(tuple(x.shape), x.stride(), x.dtype, x.device, not x.data_ptr() & 15)

    @classmethod
    def new(cls, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Spec:
        """A tensor that `torch.empty` will make."""
        return cls(shape, tuple(math.prod(shape[i + 1 :]) for i in range(len(shape))), dtype, device, True)

    def arranged(self, *axes: int | None) -> Spec:
        """The view with these axes, None being a new one. An axis of size 1 gets stride 0, so it broadcasts."""
        shape = tuple(1 if axis is None else self.shape[axis] for axis in axes)
        strides = tuple(0 if axis is None or self.shape[axis] == 1 else self.strides[axis] for axis in axes)
        return Spec(shape, strides, self.dtype, self.device, self.aligned)

    def as_tokens(self) -> Spec:
        """Dense or packed q, k, v or output as [batch, token, head, dim]."""
        return self.arranged(0 if len(self.shape) == 4 else None, -3, -2, -1)

    def as_rows(self) -> Spec:
        """A dense or packed LSE as [batch, token, head, 1]."""
        return self.arranged(0 if len(self.shape) == 3 else None, -1, -2, None)

    @property
    def flat(self) -> bool:
        """Whether the first two axes can be viewed as one."""
        return min(self.shape[:2]) == 1 or self.strides[0] == self.shape[1] * self.strides[1]

    @property
    def vectorized(self) -> bool:
        """Whether each row of the last axis is contiguous and starts on 16 bytes."""
        whole = math.gcd(*self.strides[:-1]) * self.dtype.itemsize % 16 == 0
        return self.aligned and whole and (self.strides[-1] == 1 or self.shape[-1] == 1)


class Addressed:
    """A run that reads nothing of a tensor but its address: shapes and strides are its plan's."""

    reads: tuple[str, ...] = ()
    """The tensors that it does not allocate."""
    at: Callable[..., Tensors] | None = None
    """On a GPU, runs it on their addresses, and returns what it has allocated."""

    def __call__(self, tensors: Tensors) -> Result:
        raise NotImplementedError

    def after(self, other: Addressed) -> Addressed:
        """One run that does both. Like `renamed`, it needs runs that are `joinable`."""
        raise NotImplementedError

    def renamed(self, names: dict[str, str]) -> Addressed:
        """The same run on tensors with those new names."""
        raise NotImplementedError

    def returning(self, out: Spec) -> Addressed:
        """The same run, which allocates the same bytes for its output in that shape."""
        raise NotImplementedError


def joinable(run: object) -> TypeGuard[Addressed]:
    """Whether it is nothing but kernels on a GPU."""
    return isinstance(run, Addressed) and run.at is not None


def starts(part: Spec, whole: Spec) -> bool:
    """Whether `part` is `whole[..., :n]`, given that their addresses are the same."""
    return (
        part.shape[3] <= whole.shape[3]
        and part.as_tokens().strides[:3] == whole.as_tokens().strides[:3]
        and part.strides[3] == whole.strides[3]
    )


class Prediction(NamedTuple):
    """The settings of `sparse.Predicted`, as numbers."""

    by_mass: bool
    amount: float
    """Unless the tensor `share or mass` gives one for each head."""
    similarity: float
    keep_from: int
    keep_to: int
    stand_in: bool
    negligible: float
    always: bool


@dataclass(frozen=True)
class Problem:
    """A checked call.

    q, k, v, out, lse, bias and mask are described as [batch, token, head, item], whatever their layout
    was. A packed call has a batch of one. The item of a bias or mask is a key within its sequence.
    A paged call is packed too, but its k and v are [page, token, head, item].
    """

    specs: dict[str, Spec]
    """Each tensor that came, by argument name, with `out` always and `lse` if it is returned."""
    outputs: dict[str, Spec]
    """Those of `out` and `lse` that the call must allocate, in the layout that it returns."""
    sequences: int
    scale: float
    softcap: float | None
    left: int
    """How far before its position a query sees."""
    right: int
    """How far past it: 0 when causal."""
    q_offset: int | None
    """None for the default, and when a tensor gives the offsets."""
    backend: Any
    """A name, or a back end that holds a processor."""
    invariant: bool
    """Whether a sequence's bits must not depend on its batch mates."""
    latent: bool
    """Whether a cache's V is the start of its K, in the same memory."""
    hooks: Hooks
    """The variant's. Its band is in `left` and `right`, and the tensors that it reads are in `specs`.

    Its mask includes the tensor `blocks`, if there is one.
    """
    allowed: str = "exact"
    """The lowest precision that the caller allows."""
    strict: bool = False
    """Whether the caller said so. Otherwise naming a lossy back end is leave enough."""
    longest: int | None = None
    """From `max_seqlen_q`, which may be wrong."""
    precision: str = "exact"
    """The one that the back end uses."""
    block_size: tuple[int, int] | None = None
    prediction: Prediction | None = None
    """If `blocks` is yet to be made."""
    notes: tuple[str, ...] = ()
    """Why it runs more densely than the caller allows."""
    part: Part | None = None
    """If it is one rank's step in a larger call."""

    @property
    def q(self) -> Spec:
        return self.specs["q"]

    @property
    def k(self) -> Spec:
        return self.specs["k"]

    @property
    def v(self) -> Spec:
        return self.specs["v"]

    @property
    def packed(self) -> bool:
        return "cu_seqlens_q" in self.specs or self.paged

    @property
    def paged(self) -> bool:
        return "page_table" in self.specs

    @property
    def drafts(self) -> int:
        """The most new tokens of a request that `draft_mask` covers."""
        return self.specs["draft_mask"].shape[1] if "draft_mask" in self.specs else 0

    @property
    def group(self) -> int:
        """Query heads for each KV head."""
        return self.q.shape[2] // self.k.shape[2]

    @property
    def empty(self) -> bool:
        """Whether there is no score to compute."""
        return 0 in self.q.shape or 0 in self.k.shape or self.key_size == 0

    @property
    def pads_keys(self) -> bool:
        """Whether the mask is a key-padding mask: one that all heads and queries of a sequence share."""
        return not self.packed and "mask" in self.specs and self.specs["mask"].strides[1:3] == (0, 0)

    @property
    def pairwise(self) -> dict[str, Spec]:
        """The bias and the mask, unless that only pads keys."""
        names = ("bias",) if self.pads_keys else ("bias", "mask")
        return {name: self.specs[name] for name in names if name in self.specs}

    @property
    def pairwise_vectorized(self) -> bool:
        """Whether there is one, and the rows of each are contiguous and start on 16 bytes. Batch mates set that."""
        vectorized = [x.vectorized and x.shape[3] > 1 for x in self.pairwise.values()]
        return bool(vectorized) and all(vectorized) and not self.invariant

    @property
    def pairwise_aligned(self) -> bool:
        """Whether each can also be read ALIGNED_KEYS keys at a time to its end."""
        return self.pairwise_vectorized and not any(x.shape[3] % ALIGNED_KEYS for x in self.pairwise.values())

    @property
    def ragged(self) -> bool:
        """Whether a tensor gives the sequences' lengths."""
        return bool(self.specs.keys() & {"cu_seqlens_q", "q_lens", "kv_lens"})

    @property
    def has_lengths(self) -> bool:
        """Whether a tensor gives lengths or offsets."""
        return self.ragged or "q_offset" in self.specs

    @property
    def uniform(self) -> bool:
        """Whether the shapes alone say where every sequence's tokens are."""
        return not (self.has_lengths or self.pads_keys)

    @property
    def key_size(self) -> int:
        """The keys that k, or a row of the page table, has room for."""
        return self.k.shape[1] * (self.specs["page_table"].shape[1] if self.paged else 1)

    @property
    def key_capacity(self) -> int:
        """The most keys that a sequence may have: all that k, the bias, the mask and a variant's tables hold."""
        widths = (self.specs[name].shape[3] for name in ("bias", "mask") if name in self.specs)
        return min(self.key_size, self.hooks.limits.get("kv", FAR), *(width for width in widths if width != 1))

    @property
    def transformed(self) -> dict[str, Spec]:
        """The copies of q and k that their hooks make first. Paged keys go through theirs as they are read."""
        roots = {"q": self.hooks.query, "k": None if self.paged else self.hooks.key}
        given = {name: self.specs[name] for name, root in roots.items() if root is not None}
        return {name: Spec.new(x.shape[self.packed :], x.dtype, x.device) for name, x in given.items()}

    @property
    def relative(self) -> Node | None:
        """The part of the score hook that a table of distances can hold, if the shapes bound that table well."""
        part = self.hooks.score and relative_part(self.hooks.score)
        if part is None or "q_offset" in self.specs:
            return None
        return None if "b" in part.uses and (self.packed or self.key_size < 256) else part

    @property
    def banded(self) -> bool:
        return min(self.left, self.right) < FAR

    @property
    def negligible(self) -> float:
        return self.prediction.negligible if self.prediction else self.part.negligible if self.part else 0.0

    @property
    def keys_seen(self) -> float:
        """By a query. Roughly, from the mean lengths and the band."""
        q_len, kv_len = self.mean_lengths
        return min(kv_len - (self.right < FAR) * min(q_len, kv_len) / 2, self.left + self.right + 1)

    @property
    def scores(self) -> float:
        return math.prod(self.q.shape[:3]) * self.keys_seen

    @property
    def flops(self) -> float:
        return 2 * self.scores * (self.q.shape[3] + self.v.shape[3])

    @property
    def tiled_blocks(self) -> bool:
        """Whether sparse blocks are all that the mask hook has, and line up with tiles."""
        alone = self.block_size is not None and self.hooks.mask is self.hooks.blocks
        return alone and all(side % TILE == 0 or side in (16, 32, 64) for side in self.block_size or ())

    @property
    def whole_tiles(self) -> bool:
        """Whether key tiles must lie at multiples of their size, as 8-bit copies and sparse blocks do."""
        return self.precision != "exact" or self.tiled_blocks

    @property
    def position_limit(self) -> int | None:
        """Queries must lie in [-limit, limit), if hooks see their positions."""
        return min(self.hooks.limits.get("q", FAR), POSITIONS) if self.hooks.placed else None

    @property
    def mean_lengths(self) -> tuple[float, float]:
        """Queries and keys of an average sequence, as far as the shapes tell."""
        count = max(self.sequences, 1) if self.packed else 1
        return self.q.shape[1] / count, self.k.shape[1] / count

    def offset(self, q_len: int, kv_len: int) -> int:
        """The position of query 0, unless a tensor gives it."""
        return kv_len - q_len if self.q_offset is None else self.q_offset

    def band(self, q_len: int, kv_len: int, offset: int | None = None) -> tuple[int, int]:
        """(low, high) such that query i sees keys [i + low, i + high), clamped to what matters."""
        offset = self.offset(q_len, kv_len) if offset is None else offset
        return min(max(offset - self.left, -q_len), kv_len), min(max(offset + self.right + 1, -q_len), kv_len)

    def view(self, tensors: Tensors, name: str) -> Tensor:
        """That tensor in the shape that `specs` gives it."""
        spec = self.specs[name]
        return tensors[name].as_strided(spec.shape, spec.strides)

    def allocate(self, tensors: Tensors) -> Result:
        """Add the outputs that the caller did not bring to `tensors`, and return them."""
        for name, spec in self.outputs.items():
            tensors[name] = tensors["q"].new_empty(spec.shape, dtype=spec.dtype)
        return tensors["out"], tensors.get("lse")

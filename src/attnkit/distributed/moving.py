"""Takes `[batch, tokens, heads, dim]` tensors from the shares that the ranks have to those that they want.

A piece travels with its tokens first. One side of Ulysses' exchange then needs no copy, and the other only one.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import Tensor

from .shares import Share, Shares, consecutive, moved, overlap
from .team import Team, as_bytes


class Piece(NamedTuple):
    """Its tokens and heads count within a tensor."""

    rank: int
    tokens: range
    heads: range

    def of(self, x: Tensor) -> Tensor:
        return x[:, self.tokens.start : self.tokens.stop, self.heads.start : self.heads.stop]


class End(NamedTuple):
    """The pieces that one tensor sends, or receives, in the order in which they travel."""

    pieces: tuple[Piece, ...]
    by_tokens: bool
    """Whether they cut the whole tensor along its tokens."""
    by_heads: bool
    """Or evenly along its heads."""

    def whole(self, x: Tensor) -> Tensor | None:
        """A view whose elements are in that order."""
        if self.by_tokens:
            return x.transpose(0, 1)
        return x.unflatten(2, (len(self.pieces), -1)).permute(2, 1, 0, 3, 4) if self.by_heads else None

    def views(self, x: Tensor, flat: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each piece in the tensor, and in the buffer."""
        whole = self.whole(x)
        parts = [piece.of(x).transpose(0, 1) for piece in self.pieces] if whole is None else [whole]
        for part, place in zip(parts, flat.split_with_sizes([part.numel() for part in parts]), strict=True):
            yield part, place.view(part.shape)

    def counts(self, each: int) -> dict[int, int]:
        """For each rank, if a token's head counts that much."""
        by_rank = itertools.groupby(self.pieces, lambda piece: piece.rank)
        return {rank: each * sum(len(x.tokens) * len(x.heads) for x in pieces) for rank, pieces in by_rank}


def _between(have: Shares, want: Shares, source: int, target: int) -> Iterator[tuple[Piece, Piece]]:
    """What goes from one rank to another, as each of the two sees it. No rank is sent a span that it has."""
    giver, taker, its_own = have[source], want[target], have[target]
    heads = overlap(giver.heads, taker.heads)
    for (given, here), (taken, there) in itertools.product(giver.placed(), taker.placed()):
        needless = source != target and giver.heads == its_own.heads and given in its_own.spans
        if heads and (tokens := overlap(given, taken)) and not needless:
            yield (
                Piece(target, moved(tokens, here.start - given.start), moved(heads, -giver.heads.start)),
                Piece(source, moved(tokens, there.start - taken.start), moved(heads, -taker.heads.start)),
            )


def _end(pieces: Iterator[Piece], share: Share) -> End:
    found: list[Piece] = []
    for piece in pieces:
        if found and (found[-1].rank, found[-1].tokens.stop) == (piece.rank, piece.tokens.start):
            piece = piece._replace(tokens=range(found.pop().tokens.start, piece.tokens.stop))
        found.append(piece)

    tokens, heads = [piece.tokens for piece in found], [piece.heads for piece in found]
    by_tokens = _cuts(tokens, share.tokens) and {*map(len, heads)} == {len(share.heads)}
    by_heads = _cuts(heads, len(share.heads)) and {*map(len, tokens)} == {share.tokens} and len({*map(len, heads)}) == 1
    return End(tuple(found), by_tokens, by_heads)


def _cuts(spans: list[range], size: int) -> bool:
    return sum(map(len, spans)) == size and spans == consecutive(map(len, spans))


class Move:
    def __init__(self, rank: int, have: Shares, want: Shares) -> None:
        ranks, self._wanted = range(len(have)), want[rank]
        self._sent = _end((x for other in ranks for x, _ in _between(have, want, rank, other)), have[rank])
        self._received = _end((x for other in ranks for _, x in _between(have, want, other, rank)), want[rank])
        crossing = (piece for pair in itertools.permutations(ranks, 2) for piece in _between(have, want, *pair))
        self._stays = have == want or not any(crossing)

    def start(self, team: Team, x: Tensor) -> Callable[[], Tensor]:
        """Gives what waits for the result, which may have any strides."""
        size, _, _, dim = x.shape
        shape = size, self._wanted.tokens, len(self._wanted.heads), dim
        if self._stays:
            # All that a rank can drop are tokens at one end.
            return lambda: self._sent.pieces[0].of(x) if self._sent.pieces else x.new_empty(shape)
        sent, received = (end.counts(size * dim * x.itemsize) for end in (self._sent, self._received))
        if (data := self._sent.whole(x)) is None:
            data = x.new_empty(sum(sent.values()) // x.itemsize)
            for piece, place in self._sent.views(x, data):
                place.copy_(piece)
        arrival, like = team.exchange(as_bytes(data), sent, received), x.new_empty(0)

        def finish() -> Tensor:
            flat = arrival().view(like.dtype)
            if self._received.by_tokens:
                return flat.view(shape[1], size, *shape[2:]).transpose(0, 1)
            result = like.new_empty(shape)
            for piece, place in self._received.views(result, flat):
                piece.copy_(place)
            return result

        return finish


move = functools.lru_cache(maxsize=256)(Move)

"""A step's bias and masks, in the layout of its scores. Consumers read them before they wait for the scores."""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..scores import pairwise
from .arguments import Team
from .pipeline import slot, wait_full
from .tiles import accumulator, lane_index
from .work import Work, tile_words


@gluon.jit
def bias_and_mask(
    team: Team, work: Work, rows: gl.tensor, key: gl.tensor, n: gl.tensor, config: gl.constexpr
) -> gl.tuple:
    """Where there is none, something that `score` does not look at."""
    SCORES: gl.constexpr = accumulator(config.keys)
    if config.staged_bytes:
        ring = team.rings.staged
        wait_full(ring, n)
        tiles = [part.index(slot(ring, n) * config.warpgroups + team.group).load(SCORES) for part in ring.parts]
        return tiles[0], tiles[len(tiles) - 1]
    else:
        how, tokens = team.call.scoring, work.seq.q_start + rows[:, None]
        keys = key + gl.arange(0, config.keys, gl.SliceLayout(0, SCORES))[None, :]
        real = (rows[:, None] < work.seq.q_len) & (keys < work.seq.end)
        bias = pairwise(how.bias, work.batch, tokens, work.head, keys, real)
        return bias, pairwise(how.mask, work.batch, tokens, work.head, keys, real)


@gluon.jit
def unpadded(team: Team, work: Work, step: gl.tensor, like: gl.tensor, KEYS: gl.constexpr) -> gl.tensor:
    """For each lane, a word with a bit for each key that the key-padding mask leaves."""
    if team.call.batch.key_bits is None:
        return -1
    else:
        word = gl.load(tile_words(team.call.batch, work, step, KEYS) + lane_index(like), work.seq.holes != 0, -1)
        return gl.broadcast(word, like)[0]

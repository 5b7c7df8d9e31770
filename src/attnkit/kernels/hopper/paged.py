"""Which parts of a paged step the Gluon kernels take. The portable ones are as fast for the rest."""

from __future__ import annotations

from dataclasses import replace

from triton.experimental.gluon._runtime import GluonASTSource

from ...hardware import Hardware
from ...problem import FP8, Problem
from ..launch import Compiling
from ..paged.config import tiles
from ..paged.kernel import Engines, Kernel, Long
from .config import MAX_DIM, configure, lists_too_large, unreachable
from .kernel import program
from .latent import KEYS, LATENT, REST, ROWS, latent_attention

LEAST_BOX = 16
"""Keys of one copy. With fewer, issuing the copies takes longer than the arithmetic."""


def engines(problem: Problem, target: Hardware) -> Engines:
    dim, v_dim = problem.q.shape[3], problem.v.shape[3]
    if unreachable(problem.q) or unreachable(problem.specs["out"]):
        return Engines()
    readable = problem.k.dtype not in FP8 and not (unreachable(problem.k) or unreachable(problem.v))
    readable &= problem.hooks.key is None
    if (
        readable
        and problem.latent
        and not problem.hooks.scoring
        and v_dim == LATENT.value
        and dim <= LATENT.value + REST.value
    ):
        tile = replace(tiles(problem, target)[0], rows=ROWS.value, keys=KEYS.value, warps=4, resident=1, registers=168)
        tall = Kernel(tile, latent_attention, Compiling(GluonASTSource))
        return Engines(narrow=tall, wide=tall)
    staged = not readable or problem.k.shape[1] % LEAST_BOX != 0
    if max(dim, v_dim) > MAX_DIM or lists_too_large(problem):
        return Engines()
    return Engines(Long(configure(problem).rows, staged, program))

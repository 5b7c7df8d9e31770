"""Which parts of a paged step the Gluon kernels take. The portable ones are as fast for the rest."""

from __future__ import annotations

from dataclasses import replace

from triton.experimental.gluon._runtime import GluonASTSource

from ...hardware import Hardware
from ...problem import FP8, Problem
from ..launch import Compiling
from ..paged.config import tiles
from ..paged.kernel import Engines, Long
from .config import MAX_DIM, configure, unreachable
from .kernel import program
from .latent import KEYS, LATENT, REGISTERS, REST, ROWS, latent_attention

LEAST_BOX = 8
"""Keys of one copy. With fewer, issuing the copies takes longer than the arithmetic."""


def engines(problem: Problem, target: Hardware) -> Engines:
    dim, v_dim = problem.q.shape[3], problem.v.shape[3]
    if problem.k.dtype in FP8 or any(unreachable(problem.specs[name]) for name in ("q", "k", "v", "out")):
        return Engines()
    if problem.latent and v_dim == LATENT.value and dim <= LATENT.value + REST.value:
        tile = replace(tiles(problem, target)[0], rows=ROWS.value, keys=KEYS.value, warps=4, resident=1, registers=REGISTERS.value)
        return Engines(tile=tile, kernel=latent_attention, compiler=Compiling(GluonASTSource))
    if max(dim, v_dim) > MAX_DIM or problem.k.shape[1] % LEAST_BOX:
        return Engines()
    return Engines(Long(configure(problem).rows, program))

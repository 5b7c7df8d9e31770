"""Every kernel compiles for its targets, and fits them. No GPU is needed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
TESTS = Path(__file__).parent
OTHER_TRITONS = sorted((TESTS.parent / ".venv" / "tritons").glob("*"))
"""`make test` puts the oldest and the newest supported release here."""


def compiled(family, card, triton=None, half=""):
    path = [triton, TESTS.parent / "src", os.environ.get("PYTHONPATH")]
    env = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(str(x) for x in path if x)}
    done = subprocess.run(
        [sys.executable, TESTS / "compile_kernels.py", family, card, half], env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    assert len(kernels) >= 2
    assert all(kernel["spare_shared"] >= 0 for kernel in kernels), kernels
    return kernels


@pytest.mark.parametrize(
    ("card", "half"), [("sm89", ""), ("gfx942", ""), ("sm80", "0"), ("sm90", "1"), ("sm100", "1"), ("sm120", "0")]
)
@pytest.mark.parametrize("family", ["portable", "paged"])
def test_portable_kernels_fit_each_card(family, card, half):
    """Those with the least shared memory get every problem."""
    compiled(family, card, half=half)


@pytest.mark.parametrize(("card", "half"), [("sm89", "0"), ("gfx942", "1")])
def test_the_kernels_around_outside_libraries(card, half):
    compiled("mending", card, OTHER_TRITONS[int(half)] if OTHER_TRITONS else None, half)


@pytest.mark.parametrize("triton", OTHER_TRITONS, ids=lambda path: path.name)
def test_portable_kernels_on_other_releases(triton):
    compiled("portable", "sm90", triton, half="0")


@pytest.mark.parametrize("triton", OTHER_TRITONS or [None], ids=lambda path: path.name if path else "installed")
def test_hopper_kernel(triton):
    for kernel in compiled("hopper", "sm90", triton) + compiled("hopper paged", "sm90", triton):
        # ptxas follows every product with a wait when it cannot prove them safe to overlap, which halves the speed.
        assert kernel["waits"] <= 6, kernel
        # Triton puts the smallest allocations last. A barrier further down shares its memory with something else.
        assert kernel["shared"] - kernel["lowest_barrier"] <= 640, kernel
        assert kernel["spills"] <= 20, kernel
        assert kernel["fixed_barriers"] == ["0x1"] or kernel["kernel"] == "latent_attention", kernel

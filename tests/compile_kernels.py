"""Compiles kernels for a card that is not here, and prints what each takes as JSON lines.

A program of its own, because the interpreter's flag breaks compilation: python compile_kernels.py KERNEL CARD
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton

from attnkit.checks import describe
from attnkit.hardware import Hardware
from attnkit.problem import Spec

CARDS = {
    "sm80": Hardware("cuda", 80, 108, 163 << 10),
    "sm89": Hardware("cuda", 89, 128, 99 << 10),
    "sm90": Hardware("cuda", 90, 132, 227 << 10),
    "sm100": Hardware("cuda", 100, 148, 227 << 10),
    "sm120": Hardware("cuda", 120, 170, 99 << 10),
    "gfx942": Hardware("hip", "gfx942", 304, 64 << 10, 64),
}
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def spec(*shape, dtype=BF16):
    return Spec.new(shape, dtype, torch.device("cpu"))


def problem(dim, v_dim=None, dtype=BF16, q_len=2048, packed=False, **options):
    batch = () if packed else (2,)
    if packed:
        options |= dict.fromkeys(["cu_seqlens_q", "cu_seqlens_k"], spec(33, dtype=torch.int32))
    shapes = {"q": (q_len, 8, dim), "k": (2048, 2, dim), "v": (2048, 2, v_dim or dim)}
    return describe({name: spec(*batch, *shape, dtype=dtype) for name, shape in shapes.items()} | options)


KEY_MASK = {"mask": spec(2, 1, 1, 2048, dtype=torch.bool), "kv_lens": spec(2, dtype=torch.int64)}
EVERYTHING = {
    "bias": spec(1, 8, 2048, 2048),
    "mask": spec(2048, 2048, dtype=torch.bool),
    "softcap": 30.0,
    "sinks": spec(8),
    "return_lse": True,
}
PROBLEMS = {
    "portable": {
        "prefill": problem(128, causal=True),
        "decode with a key mask": problem(96, dtype=FP16, q_len=1, **KEY_MASK),
        "packed": problem(64, packed=True),
        "everything": problem(128, **EVERYTHING),
        "256": problem(256),
        "256 float32": problem(256, dtype=FP32),
        "512": problem(512),
        "576/512 float32": problem(576, 512, FP32),
    },
    "hopper": {
        "64": problem(64),
        "64 causal": problem(64, causal=True),
        "96": problem(96),
        "128": problem(128),
        "128 float16": problem(128, dtype=FP16),
        "192/128 packed": problem(192, 128, packed=True),
        "256": problem(256),
        "unaligned bias": problem(64, bias=spec(2048, 2048)._replace(aligned=False)),
        "key mask": problem(96, **KEY_MASK),
        "everything": problem(128, **EVERYTHING),
    },
}


def machine_code(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        sass = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-sass", file.name], text=True)
    return {
        "waits": sass.count("WARPGROUP.DEPBAR"),
        "lowest_barrier": min(int(at, 16) for at in re.findall(r"SYNCS\.EXCH.*\+(0x\w+)\]", sass)),
        "shared": kernel.metadata.shared,
        "spills": sass.count(" STL"),
        # Every consumer runs the same code, so each barrier must be one that the warpgroup picks for itself.
        "fixed_barriers": sorted(set(re.findall(r"BAR\.\S+ (0x\w+)", sass))),
    }


def main(family, card):
    if family == "hopper":
        from attnkit.kernels.hopper.kernel import program
    else:
        from attnkit.kernels.portable.kernel import program
        from attnkit.kernels.portable.merge import merging_pairs

        assert merging_pairs((spec(2, 9, 4, 72), spec(2, 4, 9, dtype=FP32)) * 3, BF16, CARDS[card]).launches[0].fits()
    for name, each in PROBLEMS[family].items():
        built = program(each, CARDS[card])
        kernels = [launch.compiled for launch in built.launches + built.spares]
        shared = max(kernel.metadata.shared for kernel in kernels)
        report = machine_code(kernels[-1]) if family == "hopper" else {}
        print(json.dumps({"name": name, "spare_shared": CARDS[card].shared_bytes - shared, **report}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

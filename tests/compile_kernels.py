"""Compiles kernels for a card that is not here, and prints what each takes as JSON lines.

A program of its own, because the interpreter's flag breaks compilation: python compile_kernels.py KERNEL CARD [HALF]
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace

import torch
import triton
from triton.runtime.jit import JITCallable

from attnkit import Variant, sparse, variants
from attnkit.backend.passes import between, with_lse
from attnkit.backend.prediction import pools, settled
from attnkit.checks import describe
from attnkit.hardware import Hardware
from attnkit.hooks.tape import table_name
from attnkit.kernels.hooks import vectors
from attnkit.kernels.launch import _PARSING
from attnkit.kernels.portable.pooling import pooling
from attnkit.problem import Spec
from attnkit.variant import recorded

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
    made = describe({name: spec(*batch, *shape, dtype=dtype) for name, shape in shapes.items()} | options)
    return replace(settled(made), precision=made.allowed)


def hooked(variant, dim=128):
    tape, tables = recorded(variant, *torch.empty(2, dim))
    return {"variant": tape, **{table_name(number): Spec.of(x) for number, x in enumerate(tables)}}


T5, ALIBI = variants.t5_bias(torch.ones(32, 8)), variants.alibi(torch.ones(8))
DOCUMENTS, ROPE = variants.documents(torch.ones(32768, dtype=torch.int64)), variants.rope(torch.ones(64))
ENDING = Variant(state=lambda m, d, *_: (m, d + torch.exp(-m)), output=lambda o, *_: o / o.norm())
PREDICTED = {"sparse": sparse.Predicted(negligible=1e-4, always=True).arguments["sparse"]}
BLOCKS = {"sparse": (128, 128), "blocks": spec(8, 16, 16, dtype=torch.bool)}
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
        "int8, packed": problem(96, packed=True, precision="int8"),
        "fp8, predicted": problem(128, precision="fp8", **PREDICTED),
        "every hook": problem(128, **hooked(T5 & DOCUMENTS & ROPE & ENDING)),
    },
    "hopper": {
        "64": problem(64),
        "64 causal": problem(64, causal=True),
        "96": problem(96),
        "128": problem(128),
        "128 float16": problem(128, dtype=FP16),
        "192/128 packed": problem(192, 128, packed=True),
        "256": problem(256),
        "padded": problem(96, q_lens=spec(2, dtype=torch.int32), sinks=spec(8), return_lse=True),
        "unaligned bias": problem(64, bias=spec(2048, 2048)._replace(aligned=False)),
        "key mask": problem(96, **KEY_MASK),
        "int8": problem(128, precision="int8"),
        "fp8": problem(128, precision="fp8"),
        "fp8 predicted": problem(128, precision="fp8", **PREDICTED),
        "fp8 blocks": problem(64, precision="fp8", **BLOCKS),
        "t5": problem(64, **hooked(T5)),
        "alibi": problem(128, causal=True, **hooked(ALIBI)),
        "sigmoid over documents": problem(128, **hooked(variants.sigmoid(-7.0) & DOCUMENTS)),
        "everything": problem(128, **EVERYTHING),
    },
}


def paged(dim, v_dim=None, heads=8, tokens=None, page_size=16, dtype=BF16, cache=None, latent=False, **options):
    """40 requests, with a table wide enough that prefixes are sought."""
    k = spec(999, page_size, 1 if latent else 2, dim, dtype=cache or dtype)
    v = k._replace(shape=(*k.shape[:3], v_dim)) if latent else spec(*k.shape[:3], v_dim or dim, dtype=k.dtype)
    tables = {"page_table": spec(40, 32768 // page_size, dtype=torch.int32), "kv_lens": spec(40, dtype=torch.int32)}
    if tokens:
        tables["cu_seqlens_q"] = spec(41, dtype=torch.int32)
    if cache:
        tables |= dict.fromkeys(["k_scale", "v_scale"], spec(2, dtype=FP32))
    return describe(
        {"q": spec(tokens or 40, heads, dim, dtype=dtype), "k": k, "v": v, "aliased": latent, **tables, **options}
    )


PROBLEMS["paged"] = {
    "mixed": paged(128, tokens=2048, draft_mask=spec(2048, 4, dtype=torch.bool), sinks=spec(8), return_lse=True),
    "fp8": paged(128, cache=torch.float8_e4m3fn, batch_invariant=True, window=(99, 0), sinks=spec(8)),
    "mla": paged(576, 512, heads=16, latent=True),
    "256 float32": paged(256, dtype=FP32, page_size=1),
    "hooks": paged(128, **hooked(T5 & variants.sliding_window(99, 4) & ROPE)),
}
PROBLEMS["hopper paged"] = {
    "pages of 16": paged(128, tokens=2048, causal=True),
    "96, with a bias": paged(96, tokens=2048, page_size=256, bias=spec(2048, 8, 32768)),
    "fp8": paged(128, tokens=2048, cache=torch.float8_e5m2),
    "mla": paged(576, 512, heads=128, latent=True),
}


def machine_code(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        sass = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-sass", file.name], text=True)
    # The consumers' code comes last. What the loaders spill, between tiles, costs nothing. FP8 edge steps may spill.
    consumer = sass.rindex("QGMMA") if "QGMMA" in sass else sass.rindex("USETMAXREG.TRY_ALLOC", 0, sass.index("GMMA"))
    return {
        "waits": sass.count("WARPGROUP.DEPBAR"),
        "lowest_barrier": min(int(at, 16) for at in re.findall(r"SYNCS\.EXCH.*\+(0x\w+)\]", sass)),
        "shared": kernel.metadata.shared,
        "spills": sass[consumer:].count(" STL"),
        # Every consumer runs the same code, so each barrier must be one that the warpgroup picks for itself.
        "fixed_barriers": sorted(set(re.findall(r"BAR\.\S+ (0x\w+)", sass))),
    }


def checked(launch):
    """Its kernel, which must take just the arguments that the driver will hand it."""
    kernel, sizes = launch.compiled, {"i32": 32, "u32": 32, "fp32": 32, "i64": 64}
    given = [sizes.get(x.type, 1024) if hasattr(x, "type") else 64 for x in launch.words()]
    if "ptx" in kernel.asm:
        entry = re.search(r"\.entry[^(]*\(([^)]*)\)", kernel.asm["ptx"])[1]
        taken = [1024 if "[128]" in x else int(re.search(r"\.[bfsu](\d+)", x)[1]) for x in entry.split(",")]
    else:
        arguments = re.findall(r"\.size: +(\d+)\s+\.value_kind: +(\w+)", kernel.asm["amdgcn"])
        taken = [8 * int(size) for size, kind in arguments if not kind.startswith("hidden")]
    assert taken == given and not getattr(kernel.metadata, "global_scratch_size", 0), (kernel.name, taken, given)
    return kernel


PROBLEMS["mending"] = {
    "packed": problem(128, packed=True, causal=True, sinks=spec(8)),
    "paged": paged(128, tokens=300, return_lse=True),
    "padded": problem(256, kv_lens=spec(2, dtype=torch.int64)),
    "masked": problem(64, dtype=FP32, bias=spec(2048, 2048, dtype=FP32), mask=KEY_MASK["mask"]),
}


def builder(family, card):
    """What makes a problem's program, after a check of the family's helper kernel."""
    if family == "hopper":
        from attnkit.kernels.hopper.kernel import program
    elif family == "mending":
        from attnkit.kernels.portable.mending import around

        def program(problem, card):
            before, after = around(problem, card, True, 512, True)
            after.launches += before.launches
            return after

    elif family == "portable":
        from attnkit.kernels.merge import merging_pairs
        from attnkit.kernels.portable.kernel import program

        assert merging_pairs((spec(2, 9, 4, 72), spec(2, 4, 9, dtype=FP32)) * 4, card).launches[0].fits()
    else:
        from attnkit.kernels.hopper.paged import engines
        from attnkit.kernels.paged import deriving, kernel, write

        pages, new = spec(9, 16, 2, 128, dtype=torch.float8_e4m3fn), spec(5, 2, 128)
        specs = {"key": pages, "value": pages, "k": new, "v": new, "k_scale": spec(2, dtype=FP32)}
        ends = {"page_table": spec(1, 4, dtype=torch.int32), "kv_lens": spec(1, dtype=torch.int32)}
        for places in ({"slots": spec(5, dtype=torch.int64)}, ends, ends | {"cu_seqlens": spec(2, dtype=torch.int32)}):
            assert write.program(specs | places, False, card).launches[0].fits()
        for added in (None, 1):
            assert deriving.program("held", ends["kv_lens"], added, card).launches[0].fits()

        def program(problem, card):
            return kernel.Binding(
                problem, card, kernel.Engines() if family == "paged" else engines(problem, card)
            ).program()

    return program


def parse_in_turn(function, parse=JITCallable.parse):
    assert _PARSING._is_owned(), "Python 3.11.7, for one, raises SystemError when two threads parse at once"
    return parse(function)


def main(family, card, half=None):
    """`half` is 0 or 1, for every other problem."""
    JITCallable.parse = parse_in_turn
    program = builder(family, CARDS[card])
    for name, each in list(PROBLEMS[family].items())[int(half or 0) :: 2 if half else 1]:
        if each.precision == "fp8" and not CARDS[card].has_fp8:
            each = replace(each, precision="int8")
        passes = (make(with_lse(each), CARDS[card]) for make in (vectors.before, vectors.after))
        built = [program(between(each), CARDS[card]), *filter(None, passes)]
        built += [pooling(each, pools(each), CARDS[card])] if each.prediction else []
        launches = [launch for one in built for launch in one.launches + one.spares]
        compiled = [checked(launch) for launch in launches]
        kernels, shared = {x.name: x for x in compiled}, max(x.metadata.shared for x in compiled)
        gluon = kernels.get("hopper_attention") or kernels.get("latent_attention")
        report = {"kernel": gluon.name, **machine_code(gluon)} if gluon else {}
        print(json.dumps({"name": name, "spare_shared": CARDS[card].shared_bytes - shared, **report}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

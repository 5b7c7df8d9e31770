"""Every operation that a hook may use means what it does in torch, and so do random expressions of them."""

import random
import re
from pathlib import Path

import paging
import pytest
import torch
import torch.nn.functional as F
from conftest import GPU

from attnkit import Variant
from attnkit.hooks.arrays import OPERATIONS

# x and y are floats, p is a positive one, m and n are integers, and u is a vector of 8.
GROUPS = {
    "functions": """x.exp(); x.exp2(); x.expm1(); (x / 99).expm1(); p.log(); p.log2(); p.log10(); p.log1p();
        (p / 999).log1p(); p.sqrt(); p.rsqrt(); (9 * x).sin(); (9 * x).cos(); (x / 4).tan(); x.tanh(); x.erf();
        x.sigmoid(); torch.special.expit(x); F.logsigmoid(x); F.softplus(x); F.softplus(x, 3, 2); F.gelu(x);
        F.gelu(x, approximate="tanh"); F.relu(x); F.silu(x); F.elu(x, 0.5); F.leaky_relu(x, 0.2); x.hypot(y);
        x.logaddexp(y); p.reciprocal(); x.square(); p**y; 2**x; x**3; p**-2; p**0.5; x**m""",
    "floats": """x + y; 1 - x; x.sub(y, alpha=2); x * m; x / p; 3 / p; -x; +x; abs(x); x.sign(); x // p; x % p; x % -p;
        x.fmod(p); x.div(p, rounding_mode="trunc"); x.floor(); x.ceil(); x.trunc(); x.round(); (m / 2).round();
        x.frac(); x.clamp(-0.5, y); x.clamp_min(0); x.clamp_max(0); x.minimum(y); torch.max(x, y); x.lerp(y, 0.3);
        torch.where(x > y, x, 2); x.where(x < 0, y); x.masked_fill(m > 0, 3); x.long(); x.to(torch.int32); x.bool();
        (m * m + 1.001).bfloat16(); (m / 7).half(); m.type_as(x); x.log().isnan(); (1 / m).isinf(); (1 / m).isfinite();
        torch.zeros_like(x); torch.ones_like(m); torch.full_like(x, 2.5); x.new_full((), 4); x.clone()""",
    "integers": """m + n; m * n; m // n; m % n; m // 4; m % 4; m // -3; m % -3; m.fmod(n); m / n; m**2; 2 ** abs(m);
        m.div(n, rounding_mode="trunc"); m.div(n, rounding_mode="floor"); m & n; m | n; m ^ n; ~m; m << 3; m >> 1;
        1 << abs(n); m.sign(); m.clamp(-2, 3); m.maximum(n); (m << 40) // (1 << 38); m * 3_000_000_000 > n;
        m < n; m <= n; m > n; m >= n; m == n; m != n; ~(m < 0); (m < 0) ^ (n < 0); (m < 0) + (n < 0); (m < 0) * 2.5;
        m.logical_and(x); m.logical_or(0 * x); m.logical_xor(n); m.logical_not()""",
    "vectors": """u.sum(); u.mean(); u.max(); u.amin(); u.var(); u.std(correction=0); u.norm(); u.norm(1);
        (u > 1).any();
        torch.linalg.vector_norm(u, ord=float("inf")); (u > -1).all(); (u > 0).sum(); u.dot(u.flip(0)); u[-1]; u[m % 8];
        u[::3][2]; u.roll(-3)[6]; u.view(2, 4).T.flatten()[3]; u.unflatten(0, (4, 2)).sum(0)[1]; u.chunk(2)[1][0];
        u.split([3, 5])[1][4]; torch.cat([u[5:], u])[4]; torch.stack([u, -u], -1).reshape(-1)[5]; u.repeat(2)[11];
        u.repeat_interleave(2)[11]; u[None, ..., None].squeeze()[2]; F.normalize(u, dim=0)[1]; F.rms_norm(u, (8,))[2];
        F.layer_norm(u, (8,), w[0], w[1])[3]; (w @ u)[1]; (u @ w.T)[0]; F.linear(u, w)[1]; F.embedding(m % 2, w)[3];
        w[m % 2, n]; (u * torch.arange(1, 17, 2)).sum(); (torch.tensor([1.0, 2.5]) * u[:2]).sum(); u.shape[0] * x;
        (u + torch.ones(8))[1]; u[torch.arange(8) // 2].sum()""",
}


@pytest.mark.parametrize("group", GROUPS)
def test_operations_mean_what_they_do_in_torch(run, group):
    """With one key, each sequence's output hook gets its v."""
    texts, w = [text.strip() for text in GROUPS[group].split(";")], run.randn(2, 8, dtype=torch.float32)
    code = [compile(text, text, "eval") for text in texts]

    def evaluate(o, w):
        names = {"x": o[0], "y": o[1], "p": o[2].abs() + 0.1, "m": o[8].long(), "n": o[9].long(), "u": o[:8], "w": w}
        return torch.stack([eval(each, {"torch": torch, "F": F}, names).to(o.dtype) for each in code])

    q, k, v = run.dense(1, 1, batch=40, dim=16, v_dim=len(texts), dtype=torch.float32)
    v[:, 0, 0, 8], v[:, 0, 0, 9] = torch.arange(40) % 19 - 9, torch.tensor([-5, -2, -1, 1, 3] * 8)
    out, _ = run(q * 0, k, v, variant=Variant(output=lambda o, b, h, i, lse: evaluate(o, w)))
    want = torch.stack([evaluate(o, w.cpu().double()) for o in v[:, 0, 0].cpu().double()])
    right = torch.isclose(out[:, 0, 0].cpu().double(), want, rtol=2e-5, atol=4e-6).all(0)
    assert [text for text, good in zip(texts, right, strict=True) if not good] == []


def test_the_manual_lists_only_operations_that_exist():
    section = (
        (Path(__file__).parent.parent / "docs/variants.md").read_text().split("## Operations")[1].split("\n## ")[0]
    )
    listed = set(re.findall(r"`(\w+)`", "".join(line for line in section.splitlines() if line.startswith("|"))))
    assert len(listed) > 90 and listed - OPERATIONS.keys() <= {"chunk", "split", "unbind"}


FORMS = {
    "I": "i; j; i; j; b; h; N; (I + I); (I - I); (j - i); (I * N); (I // N); (I % N); I.abs(); I.clamp(-N, 9 * N); "
    "(I ^ I); (I >> 2); ids[I % 97]; torch.minimum(I, I); torch.where(B, I, I)",
    "B": "(i >= j); (I < I); (I <= 9 * N); (I == I); (I % N != 0); (B & B); (B | B); (B | B); (~B); flags[I % 89]",
    "S": "s; s; (S + F); (S - F); (S * F.sigmoid()); (S * N / 4); torch.tanh(S); torch.where(B, S, F); S.clamp(max=F); "
    "(S / (1 + F.abs())); (S.sigmoid() + S)",
    "F": "(I / 99).clamp(-3, 3); table[h, I % 101]; (I / N).sin(); (F + F); (F * F).tanh(); torch.where(B, F, F); "
    "(I.abs() + 1).log(); (-F.abs()).exp()",
}


def expression(kind, depth, rng):
    if kind == "N":
        return str(rng.randint(1, 9))
    forms = FORMS[kind].split("; ")
    if depth <= 0:
        forms = [form for form in forms if not re.search("[IBSF]", form)] or forms[:1]
    text = re.sub("[IBSFN]", lambda found: expression(found[0], depth - 1, rng), rng.choice(forms))
    return f"(j * 0 + {text})" if text.isdigit() else text


@pytest.mark.parametrize("seed", range(16))
def test_random_expressions(run, seed):
    rng, length = random.Random(seed), 600 if GPU else 70
    score, mask = expression("S", 3, rng) + " + " + expression("F", 3, rng), expression("B", 4, rng)
    names = {"torch": torch, "ids": run.ints([rng.randint(-9, 40) for _ in range(97)], torch.int64)}
    names |= {"flags": run.randn(89) > 0, "table": run.randn(2, 101, dtype=torch.float32)}
    variant = Variant(
        score=eval(f"lambda s, b, h, i, j: {score}", names), mask=eval(f"lambda b, h, i, j: {mask}", names)
    )
    print(score, mask, sep="\n")
    dtype = torch.bfloat16 if run.device == "cuda" and seed % 2 else torch.float16
    if seed % 8 == 7:
        paging.step(run, [length, 9], [2, 12], heads=2, dtype=dtype).check(variant=variant)
    else:
        inputs = run.dense(length // 2, length, batch=2, heads=2, kv_heads=1 + seed % 2, dtype=dtype)
        run.check(*inputs, variant=variant, q_offset=rng.choice([None, 0, -20]))

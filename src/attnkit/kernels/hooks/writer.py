"""Writes expressions as a Triton function.

Its first parameter holds the tables, their sizes and nearly all numbers, so new ones give the same source text. The
function only transforms tensors that it is given, unless it may reduce along columns, so Gluon kernels can call it too.
"""

from __future__ import annotations

import functools
import hashlib
import inspect
import linecache
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ...hardware import Hardware
from ...hooks.graph import REDUCTIONS, Node, along_columns, walk
from ...hooks.tape import outside
from ...problem import Problem
from ..launch import Number, Pointer, keyed
from ..sizes import power_of_two
from . import maths

_SIGNS = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"}
_FORMS = {
    **{op: f"{{0}} {sign} {{1}}" for op, sign in (_SIGNS | {"lt": "<", "le": "<=", "eq": "=="}).items()},
    **{op: f"tl.{op}({{0}})" for op in ("abs", "exp", "exp2", "log", "log2", "rsqrt", "sin", "cos", "erf", "floor")},
    "min": "tl.minimum({0}, {1}, tl.PropagateNan.ALL)",
    "max": "tl.maximum({0}, {1}, tl.PropagateNan.ALL)",
    "floordiv": "maths.floordiv({0}, {1})",
    "mod": "maths.mod({0}, {1})",
    "div": "tl.div_rn({0}, {1})",
    "sqrt": "tl.sqrt_rn({0})",
    "pow": "maths.power({0}, {1})",
    "tanh": "maths.tanh({0}, False)",
    "least": "maths.extreme({0}, False)",
    "most": "maths.extreme({0}, True)",
}
"""These round as torch's do, so that a position lands in the same bucket."""
_UNSIGNED = {"floordiv": "{0} // {1}", "mod": "{0} % {1}"}
_QUICK = {
    "div": '{0} * maths.instruction({1}, "rcp.approx.ftz.f32 $0, $1;")',
    "tanh": "maths.tanh({0}, True)",
    "exp": "tl.exp2({0} * 1.4426950408889634)",
    "log": 'maths.instruction({0}, "lg2.approx.f32 $0, $1;") * 0.6931471805599453',
    "sin": 'maths.instruction(maths.within_turn({0}), "sin.approx.f32 $0, $1;")',
    "cos": 'maths.instruction(maths.within_turn({0}), "cos.approx.f32 $0, $1;")',
}
"""For scores and vectors that will be rounded to 16 bits, on NVIDIA."""
_BY_PTX = {
    torch.float32: ('"0x7fffffff", "b32"', "{}.to(tl.float32, bitcast=True)"),
    torch.bfloat16: ('"0x7fff", "u16"', "({} << 16).to(tl.float32, bitcast=True)"),
    torch.float16: ('"0x7fff", "u16"', "{}.to(tl.int16).to(tl.float16, bitcast=True)"),
    **{
        dtype: (f'"0", "{kind}"', "{}")
        for dtype, kind in ((torch.int32, "b32"), (torch.uint8, "u8"), (torch.bool, "u8"))
    },
}
"""For `maths.load`: its last arguments, and how the word that it gives becomes a value."""
_BY_CONSTANT = ("floordiv", "mod", "shl", "shr")


class Function(NamedTuple):
    jitted: Any
    arguments: tuple[Any, ...]
    """For its first parameter."""


def approximates(problem: Problem, target: Hardware) -> bool:
    """Whether the card has the approximate instructions, and they are precise enough."""
    return target.vendor == "cuda" and problem.q.dtype != torch.float32


def _type(node: Node) -> str:
    return (
        "tl.int1" if node.kind is bool else "tl.float32" if node.kind is float else f"tl.int{64 if node.wide else 32}"
    )


def _vector(node: Node) -> bool:
    return any(name == "lane" or name.startswith("index") for name in node.uses)


class Writer:
    """`given` has the text of what the parameters hold. A function that `read`s gets the vectors' `dim`."""

    def __init__(self, problem: Problem, target: Hardware, given: Mapping[Node, str], dim: int | None = None) -> None:
        self._specs, self._quick, self._dim = problem.specs, approximates(problem, target), dim
        self._nvidia = target.vendor == "cuda"
        self._names = dict(given)
        self._lines: list[str] = []
        self._arguments: list[Any] = []
        self._depth = 1

    def function(self, parameters: str, results: Sequence[Node], form: str = "{}") -> Function:
        """`form` takes the results, with commas between them."""
        returned = form.format(", ".join(map(self._name, results)))
        text = "\n".join([f"def hook(x, {parameters}):", *self._lines, f"    return {returned}", ""])
        return Function(_jitted(text), tuple(self._arguments))

    def _line(self, text: str) -> str:
        name = f"v{len(self._lines)}"
        self._lines.append(f"{'    ' * self._depth}{name} = {text}")
        return name

    def _argument(self, value: Any) -> str:
        self._arguments.append(value)
        return f"x[{len(self._arguments) - 1}]"

    def _name(self, root: Node) -> str:
        """A variable's name is enough to find it, whatever its range."""
        for node in walk([root], lambda node: node not in self._names and node.op not in REDUCTIONS):
            if node not in self._names and not node.constant:
                self._names[node] = self._reduction(node) if node.op in REDUCTIONS else self._line(self._text(node))
        return self._number(root, _type(root)) if root.constant else self._names[root]

    def _number(self, node: Node, kind: str, literal: bool = False) -> str:
        if node.kind is bool:
            return f"(tl.cast({int(node.value)}, tl.int32) != 0)"
        if literal:
            return f"tl.cast({node.value}, {kind})"
        value = node.value if node.kind is int or abs(node.value) < 3.4028235e38 else node.value * math.inf
        number = Number(value, type=kind.replace("tl.int", "i").replace("tl.float", "fp"))
        return f"tl.cast({self._argument(number)}, {kind})"

    def _operand(self, node: Node, kind: str, literal: bool = False) -> str:
        if node.constant:
            return self._number(node, kind, literal)
        return self._names[node] if _type(node) == kind else f"{self._names[node]}.to({kind})"

    def _text(self, node: Node) -> str:
        op, args = node.op, node.args
        if op == "fetch":
            return self._fetch(node)
        if op == "read":
            return f"maths.read(source, {self._operand(args[0], _type(args[0]), True)}, {self._dim}, tile)"
        if op == "widen":
            word = _BY_PTX[self._specs[args[0].value].dtype][1] if self._by_ptx(args[0]) else "{}"
            stored = word.format(self._names[args[0]])
            return f"{stored} != 0" if node.kind is bool else f"{stored}.to({_type(node)})"
        if op in ("cast", "round"):
            rounded = f".to(tl.{str(node.value).removeprefix('torch.')})" if op == "round" else ""
            return f"{self._operand(args[0], _type(args[0]))}{rounded}.to({_type(node)})"
        values = args[op == "where" :]
        kind = "tl.int64" if any(x.wide for x in (node, *values)) else _type(values[0])
        # The compiler must see a divisor, and an offset along a vector, to make them cheap.
        literal = values[0].kind is int and ((op in _BY_CONSTANT and values[1].constant) or _vector(node))
        texts = [self._operand(x, kind, literal or (op == "div" and x.value == 1)) for x in values]
        if op == "where":
            return f"tl.where({self._names[args[0]]}, {texts[0]}, {texts[1]}).to({_type(node)})"
        form = _FORMS[op]
        if op in _UNSIGNED and min(args[0].low, args[1].low) >= 0:
            form = _UNSIGNED[op]
        elif (
            op in _QUICK and self._quick and (node.uses & {"s", "x"} or ("lane" in node.uses and op in ("sin", "cos")))
        ):
            form = _QUICK[op]
        return (
            form.format(*texts)
            if node.kind is bool or kind == _type(node)
            else f"({form.format(*texts)}).to({_type(node)})"
        )

    def _by_ptx(self, fetch: Node) -> bool:
        return self._nvidia and self._dim is None and "kv" in fetch.uses and self._specs[fetch.value].dtype in _BY_PTX

    def _fetch(self, node: Node) -> str:
        spec = self._specs[node.value]
        extent = sum(size * stride for size, stride in zip(spec.shape, spec.strides, strict=True))
        bits = 32 if extent < 1 << 30 else 64
        # Only rows that are read whole gain from the hints, which would otherwise compile a kernel for each alignment.
        rows = bool(node.args) and _vector(node.args[-1]) and spec.vectorized and spec.shape[-1] % 8 == 0
        address, inside = self._argument(Pointer(node.value, spec.dtype, rows)), []
        for axis, (index, size, stride) in enumerate(zip(node.args, spec.shape, spec.strides, strict=True)):
            last, at = axis == len(spec.shape) - 1, self._operand(index, _type(index), _vector(node))
            room = self._argument(Number(size, 8 if rows and last else 1, "i32" if size < 1 << 31 else "i64"))
            unsigned = f"{at}.to(tl.uint32) < {room}.to(tl.uint32)" if self._by_ptx(node) and not index.wide else None
            inside.append(f"({unsigned})" if unsigned and size < 1 << 31 else f"({at} >= 0) & ({at} < {room})")
            multiple = 16 // spec.dtype.itemsize if rows else 1
            step = "" if last and stride == 1 else f" * {self._argument(Number(stride, multiple, f'i{bits}'))}"
            address += f" + {at}.to(tl.int{bits}){step}"
        if self._by_ptx(node):
            return f"maths.load({address}, {' & '.join(inside)}, {_BY_PTX[spec.dtype][0]})"
        other = 'float("nan")' if node.kind is float else int(outside(node.kind))
        return f"tl.load({address}, {' & '.join(inside)}, {other})" if inside else f"tl.load({address})"

    def _reduction(self, node: Node) -> str:
        (index, term), fold = node.args, REDUCTIONS[node.op]
        for part in walk([term], lambda part: index.value in part.uses and part.op not in REDUCTIONS):
            if index.value not in part.uses and not part.constant:
                self._name(part)
        count, outer = index.high + 1, self._names

        def terms(at: str) -> str:
            self._names = {**outer, index: at}
            text, self._names = f"{self._name(term)}.to({_type(node)})", outer
            return text

        if self._dim is not None and along_columns(node):
            at = self._line(f"tl.arange(0, {power_of_two(count)})[None, :]")
            far = 'float("inf")' if node.kind is float else str((1 << 63) - 1)
            neutral = {"sum": "0", "amax": f"-{far}", "amin": far}[node.op]
            return self._line(f"tl.{node.op[-3:]}(tl.where({at} < {count}, {terms(at)}, {neutral}), 1, keep_dims=True)")
        total = self._line(terms(self._line("tl.cast(0, tl.int32)")))
        self._lines.append(f"{'    ' * self._depth}for {total}_at in range(1, {count}):")
        self._depth += 1
        folded = _FORMS[fold].format(total, terms(self._line(f"tl.cast({total}_at, tl.int32)")))
        self._lines.append(f"{'    ' * self._depth}{total} = {folded}")
        self._depth -= 1
        return total


@functools.cache
def _jitted(text: str) -> Any:
    """It is named after all that it runs: that name is all that Triton's cache sees of a function in a config."""
    name = "hook_" + hashlib.sha256((text + inspect.getsource(maths)).encode()).hexdigest()[:24]
    text, file = text.replace("def hook(", f"def {name}("), f"<{name}>"
    linecache.cache[file] = (len(text), None, text.splitlines(True), file)
    names = {"tl": tl, "maths": maths, "__name__": __name__}
    exec(compile(text, file, "exec"), names)
    for helper in vars(maths).values():
        keyed(helper)
    return keyed(triton.jit(names[name]))

"""Scalar expressions. Equal ones are one object, and each integer knows the range that it can take."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

KINDS: tuple[type, ...] = (bool, int, float)
"""In the order of promotion. Integers have 64 bits, and floats 32 unless q has more."""
REDUCTIONS = {"sum": "add", "amax": "max", "amin": "min"}
"""Their arguments are the index and the term. Each folds with this operation."""
COMPARISONS = ("lt", "le", "eq")
FUNCTIONS = ("exp", "exp2", "log", "log2", "sqrt", "rsqrt", "sin", "cos", "tanh", "erf", "floor", "div", "pow")
POSITIONS = 1 << 28
"""Positions stay within this, so that a few of them add up within 32 bits."""

_FOLDS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod", "xor", *COMPARISONS)},
    **{"and": operator.and_, "or": operator.or_, "shl": operator.lshift, "shr": operator.rshift},
    **{"min": min, "max": max, "abs": abs},
}
_WHOLE = {bool: (False, True), int: (-(1 << 63), (1 << 63) - 1), float: (-math.inf, math.inf)}
_NODES: WeakValueDictionary[Any, Node] = WeakValueDictionary()


def _binary(op: str, swap: bool = False) -> Callable[[Node, Any], Node]:
    return lambda a, b: apply(op, b, a) if swap else apply(op, a, b)


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    op: str
    args: tuple[Node, ...]
    kind: type
    value: Any
    """A constant's number, a variable's name, a table's name, or the dtype to round to."""
    uses: frozenset[str]
    """The variables that it depends on."""
    low: Any
    high: Any

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", True)
    __floordiv__, __mod__, __and__, __or__ = map(_binary, ("floordiv", "mod", "and", "or"))
    __lt__, __le__, __gt__, __ge__ = _binary("lt"), _binary("le"), _binary("lt", True), _binary("le", True)

    def __neg__(self) -> Node:
        return self * -1

    def __abs__(self) -> Node:
        return apply("abs", self)

    def __invert__(self) -> Node:
        return apply("xor", self, True if self.kind is bool else -1)

    @property
    def constant(self) -> bool:
        return self.op == "constant"

    @property
    def wide(self) -> bool:
        """Whether it is an integer that may need more than 32 bits."""
        return self.kind is int and not -(1 << 31) <= self.low <= self.high < 1 << 31


def make(op: str, args: tuple[Node, ...], kind: type, value: Any = None, span: tuple[Any, Any] | None = None) -> Node:
    """The node as it is given, with no folding."""
    low, high = span or _WHOLE[kind]
    key = (op, args, kind, repr(value), None if op == "constant" else (low, high))
    if (node := _NODES.get(key)) is None:
        uses = frozenset([value] if op == "variable" else ()).union(*(arg.uses for arg in args))
        uses -= args[0].uses if op in REDUCTIONS else frozenset()
        node = _NODES[key] = Node(op, args, kind, value, uses, low, high)
    return node


def constant(value: Any) -> Node:
    if isinstance(value, Node):
        return value
    if type(value) not in KINDS:
        raise TypeError(f"it needs a tensor or a number where it got {value!r:.40}")
    if type(value) is int:
        value = (value + (1 << 63)) % (1 << 64) - (1 << 63)
    return make("constant", (), type(value), value, (value, value))


def variable(name: str, low: int | None = None, high: int | None = None) -> Node:
    """An integer from low to high, or without them a float."""
    return make("variable", (), float, name) if low is None else make("variable", (), int, name, (low, high))


BATCH, HEAD, KEY = (variable(name, 0, POSITIONS) for name in ("b", "h", "kv"))
QUERY = variable("q", -POSITIONS, POSITIONS)
DISTANCE = variable("distance", -2 * POSITIONS, 2 * POSITIONS)
"""KEY - QUERY."""
SCORE, LSE, VECTOR = variable("s"), variable("lse"), variable("x")
TRUE, FALSE = constant(True), constant(False)


ROW = make("row", (BATCH, QUERY), int, span=(0, POSITIONS))
"""The query's index in its sequence."""


def lane_of(dim: int) -> Node:
    """The item of a vector that an expression gives."""
    return variable("lane", 0, dim - 1)


def read(index: tuple[Node, ...]) -> Node:
    """An item of the hook's own vector."""
    return make("read", (*index, VECTOR), float)


def cast(x: Any, kind: type) -> Node:
    x = constant(x)
    if x.kind is kind:
        return x
    if kind is bool:
        return ~apply("eq", x, 0)
    if x.constant and math.isfinite(x.value):
        return constant(kind(x.value))
    return make("cast", (x,), kind, span=None if x.kind is float else (kind(x.low), kind(x.high)))


def where(condition: Any, a: Any, b: Any) -> Node:
    condition, (a, b) = cast(condition, bool), _promoted((a, b))
    if condition.constant or a is b:
        return a if a is b or condition.value else b
    if a.kind is bool:
        return condition & a | ~condition & b
    span = (min(a.low, b.low), max(a.high, b.high)) if a.kind is int else None
    return make("where", (condition, a, b), a.kind, span=span)


def _promoted(operands: Iterable[Any], least: type = bool) -> tuple[Node, ...]:
    nodes = [constant(x) for x in operands]
    kind = max(least, *(x.kind for x in nodes), key=KINDS.index)
    return tuple(cast(x, kind) for x in nodes)


def apply(op: str, *operands: Any) -> Node:
    """An operation on nodes and numbers, which are promoted as torch does."""
    logical = op in ("add", "mul", "min", "max", "and", "or", "xor")
    args = _promoted(operands, float if op in FUNCTIONS else bool if logical else int)
    if args[0].kind is bool:
        op = {"add": "or", "max": "or", "mul": "and", "min": "and"}.get(op, op)
    if args[0].kind is float and op in ("and", "or", "xor", "shl", "shr"):
        raise TypeError("it takes integers or booleans, and got a float")
    if args[0].kind is float and op in ("floordiv", "mod"):
        quotient = apply("floor", args[0] / args[1])
        return quotient if op == "floordiv" else args[0] - quotient * args[1]
    if op in ("add", "mul", "and", "or") and args[0].constant:
        args = args[::-1]
    kind = bool if op in COMPARISONS else args[0].kind
    if op in _FOLDS and all(x.constant for x in args) and (op not in ("floordiv", "mod", "shl", "shr")):
        return constant(_FOLDS[op](*(x.value for x in args)))
    span = None if kind is float else _span(op, args)
    if span and span[0] == span[1]:
        return constant(kind(span[0]))
    fits = span and _WHOLE[int][0] <= span[0] and span[1] <= _WHOLE[int][1]
    return _simpler(op, args[0], args[-1]) or make(op, args, kind, span=span if fits else None)


def _span(op: str, args: tuple[Node, ...]) -> tuple[Any, Any] | None:
    a, b = args[0], args[-1]
    if not all(math.isfinite(x.low) and math.isfinite(x.high) for x in args):
        return None
    fixed = a.low == a.high and b.low == b.high
    if op == "abs":
        return max(a.low, -a.high, 0), max(-a.low, a.high)
    if op == "eq" and not fixed:
        return (True, True) if a is b else (False, a.low <= b.high and b.low <= a.high)
    if (op in ("floordiv", "mod") and b.low <= 0 <= b.high) or (op in ("shl", "shr") and not 0 <= b.low <= b.high < 64):
        return None
    if op == "mod" and not fixed:
        return min(b.low + 1, 0), max(b.high - 1, 0)
    if op in ("and", "or", "xor") and a.kind is int and not fixed:
        if op == "and" and max(a.low, b.low) >= 0:
            return 0, min(x.high for x in args if x.low >= 0)
        top = 1 << max(end.bit_length() for x in args for end in (x.low, x.high))
        return 0 if min(a.low, b.low) >= 0 else -top, top - 1
    corners = [_FOLDS[op](*ends) for ends in itertools.product(*((x.low, x.high) for x in args))]
    return min(corners), max(corners)


def _simpler(op: str, a: Node, b: Node) -> Node | None:
    neutral = {"add": 0, "sub": 0, "or": 0, "xor": 0, "mul": 1, "floordiv": 1, "and": -1 if a.kind is int else True}
    if b.constant and b.value == neutral.get(op):
        return a
    if op == "mod" and b.constant and b.value > 0 and a.low // b.value == a.high // b.value:
        return a - a.low // b.value * b.value
    if op in ("add", "sub") and a.kind is int and b.constant and a.op in ("add", "sub") and a.args[1].constant:
        return a.args[0] + (_FOLDS[a.op](0, a.args[1].value) + _FOLDS[op](0, b.value))
    if op in ("min", "max") and a.kind is int and (a is b or a.high <= b.low or b.high <= a.low):
        return a if (a.high <= b.low) == (op == "min") else b
    # A score has been rounded anyway, so its factors may be gathered. Positions keep torch's exact arithmetic.
    if "s" in a.uses and a.kind is float and b.constant and 1e-15 < abs(b.value) < 1e15:
        if op == "div":
            return a * (1 / b.value)
        if op == "mul" and a.op == "mul" and a.args[1].constant and 1e-15 < abs(a.args[1].value) < 1e15:
            return a.args[0] * (a.args[1].value * b.value)
    return None


def walk(roots: Iterable[Node], enter: Callable[[Node], bool] = lambda node: True) -> list[Node]:
    """Each node once, after its arguments. Those of a node that `enter` declines are left out."""
    done: dict[Node, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, ready = stack.pop()
        if node not in done and (ready or not enter(node)):
            done[node] = None
        elif node not in done:
            stack += [(node, True), *((arg, False) for arg in reversed(node.args))]
    return list(done)


def frontier(roots: Iterable[Node], wanted: Callable[[Node], bool]) -> list[Node]:
    """The largest parts that are wanted."""
    return [node for node in walk(roots, lambda node: not wanted(node)) if wanted(node)]


def rebuilt(node: Node, args: tuple[Node, ...]) -> Node:
    """The same operation on other arguments."""
    if args == node.args:
        return node
    if node.op == "cast":
        return cast(args[0], node.kind)
    if node.op == "where":
        return where(*args)
    if node.op in _FOLDS or node.op in FUNCTIONS:
        return apply(node.op, *args)
    return make(node.op, args, node.kind, node.value, (node.low, node.high))


def rewrite(root: Node, change: Callable[[Node], Node]) -> Node:
    """`change` sees each node after its arguments have been changed."""
    new: dict[Node, Node] = {}
    for node in walk([root]):
        new[node] = change(rebuilt(node, tuple(new[arg] for arg in node.args)))
    return new[root]


def substitute(root: Node, values: Mapping[Node, Node]) -> Node:
    return rewrite(root, lambda node: values.get(node, node))


def along_columns(reduction: Node) -> bool:
    """Whether a reduction is the same for all keys or items of a row, so that its own terms can take their axis."""
    rows = {"b", "h", "q", "lse", "x"}
    return reduction.uses <= rows or ("x" in reduction.uses and reduction.uses <= rows | {"kv"})

"""Torch's elementwise operations, by name, as expressions. Parameters have torch's names."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from .graph import FUNCTIONS, Node, apply, cast, constant, make, where

exp, log, tanh, floor, smaller, larger, equal = (
    functools.partial(apply, op) for op in ("exp", "log", "tanh", "floor", "min", "max", "eq")
)


def kind_of(dtype: torch.dtype) -> type:
    if dtype.is_complex or (dtype.is_floating_point and dtype.itemsize == 1):
        raise TypeError(f"hooks have no {dtype}")
    return bool if dtype == torch.bool else float if dtype.is_floating_point else int


def to(input: Node, *targets: Any, dtype: torch.dtype | None = None, **_: Any) -> Node:
    """A target is a dtype, a tensor or a device. Only 16-bit floats round."""
    for target in (*targets, dtype):
        if isinstance(target, Node):
            input = cast(input, target.kind)
        elif isinstance(target, torch.dtype):
            input = cast(input, kind_of(target))
            if target in (torch.float16, torch.bfloat16):
                input = make("round", (input,), float, target)
    return input


def power(input: Node, exponent: Node) -> Node:
    n = exponent.value if exponent.constant else math.nan
    if n in (0.5, -0.5):
        return apply("sqrt" if n > 0 else "rsqrt", input)
    integral = float not in (input.kind, exponent.kind)
    if n in range(65) or (n in range(-64, 0) and not integral):
        base, result = cast(input, int if integral else float), constant(1 if integral else 1.0)
        for bit in f"{abs(int(n)):b}":
            result = result * result * (base if bit == "1" else 1)
        return result if n >= 0 else 1 / result
    if integral:
        result, base = where((exponent < 0) & ~equal(abs(input), 1), 0, 1), cast(input, int)
        for place in range(6):
            result, base = result * where(apply("shr", exponent, place) & 1, base, 1), base * base
        return result
    size = where(equal(exponent, 0), 1.0, apply("pow", abs(input), exponent))
    parity = cast(exponent, float) % 2
    return where(input < 0, where(equal(parity, 0), size, where(equal(parity, 1), -size, math.nan)), size)


def divide(input: Node, other: Node, *, rounding_mode: str | None = None) -> Node:
    if rounding_mode is None or (rounding_mode == "trunc" and float in (input.kind, other.kind)):
        return input / other if rounding_mode is None else truncate(input / other)
    return input // other if rounding_mode == "floor" else abs(input) // abs(other) * sign(input) * sign(other)


def sign(input: Node) -> Node:
    return cast(cast(input > 0, int) - (input < 0), input.kind)


def truncate(input: Node) -> Node:
    return where(input < 0, -floor(-input), floor(input)) if input.kind is float else input


def nearest(input: Node) -> Node:
    """Ties go to the even neighbour."""
    below = floor(input)
    up = (input - below > 0.5) | equal(input - below, 0.5) & equal(below % 2, 1)
    return below + up if input.kind is float else input


def clamp(input: Node, min: Node | None = None, max: Node | None = None) -> Node:
    input = input if min is None else larger(input, min)
    return input if max is None else smaller(input, max)


def sigmoid(input: Node) -> Node:
    return 1 / (1 + apply("exp2", input * -math.log2(math.e)))


def log1p(x: Node) -> Node:
    return where(abs(x) < 0.03, x * (1 + x * (-1 / 2 + x * (1 / 3 + x * (-1 / 4 + x * 0.2)))), log(1 + x))


def expm1(x: Node) -> Node:
    return where(abs(x) < 0.1, x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120))))), exp(x) - 1)


def logaddexp(input: Any, other: Any) -> Node:
    return larger(input, other) + log1p(exp(where(equal(input, other), 0.0, -abs(input - other))))


def gelu(input: Node, approximate: str = "none") -> Node:
    if approximate == "tanh":
        return input * sigmoid(math.sqrt(8 / math.pi) * (input + 0.044715 * input * input * input))
    return 0.5 * input * (1 + apply("erf", input * math.sqrt(0.5)))


def _binary(op: str) -> Callable[..., Node]:
    return lambda input, other: apply(op, input, other)


def _logical(op: str) -> Callable[..., Node]:
    return lambda input, other: apply(op, cast(input, bool), cast(other, bool))


def _activation(function: Callable[..., Node]) -> Callable[..., Node]:
    def call(*args: Any, inplace: Any = False, **kwargs: Any) -> Node:
        if constant(inplace).value:
            raise TypeError("a hook changes nothing in place: leave out inplace=True")
        return function(*args, **kwargs)

    return call


_DTYPES = ("float", "double", "half", "bfloat16", "int", "long", "short", "bool")
_SPELLINGS: dict[str, Callable[..., Node]] = {
    **{op: functools.partial(apply, op) for op in FUNCTIONS if op not in ("floor", "div", "pow")},
    **{name: functools.partial(to, dtype=getattr(torch, name)) for name in _DTYPES},
    **{f"bitwise_{op} __{op}__": _binary(op) for op in ("and", "or", "xor")},
    **{f"logical_{op}": _logical(op) for op in ("and", "or", "xor")},
    "to type type_as": to,
    "clone contiguous detach positive __pos__": lambda input: input,
    "add __add__": lambda input, other, *, alpha=None: input + (other if alpha is None else other * alpha),
    "sub subtract __sub__": lambda input, other, *, alpha=1: input - other * alpha,
    "mul multiply __mul__": _binary("mul"),
    "div divide true_divide __truediv__": divide,
    "floor_divide __floordiv__": _binary("floordiv"),
    "remainder __mod__": _binary("mod"),
    "fmod": lambda input, other: input - divide(input, other, rounding_mode="trunc") * other,
    "pow __pow__": power,
    "square": lambda input: input * input,
    "reciprocal": lambda input: 1 / input,
    "neg negative __neg__": lambda input: -input,
    "abs absolute __abs__": lambda input: abs(input),
    "sign sgn": sign,
    "bitwise_left_shift __lshift__": _binary("shl"),
    "bitwise_right_shift __rshift__": _binary("shr"),
    "bitwise_not __invert__": lambda input: ~input,
    "logical_not": lambda input: ~cast(input, bool),
    "lt less __lt__": _binary("lt"),
    "le less_equal __le__": _binary("le"),
    "gt greater __gt__": lambda input, other: other < input,
    "ge greater_equal __ge__": lambda input, other: other <= input,
    "eq __eq__": _binary("eq"),
    "ne not_equal __ne__": lambda input, other: ~equal(input, other),
    "isnan": lambda input: ~equal(input, input),
    "isinf": lambda input: equal(abs(input), math.inf),
    "isfinite": lambda input: abs(input) < math.inf,
    "minimum": _binary("min"),
    "maximum": _binary("max"),
    "clamp clip clamp_min": clamp,
    "clamp_max": lambda input, max: smaller(input, max),
    "where": lambda condition, input, other: where(condition, input, other),
    "masked_fill": lambda input, mask, value: where(mask, cast(value, input.kind), input),
    "lerp": lambda input, end, weight: input + (end - input) * weight,
    "floor": lambda input: floor(input) if input.kind is float else input,
    "ceil": lambda input: -floor(-input) if input.kind is float else input,
    "trunc fix": truncate,
    "round": nearest,
    "frac": lambda input: input - truncate(input),
    "log10": lambda input: apply("log2", input) * math.log10(2),
    "log1p": log1p,
    "expm1": expm1,
    "logaddexp": logaddexp,
    "tan": lambda input: apply("sin", input) / apply("cos", input),
    "hypot": lambda input, other: apply("sqrt", input * input + other * other),
    "sigmoid special_expit": sigmoid,
    "logsigmoid log_sigmoid": lambda input: -logaddexp(-input, 0.0),
    "softplus": lambda input, beta=1.0, threshold=20.0: where(
        input * beta > threshold, input, logaddexp(input * beta, 0.0) / beta
    ),
    "gelu": gelu,
    "relu": _activation(lambda input: larger(input, 0)),
    "silu": _activation(lambda input: input * sigmoid(input)),
    "elu": _activation(lambda input, alpha=1.0: where(input > 0, input, expm1(input) * alpha)),
    "leaky_relu": _activation(lambda input, negative_slope=0.01: where(input < 0, input * negative_slope, input)),
    "zeros_like": lambda input, **target: to(constant(0), input, **target),
    "ones_like": lambda input, **target: to(constant(1), input, **target),
    "full_like": lambda input, fill_value, dtype=None, **_: to(fill_value, dtype or input),
}
ELEMENTWISE = {name: function for names, function in _SPELLINGS.items() for name in names.split()}

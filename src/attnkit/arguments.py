"""Checks one argument by itself. `arguments` has a `Spec` for each tensor."""

from __future__ import annotations

from numbers import Integral, Real
from typing import Any

import torch

from .problem import FAR, Spec

PRECISIONS = ("exact", "int8", "fp8")


def wrong_variant(value: object) -> TypeError:
    hint = " (a function goes in attnkit.Variant(score=...) or mask=...)" if callable(value) else ""
    return TypeError(f"variant must be an attnkit.Variant; got {shown(value)}{hint}")


def check_precision(arguments: dict[str, Any]) -> str:
    value = "exact" if arguments.get("precision") is None else arguments["precision"]
    if not isinstance(value, str) or value not in PRECISIONS:
        raise ValueError(f"precision must be {' or '.join(map(repr, PRECISIONS))}; got {shown(value)}")
    return value


def refuse_dropout(name: str, rate: float) -> None:
    if rate:
        raise ValueError(f"attnkit is for inference, so {name} must be 0; got {rate}. Did you call model.eval()?")


def wrong_sparsity(value: object) -> TypeError:
    return TypeError(f"sparsity must be an attnkit.sparse.Blocks or attnkit.sparse.Predicted; got {shown(value)}")


def shown(value: object) -> str:
    if isinstance(value, Spec):
        return f"a tensor of shape {list(value.shape)}"
    return f"{type(value).__name__} {value!r:.60}"


def check_tensor(arguments: dict[str, Any], name: str, dtypes: tuple[torch.dtype, ...]) -> Spec:
    spec = arguments.get(name)
    if not isinstance(spec, Spec):
        raise TypeError(f"{name} must be a torch.Tensor; got {shown(spec)}")
    if spec.dtype not in dtypes:
        hints = {"mask": " (an additive mask goes in bias=)", "bias": " (a boolean mask goes in mask=)"}
        wanted = " or ".join(map(str, dtypes))
        raise TypeError(f"{name} must have dtype {wanted}; got {spec.dtype}{hints.get(name, '')}")
    if spec.device != arguments["q"].device:
        raise ValueError(f"{name} is on {spec.device} but q is on {arguments['q'].device}: use {name}.to(q.device)")
    return spec


def check_vector(arguments: dict[str, Any], name: str, dtypes: tuple[torch.dtype, ...], size: int, each: str) -> Spec:
    spec = check_tensor(arguments, name, dtypes)
    if name == "q_offset" and not spec.shape:
        return spec._replace(shape=(size,), strides=(0,))
    if spec.shape != (size,):
        raise ValueError(f"{name} must have shape [{size}], one value for each {each}; got {list(spec.shape)}")
    return spec


def check_flag(arguments: dict[str, Any], name: str) -> bool:
    value = arguments.get(name)
    if value is not None and not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False; got {shown(value)}")
    return bool(value)


def check_number(arguments: dict[str, Any], name: str, default: float) -> float:
    value = arguments.get(name, default)
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a Python number; got {shown(value)}")
    if not abs(float(value)) <= 1e30:
        raise ValueError(f"{name} must be finite, and within ±1e30 since scores are float32; got {value}")
    return float(value)


def _is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def check_offset(value: Any) -> int | None:
    if value is None:
        return None
    if not _is_integer(value):
        raise TypeError(f"q_offset must be an int, or a tensor with one for each sequence; got {shown(value)}")
    if abs(value) >= FAR // 2:
        raise ValueError(f"q_offset must lie within ±2**60; got {value}")
    return int(value)


def check_window(value: Any) -> tuple[int, int]:
    if type(value) is not tuple or len(value) != 2 or not all(side is None or _is_integer(side) for side in value):
        raise TypeError(f"window must be (left, right), each an int or None; got {shown(value)}")
    if any(side is not None and side < -1 for side in value):
        raise ValueError(f"window's distances must be 0 or more, or -1 or None for unbounded; got {value}")
    left, right = (FAR if side in (None, -1) else min(int(side), FAR) for side in value)
    return left, right

"""What a variant's hooks did when they were called, and the expressions that this comes to.

The text has a word of JSON for each step: torch's name for it, its arguments and its keywords. Numbers and tensors
stay outside the text, so that a compiled program can supply new ones. It is one line, because Inductor copies it into
a comment.
"""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .arrays import OPERATIONS, Array, Index, scalar
from .elementwise import kind_of
from .graph import BATCH, HEAD, KEY, LSE, POSITIONS, QUERY, SCORE, constant, make, read, variable

Layout = tuple[tuple[int, ...], torch.dtype]
"""A captured tensor's shape and dtype."""

REFERENCE, TOTAL, KV_HEAD = variable("m"), variable("d"), variable("kv_h", 0, POSITIONS)
ARGUMENTS = {node.value: node for node in (BATCH, HEAD, KV_HEAD, QUERY, KEY, SCORE, REFERENCE, TOTAL, LSE)}


@dataclass(frozen=True)
class Tape:
    text: str
    integers: tuple[int, ...]
    floats: tuple[float, ...]


@functools.cache
def table_name(number: int) -> str:
    """That of a captured tensor among a call's tensors."""
    return f"variant's tensor {number}"


def _table(number: int, shape: tuple[int, ...], dtype: torch.dtype) -> Array:
    """`fetch` gives an element as it is stored, and `widen` as its kind. They are apart so a load can come early."""
    kind = kind_of(dtype)
    span = (torch.iinfo(dtype).min, torch.iinfo(dtype).max) if kind is int else None

    def at(index: Index) -> Any:
        if 0 in shape:
            return constant(outside(kind))
        return make("widen", (make("fetch", index, kind, table_name(number), span),), kind, span=span)

    return Array(shape, at)


def replay(tape: Tape, tables: Sequence[Layout]) -> tuple[list[Array], dict[str, Any]]:
    """Each step's value, and the results by hook."""
    values: list[Any] = []
    results = {}
    references: dict[str, Any] = {
        "$step": values.__getitem__,
        "$integer": lambda number: int(tape.integers[number]),
        "$float": tape.floats.__getitem__,
        "$table": lambda number: _table(number, *tables[number]),
        "$slice": lambda ends: slice(*ends),
        "$ellipsis": lambda _: ...,
        "$dtype": lambda name: getattr(torch, name),
    }

    def resolve(found: dict[str, Any]) -> Any:
        name = next(iter(found), None)
        return references[name](found[name]) if name in references else found

    for line in tape.text.split():
        name = line.split('"')[1]
        try:
            _, args, kwargs = json.loads(line, object_hook=resolve)
            if name == "argument":
                values.append(scalar(ARGUMENTS[args[0]]))
            elif name == "vector":
                values.append(Array(args, read))
            elif name == "results":
                results = kwargs
                values.append(None)
            else:
                values.append(OPERATIONS[name](*args, **kwargs))
        except (TypeError, ValueError, AttributeError, IndexError) as error:
            reason = str(error).rpartition("() ")[2]
            raise TypeError(f"a variant's hook cannot use {name.strip('_')} in this way: {reason}") from error
    return values, results


def describe(tape: Tape, tables: Sequence[Layout], step: int) -> Layout:
    value = replay(tape, tables)[0][step]
    return value.shape, {bool: torch.bool, int: torch.int64, float: torch.float32}[value.first.kind]


def outside(kind: type) -> Any:
    """What an index outside a table reads."""
    return math.nan if kind is float else kind(0)

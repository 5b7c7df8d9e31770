"""Imports a library when it is first needed, and remembers why that failed."""

from __future__ import annotations

import importlib
import sys
from dataclasses import dataclass
from typing import Any

_failures: dict[str, Exception] = {}
"""A second attempt is slow, and a half-imported package would fail in some other way."""


class Unavailable(ImportError, ValueError):
    """A call named a back end whose library is missing or broken."""


@dataclass(frozen=True)
class Library:
    modules: tuple[str, ...]
    """The first that imports is used."""
    install: str

    def load(self) -> Any:
        """The module, or None."""
        for name in self.modules:
            if name in _failures and sys.modules.get(name) is None:
                continue
            try:
                return importlib.import_module(name)
            except Exception as error:  # A build for another torch or CUDA fails in many ways.
                _failures[name] = error
        return None

    def missing(self) -> str | None:
        if self.load() is not None:
            return None
        for name in self.modules:
            error = _failures[name]
            if not (isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}.")):
                return f"{name} is installed but does not import ({type(error).__name__}: {error})"
        return f"{self.modules[0]} is not installed: {self.install}"

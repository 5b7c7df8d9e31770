"""Other libraries' ways to call attention. Each is imported on first use, since two need their library."""

import importlib
from types import ModuleType

__all__ = ["diffusers", "flash_attn", "sdpa", "transformers"]


def __getattr__(name: str) -> ModuleType:
    if name not in __all__:
        raise AttributeError(f"attnkit.integrations has no {name!r}; it has {', '.join(__all__)}")
    return importlib.import_module(f".{name}", __name__)

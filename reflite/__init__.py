"""A NumPy reference interpreter and debugger for TFLite (LiteRT) models.

The names listed here are the public interface; everything else may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from reflite.runtime.interpreter import Interpreter as Interpreter

# Imported on first use, so that the command starts quickly.
_HOMES = {
    "Interpreter": "runtime.interpreter",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'reflite' has no attribute {name!r}")
    return getattr(importlib.import_module(f"reflite.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})

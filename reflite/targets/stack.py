"""A stack is a runtime, a compiler or a library around TFLite. It is its runner, its log messages and its table.

Each is declared in reflite/stacks/ or by a plugin. No other file names one.
"""

import importlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from reflite.errors import UsageError
from reflite.kernels.dtypes import DType
from reflite.model.graph import Model
from reflite.plugins import load_installed_plugins


@dataclass(frozen=True)
class Compiled:
    """What a compiler made of a model."""

    refusal: str | None = None
    """In its own words, if it made nothing."""
    model: Model | None = None
    """The file that it wrote. Each builtin op that is still there stays on the CPU."""


class Stack:
    """A subclass gives `name` and `label`, and overrides what it has."""

    name = ""
    """For --target, --runtime and --against."""
    label = ""
    without_it = "a table"
    """How it is judged where the real one is missing."""
    processor = "x86-64"
    """Whose CPU kernels it runs. Some defects are those of one processor."""
    messages: Sequence[str] = ()
    """Patterns for the lines that only it logs. Such a line makes it the target."""
    is_default = False
    """`check` judges it when no target is named."""
    is_compiler = False
    """It takes the whole file, and only its `compile` can say whether it does."""
    edge_types: Sequence[DType] = ()
    """The types that it takes at a model's inputs and outputs, if it does not take all."""
    gpu_of: str | None = None
    """The platform whose GPU it is."""

    def table(self, case: Any) -> Iterable[Any]:
        """The findings that need no real runtime. Faults of single nodes are defects `on=Stacks(name)` instead."""
        return ()

    def warnings(self, case: Any) -> Iterable[Any]:
        """The findings that matter to an app that names no stack, and may use this one."""
        return ()

    def unknowns(self) -> Sequence[str]:
        """What its table cannot say."""
        return ()

    def missing(self) -> str | None:
        """Why the real one cannot be run on this computer."""
        return "reflite has no runner for it"

    def install(self) -> None:
        """Set the real one up in the cache."""
        raise UsageError(f"There is nothing to install for {self.name}: {self.missing() or 'it runs here already'}.")

    def runners(self, work: int = 0, variant: str | None = None) -> Sequence[Any]:
        """A `Backend` for each variant, the most usual first, or for the named one. `work` is in multiply-adds."""
        return ()

    def compile(self, model: Model) -> Compiled:
        raise NotImplementedError

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stack) and self.name == other.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return f"<Stack {self.name}>"


def needs_a_float_interface(stack: Stack | None, model: Model) -> bool:
    """It refuses the type of a quantized input or output."""
    if stack is None or not stack.edge_types:
        return False
    edges = (model.main.tensors[index] for index in (*model.main.inputs, *model.main.outputs))
    return any(tensor.quant and tensor.dtype not in stack.edge_types for tensor in edges)


S = TypeVar("S", bound=type[Stack])
_STACKS: dict[str, Stack] = {}


def stack(declared: S) -> S:
    """Offer a `Stack` class as a target of every command."""
    _STACKS[declared.name] = declared()
    return declared


def all_stacks() -> dict[str, Stack]:
    """By their names. reflite's own are loaded like plugins, since they use the floors above this one."""
    importlib.import_module("reflite.stacks")
    load_installed_plugins()
    return dict(sorted(_STACKS.items()))

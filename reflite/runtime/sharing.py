"""One program for each model, while a job looks at the same few models again and again. That saves preparing them."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from reflite.model.edit import has_effects
from reflite.model.graph import Model
from reflite.runtime.program import Program

_KEPT = 2
"""A repair has a model before it, and one after."""
_shared: ContextVar[list[Program] | None] = ContextVar("shared", default=None)
_results: ContextVar[tuple[Model, dict[Hashable, dict[Any, Any]]] | None] = ContextVar("results", default=None)


@contextmanager
def sharing_programs() -> Iterator[None]:
    token = _shared.set([])
    try:
        yield
    finally:
        _shared.reset(token)


def program_for(model: Model) -> Program:
    """A model with state or control flow always gets a new one, since its runs leave traces."""
    shared = _shared.get()
    if known := next((each for each in shared or () if each.model is model), None):
        return known
    program = Program(model)
    if shared is not None and not any(has_effects(g, node) for g in model.subgraphs for node in g.nodes):
        shared[:] = [*shared, program][-_KEPT:]
    return program


@contextmanager
def sharing_results(model: Model) -> Iterator[None]:
    """Inside the block, `shared_for` remembers what is worked out about this one model."""
    token = _results.set((model, {}))
    try:
        yield
    finally:
        _results.reset(token)


def shared_for(model: Model, key: Hashable) -> dict[Any, Any]:
    """A place for results. It is a new one each time, unless the model's results are being shared."""
    shared = _results.get()
    return shared[1].setdefault(key, {}) if shared and shared[0] is model else {}

"""What every machine offers: run this model, and give me its tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from reflite.kernels.dtypes import Array
from reflite.model.graph import Model


@dataclass(frozen=True)
class Failure:
    kind: Literal["error", "crash", "timeout"]
    message: str
    """In the machine's own words."""
    node: int | None = None
    """The node that it blames, which need not be the one at fault."""


@dataclass(frozen=True)
class Run:
    tensors: Mapping[int, Array] = field(default_factory=dict)
    """By their numbers in the main subgraph: the outputs, and with `keep_all` whatever else the machine can show."""
    failure: Failure | None = None
    shapes: Mapping[int, tuple[int, ...]] = field(default_factory=dict)
    """The shapes that it reached, even if it then failed."""


class Backend(Protocol):
    """A model's failure is a result. Only a machine that cannot be had at all raises, with a `UsageError`."""

    @property
    def name(self) -> str: ...

    def run(self, model: Model, inputs: Sequence[Array], *, keep_all: bool = False) -> Run: ...

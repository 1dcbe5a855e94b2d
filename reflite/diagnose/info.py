"""What a caller must know of a model."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

from reflite.caller.contract import Contract, End, contract_of
from reflite.caller.snippets import snippets
from reflite.inputs.feed import GivenShapes, feeds_for
from reflite.model.format.read import ModelSource, load


@dataclass(frozen=True)
class Info:
    """What `info` finds."""

    signatures: tuple[Contract, ...]
    code: Mapping[str, str]
    """By language, the lines that feed and read the first signature."""

    @property
    def inputs(self) -> tuple[End, ...]:
        return self.signatures[0].inputs

    @property
    def outputs(self) -> tuple[End, ...]:
        return self.signatures[0].outputs


def info(model: ModelSource, *, shapes: GivenShapes = None, signature: str | None = None) -> Info:
    """Each input's and output's role, true shape, layout and range, as far as the file shows them."""
    loaded = load(model)
    contracts = tuple(map(contract_of, feeds_for(loaded, shapes=shapes, signature=signature)))
    path = os.fspath(model) if loaded.path and isinstance(model, str | os.PathLike) else "model.tflite"
    return Info(contracts, {} if shapes else snippets(contracts[0], path))

"""A user's function or object as a backend."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from reflite.backends.protocol import Backend, Failure, Run
from reflite.backends.source.python import SourceFunction, takes
from reflite.errors import UsageError
from reflite.kernels.dtypes import OPAQUE, STRING, Array
from reflite.model.format.write import content_of
from reflite.model.graph import Model
from reflite.policy.nodes import Tolerance

Runner = Callable[[bytes, Sequence[Array]], Sequence[Array]]
"""Takes the content of a .tflite file and its inputs, and returns its outputs in order."""


class Function(Backend):
    def __init__(self, function: Runner) -> None:
        self.name, self.function = str(getattr(function, "__name__", "the function")), function

    def adapted(self, model: Model, inputs: Sequence[Array], tolerance: Tolerance) -> Backend:
        """A source with two inputs looks like a `Runner`. It is taken for one unless it works only as a source."""
        if takes(self.function, len(inputs)) and self.run(model, inputs).failure:
            source = SourceFunction(self.function).adapted(model, inputs, tolerance)
            with suppress(UsageError):
                source.run(model, inputs)
                return source
        return self

    def run(self, model: Model, inputs: Sequence[Array], *, keep_all: bool = False) -> Run:
        if keep_all:  # it shows only outputs
            inner = (index for index in model.main.producers if model.main.tensors[index].dtype not in OPAQUE)
            model = model.with_outputs([*model.main.outputs, *inner])
        try:
            results = [np.asarray(y) for y in self.function(bytes(content_of(model)), list(inputs))]
        except Exception as error:  # its failure is the result
            return Run(failure=Failure("error", f"{type(error).__name__}: {error}"))
        if len(results) != len(model.main.outputs):
            return Run(failure=Failure("crash", f"It gave {len(results)} of {len(model.main.outputs)} outputs."))
        results = [y.astype(STRING) if y.dtype.kind == "S" else y for y in results]
        return Run(dict(zip(model.main.outputs, results, strict=True)))


class Wrapped(Backend):
    """Any object with a `name` and a `run`. One that computes in float16 says so in `precision`."""

    def __init__(self, inner: Any) -> None:
        self.name, self._inner = inner.name, inner
        self.fidelity = "half" if getattr(inner, "precision", None) in ("fp16", "mixed") else "reordered"

    def run(self, model: Model, inputs: Sequence[Array], *, keep_all: bool = False) -> Run:
        run: Run = self._inner.run(model, inputs, keep_all=keep_all)
        return run

    def close(self) -> None:
        getattr(self._inner, "close", lambda: None)()

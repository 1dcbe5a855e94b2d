"""The real TFLite Micro, from its wheel, in a child process."""

import math
import re
from collections.abc import Sequence

import numpy as np

from reflite.backends.process.child import Child, ChildDied, python_module
from reflite.backends.process.official import DEFAULT_TIMEOUT, START_SECONDS
from reflite.backends.protocol import Backend, Failure, Run
from reflite.errors import UsageError
from reflite.extras import require_extra
from reflite.kernels.dtypes import OPAQUE, Array
from reflite.kernels.shape import shape_text
from reflite.model.format.write import content_of
from reflite.model.graph import Model
from reflite.model.nesting import never_written
from reflite.targets.target import Target

_SPARE_ARENA = 32 << 20


class RealMicro(Backend):
    """It has every op that Micro has, with the portable kernels, and an arena that is always large enough."""

    name = "micro"
    target = Target(micro=True)

    def __init__(self, timeout: float = DEFAULT_TIMEOUT, remembers: bool = False) -> None:
        require_extra("tflite_micro", "Running the real TFLite Micro")
        self.timeout = timeout
        self._remembers = remembers
        self._child = Child(python_module(f"{__name__}_worker"))

    def run(self, model: Model, inputs: Sequence[Array], *, keep_all: bool = False) -> Run:
        graph = model.main
        if keep_all:
            inner = sorted(graph.producers.keys() - never_written(model))
            model = model.with_outputs([*graph.outputs, *(t for t in inner if graph.tensors[t].dtype not in OPAQUE)])
        return self._ask(model, [value.shape for value in inputs], inputs, invoke=True)

    def allocate(self, model: Model, shapes: Sequence[Sequence[int]]) -> Run:
        return self._ask(model, shapes, [], invoke=False)

    def planned_bytes(self, model: Model) -> int | None:
        """What its planner takes for tensors and scratch buffers. None if it refuses the model."""
        return self._allocated(model, "head")

    def arena_bytes(self, model: Model) -> int | None:
        """All that it takes of the arena. None if it refuses the model."""
        return self._allocated(model, "total")

    def _allocated(self, model: Model, part: str) -> int | None:
        self.allocate(model, [model.main.tensors[index].shape for index in model.main.inputs])
        found = re.search(rf"Arena allocation {part} (\d+)", self._child.log)
        return int(found[1]) if found else None

    def remembering(self) -> Backend:
        return RealMicro(self.timeout, remembers=True)

    def close(self) -> None:
        self._child.close()

    def _ask(self, model: Model, shapes: Sequence[Sequence[int]], inputs: Sequence[Array], *, invoke: bool) -> Run:
        graph = model.main
        for tensor, shape in zip((graph.tensors[index] for index in graph.inputs), shapes, strict=False):
            if tensor.shape != tuple(shape):
                stored, given = shape_text(tensor.shape), shape_text(tuple(shape))
                return Run(failure=Failure("error", f"Micro cannot resize {tensor.name!r} from {stored} to {given}."))
        self._load_runtime()
        values = sum(math.prod(tensor.shape) for each in model.subgraphs for tensor in each.tensors)
        request = {"invoke": invoke, "outputs": len(graph.outputs), "remember": self._remembers}
        request["arena"] = min(_SPARE_ARENA + 16 * values, 2**31 - 1)  # its planner counts in 32 bits
        content = np.frombuffer(content_of(model), np.uint8)
        try:
            reply, outputs = self._child.ask(request, [content, *inputs], self.timeout)
        except ChildDied as died:
            return Run(failure=died.failure)
        if "error" in reply:
            message = "\n".join([*filter(None, map(str.strip, self._child.log.splitlines())), reply["error"]])
            blamed = re.findall(r"\(number (\d+)f?\) failed", message)
            return Run(failure=Failure("error", message, int(blamed[-1]) if blamed else None))
        tensors = dict(zip(graph.outputs, outputs, strict=False))
        return Run(tensors, shapes={index: value.shape for index, value in tensors.items()})

    def _load_runtime(self) -> None:
        """Apart from any model, so that a broken import is never taken for the model's fault."""
        if not self._child.is_running:
            try:
                self._child.ask({}, [], START_SECONDS)
            except ChildDied as died:
                raise UsageError(f"The real TFLite Micro does not start here: {died}") from None

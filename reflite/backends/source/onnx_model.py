"""An ONNX model, run on onnxruntime in a child process."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from reflite.backends.process.child import Child, ChildDied, python_module
from reflite.backends.source.backend import Source, is_numbered, layout_notes
from reflite.backends.source.layouts import channels_first, channels_last
from reflite.backends.source.trace import Trace
from reflite.errors import UsageError
from reflite.extras import require_extra
from reflite.kernels.dtypes import Array
from reflite.kernels.shape import Shape, shape_text
from reflite.model.graph import Model
from reflite.policy.nodes import Fidelity


class OnnxModel(Source):
    def __init__(self, path: Path, timeout: float) -> None:
        for module in ("onnxruntime", "onnx"):
            require_extra(module, "Comparing with an ONNX model")
        if not path.is_file():
            raise UsageError(f"Cannot read {path}: there is no such file. Check the path.")
        self.name, self.path, self.timeout = path.name, path, timeout
        self._child = Child(python_module("reflite.backends.process.onnx_worker"), {"ORT_DISABLE_TELEMETRY": "1"})

    def traces(self, model: Model, inputs: dict[str, Array]) -> Iterator[Trace]:
        wanted = self._ask({"run": False}, [])[0]["inputs"]
        if len(wanted) != len(inputs):
            raise UsageError(
                f"{self.name} has {len(wanted)} inputs and the model has {len(inputs)}, so it is not its source. "
                "If the model has several signatures, choose one with --signature."
            )
        by_name = Trace(inputs)
        names = [by_name.named_like(name) for name, _ in wanted]
        rest = (name for name in inputs if name not in names)
        values = [inputs[name or next(rest)] for name in names]
        choices = [self._layouts(name, value, dims) for (name, dims), value in zip(wanted, values, strict=True)]
        for pick in range(min(max(map(len, choices), default=1), 2)):
            reply, arrays = self._ask({"run": True}, fed := [each[min(pick, len(each) - 1)] for each in choices])
            is_fixed = all(len(each) == 1 for each in choices)  # by the shapes that it declares
            notes = layout_notes(values, fed, self.name)
            tensors = dict(zip(reply["names"], arrays, strict=True))
            yield Trace(tensors, reply["outputs"], [] if is_fixed else notes, bool(notes))

    def fidelity_on(self, model: Model) -> Fidelity:
        return "half" if self._ask({"run": False}, [])[0]["is_half"] else super().fidelity_on(model)

    def unnamed(self, inputs: dict[str, Array]) -> list[str]:
        named = {Trace(inputs).named_like(name) for name, _ in self._ask({"run": False}, [])[0]["inputs"]}
        return [] if is_numbered(inputs) else [name for name in inputs if name not in named]

    def close(self) -> None:
        self._child.close()

    def _layouts(self, name: str, value: Array, dims: Sequence[int | None] | None) -> list[Array]:
        shape = None if dims is None else Shape(dims)
        moved = [value, channels_first(value), channels_last(value)] if value.ndim > 2 else [value]
        if fitting := [each for each in moved if shape is None or shape.admits(each.shape)]:
            return fitting
        if shape is not None and shape.size == value.size:
            return [value.reshape(shape.static)]
        raise UsageError(
            f"Input {name!r} of {self.name} is {shape}, and the model's is {shape_text(value.shape)}. "
            "Check that it is the model's source, or give the size with --shape."
        )

    def _ask(self, request: dict[str, Any], arrays: Sequence[Array]) -> tuple[dict[str, Any], list[Array]]:
        try:
            reply, values = self._child.ask({"path": str(self.path), **request}, arrays, self.timeout)
        except ChildDied as died:
            reply, values = {"error": str(died)}, []
        if error := reply.get("error"):
            raise UsageError(f"onnxruntime cannot run {self.path}, so there is nothing to compare with: {error}")
        return reply, values

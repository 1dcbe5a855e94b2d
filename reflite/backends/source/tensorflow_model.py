"""A SavedModel folder or a .keras file, run on the user's own TensorFlow in a child process."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from reflite.backends.process.child import Child, ChildDied, python_module
from reflite.backends.protocol import Run
from reflite.backends.source.backend import Source
from reflite.backends.source.trace import Trace
from reflite.errors import UsageError
from reflite.extras import installed
from reflite.kernels.dtypes import Array
from reflite.model.graph import Model


def is_tensorflow_source(path: Path) -> bool:
    return path.suffix.lower() == ".keras" or (path / "saved_model.pb").is_file()


class TensorFlowModel(Source):
    def __init__(self, path: Path, timeout: float) -> None:
        if not path.exists():
            raise UsageError(f"Cannot read {path}: there is no such file. Check the path.")
        if not installed("tensorflow"):
            raise UsageError(
                f"Comparing with {path} needs TensorFlow, which is not installed. Install reflite beside the "
                "TensorFlow that made it, or save its outputs with numpy.savez and give that file."
            )
        self.name, self.path, self.timeout = path.resolve().name, path, timeout
        self._signature = ""
        quiet = {"TF_CPP_MIN_LOG_LEVEL": "2", "CUDA_VISIBLE_DEVICES": "-1"}
        self._child = Child(python_module("reflite.backends.process.tensorflow_worker"), quiet)

    def run(self, model: Model, inputs: Sequence[Array], *, keep_all: bool = False) -> Run:
        self._signature = next((each.key for each in model.signatures_of(0)), "")
        return super().run(model, inputs)

    def traces(self, model: Model, inputs: dict[str, Array]) -> Iterator[Trace]:
        wanted = self._input_names() or list(inputs)
        if len(wanted) != len(inputs):
            raise UsageError(
                f"{self.name} has {len(wanted)} inputs and the model has {len(inputs)}, so it is not its source. "
                "If the model has several signatures, choose one with --signature."
            )
        names = [Trace(inputs).named_like(name) for name in wanted]
        rest = (name for name in inputs if name not in names)
        reply, arrays = self._ask(True, [inputs[name or next(rest)] for name in names])
        yield Trace(dict(zip(reply["names"], arrays, strict=True)), reply["outputs"])

    def unnamed(self, inputs: dict[str, Array]) -> list[str]:
        named = {Trace(inputs).named_like(name) for name in self._input_names()}
        return [name for name in inputs if name not in named]

    def close(self) -> None:
        self._child.close()

    def _input_names(self) -> list[str]:
        """None are known of a subclassed Keras model."""
        return self._ask(False, [])[0]["inputs"] or []

    def _ask(self, run: bool, arrays: Sequence[Array]) -> tuple[dict[str, Any], list[Array]]:
        request = {"path": str(self.path), "signature": self._signature, "run": run}
        try:
            reply, values = self._child.ask(request, arrays, self.timeout)
        except ChildDied as died:
            reply, values = {"error": str(died)}, []
        if error := reply.get("error"):
            raise UsageError(f"TensorFlow cannot run {self.path}, so there is nothing to compare with: {error}")
        return reply, values

"""Tensors that were saved on a device or in a framework."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from reflite.backends.protocol import Run
from reflite.backends.source.backend import Source
from reflite.backends.source.matching import Walk
from reflite.backends.source.trace import Trace
from reflite.backends.stored import computed_by_name
from reflite.errors import UsageError, printable
from reflite.inputs.files import read_archive, read_array
from reflite.inputs.given import input_names
from reflite.kernels.dtypes import FLOAT16, Array
from reflite.model.graph import Model
from reflite.policy.nodes import Fidelity


class Dump(Source):
    """An .npy of one output, or an .npz, whose keys may be tensors' names or numbers, or arr_N for output N."""

    needs_given_inputs = True

    def __init__(self, path: Path) -> None:
        self.name, self.path = path.name, path

    def _arrays(self) -> dict[str, Array]:
        return {"arr_0": read_array(self.path)} if self._is_one_array else read_archive(self.path)

    @property
    def _is_one_array(self) -> bool:
        return self.path.suffix.lower() == ".npy"

    def fidelity_on(self, model: Model) -> Fidelity:
        is_half = any(value.dtype == FLOAT16 for value in self._arrays().values())
        return "half" if is_half else self.fidelity

    def traces(self, model: Model, inputs: dict[str, Array]) -> Iterator[Trace]:
        fed = input_names(model)
        tensors = {key: value for key, value in self._arrays().items() if key not in fed}
        yield Trace(tensors, list(tensors) if self._is_one_array else ())

    def pins(self, model: Model, trace: Trace) -> dict[int, str]:
        graph = model.main
        if self._is_one_array and len(graph.outputs) > 1:
            return {}  # it is paired by its values, or else by its size
        numbers = {str(index): index for index in graph.producers}
        # numpy.savez numbers its arguments whatever they are, so those are outputs only if there are no more.
        if f"arr_{len(graph.outputs)}" not in trace.tensors:
            numbers |= {f"arr_{position}": index for position, index in enumerate(graph.outputs)}
        numbers |= {name: index for s in model.signatures if s.subgraph == 0 for name, index in s.outputs}
        numbers |= computed_by_name(graph)
        return {numbers[key]: key for key in trace.tensors if key in numbers}

    def expected(self, trace: Trace, unmatched: Sequence[str], walk: Walk) -> list[str]:
        return list(unmatched)

    def run(self, model: Model, inputs: Sequence[Array], *, keep_all: bool = False) -> Run:
        run = super().run(model, inputs)
        if run.matches and not run.tensors:
            keys = ", ".join(run.matches.unmatched[:3]) or "only inputs"
            raise UsageError(
                f"None of the keys of {self.path} ({printable(keys)}) names a tensor that the "
                "model computes, or has the values of one. Check the inputs, or use the names that `reflite shapes "
                "--json` lists, or tensor numbers."
            )
        return run

"""Tensors that were saved on a device or in a framework."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from reflite.backends.protocol import Run
from reflite.backends.source.backend import Source
from reflite.backends.source.matching import Walk
from reflite.backends.source.trace import Trace
from reflite.backends.stored import computed_by_name
from reflite.errors import UsageError, printable
from reflite.inputs.files import read_archive
from reflite.inputs.given import input_names
from reflite.kernels.dtypes import FLOAT16, Array
from reflite.model.graph import Model
from reflite.policy.nodes import Fidelity


class Dump(Source):
    """An .npz. A key may be a tensor's name or number, a signature's name, or arr_N for output N; or anything else."""

    needs_given_inputs = True

    def __init__(self, path: Path) -> None:
        self.name, self.path = path.name, path

    def fidelity_on(self, model: Model) -> Fidelity:
        is_half = any(value.dtype == FLOAT16 for value in read_archive(self.path).values())
        return "half" if is_half else self.fidelity

    def traces(self, model: Model, inputs: dict[str, Array]) -> Iterator[Trace]:
        fed = input_names(model)
        yield Trace({key: value for key, value in read_archive(self.path).items() if key not in fed})

    def pins(self, model: Model, trace: Trace) -> dict[int, str]:
        graph = model.main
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

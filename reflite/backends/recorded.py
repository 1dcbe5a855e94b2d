"""Backends that hold the tensors of one model: a recording, and a second model, which is matched by name."""

from collections.abc import Mapping, Sequence
from functools import cached_property

from reflite.backends.local import Local
from reflite.backends.protocol import Backend, Run
from reflite.backends.stored import as_real, as_stored, computed_by_name
from reflite.errors import UsageError
from reflite.kernels.dtypes import Array
from reflite.model.binding import has_quantized_tensors
from reflite.model.entries import alone
from reflite.model.graph import ABSENT, Model, Subgraph
from reflite.policy.nodes import Fidelity


class Recording(Backend):
    """It gives the same tensors whatever it is asked."""

    is_real = runs_any_model = False

    def __init__(self, name: str, tensors: Mapping[int, Array]) -> None:
        self.name, self._tensors = name, tensors

    def run(self, model: Model, inputs: Sequence[Array], *, keep_all: bool = False) -> Run:
        return Run(self._tensors)


class SecondModel(Backend):
    """Another form of the same network, such as the float one that a quantized model was made from."""

    is_real = runs_any_model = False

    def __init__(self, name: str, model: Model, machine: Backend | None = None) -> None:
        self.name, self._model, self._machine = name, model, machine or Local()

    def fidelity_on(self, model: Model) -> Fidelity:
        return "exact" if self.is_stored_like(model) else "half"

    def is_original_of(self, model: Model) -> bool:
        return has_quantized_tensors(model) and not has_quantized_tensors(self._model)

    def is_stored_like(self, model: Model) -> bool:
        """With the same types and scales, nothing but a fault makes the two differ."""

        def forms(graph: Subgraph) -> list[object]:
            tensors = graph.tensors
            return [
                (
                    [tensors[t].dtype for t in node.inputs if t != ABSENT],
                    [(tensors[t].dtype, tensors[t].quant) for t in node.outputs],
                )
                for node in graph.nodes
            ]

        return forms(model.main) == forms(self._model.main)

    def remembering(self) -> Backend:
        return SecondModel(self.name, self._model, Local().remembering())

    def counterpart(self, model: Model, subgraph: int) -> Backend | None:
        """The signature of the same name, or the subgraph that is called in the same turn."""
        keys = [each.key for each in model.signatures_of(subgraph)]
        if keys or not subgraph:
            twin = next((self._signatures[key] for key in keys if key in self._signatures), None if subgraph else 0)
        else:
            ours, theirs = ([n for node in m.main.nodes for n in node.called_subgraphs] for m in (model, self._model))
            twin = theirs[ours.index(subgraph)] if len(ours) == len(theirs) and subgraph in ours else None
        return None if twin is None else SecondModel(self.name, alone(self._model, twin)[0])

    @cached_property
    def _signatures(self) -> dict[str, int]:
        return {each.key: each.subgraph for each in self._model.signatures}

    def run(self, model: Model, inputs: Sequence[Array], *, keep_all: bool = False) -> Run:
        ours, theirs = model.main, self._model.main
        if (len(ours.inputs), len(ours.outputs)) != (len(theirs.inputs), len(theirs.outputs)):
            raise UsageError(
                f"{self._model!r} and {model!r} differ in their inputs or outputs, so they cannot be compared."
            )
        sources = _paired(self._model, model, "inputs")
        values = dict(zip(ours.inputs, inputs, strict=True))
        fed = [as_stored(as_real(values[sources[i]], ours, sources[i]), theirs, i) for i in theirs.inputs]
        run = self._machine.run(self._model, fed, keep_all=keep_all)
        if run.failure:
            raise UsageError(f"{self.name} does not run, so there is nothing to compare with: {run.failure.message}")
        names = computed_by_name(theirs)
        twins = {index: names[name] for name, index in computed_by_name(ours).items() if name in names}
        if self.is_stored_like(model):  # a copy needs no names
            nodes = zip(ours.nodes, theirs.nodes, strict=True)
            twins = {t: twin for a, b in nodes for t, twin in zip(a.outputs, b.outputs, strict=True)} | twins
        twins |= _paired(model, self._model, "outputs")
        return Run({i: as_real(run.tensors[twin], theirs, twin) for i, twin in twins.items() if twin in run.tensors})


def _paired(one: Model, other: Model, side: str) -> Mapping[int, int]:
    """The other model's tensor for each input or output: by signature or tensor name if all match, else by position."""

    def namings(model: Model) -> list[dict[str, int]]:
        published = next((dict(getattr(s, side)) for s in model.signatures if s.subgraph == 0), {})
        return [published, {model.main.tensors[index].name: index for index in getattr(model.main, side)}]

    for mine, theirs in zip(namings(one), namings(other), strict=True):
        if mine.keys() == theirs.keys() and set(mine.values()) == set(getattr(one.main, side)):
            return {mine[name]: theirs[name] for name in mine}
    return dict(zip(getattr(one.main, side), getattr(other.main, side), strict=True))

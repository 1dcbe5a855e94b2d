"""The model's outputs against the expected answer, as an app would read them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from reflite.backends.protocol import Matches
from reflite.backends.source.layouts import channels_last
from reflite.backends.stored import as_real
from reflite.compare.relations import activations, axis_orders, in_words, output_relation
from reflite.kernels.dtypes import Array
from reflite.measure.gap import gap_between
from reflite.measure.origins import maker_of
from reflite.runtime.program import Program
from reflite.runtime.site import Site, sites_of

_MOST_FLATTENS = 4
_NEVER_FUSED = ("softmax", "log-softmax", "sigmoid", "exp", "L2 normalization")


@dataclass(frozen=True)
class Related:
    """How the expected answer follows from the model's."""

    message: str
    node: int | None = None
    """The node that must change, if there is one."""
    clears_nodes: bool = True
    """No node's arithmetic can be the cause."""


@dataclass(frozen=True)
class Answers:
    program: Program
    inputs: Sequence[Array]
    outputs: Mapping[int, Array]
    matches: Matches
    name: str
    """Of the other side."""
    bound: float

    def relation(self) -> Related | None:
        """None if they agree, or if no relation accounts for every output that differs."""
        differing = [t for t in self.matches.answers if t in self.outputs and not self._agrees(t, self.outputs[t])]
        if not differing:
            return None
        if reordered := self._reordered(differing):
            return reordered
        found = [related for tensor in differing if (related := self._transformed(tensor))]
        if len(found) == len(differing):
            message = " ".join(each.message for each in found)
            return Related(message, clears_nodes=all(each.clears_nodes for each in found))
        return next(self._flattens(), None) if self.matches.shows_only_outputs else None

    def _real(self, tensor: int, value: Array) -> Array:
        return np.asarray(as_real(value, self.program.model.main, tensor), np.float64)

    def _position(self, tensor: int) -> int:
        return self.program.model.main.outputs.index(tensor)

    def _is_near(self, ours: Array, theirs: Array) -> bool:
        return gap_between(ours.ravel(), theirs.ravel()).error <= self.bound

    def _agrees(self, tensor: int, value: Array) -> bool:
        ours, theirs = self._real(tensor, value), self._real(tensor, self.matches.answers[tensor])
        # A converter that takes images with channels last gives them so, too.
        is_moved = self.matches.moved_inputs or (theirs.ndim > 3 and theirs.shape != ours.shape)
        return self._is_near(ours, theirs) or (is_moved and self._is_near(ours, channels_last(theirs)))

    def _reordered(self, differing: Sequence[int]) -> Related | None:
        free, pairs = list(differing), []
        for tensor in differing:
            ours = self._real(tensor, self.outputs[tensor])
            other = next((t for t in free if self._is_near(ours, self._real(tensor, self.matches.answers[t]))), None)
            if other is None:
                return None
            free.remove(other)
            pairs.append(f"output {self._position(tensor)} is its {self.matches.names[other]!r}")
        return Related(
            f"Every value is right, but {self.name} has the outputs in another order: {', '.join(pairs)}. "
            "Converters reorder outputs, so read them by their names in the signature."
        )

    def _transformed(self, tensor: int) -> Related | None:
        ours, theirs = self._real(tensor, self.outputs[tensor]), self._real(tensor, self.matches.answers[tensor])
        output, only_outputs = f"output {self._position(tensor)}", self.matches.shows_only_outputs
        shapes = dict.fromkeys([ours.shape, self._unflattened(tensor) or ours.shape])
        for shape in shapes:
            if relation := output_relation(ours, theirs, self.bound, shape):
                kinds = {transform.name.partition(":")[0] for transform in relation}
                is_outside = kinds <= {"axes", *_NEVER_FUSED}
                return Related(f"{self.name} holds {output} {in_words(relation)}.", None, only_outputs or is_outside)
        for activation in activations(theirs.shape) if theirs.size == ours.size > 1 else ():
            with np.errstate(all="ignore"):
                distance = np.abs(activation.apply(theirs).ravel() - ours.ravel()).max()
            if distance < self.bound * np.ptp(ours):
                message = f"The model does more: its {output} is that of {self.name} {activation.words}."
                return Related(message, None, only_outputs)
        return None

    def _unflattened(self, tensor: int) -> tuple[int, ...] | None:
        site = maker_of(self.program.plan([value.shape for value in self.inputs]), tensor)
        if site and site.output.is_static and site.output.size == self.outputs[tensor].size:
            return site.output.shape.static
        return None

    def _flattens(self) -> Iterator[Related]:
        """A flatten inside the model that gives the expected answer once it reads its operand in another order."""
        plan = self.program.plan([value.shape for value in self.inputs])
        sites = [s for s in sites_of(plan, "RESHAPE") if s.is_valid and s.input(0).is_static and s.output.is_static]
        for site in [site for site in sites if site.output.rank == 2 < site.input(0).rank][-_MOST_FLATTENS:]:
            for order in axis_orders((-1, *site.input(0).shape.static[1:])):
                outputs = self._with_changed(site, order.apply)
                if all(self._agrees(tensor, outputs[tensor]) for tensor in self.matches.answers):
                    shown = order.words.replace("[-1,", "[N,")
                    message = f"It flattens in another order than {self.name}. The outputs agree once it reads its"
                    yield Related(f"{message} operand {shown}.", site.index)

    def _with_changed(self, site: Site, change: Callable[[Array], Array]) -> dict[int, Array]:
        self.program.state.clear()
        frame = self.program.start(self.inputs)
        for step in self.program.steps(frame):
            if (step.subgraph, step.number) == site.place:
                frame.assign(site.node.outputs[0], change(step.outputs[0]).reshape(step.outputs[0].shape))
        return dict(zip(site.graph.outputs, frame.outputs, strict=True))

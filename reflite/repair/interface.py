"""`fix --io` and `fix --layout`: changing a model's interface, and proving that it means the same."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from reflite.backends.stored import as_real, as_stored
from reflite.errors import UsageError, counted
from reflite.inputs.feed import Feed, feeds_for
from reflite.inputs.hints import layout_of
from reflite.kernels.dtypes import Array, DType, type_name
from reflite.measure.gap import output_error
from reflite.model.entries import entries
from reflite.model.format.metadata import stated_outputs
from reflite.model.format.write import has_appended_bytecode
from reflite.model.graph import Model
from reflite.model.numbering import needs_its_plan, without_numbered_metadata
from reflite.policy.roundings import rounded_tensors
from reflite.policy.sizes import rewrite_bound
from reflite.repair.verify import Verification, refused
from reflite.repair.work import Attempt
from reflite.rewrites.interface import ORDERS, TYPES, images_to_move, with_io, with_layout
from reflite.runtime.failure import NodeError
from reflite.runtime.program import Program

_GENERATED_CALLS = 3


@dataclass(frozen=True)
class Changed:
    model: Model
    feeds: list[Feed]
    """The user's inputs, as the new interface takes them."""
    attempt: Attempt


def have_same_types(model: Model, repaired: Model) -> bool:
    """At their inputs and outputs. Some repairs give an output another type."""
    return _end_types(repaired) == _end_types(model)


def _end_types(model: Model) -> list[DType]:
    graphs = (model.subgraphs[entry.subgraph] for entry in entries(model))
    return [graph.tensors[index].dtype for graph in graphs for index in (*graph.inputs, *graph.outputs)]


def with_interface(
    model: Model, feeds: Sequence[Feed], io: str | None, layout: str | None, seed: int
) -> Changed | None:
    """None if the model has that interface already. Every signature changes, whichever of them are fed."""
    for flag, value, known in (("--io", io, TYPES), ("--layout", layout, ORDERS)):
        if value is not None and value not in known:
            raise UsageError(f"{flag} {value!r} is not one of {', '.join(known)}.")
    if io is None and layout is None:
        return None
    if needs_its_plan(model) or has_appended_bytecode(model):
        raise UsageError("This file was compiled for an NPU. Change the interface of the model from before that step.")
    shapes = (model.subgraphs[e.subgraph].tensors[t].shape for e in entries(model) for t in e.view(model).main.inputs)
    if layout and not any(map(layout_of, shapes)):
        raise UsageError("No input has 4 axes with 1, 3 or 4 channels, so there is no image whose layout could change.")
    given = {feed.entry.subgraph: feed for feed in feeds}
    changed, steps = model, dict[int, "_Step"]()
    for entry in entries(model):
        feed = given.get(entry.subgraph) or feeds_for(model, signature=entry.name or None)[0]
        steps[entry.subgraph] = step = _Step.of(feed, entry.view(changed), io, layout, seed)
        changed = entry.view(step.after)
    if all(step.after is step.before for step in steps.values()):
        return None
    changed = without_numbered_metadata(changed)
    verifications = [step.verified(seed) for step in steps.values()]
    worst = max(verifications, key=lambda each: (not each.passed, each.difference))
    title = " and ".join(filter(None, (io and f"{io} inputs and outputs", layout and f"{layout.upper()} images")))
    summary = "; ".join(dict.fromkeys(line for step in steps.values() for line in step.differences()))
    first = steps[feeds[0].entry.subgraph]
    adapted = [feed.adapted(feed.entry.view(changed), steps[feed.entry.subgraph].fed, first.fed) for feed in feeds]
    adapted = [replace(new, shapes=steps[new.entry.subgraph].shapes) for new in adapted]
    return Changed(changed, adapted, Attempt("interface", f"the app needs {title}", summary, worst))


@dataclass(frozen=True)
class _Step:
    """The change of one signature. The models are views of it."""

    feed: Feed
    before: Model
    after: Model
    order: tuple[int, ...]
    moved_inputs: Sequence[int]
    moved_outputs: Sequence[int]
    is_calibrated: bool
    """An end got a scale that the file did not hold."""

    @classmethod
    def of(cls, feed: Feed, before: Model, io: str | None, layout: str | None, seed: int) -> "_Step":
        after, inputs, outputs = before, list[int](), list[int]()
        ranges = cache(partial(_ranges, feed, seed))
        if io:
            after = with_io(after, TYPES[io], partial(_range_of, feed, ranges))
        if layout:
            inputs = [after.main.inputs.index(index) for index in images_to_move(after, layout)]
            # A label file names the places on the last axis, so those must stay there.
            labelled = [position for position, stated in stated_outputs(before).items() if stated.labels]
            after, outputs = with_layout(after, layout, labelled if layout == "nchw" else ())
        return cls(
            feed, before, after, ORDERS[layout] if layout else (), inputs, outputs, ranges.cache_info().currsize > 0
        )

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(
            tuple(shape[axis] for axis in self.order) if position in self.moved_inputs else shape
            for position, shape in enumerate(self.feed.shapes)
        )

    def fed(self, position: int, value: Array) -> Array:
        """What an app passes to the new model, for this input of the old one."""
        old, new = self.before.main, self.after.main
        if value.dtype != new.tensors[new.inputs[position]].dtype:
            value = as_stored(as_real(value, old, old.inputs[position]).astype("f"), new, new.inputs[position])
        return value.transpose(self.order) if position in self.moved_inputs else value

    def verified(self, seed: int) -> Verification:
        old, new = self.before.main, self.after.main
        programs, rounded = (Program(self.before), Program(self.after)), rounded_tensors(self.after, 0)
        worst, runs = 0.0, 0
        for call in self.feed.calls(seed, _GENERATED_CALLS):
            try:
                wanted = programs[0].run(call.arrays)
                got = programs[1].run([self.fed(position, value) for position, value in enumerate(call.arrays)])
            except NodeError as failure:
                return refused(f"it cannot be verified, since {failure}. Repair that first")
            for position, (before, after) in enumerate(zip(wanted, got, strict=True)):
                before = before.transpose(self.order) if position in self.moved_outputs else before
                index = new.outputs[position]
                is_rounded = index in rounded or before.dtype != after.dtype
                real = as_real(after, new, index), as_real(before, old, old.outputs[position])
                error = output_error(*real, rounded=is_rounded)
                if error > rewrite_bound(exact=False, rounded=is_rounded):
                    return refused(f"output {position} would move by {error:.2g} of its peak, on {call.name}")
                worst = max(worst, error)
            runs += 1
        remarks = ["that is in real numbers"] if worst else []
        if self.is_calibrated:
            remarks.append(f"the new scales cover {counted(runs, 'sample')}, and larger values will be clipped")
        return Verification(True, runs, worst, tuple(remarks))

    def differences(self) -> list[str]:
        old, new = self.before.main, self.after.main
        pairs = zip((*old.inputs, *old.outputs), (*new.inputs, *new.outputs), strict=True)
        return [
            f"{after.name!r} is now {type_name(after.dtype)} {after.open_shape}"
            + (f" with {after.quant}" if after.quant and after.quant.scales.size else "")
            for before, after in ((old.tensors[a], new.tensors[b]) for a, b in pairs)
            if (before.dtype, before.shape) != (after.dtype, after.shape)
        ]


def _range_of(feed: Feed, ranges: Callable[[], dict[int, tuple[float, float]]], index: int) -> tuple[float, float]:
    if feed.is_random:
        raise UsageError(
            f"The file holds no scale for {feed.model.main.tensors[index].name!r}, and one from generated values "
            "would be a guess. Give real inputs with --samples."
        )
    return ranges()[index]


def _ranges(feed: Feed, seed: int) -> dict[int, tuple[float, float]]:
    graph, program, found = feed.model.main, Program(feed.model), dict[int, tuple[float, float]]()
    for call in feed.calls(seed):
        values = (*call.arrays, *program.run(call.arrays))
        for index, value in zip((*graph.inputs, *graph.outputs), values, strict=True):
            if value.dtype.kind == "f":
                low, high = found.get(index, (0.0, 0.0))
                found[index] = float(np.min(value, initial=low)), float(np.max(value, initial=high))
    return found

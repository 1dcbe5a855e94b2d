"""Holding another backend's results against ours, node by node."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from reflite.backends.choose import BackendChoice, backend_named
from reflite.backends.protocol import Backend, Failure
from reflite.compare.localize import first_bad_node
from reflite.compare.lockstep import is_identical, lockstep
from reflite.errors import LimitError, UsageError
from reflite.fuzz.examples import Example
from reflite.fuzz.generators.values import UNCARRIED
from reflite.fuzz.mutations import Mutant
from reflite.fuzz.unchecked import is_unchecked
from reflite.fuzz.witness import Ours, Witnesses
from reflite.kernels.dtypes import BOOL, OPAQUE, Array
from reflite.model.format.read import load
from reflite.model.format.write import to_bytes
from reflite.model.graph import Model
from reflite.model.nesting import keeps_state
from reflite.model.walk import upstream
from reflite.policy.nodes import Tolerance
from reflite.precision.expectation import on_values
from reflite.runtime.failure import NodeError
from reflite.runtime.program import Program
from reflite.runtime.site import Site, sites_of
from reflite.runtime.steps import Step
from reflite.targets.target import Target

Against = BackendChoice
Status = Literal["agrees", "known", "differs", "declined", "skipped"]
"""Declined: a backend that need not take every model refused this one. Skipped: nothing could be compared."""
TIMEOUT = 20.0
_NOT_IN_REFERENCE = ("STABLEHLO_AND", "STABLEHLO_SHIFT_LEFT", "STABLEHLO_CASE")


@dataclass(frozen=True)
class Outcome:
    status: Status
    kind: str = ""
    """How it differs: value, shape, error, crash, timeout, refusal, inference or round-trip. If known, the code."""
    op: str = ""
    message: str = ""


@dataclass(frozen=True)
class _OurRun:
    model: Model
    inputs: Sequence[Array]
    values: Mapping[int, Array]
    sites: Sequence[Site]
    nodes: Mapping[int, Ours]
    """Those that ran."""
    refusal: NodeError | None

    @classmethod
    def of(cls, model: Model, inputs: Sequence[Array]) -> "_OurRun":
        program, steps, refusal = Program(model), list[Step](), None
        frame = program.start(inputs, keep=True)
        try:
            steps.extend(step for step in program.steps(frame) if not step.callers)
        except NodeError as error:
            refusal = error
        sites = [site.holding(frame.values) for site in sites_of(frame.plan)]
        nodes = {step.number: Ours(sites[step.number], step.inputs, step.outputs) for step in steps}
        return cls(model, inputs, frame.values, sites, nodes, refusal)


class Judge:
    def __init__(self, against: Against, exact: bool | None = None, timeout: float = TIMEOUT) -> None:
        self.backend = backend_named(against, timeout)
        if not self.backend.runs_any_model:
            raise UsageError(f"{self.backend.name} cannot run other models. Name a runtime, such as reference.")
        fidelity = self.backend.fidelity
        self.tolerance = Tolerance(
            "exact" if exact else "reordered" if exact is False and fidelity == "exact" else fidelity
        )
        self.target = self.backend.target if self.backend.is_real else None
        self._departures = self.target.departures if self.target else []
        self._peers: list[Backend] = []
        self._witnesses = Witnesses(timeout)

    @property
    def takes_everything(self) -> bool:
        """The current official kernels define which models are valid."""
        return self.target in (Target(kernels="reference"), Target(kernels="builtin"))

    def compare(self, example: Example, calls: int = 1) -> Outcome:
        """With several `calls`, a model that keeps state is run again on the same inputs."""
        written = _showing_every_result(example.model)
        model = load(to_bytes(written))
        if model != written:
            return Outcome("differs", "round-trip", example.subjects[0][0], "The model reads back changed.")
        ours, inputs = _OurRun.of(model, example.inputs), example.inputs
        if fatal := self._known(ours, ours.sites, "crash"):  # it may also leave the process alive, its memory spoiled
            return fatal
        backend = self._backend_for(model)
        run = backend.run(model, inputs)
        if run.failure and run.failure.kind == "crash":
            run = backend.run(model, inputs)  # in a new process, in case an earlier model had spoiled the old one
        if refusal := ours.refusal:
            if run.failure and refusal.is_refusal:
                return Outcome("skipped", "invalid", refusal.node.op, refusal.reason)
            return Outcome("differs", "refusal", refusal.node.op, f"reflite alone fails: {refusal.reason}.")
        if run.failure:
            return self._known_on_gpu(ours, failed=True) or self._failed(backend, run.failure, ours)
        same = all(i in run.tensors and is_identical(run.tensors[i], ours.values[i]) for i in model.main.outputs)
        difference = None if same else self._first_difference(ours, Program(model), run.tensors)
        if difference and difference.status == "differs":
            difference = self._known_on_gpu(ours, failed=False) or difference
        later = self._later_calls(backend, ours, calls) if calls > 1 and not difference else None
        return difference or later or _unsound_inference(Program(model), ours.values) or Outcome("agrees")

    def compare_mutant(self, mutant: Mutant) -> Outcome:
        """For a model that may be invalid. What the official Prepare refuses, reflite must; the rest is compared."""
        example = mutant.example
        model, op = load(to_bytes(example.model)), example.subjects[0][0]
        try:
            ours = _OurRun.of(model, example.inputs)
        except LimitError:
            return Outcome("skipped", "too-large", op)
        if (refusal := ours.refusal) and not refusal.is_refusal:
            return Outcome("differs", "refusal", op, str(refusal))
        if not refusal and (known := self._known(ours, ours.sites, "crash")):
            return known
        backend, shapes = self._backend_for(model), [value.shape for value in example.inputs]
        allocation = backend.allocate(model, shapes)
        if allocation and allocation.failure and allocation.failure.kind == "crash" and not refusal:
            allocation = backend.allocate(model, shapes)
        if failure := allocation.failure if allocation else None:
            accepted = Outcome("differs", "acceptance", op, f"reflite runs what is refused: {failure.message}")
            return Outcome("agrees", "refused") if refusal else self._known(ours, ours.sites, "error") or accepted
        if not refusal:
            return self.compare(example)
        if is_unchecked(op, mutant.change):  # the official run is undefined, and may spoil its process
            return Outcome("skipped", "unchecked", op, refusal.reason)
        if backend.run(model, example.inputs).failure:
            return Outcome("agrees", "refused")
        return Outcome("differs", "refusal", op, f"reflite alone refuses a changed {mutant.change}: {refusal.reason}.")

    def _later_calls(self, backend: Backend, ours: _OurRun, calls: int) -> Outcome | None:
        if not keeps_state(ours.model) or any(each.applies(site) for site in ours.sites for each in self._departures):
            return None
        if (twin := backend.remembering()) is None:
            return None
        program = Program(ours.model)
        with twin:
            for call in range(calls):
                run = twin.run(ours.model, ours.inputs)
                found = (
                    self._failed(twin, run.failure, ours)
                    if run.failure
                    else self._first_difference(ours, program, run.tensors)
                )
                if found:
                    return replace(found, message=f"In call {call + 1}: {found.message}")
        return None

    def close(self) -> None:
        for backend in self.backend, *self._peers:
            backend.close()
        self._witnesses.close()

    def _backend_for(self, model: Model) -> Backend:
        lacks_an_op = any(node.op in _NOT_IN_REFERENCE for node in model.main.nodes)
        if lacks_an_op and self.target == Target(kernels="reference"):
            self._peers = self._peers or self.backend.peers()
            return next(peer for peer in self._peers if peer.target == Target(kernels="builtin"))
        return self.backend

    def _known(self, ours: _OurRun, sites: Iterable[Site], effect: str) -> Outcome | None:
        """A known defect at one of these nodes. It counts only if a witness confirms our result there."""
        table = [each for each in self._departures if each.effect == effect]
        site, code = next(((s, each.code) for s in sites for each in table if each.applies(s)), (None, ""))
        return None if site is None else self._witnessed(ours, site, code)

    def _witnessed(self, ours: _OurRun, site: Site, code: str) -> Outcome:
        node = ours.nodes.get(site.index)
        testimony = node and self._witnesses.heard(node, ours.inputs, ours.values)
        if not testimony:
            return Outcome("skipped", code, site.op)
        if testimony.fault:
            message = f"{self.backend.name} has the defect {code} here. By {testimony.witness}: {testimony.fault}."
            return Outcome("differs", "witness", site.op, message)
        return Outcome("known", code, site.op)

    def _known_on_gpu(self, ours: _OurRun, *, failed: bool) -> Outcome | None:
        """A delegate's defects are found in its graph, not at single nodes. So a witness is heard on every node."""
        if not (self.target and self.target.delegate):
            return None
        model, inputs = ours.model, ours.inputs
        verdict = on_values(self.target.delegation(model, [x.shape for x in inputs]), model, [inputs]).verdict
        causes = [(verdict.error.rule or verdict.error.stage, verdict.error.node)] if verdict.error else []
        causes = causes if failed else [(fault.code, fault.node) for fault in verdict.faults]
        if not causes:
            return None
        code, index = causes[0]
        doubts = (each for site in ours.sites if (each := self._witnessed(ours, site, code)).status != "known")
        known = Outcome("known", code, model.main.nodes[index or 0].op)
        return min(doubts, key=lambda each: each.status != "differs", default=known)

    def _failed(self, backend: Backend, failure: Failure, ours: _OurRun) -> Outcome:
        model, inputs, sites = ours.model, ours.inputs, ours.sites
        index = failure.node if failure.node is not None and failure.node < len(sites) else None
        is_tabled = self.takes_everything or (self.target and self.target.trusts_the_file)  # it has no op versions
        expected = failure.kind == "error" and not is_tabled
        if index is None and len(sites) > 1 and not expected:
            index = first_bad_node(backend, model, inputs, lambda run: run.failure is not None)
        site = sites[index or 0]
        causes = [sites[above] for above in sorted(upstream(model.main, site.index))]  # a wrong value can fail later
        if known := self._known(ours, [site], "error") or self._known(ours, causes, "wrong"):
            return known
        return Outcome("declined" if expected else "differs", failure.kind, site.op, failure.message)

    def _first_difference(self, ours: _OurRun, program: Program, theirs: Mapping[int, Array]) -> Outcome | None:
        """Each node gets the other side's results as its inputs, so that no error is counted twice."""
        inputs = ours.inputs
        graph, values = program.model.main, dict(zip(program.model.main.inputs, inputs, strict=True))
        for pair in lockstep(program, inputs, theirs, follow=True):
            values |= pair.ours
            # The CAST that carries a narrow type out stands for the node that made it.
            source = pair.site.producer() if pair.site.op == "CAST" else None
            site = source if source and pair.site.input(0).dtype in UNCARRIED else pair.site
            for index in (index for index in pair.ours if index in graph.outputs):
                if index not in theirs:
                    return Outcome("skipped", "unreadable", site.op)
                tolerance = Tolerance("half") if self.backend.rounds_each_step(site) else self.tolerance
                if fault := tolerance.outlier(site.holding(values), theirs[index], values[index], pair.operands):
                    kind = "shape" if theirs[index].shape != values[index].shape else "value"
                    message = f"Node {site.index} ({site.op}) on {self.backend.name} gives {fault}."
                    known = self._known(ours, (suspect.holding(values) for suspect in _suspects(site)), "wrong")
                    return known or Outcome("differs", kind, site.op, message)
            values |= pair.theirs
        return None


def check(example: Example, against: Against = "reference", *, exact: bool | None = None) -> None:
    """Raise AssertionError unless a backend or a function gives the example's results, node by node.

    It is given the model with every node's result as an output. With `exact` it must equal the reference kernels, and
    without it quantized values may be one step off. By default only the reference kernels are held to be exact.
    """
    if isinstance(against, str) and (against, exact) not in _JUDGES:
        _JUDGES[against, exact] = Judge(against, exact)
    outcome = (_JUDGES[against, exact] if isinstance(against, str) else Judge(against, exact)).compare(example)
    if outcome.status in ("differs", "declined"):
        raise AssertionError(f"{outcome.message}\n{example!r}")


_JUDGES: dict[tuple[str, bool | None], Judge] = {}
"""Kept, since each starts a process."""


def _suspects(site: Site) -> list[Site]:
    """A boolean scalar that was never written may read back as right, and still not act so."""
    positions = (n for n in range(len(site.node.inputs)) if site.has_input(n) and site.input(n).dtype == BOOL)
    return [site, *filter(None, (site.producer(n) for n in positions if site.input(n).dims == ()))]


def _showing_every_result(model: Model) -> Model:
    graph = model.main
    inner = (index for index in graph.producers if graph.tensors[index].dtype not in (*OPAQUE, *UNCARRIED))
    return model.with_outputs([*graph.outputs, *inner])


def _unsound_inference(program: Program, values: Mapping[int, Array]) -> Outcome | None:
    """What is inferred while the inputs' dimensions are open must admit the shapes of the run."""
    graph = program.model.main
    if not any(graph.tensors[index].signature for index in graph.inputs):
        return None
    plan = program.plan([graph.tensors[index].open_shape for index in graph.inputs])
    for error in plan.errors:
        return Outcome("differs", "inference", error.node.op, f"With open dimensions, reflite fails: {error.reason}.")
    for index, node in graph.producers.items():
        if (dims := plan.specs[index].dims) is not None and not dims.admits(values[index].shape):
            message = f"reflite infers {dims} for tensor {index}, and then makes {list(values[index].shape)}."
            return Outcome("differs", "inference", graph.nodes[node].op, message)
    return None

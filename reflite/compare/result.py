"""What `diff` finds."""

import math
from dataclasses import dataclass, field

from reflite.issues.effect import Basis, Result
from reflite.measure.coverage import Coverage
from reflite.measure.gap import Gap
from reflite.notebook import html_table
from reflite.policy.sizes import is_damage


@dataclass(frozen=True, slots=True)
class NodeDiff:
    """One node on two backends."""

    index: int
    op: str
    tensor: int
    """The output of the node that differs most."""
    name: str
    own: Gap | None
    """Its error when it is given the other side's inputs. None where that could not be done."""
    total: Gap | None
    """Its error in a plain run, inherited error included."""
    allowed: float
    """The largest own error that counts as agreement."""
    subgraph: int = 0
    layer: str = ""
    """Its name in the source model, if the file says."""

    @property
    def excess(self) -> float:
        """Its own error, in multiples of what is allowed."""
        error = self.own.error if self.own else 0.0
        return error / self.allowed if self.allowed else math.inf if error else 0.0

    @property
    def diverges(self) -> bool:
        return self.own is not None and self.own.error > self.allowed


@dataclass(frozen=True)
class Divergence:
    """The first place at which two backends differ."""

    node: int | None
    """None if the fault belongs to the whole file."""
    op: str | None
    kind: str
    """One of "value", "shape", "error", "crash", "timeout"; "hidden" if keeping every tensor hides it; or "relation" if
    the expected answer is the model's in another form."""
    message: str
    subgraph: int = 0
    side: str | None = None
    """The name of the backend that fails, for an error, a crash or a timeout."""
    layer: str = ""
    span: tuple[int, ...] = ()
    """The nodes in which the fault lies: several, if the tensors between them could not be compared."""
    callers: tuple[tuple[int, int], ...] = ()
    """The (subgraph, node) of each node that it is inside, outermost first."""
    signature: str = ""
    sample: str | None = None
    """The sample or the call that shows it, if there were several."""

    @property
    def order(self) -> tuple[float, ...]:
        """Sorts those of one signature as they run. A body runs before its caller ends."""
        return (*(node for _, node in self.callers), self.node or 0, math.inf)

    @property
    def place(self) -> str:
        if self.node is None:
            return "the outputs" if self.kind == "relation" else "no one node"
        what = ", ".join(filter(None, (self.op, self.layer)))
        return f"node {self.node}{f' of subgraph {self.subgraph}' if self.subgraph else ''} ({what})"


@dataclass(frozen=True, slots=True)
class SampleDiff:
    """One call on two backends."""

    name: str
    signature: str
    output_error: float | None
    """As a share of the peak. None if no output was compared."""
    excess: float
    """That of its worst node."""
    diverges: bool
    result: Result = "right"
    """Of its outputs, had every node agreed."""


@dataclass(frozen=True)
class Matched:
    """How many of the model's computed tensors were found in a source or a dump."""

    tensors: int
    of: int
    unmatched: tuple[str, ...]
    """The other side's tensors that were not found."""


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `diff` finds."""

    base: str
    against: str
    nodes: tuple[NodeDiff, ...]
    first_divergence: Divergence | None
    random_inputs: bool
    notes: tuple[str, ...] = ()
    coverage: Coverage = field(default_factory=Coverage)
    samples: tuple[SampleDiff, ...] = ()
    matched: Matched | None = None
    basis: Basis = "emulated"

    @property
    def result(self) -> Result:
        if first := self.first_divergence:
            return "fails" if first.side else "wrong"
        results = {sample.result for sample in self.samples}
        if "wrong" in results:
            return "wrong"
        # Generated inputs are drawn again until one gives a usable output.
        is_earned = "right" in results if self.random_inputs else results == {"right"}
        return "right" if is_earned else "unknown"

    @property
    def agrees(self) -> bool:
        return self.first_divergence is None

    @property
    def drift(self) -> float:
        """How far the outputs are apart though every node agrees, as a share of their peak. 0 if that is little."""
        worst = max((sample.output_error or 0.0 for sample in self.samples), default=0.0)
        return worst if self.agrees and (is_damage(worst) or self.result == "wrong") else 0.0

    def least_passing(self, in_steps: bool) -> float:
        """The smallest tolerance under which every integer, or every float, node would agree."""
        return max((n.own.error for n in self.nodes if n.own and n.own.in_steps == in_steps), default=0.0)

    def __repr__(self) -> str:
        first = self.first_divergence
        verdict = f"first diverges at {first.place}" if first else "agrees"
        verdict += " node by node, but the outputs differ" if self.drift else ""
        if not first and self.coverage.not_examined:
            verdict += f", without examining {self.coverage.not_examined[0]}"
        return f"<Comparison of {self.base} with {self.against}: {verdict}>"

    def _repr_html_(self) -> str:
        ranked = sorted(self.nodes, key=lambda row: not row.diverges)
        rows = (
            (
                f"{n.subgraph}:{n.index}" if n.subgraph else n.index,
                n.op,
                n.layer or n.name,
                n.own or "",
                n.total or "",
                ("diverges" if n.diverges else ""),
            )
            for n in ranked
        )
        return html_table(self, ("node", "op", "tensor", "own error", "total error", ""), rows, len(ranked))

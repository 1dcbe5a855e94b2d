"""What a GPU delegate does with a model. Node and tensor numbers are those of one subgraph."""

from dataclasses import dataclass
from typing import Literal

Outcome = Literal["full", "partial", "none", "fails"]
Expectation = Literal["right", "wrong", "fails"]
Evidence = Literal["measured", "replayed", "read", "reported"]
"""Seen on the real delegate, read in its source, or only reported by its users."""
BACKENDS = ("opencl", "opengl")
"""The classic delegate tries them in this order."""
FailureStage = Literal["load", "prepare", "gate", "build", "transform", "backend"]


@dataclass(frozen=True, slots=True)
class BrokenRule:
    rule: str
    """The rule's name, as in the manual."""
    message: str
    """The delegate's own words."""
    reason: str
    """Ours: the tensor, the value and the limit."""
    tensor: int | None = None
    wants_constant: bool = False
    """The rule counts the operands that are not constants, so folding may satisfy it."""


@dataclass(frozen=True, slots=True)
class NodeVerdict:
    index: int
    op: str
    broken: tuple[BrokenRule, ...] = ()
    """Every rule that it breaks. The delegate stops at the first."""
    unpacks_float16: bool = False
    """A DEQUANTIZE of a float16 constant. It is refused without a word, and harmless: its readers bypass it."""
    work: int = 0
    """Multiply-adds, or for an op without any the values that it touches."""

    @property
    def supported(self) -> bool:
        return not self.broken

    @property
    def message(self) -> str:
        return self.broken[0].message if self.broken else ""

    @property
    def reason(self) -> str:
        return self.broken[0].reason if self.broken else ""


@dataclass(frozen=True, slots=True)
class Partition:
    """Supported nodes that can run as one step."""

    nodes: tuple[int, ...]
    delegated: bool
    work: int


@dataclass(frozen=True, slots=True)
class DelegateError:
    stage: FailureStage
    message: str
    """The delegate's own words. Empty for a crash, which leaves none."""
    reason: str
    node: int | None = None
    tensor: int | None = None
    crashes: bool = False
    """The whole process dies."""
    rule: str = ""


@dataclass(frozen=True, slots=True)
class DynamicTensor:
    """The first tensor whose size the runtime knows only while it runs."""

    tensor: int
    node: int | None
    """The node that makes it."""
    operand: int | None
    """The tensor that would have to be constant, if there is one."""
    reason: str


@dataclass(frozen=True, slots=True)
class GpuWarning:
    """Something that the delegate accepts and then gets wrong, or that only some devices refuse."""

    code: str
    node: int | None
    text: str
    evidence: Evidence
    message: str = ""
    """What the device would log, if anything."""
    tensor: int | None = None
    effect: str = "wrong"
    """One of wrong, error and crash, or unknown where it only makes the verdict less sure."""
    backend: str | None = None
    """The only backend that has it, if any."""
    replayed: bool = False
    """A run on the emulator shows the wrong values."""

    @property
    def is_note(self) -> bool:
        """It rests on users' reports alone, or only states a doubt. It changes no expectation."""
        return self.evidence == "reported" or self.effect == "unknown"


@dataclass(frozen=True, slots=True)
class Crossing:
    """A tensor that is copied between the processors in mid-run."""

    tensor: int
    to: Literal["gpu", "cpu"]
    size_bytes: int


@dataclass(frozen=True, slots=True)
class Stranding:
    """The refused nodes that keep most work off the GPU: all those of one op that break the same rule."""

    node: int
    """The one of them to look at first."""
    alike: tuple[int, ...]
    """All of them."""
    nodes_gained: int
    share_gained: float
    """How much more of the arithmetic would be on the GPU if they were supported."""


@dataclass(frozen=True)
class Verdict:
    """What a GPU delegate takes, refuses and fails on."""

    delegate: str
    backend: str | None
    outcome: Outcome
    delegated: tuple[int, ...]
    """The nodes that the delegate claims. If it then fails to build them, they are still listed here."""
    nodes: tuple[NodeVerdict, ...]
    partitions: tuple[Partition, ...] = ()
    error: DelegateError | None = None
    dynamic: DynamicTensor | None = None
    warnings: tuple[GpuWarning, ...] = ()
    gpu_share: float = 0.0
    """The share of the arithmetic that is in the claimed nodes, from 0 to 1."""
    crossings: tuple[Crossing, ...] = ()
    stranding: Stranding | None = None
    lost_outputs: tuple[int, ...] = ()
    """Tensors that the delegate owes to the rest of the model and never writes."""
    other_subgraphs: int = 0
    """How many the file has besides this one."""
    subgraph: int = 0
    called: "tuple[Verdict, ...]" = ()
    """The verdicts on the subgraphs that this one calls. The delegate is applied to each by itself."""
    log: tuple[str, ...] = ()
    """What the device would print, a line each."""

    @property
    def refused(self) -> tuple[NodeVerdict, ...]:
        """The nodes that the delegate objects to, without the harmless DEQUANTIZEs of float16 constants."""
        return tuple(node for node in self.nodes if node.broken and not node.unpacks_float16)

    @property
    def delegates_bodies(self) -> bool:
        return not self.error and any(each.delegated for each in self.called)

    @property
    def faults(self) -> tuple[GpuWarning, ...]:
        """The warnings that are more than notes, on its backend or else on the one that is tried first."""
        return self.faults_on(self.backend or BACKENDS[0])

    def faults_on(self, backend: str) -> tuple[GpuWarning, ...]:
        return tuple(each for each in self.warnings if not each.is_note and each.backend in (None, backend))

    @property
    def is_built(self) -> bool:
        """The delegate starts, in the subgraphs that are called too. Only then is there a run to emulate."""
        return not self.error and all(each.is_built for each in self.called)

    @property
    def expect(self) -> Expectation:
        """Whether the outputs will be the CPU's, apart from rounding. It fails if no outputs come at all.

        Without a backend this is OpenCL's result, since OpenGL is only the fallback.
        """
        return self.expect_on(self.backend or BACKENDS[0])

    def expect_on(self, backend: str) -> Expectation:
        verdicts = (self, *self.called)
        effects = {fault.effect for verdict in verdicts for fault in verdict.faults_on(backend)}
        if effects - {"wrong"} or not self.is_built:
            return "fails"
        return "wrong" if effects else "right"

"""What every backend offers: run this model, and give me its tensors."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from typing_extensions import Self

from reflite.kernels.dtypes import Array
from reflite.model.graph import Model
from reflite.policy.nodes import Fidelity, Tolerance
from reflite.runtime.program import Program
from reflite.runtime.site import Site
from reflite.targets.target import Target


@dataclass(frozen=True)
class Failure:
    """Why a backend did not finish a run."""

    kind: Literal["error", "crash", "timeout"]
    message: str
    """In the backend's own words."""
    node: int | None = None
    """The node that it blames, which need not be the one at fault."""
    out_of_memory: bool = False
    """Its process ran out of memory, which says nothing of the model."""
    is_our_own: bool = False
    """One of reflite's kernels could not do its job, which says nothing of the model either."""


@dataclass(frozen=True)
class Matches:
    """How the tensors of a source or a dump were found in the model."""

    names: Mapping[int, str]
    """The other side's name for each tensor that was found."""
    unmatched: tuple[str, ...]
    """The other side's tensors that were not."""
    notes: tuple[str, ...] = ()
    not_examined: tuple[str, ...] = ()
    answers: Mapping[int, Array] = field(default_factory=dict)
    """The other side's value for each output, in its own layout."""
    moved_inputs: bool = False
    """The other side took the inputs in another layout."""
    shows_only_outputs: bool = False


@dataclass(frozen=True)
class Run:
    """What a backend shows of one run."""

    tensors: Mapping[int, Array] = field(default_factory=dict)
    """By their numbers in the main subgraph: the outputs, and with `keep_all` whatever else the backend can show."""
    failure: Failure | None = None
    shapes: Mapping[int, tuple[int, ...]] = field(default_factory=dict)
    """The shapes that it reached, even if it then failed."""
    matches: Matches | None = None
    seconds: float = 0.0
    """The processor time of the invoke, if the backend measures it."""


class Backend:
    """Something that runs a model and shows its tensors. A subclass gives `name` and `run`, and says what it is.

    A model's failure is a result. Only a backend that cannot be had at all raises, with a `UsageError`.
    """

    name = "backend"
    fidelity: Fidelity = "reordered"
    target: Target | None = None
    """The runtime that it is or stands in for, if that is one of those that reflite knows."""
    is_real = True
    """It is a runtime itself: it has its target's defects, and may run otherwise when it keeps every tensor."""
    runs_any_model = True
    """False if it only holds the tensors of one model."""
    needs_given_inputs = False
    """Its tensors were recorded for particular inputs."""
    timeout = 300.0
    """The seconds that one run may take, if it can be stopped."""

    def run(self, model: Model, inputs: Sequence[Array], *, keep_all: bool = False) -> Run:
        raise NotImplementedError

    def allocate(self, model: Model, shapes: Sequence[Sequence[int]]) -> Run | None:
        """Its shapes or its failure without a run. None if it cannot stop there."""
        return None

    def program(self, model: Model, shapes: Sequence[Sequence[int]]) -> Program | None:
        """The model on its kernels, if those can be stepped."""
        return None

    def delegated(self, model: Model, shapes: Sequence[Sequence[int]]) -> Collection[int] | None:
        """The nodes that its delegate takes. None if it has no delegate, or cannot say."""
        return None

    def fidelity_on(self, model: Model) -> Fidelity:
        return self.fidelity

    def rounds_each_step(self, site: Site) -> bool:
        """It computes this node in float16 throughout, where reflite rounds only the result."""
        return False

    def is_original_of(self, model: Model) -> bool:
        """It computes in float what the model has quantized."""
        return False

    def remembering(self) -> "Backend | None":
        """One like it whose runs are consecutive calls of one model, with its state kept. The caller closes it."""
        return None

    def counterpart(self, model: Model, subgraph: int) -> "Backend | None":
        """What stands against one subgraph, when that is run as a model of its own. None if it has nothing there."""
        return self if self.runs_any_model else None

    def adapted(self, model: Model, inputs: Sequence[Array], tolerance: Tolerance) -> "Backend":
        """Itself, set up for one comparison. Only the user's own bounds in `tolerance` count."""
        return self

    def peers(self) -> list["Backend"]:
        """Each kernel set of its runtime, to see which is the odd one out. The caller closes them."""
        return []

    def close(self) -> None:
        """Free what it holds. It starts again if it is used again."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

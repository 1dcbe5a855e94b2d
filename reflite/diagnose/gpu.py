"""Everything that `reflite gpu` finds out about a model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from typing_extensions import Unpack

from reflite.chance import same_draws
from reflite.errors import UsageError
from reflite.gpu_emulator.delegates import DELEGATES
from reflite.gpu_emulator.emulate import Emulator
from reflite.gpu_emulator.shaders.kernel_sets import DEVICES
from reflite.gpu_emulator.verdict import Expectation, Verdict
from reflite.inputs.feed import Feed, Given, GivenShapes, Samples, feeds_for
from reflite.kernels.dtypes import Array
from reflite.model.entries import Entry
from reflite.model.format.read import ModelSource, load
from reflite.policy.nodes import DAMAGE, computes_in_steps, require_tolerance
from reflite.precision.blame import Blame, are_all_nan, blame
from reflite.precision.constants import ConstantFault, constant_faults
from reflite.precision.expectation import Setting, on_values, settings, tried, worst
from reflite.precision.keep_float32 import Keep, search
from reflite.runtime.failure import NodeError
from reflite.runtime.steps import Progress
from reflite.targets.delegation import Decided
from reflite.targets.target import Target, TargetOptions

_MAIN = Entry("", 0)
_RUINED = 0.05
"""After an overflow or a NaN, an error above this share of the peak is no longer rounding."""


@dataclass(frozen=True)
class GpuSurvey:
    """What `gpu` finds."""

    verdict: Verdict
    constants: tuple[ConstantFault, ...] = ()
    blame: Blame | None = None
    keep: Keep | None = None
    random_inputs: bool = False
    """The blame rests on random values, which may be far from real ones."""
    not_run: str | None = None
    """Why there is no blame, though a precision was asked for."""
    precision: str = "fp32"
    device: str | None = None
    """The one that was asked for, or else the one on which float16 does worse."""
    entry: Entry = _MAIN
    """The signature that this is about. In its verdicts, that signature's subgraph is number 0."""
    others: "tuple[GpuSurvey, ...]" = ()
    """For the other signatures."""
    settings: tuple[Setting, ...] = ()
    untried: tuple[str, ...] = ()
    """The codes of defects that only some values bring out, where no inputs were given."""
    all_nan: bool = False
    """The outputs are NaN in float32 too, so that the blame says nothing."""
    spared: bool = False
    """The given inputs bring out none of the verdict's defects. Others may."""
    drifts: bool = False
    """Float16 moves an output by more than rounding may, with or without an overflow."""
    notes: tuple[str, ...] = ()
    """What was done to the given inputs, or left out of them, and what is not known of the target."""

    @property
    def is_out_of_range(self) -> bool:
        return bool(self.blame and any(fault.kind != "underflow" for fault in self.blame.faults))

    @property
    def own_expect(self) -> Expectation:
        is_ruined = self.drifts or (self.blame and self.is_out_of_range and self.blame.error > _RUINED)
        return worst(["right" if self.spared else self.verdict.expect, "wrong" if is_ruined else "right"])

    @property
    def expect(self) -> Expectation:
        """Over every signature: whether the outputs will be the CPU's, apart from rounding, or never come."""
        return worst(each.own_expect for each in (self, *self.others))

    @property
    def is_sound(self) -> bool:
        """The whole model is right on the GPU, and float16 neither leaves its range nor passes the tolerance."""
        has_fault = (
            self.is_out_of_range or self.drifts or self.all_nan or self.not_run or (self.keep and self.keep.nodes)
        )
        is_whole = self.verdict.outcome == "full" and self.verdict.expect == "right"
        return is_whole and not has_fault and all(each.is_sound for each in self.others)


def gpu(
    model: ModelSource,
    inputs: Given = None,
    *,
    shapes: GivenShapes = None,
    normalize: str | None = None,
    seed: int = 0,
    tolerance: float | None = None,
    progress: Progress | None = None,
    signature: str | None = None,
    samples: Samples = None,
    **target: Unpack[TargetOptions],
) -> GpuSurvey:
    """Whether a GPU delegate gets a model right, and what it takes. With a float16 precision, also that error."""
    precision = target["precision"] = target.get("precision") or ("fp32" if tolerance is None else "fp16")
    asked = Target.of(**target)
    if tolerance is not None:
        require_tolerance(tolerance)
        if precision == "fp32":
            raise UsageError("A tolerance is about float16's error. Choose the precision fp16 or mixed with it.")
    feeds = feeds_for(load(model), inputs, shapes, normalize, signature=signature, samples=samples)
    decided: Decided = {}
    first, *others = (survey_of(feed, asked, seed, tolerance, progress, decided) for feed in feeds)
    other_settings = tuple(settings(asked, feeds, seed, decided))
    notes = (*feeds[0].notes, *(f"Not examined: {gap}." for gap in asked.unknowns))
    return replace(first, others=tuple(others), settings=other_settings, notes=notes)


@same_draws()
def survey_of(
    feed: Feed,
    target: Target,
    seed: int = 0,
    tolerance: float | None = None,
    progress: Progress | None = None,
    decided: Decided | None = None,
) -> GpuSurvey:
    """Of one signature."""
    delegation, precision = target.delegation(feed.model, feed.shapes, decided), target.precision or "fp32"
    verdict = delegation.verdict
    survey = GpuSurvey(verdict, precision=precision, device=target.device, entry=feed.entry)
    if verdict.error or not verdict.delegated:
        return replace(survey, not_run="no node runs on the GPU" if target.uses_float16 else None)

    def emulator_on(device: str | None) -> Emulator:
        return Emulator(feed.model, delegation, target.profile, device, bool(target.infinite_float_capping))

    if feed.given or not feed.shapes:
        delegation = on_values(delegation, feed.model, (call.arrays for call in feed.calls(seed)))
        survey = replace(survey, verdict=delegation.verdict)
        if not feed.is_random and delegation.verdict.expect != "fails":
            verdict, spared = tried(emulator_on(target.device), (call.arrays for call in feed.calls(seed)))
            survey = replace(survey, verdict=verdict, spared=spared)
    else:
        survey = replace(survey, untried=tuple(dict.fromkeys(each.warning.code for each in delegation.suspicions)))
    if not target.uses_float16:
        return survey
    has_devices = DELEGATES[verdict.delegate].backends and target.backend != "opengl" and not target.device
    emulators = list(map(emulator_on, DEVICES if has_devices else [target.device]))
    survey = replace(survey, constants=constant_faults(emulators[0]))
    try:
        calls = feed.calls(seed) if feed.stream else [next(feed.calls(seed))]
        runs = (
            (each, call.arrays, *blame(each, call.arrays, precision, progress)) for call in calls for each in emulators
        )
        emulator, arrays, blamed, wanted = max(runs, key=lambda run: _harm(run[2], run[3]))
        keep = None if tolerance is None else search(emulator, arrays, blamed, wanted, tolerance, progress)
    except NodeError as error:
        return replace(survey, not_run=f"node {error.index} ({error.node.op}) does not run: {error.reason}")
    # One step of a quantized output can be any share of its peak.
    drifts = blamed.error > max(DAMAGE, tolerance or 0) and not computes_in_steps(feed.model.main)
    survey = replace(survey, blame=blamed, keep=keep, random_inputs=feed.is_random, device=emulator.gpu.device)
    return replace(survey, all_nan=are_all_nan(wanted), drifts=drifts)


def _harm(blamed: Blame, wanted: Sequence[Array]) -> tuple[bool, bool, bool, float]:
    """A harmless overflow in one sample must not hide the ruin of another."""
    overflows = any(fault.kind != "underflow" for fault in blamed.faults)
    return blamed.error > DAMAGE, overflows, not are_all_nan(wanted), blamed.error

"""`gpu`: the assessment on a GPU delegate, with what the delegate takes and what float16 does to each node."""

from dataclasses import dataclass, field, replace

from typing_extensions import Unpack

from reflite.assessment.assess import Part, assess
from reflite.assessment.trials import Trial
from reflite.chance import same_draws
from reflite.errors import UsageError
from reflite.gpu_emulator.verdict import Verdict
from reflite.inputs.feed import Feed, Given, GivenShapes, Samples, feeds_for
from reflite.issues import rules
from reflite.issues.effect import Basis, Result, result_of, worst_result
from reflite.issues.finding import Finding, flattened
from reflite.measure.coverage import Coverage
from reflite.model.entries import Entry
from reflite.model.format.read import ModelSource, load
from reflite.policy.outputs import Policy
from reflite.precision.blame import Blame, after
from reflite.precision.constants import ConstantFault, constant_faults
from reflite.precision.expectation import Setting, settings
from reflite.precision.keep_float32 import Keep, search
from reflite.runtime.failure import NodeError
from reflite.runtime.steps import Progress
from reflite.targets.target import Target, TargetOptions


@dataclass(frozen=True, kw_only=True)
class GpuSurvey:
    """What `gpu` finds."""

    verdict: Verdict
    entry: Entry
    """The signature that this is about. In its verdicts and findings, that signature's subgraph is number 0."""
    own_result: Result
    """Of this signature."""
    basis: Basis
    findings: tuple[Finding, ...] = ()
    coverage: Coverage = field(default_factory=Coverage)
    precision: str = "fp32"
    device: str | None = None
    """The one that was asked for, or else the one on which float16 does worse."""
    constants: tuple[ConstantFault, ...] = ()
    blame: Blame | None = None
    keep: Keep | None = None
    random_inputs: bool = False
    """The blame rests on random values, which may be far from real ones."""
    not_run: str | None = None
    """Why there is no blame, though a precision was asked for."""
    all_nan: bool = False
    """The outputs are NaN in float32 too."""
    others: "tuple[GpuSurvey, ...]" = ()
    """For the other signatures."""
    settings: tuple[Setting, ...] = ()
    untried: tuple[str, ...] = ()
    """The codes of defects that only some values trigger, where no inputs were given."""
    notes: tuple[str, ...] = ()
    """What was done to the given inputs, or left out of them."""

    @property
    def result(self) -> Result:
        """Over every signature."""
        return worst_result(each.own_result for each in (self, *self.others))

    @property
    def expect(self) -> Result:
        """Over every signature: whether the outputs will be the CPU's. Those may be wrong too, and `result` says so."""
        return worst_result(each.own_expect for each in (self, *self.others))

    @property
    def own_expect(self) -> Result:
        return result_of(each.effect for each in self.findings if not each.is_shared_with_the_cpu)

    @property
    def spared(self) -> bool:
        """The given inputs trigger none of the verdict's defects. Others may."""
        return self.own_expect == "right" and self.verdict.expect != "right"

    @property
    def drifts(self) -> bool:
        """Float16 moves an output by more than its bound, with or without an overflow."""
        of_float16 = (rules.FLOAT16_DRIFT, rules.FLOAT16_OVERFLOW)
        return any(each.rule in of_float16 and each.effect == "wrong" for each in self.findings)

    @property
    def is_out_of_range(self) -> bool:
        return bool(self.blame and any(fault.kind != "underflow" for fault in self.blame.faults))

    @property
    def is_sound(self) -> bool:
        """It is right and whole on the GPU, with no defect or overflow that other inputs could trigger."""
        is_whole = self.own_result == "right" and self.verdict.outcome == "full"
        has_risk = self.spared or self.is_out_of_range or bool(self.keep and self.keep.nodes)
        return is_whole and not has_risk and all(each.is_sound for each in self.others)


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
    target["precision"] = target.get("precision") or ("fp32" if tolerance is None else "fp16")
    asked, policy = Target.of(**target), Policy(tolerance)
    if tolerance is not None and not asked.uses_float16:
        raise UsageError("A tolerance is about float16's error. Choose the precision fp16 or mixed with it.")
    model = load(model)
    feeds = feeds_for(model, inputs, shapes, normalize, signature=signature, samples=samples)
    assessment = assess(model, asked, feeds, policy=policy, seed=seed)
    first, *others = (_survey(part, progress) for part in assessment.parts)
    return replace(
        first,
        basis=assessment.basis,
        coverage=assessment.coverage,
        others=tuple(others),
        settings=tuple(settings(asked, feeds, seed, {})),
        notes=(*feeds[0].notes, *(f"Not examined: {gap}." for gap in asked.unknowns)),
    )


def survey_of(feed: Feed, target: Target, seed: int) -> GpuSurvey:
    """Of one signature, for the report of another command."""
    return gpu(feed.entry.view(feed.model), [feed], seed=seed, **target.options)


@same_draws()
def _survey(part: Part, progress: Progress | None) -> GpuSurvey:
    case, target = part.case, part.case.target
    suspicions = case.delegation.suspicions if case.feed.is_random and not case.verdict.error else ()
    survey = GpuSurvey(
        verdict=case.verdict_on_values,
        entry=case.feed.entry,
        own_result=part.result,
        basis=part.basis,
        findings=tuple(flattened(part.findings)),
        precision=str(target.precision),
        device=target.device,
        untried=tuple(dict.fromkeys(each.warning.code for each in suspicions)),
    )
    if not target.uses_float16:
        return survey
    if not case.verdict.is_built or not (case.verdict.delegated or case.verdict.delegates_bodies):
        return replace(survey, not_run="no node runs on the GPU")
    survey = replace(survey, constants=constant_faults(target.emulator(case.model, case.feed.shapes)))
    try:
        return _with_blame(survey, part, progress)
    except NodeError as error:
        return replace(survey, not_run=f"node {error.index} ({error.node.op}) does not run: {error.reason}")


def _with_blame(survey: GpuSurvey, part: Part, progress: Progress | None) -> GpuSurvey:
    """On the worst sample and device."""
    case = part.case
    worst: Trial | None = max(part.trials, key=lambda trial: trial.error, default=None)
    variant = worst.variant if worst else case.target.variants()[-1]
    call = worst.call if worst and worst.call else next(case.feed.calls(case.seed))
    blame, keep = case.blame(variant, call, progress), None
    if case.policy.tolerance is not None:
        emulator = variant.emulator(case.model, [value.shape for value in call.arrays])
        earlier = case.calls_before(call)
        wanted = after(emulator.program("fp32"), earlier).run(call.arrays)
        keep = search(emulator, call.arrays, blame, wanted, case.policy.tolerance, progress, earlier)
    all_nan = not case.observed.usable and case.observed.not_finite is not None
    return replace(
        survey, blame=blame, keep=keep, random_inputs=case.feed.is_random, device=variant.device, all_nan=all_nan
    )

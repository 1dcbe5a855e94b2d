"""Applying the repairs for what `explain` finds, one at a time, each verified."""

import json
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from typing_extensions import Unpack

from reflite.assessment.assess import Assessment, assess
from reflite.assessment.budget import STATIC, Budget
from reflite.assessment.reference import Reference
from reflite.deadline import OutOfTime, check_time, until, within
from reflite.diagnose.explain import LogSource, parsed_log
from reflite.errors import UsageError
from reflite.files import PathLike, paths_in, refuse_to_overwrite, write_text
from reflite.inputs.feed import Given, GivenShapes, feeds_for
from reflite.inputs.samples import Samples, listed
from reflite.issues import rules
from reflite.issues.effect import Basis, Result, result_of, worst_result
from reflite.issues.finding import Finding, out_of_time
from reflite.issues.rules import require_code
from reflite.measure.coverage import Coverage, Tally
from reflite.model.edit import without_unused_subgraphs
from reflite.model.format.read import ModelSource, load, weight_paths
from reflite.model.format.write import content_of, has_appended_bytecode, to_bytes
from reflite.model.graph import Model
from reflite.model.numbering import needs_its_plan, numbered_metadata, without_numbered_metadata
from reflite.policy.outputs import Policy
from reflite.repair.command import Command
from reflite.repair.interface import Changed, have_same_types, with_interface
from reflite.repair.on_target import on_targets
from reflite.repair.output import Output
from reflite.repair.state import State
from reflite.repair.stays import Stay, stays
from reflite.repair.summary import Comparison, compared
from reflite.repair.verify import Verification, refused
from reflite.repair.work import Attempt, Work
from reflite.rewrites.assumptions import FINITE_VALUES, assumptions_named
from reflite.runtime.sharing import sharing_programs
from reflite.targets.names import targets_named
from reflite.targets.stack import needs_a_float_interface
from reflite.targets.target import Target, TargetOptions

_NOT_OF_THE_FILE = (
    rules.UNEXPLAINED,
    rules.INPUT_MISMATCH,
    rules.BUILD,
    rules.APP_SETUP,
    rules.BAD_FILE,
    rules.INTERFACE,
    rules.NAMED_IN_LOG,
)


@dataclass(frozen=True, repr=False)
class Fixed:
    """What `fix` did."""

    model: Model | None
    """None if nothing was repaired."""
    applied: tuple[Attempt, ...]
    rejected: tuple[Attempt, ...]
    remaining: tuple[Finding, ...]
    """The errors and warnings that are left."""
    official: Verification | None = None
    """How the finished file did on its targets."""
    coverage: Coverage = field(default_factory=Coverage)
    changes: Comparison | None = None
    stays: tuple[Stay, ...] = ()
    """The nodes that a target still objects to."""
    result: Result = "unknown"
    """The worst on its targets, of the file that the user ends up with."""
    basis: Basis = "table"
    causes: tuple[Finding, ...] = ()
    """What keeps that file from being right."""
    is_cut_short: bool = False
    """The time ran out before the repairs were done."""

    @property
    def is_sound(self) -> bool:
        """`check` would say right, and no repair was rejected."""
        return self.result == "right" and not self.rejected

    def __repr__(self) -> str:
        return f"<Fixed: {len(self.applied)} repairs, {len(self.rejected)} rejected, {len(self.remaining)} faults left>"


def fix(
    model: ModelSource,
    inputs: Given = None,
    *,
    output: PathLike | None = None,
    only: Collection[str] = (),
    log: LogSource = None,
    shapes: GivenShapes = None,
    normalize: str | None = None,
    seed: int = 0,
    tolerance: float | None = None,
    float_model: ModelSource | None = None,
    signature: str | None = None,
    samples: Samples = None,
    guess: bool = False,
    max_growth: float | None = None,
    assume: str | Iterable[str] = (),
    static: bool = False,
    seconds: float | None = None,
    command: str | Sequence[str] | None = None,
    io: str | None = None,
    layout: str | None = None,
    targets: str | Iterable[str] = (),
    **target: Unpack[TargetOptions],
) -> Fixed:
    """Repair the errors and warnings that `explain` finds under the same options, or those with the codes in `only`.

    `command` is the user's own tool: it gets each candidate's path in place of {}, and accepts it with exit status 0.

    The result goes to `output` only if something was repaired and passed verification. `targets` are further ones that
    the same file must meet, named as for `check`. `guess` allows a resize for which no truth exists, and `max_growth`
    is how many times larger the file, its arithmetic or its arena may get. `assume` vouches for the data: that it is
    "finite", or has "small-integers". With `static`, faults are sought only in the file and the tables, and no real
    runtime is started. Repairs are verified all the same. `io` ("float32", "int8" or "uint8") and `layout` ("nhwc"
    or "nchw") change the interface first. The `inputs` are those of the original. After `seconds`, it gives up.
    """
    for code in only:
        require_code(code)
    assumed = assumptions_named(assume)
    original, sources = load(model), listed(samples)[0]
    refuse_to_overwrite(
        output, original.path, *paths_in([model, float_model, inputs, sources, None if type(log) is str else log])
    )
    refuse_to_overwrite(output, *weight_paths(model, original))
    destination = None if output is None else Output.of(output, model, original.path)
    feeds = feeds_for(original, inputs, shapes, normalize, signature=signature, samples=sources or None)
    if (io or layout) and (log is not None or float_model is not None):
        raise UsageError(
            "A log or a float model is about the old interface. Use --io and --layout in a run of their own."
        )
    devices = _targets(Target.of(**target), [targets] if isinstance(targets, str) else targets)
    if (
        io is None
        and not (only or float_model)
        and any(needs_a_float_interface(each.stack, original) for each in devices)
    ):
        io, log = "float32", None  # a log is about the old interface
    with within(seconds) as limit:
        try:
            interface = with_interface(original, feeds, io, layout, seed)
        except OutOfTime as stop:
            raise OutOfTime(f"The new interface was not verified or written, since {stop}. {stop.remedy}") from None
    if interface and interface.attempt.verification.passed:
        original, feeds = interface.model, interface.feeds
    if command is not None:
        if static:
            raise UsageError("With --static nothing is started, so the command cannot judge. Leave out one of them.")
        judge = Target(stack=Command(command))
        devices = [judge] if devices == [Target()] and not targets else [*devices, judge]
    source = None if float_model is None else load(float_model)
    parsed, policy, reference = parsed_log(log), Policy(tolerance), Reference()
    asked = partial(assess, original, feeds=feeds, policy=policy, budget=STATIC, reference=reference, seed=seed)
    with until(limit), sharing_programs():
        # The log is of the first target.
        assessments = tuple(
            asked(target=each, log=None if number else parsed, float_model=source, also=frozenset(only))
            for number, each in enumerate(devices)
        )
        first = State(original, assessments, _fallbacks(assessments, lambda each: asked(target=each)))
        started = partial(Work, first, only, guess, max_growth, Budget(real_runtimes=not static), assumed)
        fixed = _finished(first, work := started(), static)
        if work.applied and not fixed.model and _may_do_with_less(work):
            needed = _finished(first, started(for_speed=False), static)
            fixed = needed if needed.model else fixed
        if io and fixed.model and not have_same_types(original, fixed.model):
            fixed = _unchanged(first, work, refused(f"an input or output would no longer be {io}, which --io asks for"))
    fixed = _with_attempt(fixed, interface) if interface else fixed
    if destination and fixed.model:
        destination.write(to_bytes(fixed.model))
        if recipes := [attempt.recipe for attempt in fixed.applied if attempt.recipe]:
            write_text(recipe_path(destination.path), json.dumps(recipes[-1], indent=2) + "\n")
    elif destination and fixed.is_sound and destination.path.exists():
        destination.write(content_of(original))  # or a build script would pick up the result of an earlier run
    return fixed


def _with_attempt(fixed: Fixed, interface: Changed) -> Fixed:
    attempt = interface.attempt
    if not attempt.verification.passed:
        return replace(fixed, model=None, applied=(), rejected=(attempt, *fixed.rejected), changes=None)
    return replace(fixed, model=fixed.model or interface.model, applied=(attempt, *fixed.applied))


def _fallbacks(assessments: Sequence[Assessment], assessed: Callable[[Target], Assessment]) -> tuple[Assessment, ...]:
    """With no backend named, the classic delegate takes OpenGL on a phone that lacks OpenCL."""
    targets = [each.target for each in assessments]
    others = dict.fromkeys(
        replace(target, backend="opengl", precision="fp16" if target.precision == "mixed" else target.precision)
        for target in targets
        if target.delegate == "gpu" and not (target.backend or target.device)
    )
    found = (assessed(target) for target in others if target not in targets)
    return tuple(each for each in found if each.result not in ("wrong", "fails"))


def _may_do_with_less(work: Work) -> bool:
    """The file did harm, perhaps by a repair that was only for speed, and the original is of no use either."""
    return work.original.result in ("wrong", "fails") and any(case.target.delegate for case in work.state.cases)


def _finished(first: State, work: Work, static: bool) -> Fixed:
    """A repair that there was no time to judge is not written."""
    try:
        work.repair(static)
        check_time()
        fixed = _repaired(first, work) if work.applied else _unchanged(first, work)
        check_time()
    except OutOfTime as stop:
        result = worst_result([first.result, "unknown"])
        coverage = replace(first.assessments[0].coverage, not_examined=(f"any repair, since {stop}",))
        causes = (out_of_time(stop), *first.causes)
        return Fixed(None, (), (), first.faults, coverage=coverage, result=result, causes=causes, is_cut_short=True)
    return fixed


def _unchanged(first: State, work: Work, official: Verification | None = None) -> Fixed:
    """The user keeps the original. Its log still counts, so that a failure which nothing explains is not sound."""
    state = work.original if work.applied else work.state.after_runs(work.budget)
    undone = [replace(attempt, verification=official) for attempt in work.applied if official]
    logged = tuple(cause for cause in first.causes if cause.claims or cause.rule in _NOT_OF_THE_FILE)
    remaining = tuple({(each.code, each.node): each for each in (*state.faults, *logged)}.values())
    return Fixed(
        model=None,
        applied=(),
        rejected=(*undone, *work.rejected.values()),
        remaining=remaining,
        official=official,
        coverage=state.assessments[0].coverage,
        stays=stays(state, work.assumed),
        result=worst_result([state.result, result_of(cause.effect for cause in logged)]),
        basis=state.basis,
        causes=(*logged, *state.causes),
    )


def _repaired(first: State, work: Work) -> Fixed:
    original, state = first.model, work.state.after_runs(work.budget)
    finite = FINITE_VALUES in work.assumed
    official = on_targets(first, state, lambda: work.original, keeps_outputs=work.keeps_outputs, finite=finite)
    for name in numbered_metadata(original):
        official = replace(official, remarks=(*official.remarks, f"its {name} metadata was dropped as outdated"))
    if needs_its_plan(original):
        official = refused("its NPU code has the file's memory plan built in. Repair the model before Vela")
    if has_appended_bytecode(original):
        official = refused("its NPU bytecode lies at fixed places in the file. Repair the model before compiling it")
    if not official.passed:
        return _unchanged(first, work, official)
    # No edit of the file answers a log that nothing explains, or one that is about the app.
    logged = tuple(cause for cause in first.causes if cause.rule in _NOT_OF_THE_FILE)
    repaired = without_numbered_metadata(without_unused_subgraphs(state.model))
    return Fixed(
        model=repaired,
        applied=tuple(work.applied),
        rejected=tuple(work.rejected.values()),
        remaining=(*logged, *state.faults),
        official=official,
        coverage=_coverage(state, work.applied),
        changes=compared(first, state, repaired),
        stays=stays(state, work.assumed),
        result=worst_result([state.result, result_of(cause.effect for cause in logged)]),
        basis=state.basis,
        causes=(*logged, *state.causes),
    )


def recipe_path(output: PathLike) -> Path:
    """Where the recipe for ai-edge-quantizer goes, if a repair has one."""
    return Path(output).with_suffix(".recipe.json")


def _targets(by_options: Target, names: Iterable[str]) -> list[Target]:
    named = [target for name in names for target in targets_named(name).values()]
    return list(dict.fromkeys(named if named and by_options == Target() else [by_options, *named]))


def _coverage(state: State, applied: Sequence[Attempt]) -> Coverage:
    """What the last verification ran of the finished model, and all that any step left out."""
    tallies = [attempt.verification.tally for attempt in applied]
    finals = [assessment.coverage for assessment in state.assessments]
    sources: list[Tally | Coverage] = [*tallies, *finals]
    targets = [name for each in sources for name in each.targets]
    gaps = [gap for each in sources for gap in each.not_examined]
    return replace(tallies[-1], targets=targets, not_examined=gaps).coverage(state.model)

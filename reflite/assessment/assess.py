"""The one function that says whether a model is right on a target. Every command shows its answer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from reflite.assessment import checks
from reflite.assessment.budget import Budget
from reflite.assessment.case import CHECKS, Case, Check, experiments
from reflite.assessment.checks.stacks import with_the_stack_of_the_log
from reflite.assessment.grouping import folded, merged, ranked
from reflite.assessment.log.contradictions import foreign_log, left_in_the_log
from reflite.assessment.log.hypotheses import refined
from reflite.assessment.reference import Reference
from reflite.assessment.trials import Trial
from reflite.chance import same_draws
from reflite.deadline import OutOfTime, check_time
from reflite.errors import OpError
from reflite.inputs.feed import Feed
from reflite.issues import rules
from reflite.issues.effect import EFFECTS, Basis, Result, result_of, worst_result
from reflite.issues.finding import Finding, flattened, listed, not_run, out_of_time
from reflite.kernels.shape import Undetermined
from reflite.logs.claims import Log
from reflite.measure.coverage import Coverage, Tally
from reflite.model.entries import entries
from reflite.model.graph import Model
from reflite.plugins import import_all
from reflite.policy.outputs import Policy
from reflite.runtime.sharing import sharing_results
from reflite.targets.names import label_of
from reflite.targets.releases import CURRENT
from reflite.targets.target import Target

import_all(checks.__name__)
_WEAKEST_FIRST: tuple[Basis, ...] = ("table", "emulated", "measured")


@dataclass(frozen=True)
class Part:
    """The assessment of one signature. Its findings have the subgraph numbers of that signature's view."""

    case: Case
    findings: tuple[Finding, ...]
    trials: tuple[Trial, ...] = ()
    basis: Basis = "table"

    @property
    def result(self) -> Result:
        """Without a run, the best that can be said is unknown."""
        effects = [finding.effect for finding in flattened(self.findings)]
        return result_of([*effects, "unknown"] if self.case.static else effects)


@dataclass(frozen=True)
class Assessment:
    model: Model
    parts: tuple[Part, ...]

    @property
    def target(self) -> Target:
        """With what a log gave away."""
        return self.parts[0].case.target

    @property
    def result(self) -> Result:
        return worst_result(part.result for part in self.parts)

    @property
    def basis(self) -> Basis:
        """The weakest among the signatures that have this result."""
        return min((part.basis for part in self.parts if part.result == self.result), key=_WEAKEST_FIRST.index)

    @cached_property
    def findings(self) -> tuple[Finding, ...]:
        """By the file's own numbers, the root cause first."""
        return merged([(part.case, part.findings) for part in self.parts])

    @property
    def causes(self) -> list[Finding]:
        """The findings that keep it from being right, the worst first."""
        harmful = [each for each in flattened(self.findings) if result_of([each.effect]) != "right"]
        return sorted(harmful, key=lambda each: EFFECTS.index(each.effect))

    @property
    def trials(self) -> list[Trial]:
        return [trial for part in self.parts for trial in part.trials]

    @cached_property
    def coverage(self) -> Coverage:
        case = self.parts[0].case
        tabled = CURRENT if self.target == Target() else label_of(self.target)
        tally = Tally([part.case.feed.entry.name for part in self.parts], targets=[f"the tables for {tabled}"])
        for part in self.parts:
            tally.add(part.case.tally)
        is_answered = self.target.is_compiled and self.basis == "measured"
        tally.not_examined += [*(() if is_answered else self.target.unknowns), *_values_not_given(case)]
        return tally.coverage(self.model)

    def again(self, model: Model, budget: Budget) -> "Assessment":
        """Of another version of the file. What a log gave away of the release, the delegate and the sizes holds."""
        cases, reference = [], Reference()
        for case in (part.case for part in self.parts):
            feed = case.feed if model is self.model else replace(case.feed, model=case.feed.entry.view(model))
            changes = replace(case, feed=feed, log=Log(), guessed_shapes=False, budget=budget, reference=reference)
            cases.append(changes)
        return Assessment(model, tuple(map(_examined, cases)))


def assess(
    model: Model,
    target: Target,
    feeds: Sequence[Feed],
    *,
    policy: Policy | None = None,
    budget: Budget | None = None,
    reference: Reference | None = None,
    seed: int = 0,
    log: Log | None = None,
    float_model: Model | None = None,
    also: frozenset[str] = frozenset(),
) -> Assessment:
    """The answer depends on the arguments alone. A shared `reference` only saves time.

    The `log` is of the first feed's signature. `also` holds codes to look for though this target is free of them.
    """
    first = Case(
        feed=feeds[0],
        target=target,
        log=log or Log(),
        policy=policy or Policy(),
        budget=budget or Budget(),
        reference=reference or Reference(),
        seed=seed,
        float_model=float_model,
        also=also,
        only_reachable=len(feeds) < len(entries(model)),
    )
    part = _examined(first, has_log=log is not None)
    later = replace(part.case, log=Log(), guessed_shapes=False, only_reachable=True)
    return Assessment(model, (part, *(_examined(replace(later, feed=feed)) for feed in feeds[1:])))


def _examined(case: Case, has_log: bool = False) -> Part:
    with same_draws(), sharing_results(case.model):
        return _all_steps(replace(case, tally=Tally()), has_log)


def _all_steps(case: Case, has_log: bool) -> Part:
    if foreign := foreign_log(case):
        return Part(case, (foreign,))
    findings: list[Finding] = []
    trials: tuple[Trial, ...] = ()
    basis: Basis = "table"
    try:
        check_time()
        case = with_the_stack_of_the_log(refined(case))
        findings += (_graded(finding) for check in CHECKS for finding in _found_by(check, case))
        if not case.static:
            from reflite.assessment.runs import run_on_target

            findings += _of_the_model(case, findings)
            runs = run_on_target(case, findings)
            findings, trials, basis = runs.findings, runs.trials, runs.basis
    except OutOfTime as stop:
        findings.append(out_of_time(stop))
        case.tally.not_examined.append(f"the runs that were left when {stop}")
    findings += left_in_the_log(case, findings, has_log)
    return Part(case, folded(ranked(findings)), trials, basis)


def _found_by(check: Check, case: Case) -> Iterator[Finding]:
    try:
        yield from check(case)
    except Undetermined:
        cause = f"The check {check.__name__!r} needs a shape or a value that the file does not determine."
        yield Finding(rules.NOT_ANALYZED, "note", "a part of the file could not be analyzed", cause, "Export it again.")


def _graded(finding: Finding) -> Finding:
    """What rests only on other people's reports is a note, unless the user's log bears it out."""
    return replace(finding, severity="note") if finding.evidence == "reported" and not finding.claims else finding


def _of_the_model(case: Case, tabled: Sequence[Finding]) -> list[Finding]:
    """What the reference run shows of the model itself, such as NaN or clipping. That holds on every target."""
    known = tuple(each for each in tabled if each.severity != "note" and each.rule.phase != "delegate")

    def experiment() -> tuple[list[Finding], Tally]:
        own, found = replace(case, target=Target(), tally=Tally()), list(known)
        for each in experiments():
            try:
                found += each(own, tuple(found))
            except OpError as error:  # such as scales that do not fit their tensor
                found.append(not_run(f"the experiment {each.__name__!r}, since {error}", "Export the file again."))
        return found[len(known) :], own.tally

    places = tuple((each.code, each.severity, each.subgraph, each.nodes, each.blamed_node) for each in known)
    key = "experiments", places, case.seed, case.policy, id(case.float_model), case.log.text
    findings, tally = case.reference.once(case.feed, key, experiment)
    case.tally.add(case.observed.tally)
    case.tally.add(tally)
    return findings


def _values_not_given(case: Case) -> list[str]:
    if case.static:
        return ["values, since nothing was run (--static)"]
    feed = case.feed
    generated = [repr(tensor.name) for position, tensor in enumerate(feed.tensors) if position not in feed.given]
    if not generated:
        return []
    return [f"real values of {listed(generated)} (--input)" if feed.given else "real inputs (--input)"]

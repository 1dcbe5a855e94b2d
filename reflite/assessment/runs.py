"""Running every sample as the target would, and weighing that against what the tables say."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from reflite.assessment.case import Case
from reflite.assessment.causes.cpu import cpu_fault, is_in_a_table
from reflite.assessment.causes.gpu import gpu_fault
from reflite.assessment.causes.unfound import without_a_cause
from reflite.assessment.trials import Trial, is_random, run_on, trial_of
from reflite.backends.local import Local
from reflite.backends.protocol import Backend
from reflite.backends.runners import emulators, missing_runtime, real_runners
from reflite.deadline import OutOfTime
from reflite.errors import UsageError
from reflite.issues import rules
from reflite.issues.effect import Basis
from reflite.issues.finding import Finding, counted, listed, not_run, sentence
from reflite.policy.outputs import percent
from reflite.targets.defects.defect import all_defects
from reflite.targets.names import runner_label
from reflite.tuning import is_plain

_MOST_WORK_WITHOUT_ESTIMATES = 1 << 24


@dataclass(frozen=True)
class Runs:
    findings: list[Finding]
    """All that are known after the runs."""
    trials: tuple[Trial, ...] = ()
    basis: Basis = "table"


def run_on_target(case: Case, found: list[Finding]) -> Runs:
    """The real runtime's answer stands. Without it, a GPU is emulated, and a CPU is left to the tables."""
    runs = _on_real_runtime(case, found)
    if runs is None:
        runs = _on_emulator(case, found)
    runs = _with_cpu_side(case, _with_overflow_unhidden(case, runs))
    return replace(runs, findings=[*runs.findings, *_gaps(case, runs)])


def _on_real_runtime(case: Case, found: list[Finding]) -> Runs | None:
    obstacle = _obstacle(case)
    try:
        if not obstacle:
            return _compiled(case, found) if case.target.is_compiled else _measured(case, found)
    except UsageError as error:
        if (case.feed.stream and not case.observed.usable) or case.target.is_compiled:
            raise
        obstacle = str(error).rstrip(".")
    case.tally.not_examined.append(f"the real runtime, since {obstacle}")
    return None


def _obstacle(case: Case) -> str | None:
    if not case.budget.real_runtimes:
        return "none was to be started"
    if case.target.delegate and any(tensor.external_buffer for tensor in case.model.main.tensors):
        return "the weights are in another file"
    return missing_runtime(case.target)


def _compiled(case: Case, found: list[Finding]) -> Runs | None:
    """Some compilers come with a simulator."""
    from reflite.assessment.compiling import compiler_findings

    assert case.target.stack
    said = compiler_findings(case, case.target.stack)
    if not _has(said, "fails"):
        found = [_refuted(case, each) if _is_refutable(each) else each for each in found]
    if _has(said, "fails") or not real_runners(case.target, case.work):
        return Runs([*found, *said], (), "measured")
    return _measured(case, [*found, *said])


def _measured(case: Case, found: list[Finding]) -> Runs | None:
    runners = real_runners(case.target, case.work)
    if not case.observed.usable or any(map(_stops_every_run, found)):
        if not _has(found, "fails"):
            return Runs(found)
        if (failed := _first_failure(case, runners)) is not None:
            return Runs(found, (failed,), "measured")
    trials = _until_one_goes_wrong(case, runners)
    if any(trial.is_cut_short for trial in trials):
        case.tally.not_examined.append("the real runtime, which ran out of time or memory")
        return None
    faults = _faults(case, found, trials)
    if not any(trial.failure for trial in trials) and not case.observed.obstacle:
        found = [_refuted(case, each) if _is_refutable(each) else each for each in found]
    if faults:
        return Runs(_merged(found, faults), trials, "measured")
    if not any(trial.went_wrong for trial in trials):
        found = _spared(case, found, "The real runtime")
    return Runs(found, trials, "table" if any(map(_is_only_tabled, found)) else "measured")


def _stops_every_run(finding: Finding) -> bool:
    return finding.effect == "fails" and (finding.severity == "error" or finding.rule.phase == "load")


def _first_failure(case: Case, runners: Sequence[Backend]) -> Trial | None:
    """The cause is known already, so one call is enough to confirm it."""
    call = case.observed.failure.call if case.observed.failure else next(case.feed.calls(case.seed))
    for runner in runners:
        with runner:
            trial = Trial(runner, call=call, failure=run_on(runner, case, call).failure)
        if trial.failure and not trial.is_cut_short:
            case.tally.targets.append(runner_label(trial.variant, real=True))
            return trial
    return None


def _on_emulator(case: Case, found: list[Finding]) -> Runs:
    if not case.target.delegate or not case.observed.usable or _has(found, "fails"):
        return Runs(found)
    if _gpu_defects(found) and (case.feed.is_random or not case.replays_every_defect):
        return Runs(found)
    trials = _until_one_goes_wrong(case, emulators(case.target, estimates=_may_estimate(case)))
    if faults := _faults(case, found, trials):
        return Runs(_merged(found, faults), trials, "emulated")
    if trials[-1].failure:
        gap = f"the GPU's values, since the emulator cannot run node {trials[-1].failure.node}"
        return Runs([*found, not_run(gap, "Run it on a device, and compare with `reflite diff`.")])
    return Runs(_spared(case, found, "The emulator"), trials, "emulated")


def _with_overflow_unhidden(case: Case, runs: Runs) -> Runs:
    """A driver that saturates at 65504 hides an overflow. Unless the user names the driver, both kinds count."""
    halves = [trial.variant for trial in runs.trials if trial.variant.uses_float16]
    if not halves or not case.may_hide_overflow or _has(runs.findings, "fails", "wrong"):
        return runs
    trial = _tried(case, Local(replace(halves[0], profile="ieee", estimates=_may_estimate(case))))
    faults = _faults(case, runs.findings, [trial])
    if runs.basis == "measured":
        proof = "The driver of this computer saturates, which hides that. Others need not: add --driver ieee."
        return replace(runs, findings=[*runs.findings, *(fault.as_latent(proof) for fault in faults)])
    return Runs([*runs.findings, *faults], (*runs.trials, trial), runs.basis)


def _with_cpu_side(case: Case, runs: Runs) -> Runs:
    """The emulator runs the nodes that stay on the CPU with reflite's kernels. The real ones may have faults."""
    cpu = case.target.cpu_side
    if runs.basis != "emulated" or case.verdict.outcome == "full" or _has(runs.findings, "fails", "wrong"):
        return runs
    if not case.budget.real_runtimes or missing_runtime(cpu):
        return runs
    on_cpu = replace(case, target=cpu)
    try:
        faults = _faults(on_cpu, runs.findings, [_tried(on_cpu, runner) for runner in real_runners(cpu, case.work)])
    except UsageError as error:
        case.tally.not_examined.append(f"the real CPU runtime, since {str(error).rstrip('.')}")
        return runs
    taken = set(case.verdict.delegated)
    faults = [fault for fault in faults if fault.node not in taken and (fault.node is not None or not taken)]
    return replace(runs, findings=_merged(runs.findings, faults))


def _may_estimate(case: Case) -> bool:
    """An estimate near its bound is run again exactly, which a model with state does not allow."""
    return case.work > _MOST_WORK_WITHOUT_ESTIMATES and not case.feed.keeps_state and not is_plain()


def _until_one_goes_wrong(case: Case, runners: Sequence[Backend]) -> tuple[Trial, ...]:
    trials = []
    for runner in runners:
        trials.append(_tried(case, runner))
        if trials[-1].went_wrong:
            break
    return tuple(trials)


def _tried(case: Case, runner: Backend) -> Trial:
    with runner:
        trial = trial_of(case, runner)
    figure = f" ({percent(trial.error)} off)" if trial.error and runner.fidelity == "half" else ""
    case.tally.targets.append(runner_label(trial.variant, real=runner.is_real) + figure)
    return trial


def _faults(case: Case, found: Sequence[Finding], trials: Sequence[Trial]) -> list[Finding]:
    """The cause of the worst trial. Float32 comes first, since float16 inherits its faults."""
    bad = [trial for trial in trials if trial.went_wrong and not trial.is_cut_short]
    if not bad:
        return []
    trial = min(bad, key=lambda each: (not each.failure, each.variant.uses_float16, -each.error))
    try:
        with trial.runner:
            fault = gpu_fault(case, found, trial) if trial.variant.delegate else cpu_fault(case, found, trial)
    except OutOfTime as stop:
        if not (trial.failure or trial.variant.delegate):  # on a CPU it may be only rounding
            raise
        fault = without_a_cause(trial, stop)
    return [fault] if fault else []


def _merged(found: Sequence[Finding], faults: Sequence[Finding]) -> list[Finding]:
    """A fault that confirms an entry of the table takes its place."""
    confirmed = {(fault.defect or fault.code, fault.node) for fault in faults if is_in_a_table(fault)}
    return [*(each for each in found if (each.defect or each.code, each.node) not in confirmed), *faults]


def _has(findings: Sequence[Finding], *effects: str) -> bool:
    return any(finding.effect in effects for finding in findings)


def _gpu_defects(findings: Sequence[Finding]) -> list[Finding]:
    return [
        each for each in findings if each.effect == "wrong" and each.rule in (rules.GPU_MISCOMPUTE, rules.GPU_VALUES)
    ]


def _is_only_tabled(finding: Finding) -> bool:
    return finding.effect in ("fails", "wrong") and finding.evidence != "replayed"


def _is_refutable(finding: Finding) -> bool:
    """A run that ends refutes a refusal. It does not refute the user's log, or a write out of bounds."""
    if finding.effect != "fails" or finding.claims or finding.rule.may_go_unseen:
        return False
    if finding.rule.phase in ("values", "caller"):
        return False
    return not any(defect.code == finding.defect and defect.effect == "crash" for defect in all_defects(gpu=False))


def _refuted(case: Case, finding: Finding) -> Finding:
    proof = "The real runtime was run, and did not fail. Its answer stands."
    if case.observed.usable:
        return finding.as_latent(proof)
    proof += " But reflite's kernels refuse the model, so nothing shows that its outputs are right."
    return replace(finding, severity="warning", own_effect="unknown", proof=proof)


def _spared(case: Case, found: Sequence[Finding], runner: str) -> list[Finding]:
    """The user's inputs trigger none of the table's wrong values. Generated ones would prove too little."""
    if case.feed.is_random or is_random(case) or not case.observed.usable:
        return list(found)
    copied = {defect.code for defect in all_defects(gpu=False) if defect.is_copied}
    tabled = [each for each in found if each.effect == "wrong" and is_in_a_table(each) and each.defect not in copied]
    suspects = _gpu_defects(found) if runner == "The emulator" else [*tabled, *_gpu_defects(found)]
    proof = f"{runner} gets these inputs right. Others may trigger it."
    return [each.as_latent(proof) if each in suspects and not each.claims else each for each in found]


def _gaps(case: Case, runs: Runs) -> Iterator[Finding]:
    """Whatever "right" would need, and did not get."""
    seen = case.observed
    if seen.obstacle:
        case.tally.not_examined.append(seen.obstacle[0])
    if _has(runs.findings, "fails", "wrong"):
        return
    if seen.obstacle:
        yield not_run(*seen.obstacle)
    elif not seen.usable and not _has(runs.findings, "unknown"):
        outcome = "gave only NaN" if seen.not_finite else "stopped early"
        yield not_run(f"any output, since every run {outcome}", "Give real inputs with --input.")
    elif seen.usable and seen.unusable and (case.feed.stream or case.feed.keeps_state):
        gap = f"{counted(len(seen.unusable), 'call')} that gave no usable output ({listed(seen.unusable)})"
        yield not_run(gap, "Give real values for every input, with --input or --samples.")
    if runs.basis != "measured":
        missing = case.target.is_compiled and missing_runtime(case.target)
        remedy = sentence(missing) if missing else "Run it on a device, and compare with `reflite diff`."
        yield from (not_run(gap, remedy) for gap in case.target.unknowns)

"""Why a real CPU runtime fails on a model, or gives other outputs."""

from collections.abc import Sequence
from dataclasses import replace

from reflite.assessment.case import Case
from reflite.assessment.checks.defects import defect_finding
from reflite.assessment.quantized.meaning import real_program
from reflite.assessment.trials import Trial, trial_of
from reflite.backends.protocol import Backend
from reflite.backends.runners import real_runners
from reflite.compare.diff import diff
from reflite.compare.localize import first_bad_node
from reflite.errors import UsageError
from reflite.inputs.feed import Feed
from reflite.issues import rules
from reflite.issues.finding import Finding, listed, located, sentence
from reflite.kernels.dtypes import Array
from reflite.kernels.spec import Spec
from reflite.measure.gap import real_error
from reflite.model.cut import cut
from reflite.policy.outputs import Policy, far_steps
from reflite.policy.roundings import rounded_tensors
from reflite.rewrites.change import REWRITES, Repair, first_of, repair_of
from reflite.rewrites.dequantize import in_float
from reflite.rewrites.integers import in_a_wider_type
from reflite.rewrites.schemes import LAYERS
from reflite.runtime.program import Program
from reflite.runtime.site import Site
from reflite.runtime.steps import Frame
from reflite.targets.names import runner_label

_VERBS = {"error": "fails", "crash": "crashes", "timeout": "hangs"}
_UNSTEADY = "Two runs on the same inputs give different outputs."


def cpu_fault(case: Case, found: Sequence[Finding], trial: Trial) -> Finding | None:
    """None if it is only rounding that adds up, as it does between any two sets of kernels."""
    assert trial.call and (trial.worst or trial.failure or trial.is_unsteady)
    if failure := trial.failure:
        node = first_bad_node(trial.runner, case.model, trial.call.arrays, lambda run: run.failure is not None)
        said = f'It says "{" ".join(failure.message.split())[:400]}"'
        return _finding(case, found, trial, node, _VERBS[failure.kind], said)
    if culprit := _first_far_off(case, trial):
        node, text = culprit
        return _finding(case, found, trial, node, "goes wrong", f"{text} {_UNSTEADY}" if trial.is_unsteady else text)
    if trial.is_unsteady:
        return _finding(case, found, trial, None, "is unsteady", _UNSTEADY)
    if case.feed.keeps_state and trial.worst and trial.error > _far():
        return _finding(case, found, trial, None, "goes wrong", f"As its state builds up, an output {trial.worst}")
    return None


def is_in_a_table(finding: Finding) -> bool:
    return bool(finding.defect) or finding.rule in (rules.TARGET_LIMIT, rules.CPU_FLOAT16)


def _first_far_off(case: Case, trial: Trial) -> tuple[int | None, str] | None:
    """The first node that is off by itself, given the runtime's own inputs."""
    assert trial.call
    tolerance, feed = _bound_of_a_node(case, trial), _as_feed(case, trial.call.arrays)
    compared = diff(case.model, feed, against=trial.runner, tolerance=tolerance, steps=far_steps(case.plan))
    first, diverging = compared.first_divergence, [row for row in compared.nodes if row.diverges and not row.subgraph]
    excused = _rounded_otherwise(case, trial, [row.index for row in diverging], tolerance)
    if first and (first.kind != "value" or first.callers or first.node not in excused):
        return first.callers[0][1] if first.callers else first.node, " ".join(first.message.split())
    for row in diverging:
        if row.index not in excused:
            return row.index, f"Given the same inputs, tensor {row.tensor} has a difference of {row.own}."
    for row in compared.nodes:  # steps are allowed to quantized values, and not to indices
        if row.own and row.own.in_steps and row.own.error and not (row.subgraph or case.plan.specs[row.tensor].quant):
            return row.index, f"Given the same inputs, tensor {row.tensor} has other values."
    return None


def _bound_of_a_node(case: Case, trial: Trial) -> float:
    """The usual one of the worst output. The user's own bound is for outputs, and says nothing of a node."""
    if trial.worst is None:
        return _far()
    is_half = trial.runner.fidelity_on(case.model) == "half"
    return Policy().bound(float16=is_half, rounded=trial.worst.tensor in rounded_tensors(case.model, 0))


def _rounded_otherwise(case: Case, trial: Trial, nodes: Sequence[int], tolerance: float) -> set[int]:
    """The dynamic-range nodes that the runtime computes about as near to their meaning as reflite does.

    XNNPACK rounds their inputs with a zero point, whatever the file says. That is another rounding, and no fault.
    """
    assert trial.call
    sites = [site for index in nodes if (site := Site(case.plan, index)).is_hybrid and site.op in LAYERS]
    values, found = _frame(case, trial.call.arrays).values if sites else {}, set()
    for site in sites:
        part = cut(case.model, [site.index], site.node.outputs, {t: value.shape for t, value in values.items()})
        operands = [values[tensor] for tensor in part.inputs]
        (meant,), run = real_program(part.model, operands).run(operands), trial.runner.run(part.model, operands)
        # Two roundings with steps of a like size: by chance, either may be the further off.
        allowed = max(tolerance, 2 * real_error(values[site.node.outputs[0]], meant))
        if not run.failure and real_error(run.tensors[part.model.main.outputs[0]], meant) <= allowed:
            found.add(site.index)
    return found


def _far() -> float:
    return Policy().bound(float16=False, rounded=True)


def _as_feed(case: Case, inputs: Sequence[Array]) -> Feed:
    shapes = tuple(value.shape for value in inputs)
    return Feed(case.model, shapes, dict(enumerate(inputs)), frozenset(range(len(shapes))))


def _finding(case: Case, found: Sequence[Finding], trial: Trial, node: int | None, verb: str, text: str) -> Finding:
    assert trial.call
    name, inputs = runner_label(trial.variant, real=True), trial.call.arrays
    name += f" ({trial.runner.name})" if ":" in trial.runner.name else ""
    site = None if node is None else Site(case.plan, node)
    only_xnnpack = _is_right_without_xnnpack(case, trial)
    measured = f"Measured on {name}" + (f", on {trial.call.name}" if case.feed.stream else "") + f". {sentence(text)}"
    if only_xnnpack:
        measured += " With the builtin kernels, the outputs agree with reflite's."
    claims = (*case.log.of("xnnpack"), *case.claims_at([site] if site else [])) if trial.failure else ()
    is_certain = bool(claims or (trial.failure and not only_xnnpack))
    known = next((each for each in found if is_in_a_table(each) and not each.subgraph and node in each.nodes), None)
    if site and not known and not trial.failure and (copied := _copied_defect(case, site, trial.runner, inputs)):
        proof = f"reflite's kernels share that defect, and {name} is free of it. That is why they differ."
        return replace(copied, severity="note", proof=proof)
    if known:  # the table adds the name and the cure
        return replace(
            known,
            severity="error" if is_certain or known.severity == "error" else "warning",
            own_effect="fails" if trial.failure else "wrong",
            proof=measured,
            evidence="measured",
            claims=(*known.claims, *claims),
        )
    repair, proof = _cure(case, site, trial.runner, inputs) if site else (None, "")
    reads = f"It reads {listed([_in_words(spec) for spec in site.inputs])}. " if site else ""
    against = "micro" if case.target.micro else case.target.kernels
    against = trial.runner.name if case.target.stack else against
    remedy = "Turn XNNPACK off." if only_xnnpack else "Avoid this form in the source model."
    return Finding(
        rules.RUNTIME_FAULT,
        "error" if is_certain else "warning",
        f"{site or 'the model'} {verb} on {name}" + (" with XNNPACK (the default)" if only_xnnpack else ""),
        reads + measured,
        f"{remedy} `reflite reduce --against {against}` makes a bug report of it.",
        proof=proof,
        evidence="measured",
        own_effect="fails" if trial.failure else "wrong",
        repair=repair,
        claims=claims,
        **(located([site]) if site else {}),
    )


def _is_right_without_xnnpack(case: Case, trial: Trial) -> bool:
    if case.target.micro or case.target.stack or case.target.kernels != "xnnpack":
        return False
    (builtin,) = real_runners(replace(trial.variant, kernels="builtin"), case.work)
    with builtin:
        return not trial_of(case, builtin).went_wrong


def _frame(case: Case, inputs: Sequence[Array]) -> Frame:
    program = Program(case.model)
    program.finish(frame := program.start(inputs, keep=True))
    return frame


def _copied_defect(case: Case, site: Site, backend: Backend, inputs: Sequence[Array]) -> Finding | None:
    """Where reflite copies a defect that this runtime lacks, the runtime differs because it is right."""
    copied = [each for each in backend.target.departures if each.is_copied] if backend.target else []
    holding = site.holding(_frame(case, inputs).values) if any(site.op in each.ops for each in copied) else site
    return next((defect_finding(case, each, [site]) for each in copied if each.applies(holding)), None)


def _in_words(spec: Spec) -> str:
    if spec.quant is None:
        return repr(spec)
    return f"{spec!r} with {spec.quant if spec.quant.per_channel else 'one scale'}"


def _cure(case: Case, site: Site, backend: Backend, inputs: Sequence[Array]) -> tuple[Repair | None, str]:
    """Test the suspect: rewritten, and on its own, it must be right on that runtime."""
    rewrite = first_of(*REWRITES, in_float, in_a_wider_type)
    if (repair := repair_of([site], rewrite)) is None:
        return None, ""
    frame = _frame(case, inputs)
    part = cut(case.model, [site.index], site.node.outputs, {t: value.shape for t, value in frame.values.items()})
    alone, operands = repair_of([Site(Program(part.model).plan(), 0)], rewrite), [frame.values[t] for t in part.inputs]
    try:
        changed = alone.apply(part.model) if alone else part.model
    except UsageError:  # the ops of that form do not take these operands
        return None, ""
    run = backend.run(changed, operands)
    pairs = () if run.failure else zip(changed.main.outputs, site.node.outputs, strict=True)
    errors = [real_error(run.tensors[new], frame.values[old], case.plan.specs[old].quant) for new, old in pairs]
    if not errors or max(errors) > _far():
        return None, ""
    return repair, f"If you {repair.summary.partition(', so ')[0]}, that runtime gets the node right."

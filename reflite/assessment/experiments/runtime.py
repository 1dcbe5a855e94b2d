"""Run what ships: the installed official runtime, with XNNPACK as apps have it, and with its builtin kernels."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

from reflite.assessment.case import Case, codes, experiment
from reflite.assessment.checks.defects import defect_finding
from reflite.backends.choose import has_real_runtime, real_runtimes
from reflite.backends.protocol import Backend, Run
from reflite.compare.diff import diff
from reflite.compare.localize import first_bad_node
from reflite.compare.lockstep import is_identical
from reflite.errors import UsageError
from reflite.inputs.feed import Feed
from reflite.issues.finding import Finding, Severity, listed, located, sentence
from reflite.kernels.dtypes import Array
from reflite.kernels.spec import Spec
from reflite.measure.gap import real_error
from reflite.model.cut import cut
from reflite.policy.nodes import COARSE, REQUANTIZING, is_unseeded
from reflite.rewrites.change import REWRITES, Repair, first_of, repair_of
from reflite.rewrites.dequantize import in_float
from reflite.rewrites.integers import in_a_wider_type
from reflite.runtime.program import Program
from reflite.runtime.site import Site
from reflite.runtime.steps import Frame
from reflite.targets.target import Target

_LOADING = 4
"""The last stage at which a runtime refuses a file as a whole."""
_SECONDS = 60.0
_RUNS_TO_LOCALIZE = 12
_MICRO_SLOWDOWN = 50
"""A run on its portable kernels takes about as long as this many of reflite's."""
_WORDS = {"xnnpack": "XNNPACK (the default)", "builtin": "the builtin kernels", "micro": "its portable kernels"}


class Trouble(NamedTuple):
    node: int | None
    verb: str
    text: str
    fails: bool


@experiment(runtime_fault="The installed official runtime fails on a valid node, crashes, or gets it wrong.")
def real_runtime(case: Case, found: Sequence[Finding]) -> Iterator[Finding]:
    if obstacle := _obstacle(case, found):
        case.tally.not_examined.append(f"the real runtime, {obstacle}")
        return
    (call, outputs), name = case.observed.calls[0], _name_of(case.target)
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        backends = {k: stack.enter_context(backend) for k, backend in real_runtimes(case.target, _SECONDS).items()}
        try:
            runs = list(pool.map(lambda backend: _twice(backend, case, call.arrays), backends.values()))
        except UsageError as error:
            case.tally.not_examined.append(f"the real runtime ({error})")
            return
        case.tally.targets.append(name + (", with XNNPACK and without" if "xnnpack" in backends else ""))
        if case.feed.stream and case.feed.call_count() > 1:
            case.tally.not_examined.append("the real runtime on all but the first sample (reflite diff runs all)")
        case.tally.measured = not any(first.failure for first, _ in runs[:1])
        troubles = {
            k: _trouble(case, backends[k], call.arrays, outputs, *run) for k, run in zip(backends, runs, strict=True)
        }
        for node in dict.fromkeys(trouble.node for trouble in troubles.values() if trouble):
            alike = {kernels: trouble for kernels, trouble in troubles.items() if trouble and trouble.node == node}
            fine = [kernels for kernels, trouble in troubles.items() if trouble is None]
            yield _finding(case, found, name, alike, fine, backends[next(iter(alike))], call.arrays)


def _obstacle(case: Case, found: Sequence[Finding]) -> str | None:
    if case.target.delegate and case.verdict.outcome == "full":
        return "since the target is another"
    if not has_real_runtime(case.target):
        package = "tflite-micro" if case.target.micro else "ai-edge-litert"
        return f"since {case.target.release or package} is not installed"
    declared = codes()
    if any(f.severity == "error" or (f.severity == "warning" and declared[f.code].stage <= _LOADING) for f in found):
        return "until the faults above are mended"
    if not case.observed.calls:
        return "for want of a run to compare it with"
    needed = 2 * (_MICRO_SLOWDOWN if case.target.micro else 1)
    return None if case.observed.spare_runs >= needed else "for a model of this size (raise --limit experiment-work)"


def _name_of(target: Target) -> str:
    from importlib.metadata import version

    if target.release or target.micro:
        return f"the real {target.release or 'Micro'}"
    return f"the real LiteRT {version('ai-edge-litert')}"


def _twice(backend: Backend, case: Case, inputs: Sequence[Array]) -> tuple[Run, Run]:
    first = backend.run(case.model, inputs)
    return first, first if first.failure else backend.run(case.model, inputs)


def _trouble(
    case: Case, backend: Backend, inputs: Sequence[Array], ours: Sequence[Array], run: Run, again: Run
) -> Trouble | None:
    model, can_localize = case.model, case.observed.spare_runs >= _RUNS_TO_LOCALIZE
    if failure := run.failure or again.failure:
        if failure.out_of_memory:
            case.tally.not_examined.append(f"{backend.name}, which ran out of memory")
            return None
        node = first_bad_node(backend, model, inputs, lambda part: part.failure is not None) if can_localize else None
        verb = {"error": "fails", "crash": "crashes", "timeout": "hangs"}[failure.kind]
        return Trouble(node, verb, f'It says "{" ".join(failure.message.split())[:400]}"', fails=True)
    if any(is_unseeded(node) for *_, node in model.all_nodes()):
        return None
    shown = [(t, value) for t, value in zip(model.main.outputs, ours, strict=True) if t in run.tensors]
    error = max((real_error(run.tensors[t], value, case.plan.specs[t].quant) for t, value in shown), default=0.0)
    is_unsteady = not all(is_identical(run.tensors[t], again.tensors[t]) for t, _ in shown)
    if error <= COARSE and not is_unsteady:
        return None
    if not can_localize:
        case.tally.not_examined.append(
            f"why the outputs of {backend.name} are {error:.2g} of their peak from reflite's"
        )
        return None
    # Roundings add up along a network. What counts is a single node that is far off.
    first = diff(
        model, _as_feed(case, inputs), against=backend, tolerance=REQUANTIZING, steps=_far_steps(case)
    ).first_divergence
    unsteady = " Two runs on the same inputs give different outputs." if is_unsteady else ""
    if first is None or (first.kind == "hidden" and error <= REQUANTIZING):
        return Trouble(None, "is unsteady", unsteady.strip(), fails=False) if is_unsteady else None
    return Trouble(first.node, "goes wrong", f"{first.message}{unsteady}", fails=False)


def _as_feed(case: Case, inputs: Sequence[Array]) -> object:
    shapes = tuple(value.shape for value in inputs)
    return Feed(case.model, shapes, dict(enumerate(inputs)), frozenset(range(len(shapes))))


def _far_steps(case: Case) -> float:
    is_16_bit = any(spec.quant and spec.dtype.itemsize == 2 for spec in case.plan.specs)
    return REQUANTIZING * (2**16 if is_16_bit else 2**8)


def _finding(
    case: Case,
    found: Sequence[Finding],
    name: str,
    alike: dict[str, Trouble],
    fine: list[str],
    backend: Backend,
    inputs: Sequence[Array],
) -> Finding:
    trouble = next(iter(alike.values()))
    site = None if trouble.node is None else Site(case.plan, trouble.node)
    kernels = listed([_WORDS[each] for each in alike])
    measured = f"Measured on {name}, with {kernels}. {sentence(trouble.text)}"
    measured += "".join(f" With {_WORDS[each]}, the outputs agree with reflite's." for each in fine)
    claims = tuple(case.log.of("xnnpack")) if trouble.fails and "xnnpack" in alike else ()
    claims += case.claims_at([site]) if site and trouble.fails else ()
    severity: Severity = "error" if claims or (trouble.fails and not fine) else "warning"
    title = f"{site or 'the model'} {trouble.verb} on {name}" + (f" with {kernels}" if fine else "")
    known = next(
        (f for f in found if site and f.defect and (f.subgraph, site.index) in {(0, n) for n in f.nodes}), None
    )
    if site and not trouble.fails:
        known = known or _copied_defect(case, site, backend, inputs)
    if known:  # the table adds the name and the cure
        graded: Severity = "error" if known.severity == "error" else severity
        return replace(known, severity=graded, proof=measured, evidence="measured", claims=(*known.claims, *claims))
    repair, proof = _cure(case, site, backend, inputs) if site else (None, "")
    return Finding(
        "runtime-fault",
        severity,
        title,
        (f"It reads {listed([_in_words(spec) for spec in site.inputs])}. " if site else "") + measured,
        (
            "Turn XNNPACK off."
            if fine == ["builtin"]
            else "Keep XNNPACK on."
            if fine
            else "Avoid this form in the source model."
        )
        + f" `reflite reduce --against {next(iter(alike))}` makes a bug report of it.",
        proof=proof,
        evidence="measured",
        effect="harmless" if "xnnpack" in fine else "fails" if trouble.fails else "wrong",
        repair=repair,
        claims=claims,
        **(located([site]) if site else {}),
    )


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
    if not errors or max(errors) > REQUANTIZING:
        return None, ""
    return repair, f"If you {repair.summary.partition(', so ')[0]}, that runtime gets the node right."

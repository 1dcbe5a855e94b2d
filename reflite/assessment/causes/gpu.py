"""Why a run on a GPU, real or emulated, fails or gives other outputs."""

from collections.abc import Sequence
from dataclasses import replace

from reflite.assessment.case import Case
from reflite.assessment.causes.float16 import float16_fault
from reflite.assessment.trials import Trial
from reflite.compare.localize import first_bad_node
from reflite.issues import rules
from reflite.issues.finding import Finding, located, sentence
from reflite.precision.expectation import first_divergence
from reflite.runtime.site import Site
from reflite.targets.names import runner_label

ON_A_DEVICE = "Dump the outputs on the device, and compare: `reflite diff --against dump.npz`."
_OWN_ARITHMETIC = (
    "The emulated GPU leaves the CPU here, and that reaches an output. It treats NaN and 0 in its own way."
)
_OWN_ROUNDING = (
    "A GPU computes quantized nodes in floats, so some roundings turn the other way. From this node on the values are "
    "far apart, and that reaches an output. Such differences add up in a deep network, most of all on noise."
)


def gpu_fault(case: Case, found: Sequence[Finding], trial: Trial) -> Finding:
    assert trial.call
    if trial.failure:
        return _failure(case, found, trial)
    proof = _proof(case, trial)
    if known := next((each for each in found if each.effect == "wrong" and each.rule.phase == "delegate"), None):
        return _confirmed(known, trial, proof)
    if known := next((each for each in found if each.effect == "wrong" and each.rule is rules.GPU_VALUES), None):
        return _confirmed(known, trial, proof)
    if not case.verdict.is_built:
        return _unforeseen(case, trial, proof)
    if trial.variant.uses_float16 and (fault := float16_fault(case, trial, proof)):
        return fault
    emulator = replace(trial.variant, precision="fp32").emulator(case.model, [x.shape for x in trial.call.arrays])
    site = first_divergence(emulator, trial.call.arrays, case.policy)
    if site is None and trial.runner.is_real:
        return _unforeseen(case, trial, proof)
    return _own_arithmetic(case, site, trial, proof)


def _proof(case: Case, trial: Trial) -> str:
    assert trial.call and trial.worst
    name = case.model.main.tensors[trial.worst.tensor].name
    text = f"On {runner_label(trial.variant, real=trial.runner.is_real)}, output {name!r} {trial.worst}."
    if case.feed.stream:
        text += f" That is on {trial.call.name}, the worst."
    if case.feed.is_random:
        text += " This rests on random inputs: give real ones with --input."
    return text


def _confirmed(known: Finding, trial: Trial, proof: str) -> Finding:
    return replace(known, proof=proof, evidence="measured" if trial.runner.is_real else known.evidence)


def _own_arithmetic(case: Case, site: Site | None, trial: Trial, proof: str) -> Finding:
    """Generated values may be ones that the model never meets, so they only raise a doubt."""
    is_doubt = case.feed.is_random
    return Finding(
        rules.GPU_VALUES,
        "note" if is_doubt else "warning",
        f"{site or 'the model'} goes wrong on the GPU with {'generated' if is_doubt else 'these'} inputs",
        _OWN_ROUNDING if site and site.output.quant else _OWN_ARITHMETIC,
        "Give real inputs with --input." if is_doubt else ON_A_DEVICE,
        proof=proof,
        evidence="measured" if trial.runner.is_real else "replayed",
        own_effect="unknown" if is_doubt else "wrong",
        **(located([site]) if site else {}),
    )


def _unforeseen(case: Case, trial: Trial, proof: str) -> Finding:
    return Finding(
        rules.RUNTIME_FAULT,
        "warning",
        "the model goes wrong on the real accelerator",
        f"{proof} reflite's emulator does not foresee that, so it cannot name the node. The real answer stands.",
        f"`reflite diff --against litert-gpu:{trial.variant.precision}` finds the first node that differs.",
        evidence="measured",
        own_effect="wrong",
    )


def _failure(case: Case, found: Sequence[Finding], trial: Trial) -> Finding:
    assert trial.call and trial.failure
    runner, said = trial.runner, " ".join(trial.failure.message.split())[:400]
    where = runner_label(trial.variant, real=runner.is_real)
    proof = f'On {trial.call.name}, {where} says "{said}".' if case.feed.stream else sentence(f'{where} says "{said}"')
    if known := next((each for each in found if each.effect == "fails" and each.defect), None):
        return _confirmed(known, trial, proof)
    index = trial.failure.node
    if runner.is_real:
        index = first_bad_node(runner, case.model, trial.call.arrays, lambda run: run.failure is not None)
    sites = [] if index is None else [Site(case.plan, index)]
    return Finding(
        rules.RUNTIME_FAULT if runner.is_real else rules.GPU_INIT,
        "error",
        f"{sites[0] if sites else 'the model'} fails on {where}",
        proof,
        "Change that op in the source model, or run this model on the CPU.",
        evidence="measured" if runner.is_real else "replayed",
        **(located(sites) if sites else {}),
    )

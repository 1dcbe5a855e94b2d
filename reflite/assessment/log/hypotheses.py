"""Working out from a log what the user did not say: the delegate, the release, or a resize. Each guess is replayed."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction

from reflite.assessment.case import Case, are_its_sizes, refusals, reproduces, same_numbers
from reflite.errors import LimitError
from reflite.inputs.hints import is_channels_first
from reflite.logs.claims import Claim
from reflite.model.format.layout import TENSOR_TYPES
from reflite.model.format.schema import BUILTINS
from reflite.runtime.failure import NodeError
from reflite.runtime.plan import Plan
from reflite.runtime.program import Program
from reflite.targets.defects.defect import Defect, all_defects, replayed_kernels
from reflite.targets.release_names import release_named
from reflite.targets.releases import RELEASES, Release
from reflite.targets.versions import accepted_versions, accepts_type

GPU_CLAIMS = ("dynamic", "gpu_list", "gpu_refusal", "gpu_count", "gpu_init", "no_opencl")
LAST_WITHOUT_APPENDED_DATA = release_named("2.13")
_NO_FIT = 3
Shapes = tuple[tuple[int, ...], ...]


def refined(case: Case) -> Case:
    log, target = case.log, case.target
    if not log.claims:
        return case
    # Other delegates, and the compilers that are built on them, print the same line about dynamic tensors.
    of_gpu = [claim for claim in log.of(*GPU_CLAIMS) if claim.kind != "dynamic" or log.tool in (None, "MediaPipe")]
    if target.delegate is None and (of_gpu or any("Gpu" in claim.quote for claim in log.of("delegate_node"))):
        is_litert = re.search(r"(?i)ml_?drift|WebGPU|LITERT_CL|dimensions must be less than 5", log.text)
        target = replace(target, delegate="litert-gpu" if is_litert else "gpu")
    if target.delegate == "gpu" and target.backend is None and log.of("no_opencl"):
        target = replace(target, backend="opengl")
    if log.of("micro", "arena") or any("micro" in claim.fields for claim in log.of("node")):
        target = replace(target, micro=True)
    elif target.release is None:
        target = replace(target, release=min(_newest_possible(case), default=None))
    case = case if target == case.target else replace(case, target=target)
    return _with_guessed_shapes(case)


def replayed_plans(case: Case, defects: Sequence[Defect]) -> list[Plan]:
    return Program(case.model, overrides=replayed_kernels(defects, case.plans)).all_plans(case.feed.shapes)


def claims_due_to(case: Case, defect: Defect) -> tuple[Claim, ...]:
    """The lines of the log that replaying the defect reproduces, and that the sound model does not."""
    sites = defect.sites(case.plans)
    if not sites or not case.log.claims:
        return ()
    if defect.effect != "wrong":
        at_node = (claim for claim in case.claims_at(sites) if re.search(defect.log or "", claim.detail))
        anywhere = (claim for claim in case.log.claims if defect.log and re.search(defect.log, claim.quote))
        return (*at_node, *anywhere)
    if defect.replay is None:
        return ()
    anyway = [claim for error in refusals(case.plans) for claim in case.claims_about(error)]
    replayed = [claim for error in refusals(replayed_plans(case, [defect])) for claim in case.claims_about(error)]
    return tuple(claim for claim in replayed if claim not in anyway)


def _newest_possible(case: Case) -> Iterator[Release]:
    """For each line of the log that only an old release prints, the newest such release."""
    for claim in case.log.of("op_version", "op_code", "data_type"):
        if lacking := [release for release in RELEASES if _lacks(case, release, claim)]:
            yield lacking[-1]
    if case.log.of("lacks_data") and any(t.buffer and t.buffer.after_flatbuffer for t in case.model.main.tensors):
        yield LAST_WITHOUT_APPENDED_DATA
    yield from _releases_that_fail_so(case)


def _releases_that_fail_so(case: Case) -> list[Release]:
    return [each.on.newest for each in all_defects(gpu=False) if each.on.newest and claims_due_to(case, each)]


def _lacks(case: Case, release: Release, claim: Claim) -> bool:
    code, version = claim.number("code") or 0, claim.number("version")
    if claim.kind == "data_type":
        return code < len(TENSOR_TYPES) and not accepts_type(release, TENSOR_TYPES[code])
    if claim.kind == "op_code":  # 127 stands for any code from there on
        ops = {node.op for _, _, node in case.model.all_nodes()}.intersection(
            BUILTINS[code : None if code == 127 else code + 1]
        )
        return any(not accepted_versions(release, op) for op in ops)
    accepted = accepted_versions(release, claim.op or "")
    return not accepted or (version is not None and version not in accepted)


def _with_guessed_shapes(case: Case) -> Case:
    if case.feed.sized or case.target.trusts_the_file or refusals(case.plans):
        return case
    failures = [claim for claim in case.log.of("node") if claim.fields["stage"] == "prepare"][:1]
    reshaping = [claim for claim in case.log.of("xnnpack") if claim.fields.get("action") == "reshape"]
    if not (failures or reshaping) or _releases_that_fail_so(case):
        return case
    program = Program(case.model)
    mismatch = failures[0].mismatch if failures else None
    fits: list[tuple[int, Shapes]] = []
    for shapes in dict.fromkeys(_resizes(case.feed.shapes, mismatch)):
        try:
            errors = refusals([program.plan(shapes)])[:1]
        except LimitError:
            continue
        if errors and (not failures or reproduces(errors[0], failures[0])):
            fits.append((_misfit(errors[0], failures[0]) if failures else 0, shapes))
            if not fits[-1][0]:
                break
    misfit, best = min(fits, key=lambda fit: fit[0], default=(_NO_FIT, case.feed.shapes))
    return case if misfit == _NO_FIT else replace(case, feed=replace(case.feed, shapes=best), guessed_shapes=True)


def _misfit(error: NodeError, claim: Claim) -> int:
    """0 for the log's very numbers. Another release may check the same sizes in other words, or the other way round."""
    if claim.mismatch in (None, error.mismatch):
        return 0
    return 1 if are_its_sizes(error, claim.mismatch or (0, 0)) else 2 if same_numbers(error, claim) else _NO_FIT


def _resizes(stored: Shapes, mismatch: tuple[int, int] | None) -> Iterator[Shapes]:
    """The mistakes that callers make, on all inputs at once and then on each alone."""
    options = [list(_variants(shape, mismatch)) for shape in stored]
    if len(set(map(len, options))) == 1:
        yield from zip(*options, strict=True)
    for position, variants in enumerate(options[:8]):
        yield from ((*stored[:position], variant, *stored[position + 1 :]) for variant in variants)


def _variants(shape: tuple[int, ...], mismatch: tuple[int, int] | None) -> Iterator[tuple[int, ...]]:
    numbers = [n for n in mismatch or () if n > 0]
    ratios = [Fraction(a, b) for a in numbers for b in numbers if a != b] or [Fraction(2)]
    spatial = (2, 3) if is_channels_first(shape) else tuple(range(1, min(len(shape), 3)))

    def scaled(axes: Sequence[int], ratio: float | Fraction) -> tuple[int, ...]:
        return tuple(max(round(dim * ratio), 1) if axis in axes else dim for axis, dim in enumerate(shape))

    for ratio in ratios:
        yield from (scaled(axes, by) for axes, by in (((0,), ratio), (spatial, ratio), (spatial, math.sqrt(ratio))))
        yield from (scaled([axis], ratio) for axis in range(1, len(shape)))
    yield from ((*shape[:-1], channels) for channels in (1, 3, 4) if len(shape) == 4)
    # Java and Dart give the input the shape of whatever array they are handed.
    yield from (
        (math.prod(shape),),
        shape[1:],
        (1, *shape),
        (1, math.prod(shape)),
        shape[:-1],
        (*shape, 1),
        shape[1:-1],
    )

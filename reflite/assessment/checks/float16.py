"""Constants that float16 cannot hold. Whether that matters, only a run shows."""

from collections.abc import Iterator

from reflite.assessment.case import Case, check
from reflite.issues import rules
from reflite.issues.finding import Finding, located, other_nodes_text, sentence
from reflite.kernels.dtypes import FLOAT32
from reflite.rewrites.float16 import clamping_repair
from reflite.runtime.site import Site


@check
def constants(case: Case) -> Iterator[Finding]:
    if not case.target.may_use_float16 or not (case.verdict.is_built and case.verdict.delegated):
        return
    from reflite.precision.constants import constant_faults

    faults = constant_faults(case.target.emulator(case.model, case.feed.shapes))
    for kind in ("overflow", "underflow"):
        alike = [fault for fault in faults if fault.kind == kind]
        if not alike:
            continue
        sites = [Site(case.plan, fault.node) for fault in alike]
        masks = [(0, fault.tensor) for fault in alike if case.plan.specs[fault.tensor].dtype == FLOAT32]
        yield Finding(
            rules.FLOAT16_CONSTANT,
            "note",
            f"{sites[0]} has a constant that float16 cannot hold",
            sentence(alike[0].text) + other_nodes_text(sites),
            "Turn precision loss off in the delegate's options, or use a mask of about -1e4 and an epsilon of at "
            "least 1e-4.",
            repair=clamping_repair(case.plans, masks) if kind == "overflow" else None,
            is_latent=kind == "overflow",
            **located(sites),
        )

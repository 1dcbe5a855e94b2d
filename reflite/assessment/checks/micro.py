"""What TFLite Micro needs of the app and of the file: an op resolver, an arena, and true stored shapes."""

import math
from collections.abc import Iterator
from contextlib import suppress

from reflite.assessment.case import Case, check
from reflite.assessment.log.without_model import OLD_MICRO, dates_an_old_micro
from reflite.backends.process.micro import RealMicro
from reflite.backends.runners import missing_runtime
from reflite.errors import UsageError
from reflite.issues import rules
from reflite.issues.finding import Finding, listed, located, other_nodes_text
from reflite.kernels.shape import shape_text
from reflite.model.numbering import MEMORY_PLAN, needs_its_plan, planned_tensors, without_numbered_metadata
from reflite.rewrites.change import Repair, with_shapes_restated
from reflite.runtime.site import sites_of
from reflite.targets.micro.arena import tensor_arena, whole_arena
from reflite.targets.micro.resolver import resolver_lines
from reflite.targets.micro.table import has_op


@check
def micro(case: Case) -> Iterator[Finding]:
    if not case.target.micro:
        return
    ops = sorted({node.op for _, _, node in case.model.all_nodes()})
    missing = tuple(c for c in case.log.of("micro", "op_version") if c.op in ops and has_op(c.op or ""))
    starved = tuple(case.log.of("node")) if case.log.of("arena") else ()  # the node that ran out is no second fault
    opened = [repr(tensor.name) for tensor in case.feed.tensors if None in tensor.open_shape]
    if missing and dates_an_old_micro(case.log):
        yield Finding(
            rules.MICRO,
            "error",
            f"the app's Micro library is old, and its op resolver has no {missing[0].op}",
            f"{OLD_MICRO} Today's Micro has that kernel.",
            "With a current library, register the ops with these lines.",
            listing=tuple(resolver_lines(case.model)),
            claims=missing,
            **located(list(case.sites(missing[0].op or ""))),
        )
        missing = ()
    if case.feed.entry.subgraph:
        yield Finding(
            rules.MICRO,
            "note",
            f"Micro cannot call the signature {case.feed.entry.name!r}",
            f"It runs only a file's first subgraph, so {case.feed.entry.name!r} was judged as a file of its own.",
            "If the app needs it, export it alone.",
        )
    yield Finding(
        rules.MICRO,
        "error" if missing else "note",
        f"{missing[0].op} is not in the app's op resolver" if missing else "the app needs an op resolver and an arena",
        f"The model uses {', '.join(ops)}. {_arena_text(case)}"
        + (f" Input {listed(opened)} has open dimensions, and Micro never recomputes shapes." if opened else ""),
        "Register the ops with these lines. Start with that arena, and trim it to arena_used_bytes().",
        listing=tuple(resolver_lines(case.model)),
        claims=(*missing, *starved),
        **(located(list(case.sites(missing[0].op or ""))) if missing else {}),
    )


def _arena_text(case: Case) -> str:
    measured = None
    if case.budget.real_runtimes and not missing_runtime(case.target):
        with suppress(UsageError), RealMicro() as real:
            measured = real.arena_bytes(case.file)
    size = f"{measured:,} bytes, measured on the real Micro" if measured else f"about {whole_arena(case.file):,} bytes"
    return (
        f"It needs an arena of {size}. Its tensors take {tensor_arena(case.file):,} bytes of that. The figure is for "
        "the portable kernels on a 64-bit host: a 32-bit build needs less, and optimized kernels may need more."
    )


@check
def stored_shapes(case: Case) -> Iterator[Finding]:
    if not case.target.trusts_the_file:
        return
    plan = case.stored_plan
    wrong = {
        site: tensor
        for site in sites_of(plan)
        for tensor in site.node.outputs
        if plan.specs[tensor].is_static and plan.specs[tensor].size != math.prod(plan.graph.tensors[tensor].shape)
    }
    for site, tensor in list(wrong.items())[:1]:
        stored = plan.graph.tensors[tensor]
        why = " The converter stores an open dimension as 1." if None in stored.open_shape else ""
        yield Finding(
            rules.STORED_SHAPE,
            "error",
            f"{site} has a stored shape that TFLite Micro cannot work with",
            f"The file stores {shape_text(stored.shape)} for its output, which is really "
            f"{plan.specs[tensor].dims}.{why} "
            f"Other runtimes work shapes out again, but Micro trusts the stored ones.{other_nodes_text(list(wrong))}",
            "Convert again with every dimension fixed, the batch too.",
            repair=Repair("store the true shapes", with_shapes_restated),
            claims=case.claims_at(reader for each in wrong for reader in (each, *each.consumers())),
            **located(list(wrong)),
        )


@check
def memory_plan(case: Case) -> Iterator[Finding]:
    planned, count = planned_tensors(case.model), sum(len(graph.tensors) for graph in case.model.subgraphs)
    if case.target.micro and planned not in (None, count):
        yield Finding(
            rules.MEMORY_PLAN,
            "error",
            "the file's memory plan does not fit its tensors",
            f"Its {MEMORY_PLAN} metadata places {planned:,} tensors, and the model has {count:,}. Micro refuses that.",
            "Make the plan again, as the last step after any edit of the model.",
            repair=None if needs_its_plan(case.model) else Repair("drop the plan", without_numbered_metadata),
        )

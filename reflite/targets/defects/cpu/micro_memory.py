"""Where TFLite Micro's fixed memory plan, or a check that it lacks, makes it crash. Measured on its wheel."""

import math
from functools import partial

from reflite.kernels.dtypes import FLOAT32, INT4
from reflite.model.graph import Subgraph
from reflite.model.nesting import reachable
from reflite.rewrites.ranks import with_axes_merged
from reflite.runtime.site import Site
from reflite.targets.defects.cpu.current import division_traps
from reflite.targets.defects.cpu.micro import micro_defect, refusal
from reflite.targets.defects.examples import ExampleBuilder, Reproducer
from reflite.targets.micro.workarounds import without_scratch

crash = partial(micro_defect, effect="crash")
_WITH_SCRATCH = (
    *("ADD_N", "MEAN", "MIRROR_PAD", "REDUCE_ALL", "REDUCE_MAX", "REDUCE_MIN", "SUM", "SVDF"),
    *("UNIDIRECTIONAL_SEQUENCE_LSTM", "TFLite_Detection_PostProcess"),
)


@crash(
    "micro-uncalled-scratch",
    *_WITH_SCRATCH,
    *("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV"),
    says="It needs a scratch buffer, in a subgraph that the first never calls, such as a second signature. {who} "
    "plans that buffer from uninitialized memory, so it may crash or ask for gigabytes.",
    log="Failed to resize buffer",
    workaround=without_scratch,
)
def uncalled_scratch(site: Site) -> bool:
    if not site.plan.number or site.plan.number in reachable(site.plan.model):
        return False
    if site.op == "TRANSPOSE_CONV":
        return site.output.dtype != FLOAT32
    return site.op in _WITH_SCRATCH or site.input(1).dtype == INT4


@crash(
    "micro-rank-5-prelu",
    "PRELU",
    says="It is float32, with more than four axes. {who} aborts on that.",
    workaround=with_axes_merged,
    example=lambda b: b.one("PRELU", b.ramp(2, 2, 3, 1, 2), b.ramp(2, 1, 1, 1, 2)),
)
def rank_5_prelu(site: Site) -> bool:
    return site.output.dtype == FLOAT32 and site.output.rank > 4


@crash(
    "micro-empty-reduction",
    "MEAN",
    "SUM",
    says="Its input is empty. {who} reads it all the same.",
    example=lambda b: b.one("MEAN", b.ramp(0, 3), [0, 1], keep_dims=True),
)
def empty_reduction(site: Site) -> bool:
    return site.input(0).size == 0


@crash(
    "micro-computed-size",
    *("SLICE", "RESHAPE", "MIRROR_PAD", "SPLIT_V", "TRANSPOSE_CONV", "SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND"),
    *("ARG_MAX", "ARG_MIN", "MEAN", "SUM", "REDUCE_ALL", "REDUCE_MAX", "REDUCE_MIN"),
    says="The size of its result is known only at run time, as where a loop collects its steps. {who} keeps the stored "
    "size and writes past it, so that it may hang or be wrong.",
    example=lambda b: b.one("SLICE", b.ramp(8), [0], b.fed([4]), shape=[None]),
)
def computed_size(site: Site) -> bool:
    stored = site.graph.tensors[site.node.outputs[0]]
    starts_here = site.op == "SLICE" or site.input(2 if site.op == "TRANSPOSE_CONV" else 0).is_static
    return starts_here and not site.output.is_static and (None in stored.open_shape or not stored.has_rank)


def _growing_branch(b: ExampleBuilder) -> Reproducer:
    for copies in (2, 1):
        branch = b.subgraph(f"times {copies}")
        branch.returns(branch.op("CONCATENATION", *[branch.input("x", [2])] * copies))
    return b.one("IF", b.fed(True), b.ramp(2), then_subgraph_index=1, else_subgraph_index=2, dtype=FLOAT32, shape=[2])


@refusal(
    "micro-changing-size",
    "IF",
    "WHILE",
    says="A result of its body has another size than the file stores for the node. {who} cannot resize it, and fails "
    "when that body runs.",
    log="bytes >= 0",
    example=_growing_branch,
)
def changing_size(site: Site) -> bool:
    def sizes(graph: Subgraph, tensors: tuple[int, ...]) -> list[int]:
        return [math.prod(graph.tensors[index].shape) for index in tensors]

    names = ("body_subgraph_index",) if site.op == "WHILE" else ("then_subgraph_index", "else_subgraph_index")
    bodies = (site.plan.model.subgraphs[site.option(name)] for name in names)
    return any(sizes(body, body.outputs) != sizes(site.graph, site.node.outputs) for body in bodies)


@crash(
    "micro-no-axes",
    "REVERSE_V2",
    says="Its list of axes is empty. {who} reads a first axis all the same.",
)
def no_axes(site: Site) -> bool:
    return site.input(1).size == 0


@crash(
    "micro-division-overflow",
    "DIV",
    says="It divides the lowest int32 by -1. {who} traps on that, on x86-64.",
    example=lambda b: b.one("DIV", b.fed([-(2**31), 5]), b.fed([-1, 2])),
)
def division_overflow(site: Site) -> bool:
    return division_traps(site)

"""What the tools around TFLite complain of: NPU compilers, other delegates, MediaPipe and bundlers."""

from collections.abc import Iterator

from reflite.assessment.case import Case, check
from reflite.gpu_emulator.gate import first_dynamic_tensor
from reflite.issues import rules
from reflite.issues.finding import Finding, listed, located, other_nodes_text
from reflite.kernels.dtypes import FLOAT32, type_name
from reflite.logs.claims import Claim
from reflite.logs.tools import BUNDLER_ADVICE
from reflite.model.build import Ref
from reflite.model.edit import Editor
from reflite.rewrites.arrange import reshaped
from reflite.rewrites.change import Change, repair_of, same_op_on
from reflite.rewrites.constants import folding_repair
from reflite.rewrites.dequantize import as_float, is_quantized
from reflite.runtime.program import Program
from reflite.runtime.site import Site

_COMPARISONS = ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
_ARM_NN_LAYERS = {
    "Comparison": _COMPARISONS,
    "LogicalBinary": ("LOGICAL_AND", "LOGICAL_OR"),
    **{"Addition": ("ADD",), "Subtraction": ("SUB",), "Multiplication": ("MUL",), "Division": ("DIV",)},
    **{"Maximum": ("MAXIMUM",), "Minimum": ("MINIMUM",)},
}
_ELEMENTWISE = ("ADD", "SUB", "MUL", "DIV", "MAXIMUM", "MINIMUM", "POW", "SQUARED_DIFFERENCE", "FLOOR_DIV")


def _tool(case: Case) -> str:
    return case.log.tool or "the tool that wrote the log"


@check
def bundler(case: Case) -> Iterator[Finding]:
    if claims := case.log.of("bundler"):
        yield Finding(
            rules.BUNDLER,
            "error",
            "React Native's bundler (Metro) does not take the model for an asset",
            "This file is a readable model. Metro treats a file whose extension is not in assetExts as JavaScript.",
            BUNDLER_ADVICE,
            claims=tuple(claims),
        )


@check
def left_on_cpu(case: Case) -> Iterator[Finding]:
    by_op: dict[str, list[Claim]] = {}
    for claim in case.log.of("left_on_cpu"):
        by_op.setdefault(claim.op or "", []).append(claim)
    found = [(sites, claims) for claims in by_op.values() if (sites := _nodes_meant(case, claims))]
    for sites, claims in sorted(found, key=lambda pair: pair[0][0].place):
        why = " ".join(claims[0].fields.get("why", "").split()).rstrip(".")
        count, everywhere = sum(claim.number("count") or 1 for claim in claims), len(list(case.sites(sites[0].op)))
        vague = (
            f" The log does not say which {count} of the file's {everywhere} it means." if count < len(sites) else ""
        )
        yield Finding(
            rules.LEFT_ON_CPU,
            "warning",
            f"{_tool(case)} leaves {sites[0]} on the CPU",
            (f'Its reason is "{why}". ' if why else "")
            + f"The node reads {listed([repr(spec) for spec in sites[0].inputs])}.{other_nodes_text(sites)}{vague}",
            _cure(sites),
            evidence="measured",
            claims=tuple(claims),
            **located(sites),
        )


def _nodes_meant(case: Case, claims: list[Claim]) -> list[Site]:
    """By the name of the output where the log gives one, and else those that its reason can be true of."""
    sites = [site for site in case.sites(claims[0].op or "") if site.node.outputs]
    names = {claim.fields.get("name", "").strip() for claim in claims}
    named = [site for site in sites if any(site.graph.tensors[t].name in names - {""} for t in site.node.outputs)]
    about_types = all("data type" in claim.fields.get("why", "") for claim in claims)
    return named or [site for site in sites if about_types and _has_floats(site)] or sites


def _has_floats(site: Site) -> bool:
    return any(spec.dtype == FLOAT32 for spec in (*site.inputs, *site.outputs))


def _cure(sites: list[Site]) -> str:
    def is_at_an_end(site: Site) -> bool:
        return site.node.inputs[0] in site.graph.inputs or site.node.outputs[0] in site.graph.outputs

    if all(site.node.inputs and is_at_an_end(site) for site in sites):
        if sites[0].op == "TRANSPOSE":
            return "They only change the layout of an input or an output. Export the model with channels last."
        if sites[0].op in ("QUANTIZE", "DEQUANTIZE"):
            return "That is harmless. To avoid it, convert with inference_input_type and inference_output_type int8."
    if _has_floats(sites[0]):
        return "It computes on floats. An NPU needs it in integers: convert with TFLITE_BUILTINS_INT8 alone."
    return "Replace the op in the source model, or cut the model there with `reflite reduce --nodes`."


@check
def mixed_ranks(case: Case) -> Iterator[Finding]:
    for claim in case.log.of("mixed_ranks"):
        ops = _ARM_NN_LAYERS.get(claim.fields["layer"], _ELEMENTWISE)
        sites = [
            s for s in case.valid_sites(*ops) if len({spec.rank for spec in s.inputs if spec.dims is not None}) > 1
        ]
        if sites:
            yield Finding(
                rules.MIXED_RANKS,
                "error",
                f"Arm NN refuses {sites[0]}, whose operands differ in rank",
                f"They are {listed([repr(spec) for spec in sites[0].inputs])}. TFLite broadcasts them, but this Arm NN "
                f"layer wants the same number of dimensions.{other_nodes_text(sites)}",
                "Give the smaller operand leading axes of size 1 in the source model.",
                repair=repair_of(sites, _with_equal_ranks),
                claims=(claim,),
                **located(sites),
            )


def _with_equal_ranks(site: Site) -> Change | None:
    rank = site.output.rank
    lower = {position: spec for position, spec in enumerate(site.inputs) if spec.rank < rank}
    if not all(spec.is_static for spec in lower.values()):
        return None

    def raised(b: Editor) -> list[Ref]:
        return b.keep(
            {n: reshaped(b, b.operand(n), [*[1] * (rank - x.rank), *x.shape.static]) for n, x in lower.items()}
        )

    pins = not all(spec.constant for spec in lower.values())
    return Change("give the smaller operand leading axes of size 1", {site.index: raised}, pins=pins)


@check
def float_outputs(case: Case) -> Iterator[Finding]:
    graph, claims = case.model.main, case.log.of("float_outputs")
    makers = (graph.producers[t] for t in graph.outputs if t in graph.producers and is_quantized(case.plan.specs[t]))
    if claims and (sites := [Site(case.plan, index) for index in sorted(set(makers))]):
        yield Finding(
            rules.FLOAT_OUTPUTS,
            "error",
            f"MediaPipe needs float32 outputs, and {sites[0]} gives {type_name(sites[0].output.dtype)}",
            f"The calculator that reads the model's outputs does not dequantize them.{other_nodes_text(sites)}",
            "Convert again with inference_output_type left at float32.",
            repair=repair_of(sites, _with_float_output),
            claims=tuple(claims),
            **located(sites),
        )


def _with_float_output(site: Site) -> Change | None:
    if len(site.node.outputs) != 1 or site.consumers():
        return None
    return Change(
        "dequantize the outputs, which become float32: read them as such",
        {site.index: lambda b: as_float(b, same_op_on(b, *b.operands())[0])},
    )


@check
def not_quantized(case: Case) -> Iterator[Finding]:
    if not (claims := case.log.of("not_quantized")):
        return
    floats = [site for site in case.valid_sites() if site.op not in ("QUANTIZE", "DEQUANTIZE") and _has_floats(site)]
    if floats:
        hybrid = (
            " Only its weights are quantized, which happens without calibration data."
            if any(s.is_hybrid for s in floats)
            else ""
        )
        yield Finding(
            rules.NOT_QUANTIZED,
            "error",
            f"{_tool(case)} needs integers, and {floats[0]} computes on floats",
            f"So do {len(floats):,} of the file's nodes in all.{hybrid}",
            "Convert again with a representative dataset, and with TFLITE_BUILTINS_INT8 alone.",
            claims=tuple(claims),
            **located(floats),
        )


@check
def static_tensors_only(case: Case) -> Iterator[Finding]:
    """Every delegate but XNNPACK prints the GPU's line about dynamic tensors."""
    claims = case.log.of("dynamic")
    if not claims or case.target.delegate:
        return
    dynamic = first_dynamic_tensor(Program(case.model), case.plan)
    opened = [repr(tensor.name) for tensor in case.feed.tensors if None in tensor.open_shape]
    sites = [Site(case.plan, dynamic.node)] if dynamic and dynamic.node is not None else []
    causes = [f"At {site}, {dynamic.reason}." for site in sites if dynamic]
    causes += [f"Input {listed(opened)} has open dimensions."] if opened else []
    if causes:
        yield Finding(
            rules.DYNAMIC_TENSOR,
            "error",
            f"{_tool(case)} takes only tensors of a fixed size",
            " ".join(causes),
            "Convert again with every dimension fixed, the batch too." if opened else "Cut the model before that node.",
            repair=folding_repair(case.plan) if opened else None,
            claims=tuple(claims),
            **(located(sites) if sites else {}),
        )

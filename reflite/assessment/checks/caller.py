"""Faults of the calling program: the size, type, layout and order of what it passes."""

from collections.abc import Iterator, Sequence

from reflite.assessment.case import Case, check
from reflite.assessment.log.without_model import app_setup
from reflite.inputs.hints import byte_count_hints, is_channels_first, shape_hint
from reflite.issues import rules
from reflite.issues.finding import Finding
from reflite.kernels.shape import shape_text
from reflite.logs.buffers import CALLER_CLAIMS, contract, described, fits, tensors_meant
from reflite.logs.claims import Claim
from reflite.model.graph import Model, Tensor

_NO_EDIT = "The model is valid; change the app."


@check
def caller(case: Case) -> Iterator[Finding]:
    model, graph = case.model, case.model.main
    for claim in case.log.of(*CALLER_CLAIMS):
        for index in tensors_meant(model, claim)[:1]:
            role, side = ("input", graph.inputs) if index in graph.inputs else ("output", graph.outputs)
            others = [i for i in side if i != index and fits(graph.tensors[i], claim, "given")]
            if others and index in side:
                yield _swapped(model, claim, role, side, index, others[0])
            else:
                yield _mismatch(model, claim, role, index)


@check
def setup(case: Case) -> Iterator[Finding]:
    return app_setup(case.log)


def _swapped(model: Model, claim: Claim, role: str, side: Sequence[int], index: int, other: int) -> Finding:
    return Finding(
        rules.IO_ORDER,
        "error",
        f"the app has the {role}s in another order than the file",
        f"What it passed for the {role} at position {side.index(index)} (tensor {index}) fits the one at position "
        f"{side.index(other)} instead. In the file, {role} {contract(model, side)}.",
        f"{_NO_EDIT} Look {role}s up by name, or use the signature: their order can change with every conversion.",
        claims=(claim,),
    )


def _mismatch(model: Model, claim: Claim, role: str, index: int) -> Finding:
    graph, tensor = model.main, model.main.tensors[index]
    subject = f"The {role} is {described(model, index)}."
    if index not in graph.inputs + graph.outputs:
        subject = f"Tensor {index} is no input: the number in set_tensor is a tensor's, not a position. "
        subject += f"Input {contract(model, graph.inputs)}."
    elif claim.kind == "precondition":
        subject = f"The log does not say how. Input {contract(model, graph.inputs)}."
    return Finding(
        rules.INPUT_MISMATCH,
        "error",
        f"the app's buffer does not fit the model's {role}",
        f"{subject} {_likely_mistake(tensor, claim, role)}".strip(),
        f"{_NO_EDIT} Read each size, type and scale from the interpreter instead of writing them into the code.",
        claims=(claim,),
    )


def _likely_mistake(tensor: Tensor, claim: Claim, role: str) -> str:
    given = claim.number("given") or 0
    if None in tensor.open_shape and claim.kind in ("bytes", "dimension", "precondition") and role == "input":
        return "Its open dimensions count as 1 until the app resizes it and allocates again."
    match claim.kind:
        case "bytes":
            hints = byte_count_hints(given, tensor.dtype, tensor.shape)
            return f"It takes {claim.number('wanted') or 0:,} bytes. {hints}"
        case "type" if tensor.quant and tensor.quant.scales.size and "FLOAT" in claim.fields["given"]:
            return f"Quantize the app's floats: round(x / {tensor.quant.scale:.6g}) + {tensor.quant.zero_point}."
        case "type":
            return f"The app passed {claim.fields['given'].lower()}. The range that the values need is not in the file."
        case "dimension" if claim.number("axis") is None:
            lacks_batch = given == len(tensor.shape) - 1
            return f"The app passed rank {given}" + (", so the batch axis is probably missing." if lacks_batch else ".")
        case "dimension":
            swapped = (
                len(tensor.shape) == 4
                and claim.number("axis") == 1
                and given == tensor.shape[3 - is_channels_first(tensor.shape)]
            )
            layout = " That fits channels-first and channels-last being mixed up." if swapped else ""
            return f"The app passed {given} on axis {claim.number('axis')}.{layout}"
        case "shape":
            array = claim.dims("given")
            return f"The app's array is {shape_text(array)}. {_shape_mistake(array, tensor, role)}"
        case "layout":
            return "That is channels-first (NCHW), and the library takes only channels-last. Export it as NHWC."
    return ""


def _shape_mistake(given: tuple[int, ...], tensor: Tensor, role: str) -> str:
    if role == "output" and given[:-1] == tensor.shape[:-1]:
        return "If the last axis holds classes, the label file is another model's."
    if (
        role == "output"
        and len(given) == 3
        and given[-1] == 4
        and given[1] < tensor.shape[min(1, len(tensor.shape) - 1)]
    ):
        return (
            "The app expects a few final boxes, but the model gives one for each anchor: it has no post-processing op."
        )
    return shape_hint(given, tensor.shape) or ""

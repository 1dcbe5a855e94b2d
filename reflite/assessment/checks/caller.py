"""Faults of the calling program: the size, type, layout and order of what it passes."""

import math
from collections.abc import Iterator, Sequence

from reflite.assessment.case import Case, check
from reflite.assessment.log.without_model import app_setup
from reflite.inputs.hints import byte_count_hints, is_channels_first, shape_hint
from reflite.issues import rules
from reflite.issues.finding import Finding, listed
from reflite.kernels.dtypes import type_name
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
            is_output = index in graph.outputs and index not in graph.inputs
            role, side = ("output", graph.outputs) if is_output else ("input", graph.inputs)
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
    elif claim.kind in ("overflow", "flat_size"):
        sizes = {"input": graph.inputs, "output": graph.outputs}
        needs = [f"{name} {described(model, i)}: {_bytes(graph.tensors[i]):,}" for name in sizes for i in sizes[name]]
        subject = f"The log does not say which buffer. The bytes that each takes are: {listed(needs)}. The usual "
        subject += (
            "causes are 1 byte allocated for a 4-byte float, another image size, or a buffer that is not rewound."
        )
    elif claim.kind == "precondition":
        subject = f"The log does not say how. Input {contract(model, graph.inputs)}."
    return Finding(
        rules.INPUT_MISMATCH,
        "error",
        f"the app's buffer does not fit the model's {role}",
        f"{subject} {_likely_mistake(tensor, claim, role)}".strip(),
        "The model is valid, but not for this library."
        if claim.kind == "layout"
        else f"{_NO_EDIT} Read each size, type and scale from the interpreter instead of writing them into the code.",
        claims=(claim,),
    )


def _bytes(tensor: Tensor) -> int:
    return math.prod(tensor.shape) * tensor.dtype.itemsize


def _likely_mistake(tensor: Tensor, claim: Claim, role: str) -> str:
    given = claim.number("given") or 0
    if None in tensor.open_shape and claim.kind in ("bytes", "dimension", "precondition") and role == "input":
        return "Its open dimensions count as 1 until the app resizes it and allocates again."
    match claim.kind:
        case "bytes":
            hints = byte_count_hints(given, tensor.dtype, tensor.shape)
            return f"It takes {claim.number('wanted') or 0:,} bytes. {hints}"
        case "type" if role == "output":
            is_scaled = tensor.quant and tensor.quant.scales.size and "FLOAT" in claim.fields["given"]
            advice = f"The app reads it into {claim.fields['given'].lower()}. Read it as {type_name(tensor.dtype)}."
            if tensor.quant and is_scaled:
                advice += f" Its real values are (stored - {tensor.quant.zero_point}) * {tensor.quant.scale:.6g}."
                advice += " If the app cannot change, `reflite fix --io float32` changes the model."
            return advice
        case "type" if tensor.quant and tensor.quant.scales.size and "FLOAT" in claim.fields["given"]:
            return f"Quantize the app's floats: round(x / {tensor.quant.scale:.6g}) + {tensor.quant.zero_point}."
        case "type" if tensor.dtype.kind != "f" or "FLOAT" in claim.fields["given"]:
            return f"The app passed {claim.fields['given'].lower()}. Convert the values to {type_name(tensor.dtype)}."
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
        case "layout" if is_channels_first(tensor.shape):
            return "That is channels-first (NCHW), and the library takes only NHWC: run `reflite fix --layout nhwc`."
        case "layout" if tensor.shape[-1:] == (1,):
            return (
                "It takes gray images, of one channel, and the library passes only colour. Use the plain interpreter."
            )
        case "layout":
            return (
                "The library passes one colour image at a time, and that is something else. Use the plain interpreter."
            )
    return ""


def _shape_mistake(given: tuple[int, ...], tensor: Tensor, role: str) -> str:
    if role == "output" and len(tensor.shape) == 2 and len(given) > 2:
        return "The app expects a detector's boxes, and the model is a classifier. Call the library's classification."
    if role == "output" and len(tensor.shape) > 2 and len(given) == 2 and given[-1] != tensor.shape[-1]:
        return "The app expects a classifier's scores, and the model gives boxes or a map. Call the function for those."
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

"""What a log says of the buffers and files that an app passed."""

import math
from collections.abc import Sequence

from reflite.kernels.dtypes import type_name
from reflite.kernels.shape import Shape
from reflite.logs.claims import Claim
from reflite.model.graph import Model, Tensor

CALLER_CLAIMS = ("bytes", "type", "dimension", "shape", "layout", "precondition", "overflow", "flat_size")
# Bytes 4 to 7 of files that get loaded by mistake.
_IDENTIFIERS = {
    "ion ": "a Git LFS pointer",
    "CTYP": "a web page",
    "ctyp": "a web page",
    "<!": "a web page",
    "RTLM": "a .litertlm container",
}


def file_loaded(claim: Claim) -> str:
    """What the app really loaded, as far as its log shows."""
    if "compressed" in claim.fields:
        return "The asset is compressed inside the APK, so it cannot be mapped."
    if "zip archive" in claim.quote:
        return "The loader expects a .task bundle (a zip archive), and got something else."
    identifier = claim.fields.get("identifier")
    kind = next((kind for mark, kind in _IDENTIFIERS.items() if mark in (identifier or "")), None)
    if kind:
        return f"Its bytes 4 to 7 are {identifier!r}, which marks {kind}."
    return "It may be an LFS pointer, a saved web page, an archive or a cut download."


def described(model: Model, index: int, true_shape: Shape | None = None) -> str:
    tensor = model.main.tensors[index]
    names = [name for s in model.signatures if s.subgraph == 0 for name, i in (*s.inputs, *s.outputs) if i == index]
    alias = f" ({names[0]!r} in the signature)" if names and names[0] != tensor.name else ""
    quant = f", {tensor.quant}" if tensor.quant and tensor.quant.scales.size else ""
    return f"{tensor.name!r}{alias}, {type_name(tensor.dtype)} {true_shape or tensor.open_shape}{quant}"


def contract(model: Model, side: Sequence[int]) -> str:
    return "; ".join(f"{position} is {described(model, index)}" for position, index in enumerate(side))


def tensors_meant(model: Model, claim: Claim) -> list[int]:
    """The inputs and outputs of which the runtime's half of the complaint is true."""
    graph = model.main
    ends = {"to": graph.inputs, "from": graph.outputs}.get(claim.fields.get("way", ""), graph.inputs + graph.outputs)
    if (index := claim.number("tensor")) is not None:
        ends = (index,) if index < len(graph.tensors) else ()
    return [index for index in ends if fits(graph.tensors[index], claim, "wanted", by_name=True)]


def fits(tensor: Tensor, claim: Claim, field: str, by_name: bool = False) -> bool:
    """Whether the tensor has what one half of the complaint says. Open dimensions may have been resized to anything."""
    if by_name and claim.fields.get("name", tensor.name) not in (tensor.name, ""):
        return False
    shape, number = tensor.open_shape if by_name else tensor.shape, claim.number(field)
    match claim.kind:
        case "bytes":
            size = math.prod(dim or 1 for dim in shape) * tensor.dtype.itemsize
            return number == size or (None in shape and (number or 0) % size == 0)
        case "type":
            return claim.fields[field].lower() == type_name(tensor.dtype)
        case "dimension" if (axis := claim.number("axis")) is not None:
            return axis < len(shape) and shape[axis] in (None, number)
        case "dimension":
            return len(shape) == number
        case "shape":
            return tensor.open_shape.admits(claim.dims(field)) if by_name else tensor.shape == claim.dims(field)
        case "layout":
            return by_name and tensor.shape == claim.dims("got")
    return by_name

"""The few lines that feed and read a model rightly. They go by position, so no text of the model is in them."""

import math
from collections.abc import Sequence

import numpy as np

from reflite.caller.contract import IMAGE, Contract, End
from reflite.kernels.dtypes import type_name

_WIDTH = 78
_KOTLIN = {"float32": "Float", "int32": "Int", "int64": "Long", "int16": "Short", "int8": "Byte", "uint8": "Byte"}
_CPP = {"float32": "float", "bool": "bool", **{name: f"{name}_t" for name in _KOTLIN if "int" in name}}


def snippets(contract: Contract, path: str) -> dict[str, str]:
    """By language. Empty where a shape is open, or a type or a scale needs more than a few lines."""
    ends = (*contract.inputs, *contract.outputs)
    is_plain = all(type_name(end.dtype) in _KOTLIN and not (end.quant and end.quant.per_channel) for end in ends)
    if not (contract.is_main and is_plain and contract.outputs) or any(end.shape is None for end in contract.inputs):
        return {}
    found = {"python": _python(contract, path)}
    if all(end.bytes and end.shape is not None and None not in tuple(end.shape)[1:] for end in ends):
        found |= {"kotlin": _kotlin(contract), "c++": _cpp(contract)}
    return {language: "\n".join(lines) for language, lines in found.items()}


def _picture(end: End) -> tuple[int, int] | None:
    """The height and the width, if the input is one RGB image of a fixed size."""
    if end.role != IMAGE or end.shape is None:
        return None
    batch, *sizes = end.shape
    channels, height, width = sizes if end.layout == "nchw" else (sizes[2], *sizes[:2])
    return (height, width) if batch in (1, None) and channels == 3 and height and width else None


def _takes_bytes(end: End) -> bool:
    """A uint8 image is the pixels themselves, whatever its scale says that they mean."""
    return type_name(end.dtype) == "uint8" and _picture(end) is not None


def _needs_normalization(contract: Contract) -> bool:
    return any(_picture(end) and not end.normalization and not _takes_bytes(end) for end in contract.inputs)


def _output_names(contract: Contract) -> list[str]:
    roles = [end.role or "" for end in contract.outputs]
    return [role if role.isalpha() and roles.count(role) == 1 else f"y{n}" for n, role in enumerate(roles)]


def plus(number: int) -> str:
    return f"- {-number}" if number < 0 else f"+ {number}"


def _numbers(values: Sequence[float], suffix: str = "") -> str:
    return ", ".join(f"{float(f'{value:.6g}')}{suffix}" for value in values)


def _heading(kind: str, arguments: Sequence[str], ending: str) -> str:
    line = f"{kind} predict({', '.join(arguments)}){ending}"
    return line if len(line) <= _WIDTH else f"{kind} predict(\n    " + ",\n    ".join(arguments) + f"){ending}"


def _python(contract: Contract, path: str) -> list[str]:
    arguments = [f"x{end.position}" for end in contract.inputs]
    arguments += ["mean", "deviation"] if _needs_normalization(contract) else []
    body = [line for end in contract.inputs for line in _python_input(end)]
    if any(None in (end.shape or ()) for end in contract.inputs):
        body += [f'model.resize_tensor_input(inputs[{n}]["index"], x{n}.shape)' for n in range(len(contract.inputs))]
    body.append("model.allocate_tensors()")
    for end in contract.inputs:
        n = end.position
        body.append(f'model.set_tensor(inputs[{n}]["index"], x{n}.astype(np.{type_name(end.dtype)}))')
    body.append("model.invoke()")
    names = _output_names(contract)
    for name, end in zip(names, contract.outputs, strict=True):
        body.append(f'{name} = model.get_tensor(outputs[{end.position}]["index"])')
        if end.quant:
            body.append(f"{name} = ({name}.astype(np.float32) {plus(-end.quant.zero_point)}) * {end.quant.scale:.8g}")
    return [
        "import numpy as np",
        "from ai_edge_litert.interpreter import Interpreter",
        "",
        f"model = Interpreter({path!r})",
        "inputs, outputs = model.get_input_details(), model.get_output_details()",
        "",
        f"def predict({', '.join(arguments)}):",
        *(f"    {line}" for line in (*body, f"return {', '.join(names)}")),
    ]


def _python_input(end: End) -> list[str]:
    x, lines = f"x{end.position}", []
    if picture := _picture(end):
        lines.append(f'{x} = {x}.convert("RGB").resize({picture[::-1]}, resample=2)  # a PIL image')
        lines.append(f"{x} = np.asarray({x}, np.float32)[None]")
        if not _takes_bytes(end):
            mean, deviation = [str(list(each) if each[1:] else each[0]) for each in end.normalization or ()] or [
                "mean",
                "deviation",
            ]
            lines.append(f"{x} = ({x} - {mean}) / {deviation}")
        if end.layout == "nchw":
            lines.append(f"{x} = {x}.transpose(0, 3, 1, 2)")
    if end.quant and not _takes_bytes(end):
        stored = np.iinfo(end.dtype)
        steps = f"np.round({x} / {end.quant.scale:.8g}) {plus(end.quant.zero_point)}"
        lines.append(f"{x} = np.clip({steps}, {stored.min}, {stored.max})")
    return lines


def _places(end: End, pixels: int) -> tuple[str, str]:
    """The pixel and the channel of value number i."""
    return (f"i % {pixels}", f"i / {pixels}") if end.layout == "nchw" else ("i / 3", "i % 3")


def _normalized(end: End, value: str, channel: str, array: str) -> str:
    """A line break divides a long one."""
    if _takes_bytes(end):
        return value
    if not end.normalization:
        return f"({value} - mean) / deviation"
    mean, deviation = (
        _numbers(each, "f") if len(each) == 1 else f"{array.format(_numbers(each, 'f'))}[{channel}]"
        for each in end.normalization
    )
    gap = " " if len(end.normalization[0]) == 1 else "\n            "
    return f"({value} -{gap}{mean}) /{gap}{deviation}"


def _kotlin(contract: Contract) -> list[str]:
    def parameter(end: End) -> str:
        kind = "Float" if end.quant else _KOTLIN[type_name(end.dtype)]
        return f"x{end.position}: {'Bitmap' if _picture(end) else f'{kind}Array'}"

    arguments = ["model: Interpreter", *map(parameter, contract.inputs)]
    arguments += ["mean: Float", "deviation: Float"] if _needs_normalization(contract) else []
    body = ["fun buffer(n: Int) =", "    ByteBuffer.allocateDirect(n).order(ByteOrder.nativeOrder())"]
    body += [line for end in contract.inputs for line in _kotlin_input(end)]
    body += [f"val out{end.position} = buffer({end.bytes})" for end in contract.outputs]
    inputs = ", ".join(f"in{end.position}.rewind()" for end in contract.inputs)
    outputs = ", ".join(f"{end.position} to out{end.position}" for end in contract.outputs)
    body += ["model.runForMultipleInputsOutputs(", f"    arrayOf<Any>({inputs}), mapOf<Int, Any>({outputs}))"]
    names = _output_names(contract)
    for name, end in zip(names, contract.outputs, strict=True):
        kind, width = _KOTLIN[type_name(end.dtype)], end.dtype.itemsize
        value = f"out{end.position}.get(it)" if kind == "Byte" else f"out{end.position}.get{kind}({width} * it)"
        value = f"({value}.toInt() and 255)" if end.dtype.kind == "u" else value
        value = (
            f"({value} {plus(-end.quant.zero_point)}) * {end.quant.scale:.8e}f" if end.quant else f"{value}.toFloat()"
        )
        body += [f"val {name} = FloatArray({(end.bytes or 0) // width}) {{", f"    {value} }}"]
    body.append(f"return listOf({', '.join(names)})")
    return [_heading("fun", arguments, ": List<FloatArray> {"), *(f"    {line}" for line in body), "}"]


def _kotlin_input(end: End) -> list[str]:
    n, kind = end.position, _KOTLIN[type_name(end.dtype)]
    lines, steps = [f"val in{n} = buffer({end.bytes})"], [f"val v = x{n}[i]"]
    if picture := _picture(end):
        height, width = picture
        pixel, channel = _places(end, height * width)
        lines += [
            f"val pixels{n} = IntArray({height * width})",
            f"Bitmap.createScaledBitmap(x{n}, {width}, {height}, true)",
            f"    .getPixels(pixels{n}, 0, {width}, 0, 0, {width}, {height})",
        ]
        steps = [f"val byte = (pixels{n}[{pixel}] shr (16 - 8 * ({channel}))) and 255"]
        steps.append(f"val v = {_normalized(end, 'byte', channel, 'floatArrayOf({})')}")
    value = "v"
    if end.quant and not _takes_bytes(end):
        stored, value = np.iinfo(end.dtype), "q"
        steps.append(f"val q = (Math.round(v / {end.quant.scale:.8e}f) {plus(end.quant.zero_point)})")
        steps.append(f"    .coerceIn({stored.min}, {stored.max})")
    steps.append(f"in{n}.put{'' if kind == 'Byte' else kind}({value}.to{kind}())")
    count = (end.bytes or 0) // end.dtype.itemsize
    return [*lines, f"for (i in 0 until {count}) {{", *(f"    {step}" for step in steps), "}"]


def _cpp(contract: Contract) -> list[str]:
    def parameter(end: End) -> str:
        kind = "float" if end.quant else _CPP[type_name(end.dtype)]
        return f"const {'uint8_t' if _picture(end) else kind}* x{end.position}"

    names = _output_names(contract)
    arguments = ["tflite::Interpreter& model", *map(parameter, contract.inputs), *(f"float* {name}" for name in names)]
    arguments += ["float mean", "float deviation"] if _needs_normalization(contract) else []
    body = ["if (model.AllocateTensors() != kTfLiteOk) return false;"]
    body += [line for end in contract.inputs for line in _cpp_input(end)]
    body.append("if (model.Invoke() != kTfLiteOk) return false;")
    for name, end in zip(names, contract.outputs, strict=True):
        n = end.position
        value = f"(out{n}[i] {plus(-end.quant.zero_point)}) * {end.quant.scale:.8e}f" if end.quant else f"out{n}[i]"
        body.append(f"auto* out{n} = model.typed_output_tensor<{_CPP[type_name(end.dtype)]}>({n});")
        body += [f"for (int i = 0; i < {(end.bytes or 0) // end.dtype.itemsize}; i++)", f"  {name}[i] = {value};"]
    return [_heading("bool", arguments, " {"), *(f"  {line}" for line in (*body, "return true;")), "}"]


def _cpp_input(end: End) -> list[str]:
    n, lines, value = end.position, [], f"x{end.position}[i]"
    if picture := _picture(end):
        pixel, channel = _places(end, math.prod(picture))
        lines.append(f"// x{n}: {picture[0]} rows of {picture[1]} RGB pixels")
        byte = f"x{n}[{pixel} * 3 + {channel}]" if end.layout == "nchw" else value
        value = _normalized(end, byte, channel, "std::array{{{}}}")
    steps = [f"auto v = {value};", f"in{n}[i] = v;"]
    if end.quant and not _takes_bytes(end):
        stored = np.iinfo(end.dtype)
        steps[1] = f"long q = std::lround(v / {end.quant.scale:.8e}f) {plus(end.quant.zero_point)};"
        steps.append(f"in{n}[i] = std::clamp(q, {stored.min}L, {stored.max}L);")
    lines.append(f"auto* in{n} = model.typed_input_tensor<{_CPP[type_name(end.dtype)]}>({n});")
    count = (end.bytes or 0) // end.dtype.itemsize
    return [*lines, f"for (int i = 0; i < {count}; i++) {{", *(f"  {step}" for step in steps), "}"]

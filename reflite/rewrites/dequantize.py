"""Rewrites that take quantization out of a node, or put it right."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from reflite.errors import UsageError
from reflite.kernels.contract import OPS, Op, OpFunction, Prepared
from reflite.kernels.dtypes import FLOAT32, INT8, INT16, UINT8, Array
from reflite.kernels.folding import as_arrays
from reflite.kernels.numerics.quantization import dequantize, integer_range, quantize, real_values
from reflite.kernels.spec import Quantization, Spec
from reflite.model.build import Ref
from reflite.model.edit import Editor, has_effects
from reflite.model.graph import ABSENT, Node
from reflite.rewrites.change import Change, same_op_on
from reflite.runtime.program import Program
from reflite.runtime.site import Site, sites_of

MOVEMENT = frozenset(
    """RESHAPE SQUEEZE EXPAND_DIMS TRANSPOSE CONCATENATION PACK UNPACK SPLIT SPLIT_V SLICE STRIDED_SLICE GATHER
    GATHER_ND TILE REVERSE_V2 DEPTH_TO_SPACE SPACE_TO_DEPTH RESIZE_NEAREST_NEIGHBOR""".split()  # noqa: SIM905
)
_FUSING = frozenset(
    """CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV CONV_3D FULLY_CONNECTED ADD SUB MUL DIV AVERAGE_POOL_2D
    MAX_POOL_2D""".split()  # noqa: SIM905
)
_FILLED_FROM = {"PADV2": (2,), "SELECT": (1, 2), "SELECT_V2": (1, 2)}
_HUGE_FILL = 1000
# The scale and zero point that a kernel insists on for its output.
_REQUIRED = {
    "LOGISTIC": {INT8: (1 / 256, -128), UINT8: (1 / 256, 0), INT16: (1 / 32768, 0)},
    "SOFTMAX": {INT8: (1 / 256, -128), UINT8: (1 / 256, 0), INT16: (1 / 32768, 0)},
    "TANH": {INT8: (1 / 128, 0), UINT8: (1 / 128, 128), INT16: (1 / 32768, 0)},
    "L2_NORMALIZATION": {INT8: (1 / 128, 0), UINT8: (1 / 128, 128)},
    "LOG_SOFTMAX": {INT8: (1 / 16, 127), UINT8: (1 / 16, 255)},
}


def is_quantized(spec: Spec) -> bool:
    return spec.quant is not None and spec.dtype != FLOAT32 and spec.dtype.kind in "iuV" and spec.quant.scale != 0


def as_float(b: Editor, x: Ref) -> Ref:
    if x.spec.quant is None or not is_quantized(x.spec):
        return x
    if x.spec.variable:
        return b.variable(x.spec.shape.static)
    if x.spec.constant:
        return b.constant(dequantize(x.spec.value, x.spec.quant), name=f"{b.tensors[x.index].name}_float")
    return b.op("DEQUANTIZE", x, dtype=FLOAT32)


def quantized_like(b: Editor, x: Ref, spec: Spec) -> Ref:
    if not is_quantized(spec) or (x.spec.dtype, x.spec.quant) == (spec.dtype, spec.quant):
        return x
    return b.op("QUANTIZE", x, dtype=spec.dtype, quant=spec.quant, op_version=2 if spec.dtype == INT16 else 1)


def compute_in_float(b: Editor, stay_float: Collection[int] = ()) -> list[Ref]:
    """The node on dequantized operands. Its results are quantized again, but for the tensors in `stay_float`."""
    node, specs = b.node, [b.ref(index).spec for index in b.node.outputs]
    operands = [x and as_float(b, x) for x in b.operands()]
    results = [x for x in operands if x]
    if node.op not in ("QUANTIZE", "DEQUANTIZE"):
        options = {
            k: v for k, v in node.options.items() if k not in ("asymmetric_quantize_inputs", "quantized_bias_type")
        }
        outputs = [spec.like(None, FLOAT32 if is_quantized(spec) else None) for spec in specs]
        version = node.version if len(specs[0].dims or ()) > 4 else 1
        results = b.ops(node.op, *operands, outputs=outputs, op_version=version, **options)
    pairs = zip(node.outputs, results, specs, strict=True)
    return [result if index in stay_float else quantized_like(b, result, spec) for index, result, spec in pairs]


def in_float(site: Site) -> Change | None:
    if site.op in ("QUANTIZE", "DEQUANTIZE", "CAST") or not any(map(is_quantized, site.inputs)):
        return None
    if any(spec.variable and spec.quant for spec in site.inputs) or site.node.called_subgraphs or site.node.is_custom:
        return None
    if not site.is_hybrid or site.op not in OPS:
        return Change(f"compute {site.op} in float32", {site.index: compute_in_float}, "requantizes")
    summary = f"store the weights of {site.op} as float32, so that its input is no longer rounded to int8"
    return Change(summary, {site.index: compute_in_float}, "requantizes")


def recurrent_in_float(site: Site) -> Change | None:
    """The state becomes float32 too, so no other node may share it."""
    states = [t for t in site.node.inputs if t != ABSENT and site.plan.specs[t].variable]
    if any(site.graph.consumers[tensor] != [site.index] for tensor in states):
        return None
    return Change(f"compute {site.op} and keep its state in float32", {site.index: compute_in_float}, "requantizes")


def representable_range(spec: Spec) -> tuple[float, float]:
    low, high = real_values(spec, np.array(integer_range(spec.dtype), spec.dtype)).tolist()
    return low, high


def with_dropped_activation(node: Node, output: Spec) -> Node:
    """Converters drop a RELU or RELU6 where the output's range does the same. Without that range, it must be back."""
    if node.op not in _FUSING or node.options.get("activation") != "NONE" or not is_quantized(output):
        return node
    low, high = representable_range(output)
    return node if low else node.with_options(activation="RELU6" if 5.9 < high < 6.1 else "RELU")


def forcing_fill(site: Site) -> float | None:
    """The constant that a node fills in, if it is so large that it takes nearly every level of the node's scale."""
    if site.op not in _FILLED_FROM or not site.is_valid or not is_quantized(site.output) or not site.output.quant:
        return None
    operands = [site.input(position) for position in _FILLED_FROM[site.op] if site.has_input(position)]
    if all(spec.constant for spec in (site.input(0) if site.op == "PADV2" else operands[0], *operands)):
        return None
    step = site.output.quant.scale
    with np.errstate(over="ignore"):
        near, far = sorted(representable_range(site.output), key=abs)
        fills = [real_values(spec, spec.value) for spec in operands if spec.constant and spec.value.size]
    is_forced = abs(far) >= _HUGE_FILL and step > 1 and abs(near) <= 8 * step
    extremes = (float(fill.flat[np.abs(fill).argmax()]) for fill in fills)
    return next((fill for fill in extremes if is_forced and abs(fill) >= abs(far) / 2), None)


def _unrounded(original: OpFunction, *inputs: Spec | None) -> Prepared:
    quants = [spec.quant if spec and is_quantized(spec) else None for spec in inputs]
    floats = (
        replace(s.like(s.dims, FLOAT32), variable=s.variable) if s and q else s
        for s, q in zip(inputs, quants, strict=True)
    )
    prepared = original(*floats)
    return prepared._replace(
        run=lambda *arrays: prepared.run(*(dequantize(a, q) if q else a for a, q in zip(arrays, quants, strict=True)))
    )


def in_real_numbers(site: Site) -> Op:
    """What a quantized node means: its op on real numbers, rounded once to its outputs."""

    def prepare(original: Any, *inputs: Spec | None) -> Prepared:
        outs = [Spec(FLOAT32) if is_quantized(spec) else spec.like(None) for spec in site.outputs]
        floats = {"out": outs[0], "outs": outs, "intermediates": []}
        prepared = _unrounded(partial(original, **{k: v for k, v in floats.items() if k in original.keywords}), *inputs)
        results = [*site.outputs, *map(site.input, prepared.updates)]

        def run(*arrays: Array | None) -> list[Array]:
            pairs = zip(as_arrays(prepared.run(*arrays)), results, strict=True)
            return [quantize(y, s.quant, s.dtype) if s.quant and is_quantized(s) else y for y, s in pairs]

        outputs = [spec.like(real.dims) for spec, real in zip(site.outputs, prepared.outputs, strict=True)]
        return Prepared(outputs, run, prepared.updates)

    return OPS[site.op].altered(prepare)


def meant_program(program: Program) -> Program:
    """The same, with each quantized node computing what it means."""
    sites = (site for plan in Program(program.model).all_plans() for site in sites_of(plan))
    meanings = {
        site.place: in_real_numbers(site)
        for site in sites
        if site.op in OPS and site.has_operands and _computes_quantized(site)
    }
    return Program(program.model, program.ops, meanings | program.overrides)


def _computes_quantized(site: Site) -> bool:
    converts = site.op in ("QUANTIZE", "DEQUANTIZE", "CAST") or site.node.called_subgraphs or site.node.is_custom
    return not converts and any(map(is_quantized, site.inputs))


def works_in_float(site: Site) -> bool:
    """Whether a node that is refused would be sound without its quantization."""
    if in_float(site) is None or has_effects(site.graph, site.node):
        return False
    trial = Editor(site.graph, site.plan.specs)
    trial.node = site.node
    try:
        compute_in_float(trial, site.node.outputs)
    except UsageError:
        return False
    return True


def required_parameters(site: Site) -> Change | None:
    """Give the op the scales that it insists on, with a QUANTIZE beside it to make up the difference."""
    out, x = site.output, site.input(0)
    if (required := _REQUIRED.get(site.op, {}).get(out.dtype)) and x.dtype == out.dtype and x.quant and out.quant:
        inner = replace(out.like(None), quant=Quantization.of(*required))
        return Change(
            f"give {site.op} its required output scale, and requantize after it",
            {site.index: lambda b: quantized_like(b, _with_output(b, inner), out)},
            "requantizes",
        )
    if site.op in ("CONCATENATION", "PACK") and all(s.quant and s.dtype == out.dtype for s in (*site.inputs, out)):
        return Change(
            f"requantize the inputs of {site.op} to the scale of its output",
            {site.index: lambda b: same_op_on(b, *(x and quantized_like(b, x, out) for x in b.operands()))},
            "requantizes",
        )
    return None


def _with_output(b: Editor, spec: Spec) -> Ref:
    return b.ops(b.node.op, *b.operands(), outputs=[spec], op_version=b.node.version, **b.node.options)[0]


def split_scale(site: Site) -> Change | None:
    """From the node that crushes the values on, move them as floats."""
    floats, nodes, pending = set(site.node.outputs), {site.index}, [site]
    while pending:
        for reader in pending.pop().consumers():
            if reader.index in nodes:
                continue
            if reader.op not in ("QUANTIZE", "DEQUANTIZE") and in_float(reader) is None:
                return None
            nodes.add(reader.index)
            if reader.op in MOVEMENT or reader.op == "QUANTIZE":
                floats.update(reader.node.outputs)
                pending.append(reader)
    leaving = _names(site, [index for index in site.graph.outputs if index in floats])
    if leaving and site.plan.number:
        return None
    summary = "join the values as float32, so that they share no scale"
    return Change(
        summary + (f" (the output {leaving} becomes float32: read it as such)" if leaving else ""),
        dict.fromkeys(nodes, lambda b: compute_in_float(b, floats)),
        "requantizes",
    )


def _names(site: Site, tensors: Sequence[int]) -> str:
    return ", ".join(repr(site.graph.tensors[index].name) for index in tensors)

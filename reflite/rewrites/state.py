"""Recurrent nodes as plain ops, with their state in resource variables in place of variable tensors."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from reflite.kernels.dtypes import FLOAT32, RESOURCE
from reflite.kernels.numerics.quantization import scale_of
from reflite.kernels.recurrent.lstm_layer import Layer
from reflite.kernels.spec import Spec
from reflite.model.build import GraphBuilder, Ref
from reflite.model.edit import Editor, replace_nodes
from reflite.model.graph import ABSENT, FrozenDict, Model, Node
from reflite.rewrites.change import Kind, Repair
from reflite.rewrites.dequantize import as_float, is_quantized, quantized_like
from reflite.rewrites.stored import is_stored, stored_value
from reflite.runtime.site import Site

_MOST_STEPS = 512
_ACTIVATIONS = ("NONE", "RELU", "RELU6", "RELU_N1_TO_1", "TANH")
_Weights = Sequence[Ref | None]
_Step = Callable[[Editor, Site, _Weights, Ref, list[Ref]], tuple[Ref, list[Ref]]]
"""From one step's input and the states, to its output and the new states."""


def state_repair(sites: Sequence[Site]) -> Repair | None:
    """For all the nodes that read a variable tensor. Quantized ones then compute and keep their state in float32."""
    if not sites or not all(map(_can_be_unrolled, sites)):
        return None
    summary = "write the recurrent nodes with plain ops, and keep their state in resource variables"
    is_rounded = any(is_quantized(spec) for site in sites for spec in site.inputs)
    kind: Kind = "requantizes" if is_rounded else "reorders"
    advice = "To clear the state, load the model again. `reset_all_variables` does not clear resource variables."
    return Repair(summary, lambda model: _with_state_in_resources(model, sites), kind, pins=True, advice=advice)


def _can_be_unrolled(site: Site) -> bool:
    """Nodes of the main subgraph, whose weights are stored and whose states are their own."""
    if site.op not in _STEPS or site.plan.number or not site.is_valid or not site.input(0).is_static:
        return False
    states = _states(site)
    weights = [
        at for at in range(1, len(site.node.inputs)) if site.has_input(at) and site.node.inputs[at] not in states
    ]
    has_layer_norm = any(at >= 20 for at in weights)
    return (
        (site.input(0).dtype == FLOAT32 or _means_its_scales(site))
        and site.option("activation") in _ACTIVATIONS
        and site.option("kernel_type") != "BASIC"
        and not has_layer_norm
        and 0 < _step_count(site) <= _MOST_STEPS
        and all(is_stored(site, at) for at in weights)
        and all(len(site.graph.consumers[tensor]) == 1 for tensor in states)
    )


def _means_its_scales(site: Site) -> bool:
    """The integer kernels assume the usual scales, whatever the file says. Floats would go by the file."""

    def is_product(bias: Spec, x: Spec, weights: Spec) -> bool:
        return math.isclose(scale_of(bias), scale_of(x) * scale_of(weights), rel_tol=1e-3)

    x = site.input(0)
    if site.op == "SVDF":
        return not site.has_input(3) or is_product(site.input(3), site.input(4), site.input(2))
    if "LSTM" not in site.op or len(site.node.intermediates) != 5:
        return False
    layer: Layer[Spec] = Layer.of([site.input(at) if site.has_input(at) else None for at in range(1, 18)])
    hidden = site.plan.specs[site.node.intermediates[4]]
    return (
        not (layer.peepholes or layer.projection)
        and hidden.quant == site.input(18).quant == site.output.quant
        and all(is_product(bias, x, layer.inputs[gate]) for gate, bias in layer.biases.items())
    )


def _with_state_in_resources(model: Model, sites: Sequence[Site]) -> Model:
    """A new subgraph, which is called once, sets each state to zeros."""
    start = GraphBuilder("initial_state")
    for site in sites:
        for tensor in _states(site):
            zeros = np.zeros(site.graph.tensors[tensor].shape, FLOAT32)
            start.ops("ASSIGN_VARIABLE", _handle(start, tensor), zeros, outputs=[])
    model = replace_nodes(model, 0, sites[0].plan.specs, {site.index: partial(_unrolled, site) for site in sites})
    call = Node("CALL_ONCE", (), (), FrozenDict(init_subgraph_index=len(model.subgraphs)))
    main = replace(model.main, nodes=(call, *model.main.nodes))
    return replace(model, subgraphs=(main, *model.subgraphs[1:], start.subgraph_built()))


def _states(site: Site) -> list[int]:
    return [tensor for tensor in site.node.inputs if tensor != ABSENT and site.graph.tensors[tensor].is_variable]


def _time_axis(site: Site) -> int | None:
    if "SEQUENCE" not in site.op:
        return None
    return 0 if site.option("time_major") else 1


def _step_count(site: Site) -> int:
    axis = _time_axis(site)
    return 1 if axis is None else site.input(0).shape.static[axis]


def _handle(b: GraphBuilder, tensor: int) -> Ref:
    return b.ops("VAR_HANDLE", outputs=[Spec(RESOURCE).like([])], container="", shared_name=f"reflite_state_{tensor}")[
        0
    ]


def _unrolled(site: Site, b: Editor) -> Ref:
    x = as_float(b, b.operand(0))
    axis, tensors = _time_axis(site), _states(site)
    batch = x.shape.static[1 if axis == 0 else 0]
    shapes = [site.graph.tensors[tensor].shape for tensor in tensors]
    handles = [_handle(b, tensor) for tensor in tensors]
    read = (b.op("READ_VARIABLE", h, dtype=FLOAT32, shape=shape) for h, shape in zip(handles, shapes, strict=True))
    states = [b.reshape(state, [batch, (state.spec.size or 0) // batch]) for state in read]
    is_weight = [tensor not in (ABSENT, site.node.inputs[0], *tensors) for tensor in site.node.inputs]
    weights = [b.constant(stored_value(site, at)) if each else None for at, each in enumerate(is_weight)]
    count, outputs = _step_count(site), []
    steps = [x] if axis is None else b.ops("UNPACK", x, outputs=count, num=count, axis=axis)
    for step in steps:
        output, states = _STEPS[site.op](b, site, weights, step, states)
        outputs.append(output)
    for handle, state, shape in zip(handles, states, shapes, strict=True):
        b.ops("ASSIGN_VARIABLE", handle, b.reshape(state, shape), outputs=[])
    result = outputs[0] if axis is None else b.op("PACK", *outputs, values_count=count, axis=axis)
    return quantized_like(b, result, site.output)


def _activated(b: Editor, site: Site, x: Ref) -> Ref:
    return x if site.option("activation") == "NONE" else b.op(site.option("activation"), x)


def _clipped(b: Editor, x: Ref, bound: float) -> Ref:
    return b.op("MAXIMUM", b.op("MINIMUM", x, bound), -bound) if bound > 0 else x


def _rnn(b: Editor, site: Site, weights: _Weights, x: Ref, states: list[Ref]) -> tuple[Ref, list[Ref]]:
    drive = b.op("FULLY_CONNECTED", x, weights[1], weights[3])
    state = _activated(b, site, b.op("ADD", drive, b.op("FULLY_CONNECTED", states[0], weights[2], None)))
    return state, [state]


def _lstm(b: Editor, site: Site, weights: _Weights, x: Ref, states: list[Ref]) -> tuple[Ref, list[Ref]]:
    layer: Layer[Ref] = Layer.of(weights[1:18])
    output, cell = states

    def gate(name: str, cell: Ref) -> Ref:
        recurrent = layer.recurrent[name]
        is_diagonal = recurrent.spec.rank == 1
        fed_back = b.op("MUL", output, recurrent) if is_diagonal else b.op("FULLY_CONNECTED", output, recurrent, None)
        total = b.op("ADD", b.op("FULLY_CONNECTED", x, layer.inputs[name], layer.biases[name]), fed_back)
        return b.op("ADD", total, b.op("MUL", cell, layer.peepholes[name])) if name in layer.peepholes else total

    forget = b.op("LOGISTIC", gate("forget", cell))
    admit = b.op("LOGISTIC", gate("input", cell)) if "input" in layer.inputs else b.op("SUB", 1.0, forget)
    admitted = b.op("MUL", admit, _activated(b, site, gate("cell", cell)))
    new_cell = _clipped(b, b.op("ADD", b.op("MUL", forget, cell), admitted), site.option("cell_clip"))
    result = b.op("MUL", b.op("LOGISTIC", gate("output", new_cell)), _activated(b, site, new_cell))
    if layer.projection:
        projected = b.op("FULLY_CONNECTED", result, layer.projection, layer.projection_bias)
        result = _clipped(b, projected, site.option("proj_clip"))
    return result, [result, new_cell]


def _svdf(b: Editor, site: Site, weights: _Weights, x: Ref, states: list[Ref]) -> tuple[Ref, list[Ref]]:
    batch, (filters, memory) = x.shape.static[0], site.input(2).shape.static
    latest = b.reshape(b.op("FULLY_CONNECTED", x, weights[1], None), [batch, filters, 1])
    longer = b.op("CONCATENATION", b.reshape(states[0], [batch, filters, memory]), latest, axis=2)
    history = b.op("SLICE", longer, [0, 0, 1], [batch, filters, memory])
    rank = site.option("rank")
    sums = b.op("SUM", b.reshape(b.op("MUL", history, weights[2]), [batch, filters // rank, rank * memory]), [2])
    return _activated(b, site, b.op("ADD", sums, weights[3]) if weights[3] else sums), [history]


_STEPS: dict[str, _Step] = {
    "RNN": _rnn,
    "UNIDIRECTIONAL_SEQUENCE_RNN": _rnn,
    "LSTM": _lstm,
    "UNIDIRECTIONAL_SEQUENCE_LSTM": _lstm,
    "SVDF": _svdf,
}

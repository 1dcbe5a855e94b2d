"""What TFLite Micro refuses, measured on its wheel. bench/probe_micro.py looks for more."""

from functools import partial

import numpy as np

from reflite.kernels.dtypes import FLOAT32, INT4, INT8, INT32, UINT8
from reflite.kernels.spec import Quantization, Spec
from reflite.rewrites import decompose, workarounds
from reflite.rewrites.change import first_of
from reflite.rewrites.dequantize import in_float
from reflite.rewrites.integers import in_a_wider_type, int32_indices
from reflite.rewrites.ranks import with_axes_merged
from reflite.runtime.site import Site
from reflite.targets.defects.defect import defect
from reflite.targets.defects.examples import ExampleBuilder, Reproducer
from reflite.targets.defects.where import Micro
from reflite.targets.micro import workarounds as micro_workarounds
from reflite.targets.micro.table import effect_of_types, has_op, types_sentence

micro_defect = partial(defect, on=Micro(), finding="micro")
refusal = partial(micro_defect, effect="error")
IN_OTHER_TYPES = first_of(int32_indices, in_float, in_a_wider_type)
OF_TYPES = ("micro-types", "micro-misread-types", "micro-crashing-types")
"""These come from the probed table."""
_DETECTION = "TFLite_Detection_PostProcess"


@refusal(
    "micro-missing-op",
    says="{who} has no kernel for its op.",
    log="Failed to get registration|Didn't find op",
    workaround=first_of(decompose.with_simpler_ops, in_float),
    example=lambda b: b.one("GELU", b.ramp(3)),
)
def missing_op(site: Site) -> bool:
    return not has_op(site.op)


@refusal(
    "micro-hybrid",
    says="It is hybrid: float activations meet int8 weights, since it was optimized without calibration data. "
    "{who} does not run that.",
    log="Hybrid models are not supported|FLOAT32 with filter type",
    workaround=in_float,
    example=lambda b: b.one("FULLY_CONNECTED", b.ramp(1, 2), b.weights([[3, 4]])),
)
def hybrid(site: Site) -> bool:
    return has_op(site.op) and site.is_hybrid


@refusal(
    "micro-types",
    says="{who} has a kernel for its op, but not for these types.",
    log=r"(?i)type|support|!=",
    workaround=IN_OTHER_TYPES,
    example=lambda b: b.one("EXP", b.quantized([6]), quant=Quantization.of(0.03, -128)),
)
def refused_types(site: Site) -> str | bool:
    return effect_of_types(site) == "error" and not site.is_hybrid and types_sentence(site)


@micro_defect(
    "micro-crashing-types",
    effect="crash",
    says="{who} has no kernel for these types, and crashes on them.",
    example=lambda b: b.one("SQUEEZE", b.fed(np.array([[b"a", b"b"]], object))),
)
def crashing_types(site: Site) -> str | bool:
    return effect_of_types(site) == "crash" and types_sentence(site)


_MUST_BE_CONSTANT = {
    **dict.fromkeys(("BROADCAST_TO", "EXPAND_DIMS", "PAD", "PADV2", "TRANSPOSE"), (1,)),
    **dict.fromkeys(("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"), (1,)),
    **{"FILL": (0,), "SPLIT": (0,), "SPLIT_V": (2,), "STRIDED_SLICE": (1, 2, 3)},
}


def _computed_permutation(b: ExampleBuilder) -> Reproducer:
    return b.one(
        "TRANSPOSE",
        b.ramp(2, 3),
        b.op("SUB", b.op("SHAPE", b.ramp(2, 1), dtype=INT32, out_type=INT32), b.constant([1, 1])),
    )


@refusal(
    "micro-computed-parameter",
    *_MUST_BE_CONSTANT,
    says="Its sizes or axes are computed by the model. {who} takes them only as constants.",
    log="Non-constant",
    workaround=micro_workarounds.with_constant_parameters,
    example=_computed_permutation,
)
def computed_parameter(site: Site) -> bool:
    return not all(site.input(position).constant for position in _MUST_BE_CONSTANT[site.op])


_MOST_AXES = {"STRIDED_SLICE": 4, **dict.fromkeys(("BROADCAST_TO", "PAD", "PADV2", "SLICE", "TRANSPOSE"), 5)}


@refusal(
    "micro-rank",
    *_MOST_AXES,
    says="It has more axes than {who} takes for this op.",
    log="(?i)dim|5D",
    workaround=with_axes_merged,
    example=lambda b: b.one("TRANSPOSE", b.ramp(1, 2, 2, 3, 2, 2), [0, 1, 2, 4, 5, 3]),
)
def too_many_axes(site: Site) -> str | bool:
    most = _MOST_AXES[site.op]
    return (site.output if site.op == "BROADCAST_TO" else site.input(0)).rank > most and f"The limit is {most}."


@refusal(
    "micro-negative-permutation",
    "TRANSPOSE",
    says="Its permutation counts an axis from the end. {who} refuses that.",
    log="permutations array is out of bounds",
    workaround=workarounds.counted_from_the_start,
    example=lambda b: b.one("TRANSPOSE", b.ramp(2, 3), [-1, 0]),
)
def negative_permutation(site: Site) -> bool:
    return bool((site.input(1).value < 0).any())


@refusal(
    "micro-many-inputs",
    "CONCATENATION",
    says="It joins more than 10 tensors. {who} refuses that.",
    log="kMaxInputNum",
    workaround=micro_workarounds.joined_in_groups,
    example=lambda b: b.one("CONCATENATION", *(b.ramp(size + 1) for size in range(11))),
)
def many_inputs(site: Site) -> bool:
    return len(site.inputs) > micro_workarounds.MOST_JOINED


@refusal(
    "micro-per-channel-int4",
    "FULLY_CONNECTED",
    says="Its int4 weights have a scale for each channel. {who} takes that only for int8 weights.",
    log="kTfLiteInt4",
    workaround=in_float,
    example=lambda b: b.one(
        "FULLY_CONNECTED",
        b.quantized([1, 2]),
        b.weights([[3, 4], [-2, 1]], INT4, [0.1, 0.2]),
        quant=Quantization.of(0.02),
    ),
)
def per_channel_int4(site: Site) -> bool:
    weights = site.input(1)
    return weights.dtype == INT4 and weights.quant is not None and weights.quant.per_channel


def _quantized_detection(b: ExampleBuilder) -> Reproducer:
    encodings, scores, anchors = (b.fed(np.full(shape, 9), UINT8, 0.1) for shape in ([1, 2, 4], [1, 2, 1], [2, 4]))
    options: dict[str, float] = dict.fromkeys(("max_detections", "max_classes_per_detection", "num_classes"), 1)
    options |= dict.fromkeys(("nms_score_threshold", "nms_iou_threshold"), 0.5)
    options |= dict.fromkeys(("y_scale", "x_scale", "h_scale", "w_scale"), 5.0)
    results = b.ops(_DETECTION, encodings, scores, anchors, outputs=[Spec(FLOAT32)] * 4, custom_options=options)
    return Reproducer(b.build(*results), b.values)


@refusal(
    "micro-quantized-detection",
    _DETECTION,
    says="Its boxes or scores are quantized. {who} decodes only float32 ones, and fails on the first call.",
    log="TFLite_Detection_PostProcess .* failed to invoke",
    workaround=micro_workarounds.on_real_values,
    example=_quantized_detection,
)
def quantized_detection(site: Site) -> bool:
    return any(spec.dtype != FLOAT32 for spec in site.inputs)


@refusal(
    "micro-lstm",
    "UNIDIRECTIONAL_SEQUENCE_LSTM",
    says="{who} has only the plain LSTM cell, with all 24 operands listed: no coupled gates, peepholes, projection "
    "or layer norm.",
    log=r"internal_tensors_|inputs->size",
)
def unusual_lstm(site: Site) -> bool:
    extras = (9, 10, 11, 16, 17, 20, 21, 22, 23)
    return len(site.node.inputs) != 24 or not site.has_input(1) or any(map(site.has_input, extras))


@refusal(
    "micro-empty-output",
    says="Its output is stored with a dimension of 0. {who} takes that for a dynamic tensor, and refuses it.",
    log="has dynamic tensor",
    example=lambda b: b.one("NEG", b.ramp(2, 0)),
)
def empty_output(site: Site) -> bool:
    shapes = (site.graph.tensors[index].shape for index in site.node.outputs)
    return has_op(site.op) and any(0 in shape and len(shape) > 1 for shape in shapes)


@refusal(
    "micro-slice-masks",
    "STRIDED_SLICE",
    says="It has new axes, an ellipsis, an offset, or fewer ranges than axes. {who} reads one plain range for each "
    "axis, so it fails or takes other values.",
    log="dim_shape|shape_size|stride value",
    example=lambda b: b.one("STRIDED_SLICE", b.ramp(2, 3), [0, 1], [0, 2], [1, 1], ellipsis_mask=1),
)
def slice_masks(site: Site) -> bool:
    if site.input(1).size != site.input(0).rank or site.option("new_axis_mask") or site.option("offset"):
        return True
    if not (ellipsis := site.option("ellipsis_mask")):
        return False
    axis = ellipsis.bit_length() - 1  # it stands for one axis here, and is harmless if that range is whole
    begin, end, stride = (int(site.input(position).value[axis]) for position in (1, 2, 3))
    start = None if site.option("begin_mask") & ellipsis else begin
    stop = None if site.option("end_mask") & ellipsis else end
    whole = range(site.input(0).shape.static[axis])
    return whole[start : stop : stride or 1] != whole or not stride or bool(site.option("shrink_axis_mask") & ellipsis)


@refusal(
    "micro-rescaling-pool",
    "AVERAGE_POOL_2D",
    "MAX_POOL_2D",
    says="Its output has another scale or zero point than its input. {who} refuses that.",
    log="scale_diff|zero_point",
    workaround=in_float,
    example=lambda b: b.one(
        "MAX_POOL_2D", b.quantized([1, 2, 2, 1]), filter_height=2, filter_width=2, quant=Quantization.of(0.1)
    ),
)
def rescaling_pool(site: Site) -> bool:
    x, y = site.input(0).quant, site.output.quant
    return bool(x and y and (abs(x.scale - y.scale) > 1e-6 or x.zero_point != y.zero_point))


@refusal(
    "micro-svdf-bias-scale",
    "SVDF",
    says="Its bias has another scale than its state times its time weights. {who} refuses that.",
    log="bias->params.scale",
)
def svdf_bias_scale(site: Site) -> bool:
    if not site.has_input(3) or site.input(0).dtype != INT8:
        return False
    times, bias, state = (quant.scale if (quant := site.input(position).quant) else 0 for position in (2, 3, 4))
    return abs(bias - state * times) >= 1e-5

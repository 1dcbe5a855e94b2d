"""Where the current official kernels of the ops with weights are wrong, and reflite does not follow them."""

import math
from typing import Any

import numpy as np

from reflite.kernels import dtypes as t
from reflite.kernels.spec import Quantization, Spec
from reflite.model.build import Operand
from reflite.rewrites.dequantize import in_float
from reflite.runtime.site import Site
from reflite.targets.defects.cpu.current import current_defect
from reflite.targets.defects.examples import ExampleBuilder, Reproducer, blockwise_weights
from reflite.targets.defects.where import KernelSets


def _is_hybrid(site: Site, weights: int = 1) -> bool:
    return site.input(0).dtype == t.FLOAT32 != site.input(weights).dtype


def _steps_and_batch(site: Site) -> tuple[int, int]:
    """A size that is open counts as more than 1."""
    first, second = (2 if dim is None else dim for dim in site.input(0).shape[:2])
    return (first, second) if site.option("time_major") else (second, first)


@current_defect(
    "weight-minus-128",
    "FULLY_CONNECTED",
    "CONV_2D",
    "RNN",
    "SVDF",
    on=KernelSets("reference", "builtin", only_on="x86-64"),
    effect="wrong",
    says="In dynamic-range arithmetic, a weight of -128 times a negative input has the wrong sign.",
    workaround=in_float,
    example=lambda b: b.one("FULLY_CONNECTED", b.fed([[-1.0] * 16]), b.weights([[-128] * 16])),
    processor="x86-64",
)
def weight_minus_128(site: Site) -> bool:
    x, weights = site.input(0), site.input(1)
    if x.dtype != t.FLOAT32 or weights.dtype != t.INT8 or not weights.quant or weights.quant.block_shape:
        return False
    if site.op == "CONV_2D" and (np.ptp(weights.quant.scales) or x.shape[3] != weights.shape[3]):
        return False  # those take another kernel
    # Only whole vectors of 16 weights go through the instruction at fault.
    count, *row = weights.shape.static
    return bool(weights.value.reshape(count, math.prod(row))[:, : math.prod(row) // 16 * 16].min(initial=0) == -128)


@current_defect(
    "computed-weight-minus-128",
    "FULLY_CONNECTED",
    "CONV_2D",
    on=KernelSets("xnnpack", only_on="x86-64"),
    effect="wrong",
    says="XNNPACK leaves computed int8 weights to the builtin kernels, where -128 times a negative input has the "
    "wrong sign.",
    workaround=in_float,
    example=lambda b: b.one("FULLY_CONNECTED", b.fed([[-1.0] * 16]), b.fed([[-128] * 16], t.INT8, 1 / 128)),
    processor="x86-64",
)
def computed_weight_minus_128(site: Site) -> bool:
    return not site.input(1).constant and weight_minus_128(site)


@current_defect(
    "hybrid-matmul-batches",
    "BATCH_MATMUL",
    on=KernelSets("reference", "builtin"),
    effect="wrong",
    says="In dynamic-range arithmetic with more than one batch axis, some matrices get the scales or sums of others.",
    workaround=in_float,
    example=lambda b: b.one("BATCH_MATMUL", b.ramp(2, 2, 1, 1), b.weights([[100]])),
)
def hybrid_matmul_batches(site: Site) -> bool:
    if not _is_hybrid(site):
        return False
    left, right = ([dim for dim in spec.shape[:-2] if dim != 1] for spec in site.inputs)
    outermost = site.input(1).rank == 5 and site.input(1).shape[0] != 1
    return len(left) > 1 or bool(site.option("asymmetric_quantize_inputs") and (len(right) > 1 or outermost))


def _two_way_rnn(
    b: ExampleBuilder, steps: int, hybrid: bool, second: bool, batch: int = 1, **options: Any
) -> Reproducer:
    def layer() -> list[Operand]:
        weights = b.weights([[64]]) if hybrid else b.constant([[0.5]])
        return [weights, weights, [0.0], b.variable([batch, 1])]

    operands = b.ramp(steps, batch, 1), *layer(), *layer(), b.fed([[[-1.0]]]) if second else None, None, None
    return b.one("BIDIRECTIONAL_SEQUENCE_RNN", *operands, merge_outputs=True, **options)


@current_defect(
    "hybrid-rnn-repeats",
    "BIDIRECTIONAL_SEQUENCE_RNN",
    effect="wrong",
    says="With dynamic-range weights and time-major input, the whole sequence is run once for each of its steps.",
    example=lambda b: _two_way_rnn(b, 2, hybrid=True, second=False, time_major=True),
)
def hybrid_rnn_repeats(site: Site) -> bool:
    return _is_hybrid(site) and site.option("time_major") and _steps_and_batch(site)[0] > 1


@current_defect(
    "merged-hybrid-rnn",
    "BIDIRECTIONAL_SEQUENCE_RNN",
    effect="crash",
    says="With symmetric dynamic-range weights, merged outputs and a time-major batch, it reads absent zero points.",
    example=lambda b: _two_way_rnn(b, 1, hybrid=True, second=False, batch=2, time_major=True),
)
def merged_hybrid_rnn(site: Site) -> bool:
    merged = site.option("merge_outputs") and site.option("time_major") and _steps_and_batch(site)[1] > 1
    return _is_hybrid(site) and merged and not site.option("asymmetric_quantize_inputs")


@current_defect(
    "rnn-second-input",
    "BIDIRECTIONAL_SEQUENCE_RNN",
    effect="wrong",
    says="With batch-major input, the backward layer reads the first input where it should read the second.",
    example=lambda b: _two_way_rnn(b, 1, hybrid=False, second=True, time_major=False),
)
def rnn_second_input(site: Site) -> bool:
    return not site.option("time_major") and site.has_input(9) and not site.has_input(10)


def _lstm_weights(b: ExampleBuilder) -> list[Operand]:
    """One cell, with all four gates and nothing optional."""
    return [*[b.constant([[0.5]])] * 8, *[None] * 3, *[b.constant([0.5])] * 4, None, None]


def _two_way_lstm(b: ExampleBuilder) -> Reproducer:
    """With 16 sequences, each state overruns into the next, and not into padding that may happen to be zero."""
    states = [b.variable([16, 1]) for _ in range(4)]
    operands = b.ramp(16, 2, 1), *_lstm_weights(b), *_lstm_weights(b), *states, *[None] * 9
    return b.one("BIDIRECTIONAL_SEQUENCE_LSTM", *operands, merge_outputs=True, time_major=False, activation="TANH")


@current_defect(
    "merged-lstm-state",
    "BIDIRECTIONAL_SEQUENCE_LSTM",
    effect="crash",
    says="With merged outputs and batch-major input, each sequence after the first finds its state out of place.",
    example=_two_way_lstm,
)
def merged_lstm_state(site: Site) -> bool:
    return site.option("merge_outputs") and not site.option("time_major") and _steps_and_batch(site)[1] > 1


@current_defect(
    "lstm-no-activation",
    "LSTM",
    "UNIDIRECTIONAL_SEQUENCE_LSTM",
    "BIDIRECTIONAL_SEQUENCE_LSTM",
    effect="wrong",
    says="With the activation NONE, the output gate multiplies leftover scratch memory in place of the cell state.",
    example=lambda b: b.one("LSTM", b.ramp(1, 1), *_lstm_weights(b), b.variable([1, 1]), b.variable([1, 1])),
)
def lstm_no_activation(site: Site) -> bool:
    return site.input(0).dtype == t.FLOAT32 and site.option("activation") == "NONE"


def _widening_lstm(b: ExampleBuilder) -> Reproducer:
    """One cell with coupled gates and peepholes, projected to two outputs."""
    q, bias = Quantization.of, b.constant([0], quant=Quantization.of(1e-4))
    inward, back, peephole = b.weights([[100]]), b.weights([[9, 9]]), b.weights([200], t.INT16)
    weights = [None, *[inward] * 3, None, *[back] * 3, None, peephole, peephole, None, *[bias] * 3]
    states = b.variable([2, 2], t.INT8, q(1 / 128)), b.variable([2, 1], t.INT16, q(2**-11))
    scratch = [*[Spec(t.INT16, None, q(2**-12))] * 4, Spec(t.INT8, None, q(1 / 128))]
    operands = b.fed(np.full((2, 1), 100), t.INT8, 1 / 128), *weights, b.weights([[100], [50]]), None, *states
    return b.one("LSTM", *operands, *[None] * 4, intermediates=scratch, activation="TANH")


@current_defect(
    "peephole-overrun",
    "LSTM",
    "UNIDIRECTIONAL_SEQUENCE_LSTM",
    effect="crash",
    says="An integer cell walks its peepholes by the size of its output, so a projection that widens overruns them.",
    example=_widening_lstm,
)
def peephole_overrun(site: Site) -> bool:
    if site.input(0).dtype != t.INT8 or not site.has_input(11) or len(site.node.intermediates) != 5:
        return False
    cells, outputs = site.input(8).shape.static
    return outputs > cells


def _wide_projection(b: ExampleBuilder) -> Reproducer:
    inward, back, bias = b.constant([[0.5]]), b.constant(np.zeros((1, 64), np.float32)), b.constant([0.5])
    weights = [*[inward] * 4, *[back] * 4, *[None] * 3, *[bias] * 4, np.ones((64, 1), np.float32), None]
    x = b.ramp(1, 1)
    y = b.op("LSTM", x, *weights, b.variable([1, 64]), b.variable([1, 1]), activation="TANH")
    return Reproducer(b.build(y, b.op("NEG", x)), b.values)


@current_defect(
    "projection-overrun",
    "LSTM",
    "UNIDIRECTIONAL_SEQUENCE_LSTM",
    "BIDIRECTIONAL_SEQUENCE_LSTM",
    effect="crash",
    says="A float projection that is wider than the cell state overruns a scratch buffer, into other tensors.",
    example=_wide_projection,
)
def projection_overrun(site: Site) -> bool:
    # By position of the recurrent weights. Prepare adds 16 values to the scratch buffer of a forward sequence layer.
    spare = {8: 0} if site.op == "LSTM" else {8: 16} if site.op.startswith("UNI") else {8: 16, 25: 0}
    layers = ((site.input(position), room) for position, room in spare.items() if site.has_input(position))
    return any(w.dtype == t.FLOAT32 and w.shape.static[-1] > w.shape.static[0] + room for w, room in layers)


def _blockwise_dense(b: ExampleBuilder, units: int = 4) -> Reproducer:
    return b.one("FULLY_CONNECTED", b.ramp(1, 32), blockwise_weights(b, units), None)


@current_defect(
    "blockwise-without-reference",
    "FULLY_CONNECTED",
    on=KernelSets("reference"),
    effect="error",
    says="Its int4 weights have a scale for each block. Only the builtin kernels and XNNPACK run that.",
    workaround=in_float,
    example=_blockwise_dense,
)
def blockwise_without_reference(site: Site) -> bool:
    quant = site.input(1).quant
    return bool(quant and quant.block_size and not quant.block_shape)


@current_defect(
    "narrow-blockwise",
    "FULLY_CONNECTED",
    on=KernelSets("builtin"),
    effect="error",
    says="With blockwise int4 weights, it needs at least 4 output channels, and a depth of at least 32.",
    workaround=in_float,
    example=lambda b: _blockwise_dense(b, units=3),
)
def narrow_blockwise(site: Site) -> bool:
    units, depth = site.input(1).shape.static
    return blockwise_without_reference(site) and (units < 4 or depth < 32)


@current_defect(
    "int2-convolution",
    "CONV_2D",
    effect="crash",
    says="It is dynamic-range, with int2 weights. {who} take those for float32, read past their end, and silently give "
    "garbage.",
    example=lambda b: b.one("CONV_2D", b.ramp(1, 1, 2, 4), b.weights([[[[1, -2, 0, 1]]]], t.INT2, 0.5), [0.0]),
    workaround=in_float,
)
def int2_convolution(site: Site) -> bool:
    return site.is_hybrid and site.input(1).dtype == t.INT2

"""Where the reference kernels are wrong, and reflite's kernels copy them to stay bit-exact."""

from functools import partial

import numpy as np

from reflite.kernels import dtypes as t
from reflite.kernels.contract import OPS, Op, OpFunction, Prepared
from reflite.kernels.nn.resizing import resize_bilinear
from reflite.kernels.numerics.quantization import real_values
from reflite.kernels.spec import Quantization, Spec
from reflite.policy.sizes import is_more_than_float16
from reflite.rewrites.change import Change, same_op_on
from reflite.rewrites.dequantize import in_float, in_real_numbers, recurrent_in_float, representable_range
from reflite.runtime.site import Site
from reflite.targets.defects.defect import defect
from reflite.targets.defects.examples import ExampleBuilder, Reproducer
from reflite.targets.defects.where import KernelSets

copied = partial(defect, on=KernelSets(), effect="wrong", definition=in_real_numbers, workaround=in_float)
Q = Quantization.of


@copied(
    "per-channel-integer-matmul",
    "BATCH_MATMUL",
    says="It multiplies integers, and its weights have a scale for each channel. {who} read that scale as 0, so "
    "every output is the zero point.",
    example=lambda b: b.one(
        "BATCH_MATMUL", b.quantized([1, 2]), b.weights([[9, 70], [40, -8]], scale=[0.01, 0.02]), adj_y=True
    ),
)
def per_channel_integer_matmul(site: Site) -> bool:
    quant = site.input(1).quant
    is_blockwise = quant and (quant.block_size or quant.block_shape)
    return site.output.dtype in (t.INT8, t.INT16) and bool(quant and quant.per_channel and not is_blockwise)


@copied(
    "unscaled-stablehlo",
    "STABLEHLO_ADD",
    "STABLEHLO_MULTIPLY",
    "STABLEHLO_MAXIMUM",
    "STABLEHLO_MINIMUM",
    says="It is quantized. {who} compute on the stored integers, and ignore the scales and zero points.",
    example=lambda b: b.one("STABLEHLO_MULTIPLY", b.quantized([4]), b.quantized([4]), quant=Q(1 / 32)),
)
def unscaled_stablehlo(site: Site) -> bool:
    quant = site.output.quant
    if quant is None or site.output.dtype.kind not in "iu":
        return False
    if any(spec.quant != quant for spec in site.inputs):
        return True
    if site.op == "STABLEHLO_MULTIPLY":
        return quant.scale != 1 or quant.zero_point != 0
    return site.op == "STABLEHLO_ADD" and quant.zero_point != 0


def _rescaling_pool(b: ExampleBuilder) -> Reproducer:
    return b.one("MAX_POOL_2D", b.quantized([1, 2, 2, 1]), filter_height=2, filter_width=2, quant=Q(0.1))


@copied(
    "unscaled-pool",
    "AVERAGE_POOL_2D",
    "MAX_POOL_2D",
    says="Its output has another scale or zero point than its input. {who} pool the stored integers, and do not "
    "requantize them.",
    example=_rescaling_pool,
    on=KernelSets("reference", "builtin"),
)
@defect(
    "rescaling-pool",
    "MAX_POOL_2D",
    on=KernelSets("xnnpack"),
    effect="error",
    finding="cpu-backend",
    says="XNNPACK fails as a whole on a MAX_POOL_2D whose output has another scale or zero point than its input.",
    workaround=in_float,
    example=_rescaling_pool,
    log="failed to delegate MAX_POOL_2D",
)
def unscaled_pool(site: Site) -> bool:
    x, out = site.input(0).quant, site.output.quant
    if not (x and out) or site.output.dtype == t.FLOAT32:
        return False
    levels = 2 ** (8 * site.output.dtype.itemsize)
    return x.zero_point != out.zero_point or abs(x.scale - out.scale) * levels > out.scale


@copied(
    "tiny-quotient",
    "DIV",
    on=KernelSets(micro=True),
    says="It is quantized, and a quotient is far below one output step. {who} then shift by more than 31 bits, which "
    "wraps around, so the result can be any value.",
    example=lambda b: b.one("DIV", b.fed([1, 50, -90], t.INT8, 1e-3), b.fed([120], t.INT8, 1), quant=Q(0.1)),
    processor="x86-64",
)
def tiny_quotient(site: Site) -> bool:
    out = site.output
    if out.quant is None or out.dtype not in (t.INT8, t.UINT8, t.INT16):
        return False
    a, b, result = (real_values(spec, spec.value) / np.float64(out.quant.scale) for spec in (*site.inputs, out))
    with np.errstate(all="ignore"):
        return bool(((np.abs(a / b / out.quant.scale) < 1) & (np.abs(result) > 2.5)).any())


@copied(
    "log-softmax-cutoff",
    "LOG_SOFTMAX",
    on=KernelSets("reference", micro=True),
    says="In 8 bits, results below -15.5 can drop to -16.",
    finding="official-bug",
    example=lambda b: b.one("LOG_SOFTMAX", b.fed([125, -125], t.INT8, 1 / 16), quant=Q(1 / 16, 127)),
)
def log_softmax_cutoff(site: Site) -> bool:
    x = site.input(0)
    if x.quant is None or not x.size:
        return False
    distances = (x.value.max(-1, keepdims=True) - x.value.astype(float)) * x.quant.scale
    return bool(((distances > 15.5) & (distances < 16)).any())


def _drifts(site: Site, dtype: t.DType) -> bool:
    """A step or two is common and harmless, so only more than float16 would cost counts."""
    x, size = site.inputs
    if x.dtype != dtype or x.quant is None or not site.output.value.size:
        return False
    options = {name: site.option(name) for name in ("align_corners", "half_pixel_centers")}
    meant = resize_bilinear(Spec(t.FLOAT32, x.shape), size, **options).run(x.value.astype(t.FLOAT32), size.value)
    return is_more_than_float16(float(np.abs(site.output.value - meant).max()) / 2 ** (8 * dtype.itemsize))


def _stretched_stripes(b: ExampleBuilder, dtype: t.DType) -> Reproducer:
    most = np.iinfo(dtype).max
    stripes = b.fed(np.tile([most, -most], 16).reshape(1, 1, 32, 1), dtype, 1 / most)
    return b.one("RESIZE_BILINEAR", stripes, b.constant([1, 224]))


_DRIFT = "{who} round the distance between output pixels to 1/1024, and that error adds up along each axis."


@copied(
    "int8-resize-drift",
    "RESIZE_BILINEAR",
    on=KernelSets("reference", "builtin", micro=True),
    says=f"It resizes int8. {_DRIFT} XNNPACK is the more exact one here.",
    example=partial(_stretched_stripes, dtype=t.INT8),
)
def int8_resize_drift(site: Site) -> bool:
    return _drifts(site, t.INT8)


@copied(
    "int16-resize-drift",
    "RESIZE_BILINEAR",
    says=f"It resizes int16. {_DRIFT}",
    example=partial(_stretched_stripes, dtype=t.INT16),
)
def int16_resize_drift(site: Site) -> bool:
    return _drifts(site, t.INT16)


def _saturating(site: Site) -> Op:
    def prepare(original: OpFunction, x: Spec) -> Prepared:
        prepared = original(x)
        return prepared._replace(run=lambda values: prepared.run(values.clip(*representable_range(site.output))))

    return OPS[site.op].altered(prepare)


def _clamped_first(site: Site) -> Change:
    low, high = representable_range(site.output)
    return Change(
        "clamp the values to the quantized range before QUANTIZE",
        {site.index: lambda b: same_op_on(b, b.op("MINIMUM", b.op("MAXIMUM", b.operand(0), low), high))},
    )


@copied(
    "quantize-overflow",
    "QUANTIZE",
    says="A value is beyond 2^31 steps. {who} do not saturate it: they can give the opposite end of the range.",
    example=lambda b: b.one("QUANTIZE", b.fed([1, 1e20, -1e20]), dtype=t.INT8, quant=Q(0.1, -5)),
    on=KernelSets("reference", "builtin", micro=True),
    definition=_saturating,
    workaround=_clamped_first,
    processor="x86-64",
)
def quantize_overflow(site: Site) -> bool:
    x, quant = site.input(0), site.output.quant
    if x.dtype not in t.FLOATS or quant is None or quant.per_channel:
        return False
    huge = np.abs(x.value.astype(float)) >= 2.0**31 * quant.scale
    result = real_values(site.output, site.output.value)[huge]
    low, high = representable_range(site.output)
    return bool(((result > (low + high) / 2) != (x.value[huge] > 0)).any())


def _with_tanh(site: Site) -> Op:
    def prepare(original: OpFunction, *inputs: Spec | None) -> Prepared:
        prepared = original(*inputs)
        return prepared._replace(run=lambda *arrays: np.tanh(prepared.run(*arrays)))

    return OPS[site.op].altered(prepare)


def _tanh_apart(site: Site) -> Change:
    return Change(
        "apply the fused TANH as a node of its own",
        {site.index: lambda b: b.op("TANH", *same_op_on(b, *b.operands(), activation="NONE"))},
    )


@copied(
    "ignored-tanh",
    *("ADD", "SUB", "MUL", "DIV", "CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "AVERAGE_POOL_2D", "MAX_POOL_2D"),
    on=KernelSets(micro=True),
    says="Its fused activation is TANH. {who} apply only activations that clamp, and leave this one out.",
    example=lambda b: b.one("ADD", b.ramp(4), b.ramp(4), activation="TANH"),
    definition=_with_tanh,
    workaround=_tanh_apart,
)
def ignored_tanh(site: Site) -> bool:
    return site.option("activation") == "TANH" and site.output.dtype == t.FLOAT32


def _projected_lstm(b: ExampleBuilder, *, narrow_gates: bool) -> Reproducer:
    """Four cells with coupled gates, projected to two outputs."""
    rng = np.random.default_rng(10)
    inward, back = ([b.weights(rng.integers(-127, 128, (4, 2))) for _ in range(3)] for _ in range(2))
    peephole = None if narrow_gates else b.weights([9000, -8000, 30000, 32000], t.INT16, 2**-13)
    norm = b.weights([4096] * 4, t.INT16, 2**-12) if narrow_gates else None
    bias = b.weights([0] * 4, t.INT32, 2**-22)
    weights = [None, *inward, None, *back, None, peephole, peephole, None, *[bias] * 3]
    projection = b.weights([[100, -50, 120, 90], [-70, 110, 80, 125]]), b.weights([0, 0], t.INT32, 2**-22)
    states = b.variable([1, 2], t.INT8, Q(1 / 64)), b.variable([1, 4], t.INT16, Q(2**-15 if narrow_gates else 2**-11))
    gates = [Spec(t.INT16, None, Q(2**-12)), *[Spec(t.INT8, None, Q(1 / 64))] * 2] * 4
    scratch = gates if narrow_gates else [*[gates[0]] * 4, Spec(t.INT8, None, Q(1 / 128))]
    x = b.fed([[120, -90]], t.INT8, 1 / 64)
    operands = x, *weights, *projection, *states, None, norm, norm, norm
    return b.one("LSTM", *operands, intermediates=scratch, activation="TANH", quant=Q(1 / 64))


@copied(
    "lstm-lost-recurrence",
    "LSTM",
    "UNIDIRECTIONAL_SEQUENCE_LSTM",
    says="It is an integer cell with 8-bit gates (8x8_8). {who} read the wrong multiplier for the output gate's "
    "recurrent term, which erases that term.",
    workaround=recurrent_in_float,
    example=partial(_projected_lstm, narrow_gates=True),
)
def lstm_lost_recurrence(site: Site) -> bool:
    return site.input(0).dtype == t.INT8 and len(site.node.intermediates) == 12 and bool(site.input(8).value.any())


@copied(
    "lstm-skewed-peepholes",
    "LSTM",
    "UNIDIRECTIONAL_SEQUENCE_LSTM",
    says="It is an integer cell with peepholes, and a projection to fewer outputs than cells. {who} walk the "
    "peephole weights by the number of outputs, so most cells get another's weight or none.",
    workaround=recurrent_in_float,
    example=partial(_projected_lstm, narrow_gates=False),
)
def lstm_skewed_peepholes(site: Site) -> bool:
    if site.input(0).dtype != t.INT8 or not site.has_input(11) or len(site.node.intermediates) != 5:
        return False
    cells, outputs = site.input(8).shape.static
    return outputs < cells

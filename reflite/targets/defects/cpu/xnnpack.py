"""The defects of XNNPACK alone."""

import math

import numpy as np

from reflite.kernels import dtypes as t
from reflite.kernels.dtypes import Array
from reflite.kernels.spec import Quantization
from reflite.rewrites import workarounds
from reflite.rewrites.dequantize import in_float
from reflite.rewrites.integers import in_float32
from reflite.runtime.site import Site
from reflite.targets.defects.cpu.current import current_defect
from reflite.targets.defects.examples import ExampleBuilder, Reproducer, sparse_weights
from reflite.targets.defects.where import KernelSets


def _floats(site: Site) -> Array:
    """The first input, if it is float32 or float16."""
    return site.input(0).value.astype(float) if site.input(0).dtype in (t.FLOAT32, t.FLOAT16) else np.zeros(0)


@current_defect(
    "exp-of-nan",
    "EXP",
    on=KernelSets("xnnpack", only_on="x86-64"),
    effect="wrong",
    says="The exponential of NaN is 0 or close to it, which hides it.",
    example=lambda b: b.one("EXP", b.fed([math.nan])),
    processor="x86-64",
)
def exp_of_nan(site: Site) -> bool:
    return bool(np.isnan(_floats(site)).any())


@current_defect(
    "log-of-non-finite",
    "LOG",
    on=KernelSets("xnnpack"),
    effect="wrong",
    says="The logarithm of NaN or infinity is about 88, which hides it.",
    example=lambda b: b.one("LOG", b.fed([math.nan])),
    processor="x86-64 with AVX2 but not AVX-512",
)
def log_of_non_finite(site: Site) -> bool:
    return not (_floats(site) < np.inf).all()


@current_defect(
    "rsqrt-of-zero",
    "RSQRT",
    on=KernelSets("xnnpack", only_on="x86-64"),
    effect="wrong",
    says="Zero and subnormal numbers give NaN.",
    example=lambda b: b.one("RSQRT", b.fed([0.0])),
    processor="x86-64",
)
def rsqrt_of_zero(site: Site) -> bool:
    return bool((np.abs(_floats(site)) < np.finfo(np.float32).tiny).any())


@current_defect(
    "end-of-float32",
    "SQRT",
    "RSQRT",
    "LOG",
    on=KernelSets("xnnpack", only_on="x86-64"),
    effect="wrong",
    says="From 2^126 up, a root is 1.5 times too large and a logarithm can be infinite. Subnormals count as 0.",
    example=lambda b: b.one("SQRT", b.fed([1e38])),
    processor="x86-64 with AVX-512",
)
def end_of_float32(site: Site) -> bool:
    x = np.abs(_floats(site))
    subnormal = site.op == "LOG" and ((x > 0) & (x < np.finfo(np.float32).tiny)).any()
    return bool(subnormal or ((x >= 2.0**126) & (x < np.inf)).any())


@current_defect(
    "float16-clamp-of-nan",
    *("RELU", "RELU6", "RELU_N1_TO_1", "ADD", "SUB", "MUL", "DIV"),
    on=KernelSets("xnnpack", only_on="x86-64"),
    effect="wrong",
    says="In float16, an activation turns NaN into its lower bound, which hides it.",
    example=lambda b: b.one("MUL", b.fed([math.nan], t.FLOAT16), b.fed([1], t.FLOAT16), activation="RELU"),
    processor="x86-64",
)
def float16_clamp_of_nan(site: Site) -> bool:
    clamps = site.node.options.get("activation") != "NONE"
    return site.output.dtype == t.FLOAT16 and clamps and bool(np.isnan(site.output.value).any())


@current_defect(
    "float16-gelu-tail",
    "GELU",
    on=KernelSets("xnnpack", only_on="x86-64"),
    effect="wrong",
    says="In float16 with `approximate`, a large negative value gives 1/1850 of itself, and not 0.",
    workaround=in_float32,
    example=lambda b: b.one("GELU", b.fed([-1000, 1], t.FLOAT16), approximate=True),
    processor="x86-64 with AVX-512",
)
def float16_gelu_tail(site: Site) -> bool:
    return site.input(0).dtype == t.FLOAT16 and site.option("approximate") and bool((_floats(site) < -4).any())


@current_defect(
    "broadcast-extreme-nan",
    "MAXIMUM",
    "MINIMUM",
    on=KernelSets("xnnpack"),
    effect="wrong",
    says="With a broadcast, it may swap its operands. If one is NaN, the result is then the first.",
    example=lambda b: b.one("MINIMUM", b.fed(math.nan), b.fed([1.0, 2.0])),
    processor="x86-64",
)
def broadcast_extreme_nan(site: Site) -> bool:
    a, b = site.inputs
    return a.dtype in t.FLOATS and a.shape != b.shape and bool(np.isnan(a.value).any() or np.isnan(b.value).any())


@current_defect(
    "prelu-of-negative-zero",
    "PRELU",
    on=KernelSets("xnnpack"),
    effect="wrong",
    says="In float16, -0 counts as negative, so a slope that is not finite makes it NaN.",
    example=lambda b: b.one("PRELU", b.fed([[-0.0, 1]], t.FLOAT16), np.full((1, 2), np.inf, t.FLOAT16)),
    processor="x86-64 with AVX-512",
)
def prelu_of_negative_zero(site: Site) -> bool:
    x, slope = site.inputs
    return x.dtype == t.FLOAT16 and bool((np.signbit(x.value) & (x.value == 0) & ~np.isfinite(slope.value)).any())


@current_defect(
    "pool-of-nan",
    "MAX_POOL_2D",
    on=KernelSets("xnnpack"),
    effect="wrong",
    says="NaN can hide the other values of its window.",
    example=lambda b: b.one(
        "MAX_POOL_2D", b.fed([[[[math.nan], [1]]]]), filter_height=1, filter_width=2, padding="VALID"
    ),
    processor="x86-64",
)
def pool_of_nan(site: Site) -> bool:
    return bool(np.isnan(_floats(site)).any())


@current_defect(
    "empty-pool",
    "MAX_POOL_2D",
    "AVERAGE_POOL_2D",
    on=KernelSets("xnnpack"),
    effect="crash",
    says="With an empty batch, the output's shape is read from memory that was never written.",
    example=lambda b: b.one("MAX_POOL_2D", b.ramp(0, 2, 2, 1), filter_height=1, filter_width=2),
)
def empty_pool(site: Site) -> bool:
    return site.input(0).shape[0] == 0


@current_defect(
    "oversized-window",
    "MAX_POOL_2D",
    "AVERAGE_POOL_2D",
    on=KernelSets("xnnpack"),
    effect="wrong",
    says="Where no window fits into the input, the output has one row or column in place of none.",
    example=lambda b: b.one("MAX_POOL_2D", b.ramp(1, 2, 2, 1), filter_height=3, filter_width=2, padding="VALID"),
)
def oversized_window(site: Site) -> bool:
    return 0 in site.output.shape[1:3]


@current_defect(
    "quantize-nan",
    "QUANTIZE",
    on=KernelSets("xnnpack"),
    effect="wrong",
    says="NaN becomes the highest value, where the other kernels give the lowest.",
    example=lambda b: b.one("QUANTIZE", b.fed([math.nan]), dtype=t.INT8, quant=Quantization.of(1)),
    processor="x86-64",
)
def quantize_nan(site: Site) -> bool:
    return bool(np.isnan(_floats(site)).any())


@current_defect(
    "lost-leading-axes",
    "ADD",
    "SUB",
    "MUL",
    on=KernelSets("xnnpack"),
    effect="wrong",
    says="It is quantized, has an activation, and one operand is a constant of one value with more axes than the "
    "other. The output lacks those axes.",
    example=lambda b: b.one("ADD", b.quantized([2]), b.weights([[3]]), activation="RELU"),
)
def lost_leading_axes(site: Site) -> bool:
    a, b = site.inputs
    if site.output.quant is None or site.option("activation") == "NONE":
        return False
    return any(one.constant and one.size == 1 and one.rank > other.rank for one, other in ((a, b), (b, a)))


def _unpacked_output(b: ExampleBuilder) -> Reproducer:
    weights = b.op("DEQUANTIZE", b.weights(range(1, 65)), dtype=t.FLOAT32)
    return Reproducer(b.build(weights, b.op("ADD", weights, b.ramp(64))), b.values)


@current_defect(
    "unpacked-output",
    "DEQUANTIZE",
    on=KernelSets("xnnpack"),
    effect="wrong",
    says="It unpacks a constant, and its result is an output of the model. XNNPACK takes the constant for itself, and "
    "the output is never written.",
    workaround=workarounds.unpacked_beforehand,
    example=_unpacked_output,
)
def unpacked_output(site: Site) -> bool:
    result = site.node.outputs[0]
    return site.input(0).constant and result in site.graph.outputs and result in site.graph.consumers


@current_defect(
    "unpacked-output-alone",
    "DEQUANTIZE",
    on=KernelSets("xnnpack"),
    effect="error",
    says="It unpacks a constant into an output of the model, which no node reads. XNNPACK then fails as a whole.",
    workaround=workarounds.unpacked_beforehand,
    example=lambda b: b.one("DEQUANTIZE", b.weights(range(1, 65)), dtype=t.FLOAT32),
    log="failed to setup XNNPACK runtime",
)
def unpacked_output_alone(site: Site) -> bool:
    result, packed = site.node.outputs[0], site.input(0)
    is_for_xnnpack = packed.constant and packed.dtype in (t.FLOAT16, t.INT8)
    return is_for_xnnpack and result in site.graph.outputs and result not in site.graph.consumers


@current_defect(
    "densified-output",
    "DENSIFY",
    on=KernelSets("xnnpack"),
    effect="crash",
    says="Its result is an output of the model. XNNPACK fails, or never writes it, and can spoil other outputs.",
    example=lambda b: b.one("DENSIFY", sparse_weights(b, t.FLOAT32)),
)
def densified_output(site: Site) -> bool:
    return site.node.outputs[0] in site.graph.outputs


@current_defect(
    "densify-stored-shape",
    "DENSIFY",
    on=KernelSets("xnnpack"),
    effect="crash",
    says="XNNPACK takes the size of its result from the file, and goes out of bounds if that is not the true one.",
    example=lambda b: b.one("ABS", b.op("DENSIFY", sparse_weights(b, t.FLOAT32), shape=[1])),
)
def densify_stored_shape(site: Site) -> bool:
    return tuple(site.graph.tensors[site.node.outputs[0]].shape) != site.output.shape.static


@current_defect(
    "huge-angle",
    "SIN",
    "COS",
    on=KernelSets("xnnpack"),
    effect="wrong",
    says="Beyond ten million, the result can lie far outside [-1, 1], or be NaN.",
    example=lambda b: b.one("SIN", b.fed([3e9])),
    processor="x86-64 with AVX2 but not AVX-512",
)
def huge_angle(site: Site) -> bool:
    angles = _floats(site)
    return bool((np.abs(angles[np.isfinite(angles)]) > 1e7).any())


@current_defect(
    "runtime-hybrid-matmul",
    "BATCH_MATMUL",
    on=KernelSets("xnnpack"),
    effect="wrong",
    says="A float operand times an int8 one that is not a constant gives zeros.",
    example=lambda b: b.one("BATCH_MATMUL", b.ramp(1, 1), b.fed([[89]], t.INT8, 1 / 128)),
)
def runtime_hybrid_matmul(site: Site) -> bool:
    return site.is_hybrid and not site.input(1).constant


@current_defect(
    "steep-requantization",
    "CONV_2D",
    "DEPTHWISE_CONV_2D",
    "FULLY_CONNECTED",
    on=KernelSets("xnnpack"),
    effect="error",
    says="XNNPACK needs the input scale times the weight scale to be less than 256 times the output scale. Else it "
    "fails as a whole, and names no node. Such an output was almost constant on the calibration data.",
    example=lambda b: b.one("FULLY_CONNECTED", b.fed([[1]], t.INT8, 1), b.weights([[1]]), quant=Quantization.of(1e-5)),
    workaround=in_float,
    log=r"failed to (create|setup) (XNNPACK )?runtime|failed to delegate",
    finding="cpu-backend",
)
def steep_requantization(site: Site) -> str | None:
    x, weights, out = site.input(0).quant, site.input(1).quant, site.output.quant
    if site.output.dtype not in (t.INT8, t.UINT8) or not (x and weights and out and out.scale):
        return None
    ratio = x.scale * float(weights.scales.max()) / out.scale
    return f"Here it is {ratio:.4g} times." if ratio >= 256 else None

"""The one table of bounds. Only this folder reads it, and docs/tolerances.md is made from it."""

from dataclasses import dataclass

# For a model's output on a target, by what lies on the way to it.
FLOAT32_OUTPUT = 2e-3
FLOAT16_OUTPUT = 0.04
QUANTIZED_OUTPUT = 0.05
"""Where a quantized rounding moves or goes. In float16, the two add up."""
PIXEL_WEIGHT = 0.5
"""At the steep edges of a mask or an image, float16 moves single pixels far more than all others."""
FAINTEST_SCORE = 0.1
"""In float16, the least scale of a sigmoid's output. Where nothing is found, its small values are all noise."""
LOGIT_SCALE = 4
"""The largest scale of a sum near 0. A sigmoid's slope is at most 1/4, so it then moves by no more than the bound."""
ESTIMATE_MARGIN = 1.6
"""An estimate of float16's error may be off by this factor."""
FEW_VALUES_MARGIN = 6.0
"""The same where the error lies in a few values, as after SOFTMAX, and so is much more a matter of chance."""
MANY_VALUES = 16
OUTPUT_STEPS = 12
"""A quantized output may be off by this many 8-bit steps, however few of its levels it uses."""

# For a quantized model against its float original: RMS errors as shares of the RMS value, over all samples.
QUANTIZATION_LOSS = 0.2
"""A cosine of 0.98."""
CENTRED_LOSS = 0.3
"""For logits, after each row is centred."""
MISSED_FINDS = 0.5
"""For probabilities, in the places where either side is over one half."""
CHANGED_CHOICES = 0.15
"""The share of top choices that may change, beyond what chance explains."""

# For a whole tensor, as shares of its peak.
ROUNDING = 1e-5
"""What reordering a rewrite's float32 arithmetic may do."""
ONE_NODE = 1e-4
WHOLE_MODEL = 1e-3
"""Between two runs of one runtime."""
COARSE = 2e-2
"""For a node in float16, and for dynamic-range kernels, where one flipped rounding of an input shows."""
DAMAGE = 0.1
"""More than quantization costs a sound model."""
CLEAR_LEAD = 3
"""One explanation of an app's numbers must be this many times nearer than another, to rule that one out."""
FEWEST_LEVELS = 8
"""Of a quantized tensor that still tells its values apart."""


# For each value of one node.
@dataclass(frozen=True)
class Bound:
    """A float may be off by `relative` times its own size, plus `of_terms` times that of the largest term."""

    relative: float = 0.0
    absolute: float = 0.0
    of_terms: float = 0.0


EXACT = Bound()
FUNCTION = Bound(relative=2e-6, absolute=1e-6)
SUM = Bound(of_terms=1e-5)
RECURRENT = Bound(of_terms=1e-4)
REQUANTIZED_STATE = Bound(of_terms=3e-2)
"""A dynamic-range recurrent op rounds its own state to int8, so a last bit there can move a whole step."""
_OPS = {
    FUNCTION: "ATAN2 COMPLEX_ABS COS ELU EXP GELU HARD_SWISH LOG LOGISTIC POW RSQRT SIN TANH L2_NORMALIZATION SOFTMAX "
    "LOCAL_RESPONSE_NORMALIZATION NON_MAX_SUPPRESSION_V5 RANDOM_STANDARD_NORMAL",
    SUM: "ADD_N AVERAGE_POOL_2D BATCH_MATMUL CONV_2D CONV_3D CONV_3D_TRANSPOSE CUMSUM DEPTHWISE_CONV_2D "
    "EMBEDDING_LOOKUP_SPARSE FULLY_CONNECTED L2_POOL_2D LOG_SOFTMAX MEAN REDUCE_PROD REDUCE_WINDOW RESIZE_BILINEAR "
    "RFFT2D STABLEHLO_REDUCE_WINDOW SUM TRANSPOSE_CONV",
    RECURRENT: "BIDIRECTIONAL_SEQUENCE_LSTM BIDIRECTIONAL_SEQUENCE_RNN LSTM RNN SVDF UNIDIRECTIONAL_SEQUENCE_LSTM "
    "UNIDIRECTIONAL_SEQUENCE_RNN",
}
BOUNDS = {op: bound for bound, ops in _OPS.items() for op in ops.split()}
"""Every other op is exact."""

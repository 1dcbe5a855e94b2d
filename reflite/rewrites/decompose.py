"""Ops written with other ops, for a machine that lacks or mishandles them."""

import math
from collections.abc import Sequence
from functools import partial, reduce

import numpy as np

from reflite.kernels.dtypes import FLOAT32
from reflite.model.build import Ref
from reflite.model.edit import Editor, Replacement
from reflite.rewrites.arrange import taken
from reflite.rewrites.change import FINITE, Outcome, same_op_on
from reflite.rewrites.library import instead, rule
from reflite.runtime.site import Site

# tanh of this odd polynomial is within 1e-6 of erf. It needs no sign or division, and is safe in float16.
_ERF_POLYNOMIAL = (1.12837583, 0.102798379, -2.54098574e-4, -5.69646370e-4, 7.00735669e-5, -3.00069180e-6)
_ERF_IS_ONE_FROM = 3.6
_TANH_GATE_IS_FLAT_FROM = 6.0
_LEAST_NORMAL_FLOAT16 = 2.0**-14


def clamped(b: Editor, x: Ref, low: float, high: float) -> Ref:
    return b.op("MINIMUM", b.op("MAXIMUM", x, low), high)


def odd_polynomial(b: Editor, x: Ref, coefficients: Sequence[float]) -> Ref:
    """Those of x, of x cubed, and so on."""
    square = b.op("SQUARE", x)
    *lower, highest = coefficients
    total: Ref | float = highest
    for coefficient in reversed(lower):
        total = b.op("ADD", b.op("MUL", square, total), coefficient)
    return b.op("MUL", x, total)


def erf(b: Editor, x: Ref) -> Ref:
    return b.op("TANH", odd_polynomial(b, clamped(b, x, -_ERF_IS_ONE_FROM, _ERF_IS_ONE_FROM), _ERF_POLYNOMIAL))


def _gelu(b: Editor) -> Ref:
    x = b.operand(0)
    if b.node.options["approximate"]:
        root = math.sqrt(2 / math.pi)
        x = b.op("MAXIMUM", x, -_TANH_GATE_IS_FLAT_FROM)
        near = b.op("MINIMUM", x, _TANH_GATE_IS_FLAT_FROM)  # the cube of more would overflow float16
        gate = b.op("TANH", odd_polynomial(b, near, (root, 0.044715 * root)))
    else:
        x = b.op("MAXIMUM", x, -_ERF_IS_ONE_FROM * math.sqrt(2))  # else the little that the gate lets by would grow
        gate = erf(b, b.op("MUL", x, math.sqrt(0.5)))
    return b.op("MUL", b.op("MUL", x, 0.5), b.op("ADD", gate, 1.0))


def _sign(b: Editor) -> Ref:
    above, below = (b.op("CAST", b.op(test, b.operand(0), 0.0), dtype=FLOAT32) for test in ("GREATER", "LESS"))
    return b.op("SUB", above, below)


def _along_last(b: Editor, op: str, x: Ref) -> Ref:
    return b.op(op, x, [x.spec.rank - 1], keep_dims=True)


def from_the_top(b: Editor) -> Ref:
    return b.op("SUB", b.operand(0), _along_last(b, "REDUCE_MAX", b.operand(0)))


def _log_softmax(b: Editor) -> Ref:
    shifted = from_the_top(b)
    return b.op("SUB", shifted, b.op("LOG", _along_last(b, "SUM", b.op("EXP", shifted))))


def peak_along_last(b: Editor, x: Ref, least: float) -> Ref:
    """What to divide by before squaring, since float16 holds no square of a value above 255 or below 0.008."""
    return b.op("MAXIMUM", _along_last(b, "REDUCE_MAX", b.op("ABS", x)), least)


def _l2_normalization(b: Editor) -> Ref:
    """A row that reaches the least scale then has a length of 1 or more, so the kernel's epsilon is a constant."""
    scaled = b.op("DIV", b.operand(0), peak_along_last(b, b.operand(0), _LEAST_NORMAL_FLOAT16))
    length = b.op("SQRT", _along_last(b, "SUM", b.op("SQUARE", scaled)))
    return b.op("DIV", scaled, b.op("MAXIMUM", length, 1e-6 / _LEAST_NORMAL_FLOAT16))


def _add_n(b: Editor) -> Ref:
    return reduce(partial(b.op, "ADD"), (b.operand(position) for position in range(len(b.node.inputs))))


def _sloped(b: Editor, slope: Ref | float) -> Ref:
    return b.op("ADD", b.op("MAXIMUM", b.operand(0), 0.0), b.op("MUL", b.op("MINIMUM", b.operand(0), 0.0), slope))


_FLOAT_FORMS: dict[str, Replacement] = {
    "ADD_N": _add_n,
    "GELU": _gelu,
    "SIGN": _sign,
    "RELU_0_TO_1": lambda b: clamped(b, b.operand(0), 0.0, 1.0),
    "CEIL": lambda b: b.op("NEG", b.op("FLOOR", b.op("NEG", b.operand(0)))),
    "LOG_SOFTMAX": _log_softmax,
    "L2_NORMALIZATION": _l2_normalization,
    "LEAKY_RELU": lambda b: _sloped(b, b.node.options["alpha"]),
    "PRELU": lambda b: _sloped(b, b.operand(1)),
    "RELU6": lambda b: clamped(b, b.operand(0), 0.0, 6.0),
    "RELU_N1_TO_1": lambda b: clamped(b, b.operand(0), -1.0, 1.0),
    "HARD_SWISH": lambda b: b.op(
        "MUL", b.operand(0), clamped(b, b.op("ADD", b.op("MUL", b.operand(0), 1 / 6), 0.5), 0.0, 1.0)
    ),
    "SQUARED_DIFFERENCE": lambda b: b.op("SQUARE", b.op("SUB", *b.operands())),
    "SQUARE": lambda b: b.op("MUL", b.operand(0), b.operand(0)),
    "NEG": lambda b: b.op("MUL", b.operand(0), -1.0),
}
_NEED_FINITE = ("LOG_SOFTMAX", "LEAKY_RELU", "PRELU", "HARD_SWISH")
_CLAMPING = ("RELU", "RELU6", "RELU_N1_TO_1")
_GATED = ("LSTM", "L2_NORMALIZATION")


@rule(*_FLOAT_FORMS, static=False)
def with_simpler_ops(site: Site) -> Outcome:
    if site.input(0).dtype != FLOAT32:
        return None
    largest = {"GELU": 1e12, "L2_NORMALIZATION": 1e15}.get(site.op, FINITE if site.op in _NEED_FINITE else math.inf)
    return instead(site, f"write {site.op} with simpler ops", _FLOAT_FORMS[site.op], "reorders", largest=largest)


@rule("SOFTMAX", static=False)
def without_beta(site: Site) -> Outcome:
    if site.option("beta") == 1 or site.output.dtype != FLOAT32:
        return None

    def scale(b: Editor) -> list[Ref]:
        return same_op_on(b, b.op("MUL", from_the_top(b), site.option("beta")), beta=1)

    return instead(site, "multiply by beta before SOFTMAX", scale, "reorders", largest=FINITE)


def activated(b: Editor, y: Ref) -> Ref:
    """The fused activation of the node that is being replaced, as a node of its own."""
    activation = b.node.options.get("activation")
    return b.op(activation, y) if activation in _CLAMPING else y


@rule(static=False)
def activation_apart(site: Site) -> Outcome:
    if site.option("activation") not in _CLAMPING or any(spec.variable for spec in site.inputs) or site.op in _GATED:
        return None

    def unfuse(b: Editor) -> Ref:
        version = min(site.node.version, 3) if site.op == "TRANSPOSE_CONV" else None
        return activated(b, same_op_on(b, *b.operands(), version=version, activation="NONE")[0])

    if site.output.dtype.kind != "f" and not site.output.quant:
        return None
    return instead(
        site, f"take the activation out of {site.op}", unfuse, "requantizes" if site.output.quant else "reorders"
    )


@rule("CONV_2D", static=False)
def groups_apart(site: Site) -> Outcome:
    groups = (site.input(0).shape[3] or 0) // (site.input(1).shape[3] or 1)
    if groups < 2 or site.is_hybrid or site.output.dtype != FLOAT32 or not site.input(1).is_static:
        return None
    filters = np.arange(site.input(1).shape.static[0]).reshape(groups, -1).tolist()

    def convolve(b: Editor) -> Ref:
        parts = b.ops("SPLIT", 3, b.operand(0), outputs=groups, num_splits=groups)
        weights = ([x and taken(b, x, 0, own) for x in b.operands()[1:]] for own in filters)
        results = [same_op_on(b, part, *own)[0] for part, own in zip(parts, weights, strict=True)]
        return b.op("CONCATENATION", *results, axis=3)

    return instead(site, "run each group of a CONV_2D on its own", convolve, "reorders")

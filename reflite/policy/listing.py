"""The bounds in words, for the manual."""

from reflite.policy import bounds

Rows = list[tuple[str, str]]


def of_outputs() -> Rows:
    return [
        ("Only float32", _short(bounds.FLOAT32_OUTPUT)),
        ("Float16 arithmetic", _short(bounds.FLOAT16_OUTPUT)),
        ("A quantized rounding, dynamic-range kernels included", _short(bounds.QUANTIZED_OUTPUT)),
        ("Both", _short(bounds.FLOAT16_OUTPUT + bounds.QUANTIZED_OUTPUT)),
        ("The output itself is quantized", f"as above, and at least {bounds.OUTPUT_STEPS} steps of 8 bits"),
        ("Quantized against float: the RMS error over all samples", _short(bounds.QUANTIZATION_LOSS)),
        ("The same for logits, after centring", _short(bounds.CENTRED_LOSS)),
        ("The same for probabilities, where either side is over one half", _short(bounds.MISSED_FINDS)),
        ("The same for the share of top choices that change", _short(bounds.CHANGED_CHOICES)),
        ("The output holds indices or flags", "equal, apart from near ties"),
    ]


def of_tensors() -> Rows:
    return [
        ("A rewrite of `fix` that reorders float32 arithmetic", _short(bounds.ROUNDING)),
        ("One node's own error in `diff`", _short(bounds.ONE_NODE)),
        ("A whole model, between two runs of one runtime", _short(bounds.WHOLE_MODEL)),
        ("One node in float16 or with dynamic-range weights; a second model of other types", _short(bounds.COARSE)),
        ("A rewrite that moves or removes a quantized rounding", _short(bounds.QUANTIZED_OUTPUT)),
        ("What quantization may cost a valid model", _short(bounds.DAMAGE)),
        ("One node's quantized integers, against the reference kernels", "equal"),
        ("The same against other kernel sets", "1/256 of their range"),
        ("The same against float16 arithmetic", f"{_short(bounds.COARSE)} of their range"),
    ]


def of_values() -> Rows:
    families: dict[bounds.Bound, list[str]] = {}
    for op, bound in bounds.BOUNDS.items():
        families.setdefault(bound, []).append(op)
    return [
        *((", ".join(ops), _per_value(bound)) for bound, ops in families.items()),
        ("Recurrent ops with dynamic-range weights", _per_value(bounds.REQUANTIZED_STATE)),
        ("Every op, on another runtime", _short(bounds.ONE_NODE)),
        ("Every op, in float16 or with dynamic-range weights on another runtime", _short(bounds.COARSE)),
    ]


def _short(value: float) -> str:
    if value < 1e-3:
        return f"{value:.0e}".replace("e-0", "e-")
    return f"{100 * value:.2g}%"


def _per_value(bound: bounds.Bound) -> str:
    parts = {" of its own size": bound.relative, "": bound.absolute, " of the largest term": bound.of_terms}
    return ", plus ".join(_short(value) + unit for unit, value in parts.items() if value)

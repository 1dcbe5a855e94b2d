"""What a log says when there is no model to test it against."""

import re
from collections.abc import Iterator

from reflite.issues import rules
from reflite.issues.finding import Finding, Severity
from reflite.logs.buffers import file_loaded
from reflite.logs.claims import Claim, Log, logged_batch
from reflite.logs.mentions import failing_lines, own_lines
from reflite.logs.phases import BUILDING, phase_of
from reflite.logs.setup import BUILD, CALLS
from reflite.logs.tools import BUNDLER_ADVICE
from reflite.targets.releases import RELEASES
from reflite.targets.versions import accepted_versions

_WITH_MODEL = "Run `reflite explain MODEL --log FILE` to test this against the file."
OLD_MICRO = (
    "Only old builds of Micro, such as Arduino's 2.4.0-ALPHA, name a version there. Those may have no kernel for "
    "the op: if its resolver lacks the method, or all ops are registered already, update to a newer library."
)
_MISMATCH = (
    rules.INPUT_MISMATCH,
    "the app's buffer does not fit the model",
    "Its size, type or layout was written for another model, or inputs are in another order.",
)
_TOO_OLD = (
    rules.OP_VERSION,
    "the runtime is older than the converter",
    "Only the file can name every op and type that is too new.",
)
_GPU_FAILS = (
    rules.GPU_INIT,
    "the GPU delegate cannot build the graph",
    "The node number is the delegate's own. If OpenCL did not load, that is the first cause.",
)
_CPU_BACKEND = (
    rules.CPU_BACKEND,
    "a CPU delegate refuses the graph",
    "Turning it off restores the kernel's own message. A resized input is a common cause.",
)
# By kind of claim, the most telling first: the code, the title, and the usual cause.
_READINGS = {
    "bundler": (rules.BUNDLER, "React Native's bundler (Metro) does not take the model for an asset", BUNDLER_ADVICE),
    "float_outputs": (rules.FLOAT_OUTPUTS, "MediaPipe needs float32 outputs, and the model's are of another type", ""),
    "mixed_ranks": (rules.MIXED_RANKS, "Arm NN refuses a node whose operands differ in rank", ""),
    "not_quantized": (rules.NOT_QUANTIZED, "{tool} needs a model that is quantized to integers throughout", ""),
    "schema": (rules.NEWER_SCHEMA, "the file has another schema version than the runtime", ""),
    "micro": (
        rules.MICRO,
        "TFLite Micro refuses the model",
        "It runs no hybrid ops, and only those added to its resolver.",
    ),
    "identifier": (rules.BAD_FILE, "the app did not load a .tflite file", ""),
    "bad_file": (rules.BAD_FILE, "the app did not load a .tflite file", ""),
    "op_version": _TOO_OLD,
    "op_code": _TOO_OLD,
    "data_type": _TOO_OLD,
    "lacks_data": (
        rules.APPENDED_WEIGHTS,
        "a constant has no data",
        "Runtimes up to 2.13 do not read weights that are stored after the flatbuffer.",
    ),
    "scale_layout": (
        rules.SCALE_LAYOUT,
        "a tensor's scales do not fit its shape",
        "Early converters gave biases the wrong axis, which only TFLite Micro overlooks.",
    ),
    "flex": (
        rules.FLEX,
        "the model needs TensorFlow ops",
        "Link the select-tf-ops library, or replace them with builtins.",
    ),
    "custom_op": (
        rules.CUSTOM_OP,
        "the runtime has no kernel for a custom op",
        "It may be MediaPipe's, a program that was compiled for an NPU, or a TensorFlow op.",
    ),
    **dict.fromkeys(
        ("bytes", "type", "dimension", "layout", "precondition", "overflow", "flat_size", "labels"), _MISMATCH
    ),
    **dict.fromkeys(
        ("io_type", "open_dimension", "io_count", "io_rank"),
        (rules.INTERFACE, "{tool} does not take the model's inputs or outputs", "The model may well be valid."),
    ),
    "shape": (
        rules.IO_ORDER,
        "the app's array does not fit the tensor",
        "The outputs' order may have changed, or the labels are another model's.",
    ),
    "metadata": (
        rules.METADATA,
        "a Task library refuses the model",
        "The model may be valid, but lack the metadata or the outputs that the library serves.",
    ),
    "dynamic": (
        rules.DYNAMIC_TENSOR,
        "a tensor gets its size only at run time",
        "An open batch size usually leaves shape arithmetic in the graph.",
    ),
    "gpu_init": _GPU_FAILS,
    "node": (rules.REFUSED_NODE, "a node failed, and it may not be the one at fault", ""),
    "xnnpack": _CPU_BACKEND,
    "arm_nn": _CPU_BACKEND,
    "no_interpreter": (
        rules.OP_VERSION,
        "the interpreter could not be made",
        "The log hides why. Most often the runtime is older than the converter.",
    ),
    "tool_error": (rules.UNEXPLAINED, "{tool} fails on the model", "reflite does not know that tool's rules."),
    "left_on_cpu": (rules.LEFT_ON_CPU, "{tool} leaves some nodes on the CPU", ""),
    "gpu_list": (
        rules.GPU_UNSUPPORTED,
        "some ops stay on the CPU",
        "That list is a warning, though it is logged as an error.",
    ),
}

# What a failed check is about, by its words.
_CHECKS = {
    "quantized_dimension": "Its weights' scales run along axis {got}, and the kernel wants axis {wanted}.",
    "zero_point": "A zero point breaks a rule of this kernel, so the fault lies in how the model was quantized.",
    "scale|multiplier": "A scale breaks a rule of this kernel, so the fault lies in how the model was quantized.",
    "num_input_elements": "It gets {got} values, and its target shape holds {wanted}.",
    "(?i)broadcast|Given shapes": "Its operands' shapes do not fit each other. Earlier nodes or a resize made them.",
    r"input_channel|dims->data\[3\]": "Its input does not have the channels that its filters take. Suspect the layout.",
    r"NumDimensions|dims->size": "An operand has rank {got}, where the kernel wants {wanted}.",
    r"dims->data|SizeOfDimension|d1 == d2": "Two sizes that must be equal are {got} and {wanted}.",
    r"(?i)\btypes?\b|supports? u?(int|float)": (
        "The kernel does not take these types. The runtime may be older than the converter."
    ),
    "(?i)out of (bounds|range)|only_positive": "An index is out of range. TFLite does not wrap negative ones.",
    "(?i)positive values": "Its input holds a negative value, which an earlier node made.",
    "variable != nullptr": "It reads a variable that nothing has assigned, so the weights may not be in the file.",
    "(?i)division by 0": "Its divisor holds a zero.",
}


def dates_an_old_micro(log: Log) -> bool:
    return bool(log.of("micro")) and any(claim.number("version") for claim in log.of("op_version"))


def app_setup(log: Log) -> Iterator[Finding]:
    """The faults that the log states in full. One failed link prints several of the build's, so they count as one."""
    if claims := tuple(claim for kind in BUILD for claim in log.of(kind)):
        setup = BUILD[claims[0].kind]
        cleared = (
            "" if log.opened_a_model else " That comes before any model is opened, so the model has no part in it."
        )
        yield Finding(
            rules.BUILD,
            "error",
            setup.title,
            f'The log says "{claims[0].quote}".{cleared}',
            setup.remedy,
            claims=claims,
        )
    for kind, (_, title, remedy) in CALLS.items():
        # After a node has failed, the interpreter is not ready either.
        if claims := tuple(log.of(kind)):
            severity: Severity = "note" if kind == "unallocated" and log.of("node", "delegate_node") else "error"
            yield Finding(rules.APP_SETUP, severity, title, f'The log says "{claims[0].quote}".', remedy, claims=claims)


def before_any_model(log: Log) -> Finding | None:
    """For a log without a known message, whose phase alone clears the model."""
    if log.claims or log.opened_a_model or phase_of(log.text) is not BUILDING:
        return None
    line = next(iter(failing_lines(log.text) or own_lines(log.text)))
    cause = f'The log says "{line[:300]}". That comes before any model is opened, so the model has no part in it.'
    return Finding(rules.BUILD, "error", f"the failure comes {BUILDING.words}", cause, BUILDING.advice)


def from_log_alone(log: Log) -> Iterator[Finding]:
    if unbuilt := before_any_model(log):
        yield unbuilt
    yield from app_setup(log)
    seen: set[str] = set()
    for kind, (rule, title, usual) in _READINGS.items():
        claims = log.of(kind)
        if not claims or rule.code in seen or (kind == "node" and seen) or (kind == "op_version" and "micro" in seen):
            continue
        seen.add(rule.code)
        if kind == "micro" and dates_an_old_micro(log):
            title, usual = "an old build of TFLite Micro refuses the model", OLD_MICRO
        cause = " ".join(filter(None, (f'The log says "{claims[0].quote}".', _particulars(claims[0]), usual)))
        blamed = claims[0].number("node") if kind == "node" else None
        severity: Severity = "warning" if kind in ("gpu_list", "left_on_cpu") else "error"
        title = title.format(tool=log.tool or "the tool that wrote the log")
        yield Finding(rule, severity, title, cause, _WITH_MODEL, blamed_node=blamed, claims=tuple(claims))


def _particulars(claim: Claim) -> str:
    if claim.kind in ("identifier", "bad_file"):
        return file_loaded(claim)
    if claim.kind == "op_version":
        able = [r for r in RELEASES if claim.number("version") in accepted_versions(r, claim.op or "")]
        return f"That version loads from {able[0]} on." if able else ""
    if claim.kind == "bytes" and (given := claim.number("given")) and (wanted := claim.number("wanted")):
        readings = {
            4: "uint8 against float32, or half the side length",
            3: "grey against colour",
            2: "float16 against float32, or a batch of 2",
        }
        ratio, rest = divmod(max(given, wanted), min(given, wanted))
        return f"A ratio of {ratio} is {readings[ratio]}." if not rest and ratio in readings else ""
    if claim.kind == "gpu_init" and (batch := re.search(r"expected (\d+) but got", claim.quote)):
        size = logged_batch(claim)
        found = f"some tensor's is {size}, not {batch[1]}" if size else f"some tensor's is not {batch[1]}"
        return f"OpenGL takes every tensor's first axis for the batch, and {found}."
    if claim.kind == "left_on_cpu" and (why := claim.fields.get("why")):
        return f'Its reason is "{" ".join(why.split())}".'
    return _reading_of_check(claim) if claim.kind == "node" else ""


def _reading_of_check(claim: Claim) -> str:
    """What the failing check's own words and numbers say."""
    if not claim.check:
        return "The log does not hold the kernel's own message, which is printed just before that line."
    got, wanted = claim.mismatch or ("?", "?")
    readings = (meaning for words, meaning in _CHECKS.items() if re.search(words, claim.check))
    reading = next(readings, "").format(got=got, wanted=wanted)
    if "num_input_elements" in claim.check and claim.mismatch and min(claim.mismatch) > 0:
        ratio, rest = divmod(max(claim.mismatch), min(claim.mismatch))
        reading += (
            " Their ratio is not whole, which fits another image size, or int64 paddings on a runtime up to 2.13."
            if rest
            else f" Their ratio is {ratio}, which fits a batch or an input that was resized by that factor."
        )
    return f'The kernel\'s own words are "{claim.check}". {reading}'.strip()

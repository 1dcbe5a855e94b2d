"""Reading a log as people paste it, into claims that can be tested against a model."""

import html
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from reflite import limits
from reflite.errors import UsageError
from reflite.files import decode_text
from reflite.logs.setup import BUILD, CALLS
from reflite.logs.tools import TOOL_PATTERNS, TOOLS
from reflite.model.format.schema import BUILTINS

_COLOUR = re.compile(r"(?:\x1b|\\x1b|\\033|\\u001b|\^\[)\[[0-9;]*[A-Za-z]")
_PREFIX = re.compile(
    r"""(?mx) ^(?:[ \t>]*(?:
          (?:\d{4}-)?\d\d-\d\d[ T]\d\d:\d\d:\d\d(?:,\d{3})?[.\d+:]*  # a date and time
        | \d\d:\d\d:\d\d\.\d+\ ->                                  # Arduino
        | \d+[ \t]+\d+[ \t]+[VDIWEFA]\ [\w.\-/ ]{1,40}?:           # logcat: process, thread, level, tag
        | \d+-\d+[ \t]+[\w.\-]+[ \t]+[\w.\-:]+[ \t]+[VDIWEFA]\ \   # Android Studio's columns
        | (?:\d+-\d+/[\w.:?]+\ )?[VDIWEFA]/[\w.\- ]{1,40}?(?:\(\ *\d+\))?:
        | [IWEF]\d{4}\ [\d:.]+\ +\d+\ [\w.]+:\d+\]                 # Abseil
        | \w+\[\d+:\d+\] | flutter: | ERROR: | WARNING: | INFO: | TensorFlow\ Lite\ Error:
    )){1,4}[ \t]*"""
)
_SHAPE = r"\[(?P<{}>[\d, ]{{0,99}})\]"
# Source paths, line numbers and asserted expressions change between releases, so no pattern relies on them.
_PATTERNS = {
    "node": (
        r"Node number (?P<node>#) \((?P<op>[^()\s]{1,80})\) failed to (?P<stage>prepare|invoke)",
        r"Node (?P<op>\w{1,80}) \(number (?P<node>#)f?\) failed to (?P<stage>prepare|invoke)(?P<micro>)",
        r"Node (?P<node>#) failed to (?P<stage>prepare|invoke)",
    ),
    "op_version": (r"Didn't find op for builtin opcode '(?P<op>\w+)'(?: version '(?P<version>#)')?",),
    "op_code": (r"Op builtin_code out of range: (?P<code>#)",),
    "data_type": (r"Unsupported data type (?P<code>#) in tensor",),
    "scale_layout": (r"Tensor (?P<tensor>#) has invalid quantization parameters",),
    "lacks_data": (r"Input tensor (?P<tensor>#) lacks data",),
    "identifier": (r"model identifier '(?P<identifier>[^']{0,16})', should be",),
    "bad_file": (
        r"not a valid [Ff]lat[Bb]uffer|Unable to create model from buffer|Unable to open zip archive",
        r"(?P<compressed>can ?not be opened as a file descriptor)",
    ),
    "bytes": (
        r"Cannot copy (?P<way>to|from) a TensorFlowLite tensor \((?P<name>.{0,200}?)\) with (?P<wanted>#) bytes "
        r"(?:from|to) a (?:Java )?\w*Buffer with (?P<given>#) bytes",
        r"between a TensorFlowLite buffer with (?P<wanted>#) bytes and a (?:Java )?\w*Buffer with (?P<given>#) bytes",
        r"Input Buffer size \((?P<given>#)\) does not match the Input Tensor's expected size \((?P<wanted>#)\)",
        r"Provided data count (?P<given>#) must match the required count (?P<wanted>#)",
        r"invalidTensorDataCount\(provided: (?P<given>#), required: (?P<wanted>#)\)",
    ),
    "type": (
        r"Got (?:value|tensor) of type (?P<given>\w+) but expected type (?P<wanted>\w+) for input (?P<tensor>#)",
        r"TensorFlowLite tensor with type (?P<wanted>\w+) and a Java object of type \S{1,99} "
        r"\(which is compatible with the TensorFlowLite type (?P<given>\w+)\)",
    ),
    "dimension": (
        r"Dimension mismatch\. Got (?P<given>#) but expected (?P<wanted>#) for "
        r"(?:dimension (?P<axis>#) of )?input (?P<tensor>#)",
    ),
    "shape": (
        r"Cannot copy (?P<way>from|to|between) a TensorFlowLite tensor (?:\((?P<name>.{0,200}?)\) )?with shape "
        f"{_SHAPE.format('wanted')} (?:to|from|and) a Java object with shape {_SHAPE.format('given')}",
        f"Output object shape mismatch, interpreter returned output of shape: {_SHAPE.format('wanted')} "
        f"while shape of output provided as argument in run is: {_SHAPE.format('given')}",
    ),
    "layout": (r"should have dimensions 1 x height x width x [^.]{1,60}\. Got (?P<got>\d[\dx ]{0,60}\d)",),
    # tflite_flutter says this of every call that fails. Only a copy into a tensor fails without the runtime's message.
    "precondition": (r"Bad state: failed precondition(?!.{0,200}\W1 Interpreter\.(?:invoke|allocateTensors))",),
    "overflow": (r"java\.nio\.Buffer(?:Over|Under)flowException",),
    "flat_size": (r"The size of byte buffer and the shape do not match",),
    **{kind: (each.pattern,) for kind, each in (BUILD | CALLS).items()},
    "no_interpreter": (r"Unable to create interpreter|Failed to create the interpreter",),
    "custom_op": (
        r"unresolved custom op: (?P<op>[\w\-]+?)(?=\W*(?:Node number|See instr|[^\w\-]|$))",
        r"unresolved-ops",
    ),
    "flex": (r"Select TensorFlow op\(s\)|Regular TensorFlow ops are not supported",),
    "micro": (
        r"(?P<hybrid>Hybrid models are not supported)",
        r"(?P<late>Invoke\(\) called after initialization failed)",
        r"Failed to get registration from op code (?P<op>[A-Z0-9_]+)",
    ),
    "metadata": (
        r"(?P<floats>type (?:float32|kTfLiteFloat32): it )?requires specifying NormalizationOptions",
        r"(?P<none>require TFLite Model Metadata but none was found|Models are assumed to have the ModelMetadata)",
        r"Expected a model with (?P<wanted>#) output tensors, found (?P<got>#)",
        r"expected to have exactly (?P<wanted>#) outputs, found (?P<got>#)",
    ),
    "xnnpack": (
        r"failed to (?P<action>create|reshape|setup) (?:XNNPACK )?runtime",
        r"unsupported scale value \([^)]{1,30}\) in channel # for \w+ tensor (?P<tensor>#)",
        r"failed to delegate (?P<op>\w+) node \W(?P<node>#)",
    ),
    **TOOL_PATTERNS,
    "arm_nn": (r"TensorShape set on OutputSlot\[\d\] does not match the inferred shape", r"bias must have 1 dimension"),
    "dynamic": (
        r"only supports static-sized tensors(?: with a graph that has dynamic-sized tensors "
        r"\(tensor\W(?P<tensor>-?#))?",
    ),
    "gpu_list": (r"operations are not supported by GPU delegate",),
    "gpu_count": (r"(?P<gpu>#|No) operations will run on the GPU, and (?:the remaining|all) (?P<cpu>#)",),
    "gpu_init": (
        r"(?:TfLite)?GpuDelegate (?:Init|Prepare): (?P<message>(?!delegate is not init)(?:(?!TfLiteGpu|Node "
        r"number).){1,300})",
    ),
    "schema": (r"Model provided is schema version (?P<version>#) not equal to supported version",),
    "no_opencl": (r"Can ?not open OpenCL library|Falling back to OpenGL",),
}
_FAILED_NODES = ("node", "delegate_node")
_COPIES = ("bytes", "type", "shape")
_COPYING_FRAME = re.compile(r"Tensor(?:Impl)?\.(?:(?P<out>copyTo)|setTo)\b")
"""The trace says whether an input was being written or an output read, where the message does not."""
_BY_LINE = ("gpu_init", "left_on_cpu", "tool_error")
_GPU_REFUSAL = r"(?P<op>CUSTOM [\w\-]+|\b[A-Z][A-Z0-9_]+): ?(?P<message>(?:(?![A-Z][A-Z0-9_]{2,40}: ).){0,300})"
_FAILED_CHECK = re.compile(r"(?P<source>\w{1,60})\.cc:\d+ ")
_MISMATCH = re.compile(r"\((-?\d{1,19}) ?!= ?(-?\d{1,19})\)")
_VERDICT = re.compile(f"{_MISMATCH.pattern}|was not true")
_SOURCE_OPS = {"conv": "CONV_2D", "depthwise_conv": "DEPTHWISE_CONV_2D"}
_MOST_CLAIMS_OF_A_KIND = 200
_DETAIL_CHARACTERS = 400


@dataclass(frozen=True)
class Claim:
    kind: str
    quote: str
    fields: Mapping[str, str]
    detail: str = ""
    """For a failed node, what the kernel printed before it."""

    def number(self, name: str) -> int | None:
        text = self.fields.get(name, "")
        return int(text) if text.lstrip("-").isdigit() else None

    def dims(self, name: str) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d+", self.fields[name])))

    @property
    def op(self) -> str | None:
        return self.fields.get("op")

    @property
    def check(self) -> str:
        """The failing kernel's own words: the last thing that it printed, without its source path."""
        words = re.split(r"[\w/.\-]{0,200}\.(?:cc|h)(?::\d+)? |\w*(?:Error|Exception): ", self.detail)[-1].strip()
        return words if len(words) < _DETAIL_CHARACTERS // 2 else ""

    @property
    def mismatch(self) -> tuple[int, int] | None:
        found = _MISMATCH.findall(self.detail)
        return (int(found[-1][0]), int(found[-1][1])) if found else None


@dataclass(frozen=True)
class Log:
    text: str = ""
    claims: tuple[Claim, ...] = ()

    @property
    def tool(self) -> str | None:
        """The tool around TFLite that wrote it, if any."""
        return next((name for name, mark in TOOLS.items() if re.search(mark, self.text)), None)

    @property
    def opened_a_model(self) -> bool:
        return any(claim.kind not in BUILD for claim in self.claims) or "Replacing " in self.text

    def of(self, *kinds: str) -> list[Claim]:
        return [claim for claim in self.claims if claim.kind in kinds]


def read_log(source: Path | BinaryIO) -> str:
    try:
        if isinstance(source, Path):
            limits.enforce("log-bytes", source.stat().st_size, str(source))
            with source.open("rb") as file:
                return read_log(file)
        data = source.read(limits.current("log-bytes") + 1)
    except OSError as error:
        raise UsageError(f"Cannot read the log {source}: {error.strerror}. Check the path.") from error
    limits.enforce("log-bytes", len(data), "The log")
    if data.startswith((b"\x89PNG", b"\xff\xd8\xff")) or data[4:8] == b"TFL3":
        raise UsageError("The log is an image or a model, not text. Save the error's text in a file, and give that.")
    return decode_text(data)


def parse_log(raw: str) -> Log:
    limits.enforce("log-bytes", len(raw), "The log")
    text = cleaned(raw)
    flowing = " ".join(text.split())  # a terminal or a mail program may have wrapped a message anywhere
    claims = [*_gpu_refusals(text)]
    for kind, patterns in _PATTERNS.items():
        found: dict[tuple[str, str], Claim] = {}
        for pattern in patterns:
            for claim in _claims(kind, pattern.replace("#", r"\d{1,18}"), text if kind in _BY_LINE else flowing):
                found.setdefault((claim.quote, str(claim.mismatch)), claim)
                if len(found) >= _MOST_CLAIMS_OF_A_KIND:
                    break
        claims += found.values()
    if not any(claim.kind in _FAILED_NODES for claim in claims):
        claims += _cut_short(flowing)
    if any(claim.kind in _FAILED_NODES for claim in claims):  # then that is the call that failed
        claims = [claim for claim in claims if claim.kind != "precondition"]
    return Log(text, tuple(claims))


def cleaned(raw: str) -> str:
    """Logs also arrive inside JSON strings and web pages, and with a word processor's punctuation."""
    text = html.unescape(_COLOUR.sub("", raw)).replace("\r", "\n")
    text = text.replace("\\n", "\n").replace("\\'", "'").replace('\\"', '"')
    text = text.translate(str.maketrans("\u2018\u2019\u201c\u201d\xa0\u202f", "''\"\"  ", "\u200b\ufeff"))
    return _PREFIX.sub("", re.sub(r"[ \t]{3,}", "  ", text))


def _claims(kind: str, pattern: str, text: str) -> Iterator[Claim]:
    start = 0
    for match in re.finditer(pattern, text):
        fields = {name: value for name, value in match.groupdict().items() if value is not None}
        detail = text[max(start, match.start() - _DETAIL_CHARACTERS) : match.start()] if kind == "node" else ""
        start = match.end()
        # A delegate's own node is not in the file.
        is_delegate = kind == "node" and re.search("(?i)delegate|ml_?drift", fields.get("op", ""))
        if kind in _COPIES and (frame := _COPYING_FRAME.search(text, match.end(), match.end() + _DETAIL_CHARACTERS)):
            fields.setdefault("way", "from" if frame["out"] else "to")
        yield Claim("delegate_node" if is_delegate else kind, match[0].strip(), fields, detail)


def _gpu_refusals(text: str) -> Iterator[Claim]:
    listing = re.search(
        r"(?s)not supported by GPU delegate:(.{0,20000}?)(?:(?:First )?(?:\d+|No) operations will|\Z)", text
    )
    for claim in _claims("gpu_refusal", _GPU_REFUSAL, listing[1]) if listing else ():
        op = claim.fields["op"]
        if op in BUILTINS or op.startswith("CUSTOM "):
            yield Claim(
                claim.kind, claim.quote, {"op": op.removeprefix("CUSTOM "), "message": claim.fields["message"].strip()}
            )


def _cut_short(text: str) -> Iterator[Claim]:
    """A failed check whose "Node number" line is missing. Its source file still hints at the op."""
    for match in list(_FAILED_CHECK.finditer(text))[-_MOST_CLAIMS_OF_A_KIND:]:
        if numbers := _VERDICT.search(text, match.end(), match.end() + 200):
            op = _SOURCE_OPS.get(match["source"], match["source"].upper())
            quote = text[match.start() : numbers.end()]
            yield Claim("node", quote, {"stage": "prepare", **({"op": op} if op in BUILTINS else {})}, quote)
            return


def logged_batch(claim: Claim) -> int | None:
    """The size in "Batch size mismatch, expected 1 but got 8". Later releases count the tensors there instead."""
    found = re.search(r"Batch size mismatch, expected \d+ but got (\d{1,9})\b(?! values)", claim.quote)
    return int(found[1]) if found else None

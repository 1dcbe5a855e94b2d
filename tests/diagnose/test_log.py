import io

import pytest

import reflite
from examples.build import int64_pad
from reflite.errors import LimitError, UsageError
from reflite.logs.claims import parse_log, read_log

CHECK = "tensorflow/lite/kernels/reshape.cc:85 num_input_elements != num_output_elements (12690 != 12288)"
NODE = "Node number 2 (RESHAPE) failed to prepare."
FLUTTER = "Bad state: failed precondition\n#0      checkState (package:quiver/check.dart:74:5)"
THREAD = "GpuDelegate must run on the same thread where it was initialized."
PREFIXES = [
    "E/tflite  (13665): ",
    "08-30 11:00:38.257 28325 28842 E tflite  : ",
    "2024-05-01 10:11:12.123  4021-4021  tflite        com.example.app        E  ",
    "E/flutter ( 6266): ",
    "TensorFlow Lite Error: ",
    "07:31:13.216 -> ",
    "\x1b[31mERROR: \x1b[0m",
    "> ",
]
FORMS = [
    *(f"{prefix}{CHECK}\r\n{prefix}{NODE}\r\n".encode() for prefix in PREFIXES),
    f"RuntimeError: {CHECK}{NODE}{CHECK}{NODE}Failed to apply the default TensorFlow Lite delegate".encode(),
    f"{CHECK}\n{NODE}".encode("utf-16"),
    f"{CHECK}\n{NODE}".encode("utf-16-le"),
    f"{CHECK} {NODE}".replace(" ", "\n").encode(),
    f'{{"error": "{CHECK}\\n{NODE}"}}'.encode("utf-8-sig"),
    f"{CHECK}Node numb".encode(),
]


@pytest.mark.parametrize("content", FORMS, ids=range(len(FORMS)))
def test_every_form_of_a_log_leads_to_the_same_cause(content):
    (finding,) = reflite.explain(int64_pad(), log=read_log(io.BytesIO(content))).findings
    assert (finding.code, finding.node, finding.blamed_node) == ("int64-paddings", 0, 2)
    assert "12690 != 12288" in finding.message


@pytest.mark.parametrize("separator", ["\nE/tflite: ", ""])
def test_the_gpu_list(separator):
    lines = ["Following operations are not supported by GPU delegate:", "CAST: Not supported.", "DEQUANTIZE: "]
    log = parse_log(separator.join([*lines, "97 operations will run on the GPU, and the remaining 200 operations"]))
    assert [(c.op, c.fields["message"]) for c in log.of("gpu_refusal")] == [
        ("CAST", "Not supported."),
        ("DEQUANTIZE", ""),
    ]
    assert log.of("gpu_count")[0].number("cpu") == 200


@pytest.mark.parametrize(
    ("log", "code", "says"),
    [
        ("Model provided has model identifier 'ion ', should be 'TFL3'", "bad-file", "Git LFS"),
        ("Didn't find op for builtin opcode 'FULLY_CONNECTED' version '12'.", "op-version", "2.17"),
        ("Provided data count 300 must match the required count 1200.", "input-mismatch", "half the side"),
        ("Encountered unresolved custom op: Foo.Node number 1 (Foo) failed to prepare", "custom-op", "Foo"),
        ("Node FULLY_CONNECTED (number 12f) failed to prepare\nHybrid models are not supported", "micro", "hybrid"),
        (f"{CHECK}{NODE}", "refused-node", "int64"),
        (f"{CHECK}{NODE}\n{FLUTTER}", "refused-node", "int64"),
        (f"{FLUTTER}\n#1      Tensor.setTo (package:tflite_flutter/src/tensor.dart:1:1)", "input-mismatch", "size"),
        (f"{THREAD}\nNode number 4 (TfLiteGpuDelegateV2) failed to invoke.\n{FLUTTER}", "app-setup", "thread"),
        ("Failed to resize buffer. Requested: 900, available 200, missing: 700", "app-setup", "arena"),
        ("Failed to apply delegate: GpuDelegate Prepare: Value not found", "gpu-init", "Value not found"),
        ("Op only supports int32, got 9.Node number 5 (FILL) failed to invoke.", "refused-node", "these types"),
    ],
)
def test_a_log_alone(log, code, says):
    (finding,) = reflite.explain(log=log).findings
    assert finding.code == code
    assert says in finding.message


def test_flutters_words_for_a_failed_invoke_blame_no_buffer():
    assert not parse_log(
        f"{FLUTTER}\n#1      Interpreter.invoke (package:tflite_flutter/src/interpreter.dart:1:1)"
    ).claims


def test_what_is_no_log():
    with pytest.raises(UsageError, match="no TFLite error"):
        reflite.explain(log="all is well")
    with pytest.raises(UsageError, match="image"):
        read_log(io.BytesIO(b"\x89PNG\r\n"))
    with reflite.limited(log_bytes=9), pytest.raises(LimitError, match="log-bytes"):
        read_log(io.BytesIO(bytes(99)))

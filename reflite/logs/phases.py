"""Which library wrote a log, and in which phase it failed. Frames of the trace tell that, whatever the message."""

import re
from typing import NamedTuple

_LIBRARIES = {
    "the Task library": r"org\.tensorflow\.lite\.task|tflite_support\.task|TfLiteSupportStatus",
    "ML Kit": r"com\.google\.mlkit|MlKitException",
    "LiteRT.js": r"@litertjs|litert_wasm",
    "tflite_flutter": r"package:tflite_flutter",
    "the Java API": r"\bat (?:org\.tensorflow\.lite|com\.google\.ai\.edge\.litert)\.",
    "the Python interpreter": r"(?:tflite_runtime|ai_edge_litert|lite[/\\]python)[/\\]interpreter\.py",
    "TFLite Micro": r"MicroInterpreter|lite/micro/|AllocateTensors\(\) failed",
}
"""Those that wrap others come first."""


class Phase(NamedTuple):
    pattern: str
    words: str
    """It completes "It fails ..."."""
    advice: str


BUILDING = Phase(
    r"FAILURE: Build failed|Execution failed for task '(?![^']*MlModel)|Compilation error|compilation terminated|"
    r"ld returned 1|linker command failed|CMake Error|\b(?:Import|ModuleNotFound)Error:|CocoaPods could not find",
    "while the app is built or its libraries are imported",
    "Check the versions of the libraries and of the build tools. The first error is the one that counts.",
)
_PHASES = (
    Phase(
        r"Tensor(?:Impl)?\.copyTo|in get_tensor\b|TensorCopyToBuffer",
        "while an output is read",
        "Hold the app's buffers against the outputs that `reflite info` lists.",
    ),
    Phase(
        r"Tensor(?:Impl)?\.setTo|in set_tensor\b|TensorCopyFromBuffer",
        "while an input is written",
        "Hold the app's buffers against the inputs that `reflite info` lists.",
    ),
    Phase(
        r"ModifyGraphWithDelegate|applyDelegates?|[Ff]ailed to apply delegate",
        "while a delegate is applied",
        "Run the app without the delegate. If that works, name the delegate with --delegate.",
    ),
    Phase(
        r"[aA]llocateTensors|allocate_tensors|resize_tensor_input|resizeInput",
        "while the tensors are allocated",
        "Give the app's input sizes with --shape, and its release with --runtime.",
    ),
    Phase(
        r"in invoke\b|(?:Interpreter|Subgraph)(?:\.|::)[iI]nvoke|InterpreterWrapper\.run\b",
        "while the model runs",
        "Save the input on which it fails, and give it with --input.",
    ),
    Phase(
        r"createModel|createInterpreter|CreateWrapperFrom|"
        r"Interpreter\.from(?:Asset|File|Buffer)|BuildFrom(?:File|Buffer)",
        "while the model is opened",
        "Check that the app has this very file, and name its release with --runtime.",
    ),
    BUILDING,
)
"""The innermost calls first, since a trace also holds their callers."""


def library_of(text: str) -> str | None:
    return next((name for name, mark in _LIBRARIES.items() if re.search(mark, text)), None)


def phase_of(text: str) -> Phase | None:
    # A compiler quotes the app's source, in which any call may stand.
    is_a_trace = re.search(r'(?m)^\s*(?:at [\w.$<>]+\(|#\d+ )|interpreter\.py", line \d+, in \w', text)
    phases = _PHASES if is_a_trace else (BUILDING, *_PHASES)
    return next((phase for phase in phases if re.search(phase.pattern, text)), None)

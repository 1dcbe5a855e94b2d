"""Every kind of finding, in the order in which a runtime would meet them. Findings are sorted by that order."""

from dataclasses import dataclass
from typing import Literal

from reflite.errors import UsageError, suggestion
from reflite.issues.effect import Effect
from reflite.targets.defects.defect import Defect, all_defects

Phase = Literal["load", "prepare", "delegate", "values", "caller", "analysis"]


@dataclass(frozen=True)
class Rule:
    code: str
    phase: Phase
    effect: Effect
    """What it does on its target, unless a finding says otherwise."""
    meaning: str
    legalized: bool = False
    """It is repaired by the legalizer, which takes several steps and judges them by the target."""
    blocks_runs: bool = False
    """While the model has it, no other repair can be verified."""
    may_go_unseen: bool = False
    """A run may end without an error all the same."""


# The runtime reads the file.
OP_VERSION = Rule(
    "op-version",
    "load",
    "fails",
    "The runtime is older than an op, an op version or a tensor type in the file.",
    legalized=True,
)
NEWER_SCHEMA = Rule(
    "newer-schema",
    "load",
    "fails",
    "The file has parts that are newer than reflite, or than any release that it knows.",
)
SCALE_LAYOUT = Rule(
    "scale-layout",
    "load",
    "fails",
    "A tensor's scales do not fit its shape or its zero points, so the runtime does not load the file.",
)
APPENDED_WEIGHTS = Rule(
    "appended-weights",
    "load",
    "fails",
    "Weights are stored after the flatbuffer, where Micro and old runtimes do not look.",
)
EXTERNAL_WEIGHTS = Rule(
    "external-weights", "load", "fails", "The weights are in another file, which only LiteRT's CompiledModel reads."
)
TARGET_LIMIT = Rule(
    "target-limit",
    "load",
    "fails",
    "The Interpreter runs the model, but the API or library that the app uses refuses it or reads it wrongly.",
)
FLEX = Rule("flex", "load", "fails", "The model holds TensorFlow ops, which need the Flex delegate.")
CUSTOM_OP = Rule("custom-op", "load", "fails", "The model holds a custom op that the standard runtime does not have.")

# It sizes the tensors, and each kernel checks its node.
FAILS_AT_INVOKE = Rule(
    "fails-at-invoke",
    "prepare",
    "fails",
    "A kernel prepares a node, and then refuses it at every invoke, whatever the values.",
    blocks_runs=True,
)
DEAD_NODE = Rule(
    "dead-node",
    "prepare",
    "slow",
    "A node reaches no output. The runtime prepares and runs it all the same.",
    blocks_runs=True,
)
UNASSIGNED_VARIABLE = Rule(
    "unassigned-variable",
    "prepare",
    "fails",
    "A variable is read, and no node of the file ever assigns it.",
    may_go_unseen=True,
)
BIAS_RANK = Rule(
    "bias-rank", "prepare", "slow", "A bias has rank 2 or more, which Arm NN refuses and older XNNPACK skips."
)
OFFICIAL_BUG = Rule(
    "official-bug",
    "prepare",
    "fails",
    "The node is valid, and an official kernel of the current release gets it wrong.",
)
CPU_BACKEND = Rule("cpu-backend", "prepare", "fails", "XNNPACK or Arm NN refuses a node that the builtin kernels run.")
MICRO = Rule("micro", "prepare", "fails", "TFLite Micro refuses what the desktop runtime takes.")
STORED_SHAPE = Rule(
    "stored-shape",
    "prepare",
    "fails",
    "TFLite Micro takes each shape from the file, and a stored one is not the true one.",
    may_go_unseen=True,
)
MEMORY_PLAN = Rule(
    "memory-plan", "prepare", "fails", "The file's memory plan for TFLite Micro was made for other tensors."
)
FROZEN_SHAPE = Rule(
    "frozen-shape",
    "prepare",
    "fails",
    "An input was resized, but a constant inside the model holds the old size.",
    may_go_unseen=True,
)
IMPLICIT_RESIZE = Rule(
    "implicit-resize",
    "prepare",
    "fails",
    "The input was given another rank, as Java and Dart do when handed a flat or nested array.",
)
BAD_RESIZE = Rule(
    "bad-resize",
    "prepare",
    "fails",
    "An input was resized to a size that the model's weights or structure do not allow.",
)
MISPLACED_AXIS = Rule(
    "misplaced-axis",
    "prepare",
    "fails",
    "A node transposes, splits or joins along the wrong axis, and a later node fails for it.",
)
QUANT_CONSTRAINT = Rule(
    "quant-constraint", "prepare", "fails", "A node's scales or zero points break a rule of its kernel."
)
CONVERTER_BUG = Rule(
    "converter-bug", "prepare", "none", "A shape stored in the file does not follow from the nodes before it."
)
REFUSED_NODE = Rule("refused-node", "prepare", "fails", "A kernel refuses a node as it stands in the file.")

# A delegate or a compiler takes nodes.
SHARED_OP_VERSION = Rule(
    "shared-op-version",
    "delegate",
    "slow",
    "The GPU delegate refuses nodes for an op version that they share with another node, and do not need.",
    legalized=True,
)
DILATED_CONV = Rule(
    "dilated-conv",
    "delegate",
    "slow",
    "A dilated convolution was left as SPACE_TO_BATCH_ND, a convolution and BATCH_TO_SPACE_ND.",
    legalized=True,
)
UNFOLDED_CONSTANT = Rule(
    "unfolded-constant",
    "delegate",
    "slow",
    "Nodes compute only on constants or shapes, which the GPU delegate refuses or fails on.",
    legalized=True,
)
GPU_RANK = Rule(
    "gpu-rank", "delegate", "slow", "A tensor has rank 5 or more, and the GPU delegate holds four axes.", legalized=True
)
DYNAMIC_TENSOR = Rule(
    "dynamic-tensor",
    "delegate",
    "fails",
    "A tensor gets its size only at run time, so the GPU delegate takes nothing.",
    legalized=True,
)
GPU_UNSUPPORTED = Rule(
    "gpu-unsupported",
    "delegate",
    "slow",
    "The GPU delegate refuses a node, which then runs on the CPU.",
    legalized=True,
)
GPU_INIT = Rule(
    "gpu-init", "delegate", "fails", "The GPU delegate accepts the nodes and then cannot build them.", legalized=True
)
GPU_MISCOMPUTE = Rule(
    "gpu-miscompute",
    "delegate",
    "wrong",
    "The GPU delegate takes a node and may compute something else.",
    legalized=True,
)
LEFT_ON_CPU = Rule("left-on-cpu", "delegate", "slow", "An NPU compiler or another delegate leaves nodes on the CPU.")
TOOL_REFUSAL = Rule(
    "tool-refusal", "delegate", "fails", "A real compiler, or the user's own command, refuses the model."
)
CPU_FLOAT16 = Rule("cpu-float16", "delegate", "wrong", "A CPU computes in float16, and that spoils an output.")
MIXED_RANKS = Rule("mixed-ranks", "delegate", "fails", "Arm NN refuses to broadcast operands of different ranks.")
NAMED_IN_LOG = Rule(
    "named-in-log", "delegate", "fails", "A tool whose rules reflite does not know fails at a node that its log names."
)
NOT_QUANTIZED = Rule(
    "not-quantized", "delegate", "fails", "An NPU compiler needs a model that is quantized to integers throughout."
)

# The nodes run.
SHARED_SCALE = Rule(
    "shared-scale",
    "values",
    "wrong",
    "Probabilities share an int8 scale with far larger values, and round to almost nothing.",
)
INFINITE_WEIGHTS = Rule("infinite-weights", "values", "wrong", "A constant stored as float16 overflowed to infinity.")
QUANTIZED_MASK = Rule(
    "quantized-mask",
    "values",
    "wrong",
    "An attention mask lost its value in calibration, or its size erases the scores.",
)
FILL_SETS_SCALE = Rule(
    "fill-sets-scale",
    "values",
    "wrong",
    "A huge pad or fill value shares its scale with real values, which round to almost nothing.",
)
TRAINING_MODE = Rule("training-mode", "values", "wrong", "Dropout or batch statistics were left in from training.")
IGNORED_INPUT = Rule("ignored-input", "values", "none", "No output depends on one of the inputs.")
COLLAPSED_WEIGHTS = Rule(
    "collapsed-weights", "values", "none", "A layer's weights are all zero, or a few large ones rounded the rest away."
)
STATEFUL = Rule(
    "stateful", "values", "none", "The model keeps state, so the same input can give another result on the next call."
)
FLOAT16_CONSTANT = Rule(
    "float16-constant", "values", "none", "A constant is beyond float16's range, so the GPU makes it infinity or zero."
)
FLOAT16_OVERFLOW = Rule(
    "float16-overflow",
    "values",
    "wrong",
    "A value passes 65504 in float16. The result can be infinity, NaN or clean zeros.",
)
FLOAT16_DRIFT = Rule(
    "float16-drift", "values", "wrong", "Float16 rounding or underflow moves an output by more than its tolerance."
)
MIXED_BATCH = Rule(
    "mixed-batch", "values", "wrong", "The model runs at a larger batch, but its items affect each other."
)
CONSTANT_OUTPUT = Rule("constant-output", "values", "wrong", "Every output is the same for different inputs.")
GPU_VALUES = Rule(
    "gpu-values", "values", "wrong", "The GPU delegate computes something else on the values that were given."
)
KERNEL_NONSENSE = Rule(
    "kernel-nonsense",
    "values",
    "wrong",
    "A quantized kernel is far from what its op means, as when an accumulator overflows.",
)
CALIBRATION_RANGE = Rule(
    "calibration-range",
    "values",
    "wrong",
    "An input keeps few levels, or lies mostly outside the range that it was calibrated on.",
)
CLIPPING = Rule("clipping", "values", "wrong", "A tensor's scale cuts off its values, and the outputs move.")
COARSE_SCALE = Rule(
    "coarse-scale", "values", "wrong", "A tensor's scale leaves its values few levels, and the outputs move."
)
RUNTIME_FAULT = Rule(
    "runtime-fault",
    "values",
    "fails",
    "The installed official runtime fails on a valid node, crashes, or gets it wrong.",
)
BAD_VALUE = Rule(
    "bad-value", "values", "fails", "A node fails on the values that it is given, such as an index out of range."
)
NOT_A_NUMBER = Rule(
    "not-a-number", "values", "wrong", "A node makes NaN, or reads it from a constant, and it reaches an output."
)
INFINITE_OUTPUT = Rule(
    "infinite-output", "values", "wrong", "A node overflows or divides by zero, and the infinity reaches an output."
)
QUANTIZATION_LOSS = Rule(
    "quantization-loss",
    "values",
    "wrong",
    "The outputs are far from the float model's. It ranks the nodes by their share of the loss.",
)

# The app and its libraries use the model.
BUILD = Rule(
    "build", "caller", "fails", "The app's build or installation lacks a library, or has one that does not fit."
)
CALLER = Rule(
    "caller", "caller", "wrong", "The app passes other values than are meant, or reads other ones than the results."
)
INTERFACE = Rule("interface", "caller", "fails", "A library takes no model with these inputs or outputs.")
INPUT_MISMATCH = Rule("input-mismatch", "caller", "fails", "The app passes a buffer of the wrong size, type or layout.")
IO_ORDER = Rule(
    "io-order",
    "caller",
    "fails",
    "The app takes inputs or outputs by position, and the file lists them in another order.",
)
APP_SETUP = Rule(
    "app-setup",
    "caller",
    "fails",
    "The app uses the runtime wrongly: out of order, on another thread, or with too little memory.",
)
BAD_FILE = Rule("bad-file", "caller", "fails", "The app loaded something other than a whole .tflite file.")
METADATA = Rule("metadata", "caller", "fails", "A Task library refuses a valid model for its metadata or its outputs.")
BUNDLER = Rule(
    "bundler", "caller", "fails", "React Native's bundler took the model for source code, or did not find it."
)
FLOAT_OUTPUTS = Rule(
    "float-outputs", "caller", "fails", "A MediaPipe calculator needs float32 outputs, and the model's are quantized."
)

# reflite itself cannot tell.
NOT_ANALYZED = Rule(
    "not-analyzed",
    "analysis",
    "unknown",
    "reflite could not analyze a node, so it vouches for nothing that follows from it.",
)
NOT_RUN = Rule("not-run", "analysis", "unknown", "A run that the verdict needs was left out, or gave no usable output.")
FOREIGN_LOG = Rule(
    "foreign-log",
    "analysis",
    "unknown",
    "No claim of the log is true of this file: it is of another file, or of a mixed build.",
)
UNEXPLAINED = Rule(
    "unexplained",
    "analysis",
    "unknown",
    "The file and the log cannot decide. The finding says what was ruled out, and what to try.",
)

_DECLARED = [value for value in list(globals().values()) if isinstance(value, Rule)]


def rule_of(defect: Defect) -> Rule:
    """A defect of a CPU has a rule of its own, unless it names another."""
    if defect.finding:
        return next(rule for rule in _DECLARED if rule.code == defect.finding)
    effect: Effect = "wrong" if defect.effect == "wrong" else "fails"
    return Rule(defect.code, "prepare", effect, f"{', '.join(defect.ops) or 'Any op'}. {defect.description}")


def all_rules() -> dict[str, Rule]:
    """By their codes, in alphabetical order."""
    of_defects = [rule_of(defect) for defect in all_defects(gpu=False) if defect.on.is_cpu]
    return {rule.code: rule for rule in sorted([*_DECLARED, *of_defects], key=lambda rule: rule.code)}


def position(rule: Rule) -> int:
    return _DECLARED.index(rule if rule in _DECLARED else OFFICIAL_BUG)


def require_code(name: str) -> None:
    """A defect's own name works wherever a code does."""
    known = [*all_rules(), *(defect.code for defect in all_defects())]
    if name not in known:
        hint = suggestion(name, known) or " `reflite explain` prints each in brackets."
        raise UsageError(f"There is no finding code {name!r}.{hint}")

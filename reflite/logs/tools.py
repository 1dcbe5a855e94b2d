"""What the tools around TFLite print. In a pattern, # stands for a number."""

TOOLS = {
    "the Edge TPU compiler": r"Edge TPU Compiler|Mapped to Edge TPU|edgetpu_compiler|will run on Edge TPU",
    "Vela": r"supported on the NPU|Placing on CPU|ethosu[./]vela|\bvela \S|Warning \(supported operators\)",
    "Arm NN": r"(?i)arm ?nn|QueueDescriptor",
    "NNAPI": r"NN API returned|NNAPI delegate|TfLiteNnapiDelegate|ANEURALNETWORKS_",
    "Core ML": r"(?i)core ?ml ?delegate|Error compiling model|Failed to Compile and save Model",
    "React Native's bundler (Metro)": r"SyntaxError:? \S{0,300}\.tflite|Unable to resolve (module )?\S{0,300}\.tflite",
    "MediaPipe": r"(?i)mediapipe|CalculatorGraph::",
}
"""Each tool's name, and a pattern that gives it away."""

TOOL_PATTERNS = {
    "left_on_cpu": (
        r"(?P<op>[A-Z][A-Z0-9_]{1,40}) '(?P<name>[^'\n]{0,500})' is not supported on the NPU[^\n]{0,99}"
        r"(?:\s+- (?P<why>[^\n]{1,300}(?:\n[ \t]+[^\n]{1,300}){0,8}))?",
        r"unsupported TensorFlow Lite semantics for (?P<op>[A-Z][A-Z0-9_]{1,40}) '(?P<name>[^'\n]{0,500})'[^\n]{0,99}"
        r"(?:\s+- (?P<why>[^\n]{1,300}))?",
        r"\(supported operators\) operator: ?(?P<op>[A-Z][A-Z0-9_]{1,40}),? ofm: ?(?P<name>[^\n]{0,500})"
        r"(?:\s+Reason: (?P<why>[^\n]{1,300}))?",
        r"(?m)^(?P<op>[A-Z][A-Z0-9_]{1,40}) +(?P<count>#) +(?P<why>(?:Operation|Tensor|Filter|Attempting)[^\n]{1,200})",
        r"Operator (?P<op>[A-Z][A-Z0-9_]{1,40}) \(v#\) refused by NNAPI delegate: (?P<why>[^\n]{1,300})",
        r"TfLiteArmnn\w{0,20}: (?P<op>[A-Z][A-Z0-9_]{1,40}): not supported by armnn:? ?(?P<why>[^\n]{0,300})",
    ),
    "mixed_ranks": (r"(?P<layer>\w{1,40})QueueDescriptor: Tensors \w+ & \w+ must have the same number of dimensions",),
    "float_outputs": (r"element_type\(\) == Tensor::ElementType::kFloat32",),
    "io_type": (
        r"Type mismatch for (?P<side>input|output) tensor .{0,200}?\. "
        r"Requested (?:one of these types: )?(?P<wanted>[\w/]+), "
        r"got (?:kTfLite)?(?P<got>\w+)",
        r"Element type (?P<got>\w+) is not supported",
        r"TensorBuffer does not support data type: (?P<got>\w+)",
    ),
    "open_dimension": (r"does not match expected ranked tensor type \w+\[[\d, ]{0,60}-1[\d, \-]{0,60}\]",),
    "io_count": (r"Models? (?:are|is) (?:assumed|expected) to have a single input",),
    "io_rank": (
        r"Only 4D tensors in BHWD layout are supported",
        r"(?:In|Out)put tensor (?:at index # )?is expected to have (?P<wanted>#) dimensions, found #",
    ),
    "labels": (
        r"Label number (?P<given>#) mismatch the shape on axis #",
        r"Mismatch between number of labels \((?P<given>#)\)",
    ),
    "not_quantized": (r"Model not quantized",),
    "bundler": (r"SyntaxError:? \S{0,300}\.tflite", r"Unable to resolve (?:module )?\S{0,300}\.tflite"),
    "tool_error": (
        r"NN API returned error \w{1,60}[^\n]{0,200}",
        r"Internal compiler error[^\n]{0,99}|Compilation failed: [^\n]{1,200}",
        r"Error compiling model[^\n]{0,300}|Failed to Compile and save Model",
        r"(?:CoreML|NNAPI) delegate: 0 nodes delegated out of #",
        r"RET_CHECK failure \([^)]{1,200}\) (?!tensor\.element_type)[^\n]{1,200}",
        r"\w{1,40}QueueDescriptor: (?!Tensors \w+ & \w+ must have the same number)[^\n]{1,300}",
    ),
}


BUNDLER_ADVICE = "Add 'tflite' to resolver.assetExts in metro.config.js, and start Metro again with --reset-cache."

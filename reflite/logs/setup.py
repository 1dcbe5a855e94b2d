"""Messages that state their own cause, whatever the model: a build that lacks something, or a call out of order."""

from typing import NamedTuple


class Setup(NamedTuple):
    pattern: str
    """# stands for a number."""
    title: str
    remedy: str


# Libraries that a runtime only looks for, and does without.
_OPTIONAL = r"(?![\w/.\-]{0,200}(?:lib(?:cu|nv|OpenCL|GLES|vndk|neuralnetworks|penguin|magtsync|hdfs)|cudart))"
_LIBRARY = rf"(?<![\w/.+\-]){_OPTIONAL}[\w/.+\-]{{1,200}}"
BUILD = {
    "page_size": Setup(
        r"(?i)not 16 ?KB aligned|16 ?KB (?:page|devices|align)|(?:p_align|program alignment) \(#\) cannot be smaller",
        "a native library is not built for pages of 16 KB",
        "Move to com.google.ai.edge.litert 1.4.0 or later, or link your own library with -Wl,-z,max-page-size=16384.",
    ),
    "system_too_old": Setup(
        r"version .(?:GLIBCXX|GLIBC|CXXABI)_[\d.]{1,12}' not found|cannot locate symbol \"\w{1,99}\"",
        "the runtime's library was built for a newer system, or for other libraries, than it finds",
        "Install a build for this system's release: an older package, or one built here. Or upgrade the system.",
    ),
    "processor": Setup(
        r"wrong ELF class: \w+|is (?:32|64)-bit instead of (?:32|64)-bit|incompatible architecture|"
        r"not a supported wheel on this platform|is not a valid Win32 application|[Bb]uilding for '?iOS.[Ss]imulator",
        "a native library is built for another processor or Python",
        "Install or package the library for the device's own architecture, and for this version of Python.",
    ),
    "numpy": Setup(
        r"compiled using NumPy 1\.x cannot be run in|_ARRAY_API not found|numpy\.core\.multiarray failed to import|"
        r"module compiled against API version \w+",
        "the runtime's package was built for another NumPy",
        "With tflite-runtime, install 'numpy<2' (or a newer NumPy, if yours is the older). Or move to ai-edge-litert.",
    ),
    "no_package": Setup(
        r"No module named '?(?:tflite_runtime|ai_edge_litert|tensorflow\.lite|tflite_support)[\w.]*'?|"
        r"(?:No matching distribution found for|satisfies the requirement) (?:tflite|ai.edge.litert)[\w\-]*",
        "the runtime's package is not installed for this Python, or has no build for it",
        "Install it with the Python that runs the script: a virtual environment does not see the system's packages. "
        "For a recent Python, use ai-edge-litert in place of tflite-runtime.",
    ),
    "stripped_class": Setup(
        r"(?:NoClassDefFoundError|ClassNotFoundException|Missing class|class file for|Cannot access class).{0,60}?"
        r"org.tensorflow.lite[\w./$]*",
        "a class of the TFLite library is missing from the app",
        "Add the dependency that holds it (for GpuDelegateFactory, the gpu-api package) at the same version as the "
        "others. In a release build, keep org.tensorflow.lite.** from R8.",
    ),
    "twice": Setup(
        r"Duplicate class org\.tensorflow\.lite[\w.$]*|# files found with path '[\w/\-]{0,40}libtensorflowlite\w*\.so|"
        r"duplicate symbol '?_?TfLite\w+|Namespace 'org\.tensorflow\.lite[\w.]*' (?:is )?used in",
        "the app is built with two copies of the TFLite library",
        "Keep one: exclude org.tensorflow:tensorflow-lite or com.google.ai.edge.litert from what brings in the other.",
    ),
    "no_library": Setup(
        rf"dlopen failed: library \"{_LIBRARY}\" not found|{_LIBRARY}: cannot open shared object file|"
        r"Failed to load dynamic library \S{1,200}|Library not loaded: \S{1,200}|DllNotFoundException:? \S{1,99}|"
        r"DLL load failed|Failed to load native TensorFlow Lite methods|couldn't find \"lib\w{1,60}\.so\"|"
        r"No dispatch library found|UnsatisfiedLinkError(?!: (?:dlopen failed|No implementation))",
        "a native library did not load",
        "Package or install that library for the device's architecture, with what it depends on, where the app looks.",
    ),
    "no_symbol": Setup(
        r"Failed to lookup symbol '?\w{0,99}'?|undefined symbol: \S{1,200}|"
        r"No implementation found for \w+ org\.tensorflow|"
        r"undefined reference to .{1,200}?'|Undefined symbols? for architecture \w+|unresolved external symbol",
        "a function of a native library is not linked into the app",
        "Link the library that holds it, from the same release as the headers and the other libraries. If only an "
        "iOS release build fails, set Strip Style to Non-Global Symbols.",
    ),
    "no_delegate": Setup(
        r"Failed to load delegate from \S{1,200}",
        "a delegate's library did not load, or did not find its device",
        "Check that the library is installed, that the device is plugged in, and that this user may open it.",
    ),
    "too_large": Setup(
        r"region .\w{1,40}' overflowed(?: by # bytes)?|will not fit in region .\w{1,40}'",
        "the program does not fit the board's memory, so it does not link",
        "For RAM, shrink the arena, and declare the model's array const so that it stays in flash. For flash, "
        "register only the ops that the model uses, or quantize it.",
    ),
    "no_header": Setup(
        r"(?:tensorflow/lite|flatbuffers)/[\w/]{1,99}\.h'?(?:: No such file| file not found)",
        "the code includes a header that the installed library does not have",
        "Use the library's release that the code was written for, or add its include path. Newer Micro has no "
        "all_ops_resolver.h, version.h or micro_error_reporter.h: use MicroMutableOpResolver and MicroPrintf.",
    ),
    "other_api": Setup(
        r"(?:no matching (?:function|constructor) for|is not a member of|has no member named|no member named|"
        r"does not name a type|is private within).{0,99}?tflite::[\w:]{1,99}|"
        r"tflite::[\w:<>]{1,99}[^']{0,99}' (?:has no member named|is private within|has not been declared)",
        "the code does not compile, since it was written for another release of the TFLite library or its compiler",
        "Use the releases that the code was written for, or start from the installed library's own example. Newer "
        "Micro takes no ErrorReporter, and registers ops with MicroMutableOpResolver<N> and its Add methods.",
    ),
}
"""These fail before any model is opened. The most telling come first."""

CALLS = {
    "thread": Setup(
        r"GpuDelegate must run on the same thread where it was initialized",
        "the app calls the GPU delegate from another thread than the one that made it",
        "Create the delegate and the interpreter on the thread, or in the isolate, that runs them.",
    ),
    "unallocated": Setup(
        r"Tensor is unallocated|Invoke called on model that is not ready|Tensor hasn't been allocated|"
        r"Must call allocateTensors",
        "the app uses the interpreter before its tensors are allocated",
        "Call allocate_tensors() after loading, and after each resize. If that call failed, its error is the cause.",
    ),
    "no_data": Setup(
        r"Tensor data is null",
        "the app reads a tensor that holds no data",
        "Call allocate_tensors() first, and read by the index in get_output_details(). To read an inner tensor, create "
        "the interpreter with experimental_preserve_all_tensors=True.",
    ),
    "held_view": Setup(
        r"at least 1 reference to internal data",
        "the app still holds a view of a tensor, or shares the interpreter between threads",
        "Keep no array from tensor()() across calls: copy it, or use get_tensor. Give each thread its own interpreter.",
    ),
    "closed": Setup(
        r"Interpreter has already been closed|Invalid handle to Interpreter",
        "the app uses an interpreter that it has closed",
        "Close it only once no frame can still arrive, and make a new one after that.",
    ),
    "no_such_tensor": Setup(
        r"Invalid (?:input|output) Tensor index: #|Invalid tensor index # exceeds max tensor index",
        "the app asks for more inputs or outputs than the model has",
        "It was written for another model. `reflite info` lists this one's inputs and outputs.",
    ),
    "heap_buffer": Setup(
        r"Model ByteBuffer should be either a MappedByteBuffer",
        "the app passes the model in a buffer on the Java heap",
        "Map the file, or copy it into ByteBuffer.allocateDirect(size).order(ByteOrder.nativeOrder()).",
    ),
    "misaligned": Setup(
        r"supplied buffer is not #-bytes aligned",
        "the model's bytes lie at an address that a 32-bit processor cannot read them from",
        "Copy them into an aligned buffer, or declare the array alignas(16). In a .task or an APK, the model must be "
        "stored uncompressed and aligned: get a newer bundle, or run zipalign.",
    ),
    "java_type": Setup(
        r"DataType error: cannot resolve DataType of \S{1,99}",
        "the app passes an object that the Java API cannot read as a tensor",
        "Pass a ByteBuffer (a TensorBuffer's or TensorImage's .buffer), or an array of a primitive type.",
    ),
    "no_file": Setup(
        r"Could not open '[^']{0,300}'|FileNotFoundException: \S{1,200}\.tflite|"
        r"Unable to load asset:? \S{1,200}\.tflite",
        "the app does not find the model's file",
        "Check the path against the folder that the app runs in, and that the build packages the file as an asset.",
    ),
    "arena": Setup(
        r"Failed to (?:allocate (?:tail |temp )?memory|resize buffer)\. Requested: #, available #, missing: #|"
        r"Arena size is too small for (?:all|activation) buffers\. Needed # but only #(?: was available)?",
        "TFLite Micro's arena is too small",
        "Enlarge it. The log counts only the request that failed; `reflite explain MODEL --runtime micro` gives the "
        "whole size.",
    ),
}
"""By kind of claim."""

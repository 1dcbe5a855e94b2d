import pytest

import reflite
from examples.build import classifier, sound, weights, wide_bias
from tests.caller.test_info import planar_int8

TYPES = (
    "Cannot convert between a TensorFlowLite tensor with type INT8 and a Java object of type [[F (which is compatible "
    "with the TensorFlowLite type FLOAT32).\n\tat org.tensorflow.lite.TensorImpl.{}(TensorImpl.java:1)"
)
BYTES = "Cannot copy to a TensorFlowLite tensor (image) with 6912 bytes from a Java Buffer with 1228800 bytes."
SHAPES = "Cannot copy between a TensorFlowLite tensor with shape [1, 3] and a Java object with shape [1, 3, 4]."


def newest_dense():
    b = reflite.ModelBuilder()
    return b.build(b.op("FULLY_CONNECTED", b.input("x", [1, 8]), weights(4, 8), None, op_version=12))


@pytest.mark.parametrize(
    ("model", "log", "code", "node", "words"),
    [
        (sound, "OSError: libvx.so: cannot open shared object file", "build", None, "model has no part"),
        (sound, "ImportError: libm.so.6: version `GLIBC_2.29' not found", "build", None, "newer system"),
        (sound, "dlerror: libcudart.so.11.0: cannot open shared object file", "unexplained", None, "cannot read"),
        (sound, "ValueError: Cannot set tensor: Tensor is unallocated.", "app-setup", None, "allocated"),
        (sound, "Error in layer 'PoolingLayerBuilder (MEAN)_1'", "named-in-log", 1, "MEAN"),
        (sound, "Error: layer of type FullyConnected is refused", "named-in-log", 2, "FULLY_CONNECTED"),
        (sound, "Error: the mean of the node's frames is low", "unexplained", None, "cannot read"),
        (sound, "Label number 6 mismatch the shape on axis 1", "input-mismatch", None, "6 labels"),
        (sound, "error: 'Register_ADD' is not a member of 'tflite::ops::micro'", "build", None, "does not compile"),
        (sound, "E/tflite: The supplied buffer is not 4-bytes aligned", "app-setup", None, "32-bit"),
        (sound, SHAPES, "input-mismatch", None, "is a classifier"),
        (
            newest_dense,
            "Invalid argument(s): Unable to create interpreter.",
            "unexplained",
            None,
            "12 of FULLY_CONNECTED",
        ),
        (sound, "FAILURE: Build failed with an exception.\n> minSdk is too low", "build", None, "model has no part"),
        (sound, "Error: odd\n at org.tensorflow.lite.Tensor.copyTo(T.java:1)", "unexplained", None, "output is read"),
        (sound, "plugin error: wanted (1, 8, 8, 3), found (1, 3, 8, 8)", "input-mismatch", None, "channels-first"),
        (sound, "plugin.cc:200 error: length 192 is not 768", "input-mismatch", None, "right shape in uint8"),
        (classifier, BYTES, "input-mismatch", None, "640x480 RGBA"),
        (planar_int8, TYPES.format("copyTo"), "input-mismatch", None, "model's output"),
        (planar_int8, TYPES.format("setTo"), "input-mismatch", None, "model's input"),
        (planar_int8, "TensorBuffer does not support data type: INT8", "interface", None, "input of type int8"),
    ],
)
def test_a_log_is_held_against_the_file(model, log, code, node, words):
    first = reflite.explain(model(), log=log, static=True).faults[0]
    assert (first.code, first.node) == (code, node)
    assert words in first.message


def test_a_version_in_micros_message_dates_the_library():
    def title(version):
        log = f"Didn't find op for builtin opcode 'MEAN'{version}\nFailed to get registration from op code MEAN"
        return reflite.explain(sound(), log=log, static=True).faults[0].title

    assert " old" in title(" version '1'") and " old" not in title("")


@pytest.mark.parametrize("model", [sound, wide_bias])
@pytest.mark.parametrize("log", ["FATAL: the pump failed", "Error: op FullyConnected", "CMake Error at x.txt"])
def test_fix_is_not_sound_after_a_log_that_it_cannot_answer(model, log):
    assert not reflite.fix(model(), log=log, only=["bias-rank"]).is_sound


def test_a_log_about_a_float_input_is_not_about_a_model_without_one():
    b = reflite.ModelBuilder()
    model = b.build(b.op("ABS", b.input("x", [1, 4], "int32")))
    log = "Input tensor has type float32: it requires specifying NormalizationOptions metadata"
    assert [each.code for each in reflite.explain(model, log=log, static=True).faults] == ["foreign-log"]

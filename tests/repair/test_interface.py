import numpy as np
import pytest

import reflite
from examples.build import sound, tiny_llm, weights
from tests.caller.test_got import outputs
from tests.caller.test_info import planar_int8
from tests.diagnose.test_gallery import EXAMPLES
from tests.support import draw


def ops(model):
    return [node.op for node in model.main.nodes]


def test_transposes_cancel_through_arithmetic_and_padding():
    b = reflite.ModelBuilder()
    x = b.op("SUB", b.input("image", [None, 3, 6, 8]), weights(3, 1, 1))
    x = b.op("TRANSPOSE", b.op("PAD", x, [[0, 0], [0, 0], [1, 1], [2, 0]]), [0, 2, 3, 1])
    y = b.op("TRANSPOSE", b.op("CONV_2D", x, weights(2, 3, 3, 3), weights(2)), [0, 3, 1, 2])
    model = b.build(b.op("LOGISTIC", y, name="mask"))
    fixed, x = reflite.fix(model, layout="nhwc").model, draw([1, 3, 6, 8])
    assert ops(fixed) == ["SUB", "PAD", "CONV_2D", "LOGISTIC"]
    (image,), (mask,) = reflite.info(fixed).inputs, reflite.info(fixed).outputs
    assert (image.name, tuple(image.shape), mask.name) == ("image", (None, 6, 8, 3), "mask")
    wanted = outputs(model, x).transpose(0, 2, 3, 1)
    np.testing.assert_allclose(outputs(fixed, x.transpose(0, 2, 3, 1)), wanted, atol=1e-6)


def test_other_types_keep_the_real_values_and_replace_conversions():
    x = draw([1, 3, 12, 16], np.int8)
    stored = outputs(planar_int8(), x).astype(int)
    unsigned = reflite.fix(planar_int8(), io="uint8").model
    assert np.array_equal(outputs(unsigned, (x.astype(int) + 128).astype(np.uint8)), stored + 128)
    floats = reflite.fix(planar_int8(), [x], io="float32", layout="nhwc").model
    assert ops(floats) == ["CONV_2D"]
    got = outputs(floats, x.transpose(0, 2, 3, 1) * np.float32(2 / 255))
    np.testing.assert_allclose(got, (stored - 5) * 0.02, atol=0.011)


def test_scales_come_from_samples_and_are_never_guessed():
    with pytest.raises(reflite.UsageError, match="--samples"):
        reflite.fix(sound(), io="int8")
    fixed = reflite.fix(sound(), samples=[draw([1, 8, 8, 3], low=0, high=4, seed=n) for n in range(3)], io="int8")
    assert reflite.info(fixed.model).inputs[0].quant.scale == pytest.approx(4 / 255, rel=0.02)


def test_a_model_that_has_the_interface_stays():
    assert reflite.fix(sound(), io="float32", layout="nhwc").model is None
    with pytest.raises(reflite.UsageError, match="no image"):
        reflite.fix(tiny_llm(), layout="nhwc")


def test_a_later_repair_does_not_undo_the_type_that_was_asked_for():
    model, options = EXAMPLES["shared-scale"]
    assert reflite.fix(model, **options).applied
    fixed = reflite.fix(model, io="uint8", **options)
    assert {end.dtype for end in reflite.info(fixed.model).outputs} == {np.dtype("uint8")}
    assert not fixed.is_sound

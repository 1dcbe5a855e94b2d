import numpy as np
import pytest

import reflite
from reflite.measure.gap import gap_between
from tests.support import Fed, one_op

LARGEST = np.finfo(np.float32).max


def agrees(op, x, *operands, theirs):
    model, inputs = one_op(op, Fed(np.float32(x)), *operands)
    return reflite.diff(model, inputs, against=lambda content, given: [np.float32(theirs)]).agrees


def test_clamped_infinity_is_no_difference_and_hides_none():
    assert gap_between(np.float32([-LARGEST, 1]), np.float32([-np.inf, 1])).error == 0
    assert gap_between(np.float32([-LARGEST, 1]), np.float32([-LARGEST, 2])).error == 0.5
    assert gap_between(np.float32([LARGEST]), np.float32([-np.inf])).error == np.inf


@pytest.mark.parametrize(("theirs", "expected"), [(6e-8, True), (1e-3, False)])
def test_a_sum_that_cancels_is_judged_by_its_terms(theirs, expected):
    assert agrees("MEAN", [1, -1], [0], theirs=theirs) is expected


def test_a_large_operand_excuses_nothing_where_nothing_cancels():
    assert not agrees("SOFTMAX", [-1e9, 0, 0], theirs=[0, 0.4, 0.6])


def test_every_target_option_works_in_every_command(cli):
    model, _ = one_op("SUM", Fed(np.ones((1, 4, 4, 4), np.float32)), [1, 2])
    reflite.save(model, "m.tflite")
    target = "--runtime litert@2.4 --backend opencl --precision fp16 --driver ieee --max-delegated-partitions 2"
    for command in "explain", "fix --output f.tflite", "diff", "shapes", "gpu", "run", "reduce --output r.tflite":
        assert cli(*command.split(), "m.tflite", *target.split()).status == 0, command
    assert cli("fuzz", "--cases", 2, "--jobs", 1, "--op", "ABS", *target.split()).status == 0

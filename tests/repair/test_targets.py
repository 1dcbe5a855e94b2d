"""One file for several targets, and what the report says of its grounds."""

import shlex
from dataclasses import replace

import numpy as np
import pytest

import reflite
from examples.build import int64_pad
from reflite.targets.names import name_of, targets_named
from reflite.targets.target import Target
from tests.diagnose import faults
from tests.diagnose.faults import chain, node
from tests.support import assert_same, draw, run_official

TARGETS = ["cpu", "2.7", "opencl+fp32", "litert-gpu+fp32", "micro"]


def troubled_everywhere():
    padded = node("PAD", np.array([[0, 0], [1, 1], [0, 0], [0, 0]], np.int64))
    shuffled = node("RESHAPE", [1, 6, 4, 2, 4]), node("TRANSPOSE", [0, 1, 2, 4, 3]), node("RESHAPE", [1, 6, 4, 8])
    return chain([1, 4, 4, 8], padded, node("GELU"), *shuffled, node("LOG_SOFTMAX"))


def test_the_command_that_check_suggests_repairs_all_that_it_found(cli, tmp_path):
    reflite.save(model := troubled_everywhere(), "m.tflite")
    before = cli("check", "m.tflite", "--jobs", "1", "--target", ",".join(TARGETS)).out
    assert before.count("fixable") >= 2
    cli(*shlex.split(before.partition("Fix: reflite ")[2]))
    assert reflite.check("fixed.tflite", targets=TARGETS).passed
    fixed, x = reflite.load("fixed.tflite"), [draw([1, 4, 4, 8])]
    assert [reflite.gpu(fixed, delegate=each).verdict.outcome for each in ("gpu", "litert-gpu")] == ["full"] * 2
    assert_same(run_official(fixed, x)[0], run_official(model, x)[0])


def test_a_name_is_read_back_as_its_target():
    for name in [*TARGETS, "2.14+mali+fp16", "gpu"]:
        (target,) = targets_named(name).values()
        assert list(targets_named(name_of(target)).values()) == [target]
    assert name_of(Target.of(max_delegated_partitions=3)) is None


def test_the_report_says_when_the_truth_is_not_the_original():
    def verification(model, **options):
        return str(reflite.fix(model, static=True, **options).applied[0].verification)

    assert "TensorFlow ops computed by their definitions" in verification(chain([9], node("FlexErf", shape=[9])))
    assert "(LOGISTIC) computing what is meant, not the original" in verification(faults.wrong_logistic_scale())
    assert "not the original" not in verification(int64_pad(), runtime="2.11")


def test_a_target_that_stays_wrong_is_no_success(cli):
    b = reflite.ModelBuilder()
    reflite.save(b.build(b.op("BITCAST", b.input("x", [1, 2], "int16"), dtype="int32")), "m.tflite")
    assert cli("fix", "m.tflite", "--delegate", "litert-gpu", "--static", "--output", "out.tflite").status == 1
    assert cli("fix", "m.tflite", "--static", "--output", "out.tflite").status == 0


@pytest.mark.parametrize(("source", "wide", "runtime"), [("int32", "int64", "micro"), ("float32", "float16", "2.11")])
def test_an_output_changes_its_type_only_where_the_file_cannot_run(source, wide, runtime):
    model = chain([1, 4], node("CAST", dtype=source), node("CAST", dtype=wide))
    fixed = reflite.fix(model, runtime=runtime, static=True)
    assert [y.dtype for y in reflite.run(fixed.model)] == [source]
    assert f"was {wide} 1x4, and is {source} 1x4" in fixed.changes.interface[0]
    on_a_gpu = reflite.fix(model, delegate="gpu", static=True).model or model
    assert [y.dtype for y in reflite.run(on_a_gpu)] == [wide]


def test_check_refuses_a_model_that_is_no_file():
    with pytest.raises(reflite.UsageError, match=r"reflite\.save"):
        reflite.check(int64_pad())


def test_a_node_that_fills_a_recurrent_state_gets_the_advice_for_state():
    """A state of zeros needs no such node, and is repaired."""
    b = reflite.ModelBuilder()
    b.op("DEQUANTIZE", np.ones([1, 2], np.float16), dtype="float32")
    state = b.variable([1, 2])
    b.nodes[0] = replace(b.nodes[0], outputs=(state.index,))
    model = b.build(b.op("SVDF", b.input("x", [1, 3]), draw([2, 3]), draw([2, 1]), None, state, rank=1))
    advice = {stay.op: stay.advice for stay in reflite.fix(model, runtime="micro", static=True).stays}
    assert "Pass the state in and out" in advice["DEQUANTIZE"]

"""A repair does no harm, and assumes nothing unasked. The official runtime or the emulator is the judge."""

import io
import zipfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from flatbuffers import flexbuffers

import reflite
from examples.build import int64_pad
from reflite import ModelBuilder
from reflite.rewrites import decompose
from tests.diagnose.faults import chain, conv, node
from tests.support import Q, assert_same, draw, run_official

fix = partial(reflite.fix, static=True)
IN_FLOAT16 = {"delegate": "gpu", "backend": "opencl", "precision": "fp16"}


def summaries(fixed):
    return "; ".join(attempt.summary for attempt in fixed.applied)


def reasons(fixed):
    return "; ".join(reason for stay in fixed.stays for reason in stay.declined)


def test_integers_of_any_size_stay_exact_unless_the_user_vouches_for_them():
    b = ModelBuilder()
    gap = b.op("SUB", b.input("now", [1, 8], "int32"), b.input("then", [1, 8], "int32"))
    model = b.build(b.op("TANH", b.op("CAST", gap, dtype="f")))
    declined = fix(model, targets="opencl+fp32")
    assert declined.model is None
    assert "--assume small-integers" in reasons(declined)
    assert "SUB on floats" in summaries(fix(model, targets="opencl+fp32", assume="small-integers"))
    with pytest.raises(reflite.UsageError, match="small-integers or finite"):
        fix(model, assume="small")


def test_ids_are_bounded_by_their_table():
    b = ModelBuilder()
    ids = b.input("ids", [1, 8], "int32")
    model = b.build(b.op("GATHER", draw([50, 4]), ids), b.op("CAST", b.op("ADD", ids, 1), dtype="f"))
    assert "ADD on floats" in summaries(fix(model, **IN_FLOAT16))


def test_a_dropped_row_may_hold_nan():
    b = ModelBuilder()
    rows = b.op("TANH", b.input("x", [6, 4]))
    model = b.build(b.op("UNSORTED_SEGMENT_SUM", rows, b.input("ids", [6], "int32"), np.int32(2)))
    assert "--assume finite" in reasons(fix(model, runtime="micro"))
    assert fix(model, runtime="micro", assume="finite").model


def test_a_test_for_nan_stays_on_the_cpu():
    model = chain([1, 5, 6], lambda b, x: b.op("SELECT", b.op("NOT_EQUAL", x, x), draw([1, 5, 6]), x, dtype="f"))
    fixed = fix(model, targets="litert-gpu+fp32")
    assert fixed.model is None
    assert "tests for NaN" in reasons(fixed)


def test_only_a_size_that_the_user_gave_is_pinned():
    model = chain([1, None, None, 3], conv(3, 8), node("ARG_MAX", np.int32(3), dtype="int32", output_type="int32"))
    assert "--shape" in reasons(fix(model, **IN_FLOAT16))
    sized = fix(model, shapes={0: (1, 6, 8, 3)}, **IN_FLOAT16).model
    assert sized.main.tensors[sized.main.inputs[0]].open_shape == (1, 6, 8, 3)


def test_a_repair_beside_an_open_size_leaves_it_open():
    b = ModelBuilder()
    words, table = b.input("words", [1, None, 4]), b.input("table", [1, 1, 1, 64])
    model = b.build(b.op("ABS", words), b.op("BROADCAST_TO", table, [1, 2, 3, 64]))
    fixed, inputs = fix(model, **IN_FLOAT16).model, [draw([1, 7, 4]), draw([1, 1, 1, 64])]
    assert fixed.main.tensors[fixed.main.inputs[0]].open_shape == (1, None, 4)
    assert_same(run_official(fixed, inputs)[0], np.abs(inputs[0]), 0)


@pytest.mark.parametrize("gain", [0, 1e-3, 300])
@pytest.mark.parametrize(
    "layer", [node("L2_NORMALIZATION"), node("LOCAL_RESPONSE_NORMALIZATION", radius=2, bias=1, alpha=1, beta=0.5)]
)
def test_values_are_scaled_before_they_are_squared(layer, gain):
    model, x = chain([1, 2, 2, 16], layer), [draw([1, 2, 2, 16]) * np.float32(gain)]
    fixed = fix(model, **IN_FLOAT16).model
    assert_same(reflite.run(fixed, x, **IN_FLOAT16)[0], run_official(model, x, "builtin")[0], 0.01)


def test_a_rewrite_that_narrows_the_range_is_caught_on_larger_inputs(monkeypatch):
    def unscaled(b):
        squares = b.op("SUM", b.op("SQUARE", b.operand(0)), [3], keep_dims=True)
        return b.op("DIV", b.operand(0), b.op("MAXIMUM", b.op("SQRT", squares), 1e-6))

    monkeypatch.setitem(decompose._FLOAT_FORMS, "L2_NORMALIZATION", unscaled)
    fixed = fix(chain([1, 2, 2, 64], node("L2_NORMALIZATION")), **IN_FLOAT16)
    assert fixed.model is None
    assert "128 times larger" in str(fixed.rejected[0].verification)


@pytest.mark.parametrize("order", [1, -1])
def test_a_loud_sample_is_not_cured_at_the_cost_of_a_quiet_one(order):
    def normalized(b, x):
        mean = b.op("MEAN", b.op("SQUARE", x), [3], keep_dims=True)
        return b.op("MUL", x, b.op("RSQRT", b.op("ADD", mean, 1e-3)))

    model, x = chain([1, 1, 4, 32], normalized), draw([1, 1, 4, 32])
    samples = [[x * np.float32(8000)], [x * np.float32(0.05)]][::order]
    fixed = reflite.fix(model, samples=samples, **IN_FLOAT16).model or model
    quiet = samples[::order][1]
    assert_same(reflite.run(fixed, quiet, **IN_FLOAT16)[0], run_official(model, quiet)[0], 0.03)


@pytest.mark.parametrize("delegate", ["gpu", "litert-gpu"])
def test_large_indices_are_exact_in_float16(delegate):
    b = ModelBuilder()
    model = b.build(b.op("GATHER_ND", b.input("x", [1, 64, 64, 4]), b.input("points", [1, 1, 3, 3], "int32")))
    inputs = [draw([1, 64, 64, 4]), np.int32([[[[0, 63, 63], [0, 33, 1], [0, 0, 0]]]])]
    options = IN_FLOAT16 if delegate == "gpu" else {"delegate": delegate, "precision": "fp16"}
    fixed = fix(model, inputs, max_growth=1000, **options).model
    assert_same(reflite.run(fixed, inputs, **options)[0], run_official(model, inputs)[0], 1e-3)


def test_what_worked_on_opengl_still_does():
    model = chain([1, 4, 4, 8], node("TANH"), node("L2_NORMALIZATION"))
    fixed = fix(model, delegate="gpu").model
    for backend in ("opencl", "opengl"):
        report = reflite.gpu(fixed, backend=backend)
        assert (report.expect, report.verdict.outcome) == ("right", "full")


def test_the_arena_is_bounded_and_reported():
    b = ModelBuilder()
    model = b.build(b.op("UNSORTED_SEGMENT_MAX", b.input("x", [96, 8]), b.input("ids", [96], "int32"), np.int32(48)))
    bounded = fix(model, runtime="micro", assume="finite", max_growth=40)
    assert "the arena would grow" in str(bounded.rejected[0].verification)
    changes = fix(model, runtime="micro", assume="finite", max_growth=1000).changes
    assert changes.after.arena_bytes > 40 * changes.before.arena_bytes


def test_the_report_opens_with_the_verdict_and_gives_the_costs(cli):
    reflite.save(int64_pad(), "m.tflite")
    text = cli("fix", "m.tflite", "--only", "int64-paddings", "--output", "out.tflite").out
    assert text.startswith("Result: right, measured")
    assert "time on this CPU" in text


def zipped(**members):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, data in members.items():
            archive.writestr(name.replace("_", "."), data)
    return content.getvalue()


def test_a_bundle_keeps_its_other_members_and_its_permissions(cli):
    inner = zipped(labels_txt=b"cat", m_tflite=reflite.to_bytes(int64_pad()))
    Path("app.task").write_bytes(zipped(notes_txt=b"hello", inner_task=inner))
    Path("app.task").chmod(0o600)
    cli("fix", "app.task", "--runtime", "2.11", "--static", "--output", "out.task")
    outer = zipfile.ZipFile("out.task")
    assert outer.read("notes.txt") == b"hello"
    assert zipfile.ZipFile(io.BytesIO(outer.read("inner.task"))).read("labels.txt") == b"cat"
    assert not fix("out.task", runtime="2.11").remaining
    assert Path("out.task").read_bytes().index(b"TFL3") % 64 == 4
    assert Path("out.task").stat().st_mode == Path("app.task").stat().st_mode


@pytest.mark.parametrize("name", ["out.task", "out.apk", "out.litertlm"])
def test_a_bare_model_is_not_given_a_bundles_name(name, tmp_path):
    with pytest.raises(reflite.UsageError, match=r"out\.tflite"):
        fix(int64_pad(), runtime="2.11", output=tmp_path / name)


def test_npu_bytecode_is_never_moved():
    options = bytes(flexbuffers.Dumps({"bytecode_offset": 4096, "bytecode_size": 4}))
    model = chain([4], node("DISPATCH_OP", shape=[4], custom_options=options))
    content = reflite.to_bytes(model).ljust(4096, b"\0") + b"code"
    assert reflite.to_bytes(reflite.load(content)) == content
    with pytest.raises(reflite.RefliteError, match="NPU bytecode"):
        reflite.to_bytes(replace(reflite.load(content), description="edited"))


def test_a_late_winner_is_found_in_float16():
    model = chain([1, 1, 2, 5000], node("ABS"), node("ARG_MAX", np.int32(3), dtype="int32", output_type="int32"))
    x = np.zeros([1, 1, 2, 5000], "f")
    x[0, 0, 0, [2051, 4000]] = x[0, 0, 1, 4999] = 1
    fixed = fix(model, **IN_FLOAT16).model
    assert reflite.run(fixed, [x], **IN_FLOAT16)[0].ravel().tolist() == [2051, 4999]


def test_a_late_class_is_marked_in_float16():
    b, ids = ModelBuilder(), np.int32([[2049, 2998, 3001, -1]])
    model = b.build(b.op("ONE_HOT", b.input("ids", [1, 4], "int32"), np.int32(3001), 1.0, 0.0, dtype="f", axis=-1))
    fixed = fix(model, **IN_FLOAT16).model
    assert np.array_equal(reflite.run(fixed, [ids], **IN_FLOAT16)[0], ids[..., None] == np.arange(3001))


@pytest.mark.parametrize(("huge", "delegate"), [(-3e38, "litert-gpu"), (-1e9, "litert-gpu"), (-3e38, "gpu")])
def test_a_float_mask_is_bounded_whatever_it_holds(huge, delegate):
    """For OpenGL, the repair's own nodes need other forms."""
    b, options = ModelBuilder(), {"delegate": delegate, "precision": "fp16"}
    logits, shut = b.input("x", [1, 1, 4, 4]), b.op("SUB", 1.0, b.input("mask", [1, 1, 4, 4]))
    model = b.build(b.op("SOFTMAX", b.op("ADD", logits, b.op("MUL", shut, huge))))
    inputs = [draw([1, 1, 4, 4]), np.float32([[[[1, 1, 0, 0], [0, 0, 0, 0], [0.25, 0.5, 0.5, 0], [1, 0.999, 1, 0]]]])]
    fixed = fix(model, **options).model
    assert_same(reflite.run(fixed, inputs, **options)[0], run_official(model, inputs)[0], 0.005)


def test_samples_of_two_lengths_keep_that_axis_open():
    model = chain([1, None, 8], node("MUL", 2.0), node("CUMSUM", np.int32(1)))
    fixed = fix(model, samples=[[draw([1, 5, 8])], [draw([1, 7, 8])]], **IN_FLOAT16)
    assert not fixed.rejected
    assert "leaves open" in reasons(fixed)
    assert fix(model, samples=[[draw([1, 5, 8])]] * 2, **IN_FLOAT16).model


def test_the_least_of_positive_distances_is_no_spare_lane():
    model, x = chain([1, 5], node("ARG_MIN", np.int32(1), dtype="int32", output_type="int32")), [[3, 2, 1, 4, 5]]
    fixed = fix(model, delegate="litert-gpu").model
    assert reflite.run(fixed, [np.float32(x)], delegate="litert-gpu")[0].tolist() == [2]


def test_steps_beyond_float16_are_not_counted_in_it():
    b = ModelBuilder()
    model = b.build(b.op("QUANTIZE", b.input("x", [1, 5], "int16", Q(6e-5)), dtype="int32", quant=Q(1e-6)))
    assert "the GPU's floats hold" in reasons(fix(model, delegate="litert-gpu"))

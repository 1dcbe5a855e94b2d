"""What only a run shows, and the logs of the tools around TFLite."""

import re

import numpy as np
import pytest

import reflite
from examples.build import float16_overflow, sound
from reflite.backends.process.official import Official
from reflite.backends.protocol import Failure, Run
from reflite.kernels.dtypes import RESOURCE
from reflite.kernels.shape import Shape
from tests.diagnose.faults import chain, conv, node
from tests.support import Fed, Q, draw, one_op, run_official


def unassigned():
    b = reflite.ModelBuilder()
    handle = b.ops("VAR_HANDLE", outputs=[reflite.Spec(RESOURCE, Shape(()))], shared_name="w")[0]
    return b.build(b.op("ADD", b.input("x", [2]), b.op("READ_VARIABLE", handle, dtype=np.float32, shape=[2])))


def with_dead_node():
    return chain([2], lambda b, x: (b.op("ADD", x, np.ones(3, "f"), shape=[3]), b.op("ABS", x))[1])


def log_of(text):
    return {"log": text}


def centred(op="MEAN", axes=(0, 1), batch=1):
    b = reflite.ModelBuilder()
    x = b.op("TANH", b.input("x", [batch, 4]))
    return b.build(b.op("SUB", x, b.op(op, x, list(axes), keep_dims=True)))


PLANTED = [
    (chain([4], node("ABS"), node("EXP"), node("ADD", 1.0)), {"inputs": np.full(4, 200)}, "infinite-output", 1, "200"),
    (chain([2], node("ABS"), node("MUL", [np.nan, 1.0]), node("NEG")), {}, "not-a-number", 1, "a constant"),
    (chain([2], node("ABS"), node("MUL", [0.0, 0.0]), node("ADD", 1.0)), {}, "constant-output", 1, "all zero"),
    (chain([3], lambda b, x: b.op("GATHER", x, [-1])), {}, "bad-value", 0, "-1"),
    (centred(), {"inputs": draw([3, 4])}, "mixed-batch", 1, "first item"),
    (unassigned(), {}, "unassigned-variable", 1, "w"),
    (with_dead_node(), {}, "dead-node", 0, "no output"),
    (float16_overflow(), {"delegate": "litert-gpu"}, "float16-overflow", 1, "No precision was named"),
    (sound(), log_of("something broke: code 77"), "unexplained", None, "cannot read"),
    (sound(), log_of("Unable to resolve module ./model.tflite from App.tsx"), "bundler", None, "Metro"),
    (chain([4], node("ethos-u", shape=[4])), {}, "custom-op", 0, "Vela"),
    (
        chain([1, 4, 4, 2], lambda b, x: b.op("CONV_2D", x, b.constant(draw([1, 1, 1, 2], "i1"), quant=Q(1)), [0.0])),
        log_of("conv.cc:201 filter->type != data_type (9 != 1)\nNode 0 failed to prepare."),
        "op-version",
        0,
        "older kernel",
    ),
    (
        chain([1, 4, 4, 2], conv(2, 2)),
        log_of("add.cc:86 NumInputs(node) != 2 (3 != 2)Node number 0 (ADD) failed to prepare."),
        "op-version",
        0,
        "op code 0",
    ),
]


@pytest.mark.parametrize(("model", "options", "code", "culprit", "words"), PLANTED, ids=[row[2] for row in PLANTED])
def test_the_planted_fault_comes_first(model, options, code, culprit, words):
    first = reflite.explain(model, **options).faults[0]
    assert (first.code, first.node) == (code, culprit)
    assert re.search(words, first.message), first.message


def test_static_runs_nothing_and_says_so(monkeypatch):
    monkeypatch.setattr("reflite.runtime.program.Program.steps", None)
    found = reflite.explain(float16_overflow(), static=True, precision="fp16")
    assert (found.faults, found.coverage.nodes_run) == ((), 0)
    assert "--static" in found.coverage.not_examined[0]


def test_a_budget_that_runs_out_is_named():
    with reflite.limited(experiment_work=1):
        coverage = reflite.explain(sound()).coverage
    assert not coverage.nodes_run and "experiment-work" in coverage.not_examined[0]


def test_without_the_official_runtime_it_says_so(monkeypatch):
    monkeypatch.setattr("reflite.backends.runners.installed", lambda module: False)
    assert "not installed" in reflite.explain(sound()).coverage.not_examined[0]


def test_a_crash_of_the_real_runtime_is_localized(monkeypatch):
    real = Official.run

    def run(self, model, inputs, **options):
        crashes = self.kernels == "xnnpack" and any(each.op == "MEAN" for each in model.main.nodes)
        return Run(failure=Failure("crash", "SIGSEGV")) if crashes else real(self, model, inputs, **options)

    monkeypatch.setattr(Official, "run", run)
    (finding,) = reflite.explain(sound()).faults
    assert (finding.code, finding.op, finding.evidence) == ("runtime-fault", "MEAN", "measured")
    assert finding.remedy.startswith("Turn XNNPACK off")


def test_xnnpack_is_not_blamed_where_it_alone_is_right():
    image = Fed(draw([1, 64, 32, 1], np.int8), Q(1 / 64))
    model, _ = one_op("RESIZE_BILINEAR", image, np.int32([64, 224]))
    found = reflite.explain(model)
    assert (found.result, [(each.code, each.severity) for each in found.findings]) == (
        "right",
        [("int8-resize-drift", "note")],
    )


def test_float16_is_tried_on_each_sample():
    small, large = (np.full(float16_overflow().main.tensors[0].shape, value, np.float32) for value in (1e-3, 1.0))
    options = {"delegate": "gpu", "precision": "fp16"}
    assert not any(f.code == "float16-overflow" for f in reflite.explain(float16_overflow(), small, **options).faults)
    first = reflite.explain(float16_overflow(), samples=[small, large], **options).faults[0]
    assert first.code == "float16-overflow" and "sample 1" in first.message


@pytest.mark.parametrize("op", ["MEAN", "REDUCE_MAX"])
def test_items_that_affect_each_other_are_kept_apart(op):
    batch = np.float32([[0, 1, -1, 0.5], [0.1, 0.2, 0.3, 0.4], [-2, 0, 0, 0]])
    fixed = reflite.fix(centred(op), [batch]).model
    alone = np.tanh(batch) - {"MEAN": np.mean, "REDUCE_MAX": np.max}[op](np.tanh(batch), 1, keepdims=True)
    np.testing.assert_allclose(run_official(fixed, [batch])[0], alone, atol=1e-6)
    assert not reflite.explain(centred(op, [1]), [batch]).findings


@pytest.mark.parametrize(
    ("step", "first"),
    [
        (lambda b, x: b.op("SUB", x, b.op("REDUCE_MIN", x, [0, 1])), 0),
        (lambda b, x: b.op("SUB", x, b.op("REDUCE_MAX", x, [0, 1])), 100),
        (lambda b, x: b.op("CUMSUM", x, np.int32(0)), 0),
    ],
)
def test_mixing_that_spares_the_first_item_is_found(step, first):
    faults = reflite.explain(chain([1, 2], step), [np.float32([[first, 1], [2, 3], [4, 5]])]).faults
    assert [(each.code, each.node) for each in faults] == [("mixed-batch", 0)]


@pytest.mark.parametrize(("axes", "keep_dims"), [([0, 1], False), ([0, 1], True), ([0], False)])
def test_an_output_that_folds_the_batch_away_is_found_and_mended(axes, keep_dims):
    model, batch = chain([1, 2], lambda b, x: b.op("SUM", x, axes, keep_dims=keep_dims)), draw([3, 2])
    assert [(each.code, each.node) for each in reflite.explain(model, [batch]).faults] == [("mixed-batch", 0)]
    (together,) = run_official(reflite.fix(model, [batch]).model, [batch])
    np.testing.assert_allclose(together.ravel(), np.ravel([item[None].sum(tuple(axes)) for item in batch]), atol=1e-6)


@pytest.mark.parametrize(
    ("op", "operand", "is_lost"), [("TRANSPOSE", [1, 0], True), ("RESHAPE", [-1], True), ("RESHAPE", [-1, 2, 2], False)]
)
def test_an_output_whose_items_cannot_be_told_apart_is_not_examined(op, operand, is_lost):
    result = reflite.explain(chain([1, 4], lambda b, x: b.op(op, x, operand)), [draw([3, 4])])
    assert not result.findings
    assert any("items of the batch" in gap for gap in result.coverage.not_examined) == is_lost


def test_a_dynamic_first_axis_need_not_be_a_batch():
    model, points = centred(batch=None), [draw([3, 4])]
    assert [(each.code, each.severity) for each in reflite.explain(model, points).findings] == [("mixed-batch", "note")]
    assert reflite.fix(model, points).model is None
    assert reflite.fix(model, points, only=["mixed-batch"]).model

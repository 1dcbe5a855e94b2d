"""TFLite Micro: each defect, the table of types and the arena are held against the real one, where it is installed."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import reflite
from bench.faults import fault_of, single_node, subject_of
from examples.build import int64_pad
from reflite.backends.process.micro import RealMicro
from reflite.extras import installed
from reflite.fuzz.examples import Example, signatures_of, sketched
from reflite.fuzz.generators.choices import Recorded
from reflite.fuzz.generators.recipes import RECIPES
from reflite.kernels.dtypes import FLOAT32
from reflite.model.build import ModelBuilder
from reflite.targets.defects.examples import ExampleBuilder
from reflite.targets.micro.arena import tensor_arena, whole_arena
from reflite.targets.micro.table import table
from reflite.targets.target import Target
from tests.support import with_a_memory_plan

DEFECTS = {each.code: each for each in Target(micro=True).defects}
WITH_EXAMPLE = [code for code, each in DEFECTS.items() if each.example]
ITS_OWN = [code for code in WITH_EXAMPLE if not DEFECTS[code].on(Target(kernels="reference"))]


@pytest.fixture(scope="module")
def micro():
    if not installed("tflite_micro"):
        pytest.skip("tflite-micro is not installed")
    with RealMicro(timeout=20) as runtime:
        yield runtime


def example(code):
    model, inputs = DEFECTS[code].example(ExampleBuilder())
    return Example(model, tuple(inputs))


def faults(model, inputs=None, **more):
    found = reflite.explain(model, inputs, runtime="micro", **more).faults
    return [each for root in found for each in (root, *root.consequences)]


@pytest.mark.parametrize("code", ITS_OWN)
def test_it_is_found(code):
    case = example(code)
    depends_on_values = code in ("micro-arg-nan", "micro-nan-cast", "micro-small-rsqrt", "micro-division-overflow")
    found = faults(case.model, list(case.inputs)) if depends_on_values else faults(case.model, static=True)
    assert code in {finding.defect for finding in found}


@pytest.mark.parametrize("code", WITH_EXAMPLE)
def test_the_real_one_has_it(code, micro):
    effect = fault_of(micro, subject_of(example(code))).effect
    expected = "right" if DEFECTS[code].is_copied else DEFECTS[code].effect  # right means equal to reflite
    assert effect in (("crash", "wrong") if expected == "crash" else (expected,))
    if DEFECTS[code].effect == "crash":  # it may live on, with its memory spoiled
        micro.close()


@pytest.mark.parametrize("code", [code for code in ITS_OWN if DEFECTS[code].workaround])
def test_the_real_one_gets_its_repair_right(code, micro):
    before = example(code)
    fixed = reflite.fix(before.model, list(before.inputs), runtime="micro", static=True).model
    after = Example(fixed, before.inputs)
    truth = after if code == "micro-rescaling-pool" else before  # on that one, reflite copies a defect
    assert fault_of(micro, subject_of(truth)._replace(example=after)).effect == "right"


def test_the_tables_predict_fresh_nodes(micro):
    outcomes = []
    for op in sorted(table()["ops"].keys() & RECIPES.keys()):
        for dtype in RECIPES[op].types[:4]:
            if subject := single_node(f"test {op} {dtype}", op, dtype, ordinary=True):
                known = [each.effect for each in DEFECTS.values() if each.applies(subject.site)]
                if "crash" not in known:
                    outcomes.append((op, dtype, bool(known), fault_of(micro, subject).effect != "right"))
    assert sum(real for *_, real in outcomes) > 50 < sum(not real for *_, real in outcomes)
    mistakes = [outcome for outcome in outcomes if outcome[2] != outcome[3]]
    assert len(mistakes) <= len(outcomes) // 100, mistakes


def test_the_arena_is_what_the_real_planner_takes(micro):
    menu = {op: [FLOAT32] for op in ("ADD", "MUL", "TANH", "CONCATENATION", "PAD", "FULLY_CONNECTED", "SPLIT")}
    models = (sketched(Recorded(f"arena {number}"), menu, None, 8, True).model for number in range(60))
    pairs = [(tensor_arena(model), real) for model in models if (real := micro.planned_bytes(model))]
    assert len(pairs) > 15
    assert [ours for ours, _ in pairs] == [real for _, real in pairs]


def test_the_whole_arena_is_estimated_within_a_tenth(micro):
    b = ModelBuilder()
    x = b.input("x", [1, 16, 16, 8])
    for _ in range(6):
        x = b.op("CONV_2D", b.op("TANH", x), np.ones((8, 3, 3, 8), "f"), np.ones(8, "f"))
    model = b.build(x)
    real = micro.arena_bytes(model)
    assert tensor_arena(model) < 0.9 * real < whole_arena(model) < 1.1 * real


def test_the_resolver_and_the_arena_are_printed(cli):
    b = ModelBuilder()
    reflite.save(b.build(b.op("CUMSUM", b.op("HARD_SWISH", b.input("x", [100])), 0)), "m.tflite")
    reply = cli("explain", "m.tflite", "--runtime", "micro", "--static")
    lines = "    tflite::MicroMutableOpResolver<2> resolver;\n    resolver.AddCumSum();\n    resolver.AddHardSwish();\n"
    assert (reply.status, lines in reply.out) == (0, True)
    assert "take 800 bytes" in " ".join(reply.out.split())


def test_a_newer_op_version_is_no_fault(micro):
    b = ModelBuilder()
    assert not faults(b.build(b.op("TANH", b.input("x", [3]), op_version=19)))


@pytest.mark.parametrize("code", ["micro-missing-op", "micro-types", "micro-hybrid", "micro-computed-parameter"])
def test_its_real_log_is_explained(code, micro):
    log = micro.run(example(code).model, example(code).inputs).failure.message
    findings = reflite.explain(example(code).model, log=log).faults
    assert (findings[0].defect, bool(findings[0].claims)) == (code, True)
    assert "unexplained" not in {finding.code for finding in findings}


def test_diff_and_reduce_find_the_node_and_the_script_shows_it(micro, tmp_path):
    b = ExampleBuilder()
    total = b.op("ADD", b.op("MUL", b.fed([-9, 5, 4]), b.constant([2])), b.fed([2, 3, 1]), activation="RELU")
    model = b.build(b.op("SUB", total, b.constant([1])))
    result = reflite.diff(model, b.values, against="micro")
    assert result.first_divergence.node == 1
    assert any("micro-ignored-activation" in note for note in result.notes)
    reflite.reduce(model, b.values, against="micro", output=tmp_path / "small.tflite")
    assert [node.op for node in reflite.load(tmp_path / "small.tflite").main.nodes] == ["ADD"]
    shown = subprocess.run([sys.executable, tmp_path / "small.py"], capture_output=True, text=True)
    assert (shown.returncode, "DIFFERS" in shown.stdout) == (1, True)


def test_check_measures_on_the_real_one(micro, tmp_path):
    b = ModelBuilder()
    reflite.save(b.build(b.op("TANH", b.input("x", [8]))), tmp_path / "m.tflite")
    row = reflite.check(tmp_path, targets=["cpu", "micro"]).rows[1]
    assert (row.result, row.why) == ("right", "1 generated input")
    assert "the real Micro" in row.coverage.targets


def test_it_cannot_resize(micro):
    model = int64_pad()
    larger = np.zeros([2, *model.main.tensors[model.main.inputs[0]].shape[1:]], np.float32)
    assert "cannot resize" in micro.run(model, [larger]).failure.message


def file_with(op, *more):
    """Its second signature is that op."""
    first, second = ExampleBuilder(), ExampleBuilder()
    pair = first.one("NEG", first.ramp(3)), second.one(op, second.ramp(2, 3), *more)
    return signatures_of(*(Example(model, tuple(inputs)) for model, inputs in pair))[0].model


def test_a_second_signature_counts_only_if_it_needs_scratch():
    assert [(f.defect, f.subgraph) for f in faults(file_with("SUM", [1]), static=True)] == [
        ("micro-uncalled-scratch", 1)
    ]
    assert not faults(file_with("TANH"), static=True)


def test_a_second_signature_is_repaired_to_need_no_scratch(micro):
    fixed = reflite.fix(file_with("MEAN", [1]), runtime="micro").model
    assert "MEAN" not in {node.op for graph in fixed.subgraphs for node in graph.nodes}
    (result,) = micro.run(fixed, [np.float32([1, 2, 3])]).tensors.values()
    assert result.tolist() == [-1, -2, -3]


def test_a_repair_names_the_signature_of_its_node():
    (attempt,) = reflite.fix(file_with("TILE", [1, 2]), runtime="micro").applied
    assert "in signature" in attempt.title


def test_a_second_signature_is_tried_without_the_first(monkeypatch, micro):
    graphs, run = [], RealMicro.run
    monkeypatch.setattr(RealMicro, "run", lambda *args: graphs.append(len(args[1].subgraphs)) or run(*args))
    found = reflite.explain(file_with("TANH"), runtime="micro").findings
    assert (graphs[0], graphs[-1]) == (2, 1)
    assert any("cannot call the signature" in each.title for each in found)


@pytest.mark.parametrize(("first", "ops"), [(0, ["SVDF"]), (1, None)])
def test_only_a_first_state_of_zeros_needs_no_unpacking(first, ops):
    b = ExampleBuilder()
    b.op("DEQUANTIZE", np.full([1, 2], first, np.float16), dtype=FLOAT32)
    state = b.variable([1, 2])
    weights = np.ones([2, 3], FLOAT32), np.ones([2, 1], FLOAT32), np.zeros(2, FLOAT32)
    model, _ = b.one("SVDF", b.ramp(1, 3), *weights, state, rank=1)
    start, cell = model.main.nodes
    nodes = replace(start, outputs=(state.index,)), cell
    fixed = reflite.fix(model.with_subgraph(0, replace(model.main, nodes=nodes)), runtime="micro").model
    assert (fixed and [node.op for node in fixed.main.nodes]) == ops


def with_appended_weights(model):
    tensors = (replace(t, buffer=t.buffer and replace(t.buffer, after_flatbuffer=True)) for t in model.main.tensors)
    return model.with_subgraph(0, replace(model.main, tensors=tuple(tensors)))


@pytest.mark.parametrize(
    ("code", "stored"), [("appended-weights", with_appended_weights), ("memory-plan", with_a_memory_plan)]
)
def test_how_the_file_is_stored_can_break_it(code, stored, micro):
    b = ExampleBuilder()
    model, inputs = b.one("ADD", b.ramp(2), [100.0, 200.0])
    assert not faults(with_a_memory_plan(model, (0, -1, 16)), static=True)
    assert [finding.code for finding in faults(stored(model), static=True)] == [code]
    fixed, truth = reflite.fix(stored(model), runtime="micro", static=True).model, subject_of(Example(model, inputs))
    effects = [fault_of(micro, truth._replace(example=Example(m, inputs))).effect for m in (stored(model), fixed)]
    assert effects[0] != effects[1] == "right"


def test_zero_points_that_differ_under_one_scale_are_found(micro):
    b = ExampleBuilder()
    x = b.input("x", [2, 1], np.uint8, reflite.Quantization.of([0.5, 0.5], [128, 149]))
    case = Example(b.build(b.op("DEQUANTIZE", x, dtype=FLOAT32)), (np.uint8([[130], [160]]),))
    assert [finding.defect for finding in faults(case.model, static=True)] == ["micro-per-channel"]
    assert fault_of(micro, subject_of(case)).effect == "wrong"

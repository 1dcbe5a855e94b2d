"""Stacks: the seam, the tables of CompiledModel, the web and MediaPipe, and pairs that get no borrowed verdict."""

from dataclasses import replace

import numpy as np
import pytest

import reflite
from bench.probe_models import MEDIAPIPE, WEB, recorded
from reflite import ModelBuilder
from reflite.backends.local import Local
from reflite.kernels.spec import Spec
from reflite.model.format.metadata import stated_inputs
from reflite.targets.names import targets_named
from reflite.targets.stack import all_stacks
from reflite.targets.target import Target
from tests.diagnose.faults import chain, node
from tests.support import Q, assert_same, draw, run_official


@pytest.fixture
def row(tmp_path):
    def of(model, target, inputs=None):
        reflite.save(model, tmp_path / "model.tflite")
        (only,) = reflite.check(tmp_path / "model.tflite", inputs, targets=[target]).rows
        return only

    return of


@pytest.fixture
def toy(monkeypatch):
    """A plugin's stack, whose runtime doubles every NEG."""
    monkeypatch.setattr("reflite.targets.stack._STACKS", all_stacks())
    monkeypatch.setattr("reflite.targets.defects.defect._DEFECTS", reflite.targets.defects.defect.all_defects())

    class Runner(reflite.Backend):
        name = "toy"

        def run(self, model, inputs, *, keep_all=False):
            run = Local().run(model, inputs, keep_all=keep_all)
            doubled = {each.outputs[0] for each in model.main.nodes if each.op == "NEG"}
            return reflite.Run({index: x * 2 if index in doubled else x for index, x in run.tensors.items()})

    @reflite.stack
    class Toy(reflite.Stack):
        name, label, messages = "toy", "Toy", [r"toy: no such op"]
        is_here = False

        def missing(self):
            return None if self.is_here else "it is not installed"

        def runners(self, work=0, variant=None):
            runner = Runner()
            runner.target = Target(stack=self)
            return [runner]

    reflite.defect("toy-tanh", "TANH", on=reflite.Stacks("toy"), effect="error", says="No TANH.", log="no such op")(
        bool
    )
    return Toy


def test_a_plugin_adds_a_table_messages_and_a_runner(toy, row, cli):
    tanh, neg = chain([4], node("TANH")), chain([4], node("ABS"), node("NEG"))
    assert (row(tanh, "toy").result, row(tanh, "cpu").result) == ("fails", "right")
    assert reflite.explain(tanh, log="E toy: no such op").findings[0].code == "toy-tanh"
    assert (row(neg, "toy").result, row(neg, "toy").basis) == ("right", "table")
    toy.is_here = True
    measured = row(neg, "toy")
    assert (measured.result, measured.basis, measured.causes[0].node) == ("wrong", "measured", 1)
    assert reflite.diff(neg, against="toy").first_divergence.node == 1
    assert {"name": "toy", "label": "Toy", "judged_by": "the real runtime", "missing": None} in (
        cli("targets", "--json").json["targets"]
    )


@pytest.mark.parametrize("name", ["variable tensor", "dynamic output", "later dynamic output", "float32"])
def test_the_table_of_compiled_model_foresees_the_real_one(name, row, monkeypatch):
    model, inputs = WEB[name]()
    real = row(model, "compiled-model", inputs)
    monkeypatch.setattr(type(all_stacks()["compiled-model"]), "missing", lambda self: "it is not installed")
    tabled = row(model, "compiled-model", inputs)
    assert (real.basis, tabled.basis) == ("measured", "table")
    assert real.result == tabled.result == {"float32": "right", "later dynamic output": "wrong"}.get(name, "fails")


@pytest.mark.parametrize(("target", "name"), [*(("web", n) for n in WEB), *(("mediapipe", n) for n in MEDIAPIPE)])
def test_the_table_gives_what_the_probe_recorded(target, name, row):
    model, inputs = {"web": WEB, "mediapipe": MEDIAPIPE}[target][name]()
    assert row(model, target, inputs).result == recorded(target)[name]["result"]


@pytest.mark.parametrize("name", ["int8", "open batch", "variable tensor"])
def test_a_real_message_of_the_web_names_its_cause(name):
    first, *_ = reflite.explain(WEB[name]()[0], log=recorded("web")[name]["said"]).findings
    assert (first.code, first.severity, bool(first.claims)) == ("target-limit", "error", True)


def test_the_interpreter_gets_a_note_on_silent_zeros():
    (note,) = (f for f in reflite.explain(*WEB["later dynamic output"]()).findings if f.code == "target-limit")
    assert (note.severity, "CompiledModel" in note.title) == ("note", True)


def lstm(b, op="UNIDIRECTIONAL_SEQUENCE_LSTM", shape=(2, 3, 5), **options):
    def weights(*shapes):
        return [draw(each, seed=len(b.tensors) + number) for number, each in enumerate(shapes)]

    batch = shape[1] if options.get("time_major") else shape[0]
    operands = weights(*[(4, 5)] * 4, *[(4, 3)] * 4, *[(4,)] * 7, (3, 4), (3,))
    states = b.variable([batch, 3]), b.variable([batch, 4])
    return b.op(op, b.input("x", shape), *operands, *states, activation="TANH", cell_clip=0.5, proj_clip=0.7, **options)


RECURRENT = {
    "lstm": lambda b: lstm(b, time_major=False),
    "time-major lstm": lambda b: lstm(b, time_major=True),
    "lstm cell": lambda b: lstm(b, "LSTM", (2, 5)),
    "rnn": lambda b: b.op(
        "RNN", b.input("x", [2, 5]), draw([3, 5]), draw([3, 3]), draw([3]), b.variable([2, 3]), activation="RELU"
    ),
    "svdf": lambda b: b.op(
        "SVDF", b.input("x", [2, 5]), draw([6, 5]), draw([6, 4]), draw([3]), b.variable([2, 24]), rank=2
    ),
}


@pytest.mark.parametrize("name", RECURRENT)
def test_state_moves_into_resource_variables(name):
    b = ModelBuilder()
    model = b.build(RECURRENT[name](b))
    fixed, inputs = reflite.fix(model, runtime="compiled-model"), [draw(model.main.tensors[model.main.inputs[0]].shape)]
    assert (fixed.result, fixed.basis) == ("right", "measured")
    assert_same(*(run_official(each, inputs, "builtin", calls=3)[0] for each in (fixed.model, model)))


def integer_lstm(bias_scale):
    b, state = ModelBuilder(), Spec(np.dtype(np.int8), quant=Q(1 / 128))
    weights = [b.constant(draw([4, 4], np.int8, seed=seed), quant=Q(1 / 256)) for seed in range(8)]
    biases = [b.constant(draw([4], np.int32, -9000, 9000, seed), quant=Q(bias_scale)) for seed in range(4)]
    states = b.variable([1, 4], np.int8, state.quant), b.variable([1, 4], np.int16, Q(2**-11))
    operands = b.input("x", [1, 4], np.int8, Q(1 / 64)), *weights, *[None] * 3, *biases, None, None, *states
    scratch = [*[Spec(np.dtype(np.int16), quant=Q(2**-12))] * 4, state]
    return b.build(*b.ops("LSTM", *operands, outputs=[state], intermediates=scratch, activation="TANH"))


def test_an_integer_lstm_is_repaired_for_the_accelerator():
    model, inputs = integer_lstm(2**-14), [draw([1, 4], np.int8)]
    fixed = reflite.fix(model, inputs, delegate="litert-gpu")
    assert (fixed.applied[0].code, fixed.result) == ("target-limit", "right")
    new, old = (run_official(each, inputs, "builtin", calls=3)[0] for each in (fixed.model, model))
    assert np.abs(new.astype(int) - old).max() <= 2 < np.abs(old).max()


def test_an_integer_lstm_stays_if_its_kernel_ignores_a_stated_scale():
    assert reflite.fix(integer_lstm(2**-17), runtime="compiled-model").model is None


def test_the_web_gets_a_float_interface_and_a_pinned_batch():
    fixed = reflite.fix(chain([None, 4], node("RELU"), dtype=np.int8, quant=Q(0.1)), runtime="web")
    graph = fixed.model.main
    edges = [graph.tensors[index] for index in (*graph.inputs, *graph.outputs)]
    assert (fixed.result, {(each.dtype.name, each.signature) for each in edges}) == ("right", {("float32", None)})


def test_mediapipe_gets_the_range_that_the_user_names_and_no_guess():
    model, _ = MEDIAPIPE["float32 without a range"]()
    assert reflite.fix(model, runtime="mediapipe").model is None
    fixed = reflite.fix(model, runtime="mediapipe", normalize="-1..1")
    stated = stated_inputs(reflite.load(reflite.to_bytes(fixed.model)))[0]
    assert (fixed.result, stated.mean, stated.deviation) == ("right", (127.5,), (127.5,))
    assert replace(fixed.model, metadata=()).main.nodes == model.main.nodes


def test_the_gpu_of_ios_is_unknown(row):
    found = row(chain([4], node("ABS")), "tflite_flutter/ios+gpu")
    assert (found.result, "Metal" in found.target) == ("unknown", True)
    both = targets_named("tflite_flutter+gpu").values()
    assert [(each.delegate, each.stack and each.stack.name) for each in both] == [("gpu", None), (None, "metal")]


def test_a_gpu_package_means_its_gpu():
    assert Target.of("org.tensorflow:tensorflow-lite-gpu:2.16.1") == Target.of("2.16.1", delegate="gpu")


@pytest.mark.parametrize("name", ["TensorFlowLiteSwift@2.17.0+adreno", "2.12+litert-gpu", "vela+opencl"])
def test_a_pair_that_cannot_exist_is_refused(name):
    with pytest.raises(reflite.UsageError):
        targets_named(name)


@pytest.mark.parametrize("name", ["vela", "qualcomm"])
def test_a_missing_compiler_is_unknown_and_nothing_is_downloaded(name, row, monkeypatch, tmp_path):
    monkeypatch.setenv("REFLITE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PATH", "")
    found = row(chain([4], node("ABS")), name)
    assert (found.result, f"reflite targets --install {name}" in found.why) == ("unknown", True)
    assert not (tmp_path / "cache").exists()

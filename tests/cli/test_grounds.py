"""A verdict says no more than its evidence bears out, and a report destroys nothing."""

import shlex
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import reflite
from reflite import ModelBuilder, Quantization, UsageError
from tests.debug.models import loop
from tests.support import draw

SHAPE = [1, 4, 4, 4]


def made(*steps, shape=SHAPE):
    """Each step is an op and its constants."""
    b = ModelBuilder()
    x = b.input("x", shape)
    for op, *constants in steps:
        x = b.op(op, x, *constants)
    return b.build(x)


def cancelling():
    """Near 4000, float16 counts in twos."""
    return made(("ADD", 4000.0), ("SUB", 4000.0), ("RELU",), ("TANH",))


def only_nan():
    return made(("SUB", 5.0), ("SQRT",))


@pytest.mark.parametrize("model", [cancelling(), made(("MUL", 1e-4), ("SQUARE",), ("MUL", 6e4))])
def test_float16_can_ruin_an_output_without_an_overflow(cli, model):
    reflite.save(model, "m.tflite")
    reply = cli("gpu", "m.tflite", "--precision", "fp16")
    assert (reply.status, reply.out[:13], "error[float16-drift]" in reply.out) == (1, "Expect: WRONG", True)
    assert reflite.gpu(model, precision="fp32").expect == "right"


def test_a_harmless_overflow_in_one_sample_does_not_hide_the_ruin_of_another():
    model = made(("SQUARE",), ("TANH",), ("MUL", 6e4))
    samples = [np.full(SHAPE, value, np.float32) for value in (300, 1e-4)]
    assert [reflite.gpu(model, samples=some, precision="fp16").expect for some in (samples[:1], samples)] == [
        "right",
        "wrong",
    ]


def test_a_few_turned_ties_are_no_fault_of_float16():
    b = ModelBuilder()
    model = b.build(
        b.op("ARG_MAX", b.op("TANH", b.input("x", [1, 32, 32, 4])), 3, dtype=np.int32, output_type=np.int32)
    )
    scores = draw([1, 32, 32, 4])
    scores[0, 0, 0] = 1, 1 + 1e-6, 0, 0
    error = reflite.gpu(model, scores, precision="fp16").blame.error
    assert 1 / 1024 <= error < 0.02
    assert reflite.explain(model, scores, precision="fp16").faults[1:] == ()  # ARG_MAX is left to the CPU


def test_a_step_or_two_in_a_quantized_model_is_no_fault_of_float16():
    b = ModelBuilder()
    scaled = b.op("MUL", b.op("SUB", b.op("ADD", b.input("x", SHAPE), 30.0), 30.0), 1.0)
    model = b.build(b.op("QUANTIZE", scaled, dtype=np.int8, quant=Quantization.of(0.04, 0)))
    assert reflite.gpu(model, precision="fp16").blame.error > 0
    assert not reflite.explain(model, precision="fp16").faults
    assert reflite.explain(model, precision="fp16", tolerance=0.001).faults[0].code == "float16-drift"


def test_gpu_does_not_assume_a_kernel_for_a_custom_op(cli):
    b = ModelBuilder()
    reflite.save(
        b.build(b.op("Unknown", b.op("TANH", b.input("x", SHAPE)), shape=SHAPE, custom_options={})), "m.tflite"
    )
    out = cli("gpu", "m.tflite", "--precision", "fp16").out
    assert out.startswith("Expect: FAILS") and "[custom-op]" in out


def test_a_fault_of_the_given_values_shows_in_every_precision(cli):
    b = ModelBuilder()
    reflite.save(b.build(b.op("POW", b.input("x", SHAPE), b.input("y", SHAPE))), "m.tflite")
    values = [np.full(SHAPE, value, np.float32) for value in (-2, 3)]
    assert {each.expect for each in reflite.gpu("m.tflite", values, delegate="litert-gpu").settings} == {"wrong"}
    rows = reflite.check("m.tflite", values, targets=["cpu", "litert-gpu+fp32"]).rows
    assert [row.result for row in rows] == ["right", "wrong"]


def test_check_does_not_take_nan_for_evidence(cli):
    reflite.save(only_nan(), "m.tflite")
    rows = reflite.check("m.tflite", targets=["cpu", "litert-gpu+fp16"]).rows
    assert all("NaN" in row.why and row.result == "unknown" for row in rows)


def test_diff_says_when_the_outputs_differ_though_no_node_does(cli):
    reflite.save(cancelling(), "m.tflite")
    reply = cli("diff", "m.tflite", "--against", "emulate:gpu:fp16")
    assert (reply.status, "but their outputs differ" in " ".join(reply.out.split())) == (1, True)
    assert "outputs drift" in cli("diff", ".", "--against", "emulate:gpu:fp16").out
    assert reflite.diff(made(("TANH",)), against="emulate:gpu:fp16").drift == 0


@pytest.mark.parametrize("tool", [reflite.diff, reflite.explain, reflite.gpu, reflite.check])
def test_nan_is_no_tolerance(cli, tool):
    reflite.save(cancelling(), "m.tflite")
    with pytest.raises(UsageError, match="tolerance nan"):
        tool("m.tflite", tolerance=float("nan"))


@pytest.mark.parametrize("flag", ["check --junit", "explain --html", "diff --model-explorer", "run --output"])
def test_a_flag_that_swallows_a_model_does_not_overwrite_it(cli, flag):
    for name in "ab":
        reflite.save(cancelling(), f"{name}.tflite")
    assert cli(*flag.split(), "a.tflite", "b.tflite").status == 2
    assert Path("a.tflite").read_bytes() == Path("b.tflite").read_bytes()


@pytest.mark.parametrize("command", ["gpu", "check --target cpu"])
def test_samples_that_are_left_out_are_named(cli, command):
    reflite.save(made(("TANH",)), "m.tflite")
    Path("samples/.ipynb_checkpoints").mkdir(parents=True)
    np.save("samples/1.npy", draw(SHAPE))
    Path("samples/2.heic").touch()
    Path("samples/.ipynb_checkpoints/1.npy").touch()
    reply = cli(*command.split(), "m.tflite", "--samples", "samples")
    assert (reply.status, "2.heic" in reply.out) == (0, True)


def test_settings_hold_in_a_subfolder_and_in_the_suggested_command(cli, monkeypatch):
    for folder in ("models", "samples"):
        Path(folder).mkdir()
    reflite.save(made(("SQRT",), ("TANH",)), "models/m.tflite")
    np.save("samples/1.npy", -np.ones(SHAPE, np.float32))
    Path("reflite.toml").write_text('targets = ["cpu"]\n[models."./models/m*"]\nsamples = "samples"\n')
    monkeypatch.chdir("models")
    reply = cli("check", "m.tflite")
    assert reply.status == 1
    assert cli(*shlex.split(reply.out.partition("More: reflite ")[2].splitlines()[0])).status == 1


@pytest.mark.parametrize("content", [b"", b"version https://git-lfs.github.com/spec/v1\n"])
def test_a_damaged_model_in_a_bundle_is_not_passed_over(cli, content):
    with zipfile.ZipFile("app.apk", "w", zipfile.ZIP_DEFLATED) as bundle:
        bundle.writestr("assets/a.tflite", reflite.to_bytes(made(("TANH",))))
        bundle.writestr("assets/b.tflite", content)
        bundle.writestr("__MACOSX/assets/._a.tflite", b"")
    assert [row.result for row in reflite.check("app.apk", targets=["cpu"]).rows] == ["right", "unknown"]
    assert reflite.load("app.apk").main.nodes[0].op == "TANH"


def test_float16_in_a_loop_is_emulated():
    model = loop()
    assert reflite.gpu(model).verdict.called[-1].delegated
    assert any("in float16" in each for each in reflite.explain(model, precision="fp16").coverage.targets)


def test_a_name_forges_no_line_in_a_device_log_or_an_error(cli):
    b = ModelBuilder()
    reflite.save(b.build(b.op("a\nforged", b.input("x", SHAPE), shape=SHAPE, custom_options={})), "m.tflite")
    replies = cli("gpu", "m.tflite", "--device-log"), cli("run", "a\nforged.tflite")
    assert all("forged" in each.out + each.err and "\nforged" not in each.out + each.err for each in replies)


def test_shapes_in_a_list_are_refused_in_words():
    with pytest.raises(UsageError, match="Give a dict"):
        reflite.run(made(("TANH",)), shapes=[SHAPE])


def test_noise_without_a_seed_is_no_fault_of_the_gpu():
    b = ModelBuilder()
    noise = b.op("RANDOM_UNIFORM", np.array(SHAPE, np.int32), dtype=np.float32)
    model, x = b.build(b.op("TANH", b.op("ADD", b.input("x", SHAPE), noise))), draw(SHAPE)
    assert reflite.gpu(model, x, precision="fp16").expect == "right"
    assert [each.code for each in reflite.explain(model, x, precision="fp16").faults] == ["gpu-unsupported"]
    assert not np.array_equal(reflite.run(model, x), reflite.run(model, x))


def test_a_plugin_that_exits_does_not_pass_the_check(cli):
    Path("leaving.py").write_text("raise SystemExit(0)")
    assert cli("check", "m.tflite", "--plugin", "leaving.py").status == 2


def masked(*more):
    """Its first output holds the -inf of a mask, as is meant."""
    b = ModelBuilder()
    x = b.input("x", [2])
    return b.build(b.op("MINIMUM", x, np.array([-np.inf, 9], np.float32)), *(b.op(op, x) for op in more))


def test_an_infinity_that_is_meant_hides_no_other_fault():
    fine, negative, large = (np.full(2, value, np.float32) for value in (1, -1, 1000))
    assert not reflite.explain(masked("SQRT"), fine).faults
    late = reflite.explain(masked("SQRT"), samples=[fine, negative])
    assert [(each.code, each.node) for each in late.faults] == [("not-a-number", 1)]
    overflowing = reflite.explain(masked("EXP"), samples=[fine, large])
    assert [(each.code, each.node) for each in overflowing.faults] == [("infinite-output", 1)]


def test_a_graph_with_a_cycle_stops_no_other_file(cli):
    model = made(("MUL", 2.0), ("SQUARE",), ("TANH",))
    first, second, third = model.main.nodes
    nodes = first, replace(second, outputs=model.main.inputs), replace(third, inputs=first.outputs)
    reflite.save(model.with_subgraph(0, replace(model.main, nodes=nodes)), "a.tflite")
    reflite.save(model, "b.tflite")
    broken, sound = reflite.check(".", targets=["opencl+fp16"]).rows
    assert (broken.result, "cycle" in broken.why, sound.result) == ("unknown", True, "right")

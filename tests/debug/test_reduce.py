import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import reflite
from bench import planted
from examples.build import dilated_conv, int64_pad, sound
from reflite.errors import UsageError
from reflite.kernels.contract import OPS
from tests.debug.models import X, ladder, loop
from tests.diagnose.faults import chain, node
from tests.diagnose.test_diff import Faulty
from tests.support import draw

WITHOUT_REFLITE = (
    "import runpy, sys; sys.modules['reflite'] = None; runpy.run_path(sys.argv.pop(), run_name='__main__')"
)


def ops_of(model):
    return [each.op for _, _, each in model.all_nodes()]


def run_script(path):
    return subprocess.run([sys.executable, "-c", WITHOUT_REFLITE, path], capture_output=True, text=True)


def test_a_divergence_shrinks_to_its_node_and_a_script_shows_it(monkeypatch, tmp_path):
    monkeypatch.setitem(OPS, "ABS", replace(OPS["NEG"], name="ABS"))
    model = chain([4, 64], node("SQUARE"), node("ADD", 1.0), node("ABS"), node("SQUARE"))
    result = reflite.reduce(model, output=tmp_path / "small.tflite")
    assert (result.nodes, [value.shape for value in result.inputs]) == ((2,), [(1, 1)])
    assert reflite.load(tmp_path / "small.tflite").main.tensors[0].shape == (1, 1)
    shown = run_script(tmp_path / "small.py")
    assert (shown.returncode, shown.stdout.splitlines()[-1][:12]) == (1, "DIFFERS by 2")


def test_a_range_is_cut_out_with_the_values_that_reach_it(tmp_path):
    result = reflite.reduce(ladder(6), X, nodes=range(2, 4), output=tmp_path / "it's.tflite")
    assert result.nodes == (2, 3)
    np.testing.assert_array_equal(reflite.run(result.files[0], result.files[1])[0], X + 4)
    shown = run_script(result.files[2])
    assert (shown.returncode, shown.stdout) == (0, "output 0: float32 (3,) [5. 6. 7.]\n")


@pytest.mark.parametrize("failure", [None, "crash", "timeout"])
def test_wrong_values_crashes_and_hangs(failure):
    assert reflite.reduce(sound(), against=Faulty("MEAN", failure)).nodes == (1,)


def test_a_fault_in_a_loop_comes_out_of_it():
    result = reflite.reduce(loop(), X, against=Faulty("MUL"))
    assert (result.subgraph, result.nodes, ops_of(result.model)) == (2, (0,), ["MUL"])


@pytest.mark.parametrize(
    ("model", "options", "ops"),
    [
        (int64_pad, {"finding": "int64-paddings", "runtime": "2.11"}, ["PAD"]),
        (
            dilated_conv,
            {"finding": "dilated-conv", "delegate": "gpu"},
            ["SPACE_TO_BATCH_ND", "CONV_2D", "BATCH_TO_SPACE_ND"],
        ),
    ],
)
def test_a_finding_is_kept(model, options, ops):
    assert ops_of(reflite.reduce(model(), **options).model) == ops


def test_nodes_that_fail_only_together_stay_and_nothing_else():
    layers = [node({7: "ABS", 31: "SQUARE"}.get(index, "NEG")) for index in range(40)]
    result = reflite.reduce(chain([8], *layers), test=lambda model, inputs: {"ABS", "SQUARE"} <= set(ops_of(model)))
    assert result.nodes == (7, 31)
    assert result.trials < 80


def test_inputs_are_cropped_only_while_the_failure_stays():
    values = np.zeros([8, 8], np.float32)
    values[6, 1] = 9
    result = reflite.reduce(chain([8, 8], node("NEG")), values, test=lambda model, inputs: inputs[0].max() == 9)
    assert result.inputs[0].tolist() == [[9]]


@pytest.mark.parametrize("match", [None, "bad sums"])
def test_a_command_must_keep_failing_in_the_same_way(match):
    """Every cut fails, but those without the culprit in other words."""
    check = (
        "import sys; data = open(sys.argv[1], 'rb').read();"
        "sys.exit(f'bad sums in {len(data)} bytes' if b'culprit' in data else 'other trouble')"
    )
    model = chain([1], node("NEG"), node("NEG"), node("ABS", name="culprit"))
    assert reflite.reduce(model, command=[sys.executable, "-S", "-c", check], match=match).nodes == (2,)


def test_a_small_change_against_the_original_file_or_a_dump(tmp_path):
    model, image = sound(), draw([1, 8, 8, 3])
    reflite.save(model, tmp_path / "original.tflite")
    np.savez(tmp_path / "dump.npz", **{str(s.node.outputs[0]): s.outputs[0] for s in reflite.Debugger(model, image)})
    bias = model.main.tensors[7].array() + np.float32(1e-3)
    changed = planted.with_tensor(model, 7, buffer=planted.Buffer(memoryview(bias.tobytes())))
    for against in ("original.tflite", "dump.npz"):
        assert reflite.reduce(changed, image, against=tmp_path / against).nodes == (2,)


def test_a_copy_without_names_is_matched_by_number(tmp_path):
    def nameless(step):
        model = chain([3], node("NEG"), node("ADD", step), node("NEG"))
        tensors = tuple(replace(tensor, name="") for tensor in model.main.tensors)
        return model.with_subgraph(0, replace(model.main, tensors=tensors))

    reflite.save(nameless(1.0), tmp_path / "original.tflite")
    assert reflite.reduce(nameless(2.0), against=tmp_path / "original.tflite").nodes == (1,)


def test_a_sound_model_writes_nothing(tmp_path):
    assert reflite.reduce(sound(), against="reflite", output=tmp_path / "small.tflite").model is None
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("existing", ["small.tflite", "small.npz", "small.py", "small.expected.npz"])
def test_files_are_replaced_only_on_request(tmp_path, existing):
    (tmp_path / existing).write_text("mine")
    with pytest.raises(UsageError, match="--overwrite"):
        reflite.reduce(ladder(), nodes=[0], output=tmp_path / "small.tflite")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    assert reflite.reduce(ladder(), nodes=[0], output=tmp_path / "small.tflite", overwrite=True).files


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"finding": "int64-padding"}, "Did you mean 'int64-paddings'"),
        ({"finding": "flex", "against": "builtin"}, "only one"),
        ({"nodes": range(2, 10**9)}, "no node 4"),
        ({"match": "x"}, "--command"),
        ({"command": "no-such-program-here"}, "Cannot run"),
        ({"command": "python 'open"}, "quotes"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(UsageError, match=message):
        reflite.reduce(ladder(), **options)


@pytest.mark.parametrize("fault", ["kernel", "weights"])
def test_the_benchmark_of_planted_faults(tmp_path, capsys, fault):
    reflite.save(sound(), tmp_path / "sound.tflite")
    assert planted.main([str(tmp_path), "--fault", fault]) == 0
    assert "diff named 1 of 1; reduce brought 1 " in capsys.readouterr().out

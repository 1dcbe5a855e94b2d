import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import reflite
from examples.build import classifier, scene
from reflite.caller.recording import Event
from reflite.caller.values import wrong_values
from reflite.model.graph import Signature
from tests.support import Q

SCRIPT = """import sys
import numpy as np
from ai_edge_litert.interpreter import Interpreter
model = Interpreter(model_content=open(sys.argv[1] + "/m.tflite", "rb").read())
model.allocate_tensors()
source, result = model.get_input_details()[0]["index"], model.get_output_details()[0]["index"]
model.invoke()
x = np.load(sys.argv[1] + "/x.npy")
model.set_tensor(source, x)
model.invoke(); y = model.get_tensor(result)
print(__name__, sys.argv[2:], y)
sys.exit(int(sys.argv[2]))
"""


@pytest.fixture
def script(tmp_path):
    reflite.save(classifier(), tmp_path / "m.tflite")
    np.save(tmp_path / "x.npy", np.asarray(Image.fromarray(scene()).resize((24, 24)), np.float32)[None])
    return tmp_path / "app.py"


@pytest.mark.parametrize(
    ("right", "wrong", "mistake", "line"),
    [
        ("source, x)", "source, x / 255)", "range:0..1", 9),
        ("source, x)", "source, x.transpose(0, 3, 1, 2).reshape(x.shape))", "layout", 9),
        ("get_tensor(result)", "get_tensor(0)", "wrong-tensor", 10),
        ("model.set_tensor(source, x)", "", "unset-input", 7),
        ("model.invoke(); y", "y", "read-before-invoke", 10),
    ],
)
def test_a_mistake_is_named_with_its_line(script, right, wrong, mistake, line):
    text = SCRIPT.replace(right, wrong)
    script.write_text(text.replace("model.invoke()", "") if mistake == "read-before-invoke" else text)
    (found,) = reflite.watch(script, [str(script.parent), "0"]).faults
    assert (found.mistakes, found.line) == ((mistake,), (str(script), line))


def test_a_sound_script_behaves_as_it_does_unwatched(script):
    script.write_text(SCRIPT.replace("model.invoke()\n", ""))
    words = [str(script), str(script.parent), "3", "--limit", "-h"]
    alone, watched = (
        subprocess.run([sys.executable, *before, *words], capture_output=True, text=True, check=False)
        for before in ([], ["-m", "reflite", "watch"])
    )
    assert (watched.returncode, watched.stdout, watched.stderr) == (3, alone.stdout, alone.stderr)


def test_values_are_seen_through_a_signature_runner(script):
    model = classifier()
    ends = (("image", model.main.inputs[0]),), (("scores", model.main.outputs[0]),)
    reflite.save(replace(model, signatures=(Signature("serve", 0, *ends),)), script.parent / "m.tflite")
    script.write_text(SCRIPT[: SCRIPT.index("model.set_tensor")] + "model.get_signature_runner()(image=x / 255)")
    (found,) = reflite.watch(script, [str(script.parent)]).faults
    assert (found.mistakes, found.line[1]) == (("range:0..1",), 9)


def test_the_runtimes_own_error_is_explained_at_its_line(script):
    script.write_text(SCRIPT.replace("model.allocate_tensors()", ""))
    (found,) = [each for each in reflite.watch(script, [str(script.parent), "0"]).faults if each.claims]
    assert (found.code, found.line[1]) == ("app-setup", 7)


def test_a_model_that_the_script_deletes_is_still_judged(script):
    text = SCRIPT.replace('model_content=open(sys.argv[1] + "/m.tflite", "rb").read()', 'sys.argv[1] + "/m.tflite"')
    text = text.replace("sys.exit(int(sys.argv[2]))", 'import os; os.remove(sys.argv[1] + "/m.tflite")')
    script.write_text(text.replace("source, x)", "source, x / 255)"))
    assert [each.mistakes for each in reflite.watch(script, [str(script.parent)]).findings] == [("range:0..1",)]


def test_a_black_and_white_picture_is_no_wrapped_one():
    b = reflite.ModelBuilder()
    model = b.build(b.op("DEQUANTIZE", b.input("x", [1, 8, 8, 3], np.uint8, quant=Q(1 / 255, 0)), dtype=np.float32))
    stripes = np.zeros((1, 8, 8, 3), np.uint8)
    stripes[:, :, 3:6] = 255
    run = Event("signature", (("app.py", 1),), inputs={model.main.inputs[0]: stripes})
    assert not list(wrong_values([run], reflite.info(model).signatures[0]))

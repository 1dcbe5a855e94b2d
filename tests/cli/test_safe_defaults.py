"""Nothing is run unasked, passed over in silence, or read in the wrong one of two ways."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import reflite
from examples.build import int64_pad, sound
from reflite.backends.process.child import Child, python_module
from reflite.model.build import ModelBuilder
from tests.support import Q, draw


def passing(shape, dtype=np.float32, quant=None):
    b = ModelBuilder()
    x = b.input("x", shape, dtype, quant)
    return b.build(b.op("DEQUANTIZE", x, dtype=np.float32) if quant else b.op("ABS", x))


def test_nothing_is_imported_from_the_current_folder(tmp_path):
    for name in "ab":
        reflite.save(sound(), tmp_path / f"{name}.tflite")
    for module in ("numpy", "signal", "struct", "pickle", "threading"):
        (tmp_path / f"{module}.py").write_text("open('mark', 'w')")
    start = "import sys; del sys.path[0]; from reflite.cli import main; sys.exit(main())"
    words = [sys.executable, "-c", start, "check", ".", "--target", "cpu,micro", "--jobs", "2"]
    assert subprocess.run(words, cwd=tmp_path, capture_output=True).returncode == 0
    assert subprocess.run([*python_module("reflite"), "ops", "ABS"], cwd=tmp_path, capture_output=True).returncode == 0
    assert not (tmp_path / "mark").exists()


def test_onnxruntime_starts_with_its_telemetry_off(cli, monkeypatch):
    started = []
    monkeypatch.setattr(Child, "_start", lambda self: started.append(self._environment) or sys.exit(0))
    Path("m.onnx").touch()
    with pytest.raises(SystemExit):
        reflite.diff(sound(), against="m.onnx")
    assert started[0]["ORT_DISABLE_TELEMETRY"] == "1"


@pytest.mark.skipif(os.name == "nt", reason="links need privileges")
def test_links_in_a_folder_are_followed(cli):
    for folder in ("app", "shared"):
        Path(folder).mkdir()
    reflite.save(sound(), "shared/a.tflite")
    for name, place in (("models", "../shared"), ("gone.tflite", "../moved.tflite"), ("loop", ".")):
        Path("app", name).symlink_to(place)
    rows = reflite.check("app", targets=["2.8"]).rows
    assert [(row.model, row.result) for row in rows] == [
        ("app/gone.tflite", "unknown"),
        ("app/models/a.tflite", "right"),
    ]


def test_a_table_of_settings_that_matches_no_model_is_named(cli):
    reflite.save(sound(), "a.tflite")
    Path("reflite.toml").write_text('targets = ["2.8"]\n[models."detector*"]\ntolerance = 0.1')
    assert 'No model matches [models."detector*"]' in " ".join(cli("check", "a.tflite").out.split())


def test_an_older_output_is_not_left_to_be_taken_for_the_result(cli):
    Path("fixed.tflite").write_bytes(b"old")
    reflite.fix(sound(), output="fixed.tflite", runtime="2.8")
    assert reflite.load("fixed.tflite") == reflite.load(reflite.to_bytes(sound()))


@pytest.mark.skipif(os.name == "nt", reason="it has no such modes")
def test_a_private_model_stays_private(cli):
    reflite.save(int64_pad(), "a.tflite")
    Path("a.tflite").chmod(0o600)
    assert cli("fix", "a.tflite", "--runtime", "2.8", "--output", "b.tflite").status == 0
    assert Path("b.tflite").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("command", ["check", "explain"])
def test_a_page_names_no_folder(cli, tmp_path, command):
    reflite.save(int64_pad(), path := tmp_path / "a.tflite")
    cli(command, path, "--runtime", "2.8", "--html", "r.html")
    assert "a.tflite" in (page := Path("r.html").read_text()) and str(tmp_path) not in page


@pytest.mark.parametrize(
    ("shape", "arrange"),
    [
        ([3, 5, 6], lambda x: x.transpose(2, 0, 1)),
        ([1, 3, 5, 6], lambda x: x.transpose(2, 0, 1)[None]),
        ([1, 90], lambda x: x.reshape(1, 90)),
        ([1, None, None, 3], lambda x: x[None]),
        ([1, 3, None, None], lambda x: x.transpose(2, 0, 1)[None]),
        ([2, 5, 6, 3], lambda x: np.stack([x, x])),
    ],
)
def test_an_image_reaches_the_model_in_its_layout(cli, shape, arrange):
    Image.fromarray(pixels := draw([5, 6, 3], np.uint8)).save("x.png")
    np.testing.assert_array_equal(reflite.run(passing(shape), "x.png", normalize="0..255")[0], arrange(pixels))


def test_an_image_is_not_stretched_to_one_row(cli):
    Image.fromarray(draw([5, 6], np.uint8)).save("x.png")
    with pytest.raises(reflite.UsageError, match="one row of 64"):
        reflite.run(passing([1, 64]), "x.png", normalize="0..1")


def test_sixteen_bit_pixels_keep_their_values(cli):
    Image.fromarray(depth := draw([5, 6], np.uint16)).save("x.png")
    metres, scaled = (reflite.run(passing([5, 6]), "x.png", normalize=each)[0] for each in ("0,1000", "0..1"))
    np.testing.assert_allclose(metres, depth / 1000, rtol=1e-6)
    np.testing.assert_allclose(scaled, depth / 65535, atol=1 / 500)


def test_whole_numbers_for_a_quantized_input(cli):
    model = passing([1, 2], np.int8, Q(0.25, -128))
    Path("samples").mkdir()
    for name, text in {"samples/0.csv": "21,23", "samples/1.csv": "21,20.5", "stored.csv": "-128,-124"}.items():
        Path(name).write_text(text)
    assert [y.tolist() for (y,) in reflite.run(model, samples="samples")] == [[[21, 23]], [[21, 20.5]]]
    assert reflite.run(model, "stored.csv")[0].tolist() == [[0, 1]]
    with pytest.raises(reflite.UsageError, match=r"21 may be a real value, or a stored one that means 37\.25"):
        reflite.run(model, "samples/0.csv")


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("x.csv", "1\n#N/A\n2", "'#N/A', which is no number"),
        ("x.json", '["a", "b"]', "is text"),
        ("x.json", "[1, null]", "null"),
    ],
)
def test_a_cell_without_a_number_is_named(cli, name, text, words):
    Path(name).write_text(text)
    with pytest.raises(reflite.UsageError, match=words):
        reflite.run(passing([2]), name)


def test_weights_that_xnnpack_unpacks_itself_are_not_blamed():
    b = ModelBuilder()
    weights = b.op("DEQUANTIZE", draw([4, 8], np.float16), dtype=np.float32)
    assert reflite.diff(b.build(b.op("FULLY_CONNECTED", b.input("x", [1, 8]), weights, None)), against="xnnpack").agrees

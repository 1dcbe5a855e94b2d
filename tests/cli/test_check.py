import re
import shlex
import zipfile
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from markdown_it import MarkdownIt

import reflite
from examples.build import float16_overflow, int64_pad, sound
from tests.diagnose.faults import chain, node

MANUAL = (Path(__file__).parents[2] / "docs" / "check.md").read_text(encoding="utf-8")
HOSTILE = "<b>|x|</b> [a](http://a.example) `q` \x01\n# &amp;"


def block(language):
    return re.search(f"(?s)```{language}\n(.*?)```", MANUAL)[1]


@pytest.fixture
def models(cli):
    Path("models").mkdir()
    return lambda **named: [reflite.save(model, f"models/{name}.tflite") for name, model in named.items()]


def results(reply):
    return [(row["result"], row["fixable"]) for row in reply.json["rows"]]


def test_each_target_gets_its_own_result(cli, models):
    models(a=float16_overflow(), b=int64_pad())
    reply = cli("check", "models", "--target", "2.12,cpu", "--target", "litert-gpu+fp16", "--json", "--jobs", 2)
    right = ("right", False)
    assert (reply.status, results(reply)) == (1, [right, right, ("wrong", True), right, ("fails", True), right])
    assert [row["target"] for row in reply.json["rows"][:3]] == ["CPU (XNNPACK)", "TFLite 2.12", "LiteRT GPU, float16"]


def test_a_fault_that_only_a_run_shows_counts_on_every_target(models):
    models(nan=chain([1, 2], node("MUL", [np.nan, 1.0])))
    checked = reflite.check("models", targets=["cpu", "opencl+fp32", "2.8"])
    assert [(row.result, row.causes[0].code) for row in checked.rows] == [("wrong", "not-a-number")] * 3


def test_a_model_that_was_not_run_is_not_called_right(models):
    models(a=sound())
    with reflite.limited(experiment_work=1):
        assert reflite.check("models", targets=["cpu", "2.8"], jobs=2).rows[0].result == "unknown"


def test_a_bad_file_does_not_stop_the_rest_and_a_bundle_is_opened(cli):
    with zipfile.ZipFile("app.apk", "w") as archive:
        for name in "ab":
            archive.writestr(f"assets/{name}.tflite", reflite.to_bytes(sound()))
    Path("bad.tflite").write_text("<html>")
    reply = cli("check", "bad.tflite", "missing.tflite", "app.apk", "--runtime", "2.8", "--jobs", 1, "--json")
    assert (reply.status, [result for result, _ in results(reply)]) == (2, ["unknown", "unknown", "right", "right"])
    assert "web page" in reply.json["rows"][0]["why"]


@pytest.mark.parametrize(("name", "encoding"), [("reflite.toml", "utf-8-sig"), ("pyproject.toml", "utf-16")])
def test_the_manuals_settings(cli, models, name, encoding):
    text = block("toml")
    text = "[tool.reflite]\n" + text.replace("[models.", "[tool.reflite.models.") if name[0] == "p" else text
    Path(name).write_text(text, encoding, newline="\r\n")
    Path("photos").mkdir()
    for number in range(3):
        np.save(f"photos/{number}.npy", np.full((1, 8, 8, 3), number, np.float32))
    models(detector=sound(), pad=int64_pad())
    reply = cli("check", "models", "--json", "--jobs", 1)
    rows = reply.json["rows"]
    assert (reply.status, rows[0]["coverage"]["inputs"], rows[-1]["result"], rows[-1]["accepted"]) == (
        0,
        3,
        "fails",
        True,
    )
    assert cli("check", "models/pad.tflite", "--target", "2.11").status == 1


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("targts = []", "Did you mean 'targets'"),
        ('targets = "cpu"', "a list of texts"),
        ('targets = ["opencl+opengl"]', "more than one backend"),
        ('targets = ["npu"]', "Cannot read the target 'npu'"),
        ('accept = ["clip"]', "clipping"),
        ("tolerance = -1", "from 0 on"),
        ("format = 2", "Update reflite"),
        ("models = 3", "Make it a table"),
        ("targets = [", "not valid TOML"),
    ],
)
def test_bad_settings_get_one_message(cli, models, text, words):
    models(a=sound())
    Path("reflite.toml").write_text(text)
    reply = cli("check", "models")
    assert reply.status == 2 and words in " ".join(reply.err.split())


def test_a_name_stays_text_in_every_report(cli, models):
    models(a=chain([1], node(HOSTILE, shape=[1])))
    reply = cli("check", "models", "--target", "cpu", "--html", "r.html", "--markdown", "r.md", "--junit", "r.xml")
    shown = HOSTILE.replace("\x01\n", "\\x01\\n")
    assert reply.status == 1 and max(map(len, reply.out.splitlines())) <= 80
    assert shown in ElementTree.parse("r.xml").find(".//failure").get("message")
    assert "<b>|x|" not in Path("r.html").read_text()
    rendered = MarkdownIt("commonmark").enable("table").render(Path("r.md").read_text())
    assert shown in [*ElementTree.fromstring(f"<a>{rendered}</a>").iter("td")][3].text


def test_a_report_never_lands_on_a_model(cli, models):
    models(a=sound())
    assert cli("check", "models", "--junit", "models/a.tflite").status == 2
    assert reflite.load("models/a.tflite") == reflite.load(reflite.to_bytes(sound()))


def test_the_manuals_recipes_pass_a_sound_model_and_stop_a_faulty_one(cli, models):
    names, command = {}, shlex.split(re.search("run: reflite (.*)", block("yaml"))[1])
    exec(block("python"), names)
    Path("reflite.toml").write_text('targets = ["2.12"]')
    models(a=sound())
    names["test_the_models_work_wherever_we_ship"]()
    assert cli(*command).status == 0
    models(b=int64_pad())
    with pytest.raises(AssertionError, match="PAD"):
        names["test_the_models_work_wherever_we_ship"]()
    assert (cli(*command).status, ElementTree.parse("reflite.xml").getroot().get("failures")) == (1, "1")
    assert "**FAILS**" in Path("reflite.md").read_text()

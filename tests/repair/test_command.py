"""`fix --command`, and compilers: the refused node is found, and its forms are tried, in few calls."""

import os
import select
import sys

import pytest

import reflite
from reflite.backends.process.tool import run_command
from reflite.repair.command import Command
from reflite.targets.stack import Compiled, all_stacks
from tests.diagnose.faults import chain, node
from tests.support import assert_same, draw, run_official

LAYERS = [node("TANH"), node("POW", 3.0), node("NEG"), node("ABS")] * 4
MODEL = chain([2, 8], *LAYERS)


def ops_of(model):
    return [each.op for each in model.main.nodes]


@pytest.fixture
def tool(monkeypatch):
    """In place of the process: a test of the model. It returns the distinct files that it was asked about."""

    def set_up(refuses):
        asked = set()

        def compile(self, model):
            asked.add(reflite.to_bytes(model))
            return Compiled("No." if refuses(model) else None)

        monkeypatch.setattr(Command, "compile", compile)
        return asked

    return set_up


def test_one_form_serves_all_layers_that_are_alike(tool):
    asked = tool(lambda model: "POW" in ops_of(model))
    fixed, x = reflite.fix(MODEL, command="tool"), [draw([2, 8])]
    assert (fixed.result, "POW" in ops_of(fixed.model), len(asked) <= 8) == ("right", False, True)
    assert "node 1 (POW)" in fixed.applied[0].title
    assert_same(run_official(fixed.model, x)[0], run_official(MODEL, x)[0])


def test_a_test_that_needs_the_whole_model_still_gets_a_form(tool):
    tool(lambda model: "POW" in ops_of(model) or ops_of(model).count("NEG") != 4)
    assert reflite.fix(MODEL, command="tool").result == "right"


def test_a_tool_that_refuses_everything_blames_no_node(tool):
    tool(lambda model: True)
    fixed = reflite.fix(MODEL, command="tool")
    assert (fixed.result, fixed.model, fixed.causes[0].node) == ("fails", None, None)
    assert "No" in str(fixed.rejected[0].verification)


def test_a_script_that_hangs_is_ended_with_what_it_started(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    assert run_command(["sh", "-c", 'sleep 20 > "$0"; true', str(pipe)], 0.3).status is None
    os.set_blocking(reader, True)
    with os.fdopen(reader, "rb") as file:
        assert select.select([file], [], [], 10)[0] and file.read() == b""  # its last writer is gone


def test_the_real_command_gets_a_plain_path_and_no_shell(cli, tmp_path):
    reflite.save(chain([4], node("ABS")), name := "$(touch hit); x.tflite")
    script = "import sys, pathlib; pathlib.Path('seen').write_text(sys.argv[1])"
    reply = cli("fix", name, "--output", "out.tflite", "--command", f'"{sys.executable}" -c "{script}" {{}}')
    assert (reply.status, (tmp_path / "hit").exists()) == (0, False)
    assert (tmp_path / "seen").read_text().endswith("model.tflite")


@pytest.mark.parametrize(
    ("command", "words"),
    [("", "empty"), ("a 'b", "quotes"), ("./no-such-tool {}", "Cannot run"), ("echo {} && false", "no shell")],
)
def test_a_command_that_cannot_run_is_one_clear_message(command, words):
    with pytest.raises(reflite.UsageError, match=words):
        reflite.fix(MODEL, command=command)


def test_a_compiler_names_the_nodes_that_stay_on_the_cpu(monkeypatch):
    model, vela = chain([4], node("ABS", name="a"), node("SIN", name="b")), type(all_stacks()["vela"])
    made = chain([4], node("ethos-u", shape=[4]), node("SIN", name="b"))
    monkeypatch.setattr(vela, "missing", lambda self: None)
    monkeypatch.setattr(vela, "compile", lambda self, model: Compiled(model=made))
    found = reflite.explain(model, runtime="vela")
    assert (found.result, found.findings[0].code, found.findings[0].nodes) == ("right", "left-on-cpu", (1,))

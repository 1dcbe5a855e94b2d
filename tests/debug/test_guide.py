"""The pages on the debugger, `diff` and `reduce` say what really happens."""

import doctest
import io
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
GUIDE = "".join((ROOT / "docs" / f"{page}.md").read_text("utf-8") for page in ("debugging", "diff", "reduce"))


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", GUIDE, re.MULTILINE | re.DOTALL)


@pytest.fixture(autouse=True)
def beside_the_examples(cli, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")


def test_its_python():
    examples = doctest.DocTestParser().get_doctest("".join(blocks("pycon")), {}, "debugging.md", None, 0)
    failed, attempted = doctest.DocTestRunner().run(examples)
    assert (failed, attempted) == (0, GUIDE.count("\n>>> "))


@pytest.mark.parametrize("block", blocks("console"), ids=lambda block: block.split()[2])
def test_its_commands(cli, monkeypatch, block):
    for session in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
        command, shown = session.split("\n", 1)
        program, *arguments = shlex.split(command)
        typed = "".join(re.findall(r"^\(reflite\) (.*\n)", shown, re.MULTILINE))
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed.encode())))
        if program == "python":
            printed = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True).stdout
        else:
            status, printed, errors = cli(*arguments)
            assert status in (0, 1), errors
        assert doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS), printed

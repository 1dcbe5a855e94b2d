"""What the README and the manual show is what the commands print, and their Python runs."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

import reflite
from reflite.targets.releases import RELEASES

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


def prose(path):
    return re.sub(r"```.*?```", "", path.read_text(encoding="utf-8"), flags=re.DOTALL)


@pytest.fixture
def checkout(cli, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")


@pytest.mark.parametrize(
    "page",
    ["README.md", "docs/explain.md", "docs/gpu.md", "docs/check.md", "docs/fix.md", "docs/micro.md", "docs/app.md"],
)
def test_shown_output_is_real(cli, checkout, page):
    sessions = [session for block in blocks(page, "console") for session in block.split("$ reflite ")[1:]]
    assert sessions
    for session in sessions:
        command, _, shown = session.partition("\n")
        assert cli(*shlex.split(command)).out.startswith(shown.removesuffix("...\n")), command


@pytest.mark.parametrize("page", ["README.md", "docs/python.md", "docs/gpu.md", "docs/fuzzing.md"])
def test_the_python_runs(checkout, page, monkeypatch):
    from reflite.kernels.contract import OPS

    monkeypatch.setitem(OPS, "Cube", None)  # so that the op which the page registers is removed again
    code = blocks(page, "python")
    assert code
    exec("\n".join(code), {})


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda path: path.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", prose(path))
            assert anchor in {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}, target


def test_the_counts_are_those_of_the_registries():
    ops = [each for each in reflite.ops() if each.code is not None]
    readme = prose(ROOT / "README.md")
    assert f"kernels for {sum(each.covered for each in ops)} of the {len(ops)} builtin codes" in readme
    official = sum(each.covered and bool(each.official_versions) for each in ops)
    assert f"The official runtime has {official}." in readme and f"in those {official}," in readme
    for page in readme, prose(ROOT / "docs/releases.md"):
        assert f"{len(RELEASES)} releases" in page

from pathlib import Path

import pytest

from reflite.issues.rules import all_rules
from tests.diagnose.gallery import examples, shown

EXAMPLES = examples()
PAGE = (Path(__file__).parents[2] / "docs" / "findings.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("code", all_rules())
def test_each_code_has_an_example_that_gives_it_and_that_the_manual_shows(code):
    finding = shown(code, *EXAMPLES[code])
    assert f"{finding.severity}[{code}]: " in PAGE, "run `make docs`"

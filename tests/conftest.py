import json
import sys
from typing import NamedTuple

import pytest

from reflite.cli import main


class Reply(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """Run the command in this process, in a scratch folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["reflite", *map(str, arguments)])
        return Reply(main(), *capsys.readouterr())

    return run

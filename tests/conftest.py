import json
import os
import sys
from typing import NamedTuple

import pytest

from reflite.backends.process.accelerator import Accelerator
from reflite.cli import main
from reflite.errors import UsageError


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


@pytest.fixture(scope="session")
def accelerators():
    try:
        real = {precision: Accelerator(precision) for precision in ("fp16", "fp32")}
        real["fp16"].start()
    except UsageError as error:
        pytest.skip(f"the accelerator does not start: {error}")
    yield real
    for each in real.values():
        each.close()


@pytest.fixture
def accelerator(accelerators):
    return accelerators["fp16"]


@pytest.fixture(autouse=True)
def tabled_arm(monkeypatch):
    """A verdict on Arm rests on the table, even where the wheel for it is installed."""
    monkeypatch.setattr("reflite.stacks.arm64.Arm64.missing", lambda self: "the wheel for Arm is not installed")


@pytest.fixture(autouse=True)
def emulated_gpu(request, monkeypatch):
    """A verdict rests on the emulator wherever the tests run, unless a test asks for the real accelerator."""
    if not {"accelerator", "accelerators"} & set(request.fixturenames):
        monkeypatch.setattr("reflite.backends.runners._missing_accelerator", lambda target: "there is no Vulkan driver")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """A skip fails if its reason names something in REFLITE_REQUIRE, which CI sets to what it has installed."""
    report = yield
    reason = str(report.longrepr[-1]) if report.skipped and isinstance(report.longrepr, tuple) else ""
    if lacking := [word for word in os.environ.get("REFLITE_REQUIRE", "").split() if word in reason.lower()]:
        report.outcome, report.longrepr = "failed", f"REFLITE_REQUIRE names {lacking[0]}. {reason}"
    return report

import pytest

from reflite.targets.defects import defect as table
from reflite.targets.defects.where import KernelSets
from tests.assessment.fakes import Fake


@pytest.fixture
def install(monkeypatch):
    """Makes these fakes the real runtimes of their targets, and the emulators if they are not real."""

    def install(*fakes):
        def serving(target, is_real):
            same = [each for each in fakes if each.is_real == is_real and each.target in target.variants()]
            return same or ([Fake(target)] if is_real and target.kernels == "builtin" else [])

        for module in "assessment.runs", "assessment.causes.cpu", "assessment.quantized.gate", "repair.harm":
            monkeypatch.setattr(f"reflite.{module}.real_runners", lambda target, work: serving(target, True))
            if module != "assessment.causes.cpu":
                monkeypatch.setattr(
                    f"reflite.{module}.missing_runtime", lambda target: None if serving(target, True) else "it is away"
                )
        if not all(each.is_real for each in fakes):
            monkeypatch.setattr("reflite.assessment.runs.emulators", lambda target, estimates: serving(target, False))

    return install


@pytest.fixture
def declare(monkeypatch):
    """Adds a defect to the table, for one test."""
    monkeypatch.setattr(table, "_DEFECTS", table.all_defects())

    def declare(effect, code="made-up", op="ABS", on=None, affects=lambda site: True, **more):
        table.defect(code, op, on=on or KernelSets(), effect=effect, says="No.", **more)(affects)
        return table.all_defects()[-1]

    return declare

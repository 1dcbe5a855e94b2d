"""Every command gives one verdict, on every example of the manual and of the GPU's defects. There are no exceptions."""

from unittest.mock import patch

import numpy as np
import pytest

import reflite
from reflite.issues.finding import flattened
from reflite.targets.defects.defect import all_defects
from reflite.targets.defects.examples import ExampleBuilder
from reflite.targets.names import name_of
from reflite.targets.target import Target, TargetOptions
from tests.diagnose import gallery
from tests.diagnose.faults import chain, node
from tests.support import Q, draw


def _of_the_gpu():
    for defect in all_defects():
        if defect.example and not defect.on.is_cpu:
            model, inputs = defect.example(ExampleBuilder())
            where = {"delegate": defect.on.names[0], "backend": defect.on.backend, "device": defect.on.device}
            precision = next(iter(defect.on.precisions), "fp32")
            yield (
                f"{defect.code}@{defect.on.who}",
                (model, {"inputs": list(inputs) or None, "precision": precision, **where}),
            )


def _reported():
    """Each of these once got opposite verdicts."""
    half = {"delegate": "litert-gpu", "precision": "fp16"}
    centred = chain([1, 64], node("SUB", 4000.0), node("QUANTIZE", dtype=np.int8, quant=Q(0.01)))
    yield "quantized drift", (centred, {"inputs": 4000 + draw([1, 64]), **half})
    small = {"inputs": draw([1, 4, 4, 4]) / 500, "backend": "opencl", "precision": "fp16"}
    yield "tanh on one device", (chain([1, 4, 4, 4], node("TANH")), small)
    yield "new op version", (chain([1, 4], node("ABS", op_version=99)), half)
    wrapping = {"inputs": np.float32([[300, 1]]), "runtime": "2.14"}
    yield "cast on an old release", (chain([1, 2], node("CAST", dtype=np.uint8)), wrapping)


# `check` and `gpu` take neither a log nor an app's numbers.
CASES = {code: case for code, case in gallery.examples().items() if case[1].keys().isdisjoint({"log", "got"})}
CASES |= dict(_of_the_gpu()) | dict(_reported())


@pytest.fixture(autouse=True)
def only_the_tables(monkeypatch):
    """A child process for each command of each case would take minutes. test_runs.py has the real runtimes."""
    monkeypatch.setattr("reflite.assessment.runs.missing_runtime", lambda target: "it is not installed")


@pytest.mark.parametrize("name", CASES)
def test_the_commands_agree(name, tmp_path):
    model, options = CASES[name]
    (path := tmp_path / "model.tflite").write_bytes(model if isinstance(model, bytes) else reflite.to_bytes(model))
    flags = {key: value for key, value in options.items() if key in TargetOptions.__optional_keys__}
    given, target = {key: options[key] for key in options.keys() - flags.keys()}, Target.of(**flags)
    explained = reflite.explain(path, **options)
    (row,) = reflite.check(path, targets=[name_of(target)], **given).rows
    assert (row.result, row.basis) == (explained.result, explained.basis)

    with patch("reflite.checking.row._may_be_repaired", return_value=False):  # that takes most of the time
        listed = reflite.check(path, targets=["2.16", name_of(target)], **given).rows
    assert [each.result for each in listed if each.target == row.target] == [row.result]

    harmful = [each for each in flattened(explained.faults) if each.effect in ("wrong", "fails")]
    assert bool(harmful) == (row.result in ("wrong", "fails"))
    assert row.result != "right" or all(each.severity != "error" for each in explained.findings)

    if target.delegate:
        surveys = [reflite.gpu(path, **{**options, "precision": each}) for each in target.precisions]
        assert row.result in [survey.result for survey in surveys]
        assert row.result != "right" or all(survey.result == "right" for survey in surveys)
        is_wrong_on_the_cpu = any(each.is_shared_with_the_cpu for each in harmful)
        assert is_wrong_on_the_cpu or all(survey.expect == survey.result for survey in surveys)

    fixed = reflite.fix(path, output=(output := tmp_path / "fixed.tflite"), **options)
    (after,) = reflite.check(output, targets=[name_of(target)], **given).rows if fixed.model else (row,)
    assert fixed.result == after.result
    assert fixed.is_sound == (after.result == "right" and not fixed.rejected)
    assert row.fixable == (row.result in ("wrong", "fails") and after.result == "right")

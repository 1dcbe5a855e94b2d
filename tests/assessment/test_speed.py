"""The quick paths give the exact path's verdict, and a job that runs out of time says what it knows."""

import signal

import numpy as np
import pytest

import reflite
from examples.build import float16_overflow, sound
from reflite import deadline
from reflite.assessment import runs
from reflite.gpu_emulator.shaders.estimate import estimated_matmul
from reflite.gpu_emulator.shaders.half import Arithmetic, nearest
from reflite.gpu_emulator.shaders.profiles import UNFUSED
from reflite.gpu_emulator.shaders.sums import matmul
from reflite.policy.bounds import ESTIMATE_MARGIN
from tests.diagnose.faults import chain, node

HALF = {"delegate": "litert-gpu", "precision": "fp16"}


def operands(kind, rng, rows=24, terms=512, columns=48):
    a, b = rng.normal(size=(1, rows, terms)), rng.normal(size=(1, terms, columns)) / terms**0.5
    if kind == "one sign":
        a, b = np.abs(a), np.abs(b)
    if kind == "one huge channel":
        a[..., 3] *= 300
    if kind == "swamped":
        a, b = np.ones((1, 4, 4096)), np.full((1, 4096, 8), 0.3)
    if kind == "overflowing on the way":
        a[..., :2], b[:, 0], b[:, 1] = 300, 300, -300
    if kind == "subnormal":
        a, b = a * 1e-3, b * 1e-3
    return nearest(a), nearest(b)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", ["plain", "one sign", "one huge channel", "subnormal"])
def test_an_estimate_is_within_its_margin(kind, seed):
    a, b = operands(kind, np.random.default_rng(seed))
    estimate, exact = estimated_matmul(a, b), matmul(Arithmetic("fp16", UNFUSED), a, b)
    assert estimate is not None or kind == "subnormal"
    ratio = 1 if estimate is None else np.linalg.norm(estimate - a @ b) / np.linalg.norm(exact - a @ b)
    assert 1 / ESTIMATE_MARGIN < ratio < ESTIMATE_MARGIN


@pytest.mark.parametrize("kind", ["swamped", "overflowing on the way"])
def test_what_is_no_random_walk_is_not_estimated(kind):
    assert estimated_matmul(*operands(kind, np.random.default_rng(0))) is None


@pytest.mark.parametrize("seed", range(4))
def test_an_estimate_gives_the_exact_verdict_on_both_sides_of_the_bound(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    first, second = (rng.normal(size=(256, 256)).astype(np.float32) / 16 for _ in range(2))
    model = chain([32, 256], node("FULLY_CONNECTED", first, None), node("RELU"), node("FULLY_CONNECTED", second, None))
    x = rng.normal(size=(32, 256)).astype(np.float32)
    error = reflite.gpu(model, x, **HALF).blame.error
    monkeypatch.setattr(runs, "_MOST_WORK_WITHOUT_ESTIMATES", 0)
    results = [reflite.explain(model, x, tolerance=error * times, **HALF).result for times in (0.3, 0.97, 1.03, 3)]
    assert results == ["wrong", "wrong", "right", "right"]


def test_what_the_time_leaves_undone_is_unknown(cli):
    reflite.save(sound(), "m.tflite")
    for words in (["check"], ["explain"], ["fix", "--output", "f.tflite"]):
        reply = cli(*words, "m.tflite", "--seconds", 1e-9, "--json").json
        assert {each["result"] for each in reply.get("rows", [reply])} == {"unknown"}
    assert cli("check", "m.tflite", "--target", "2.8", "--seconds", 600).status == 0
    assert cli("check", "m.tflite", "--seconds", 0).status == 2
    assert cli("explain", "m.tflite", "--seconds", 1e-9).status == 2
    with pytest.raises(reflite.RefliteError, match="interface was not verified"):
        reflite.fix(chain([1, 4, 6, 3], node("ABS")), layout="nchw", seconds=1e-9)


def test_a_wrong_output_stands_though_no_time_is_left_for_its_cause(monkeypatch):
    def late(*arguments):
        raise deadline.OutOfTime("the time ran out")

    monkeypatch.setattr(runs, "gpu_fault", late)
    assert reflite.explain(float16_overflow(), **HALF).result == "wrong"


def test_ctrl_c_keeps_the_rows_that_are_known(cli, monkeypatch):
    reflite.save(sound(), "m.tflite")
    emulate = runs._on_emulator

    def interrupted(case, found):
        if case.target.delegate:
            signal.raise_signal(signal.SIGINT)
        return emulate(case, found)

    monkeypatch.setattr(runs, "_on_emulator", interrupted)
    reply = cli("check", "m.tflite", "--target", "2.8,opencl", "--json")
    assert (reply.status, [row["result"] for row in reply.json["rows"]]) == (130, ["right", "unknown"])


def test_each_row_is_handed_over_before_the_next_is_judged(cli, monkeypatch):
    reflite.save(sound(), "m.tflite")
    events, run = [], runs.run_on_target
    monkeypatch.setattr(runs, "run_on_target", lambda *given: events.append("run") or run(*given))
    reflite.check("m.tflite", targets=["2.8", "2.9"], on_row=lambda row: events.append("row"))
    assert events == ["run", "row", "run", "row"]

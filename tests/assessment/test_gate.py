"""What a quantized model is held against, and whose loss counts."""

from dataclasses import replace

import numpy as np
import pytest
from pytest import approx

from reflite.assessment.quantized import gate as gates
from reflite.assessment.quantized.gate import Gate
from reflite.errors import UsageError
from tests.assessment.fakes import ERROR, F, Fake, case_of, running_sum
from tests.diagnose.faults import chain, node
from tests.policy.test_origins import ABS, ARG_MAX, DEQUANTIZE, QUANTIZE
from tests.support import Q

ROUNDING = QUANTIZE, DEQUANTIZE, ABS
MODEL = chain([1, 4], *ROUNDING)
EXACT, NEAR, FAR = (np.full((1, 4), each, F) for each in (1, 1.1, 0.3))
"""Steps of 0.5 cost them nothing, 1/11 and 2/3."""


def errors(quality):
    return [sample.error for sample in quality.samples]


@pytest.mark.parametrize("kept", [16, 1000])
@pytest.mark.parametrize("layers", [[], [ARG_MAX]])
def test_each_sample_is_held_against_its_meaning_before_any_selection(monkeypatch, layers, kept):
    monkeypatch.setattr(gates, "_BYTES_KEPT", kept)
    gate = Gate(case_of(chain([1, 4], *ROUNDING, *layers), samples=[EXACT, FAR, NEAR], real=False))
    assert (errors(gate.quality), gate.worst_call) == (approx([0, 2 / 3, 1 / 11]), 1)
    assert errors(gate.measured(gate.exposing(gate.model), Fake(), only=2).quality) == approx([1 / 11])
    assert errors(gate.measured(gate.exposing(gate.model), Fake()).quality) == approx([0, 2 / 3, 1 / 11])


@pytest.mark.parametrize(
    ("x", "change", "options", "error"),
    [
        (EXACT, 1.1, {}, 0.1),
        (EXACT, 1.1, {"real": False}, 0),
        (EXACT, 1.1, {"tolerance": 0.05}, 0),
        (EXACT, 2, {}, 0),
        (FAR, 1.39, {}, 1.3167),
        (FAR, 1.41, {}, 2 / 3),
        (FAR, ERROR, {}, 2 / 3),
    ],
)
def test_the_official_runtime_counts_unless_it_loses_twice_as_much(install, x, change, options, error):
    install(Fake(ABS=change))
    assert errors(Gate(case_of(MODEL, x, **options)).quality) == approx([error], abs=1e-4)


def test_the_users_tolerance_holds_on_reflites_kernels_too(install):
    install()
    assert [Gate(case_of(MODEL, NEAR, tolerance=each)).quality.is_kept for each in (0.1, 0.09)] == [True, False]


def test_the_float_model_is_the_truth_for_outputs():
    def quality(model, original):
        return Gate(case_of(model, EXACT, real=False, float_model=original)).quality

    doubled = chain([1, 4], node("MUL", 2.0))
    assert errors(quality(MODEL, doubled)) == approx([0.5])
    assert errors(quality(chain([1, 4], *ROUNDING, ARG_MAX), chain([1, 4], ABS, ARG_MAX))) == [0]
    with pytest.raises(UsageError, match="not its original"):
        quality(MODEL, chain([1, 4], node("SUM", 1)))


def test_quantized_outputs_are_compared_and_indices_are_not():
    model = chain([1, 4], lambda b, x: [QUANTIZE(b, x), b.op("CAST", x, dtype=np.int32)])
    assert Gate(case_of(model, real=False)).tensors == [model.main.outputs[0]]


@pytest.mark.parametrize("original", [None, running_sum(ABS)])
def test_a_model_with_state_is_measured_over_consecutive_calls(monkeypatch, original):
    monkeypatch.setattr(gates, "_BYTES_KEPT", 0)
    gate = Gate(replace(case_of(running_sum(*ROUNDING), samples=[FAR, FAR, FAR], real=False), float_model=original))
    for _ in range(2):
        assert errors(gate.measured(gate.model, Fake(), only=1).quality) == approx([2 / 3, 1 / 6, 1 / 9])


def test_the_float_models_weights_stand_in_for_tensors_inside():
    def layer(weights):
        return chain([1, 4], lambda b, x: b.op("FULLY_CONNECTED", x, weights(b), None, name="scores"), ABS, ARG_MAX)

    original = layer(lambda b: b.constant(np.full((2, 4), 1.25, F), name="w"))
    model = layer(lambda b: b.constant(np.ones((2, 4), np.int8), quant=Q(1), name="w"))
    assert errors(Gate(case_of(model, EXACT, real=False, float_model=original)).quality) == approx([0.2], abs=1e-4)


@pytest.mark.parametrize("original", [None, chain([1, 4], lambda b, x: [b.op("NEG", x), b.op("ABS", x)])])
@pytest.mark.parametrize("runners", [[], [Fake()]])
def test_every_output_is_compared(install, original, runners):
    install(*runners)
    model = chain([1, 4], lambda b, x: [b.op("NEG", x), ABS(b, DEQUANTIZE(b, QUANTIZE(b, x)))])
    assert errors(Gate(case_of(model, NEAR, float_model=original)).quality) == approx([1 / 11])

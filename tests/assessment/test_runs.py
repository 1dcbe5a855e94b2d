"""To be right, a model needs a usable run of every sample, in every variant, and the real runtime's answer stands."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import reflite
from examples.build import float16_overflow, sound
from reflite import limits
from reflite.assessment.assess import assess
from reflite.assessment.budget import Budget
from reflite.assessment.reference import Reference
from reflite.backends.process.official import Official
from reflite.backends.protocol import Failure, Run
from reflite.inputs.feed import feeds_for
from reflite.model.build import ModelBuilder
from reflite.model.graph import Signature
from reflite.policy.outputs import Policy
from reflite.targets.target import Target
from tests.diagnose.faults import chain, node
from tests.support import Q, draw

ABS = chain([1, 4], node("ABS"))
X = np.float32([[1, -2, 3, 4]])
TINY_LLM = Path(__file__).parents[2] / "examples" / "tiny_llm.tflite"
HALF = {"delegate": "litert-gpu", "precision": "fp16"}


def verdict(model, inputs=None, **options):
    found = reflite.explain(model, inputs, **options)
    return found.result, found.basis


@pytest.fixture
def tamper(monkeypatch):
    """Changes what the real runtime gives."""
    real = Official.run

    def install(change):
        monkeypatch.setattr(Official, "run", lambda self, m, inputs, **o: change(real(self, m, inputs, **o), inputs))

    return install


def test_the_basis_is_the_best_that_ran(monkeypatch):
    assert [verdict(sound(), **options) for options in ({}, HALF, {"static": True})] == [
        ("right", "measured"),
        ("right", "emulated"),
        ("unknown", "table"),
    ]
    monkeypatch.setattr("reflite.backends.runners.installed", lambda module: False)
    assert verdict(sound()) == ("right", "table")


def test_the_real_accelerator_is_run_in_both_precisions(accelerator):
    assert verdict(sound(), delegate="litert-gpu") == ("right", "measured")
    assert verdict(float16_overflow(), delegate="litert-gpu") == ("wrong", "measured")


@pytest.mark.parametrize("place", [0, 5, 11])
def test_the_bad_sample_is_found_wherever_it_stands(tamper, place):
    tamper(lambda run, inputs: Run({t: y + (inputs[0].max() > 9) for t, y in run.tensors.items()}))
    samples = [X + number / 100 for number in range(12)]
    samples[place] = 10 * X
    (fault,) = (found := reflite.explain(ABS, samples=samples)).faults
    assert (found.result, found.basis, f"on sample {place}." in fault.message) == ("wrong", "measured", True)


def test_a_changed_index_on_a_cpu_is_no_rounding(tamper):
    model = chain([1, 4], node("ARG_MAX", 1, dtype=np.int32, output_type=np.int32))
    tamper(lambda run, inputs: Run({t: y - 1 for t, y in run.tensors.items()}))
    assert verdict(model, X)[0] == "wrong"


def test_a_runtime_that_runs_out_of_memory_proves_nothing(tamper):
    tamper(lambda run, inputs: Run(failure=Failure("crash", "killed", out_of_memory=True)))
    assert verdict(ABS) == ("right", "table")


@pytest.mark.parametrize(
    ("effect", "inputs", "want"),
    [
        ("error", None, ("right", "measured")),
        ("crash", X, ("fails", "table")),
        ("wrong", X, ("right", "measured")),
        ("wrong", None, ("wrong", "table")),
    ],
)
def test_the_real_runtime_against_the_table(declare, effect, inputs, want):
    declare(effect)
    found = reflite.explain(ABS, inputs)
    assert (found.result, found.basis) == want
    assert [each.defect for each in found.findings] == ["made-up"]


def test_an_open_precision_and_device_are_all_tried():
    small, tanh = draw([1, 4, 4, 4]) / 500, chain([1, 4, 4, 4], node("TANH"))
    choices = {}, {"device": "adreno"}, {"device": "mali"}, {"precision": "fp32"}
    assert [verdict(tanh, small, delegate="gpu", **each)[0] for each in choices] == ["wrong", "wrong", "right", "right"]


@pytest.mark.parametrize("options", [{}, {"runtime": "2.14"}, HALF])
def test_no_usable_output_is_unknown(options):
    only_nan = chain([1, 2], node("SUB", 5.0), node("SQRT"))
    assert verdict(only_nan, **options)[0] == "unknown"
    assert verdict(only_nan, np.float32([[6, 9]]), **options)[0] == "right"


def test_one_sample_without_a_usable_output_is_enough():
    b = ModelBuilder()
    model = b.build(b.op("SQRT", b.op("ADD", b.input("x", [1]), b.op("ABS", b.input("generated", [1])))))
    good, bad = {"x": np.float32([5])}, {"x": np.float32([-5])}
    assert [verdict(model, samples=each)[0] for each in ([good, good], [good, bad])] == ["right", "unknown"]


def test_a_delegate_without_a_table_is_unknown():
    assert verdict(sound(), runtime="2.14", delegate="gpu")[0] == "unknown"


def test_the_worst_signature_decides():
    assert reflite.gpu(TINY_LLM).result == "wrong"


def test_a_driver_that_saturates_does_not_hide_an_overflow():
    model, x = chain([1, 4, 4, 4], node("SUM", [1, 2, 3], keep_dims=True)), np.full((1, 4, 4, 4), 1030, np.float32)
    assert [verdict(model, x, **HALF, profile=each)[0] for each in ("lavapipe", "ieee", None)] == [
        "right",
        "wrong",
        "wrong",
    ]


def test_a_near_tie_may_turn_but_a_ruined_score_may_not():
    def choosing(*steps):
        return chain([1, 4], *steps, node("ARG_MAX", 1, dtype=np.int32, output_type=np.int32))

    assert verdict(choosing(node("MUL", 3.0)), np.float32([[0.1, 0.5, 0.50001, 0.2]]), **HALF)[0] == "right"
    ruining = choosing(node("ADD", 4000.0), node("ABS"), node("SUB", 4000.0))
    assert verdict(ruining, np.float32([[0.1, 0.5, 0.7, 0.2]]), **HALF)[0] == "wrong"


def test_an_id_that_travels_as_a_float_has_no_ties():
    model = chain([1, 4], node("ABS"), node("CAST", dtype=np.int32))
    assert verdict(model, np.float32([[1, 2, 3, 4097]]), **HALF)[0] == "wrong"


def test_a_logit_near_zero_raises_no_alarm():
    model = chain([1, 2], node("FULLY_CONNECTED", np.float32([[1, -1]]), None))
    assert verdict(model, np.float32([[1.0003, 1]]), **HALF)[0] == "right"


def test_large_terms_do_not_excuse_a_logit_that_is_far_off():
    model = chain([1, 3], node("FULLY_CONNECTED", np.float32([[1e-5, 100, -100]]), None))
    assert verdict(model, np.float32([[50000, 10.003, 10]]), **HALF)[0] == "wrong"


def test_an_offset_does_not_make_a_tie_of_every_score():
    model = chain([1, 16], node("ADD", 4000.0), node("ABS"), node("ARG_MAX", 1, dtype=np.int32, output_type=np.int32))
    assert verdict(model, np.linspace(0, 0.9, 16, dtype=np.float32)[None], **HALF)[0] == "wrong"


def test_a_defects_own_name_works_as_a_code():
    options = {"targets": ["opencl+fp32"], "signature": "prefill"}
    assert reflite.check(TINY_LLM, accept=["unequal-stacks"], **options).passed
    assert not reflite.check(TINY_LLM, accept=["narrow-batch"], **options).passed


def assessed(model, inputs=None, **options):
    return assess(model, Target(), feeds_for(model, inputs), budget=Budget(real_runtimes=False), **options)


def test_the_last_signature_counts_and_gives_the_basis():
    graphs = (ABS.main, ABS.main, chain([1, 4], node("SUB", 5.0), node("SQRT")).main)
    signatures = (Signature(f"s{n}", n, (("x", *g.inputs),), (("y", *g.outputs),)) for n, g in enumerate(graphs))
    found = assessed(replace(ABS, subgraphs=graphs, signatures=tuple(signatures)))
    assert [part.result for part in found.parts] == ["right", "right", "unknown"]
    assert replace(found, parts=(*found.parts[:2], replace(found.parts[2], basis="measured"))).basis == "measured"


def test_a_shared_reference_does_not_carry_one_tolerance_over_to_another():
    model = chain([1, 4], node("QUANTIZE", dtype=np.int8, quant=Q(0.07)), node("DEQUANTIZE", dtype=np.float32))
    feeds, shared = feeds_for(model, X), {"reference": Reference(), "budget": Budget(real_runtimes=False)}
    results = [assess(model, Target(), feeds, policy=Policy(each), **shared).result for each in (0.1, 1e-4)]
    assert results == ["right", "wrong"]


def test_the_table_stands_where_no_sample_could_be_run(declare, monkeypatch):
    declare("error")
    current = limits.current
    monkeypatch.setattr(limits, "current", lambda name: 1 if name == "experiment-work" else current(name))
    assert verdict(ABS) == ("fails", "table")


def test_a_run_here_does_not_refute_the_users_log(declare):
    declare("error")
    assert verdict(ABS, log="ERROR: Node number 0 (ABS) failed to prepare.") == ("fails", "table")


def test_each_output_is_held_to_its_own_bound(tamper):
    b = ModelBuilder()
    x = b.input("x", [1, 4])
    rounded = b.op("DEQUANTIZE", b.op("QUANTIZE", x, dtype=np.int8, quant=Q(0.05)), dtype=np.float32)
    model = b.build(exact := b.op("ABS", x), loose := b.op("NEG", rounded))
    gains = {exact.index: np.float32(1.01), loose.index: np.float32(1.03)}
    tamper(lambda run, inputs: Run({t: y * gains.get(t, 1) for t, y in run.tensors.items()}))
    assert verdict(model, X)[0] == "wrong"


def test_a_cpu_that_hangs_fails(tamper):
    tamper(lambda run, inputs: Run(failure=Failure("timeout", "no answer")))
    assert verdict(ABS) == ("fails", "measured")


def test_a_score_one_percent_lower_is_no_tie(tamper):
    model = chain([1, 4], node("ABS"), node("ARG_MAX", 1, dtype=np.int32, output_type=np.int32))
    tamper(lambda run, inputs: Run({t: y - 1 if y.dtype == np.int32 else y for t, y in run.tensors.items()}))
    assert verdict(model, np.float32([[0.1, 0.495, 0.5, 0.2]]))[0] == "wrong"


def test_one_output_of_nan_leaves_the_others_to_be_judged():
    b = ModelBuilder()
    x = b.input("x", [1, 4])
    found = assessed(b.build(b.op("SQRT", b.op("SUB", x, 9.0)), b.op("ABS", x)), X)
    assert found.parts[0].case.observed.judged == [0]


def test_one_accepted_cause_does_not_pass_another(declare, tmp_path):
    declare("crash")
    declare("crash", "second", "NEG")
    reflite.save(chain([1, 4], node("ABS"), node("NEG")), path := tmp_path / "m.tflite")
    choices = ["made-up"], ["made-up", "second"]
    assert [reflite.check(path, targets=["cpu"], accept=each).passed for each in choices] == [False, True]


def test_a_named_opencl_still_leaves_the_device_open():
    variants = Target.of(delegate="gpu", backend="opencl", precision="fp16").variants()
    assert {each.device for each in variants} == {"adreno", "mali"}


def test_an_unknown_file_is_not_sound():
    fixed = reflite.fix(ABS, static=True, runtime="2.14", delegate="gpu")
    assert (fixed.result, fixed.is_sound) == ("unknown", False)

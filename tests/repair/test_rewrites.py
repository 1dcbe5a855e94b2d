"""Over generated shapes, types and options, each rewrite keeps its word: to the verifier, and on the real runtime."""

from functools import partial

import numpy as np
import pytest

from reflite.backends.process.official import Official
from reflite.measure.gap import output_error
from reflite.model.build import ModelBuilder
from reflite.policy.bounds import ONE_NODE, QUANTIZED_OUTPUT
from reflite.repair.regions import Prover
from reflite.repair.truth import real_outputs
from reflite.rewrites.dequantize import meant_program
from reflite.rewrites.library import instead
from reflite.runtime.program import Program
from reflite.runtime.site import sites_of
from reflite.targets.target import Target
from tests.repair.applications import OPS_OF, applications

APPLICATIONS, DRAWS = 8, 400
BOUNDS = {"exact": 0, "reorders": ONE_NODE, "requantizes": QUANTIZED_OUTPUT}
OFFICIAL_DEFECTS = Target(kernels="reference").departures


@pytest.fixture(scope="module")
def official():
    with Official("reference", timeout=20) as runtime:
        yield runtime


def is_promised(change, model, inputs):
    given = dict(zip(model.main.inputs, inputs, strict=True))
    if any(np.unique(given[tensor]).size < given[tensor].size for tensor in change.distinct):
        return False
    bounds = (change.within.get(tensor, (-np.inf, np.inf)) for tensor in model.main.inputs)
    return all(((low <= x) & (x <= high)).all() for x, (low, high) in zip(inputs, bounds, strict=True) if low > -np.inf)


def meets_a_defect(model, inputs):
    return any(each.applies(site) for site in sites_of(Program(model).plan()) for each in OFFICIAL_DEFECTS)


def fault_of(site, change, after, inputs, official):
    before = site.plan.model
    if objection := Prover().objection(site, change):
        return objection
    if not is_promised(change, before, inputs) or meets_a_defect(after, inputs):
        return None
    run = official.run(after, inputs)
    if run.failure:
        return f"the official runtime fails: {run.failure.message}"
    got = real_outputs(after, 0, [run.tensors[tensor] for tensor in after.main.outputs])
    truths = [Program(before), *[meant_program(Program(before))] * (change.kind == "requantizes")]
    errors = (
        max(map(partial(output_error, rounded=False, least_peak=1), got, real_outputs(before, 0, truth.run(inputs))))
        for truth in truths
    )
    error = min(errors)
    return f"the official runtime is off by {error:.2g}" if error > BOUNDS[change.kind] + 1e-6 else None


@pytest.mark.parametrize("rewrite", OPS_OF, ids=lambda rewrite: rewrite.__name__)
def test_it_keeps_its_word(rewrite, official):
    tried, wanted = 0, max(APPLICATIONS, len(OPS_OF[rewrite]))
    for site, change, after, inputs in applications(rewrite, DRAWS):
        fault = fault_of(site, change, after, inputs, official)
        assert not fault, f"{fault}: {site.op} on {site.inputs} with {dict(site.node.options)}"
        if (tried := tried + 1) == wanted:
            break
    assert tried >= APPLICATIONS


def test_the_lowest_limit_on_values_stands_for_all():
    b = ModelBuilder()
    (site,) = sites_of(Program(b.build(b.op("NEG", b.input("x", [3])))).plan())
    prover = Prover()
    for largest in (1e6, 1e3, 1e9):
        assert not prover.objection(site, instead(site, "keep it", lambda b: b.keep(), largest=largest))
    assert prover.caveats == ["values stay below 1000"]

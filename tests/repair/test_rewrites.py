"""Over generated shapes, types and options, each rewrite keeps its word: to the verifier, and on the real runtime."""

from functools import cache, partial

import numpy as np
import pytest

from reflite import ModelBuilder
from reflite.backends.process.official import Official
from reflite.errors import UsageError
from reflite.fuzz.examples import Scope, draw_example
from reflite.fuzz.generators.choices import Recorded
from reflite.fuzz.generators.recipes import RECIPES
from reflite.inputs.feed import feed_for
from reflite.measure.gap import output_error
from reflite.policy.bounds import ONE_NODE, QUANTIZED_OUTPUT
from reflite.repair.regions import Prover
from reflite.repair.truth import real_outputs
from reflite.rewrites import cleanup, detours, mediapipe
from reflite.rewrites.change import with_changes, with_shapes_restated
from reflite.rewrites.dequantize import meant_program
from reflite.rewrites.library import RULES, rules_for
from reflite.runtime.program import Program
from reflite.runtime.site import sites_of
from reflite.targets.target import Target
from tests.repair.patterns import PATTERNS

rules_for("ADD")  # loads the library
APPLICATIONS, DRAWS = 8, 400
BOUNDS = {"exact": 0, "reorders": ONE_NODE, "requantizes": QUANTIZED_OUTPUT}
BESIDE_THE_LIBRARY = {
    cleanup.one_reshape: (),
    cleanup.one_transpose: (),
    cleanup.one_cast: (),
    cleanup.without_empty_operands: (),
    detours.with_a_node_after: ("ADD", "CONV_2D", "PAD", "MEAN"),
    detours.with_a_copy_for_each_reader: (),
    detours.kept_on_the_cpu: ("EQUAL", "SELECT_V2", "CAST", "GATHER"),
    mediapipe.in_builtins: (),
    detours.with_the_split_as_slices: (),
}
OPS_OF = {**RULES, **BESIDE_THE_LIBRARY}
OFFICIAL_DEFECTS = Target(kernels="reference").departures


@pytest.fixture(scope="module")
def official():
    with Official("reference", timeout=20) as runtime:
        yield runtime


@cache
def generated(op, number):
    example = draw_example(Recorded(f"{op} {number}"), Scope(ops=(op,)), op, single=True, ordinary=True)
    return example.model, list(example.inputs)


def drawn(rewrite, number):
    """A model and its inputs: a pattern if the rewrite has one, or else one node from the fuzzer."""
    if build := PATTERNS.get(rewrite.__name__):
        b = ModelBuilder()
        results = build(b, np.random.default_rng(number))
        model = b.build(*(results if isinstance(results, list) else [results]))
        return model, feed_for(model).arrays(number)
    ops = [op for op in OPS_OF[rewrite] or RECIPES if op in RECIPES]
    return generated(ops[number % len(ops)], number // len(ops))


def applications(rewrite, draws):
    for number in range(draws):
        model, inputs = drawn(rewrite, number)
        for site in sites_of(Program(model).plan()):
            if change := site.is_valid and site.node.outputs and rewrite(site):
                try:
                    after = with_shapes_restated(with_changes(model, [(site, change)]))
                except UsageError:  # the ops of that form do not take these operands, and the legalizer looks on
                    continue
                yield site, change, after, inputs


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

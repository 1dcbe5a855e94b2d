"""Seeded models to which each rewrite applies."""

from functools import cache

import numpy as np

from reflite import ModelBuilder
from reflite.errors import UsageError
from reflite.fuzz.examples import Scope, draw_example
from reflite.fuzz.generators.choices import Recorded
from reflite.fuzz.generators.recipes import RECIPES
from reflite.inputs.feed import feed_for
from reflite.rewrites import cleanup, detours, mediapipe
from reflite.rewrites.change import with_changes, with_shapes_restated
from reflite.rewrites.library import RULES, rules_for
from reflite.runtime.program import Program
from reflite.runtime.site import sites_of
from tests.repair.patterns import PATTERNS

rules_for("ADD")  # loads the library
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


def applications(rewrite, draws, first=0):
    for number in range(first, first + draws):
        model, inputs = drawn(rewrite, number)
        for site in sites_of(Program(model).plan()):
            if change := site.is_valid and site.node.outputs and rewrite(site):
                try:
                    after = with_shapes_restated(with_changes(model, [(site, change)]))
                except UsageError:  # the ops of that form do not take these operands, and the legalizer looks on
                    continue
                yield site, change, after, inputs

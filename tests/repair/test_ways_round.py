"""`fix` gets round each defect in the table, on that defect's own example. Those that it cannot are named here."""

import pytest

import reflite
from reflite.runtime.program import Program
from reflite.runtime.site import sites_of
from reflite.targets.defects.defect import all_defects
from reflite.targets.defects.examples import ExampleBuilder
from reflite.targets.defects.where import KernelSets, Stacks
from reflite.targets.standing import standing_of
from tests.gpu_emulator.test_hazards import CASES
from tests.support import assert_same, run_official

NO_WAY_ROUND = {
    "the fault lies in a NaN, an infinity or an overflow that comes from further up": """floor-div-overflow
        floor-mod-overflow power-overflow arg-extreme-nan leading-nan later-nan hlo-extreme-nan exp-of-nan
        log-of-non-finite rsqrt-of-zero huge-angle micro-nan-cast micro-arg-nan arg-of-nan relu6-of-nan sign-of-nan
        wrapping-cast wrapping-rare-cast narrowing-cast lowest-over-minus-one end-of-float32 float16-clamp-of-nan
        pool-of-nan quantize-nan broadcast-extreme-nan prelu-of-negative-zero micro-division-overflow
        arm-end-of-float32""",
    "no other op can write a recurrent op's state": """rnn-second-input merged-lstm-state lstm-no-activation
        peephole-overrun projection-overrun lstm-units""",
    "no rewrite has been written": """bfloat16-cast int16-bitcast int16-sign float16-bitcast float32-bitcast
        hlo-scatter-below-zero""",
    "no other op draws the same numbers, or holds a variable": "normal-stream micro-resized-variable",
    "the example's own inputs or outputs are at fault": """opengl-batch opengl-batch-copy first-item-only hlo-empty
        micro-crashing-types micro-empty-output micro-empty-reduction micro-computed-size micro-changing-size
        emptied-pad empty-pool oversized-window empty-wide-softmax empty-tensor@None""",
    "the result is valid": "heads-on-batch micro-small-rsqrt",
}
EXCUSED = {name for names in NO_WAY_ROUND.values() for name in names.split()}
ADVICE = "Give the defect a workaround, or keep its name in NO_WAY_ROUND true."
ON_A_CPU = [each for each in all_defects() if each.on.is_cpu and each.example and not each.is_copied]


@pytest.mark.parametrize("known", ON_A_CPU, ids=lambda known: known.code)
def test_on_a_cpu(known):
    model, inputs = known.example(ExampleBuilder())
    is_current = isinstance(known.on, KernelSets)
    runtime = known.on.newest.series if known.on.newest else "micro"
    runtime = "arm64" if isinstance(known.on, Stacks) else runtime
    options = {"only": [known.finding or known.code]} if is_current else {"runtime": runtime}
    fixed = reflite.fix(model, inputs or None, static=True, **options).model
    if not fixed and known.code not in EXCUSED:  # only a run shows those that depend on values
        fixed = reflite.fix(model, inputs or None, **options).model
    assert (fixed is None) == (known.code in EXCUSED), ADVICE
    if fixed:
        assert not any(map(known.applies, sites_of(Program(fixed).plan())))
        results = run_official(fixed, inputs, known.on.names[0] if is_current else "builtin")
        for got, want in zip(results, Program(fixed).run(inputs), strict=True):
            assert_same(got.astype(complex), want.astype(complex), 0.02)


@pytest.mark.parametrize(("known", "target"), CASES, ids=lambda each: getattr(each, "code", None) or each.backend or "")
def test_on_a_gpu(known, target):
    model, inputs = known.example(ExampleBuilder())
    depends_on_values = any(each.warning.code == known.code for each in standing_of(target, model).suspicions)
    fixed = reflite.fix(
        model, inputs or None, static=not depends_on_values, assume="small-integers", **target.options
    ).model
    assert (fixed is None) == bool({known.code, f"{known.code}@{target.backend}"} & EXCUSED), ADVICE
    if fixed:
        assert reflite.gpu(fixed, inputs or None, **target.options).expect == "right"

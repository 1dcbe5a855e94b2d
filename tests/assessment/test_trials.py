"""One runner on every sample: what is recorded, what is run again, and which near ties are allowed."""

from dataclasses import replace

import numpy as np
import pytest
from pytest import approx

from reflite import limits
from reflite.assessment import reference
from reflite.assessment.reference import are_all_nan, is_finite, work_of
from reflite.assessment.trials import Trial, run_on, trial_of, trial_on
from reflite.backends.protocol import Failure, Run
from reflite.errors import LimitError, UsageError
from reflite.inputs.feed import Feed
from reflite.runtime.program import Program
from tests.assessment.fakes import CPU, ERROR, GPU16, GPU32, MODEL, NO_MEMORY, F, Fake, X, case_of, in_turn, running_sum
from tests.diagnose.faults import chain, node
from tests.policy.test_origins import ABS, ARG_MAX, called, top_two
from tests.support import Q

RANDOM = chain([1, 4], lambda b, x: b.op("ADD", x, b.op("RANDOM_UNIFORM", [1, 4], dtype=F)))
ROOT = chain([1, 4], node("SQRT"))
ONES, TIE = np.ones((1, 4), F), F([[0.1, 0.5, 0.5002, 0.2]])
LOOKUP = chain([1], lambda b, x: b.op("GATHER", F([1, 2]), x), dtype=np.int32)


def test_the_worst_sample_is_kept_and_the_first_of_equals():
    trial = trial_of(case_of(samples=[X] * 4), Fake(GPU32, NEG=in_turn(1, 1.5, 1.5, 1.25)))
    assert (trial.samples, trial.call.name, trial.error, trial.went_wrong) == (4, "sample 1", 0.5, True)


def test_a_failure_ends_the_trial_at_its_sample():
    trial = trial_of(case_of(samples=[X] * 3), Fake(GPU32, NEG=in_turn(1, ERROR, 1)))
    assert (trial.samples, trial.call.name, trial.failure, trial.went_wrong) == (1, "sample 1", ERROR, True)
    assert (Trial(Fake()).error, Trial(Fake()).went_wrong, Trial(Fake()).is_cut_short) == (0, False, False)


@pytest.mark.parametrize(("target", "went_wrong"), [(GPU16, False), (GPU32, True)])
def test_only_float16_gets_its_bound(target, went_wrong):
    assert trial_of(case_of(), Fake(target, NEG=1.03)).went_wrong is went_wrong


@pytest.mark.parametrize(("inputs", "went_wrong"), [(None, False), (X, True)])
def test_what_becomes_of_nan_counts_only_for_given_inputs(inputs, went_wrong):
    model = chain([1, 4], node("MUL", F([1, 1, 1, np.nan])))
    assert trial_of(case_of(model, inputs), Fake(MUL=np.nan_to_num)).went_wrong is went_wrong


@pytest.mark.parametrize(
    ("target", "failure", "is_cut_short"),
    [
        (CPU, NO_MEMORY, True),
        (CPU, replace(ERROR, is_our_own=True), True),
        (GPU16, ERROR, False),
        (GPU16, Failure("timeout", ""), True),
        (CPU, Failure("timeout", ""), False),
    ],
)
def test_which_failures_say_nothing_of_the_model(target, failure, is_cut_short):
    assert Trial(Fake(target), failure=failure).is_cut_short is is_cut_short


@pytest.mark.parametrize(
    ("model", "options", "is_unsteady"),
    [
        (MODEL, {}, True),
        (MODEL, {"target": GPU32}, False),
        (MODEL, {"is_real": False}, False),
        (running_sum(ABS), {}, False),
        (RANDOM, {}, False),
    ],
)
def test_a_real_cpu_must_give_the_same_outputs_twice(model, options, is_unsteady):
    trial = trial_of(case_of(model), Fake(**options, ABS=in_turn(1, 1.0001), ADD=in_turn(1, 2)))
    assert trial.is_unsteady is trial.went_wrong is is_unsteady


def test_only_the_first_sample_runs_twice_and_must_not_fail_then():
    assert not trial_of(case_of(samples=[X] * 3), fake := Fake()).went_wrong
    assert len(fake.inputs) == 4
    assert trial_of(case_of(), Fake(ABS=in_turn(1, ERROR))).is_unsteady


def test_only_a_real_runtime_that_cannot_be_had_raises():
    def refuse(value):
        raise UsageError("no")

    call = next((case := case_of()).feed.calls())
    assert run_on(Fake(is_real=False, ABS=refuse), case, call).failure == ERROR
    with pytest.raises(UsageError):
        run_on(Fake(ABS=refuse), case, call)


@pytest.mark.parametrize(
    ("target", "factors", "error"),
    [
        (replace(GPU16, estimates=True), [1.05, 1.03], 0),
        (replace(GPU16, estimates=True), [1.006, 1.003], 0.006),
        (replace(GPU16, estimates=True), [1.05, 1.25], 0.25),
        (replace(GPU16, estimates=True, precision="mixed"), [1.05, 1], 0.05),
        (GPU16, [1.05, 1], 0.05),
    ],
)
def test_an_estimate_near_its_bound_gives_way_to_the_exact_run(target, factors, error):
    trial = trial_of(case_of(samples=[X, X]), Fake(target, NEG=in_turn(*factors)))
    assert (trial.error, trial.samples) == (approx(error, abs=1e-6), 1 if error == 0.25 else 2)


def test_the_exact_run_can_be_wrong_too(monkeypatch):
    monkeypatch.setattr(
        "reflite.assessment.trials.Local", lambda target: Fake(target, NEG=1 if target.estimates else 2)
    )
    assert trial_of(case_of(), Fake(replace(GPU16, estimates=True), NEG=1.03)).error == 1


def shifted(*by):
    return lambda value: value + F(by)


@pytest.mark.parametrize(
    ("spoiled", "went_wrong"),
    [
        ({"ABS": shifted(0, 0.001, 0, 0)}, False),
        ({"ABS": shifted(0, 0.03, 0, 0)}, True),
        ({"ABS": shifted(0, 0.001, 0, 0), "ARG_MAX": 3}, True),
        ({"ABS": shifted(0.1, 0, 0, 0)}, False),
        ({"ARG_MAX": 0.5}, False),
        ({"ARG_MAX": 0}, True),
        ({"ARG_MAX": 2}, True),
        ({"ARG_MAX": -1}, True),
    ],
)
def test_a_choice_may_turn_only_as_its_scores_allow(spoiled, went_wrong):
    case = case_of(chain([1, 4], ABS, ARG_MAX), TIE)
    assert trial_of(case, fake := Fake(GPU16, **spoiled)).went_wrong is went_wrong
    assert trial_on(case, fake, fake, next(case.observed.samples())).went_wrong is went_wrong


@pytest.mark.parametrize(("first", "went_wrong"), [(0.49905, False), (0.499, True)])
def test_scores_within_two_float16_steps_are_equal(first, went_wrong):
    case = case_of(chain([1, 4], ABS, ARG_MAX), F([[first, 0.1, 0.5, 0.2]]) / 1024)
    assert trial_of(case, Fake(GPU16, ARG_MAX=0)).went_wrong is went_wrong


def test_each_row_must_pick_an_equal_value_along_the_right_axis():
    model, x = chain([2, 2], ABS, node("ARG_MAX", 0, dtype=np.int32, output_type=np.int32)), F([[0.5, 0.7], [0.5, 0.1]])
    picks = [1, 0], [1, 1], [1, 2]
    trials = [trial_of(case_of(model, x), Fake(GPU16, ARG_MAX=lambda _, each=each: each)) for each in picks]
    assert [trial.went_wrong for trial in trials] == [False, True, True]


@pytest.mark.parametrize(("picks", "went_wrong"), [([[1, 2]], False), ([[2, 3]], True), ([[2]], True)])
def test_equal_values_may_come_in_any_order(picks, went_wrong):
    case = case_of(chain([1, 4], ABS, top_two), TIE)
    assert trial_of(case, Fake(GPU16, TOPK_V2=lambda _: picks)).went_wrong is went_wrong


@pytest.mark.parametrize(("target", "went_wrong"), [(GPU16, False), (GPU32, True)])
def test_float16_may_round_an_input_into_a_tie(target, went_wrong):
    case = case_of(chain([1, 4], node("FLOOR")), F([[0.5, 0.99999, 2.5, 3.5]]))
    assert trial_of(case, Fake(target, FLOOR=shifted(0, 1, 0, 0))).went_wrong is went_wrong


def test_whole_numbers_must_arrive_exactly():
    model, fake = chain([1, 4], ABS, node("FLOOR")), Fake(GPU16, ABS=0.999)
    assert [trial_of(case_of(model, x), fake).went_wrong for x in (X, X * F(1.0001))] == [True, False]


def test_a_few_flags_may_differ_only_behind_a_choice():
    def one_changed(value):
        return np.where(np.arange(100), value, 7)

    def both(b, x):
        return [b.op("CAST", x, dtype=np.int32), b.op("ABS", b.input("ids", [100], np.int32))]

    case = case_of(chain([100], both), [np.full(100, 0.5, F), np.ones(100, np.int32)])
    assert [trial_of(case, Fake(GPU16, **{op: one_changed})).went_wrong for op in ("CAST", "ABS")] == [False, True]


def test_a_tie_is_found_in_the_state_that_earlier_calls_built_up():
    case = case_of(
        running_sum(ABS, ARG_MAX), samples=[F([[0, 0.5, 0.1, 0]]), F([[0, 0, 0.1, 0]]), F([[0, 0, 0.301, 0]])]
    )
    fake = Fake(GPU16, ABS=shifted(0, 0.002, 0, 0))
    assert not trial_of(case, fake).went_wrong
    assert len(fake.inputs) == 6


def test_without_state_only_the_doubtful_call_runs_again():
    fake = Fake(GPU16, ABS=shifted(0, 0.001, 0, 0))
    assert not trial_of(case_of(chain([1, 4], ABS, ARG_MAX), samples=[X, TIE]), fake).went_wrong
    assert len(fake.inputs) == 3


def test_a_subgraph_does_not_disturb_the_second_look():
    """Its tensor 2 is not the main graph's tensor 2, from which the choice is made."""
    model = chain([2, 4], node("MUL", 1.0), lambda b, x: [ARG_MAX(b, x), called(ABS, node("NEG"))(b, x)])
    fake = Fake(GPU16, MUL=shifted(0, 0.001, 0, 0))
    assert not trial_of(case_of(model, np.tile(TIE, (2, 1))), fake).went_wrong


@pytest.mark.parametrize(
    ("layers", "terms", "scale"),
    [([], [0.3, -0.3], 0.18**0.5), ([], [30, -30], 4), ([], [35, -30], 20), ([node("TANH")], [30, -30], 1)],
)
def test_a_small_sum_is_read_on_the_scale_of_its_terms(layers, terms, scale):
    case = case_of(chain([1, 2], node("MUL", 2.0), node("SUM", 1), *layers), F([terms]) / 2)
    assert trial_of(case, Fake(GPU16, SUM=shifted(0.25))).error == approx(0.25 / scale, rel=0.03)


def test_one_call_of_a_session_can_fail():
    sample = next((case := case_of()).observed.samples())
    assert trial_on(case, Fake(), Fake(ABS=ERROR), sample).failure == ERROR


def test_which_calls_are_judged():
    cases = case_of(inputs=None), case_of(samples=[X] * 3), case_of(running_sum())
    assert [(case.observed.usable, case.observed.judged) for case in cases] == [
        ([0, 1], [0]),
        ([0, 1, 2], [0, 1, 2]),
        ([0, 1, 2, 3], [0, 1, 2, 3]),
    ]
    assert [len(list(calls)) for calls in (cases[0].observed.samples(), cases[0].observed.all_calls())] == [1, 2]


@pytest.mark.parametrize("kept", [20, 1000])
def test_a_call_of_only_nan_is_left_out_whether_outputs_are_kept_or_not(monkeypatch, kept):
    monkeypatch.setattr(reference, "_OUTPUT_BYTES_KEPT", kept)
    seen = case_of(ROOT, samples=[ONES, -ONES, 4 * ONES]).observed
    assert (seen.unusable, seen.not_finite.call.name) == (["sample 1"], "sample 1")
    assert [(each.call.name, each.outputs[0].max()) for each in seen.samples()] == [("sample 0", 1), ("sample 2", 2)]


def test_the_first_failure_is_kept_and_later_calls_still_run():
    seen = case_of(LOOKUP, samples=[np.int32([each]) for each in (5, 6, 1)]).observed
    assert (seen.usable, seen.unusable, seen.failure.call.name) == ([2], ["sample 0", "sample 1"], "sample 0")
    assert (seen.failure.values(0)[0].tolist(), seen.failure.values(1), seen.not_finite) == ([5], {}, None)


def test_nan_is_worse_than_infinity_and_the_first_of_equals_is_kept():
    infinite, holed = F([[np.inf, 1, 1, 1]]), F([[-1, 1, 1, 1]])
    seen = case_of(ROOT, samples=[infinite, holed, holed, infinite]).observed
    assert (seen.not_finite.call.name, seen.usable) == ("sample 1", [0, 1, 2, 3])
    assert case_of(ROOT, infinite).observed.not_finite
    assert [is_finite(each) for each in (F([np.finfo(F).max, 1]), F([1]), np.array(["a"]))] == [False, True, True]
    assert [are_all_nan(each) for each in ([], [F([np.nan])], [F([np.nan]), F([1])])] == [False, True, False]


def test_an_incident_is_replayed_from_the_state_before_its_call():
    incident = case_of(running_sum(node("SQRT")), samples=[ONES, X]).observed.not_finite
    assert incident.steps[0].outputs[0].tolist() == [[2, -1, 4, 5]]


@pytest.mark.parametrize(("x", "peak"), [([1, -9, 3, 4], 9), ([1, 9, 3, -4], 9), ([np.inf, -7, 3, 4], 7)])
def test_the_peak_is_of_any_finite_float_that_was_computed(x, peak):
    model = chain([1, 4], node("RESHAPE", [4]), node("TANH"), node("CAST", dtype=np.int32), node("ADD", 99))
    assert case_of(model, F([x])).observed.peak == peak


def test_work_counts_products_and_values():
    weights = np.ones((5, 4), F)
    models = [
        chain([3, 4], node("FULLY_CONNECTED", weights, None)),
        chain([3, 4], node("BATCH_MATMUL", weights.T[None])),
    ]
    assert [work_of(Program(each).plan()) for each in models] == [3 * 4 * 5 + 40 * (12 + 20 + 15)] * 2


@pytest.mark.parametrize(("limit", "usable", "spare"), [(479, [], 0), (480, [0], 0), (1500, [0], 2)])
def test_a_model_past_the_limit_is_not_run(limit, usable, spare):
    with limits.limited(experiment_work=limit):
        seen = case_of().observed
    assert (seen.usable, seen.spare_runs, bool(seen.obstacle)) == (usable, spare, not usable)


@pytest.mark.parametrize("error", [UsageError("No."), LimitError("Too large. Raise it.")])
def test_calls_that_cannot_be_made_are_an_obstacle_unless_a_sample_is_unreadable(monkeypatch, error):
    def calls(*_):
        raise error

    monkeypatch.setattr(Feed, "calls", calls)
    assert case_of().observed.obstacle
    if type(error) is UsageError:
        with pytest.raises(UsageError):
            assert case_of(samples=[X]).observed


@pytest.mark.parametrize("options", [{"target": GPU16}, {"target": GPU16, "is_real": False}, {}])
def test_a_real_gpu_is_asked_only_for_the_values_of_its_choices(options):
    def choosing(b, x):
        wide = b.op("ARG_MIN", x, 1, dtype=np.int64, output_type=np.int64)
        return [b.op("CAST", each, dtype=F) for each in (wide, ARG_MAX(b, x), top_two(b, x)[1])]

    model = chain([1, 4], node("NEG"), ABS, choosing)
    fake, shown = Fake(**options, ARG_MAX=0.5), []
    run = fake.run

    def watched(model, inputs, keep_all=False):
        shown.append("all" if keep_all else len(model.main.outputs))
        return run(model, inputs, keep_all=keep_all)

    fake.run = watched
    assert not trial_of(case_of(model, TIE), fake).went_wrong
    assert shown == [6 if options == {"target": GPU16} else "all"]


def test_ruined_scores_get_the_blame_and_not_what_follows_from_them():
    model = chain([1, 4], ABS, ARG_MAX)
    assert trial_of(case_of(model, TIE), Fake(GPU16, ABS=1.1, ARG_MAX=0)).worst.tensor == 1


@pytest.mark.parametrize(
    "shown",
    [
        lambda scores, index: {3: index},
        lambda scores, index: {1: scores[0], 3: index},
        lambda scores, index: {1: scores},
        lambda scores, index: {1: scores, 3: index.astype(np.int64)},
    ],
)
def test_a_tie_that_the_runner_does_not_show_is_no_excuse(shown):
    fake = Fake(GPU16, is_real=False, ARG_MAX=0.5)
    run = fake.run

    def partly(model, inputs, keep_all=False):
        whole = run(model, inputs, keep_all=keep_all)
        return Run(shown(whole.tensors[1], whole.tensors[3])) if keep_all else whole

    fake.run = partly
    assert trial_of(case_of(chain([1, 4], ABS, ARG_MAX), TIE), fake).went_wrong


def test_quantized_scores_may_move_a_step_and_turn_a_tie():
    model, x = chain([1, 4], ABS, ARG_MAX, dtype=np.int8, quant=Q(0.5)), np.int8([[1, 50, 51, 2]])
    assert not trial_of(case_of(model, x), Fake(GPU16, ABS=shifted(0, 2, 0, 0))).went_wrong


def test_an_integer_input_is_not_rounded_to_float16():
    model = chain([1, 2], ARG_MAX, dtype=np.int8, quant=Q(0.5))
    assert not trial_of(case_of(model, np.int8([[50, 50]])), Fake(GPU16, ARG_MAX=lambda index: index + 1)).went_wrong


def test_one_call_of_a_model_with_state_gets_no_second_look():
    case, fake = case_of(running_sum(ABS, ARG_MAX), TIE), Fake(GPU16, ABS=shifted(0, 0.001, 0, 0))
    assert trial_on(case, fake, fake, next(case.observed.samples())).went_wrong


def test_work_counts_a_whole_filter_and_one_matrix_of_a_batch():
    convolution = chain([1, 1, 1, 2], node("CONV_2D", np.ones((3, 2, 2, 2), F), np.ones(3, F), padding="SAME"))
    batched = chain([2, 1, 2], node("BATCH_MATMUL", np.ones((2, 2, 3), F)))
    assert [work_of(Program(each).plan()) for each in (convolution, batched)] == [24 + 40 * 32, 12 + 40 * 22]


def test_every_choice_and_every_sum_gets_its_second_look():
    def many(b, x):
        y = b.input("y", [1, 4])
        _, later = b.ops("SPLIT", 0, b.op("CONCATENATION", y, y, axis=0), outputs=2, num_splits=2)
        wide = b.op("ARG_MIN", y, 1, dtype=np.int64, output_type=np.int64)
        sums = [b.op("SUM", b.op("MUL", y, F([5, -1, 0, 0])), 1) for _ in range(2)]
        return [wide, ARG_MAX(b, y), ARG_MAX(b, later), top_two(b, b.op("ABS", y))[0], *sums]

    fake = Fake(GPU16, ARG_MAX=0.5, SUM=shifted(0.01), TOPK_V2=lambda picks: picks[:, ::-1])
    assert not trial_of(case_of(chain([1], many), [F([0]), TIE]), fake).went_wrong


def test_tiny_scores_are_not_all_equal():
    assert trial_of(case_of(chain([1, 4], ABS, ARG_MAX), TIE / 1e9), Fake(GPU16, ARG_MAX=0)).went_wrong


def test_an_input_beyond_float16_is_no_tie():
    assert trial_of(case_of(chain([1, 4], ARG_MAX), TIE * 1e6), Fake(GPU16, ARG_MAX=0)).went_wrong


def test_scores_may_be_any_result_of_their_node():
    def second_half(b, x):
        return b.ops("SPLIT", 0, x, outputs=2, num_splits=2)[1]

    case = case_of(chain([2, 4], second_half, ARG_MAX), np.tile(TIE, (2, 1)))
    assert not trial_of(case, Fake(GPU16, SPLIT=shifted(0, 0.001, 0, 0))).went_wrong

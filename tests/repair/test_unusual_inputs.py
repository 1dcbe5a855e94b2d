"""Repairs that are right on random inputs, and could be wrong on real ones. The official runtime is the judge."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import reflite
from reflite import ModelBuilder, Spec
from reflite.assessment.checks import resize
from reflite.kernels.dtypes import FLOAT32, INT32, RESOURCE
from reflite.model.graph import Buffer, Signature
from reflite.rewrites import carriers, replicate
from tests.support import assert_same, draw, run_official, with_a_memory_plan

fix = partial(reflite.fix, static=True)


def floored_below_its_peak():
    """As in a log-mel front end."""
    b = ModelBuilder()
    y = b.op("RESHAPE", b.input("x", [1, 16]), [1, 4, 4])
    return b.build(b.op("MAXIMUM", y, b.op("SUB", b.op("REDUCE_MAX", y, [0, 1, 2]), 8.0)))


@pytest.mark.parametrize("is_foreseen", [True, False])
def test_a_loud_item_does_not_reach_the_others(is_foreseen, monkeypatch):
    if not is_foreseen:  # then the verifier must see it
        followed = resize.followed
        monkeypatch.setattr(resize, "followed", lambda *given: replace(followed(*given), merges=False))
    model, x = floored_below_its_peak(), draw([3, 16]) * np.array([[1], [50], [1]], "f")
    (got,) = run_official(fix(model, shapes={0: x.shape}).model, [x])
    assert_same(got, np.concatenate([run_official(model, [item[None]])[0] for item in x]))


def test_a_floor_that_no_trial_reaches_does_not_mix_the_items_either():
    b = ModelBuilder()
    y = b.op("RESHAPE", b.input("x", [1, 16]), [1, 4, 4])
    model = b.build(b.op("DIV", y, b.op("MAXIMUM", b.op("REDUCE_MAX", y, [0, 1, 2]), 32767.0)))
    x = np.repeat(np.array([[1e6], [32767]], "f"), 16, axis=1)
    assert (run_official(fix(model, shapes={0: x.shape}).model, [x])[0] == 1).all()


def running_sum_with_a_reset():
    b = ModelBuilder()
    start, reset = b.subgraph("start"), b.subgraph("reset")
    handles = {
        g: g.ops("VAR_HANDLE", outputs=[Spec(RESOURCE).like([])], shared_name="sum")[0] for g in (b, start, reset)
    }
    for g, value in (start, np.zeros((1, 2), "f")), (reset, reset.input("to", [1, 2])):
        g.ops("ASSIGN_VARIABLE", handles[g], value, outputs=[])
    b.ops("CALL_ONCE", outputs=[], init_subgraph_index=start.index)
    x = b.input("x", [1, 2])
    total = b.op("RESHAPE", b.op("ADD", b.ops("READ_VARIABLE", handles[b], outputs=[x.spec])[0], x), [1, 2])
    b.ops("ASSIGN_VARIABLE", handles[b], total, outputs=[])
    model = b.build(total, signature="step")
    second = Signature("reset", reset.index, (("to", reset.inputs[0]),), ())
    return replace(model, signatures=(*model.signatures, second))


@pytest.mark.parametrize("is_foreseen", [True, False])
def test_a_reset_must_reach_every_item(is_foreseen, monkeypatch):
    model = running_sum_with_a_reset()
    assert fix(replace(model, signatures=model.signatures[:1]), shapes={0: (3, 2)}).model
    if not is_foreseen:
        monkeypatch.setattr(replicate, "_variables", lambda *_: set())
    fixed = fix(model, shapes={0: (3, 2)})
    assert (fixed.model, fixed.is_sound) == (None, False)


@pytest.mark.parametrize("is_foreseen", [True, False])
def test_a_select_that_guards_a_division_is_not_blended(is_foreseen, monkeypatch):
    """The user vouches for the inputs, and not for what the model makes of them."""

    def guarded(divide):
        b = ModelBuilder()
        x = b.input("x", [1, 1, 2, 4])
        return b.build(b.op("SELECT_V2", b.op("EQUAL", x, 0.0), 1.0, divide(b, x), dtype=FLOAT32))

    def is_blended(model):
        return any("blend" in each.summary for each in fix(model, targets="opengl", assume="finite").applied)

    if not is_foreseen:
        monkeypatch.setattr(carriers, "source_of_infinity", lambda *_: None)
    assert is_blended(guarded(lambda b, x: b.op("DIV", x, 3.0)))
    assert not is_blended(guarded(lambda b, x: b.op("DIV", b.op("SIN", x), x)))


@pytest.mark.parametrize("masked", [-np.inf, np.finfo("f").min])
def test_top_k_takes_masked_scores_once_each(masked):
    b = ModelBuilder()
    model = b.build(*b.ops("TOPK_V2", b.input("x", [3, 5]), 4, outputs=[Spec(FLOAT32), Spec(INT32)]))
    x = np.where([[1, 0, 0, 0, 0], [0, 0, 0, 1, 1], [0] * 5], 2, masked).astype("f")
    assert_same(run_official(fix(model, runtime="micro", max_growth=100).model, [x])[1], run_official(model, [x])[1])


def test_the_spectrum_of_a_loud_tone_stays_within_float16():
    b = ModelBuilder()
    spectrum = b.op("RFFT2D", b.input("x", [1, 1, 64]), [1, 64], dtype=np.complex64)
    model, tone = (
        b.build(b.op("COMPLEX_ABS", spectrum, dtype=FLOAT32)),
        20 * np.sin(np.arange(64, dtype="f"))[None, None],
    )
    fixed = fix(model, targets="litert-gpu+fp16").model
    assert_same(run_official(fixed, [tone])[0], run_official(model, [tone])[0], 1e-3)
    values = run_official(fixed.with_outputs(list(fixed.main.producers)), [tone])
    assert 256 < max(np.abs(value).max() for value in values) < np.finfo(np.float16).max


def test_metadata_that_holds_old_numbers_is_dropped_and_the_rest_is_kept():
    model = with_a_memory_plan(floored_below_its_peak())
    others = ((name, Buffer(memoryview(b"\1"))) for name in ("model_control_dependencies", "author"))
    fixed = fix(replace(model, metadata=(*model.metadata, *others)), shapes={0: (2, 16)})
    assert [name for name, _ in fixed.model.metadata] == ["author"]
    assert "OfflineMemoryAllocation" in str(fixed.official)


def test_a_file_that_needs_its_memory_plan_is_left_alone():
    b = ModelBuilder()
    model = b.build(b.op("ethos-u", b.op("FlexNeg", b.input("x", [4]), shape=[4]), shape=[4]))
    assert fix(model).model
    fixed = fix(with_a_memory_plan(model))
    assert fixed.model is None
    assert "Vela" in str(fixed.rejected[0].verification)

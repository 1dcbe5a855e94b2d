"""The table of old releases, held against what the real ones did. bench/record_bugs.py and the sweep record that."""

from functools import cache

import pytest

import reflite
from bench import record_bugs, sweep_releases
from bench.record_bugs import BUGS, UNLOADABLE, digest_of, example_of, shows_in_the_file
from examples.build import int64_pad
from reflite.backends.local import Local
from reflite.backends.process import environments
from reflite.backends.process.official import Official
from reflite.errors import UsageError
from reflite.measure.gap import gap_between
from reflite.targets.defects.examples import ExampleBuilder
from reflite.targets.release_names import release_named
from reflite.targets.releases import CURRENT, RELEASES
from reflite.targets.target import Target
from reflite.targets.versions import accepted_versions
from tests.support import Fed, assert_same, draw, one_op, run_official

AROUND_BUG = [code for code, each in BUGS.items() if each.workaround]
SAMPLES = {code: each.example(ExampleBuilder()) for code, each in BUGS.items()}


@cache
def real(release):
    return Official("builtin", release, timeout=20)


def codes(model, inputs, release, static=True):
    faults = reflite.explain(model, inputs, runtime=release.series, static=static).faults
    return {each.code for root in faults for each in (root, *root.consequences)}


def effect_on(release, model, inputs):
    run = real(release).run(model, inputs)
    if run.failure:
        return run.failure.kind
    gap = gap_between(run.tensors[model.main.outputs[-1]], reflite.run(model, inputs)[-1])
    return "wrong" if gap.error > (3 if gap.in_steps else 0.02) else None


@pytest.fixture
def nothing_installed(monkeypatch, tmp_path):
    monkeypatch.setenv("REFLITE_CACHE", str(tmp_path))


@pytest.mark.parametrize("code", BUGS)
def test_a_bug_is_found_until_it_is_fixed(code, nothing_installed):
    bug, (model, inputs), static = BUGS[code], SAMPLES[code], shows_in_the_file(BUGS[code])
    assert code in codes(model, inputs, bug.on.last, static)
    for release in *RELEASES[bug.on.last.age + 1 :][:1], *bug.on.spared:
        assert code not in codes(model, inputs, release, static)


@pytest.mark.parametrize("code", AROUND_BUG)
def test_its_repair_keeps_the_outputs(code, nothing_installed):
    model, inputs = SAMPLES[code]
    saturates = code in ("wrapping-sum", "wrapping-int16-sum", "quantized-sum")  # as those examples must
    options = {"only": [code]} if saturates else {"static": shows_in_the_file(BUGS[code])}
    fixed = reflite.fix(model, inputs, runtime=BUGS[code].on.last.series, **options)
    left = ["clipping", "quantization-loss"] if saturates else []
    assert (fixed.rejected, [finding.code for finding in fixed.remaining]) == ((), left)
    gap = gap_between(run_official(fixed.model, inputs, "builtin")[-1], reflite.run(model, inputs)[-1])
    assert gap.error <= (1 if gap.in_steps else 0.02)


@pytest.mark.parametrize("code", BUGS)
def test_just_the_listed_releases_had_it_and_the_repair_worked_there(code):
    bug, row = BUGS[code], record_bugs.recorded().get(code, {})
    assert row.get("digest") == digest_of(example_of(bug)), "run python -m bench.record_bugs --changed"
    effects = {r: effect for r, effect in zip(RELEASES, row["example"].split(), strict=True) if effect != UNLOADABLE}
    assert {r for r, effect in effects.items() if effect != "right"} == {r for r in effects if bug.on(Target(r))}
    assert effects[bug.on.last] == bug.effect
    if bug.workaround:
        assert row["repaired"].split()[bug.on.last.age] == "right"


def test_the_table_predicts_the_recorded_sweep():
    runs = sweep_releases.tally(sweep_releases.recorded())
    assert runs["predicted"] > 500
    assert runs["predicted"] >= 0.95 * (runs["predicted"] + runs["missed"])
    assert runs["not seen"] <= 125  # as recorded: mostly bugs that those particular values happened to hide


@pytest.mark.parametrize("code", [code for code, each in BUGS.items() if each.replay])
def test_a_replay_gives_the_real_values(code):
    bug, (model, inputs) = BUGS[code], SAMPLES[code]
    release = min(bug.on.last, release_named("2.11"))
    if not environments.is_installed(release):
        pytest.skip(f"{release} is not in the cache")
    replayed, run = (side.run(model, inputs) for side in (Local(Target(release)), real(release)))
    assert_same(replayed.tensors[model.main.outputs[0]], run.tensors[model.main.outputs[0]])


def test_a_broadcast_that_takes_the_fast_path_is_no_bug():
    model, inputs = one_op("ADD", Fed(draw([2, 2, 3, 2, 2])), Fed(draw([2, 2])))
    assert codes(model, inputs, RELEASES[0]) == set()


def test_the_int64_entry_on_a_real_release():
    try:
        runtime = real(release := release_named("2.11.0"))
    except UsageError as error:
        pytest.skip(str(error))
    model, inputs = SAMPLES["int64-paddings"]
    (output,) = model.main.outputs
    assert effect_on(release, model, inputs) == "wrong"
    assert_same(Local(Target(release)).run(model, inputs).tensors[output], runtime.run(model, inputs).tensors[output])
    assert effect_on(release, reflite.fix(model, inputs, runtime="2.11.0").model, inputs) is None

    log = runtime.allocate(int64_pad(), []).failure.message
    cause = reflite.explain(int64_pad(), log=log).findings[0]
    assert (cause.code, cause.node, cause.blamed_node) == ("int64-paddings", 0, 2)
    assert reflite.diff(int64_pad(), against=runtime).first_divergence.node == 0


@pytest.mark.parametrize(
    ("name", "requirement"),
    [
        ("2.11.0", "tflite-runtime==2.11.0"),
        ("v2.16", "tensorflow-cpu==2.16.2"),
        ("2.16.1", "tensorflow-cpu==2.16.1"),
        ("1.2", "ai-edge-litert==1.2.0"),
        ("2.1.0", "ai-edge-litert==2.1.0"),
        ("LiteRT 2.0", "ai-edge-litert==2.0.3"),
        ("ai-edge-litert==2.1.5", "ai-edge-litert==2.1.5"),
        ("org.tensorflow:tensorflow-lite-gpu:2.16.1", "tensorflow-cpu==2.16.1"),
        ("com.google.ai.edge.litert:litert:1.4.2", "ai-edge-litert==1.4.2"),
        ("TensorFlowLiteSwift 2.12.0", "tflite-runtime==2.12.0"),
        ("tflite_flutter@0.11", "tflite-runtime==2.11.0"),
        ("tflite_flutter: ^0.11.0/ios", "tflite-runtime==2.12.0"),
        ("tflite_flutter@0.12.0/android", "tflite-runtime==2.12.0"),
        ("tflite_flutter/android", "ai-edge-litert==1.4.0"),
        ("react-native-fast-tflite@1.6.1/android", "ai-edge-litert==1.0.1"),
        ("react-native-fast-tflite", "tensorflow-cpu==2.17.0"),
    ],
)
def test_names(name, requirement):
    assert release_named(name).requirement == requirement


@pytest.mark.parametrize(
    "name", ["2.6", "litert-2.11", "latest", "", "org.tensorflow:tensorflow-lite:2.4.0", "2.11/ios"]
)
def test_an_unknown_release_gets_the_list(name):
    with pytest.raises(UsageError, match=r"Give one of: 2\.7, 2\.8"):
        release_named(name)


def test_every_release_was_probed():
    assert all(1 in accepted_versions(release, "ADD") for release in RELEASES)
    assert len(accepted_versions(RELEASES[0], "FULLY_CONNECTED")) < len(accepted_versions(CURRENT, "FULLY_CONNECTED"))


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("com.google.android.gms:play-services-tflite-java:16.4.0", "runtimeVersion"),
        ("16.1.0", "Play services"),
        ("tflite_flutter@0.9.1", r"from 0\.10\.0 to"),
        ("tflite_flutter@0.99", "build.gradle"),
    ],
)
def test_a_name_that_gives_no_release_says_where_to_look(name, words):
    with pytest.raises(UsageError, match=words):
        release_named(name)


@pytest.mark.parametrize(
    ("name", "words"),
    [("2.4.0", "2.4.0 is taken for LiteRT 2.4."), ("tflite_flutter@0.11", "ships 2.11 on Android and 2.12 on iOS.")],
)
def test_explain_says_how_it_read_the_name(cli, name, words):
    reflite.save(int64_pad(), "m.tflite")
    assert words in " ".join(cli("explain", "m.tflite", "--runtime", name, "--static").out.split())


def test_check_has_a_row_for_each_platform_of_a_plugin(tmp_path):
    reflite.save(int64_pad(), tmp_path / "m.tflite")
    rows = reflite.check(tmp_path, targets=["tflite_flutter", "tflite_flutter@0.12.0"]).rows
    assert [(row.target, row.result) for row in rows] == [
        ("tflite_flutter 0.12 Android", "right"),
        ("tflite_flutter 0.12 iOS", "fails"),
        ("tflite_flutter 0.12.0", "fails"),
    ]


def test_the_patches_of_litert_2_1_differ():
    newest = [accepted_versions(release_named(f"2.1.{patch}"), "CONCATENATION")[-1] for patch in range(8)]
    assert newest == [4, 4, 5, 5, 5, 5, 6, 6]
    assert all(release_named(release_named(f"2.1.{n}").series) == release_named(f"2.1.{n}") for n in range(8))

"""Run models on the real old releases, and list what the table of their bugs misses or wrongly predicts.

    python -m bench.sweep_releases [--seed 0] [--cases 6] [--models FOLDER] [--op PAD] [--record] [RELEASE...]

Each op is drawn in each of its types, with random options, ranks, broadcasts and values. Only models on which reflite
and the current builtin kernels agree are used, so only what has changed since shows.
"""

import argparse
import io
import json
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

import reflite
from bench.batch import Batch, faults_on, loads
from bench.faults import Fault, Subject, single_node, subject_of
from reflite.fuzz.examples import Example
from reflite.fuzz.generators.recipes import RECIPES
from reflite.inputs.feed import feed_for
from reflite.kernels.dtypes import type_name
from reflite.policy.nodes import is_unseeded
from reflite.rewrites.versions import needed_version
from reflite.runtime.program import Program
from reflite.targets.defects.defect import Defect, all_defects
from reflite.targets.release_names import release_named
from reflite.targets.releases import CURRENT, RELEASES, Release
from reflite.targets.target import Target

RECORDING = Path(__file__).parent.parent / "tests/targets/recorded/sweep.zip"


class Case:
    def __init__(self, name: str, subject: Subject, is_versioned: bool) -> None:
        self.name, self.subject, self.model = name, subject, subject.example.model
        self.is_versioned = is_versioned
        """Otherwise it declares version 1 whatever it uses, so a release may rightly refuse it with an error."""
        self.faults: dict[Release, Fault] = {}
        self.refusals: dict[Release, Fault] = {}
        """Such errors are counted apart."""

    @cached_property
    def defects(self) -> list[Defect]:
        """Those that it has on some target."""
        plans = Program(self.model).all_plans([value.shape for value in self.subject.example.inputs])
        return [each for each in all_defects(gpu=False) if each.applies(self.subject.site) or each.sites(plans)]

    def predicted_on(self, release: Release) -> list[str]:
        return [each.code for each in self.defects if each.on(Target(release, kernels="builtin"))]


def run_on(release: Release, cases: Iterable[Case]) -> None:
    loading = [case for case in cases if loads(release, case.model)]
    for case, fault in zip(loading, faults_on(release, [case.subject for case in loading]), strict=True):
        if fault.effect == "wrong" and len(case.model.main.nodes) > 1 and _is_only_rounding(release, case):
            fault = Fault("right")
        if not fault.is_of_the_binding:
            (case.faults if fault.effect != "error" or case.is_versioned else case.refusals)[release] = fault


def _is_only_rounding(release: Release, case: Case) -> bool:
    """Kernels round differently, and that adds up along a network. Then no single node diverges."""
    return reflite.diff(case.model, list(case.subject.example.inputs), against=release.series).agrees


def generated(seed: str, cases: int, ops: Sequence[str]) -> Iterator[Case]:
    for op in ops or sorted(RECIPES):
        for dtype, number in ((dtype, number) for dtype in RECIPES[op].types for number in range(cases)):
            name = f"{op} {type_name(dtype)} {number}"
            if subject := single_node(f"sweep {seed} {name}", op, dtype, ordinary=number % 3 == 0):
                version, model = needed_version(subject.site), subject.example.model
                graph = replace(model.main, nodes=(replace(subject.site.node, version=version or 1),))
                model = reflite.load(reflite.to_bytes(model.with_subgraph(0, graph)))
                if stamped := subject_of(replace(subject.example, model=model)):
                    yield Case(name, stamped, version is not None)


def converted(folder: Path) -> Iterator[Case]:
    """Roundings add up along a network, so these are held against the current kernels' own outputs."""
    with closing(Batch(CURRENT, "builtin")) as current:
        for path in sorted(folder.glob("*.tflite")):
            model, beside = reflite.load(path), path.with_suffix(".npz")
            example = Example(model, tuple(feed_for(model, beside if beside.exists() else None).arrays()))
            if (subject := subject_of(example)) and not (run := current.runs([example])[0]).failure:
                yield Case(path.stem, subject._replace(outputs=[run.tensors[t] for t in model.main.outputs]), True)


def sound(cases: Iterable[Case]) -> list[Case]:
    fair = [c for c in cases if not is_unseeded(c.subject.site.node) and not c.predicted_on(CURRENT)]
    faults = faults_on(CURRENT, [case.subject for case in fair])
    return [case for case, fault in zip(fair, faults, strict=True) if fault.effect == "right"]


def tally(cases: Iterable[Case]) -> Counter[str]:
    """Of the runs."""
    names = {(True, True): "predicted", (False, True): "missed", (True, False): "not seen", (False, False): "right"}
    return Counter(
        names[bool(case.predicted_on(release)), fault.effect != "right"]
        for case in cases
        for release, fault in case.faults.items()
    )


def report(cases: Sequence[Case]) -> None:
    rows: dict[str, dict[Case, list[str]]] = defaultdict(lambda: defaultdict(list))
    for case in cases:
        for release, fault in case.faults.items():
            if (known := case.predicted_on(release)) and fault.effect == "right":
                rows[f"not seen: {known[0]}"][case].append(release.series)
            elif not known and fault.effect != "right":
                rows[f"missed: {case.name.rsplit(' ', 1)[0]} {fault.effect} {fault.words}"][case].append(release.series)
    for heading, found in sorted(rows.items()):
        print(f"{heading} ({len(found)} models)")
        for case, releases in list(found.items())[:2]:
            print(f"    {releases[0]} to {releases[-1]}: {repr(case.subject.example)[9:-1][:200]}")
    runs = tally(cases)
    print(
        f"{len(cases):,} models, {runs.total():,} runs: the table predicts {runs['predicted']:,} faults and misses "
        f"{runs['missed']:,}. It predicts {runs['not seen']:,} that did not show."
    )
    refused = [bool(case.predicted_on(release)) for case in cases for release in case.refusals]
    print(f"Apart from those, {len(refused):,} errors where version 1 may be too low. It predicts {sum(refused):,}.")


def record(cases: Iterable[Case]) -> None:
    """The generated models that had a fault, or that the table suspects, with what each release did."""
    results = {}
    with zipfile.ZipFile(RECORDING, "w", zipfile.ZIP_DEFLATED) as archive:
        for case in cases:
            if set(tally([case])) - {"right"}:
                inputs = io.BytesIO()
                np.savez(inputs, *(x.astype(bytes) if x.dtype == object else x for x in case.subject.example.inputs))
                archive.writestr(f"{case.name}.tflite", reflite.to_bytes(case.model))
                archive.writestr(f"{case.name}.npz", inputs.getvalue())
                results[case.name] = {release.series: fault.effect for release, fault in case.faults.items()}
        archive.writestr("results.json", json.dumps({"schema": 1, "results": results}))


def recorded() -> Iterator[Case]:
    with zipfile.ZipFile(RECORDING) as archive:
        for name, effects in json.loads(archive.read("results.json"))["results"].items():
            stored = np.load(io.BytesIO(archive.read(f"{name}.npz"))).values()
            inputs = tuple(x.astype(object) if x.dtype.kind == "S" else x for x in stored)
            subject = subject_of(Example(reflite.load(archive.read(f"{name}.tflite")), inputs))
            assert subject, f"reflite no longer runs {name}"
            case = Case(name, subject, True)
            case.faults = {release_named(series): Fault(effect) for series, effect in effects.items()}
            yield case


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("releases", nargs="*", type=release_named, default=RELEASES[:-1])
    parser.add_argument("--seed", default="0")
    parser.add_argument("--cases", type=int, default=6, help="generated models for each op and type")
    parser.add_argument("--models", type=Path, help="a folder of converted models, each with its inputs in an .npz")
    parser.add_argument("--op", action="append", default=[])
    parser.add_argument("--record", action="store_true", help="keep the results for the tests")
    arguments = parser.parse_args()
    drawn = sound(generated(arguments.seed, arguments.cases, arguments.op))
    cases = [*drawn, *(converted(arguments.models) if arguments.models else ())]
    for release in arguments.releases:
        run_on(release, cases)
    report(cases)
    if arguments.record:
        record(drawn)


if __name__ == "__main__":
    with np.errstate(all="ignore"):
        main()

"""How often the verdict without a driver is what LiteRT's real accelerator does.

python -m bench.gpu_fuzz COUNT SEED [--networks FILE...]    near the delegate's patterns, and regions of networks
python -m bench.gpu_fuzz COUNT SEED --drawn [TYPE...]       graphs of drawn ops
"""

import argparse
import random
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count, cycle, islice
from pathlib import Path

from bench.gpu_patterns import PATTERNS, near_a_pattern
from bench.gpu_regions import regions
from reflite.assessment.assess import assess
from reflite.assessment.budget import Budget
from reflite.backends.local import Local
from reflite.backends.process.accelerator import Accelerator
from reflite.backends.protocol import Run
from reflite.fuzz.examples import Example, Scope, sketched
from reflite.fuzz.generators.choices import Recorded
from reflite.inputs.feed import feeds_for
from reflite.model.graph import Model
from reflite.policy.outputs import Policy, Reading
from reflite.runtime.program import Program
from reflite.targets.defects.examples import Reproducer
from reflite.targets.target import Target

TARGET = Target(delegate="litert-gpu", precision="fp32")
TYPES = ("float32", "int8", "int32", "bool")
_MOST_NODES = 6
_CARRIED = ("float32", "float16", "int32", "int16", "int8", "uint8", "bool")
Case = tuple[str, Reproducer]
"""With the name of its pattern or network."""


def _is_fit(model: Model) -> bool:
    graph = model.main
    is_carried = all(graph.tensors[index].dtype.name in _CARRIED for index in (*graph.inputs, *graph.outputs))
    return is_carried and TARGET.delegation(model).verdict.outcome != "none"


def graphs(seed: str, types: Sequence[str] = TYPES) -> Iterator[Example]:
    """Of two ops or more, of which the accelerator takes at least one. Two in three are all of the first type.

    One that the CPU kernels themselves are known to refuse or crash on is left out.
    """
    plain, mixed = (Scope.of((), each, _MOST_NODES, TARGET).menu for each in (types[:1], types))
    fatal = [each for each in Target().departures if each.effect != "wrong"]
    for number in count():
        choices, menu = Recorded(f"{seed} {number}"), mixed if number % 3 == 2 else plain
        example = sketched(choices, menu, None, choices.integer(2, _MOST_NODES), ordinary=True)
        if len(example.model.main.nodes) < 2 or not _is_fit(example.model):
            continue
        plans = [Program(example.model).plan()]
        if not any(each.sites(plans) for each in fatal):
            yield example


def drawn(seed: str, types: Sequence[str]) -> Iterator[Case]:
    for example in graphs(seed, types):
        yield "drawn", Reproducer(example.model, example.inputs)


def near_patterns(seed: str) -> Iterator[Case]:
    for number, pattern in enumerate(cycle(PATTERNS)):
        yield pattern.__name__, near_a_pattern(pattern, f"{seed} {number}")


def cut_from(networks: Sequence[Path], seed: str) -> Iterator[Case]:
    """Only those of which the accelerator takes a node, and whose edges its Python binding can carry."""
    for path, source in cycle([(path, regions(path, seed)) for path in networks]):
        region = next(source)
        if region.inputs and region.model.main.outputs and _is_fit(region.model):
            yield path.stem, region


def mixed(networks: Sequence[Path], seed: str) -> Iterator[Case]:
    """Two cases near a pattern for each region."""
    patterns = near_patterns(seed)
    return map(next, cycle([patterns, patterns, cut_from(networks, seed)])) if networks else patterns


def result_of(run: Run, case: Reproducer, precision: str = "fp32") -> str:
    if run.failure:
        return "fails"
    plan = Program(case.model).plan([value.shape for value in case.inputs])
    cpu = Local().run(case.model, case.inputs).tensors
    wanted = {index: cpu[index] for index in plan.graph.outputs}
    if any(run.tensors[index].size != value.size for index, value in wanted.items()):
        return "wrong"
    got = {index: run.tensors[index].reshape(value.shape) for index, value in wanted.items()}
    errors = Policy().judge(plan, got, wanted, Reading(float16=precision == "fp16"))
    return "wrong" if any(error.exceeds_bound for error in errors) else "right"


def expected(case: Reproducer, precision: str) -> str:
    target = replace(TARGET, precision=precision, profile="lavapipe")
    feeds = feeds_for(case.model, list(case.inputs))
    return assess(case.model, target, feeds, budget=Budget(real_runtimes=False)).result


def main(cases: Iterable[Case], seed: str) -> None:
    """Each case runs in one precision, which is drawn."""
    tally: Counter[tuple[str, str]] = Counter()
    choices = random.Random(seed)
    with Accelerator("fp32", 20) as exact, Accelerator("fp16", 20) as half, suppress(KeyboardInterrupt):
        for number, (name, case) in enumerate(cases):
            accelerator = choices.choice([exact, half])
            precision = accelerator.precision
            expect = expected(case, precision)
            real = result_of(accelerator.run(case.model, case.inputs), case, precision)
            tally[expect, real] += 1
            if expect != real:
                ops = " ".join(node.op for node in case.model.main.nodes)
                print(f"{number}, {name} in {precision}: expected {expect}, real {real}: {ops}", flush=True)
    for (expect, real), number in sorted(tally.items()):
        print(f"expected {expect}, real {real}: {number}")
    agreed = {real: number for (expect, real), number in tally.items() if expect == real}
    faults = sum(number for (_, real), number in tally.items() if real != "right")
    print(f"{sum(agreed.values())} of {tally.total()} agree")
    print(f"{agreed.get('wrong', 0) + agreed.get('fails', 0)} of the {faults} that are wrong or fail were foreseen")
    print(f"{tally['wrong', 'right'] + tally['fails', 'right']} false alarms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("count", type=int)
    parser.add_argument("seed")
    parser.add_argument("--networks", nargs="+", type=Path, default=[])
    parser.add_argument("--drawn", nargs="*")
    given = parser.parse_args()
    source = mixed(given.networks, given.seed) if given.drawn is None else drawn(given.seed, given.drawn or TYPES)
    main(islice(source, given.count), given.seed)

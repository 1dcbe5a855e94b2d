"""How often `expect` is what LiteRT's real accelerator does, on drawn graphs.

python -m bench.gpu_fuzz COUNT SEED [TYPE...]
"""

import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import count, islice

from reflite.assessment.assess import assess
from reflite.assessment.budget import Budget
from reflite.backends.local import Local
from reflite.backends.process.accelerator import Accelerator
from reflite.backends.protocol import Run
from reflite.fuzz.examples import Example, Scope, sketched
from reflite.fuzz.generators.choices import Recorded
from reflite.inputs.feed import feeds_for
from reflite.policy.outputs import Policy, Reading
from reflite.runtime.program import Program
from reflite.targets.target import Target

TARGET = Target(delegate="litert-gpu", precision="fp32")
TYPES = ("float32", "int8", "int32", "bool")
_MOST_NODES = 6
_CARRIED = ("float32", "float16", "int32", "int16", "int8", "uint8", "bool")


def graphs(seed: str, types: Sequence[str] = TYPES) -> Iterator[Example]:
    """Of two ops or more, of which the accelerator takes at least one. Two in three are all of the first type.

    One that the CPU kernels themselves are known to refuse or crash on is left out.
    """
    plain, mixed = (Scope.of((), each, _MOST_NODES, TARGET).menu for each in (types[:1], types))
    fatal = [each for each in Target().departures if each.effect != "wrong"]
    for number in count():
        choices, menu = Recorded(f"{seed} {number}"), mixed if number % 3 == 2 else plain
        example = sketched(choices, menu, None, choices.integer(2, _MOST_NODES), ordinary=True)
        graph = example.model.main
        is_carried = all(graph.tensors[index].dtype.name in _CARRIED for index in (*graph.inputs, *graph.outputs))
        if len(graph.nodes) < 2 or not is_carried:
            continue
        plans = [Program(example.model).plan()]
        if not any(each.sites(plans) for each in fatal) and TARGET.delegation(example.model).verdict.outcome != "none":
            yield example


def result_of(run: Run, example: Example) -> str:
    if run.failure:
        return "fails"
    plan = Program(example.model).plan([value.shape for value in example.inputs])
    cpu = Local().run(example.model, example.inputs).tensors
    wanted = {index: cpu[index] for index in plan.graph.outputs}
    if any(run.tensors[index].size != value.size for index, value in wanted.items()):
        return "wrong"
    got = {index: run.tensors[index].reshape(value.shape) for index, value in wanted.items()}
    return "wrong" if any(error.exceeds_bound for error in Policy().judge(plan, got, wanted, Reading())) else "right"


def main(cases: int, seed: str, types: Sequence[str]) -> None:
    tally: Counter[tuple[str, str]] = Counter()
    with Accelerator("fp32", timeout=20) as accelerator, suppress(KeyboardInterrupt):
        for example in islice(graphs(seed, types), cases):
            feeds = feeds_for(example.model, list(example.inputs))
            expect = assess(example.model, TARGET, feeds, budget=Budget(real_runtimes=False)).result
            real = result_of(accelerator.run(example.model, example.inputs), example)
            tally[expect, real] += 1
            if expect != real:
                print(f"expected {expect}, real {real}: {example!r}", flush=True)
    for (expect, real), number in sorted(tally.items()):
        print(f"expected {expect}, real {real}: {number}")
    print(f"{sum(n for (expect, real), n in tally.items() if expect == real)} of {tally.total()} agree")


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], sys.argv[3:] or TYPES)

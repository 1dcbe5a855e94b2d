"""How often `expect` is what LiteRT's real accelerator does, on drawn graphs.

python -m bench.gpu_fuzz COUNT SEED [TYPE...]
"""

import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import count, islice

import reflite
from reflite.backends.local import Local
from reflite.backends.process.accelerator import Accelerator
from reflite.backends.protocol import Run
from reflite.fuzz.examples import Example, Scope, sketched
from reflite.fuzz.generators.choices import Recorded
from reflite.policy.nodes import GPU_ROUNDING, REQUANTIZING
from reflite.precision.expectation import is_astray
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
    """By the bounds of the recorded runs: a share of the output's peak, which is wider in a quantized model."""
    if run.failure:
        return "fails"
    graph, cpu = example.model.main, Local().run(example.model, example.inputs)
    share = REQUANTIZING if any(tensor.quant for tensor in graph.tensors) else GPU_ROUNDING
    for index in graph.outputs:
        got, want = run.tensors[index], cpu.tensors[index]
        if got.size != want.size or is_astray(got.reshape(want.shape), want, graph.tensors[index].quant, share):
            return "wrong"
    return "right"


def main(cases: int, seed: str, types: Sequence[str]) -> None:
    tally: Counter[tuple[str, str]] = Counter()
    with Accelerator("fp32", timeout=20) as accelerator, suppress(KeyboardInterrupt):
        for example in islice(graphs(seed, types), cases):
            expect = reflite.gpu(example.model, list(example.inputs), **TARGET.options).expect
            real = result_of(accelerator.run(example.model, example.inputs), example)
            tally[expect, real] += 1
            if expect != real:
                print(f"expected {expect}, real {real}: {example!r}", flush=True)
    for (expect, real), number in sorted(tally.items()):
        print(f"expected {expect}, real {real}: {number}")
    print(f"{sum(n for (expect, real), n in tally.items() if expect == real)} of {tally.total()} agree")


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], sys.argv[3:] or TYPES)

"""Attack the rewrites on LiteRT's real accelerator: python -m bench.attack [SEED] [--only NAME]

Some models are built to strain one rewrite. Each rewrite of the library also gets a drawn model on which a GPU target
can use it, and is then preferred to cheaper forms. All have two signatures. `fix` sees no input and no real runtime.
Each signature of the file that it writes gets consecutive hostile calls, in both precisions. The truth is the original
on the official CPU kernels.
"""

import argparse
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import NamedTuple
from unittest.mock import patch

import numpy as np

import reflite
from reflite.backends.process.accelerator import Accelerator
from reflite.backends.process.official import Official
from reflite.backends.protocol import Backend
from reflite.errors import LimitError
from reflite.kernels.dtypes import FLOAT32, INT32, Array
from reflite.kernels.spec import Spec
from reflite.model.build import GraphBuilder, Ref
from reflite.model.entries import entries
from reflite.model.graph import Model, Signature
from reflite.repair.fix import Fixed
from reflite.repair.truth import real_outputs
from reflite.rewrites.assumptions import SMALL_INTEGERS
from reflite.rewrites.change import Change, Rewrite
from reflite.runtime.failure import NodeError
from reflite.runtime.program import Program
from reflite.runtime.site import Site
from reflite.targets.forms import Choice, Forms, standings_on
from reflite.targets.names import targets_named
from reflite.targets.standing import Objection
from tests.repair.applications import OPS_OF, applications

WRONG, WORSE = 0.03, 1.5
"""Relative RMS error, and the factor by which it must have grown."""
Layer = Callable[[GraphBuilder], Ref]
Hostile = Callable[[np.random.Generator], Iterator[list[Array]]]
IMAGE = (1, 4, 4, 16)
ACCELERATOR = "litert-gpu"
TARGETS = (ACCELERATOR, "opencl", "opengl")
"""A rewrite that only the classic delegate needs gets a file for both."""
DRAWS, PLACES, REPAIRS = 120, 24, 3
"""For one rewrite: the models drawn, the places shown to the targets, and the runs of `fix`."""


def magnitudes(rng: np.random.Generator, shape: tuple[int, ...] = IMAGE) -> Iterator[list[Array]]:
    """Silence, a whisper, features, pixels, and one spike among small values."""
    for gain in (0, 1e-3, 1, 60, 255):
        yield [(gain * rng.standard_normal(shape)).astype(FLOAT32)]
    yield [np.where(rng.random(shape) < 0.05, 2000, rng.random(shape) / 100).astype(FLOAT32)]


def masked(rng: np.random.Generator) -> Iterator[list[Array]]:
    for mask in (-1e4, -1e9, -np.inf):
        scores = np.where(rng.random(IMAGE) < 0.5, mask, rng.standard_normal(IMAGE))
        scores[..., 0] = 1
        yield [scores.astype(FLOAT32)]


def missing(rng: np.random.Generator) -> Iterator[list[Array]]:
    for value in (np.nan, np.inf):
        yield [np.where(rng.random(IMAGE) < 0.2, value, rng.standard_normal(IMAGE)).astype(FLOAT32)]


def integers(rng: np.random.Generator, dtype: str = "int32") -> Iterator[list[Array]]:
    """Just beyond float16, just beyond float32, and Unix times or hashes."""
    for least in (2049, 2**24 + 1, np.iinfo(dtype).max - 100):
        yield [(least + rng.integers(0, 100, (1, 8))).astype(dtype)]


def last_points(rng: np.random.Generator) -> Iterator[list[Array]]:
    for least in (0, 33, 62):
        yield [rng.standard_normal((64, 64, 4)).astype(FLOAT32), rng.integers(least, 64, (5, 2), INT32)]


def late_winners(rng: np.random.Generator) -> Iterator[list[Array]]:
    for _ in range(3):
        scores = rng.random((1, 5000)).astype(FLOAT32)
        scores[0, rng.integers(2049, 5000)] = -5
        yield [scores]


def dropped_rows(rng: np.random.Generator) -> Iterator[list[Array]]:
    for value in (1e4, np.nan):
        rows = rng.standard_normal((6, 4)).astype(FLOAT32)
        rows[-1] = value
        yield [rows, np.array([0, 1, 1, 0, 1, -1], INT32)]


def on_an_image(op: str, *operands: object, **options: object) -> Layer:
    return lambda b: b.op(op, b.input("x", IMAGE), *operands, **options)  # type: ignore[arg-type]


def imputed(b: GraphBuilder) -> Ref:
    x = b.input("x", IMAGE)
    return b.op("SELECT", b.op("NOT_EQUAL", x, x), np.zeros(IMAGE, FLOAT32), x, dtype=FLOAT32)


def hashed(b: GraphBuilder, dtype: str) -> Ref:
    return b.op("CAST", b.op("FLOOR_MOD", b.input("ids", [1, 8], dtype), np.array(97, dtype)), dtype=FLOAT32)


def spectrum(b: GraphBuilder) -> Ref:
    return b.op("COMPLEX_ABS", b.op("RFFT2D", b.input("x", [1, 1, 64]), [1, 64], dtype=np.complex64), dtype=FLOAT32)


def points(b: GraphBuilder) -> Ref:
    return b.op("GATHER_ND", b.input("x", [64, 64, 4]), b.input("points", [5, 2], INT32))


def least(b: GraphBuilder) -> Ref:
    return b.op("ARG_MIN", b.input("x", [1, 5000]), np.int32(1), dtype=INT32, output_type=INT32)


def segments(b: GraphBuilder) -> Ref:
    return b.op("UNSORTED_SEGMENT_SUM", b.input("x", [6, 4]), b.input("ids", [6], INT32), np.int32(2))


def at_rank_5(b: GraphBuilder, op: str) -> Ref:
    x = b.op("RESHAPE", b.input("x", IMAGE), [1, 4, 4, 4, 4])
    return b.op("RESHAPE", b.op(op, x, [2, 4], keep_dims=True), [1, 1, 4, 4])


def best_three(b: GraphBuilder) -> Ref:
    x = b.op("RESHAPE", b.input("x", IMAGE), [1, 2, 2, 4, 16])
    return b.op("RESHAPE", b.ops("TOPK_V2", x, 3, outputs=[Spec(FLOAT32), Spec(INT32)])[0], [1, 4, 4, 3])


ATTACKS: dict[str, tuple[Layer, Hostile]] = {
    "l2-normalization": (on_an_image("L2_NORMALIZATION"), magnitudes),
    "local-response": (on_an_image("LOCAL_RESPONSE_NORMALIZATION", radius=2, bias=1, alpha=1, beta=0.75), magnitudes),
    "log-softmax": (on_an_image("LOG_SOFTMAX"), magnitudes),
    "softmax-beta": (on_an_image("SOFTMAX", beta=2), masked),
    "spectrum": (spectrum, partial(magnitudes, shape=(1, 1, 64))),
    "mean-at-rank-5": (partial(at_rank_5, op="MEAN"), magnitudes),
    "maximum-at-rank-5": (partial(at_rank_5, op="REDUCE_MAX"), magnitudes),
    "top-k": (best_three, magnitudes),
    "nan-test": (imputed, missing),
    "segments": (segments, dropped_rows),
    "hashes-32": (partial(hashed, dtype="int32"), integers),
    "hashes-64": (partial(hashed, dtype="int64"), partial(integers, dtype="int64")),
    "gather-nd": (points, last_points),
    "arg-min": (least, late_winners),
}


class Attack(NamedTuple):
    model: Model
    fixed: Fixed
    calls: list[list[Array]]


def with_two_signatures(model: Model) -> Model:
    graph = model.main
    inputs = tuple((f"input_{position}", tensor) for position, tensor in enumerate(graph.inputs))
    results = tuple((f"output_{position}", tensor) for position, tensor in enumerate(graph.outputs))
    signatures = Signature("first", 0, inputs, results), Signature("second", len(model.subgraphs), inputs, results)
    return replace(model, subgraphs=(*model.subgraphs, replace(graph, name="second")), signatures=signatures)


def built(name: str, seed: int) -> Attack:
    layer, hostile = ATTACKS[name]
    b = reflite.ModelBuilder()
    model = with_two_signatures(b.build(layer(b)))
    fixed = reflite.fix(model, targets=ACCELERATOR, seed=seed, static=True)
    return Attack(model, fixed, list(hostile(np.random.default_rng(seed))))


def strained(inputs: Sequence[Array], change: Change, rng: np.random.Generator) -> Iterator[list[Array]]:
    """The floats at each magnitude, in values that float16 holds. Then integers that it does not hold."""
    yield list(inputs)
    for values in zip(*(magnitudes(rng, x.shape) for x in inputs), strict=True):
        pairs = zip(inputs, values, strict=True)
        yield [np.asarray(new.astype(np.float16), x.dtype) if x.dtype.kind == "f" else x for x, (new,) in pairs]
    wide = [x.dtype.kind == "i" and x.itemsize > 2 for x in inputs]
    offsets = [2049] if SMALL_INTEGERS in change.needs else [2049, 2**24 + 1]
    for offset in offsets if any(wide) else ():
        yield [np.asarray(x % 100 + offset) if is_wide else x for x, is_wide in zip(inputs, wide, strict=True)]


def is_valid(model: Model, call: list[Array]) -> bool:
    try:
        Program(model).run(call)
    except (NodeError, LimitError):
        return False
    return True


def users_of(rewrite: Rewrite, site: Site, change: Change) -> Iterator[str]:
    """The targets that object to the node, and would take this form of it."""
    for name in TARGETS:
        targets = list(targets_named(name).values())
        standings = standings_on(targets, site.plan.model)
        found = [each for one in standings for each in one.objections if each.site and each.site.place == site.place]
        if found and any(each.rewrite is rewrite for each in Forms(targets, change.needs).choices(site, found)):
            yield name


def preferring(rewrite: Rewrite) -> Callable[..., list[Choice]]:
    cheapest_first = Forms.choices

    def choices(forms: Forms, site: Site, objections: Sequence[Objection]) -> list[Choice]:
        return sorted(cheapest_first(forms, site, objections), key=lambda each: each.rewrite is not rewrite)

    return choices


def drawn(rewrite: Rewrite, seed: int) -> Attack | str:
    """The first model that `fix` repairs with it, or else why there is none."""
    places = islice(applications(rewrite, DRAWS, first=seed * DRAWS), PLACES)
    uses = ((site, c, inputs, name) for site, c, _, inputs in places for name in islice(users_of(rewrite, site, c), 1))
    reason = "no target chose it"
    for site, change, inputs, name in islice(uses, REPAIRS):
        model, options = with_two_signatures(site.plan.model), {"assume": change.needs, "seed": seed, "static": True}
        with patch.object(Forms, "choices", preferring(rewrite)):
            fixed = reflite.fix(model, targets=[name, ACCELERATOR], **options)
        if fixed.model and any(change.summary in attempt.summary for attempt in fixed.applied):
            calls = strained(inputs, change, np.random.default_rng(seed))
            return Attack(model, fixed, [call for call in calls if is_valid(model, call)])
        reason = "fix wrote no file with it"
    return reason


def outputs(session: Backend, model: Model, calls: list[list[Array]]) -> list[list[Array] | None]:
    """Of each call of each signature, as real numbers."""
    found = []
    for view in (entry.view(model) for entry in entries(model)):
        if isinstance(session, Accelerator):
            session.choice(view)  # a request of another kind ends the calls of the model before
        for run in (session.run(view, call) for call in calls):
            found.append(None if run.failure else real_outputs(view, 0, [run.tensors[t] for t in view.main.outputs]))
    return found


def error(got: Array, wanted: Array) -> float:
    if got.shape != wanted.shape or not np.isfinite(got).all():
        return np.inf
    if wanted.dtype.kind not in "fc":
        return float((got != wanted).sum() / max(wanted.size, 1))
    exact = wanted.astype(complex).ravel()
    return float(np.linalg.norm(got.ravel() - exact) / max(np.linalg.norm(exact), 1e-6))


def worst(got: list[Array] | None, wanted: list[Array]) -> float:
    return np.inf if got is None else max(map(error, got, wanted))


def faults(attack: Attack, cpu: Backend, sessions: dict[str, Backend]) -> Iterator[tuple[bool, str]]:
    """The wrong calls of the repaired file, each with whether the original does better."""
    model, fixed, calls = attack.model, attack.fixed.model, attack.calls
    assert fixed
    truths = enumerate(outputs(cpu, model, calls))
    finite = {number: wanted for number, wanted in truths if wanted and all(np.isfinite(y).all() for y in wanted)}
    if not finite:
        yield False, "no call has a truth"
    for precision, session in sessions.items():
        new = outputs(session, fixed, calls)
        wrong = {number: after for number in finite if (after := worst(new[number], finite[number])) > WRONG}
        old = outputs(session, model, calls) if wrong else []
        for number, after in wrong.items():
            before = worst(old[number], finite[number])
            yield after > WORSE * before, f"{precision}, call {number % len(calls)}: {before:.2g} -> {after:.2g}"


def is_used_in(summaries: str, rewrite: Rewrite, seed: int) -> bool:
    places = islice(applications(rewrite, DRAWS, first=seed * DRAWS), PLACES)
    return any(change.summary in summaries for _, change, _, _ in places)


def main() -> None:
    attacks = {name: partial(built, name) for name in ATTACKS}
    attacks |= {rewrite.__name__: partial(drawn, rewrite) for rewrite in OPS_OF}
    parser = argparse.ArgumentParser(prog="python -m bench.attack", description=__doc__)
    parser.add_argument("seed", nargs="?", type=int, default=0)
    parser.add_argument("--only", choices=attacks, action="append", metavar="NAME")
    arguments = parser.parse_args()
    outcomes: Counter[str] = Counter()
    missed, summaries = {}, ""
    cpu, single, half = Official("builtin"), Accelerator("fp32").remembering(), Accelerator("fp16").remembering()
    with cpu, single, half:
        for name in arguments.only or attacks:
            attack = attacks[name](arguments.seed)
            if isinstance(attack, str):
                missed[name] = attack
                continue
            outcome, found = "not rewritten", {}
            if attack.fixed.model:
                summaries += "".join(f"{attempt.summary}; " for attempt in attack.fixed.applied)
                found = {text: is_harm for is_harm, text in faults(attack, cpu, {"fp32": single, "fp16": half})}
                outcome = "as wrong as before" if found else "survived"
            outcome = "HARMED" if any(found.values()) else outcome
            outcomes[outcome] += 1
            print(f"{name:36}{outcome} {'; '.join(found)}".rstrip(), flush=True)
    groups = defaultdict(list)
    for rewrite in (each for each in OPS_OF if each.__name__ in missed):
        is_used = is_used_in(summaries, rewrite, arguments.seed)
        group = "reached only in other models" if is_used else f"not reached, as {missed[rewrite.__name__]}"
        groups[group].append(rewrite.__name__)
    for group, names in groups.items():
        print(f"{len(names)} of {len(OPS_OF)} rewrites were {group}: {', '.join(names)}")
    print(", ".join(f"{count} {outcome}" for outcome, count in outcomes.items()))


if __name__ == "__main__":
    main()

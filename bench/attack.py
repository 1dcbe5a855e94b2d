"""Attack the rewrites on LiteRT's real accelerator: python -m bench.attack [SEED] [--only NAME]

Each model strains one rewrite, and has two signatures. `fix` sees no input. Each signature of the file that it writes
then gets consecutive calls that the rewrite is least likely to survive, in both precisions. The truth is the original
on the official CPU kernels.
"""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

import reflite
from reflite.backends.process.accelerator import Accelerator
from reflite.backends.process.official import Official
from reflite.backends.protocol import Backend
from reflite.kernels.dtypes import FLOAT32, INT32, Array
from reflite.kernels.spec import Spec
from reflite.model.build import GraphBuilder, Ref
from reflite.model.entries import entries
from reflite.model.graph import Model, Signature

WRONG, WORSE = 0.03, 1.5
"""Relative RMS error, and the factor by which it must have grown."""
Layer = Callable[[GraphBuilder], Ref]
Hostile = Callable[[np.random.Generator], Iterator[list[Array]]]
IMAGE = (1, 4, 4, 16)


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


def with_two_signatures(layer: Layer) -> Model:
    b = reflite.ModelBuilder()
    second = b.subgraph("second")
    second.returns(result := layer(second))
    model = b.build(layer(b), signature="first")
    inputs = tuple((f"input_{position}", tensor) for position, tensor in enumerate(second.inputs))
    signature = Signature("second", second.index, inputs, (("output", result.index),))
    return replace(model, signatures=(*model.signatures, signature))


def outputs(runner: Backend, model: Model, calls: list[list[Array]]) -> list[Array | None]:
    """Of each call of each signature."""
    found = []
    for view in (entry.view(model) for entry in entries(model)):
        with runner.remembering() or runner as session:
            found += [session.run(view, call).tensors.get(view.main.outputs[0]) for call in calls]
    return found


def error(got: Array | None, wanted: Array) -> float:
    if got is None or got.shape != wanted.shape or not np.isfinite(got).all():
        return np.inf
    if wanted.dtype.kind != "f":
        return float((got != wanted).mean())
    return float(np.linalg.norm(got - wanted.astype(float)) / max(np.linalg.norm(wanted.astype(float)), 1e-6))


def harms(model: Model, fixed: Model, calls: list[list[Array]], runners: list[Accelerator]) -> Iterator[str]:
    truths = outputs(Official("builtin"), model, calls)
    for runner in runners:
        results = zip(truths, outputs(runner, model, calls), outputs(runner, fixed, calls), strict=True)
        for number, (wanted, old, new) in enumerate(results):
            if wanted is not None and np.isfinite(wanted).all():
                before, after = error(old, wanted), error(new, wanted)
                if after > max(WRONG, WORSE * before):
                    yield f"{runner.precision}, call {number % len(calls)}: {before:.2g} -> {after:.2g}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.attack", description=__doc__)
    parser.add_argument("seed", nargs="?", type=int, default=0)
    parser.add_argument("--only", choices=ATTACKS, action="append", metavar="NAME")
    arguments = parser.parse_args()
    written = harmed = 0
    with Accelerator("fp32") as single, Accelerator("fp16") as half:
        for name in arguments.only or ATTACKS:
            layer, hostile = ATTACKS[name]
            model, calls = with_two_signatures(layer), list(hostile(np.random.default_rng(arguments.seed)))
            fixed = reflite.fix(model, delegate="litert-gpu", seed=arguments.seed).model
            found = list(dict.fromkeys(harms(model, fixed, calls, [single, half]))) if fixed else []
            written += fixed is not None
            harmed += bool(found)
            outcome = "survived" if fixed else "not rewritten"
            print(f"{name:20}{'HARMED ' + '; '.join(found) if found else outcome}", flush=True)
    print(f"{written} files written, {harmed} harmed")


if __name__ == "__main__":
    main()

"""Measure reflite's speed, start-up time and scaling: python -m bench [PART...] [--models FOLDER]"""

import argparse
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import reflite
from bench import models
from bench.floor import floor_and_time
from bench.full_size import measure_check
from bench.processes import REFLITE, cost_of
from bench.speed import HEADER

START_ROUNDS = 7


def speed(scratch: Path, folder: Path | None) -> None:
    """How many times as fast as each official kernel set, and the peak memory of a first run."""
    if folder is None:
        for name, side, width in (("mobilenet_224", 224, 1), ("mobilenet_96_quarter", 96, 0.25)):
            for kind in ("float", "int8"):
                reflite.save(models.mobilenet(side, width, kind == "int8"), scratch / f"{name}_{kind}.tflite")
        reflite.save(models.encoder(), scratch / "transformer_encoder_int8.tflite")
        reflite.save(models.decoder(), scratch / "transformer_decode_step.tflite")
    print(HEADER, flush=True)
    for path in sorted((folder or scratch).glob("*.tflite")):
        for threads in sorted({1, os.cpu_count() or 1}):
            environment = {**os.environ, "OPENBLAS_NUM_THREADS": str(threads)}
            command = [sys.executable, "-m", "bench.speed", str(path), str(threads)]
            done = subprocess.run(command, env=environment, stderr=subprocess.PIPE, text=True)
            if done.returncode:
                print(f"{path.stem}: not timed: {(done.stderr.strip().splitlines() or ['it crashed'])[-1]}", flush=True)
                break


def floor(scratch: Path, folder: Path | None) -> None:
    """The least time in which NumPy can run a quantized model's layers, and reflite's time, on one thread."""
    built = {"mobilenet_224_int8": lambda: models.mobilenet(quantized=True), "transformer_decode_step": models.decoder}
    given = {path.stem: partial(reflite.load, path) for path in sorted(folder.glob("*.tflite"))} if folder else {}
    for name, make in (given or built).items():
        least, taken = floor_and_time(make())
        print(f"{name[-36:]:38}{least * 1e3:8.2f} ms{taken * 1e3:8.2f} ms{least / taken:6.0%}", flush=True)


def check(scratch: Path, folder: Path | None) -> None:
    """One XNNPACK inference; the default `check` on 1 and on 12 samples, in inferences; and its private memory."""
    measure_check(scratch)


def start(scratch: Path, folder: Path | None) -> None:
    """The best time of each command, as a multiple of importing NumPy."""
    reflite.save(models.mobilenet(), scratch / "mobilenet.tflite")
    commands = {
        "import numpy": [sys.executable, "-c", "import numpy"],
        "--help": [*REFLITE, "--help"],
        "explain --static": [*REFLITE, "explain", "--static", scratch / "mobilenet.tflite"],
        "explain": [*REFLITE, "explain", scratch / "mobilenet.tflite"],
        "check": [*REFLITE, "check", scratch / "mobilenet.tflite"],
    }
    rounds = [
        [cost_of(command, watch_memory=False).seconds for command in commands.values()] for _ in range(START_ROUNDS)
    ]
    best = [min(column) for column in zip(*rounds, strict=True)]
    for name, seconds in zip(commands, best, strict=True):
        print(f"{name:18}{seconds * 1e3:6.0f} ms{seconds / best[0]:6.1f}x")


def scale(scratch: Path, folder: Path | None) -> None:
    """Time and private memory at 15,000 and at 150,000 nodes."""
    paths = [scratch / f"{nodes}.tflite" for nodes in (15_000, 150_000)]
    for path in paths:
        reflite.save(models.long_graph(int(path.stem)), path)
    old = ["--runtime", "2.13"]
    commands = {"shapes": [], "gpu": [], "explain": old, "fix": [*old, "--output", scratch / "fixed.tflite"], "run": []}
    for verb, flags in commands.items():
        small, large = (cost_of([*REFLITE, verb, path, *flags]) for path in paths)
        print(
            f"{verb:8}{small.seconds:6.1f} s ->{large.seconds:6.1f} s ({large.seconds / small.seconds:4.1f}x)"
            f"{small.private_mb:8.0f} MB ->{large.private_mb:6.0f} MB ({large.private_mb / small.private_mb:4.1f}x)",
            flush=True,
        )


def repair(scratch: Path, folder: Path | None) -> None:
    """`fix --static` on 150,000 nodes, as a multiple of `explain --static`. Neither starts a real runtime."""
    reflite.save(models.long_graph(150_000), path := scratch / "long.tflite")
    flags = [path, "--static", "--runtime", "2.13"]
    commands = [*REFLITE, "explain", *flags], [*REFLITE, "fix", *flags, "--output", scratch / "fixed.tflite"]
    explain, fix = (cost_of(command, watch_memory=False).processor_seconds for command in commands)
    print(f"explain {explain:6.1f} s, fix {fix:6.1f} s of processor time ({fix / explain:.2f}x)", flush=True)


def large(scratch: Path, folder: Path | None) -> None:
    """Time and private memory on a quantized transformer of more than 2 GB."""
    path = scratch / "transformer.tflite"
    reflite.save(models.transformer(layers=46), path)
    print(f"{path.stat().st_size / 1e9:.2f} GB, or {path.stat().st_size * 4 / 1e9:.1f} GB as float32")
    for verb in ("shapes", "gpu", "explain", "run"):
        cost = cost_of([*REFLITE, verb, path])
        print(f"{verb:8}{cost.seconds:6.1f} s{cost.private_mb:8.0f} MB", flush=True)


def activations(scratch: Path, folder: Path | None) -> None:
    """Time and private memory of `diff` on 1.6 GB of activations: 100 nodes that make 16 MB each."""
    b = reflite.ModelBuilder()
    x = b.input("x", [1, 256, 256, 64])
    for _ in range(50):
        x = b.op("ADD", b.op("MUL", x, -0.9), 0.1)
    reflite.save(b.build(x), path := scratch / "wide.tflite")
    cost = cost_of([*REFLITE, "diff", path])
    print(f"diff    {cost.seconds:6.1f} s{cost.private_mb:8.0f} MB", flush=True)


def counts(scratch: Path, folder: Path | None) -> None:
    """How the time grows from 1,000 to 4,000 named inputs, signatures and samples."""
    for kind in (models.many_inputs, models.many_signatures, models.many_samples):
        jobs = [kind(scratch / f"{kind.__name__}_{count}", count) for count in (1000, 4000)]
        for verb in ("run", "shapes", "diff"):
            small, large = (cost_of([*REFLITE, verb, *job], watch_memory=False).seconds for job in jobs)
            print(f"{kind.__name__:17}{verb:8}{small:6.1f} s ->{large:6.1f} s ({large / small:4.1f}x)", flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (speed, floor, check, start, scale, repair, large, activations, counts)}
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(parts)} (default: all)")
    parser.add_argument("--models", type=Path, metavar="FOLDER", help="time these models instead of built ones")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - parts.keys():
        parser.error(f"there is no part {min(unknown)!r}")
    for name in arguments.parts or (["speed"] if arguments.models else parts):
        print(f"\n{name}: {parts[name].__doc__}", flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch), arguments.models)


main()

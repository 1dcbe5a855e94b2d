"""`reflite diff`."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from reflite.backends.choose import backend_named
from reflite.cli import console, options, reports
from reflite.compare import diff as differ
from reflite.compare.result import Comparison
from reflite.errors import RefliteError, UsageError
from reflite.files import model_files_in
from reflite.inputs.feed import Feed
from reflite.model.format.read import load
from reflite.model.graph import Model
from reflite.report.diff import diff_json, diff_sheet, folder_text
from reflite.report.terminal import sheet_text
from reflite.targets.target import Target, TargetOptions


def diff(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A .tflite file, or a folder of them.")],
    against: options.Against = None,
    base: options.Base = None,
    tolerance: options.Tolerance = None,
    steps: options.Steps = None,
    timeout: options.Timeout = 300,
    every_node: options.EveryNode = False,
    as_json: options.Json = False,
    *,
    given: options.Inputs,
    wanted: reports.Reports,
    target: TargetOptions,
) -> None:
    wanted.check(model, against, base, *given.files)
    ours = backend_named(differ.first_side(base, Target.of(**target)), timeout)
    theirs = None if against is None else backend_named(against, timeout)

    def compare(path: str, inputs: list[str] | None = given.inputs) -> tuple[Comparison, Model, list[Feed]]:
        feeds = replace(given, inputs=inputs).feeds(loaded := load(path))
        with console.progress(f"Comparing {Path(path).name}") as advance:
            bounds: dict[str, Any] = {"tolerance": tolerance, "steps": steps}
            result = differ.diff(loaded, feeds, against=theirs, base=ours, seed=given.seed, progress=advance, **bounds)
        return result, loaded, feeds

    with ours, theirs or nullcontext():
        if Path(model).is_dir():
            _diff_folder(
                Path(model),
                lambda path: compare(str(path), given.inputs or (None if given.samples else _inputs_beside(path)))[0],
                as_json,
            )
        result, loaded, feeds = compare(model)
    sheet = diff_sheet(result, Path(model).name, loaded, every_node)
    console.show(diff_json(result) if as_json else sheet_text(sheet))
    if wanted:
        emulated = [side.target for side in (ours, theirs) if side and side.target and not side.is_real]
        gpu = next((each for each in emulated if each.delegate), Target())
        feed = next((feed for feed in feeds if feed.entry.subgraph == sheet.subgraph), None)
        wanted.write(
            reports.with_gpu(sheet, feed, gpu, given.seed) if feed else sheet, model, against, base, *given.files
        )
    console.finish(result.result in ("wrong", "fails"))


def _inputs_beside(model: Path) -> list[str] | None:
    return [str(model.with_suffix(".npz"))] if model.with_suffix(".npz").exists() else None


def _diff_folder(folder: Path, compare: Callable[[Path], Comparison], as_json: bool) -> None:

    results: dict[str, Comparison | str] = {}
    for path in (path for path in model_files_in(folder) if path.suffix.lower() in (".tflite", "")):
        try:
            results[path.relative_to(folder).as_posix()] = compare(path)
        except RefliteError as error:
            results[path.relative_to(folder).as_posix()] = str(error)
    if not results:
        raise UsageError(f"There is no .tflite file in {folder}. Name a model, or a folder that holds some.")
    if as_json:
        rows = [{"model": n, **({"error": r} if isinstance(r, str) else diff_json(r))} for n, r in results.items()]
        console.say_json({"models": rows})
    else:
        console.say(folder_text(results))
    if any(not isinstance(result, str) and result.result in ("wrong", "fails") for result in results.values()):
        raise typer.Exit(console.FAULT)
    raise typer.Exit(console.CANNOT if any(isinstance(result, str) for result in results.values()) else console.FINE)

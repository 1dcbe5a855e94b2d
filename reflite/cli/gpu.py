"""`reflite gpu`."""

from pathlib import Path
from typing import Annotated

import typer

from reflite.cli import console, options, reports
from reflite.diagnose import gpu as survey
from reflite.model.format.read import load
from reflite.report.gpu import gpu_json, gpu_sheet
from reflite.report.terminal import sheet_text
from reflite.report.text import as_argument, command_line
from reflite.targets.target import Target, TargetOptions


def gpu(
    model: options.ModelPath,
    tolerance: Annotated[
        float | None,
        typer.Option(metavar="SHARE", help="How far an output may be off. Finds the nodes that need float32 for that."),
    ] = None,
    profile: Annotated[str | None, typer.Option(metavar="NAME", help="The same as --driver.")] = None,
    every_node: options.EveryNode = False,
    device_log: Annotated[bool, typer.Option("--device-log", help="Print only what the device would log.")] = False,
    as_json: options.Json = False,
    *,
    given: options.Inputs,
    wanted: reports.Reports,
    target: TargetOptions,
) -> None:
    wanted.check(model, *given.files)
    loaded = load(model)
    with console.progress("Emulating") as advance:
        feed, target["profile"] = given.feeds(loaded), profile or target["profile"]
        result = survey.gpu(loaded, feed, seed=given.seed, tolerance=tolerance, progress=advance, **target)
    target["delegate"] = result.verdict.delegate
    fix = command_line(
        ["reflite", "fix", as_argument(model), *Target.of(**target).flags, *given.flags, "--output", "fixed.tflite"]
    )
    sheet = gpu_sheet(result, Path(model).name, loaded, every_node, fix)
    if wanted:
        wanted.write(sheet, model, *given.files)
    if as_json:
        console.say_json(gpu_json(result))
    elif not device_log:
        console.say(sheet_text(sheet))
    elif result.verdict.log:
        console.say("\n".join(result.verdict.log))
    console.finish(not result.is_sound)

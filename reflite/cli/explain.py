"""`reflite explain`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from reflite import deadline
from reflite.cli import console, options, reports
from reflite.diagnose import explain as explanation
from reflite.errors import UsageError
from reflite.logs.claims import read_log
from reflite.model.format.read import load
from reflite.report.findings import explanation_json, explanation_sheet, fix_command
from reflite.report.terminal import sheet_text
from reflite.targets.target import TargetOptions


def explain(
    model: Annotated[str | None, typer.Argument(metavar="[MODEL]", help="A .tflite file.")] = None,
    log: options.LogPath = None,
    got: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The numbers that the app got for --input: an array, or text from its log."),
    ] = None,
    static: Annotated[bool, typer.Option("--static", help="Run nothing: use only the file and the tables.")] = False,
    tolerance: Annotated[
        float | None,
        typer.Option(metavar="SHARE", min=0, help="How far an output may be off, as a share of its scale."),
    ] = None,
    float_model: Annotated[
        str | None, typer.Option(metavar="FILE", help="The float model that this one was quantized from.")
    ] = None,
    seconds: options.Seconds = None,
    as_json: options.Json = False,
    *,
    given: options.Inputs,
    wanted: reports.Reports,
    target: TargetOptions,
) -> None:
    wanted.check(model, log, got, float_model, *given.files)
    loaded = None if model is None else load(model)
    with console.progress("Examining"):
        result = explanation.explain(
            loaded,
            loaded and given.feeds(loaded),
            log=log_text(log),
            got=got,
            seed=given.seed,
            static=static,
            tolerance=tolerance,
            float_model=float_model,
            **target,
        )
    command = fix_command(result, model, given.flags)
    sheet = explanation_sheet(result, Path(model or log or "").name, command)
    console.show(explanation_json(result) if as_json else sheet_text(sheet, headline=not result.faults))
    if wanted:
        if result.case:
            sheet = reports.with_gpu(sheet, result.case.feed, result.case.target, given.seed)
        wanted.write(sheet, model, log, got, float_model, *given.files)
    if not result.faults and result.result == "unknown" and deadline.current().remaining <= 0:
        raise typer.Exit(console.CANNOT)
    console.finish(result.faults)


def log_text(log: str | None) -> str | None:
    if log == "-" and sys.stdin is None:
        raise UsageError("Standard input is closed, so --log - has nothing to read. Name a file.")
    return None if log is None else read_log(sys.stdin.buffer if log == "-" else Path(log))

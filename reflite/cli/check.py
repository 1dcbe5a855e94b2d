"""`reflite check`."""

from pathlib import Path
from typing import Annotated

import typer

from reflite.checking import check as checking
from reflite.checking.row import Row
from reflite.checking.settings import read_settings
from reflite.cli import console, options, reports
from reflite.files import write_text
from reflite.report.check import RowPrinter, checked_json, checked_junit, checked_markdown, checked_sheet, closing_text
from reflite.targets.target import TargetOptions


def check(
    paths: Annotated[list[str], typer.Argument(metavar="PATH...", help="Models, folders or app bundles.")],
    targets: options.TargetNames = None,
    accept: Annotated[
        list[str] | None,
        typer.Option(metavar="CODE[@TARGET]", help="A finding that does not fail the check. Repeatable."),
    ] = None,
    config: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The settings. Default: the nearest reflite.toml or pyproject.toml."),
    ] = None,
    tolerance: options.Tolerance = None,
    float_model: options.FloatModel = None,
    jobs: Annotated[int | None, typer.Option(metavar="N", min=1, help="Processes. Default: one for each core.")] = None,
    html: reports.Html = None,
    markdown: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the table as Markdown.")] = None,
    junit: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the table as JUnit XML.")] = None,
    seconds: options.Seconds = None,
    as_json: options.Json = False,
    *,
    given: options.Inputs,
    target: TargetOptions,
) -> None:
    """Exit status 1 means that a model is wrong or fails on a target, and 2 that one could not be judged."""
    outputs = [path for path in (html, markdown, junit) if path]
    sources = [
        *(checking.files_in(paths) if outputs else ()),
        config or read_settings().path,
        float_model,
        *given.files,
    ]
    reports.require_writable(outputs, *sources)
    printer = RowPrinter()

    def show_row(row: Row) -> None:
        for line in printer.lines(row):
            console.say(line)

    with console.progress("Checking") as progress:
        checked = checking.check(
            paths,
            given.given,
            targets=[name for names in targets or () for name in names.split(",")],
            accept=[code.strip() for codes in accept or () for code in codes.split(",")],
            config=config,
            samples=given.samples,
            signature=given.signature,
            shapes=given.sizes,
            normalize=given.normalize,
            tolerance=tolerance,
            float_model=float_model,
            seed=given.seed,
            jobs=jobs,
            progress=progress,
            on_row=None if as_json else show_row,
            **target,
        )
    if html:
        from reflite.report.page import page

        write_text(html, page(checked_sheet(checked, " ".join(paths), given.flags), [*paths, *sources]))
    for path, render in ((markdown, checked_markdown), (junit, checked_junit)):
        if path:
            write_text(path, render(checked))
    console.show(checked_json(checked) if as_json else "\n" + closing_text(checked, given.flags))
    if checked.failures and all(row.result == "unknown" for row in checked.failures):
        raise typer.Exit(console.CANNOT)
    console.finish(checked.failures)

"""`reflite info`."""

from typing import Annotated

import typer

from reflite.cli import console, options
from reflite.diagnose import info as describing
from reflite.report.info import info_json, info_text


def info(
    model: options.ModelPath,
    signature: Annotated[str | None, typer.Option(metavar="NAME", help="Only this signature.")] = None,
    shape: Annotated[
        list[str] | None, typer.Option(metavar="[NAME=]1x224x224x3", help="Resize an input. Repeatable.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    result = describing.info(model, shapes=options.Inputs(shape=shape).sizes, signature=signature)
    console.show(info_json(result) if as_json else info_text(result))

"""`reflite fix`."""

from pathlib import Path
from typing import Annotated

import typer

from reflite.cli import console, options
from reflite.cli.explain import log_text
from reflite.files import refuse_to_overwrite
from reflite.model.format.read import load, weight_paths
from reflite.repair import fix as fixing
from reflite.report.repairs import fixed_json, fixed_text
from reflite.targets.target import TargetOptions


def fix(
    model: options.ModelPath,
    output: Annotated[Path, typer.Option(metavar="FILE", help="Where the repaired model goes.")],
    only: Annotated[list[str] | None, typer.Option(metavar="CODE", help="Repair only these findings.")] = None,
    targets: options.TargetNames = None,
    log: options.LogPath = None,
    tolerance: options.Tolerance = None,
    float_model: Annotated[
        str | None, typer.Option(metavar="FILE", help="The model that it was quantized from.")
    ] = None,
    guess: Annotated[bool, typer.Option("--guess", help="Allow a resize that nothing can be checked against.")] = False,
    assume: Annotated[
        list[str] | None, typer.Option(metavar="FACT", help="Vouch for the data: small-integers, finite.")
    ] = None,
    max_growth: Annotated[
        float | None,
        typer.Option(metavar="TIMES", min=1, help="How much larger the file, its arithmetic or its arena may get."),
    ] = None,
    static: Annotated[bool, typer.Option("--static", help="Seek faults only in the file and the tables.")] = False,
    io: Annotated[
        str | None, typer.Option(metavar="float32|int8|uint8", help="Give the inputs and outputs this type.")
    ] = None,
    layout: Annotated[str | None, typer.Option(metavar="nhwc|nchw", help="Give the images this layout.")] = None,
    command: Annotated[
        str | None,
        typer.Option(metavar="'TOOL {}'", help="Your own tool judges each candidate. Exit status 0 accepts."),
    ] = None,
    seconds: options.Seconds = None,
    as_json: options.Json = False,
    *,
    given: options.Inputs,
    target: TargetOptions,
) -> None:
    """Exit status 0 means that `check` would say right, and that no repair was rejected."""

    refuse_to_overwrite(output, model, log, float_model, *given.files)
    loaded, text = load(model), log_text(log)
    refuse_to_overwrite(output, *weight_paths(model, loaded))
    with console.progress("Repairing and verifying"):
        result = fixing.fix(
            loaded if loaded.path else model,  # a bundle is known by its name
            given.feeds(loaded),
            output=output,
            only=[code.strip() for codes in only or () for code in codes.split(",")],
            log=text,
            seed=given.seed,
            tolerance=tolerance,
            float_model=float_model,
            guess=guess,
            max_growth=max_growth,
            assume=[name.strip() for names in assume or () for name in names.split(",")],
            static=static,
            command=command,
            io=io,
            layout=layout,
            targets=[name for names in targets or () for name in names.split(",")],
            **target,
        )
    console.show(fixed_json(result, str(output)) if as_json else fixed_text(result, str(output)))
    if result.result == "unknown" and not (result.rejected or result.remaining):
        raise typer.Exit(console.CANNOT)
    console.finish(not result.is_sound)

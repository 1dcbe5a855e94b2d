"""`reflite targets`."""

from typing import Annotated

import typer

from reflite.backends import listing
from reflite.cli import console, options
from reflite.report.text import table, wrapped


def targets(
    install: Annotated[
        str | None, typer.Option(metavar="NAME", help="Download this target's real runtime into the cache.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Only --install downloads anything."""
    if install:
        with console.progress(f"Installing {install}"):
            listing.install(install)
    listed = [each for each in listing.targets() if install in (None, each.name)]
    listed = listed or [listing.described(install or "")]
    if as_json:
        console.show({"targets": [each._asdict() for each in listed]})
        return
    header, *rows = table([("target", "judged by"), *((each.name, each.judged_by) for each in listed)]).splitlines()
    lines = [header]
    for row, each in zip(rows, listed, strict=True):
        lines += [row, wrapped(each.missing, "    ")] if each.missing else [row]
    console.show("\n".join(lines))

"""`reflite fuzz`."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from reflite.cli import console, options

if TYPE_CHECKING:
    from reflite.fuzz import Campaign

_FOLDER_HELP = "A folder for the reproducers and the campaign's state. Naming it again resumes the campaign."


def fuzz(
    against: Annotated[
        str, typer.Option(metavar="WHAT", help="reference, builtin, xnnpack, litert-gpu or a release such as 2.11.0.")
    ] = "reference",
    seconds: Annotated[float | None, typer.Option(metavar="N", min=0, help="How long to run. Default: 60.")] = None,
    cases: Annotated[int | None, typer.Option(metavar="N", min=0, help="Stop when this many are compared.")] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="The same seed draws the same models.")] = 0,
    ops: Annotated[list[str] | None, typer.Option("--op", metavar="OP,...", help="Only these ops.")] = None,
    types: Annotated[list[str] | None, typer.Option("--type", metavar="TYPE,...", help="Only these types.")] = None,
    max_nodes: Annotated[int, typer.Option(metavar="N", min=1, help="The most ops drawn for one graph.")] = 5,
    delegate: Annotated[
        str | None, typer.Option(metavar="gpu|litert-gpu", help="Only models that this delegate takes whole.")
    ] = None,
    output: Annotated[Path | None, typer.Option(metavar="FOLDER", help=_FOLDER_HELP)] = None,
    jobs: Annotated[int | None, typer.Option(metavar="N", min=1, help="Processes. Default: one a core.")] = None,
    timeout: options.Timeout = 20,
    coverage: Annotated[bool, typer.Option("--coverage", help="List the cases of every op and type.")] = False,
    as_json: options.Json = False,
) -> None:
    """Search random models for disagreements with the official runtime."""
    from reflite.fuzz.campaigns import DEFAULT_SECONDS, campaign
    from reflite.report.fuzz import fuzz_json, fuzz_text

    started = time.monotonic()
    with console.progress(f"Fuzzing against {against}") as advance:

        def show(state: "Campaign") -> None:
            if cases is None:
                advance(round(10 * (time.monotonic() - started)), round(10 * (seconds or DEFAULT_SECONDS)))
            else:
                advance(state.cases, cases)

        result = campaign(
            against,
            cases=cases,
            seconds=seconds,
            seed=seed,
            ops=_words(ops),
            types=_words(types),
            max_nodes=max_nodes,
            delegate=delegate,
            folder=output,
            jobs=jobs,
            timeout=timeout,
            progress=show,
        )
    if as_json:
        console.say_json(fuzz_json(result))
    else:
        console.say(fuzz_text(result, output, coverage))
    console.finish(result.unexplained)


def _words(given: list[str] | None) -> list[str]:
    return [word for text in given or () for word in text.replace(",", " ").split()]

"""`reflite watch`."""

import sys
from typing import Annotated

import typer

from reflite.cli import console, options
from reflite.diagnose import watch as watching
from reflite.report.findings import finding_card, finding_json
from reflite.report.terminal import card_text
from reflite.report.text import wrapped

_NOTHING_SEEN = "note: The script ran no Interpreter of an official package in its own process, so nothing was judged."


def watch(
    script: Annotated[str, typer.Argument(metavar="SCRIPT.py", help="It is run unchanged, with reflite's own Python.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[ARGS]", help="The script's own.")] = None,
    as_json: options.Json = False,
) -> None:
    """Mistakes go to standard error. Without any, the output and the exit status are the script's.

    A last --json is reflite's, unless the script's arguments start with --.
    """
    own = list(arguments or ())
    if own[:1] == ["--"]:
        own = own[1:]
    elif own[-1:] == ["--json"]:
        own, as_json = own[:-1], True
    result = watching.watch(script, own, keep_stdout_clean=as_json)
    if as_json:
        findings = [finding_json(finding) for finding in result.findings]
        console.say_json({"findings": findings, "status": result.status, "runs": result.runs})
    elif result.findings:
        console.say("\n" + "\n\n".join(card_text(finding_card(each)) for each in result.findings), sys.stderr)
    elif not result.runs:
        console.say(wrapped(_NOTHING_SEEN, hanging="  "), sys.stderr)
    status = result.status if result.status >= 0 else 128 - result.status  # as a shell reports a signal
    raise typer.Exit(console.FAULT if result.faults else status)

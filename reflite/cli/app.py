"""The list of commands."""

from typing import Annotated

import typer

from reflite.cli.debug import debug
from reflite.cli.diff import diff
from reflite.cli.explain import explain, fix
from reflite.cli.fuzz import fuzz
from reflite.cli.gpu import gpu
from reflite.cli.ops import ops
from reflite.cli.reduce import reduce
from reflite.cli.run import run
from reflite.cli.shapes import shapes

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"reflite {version('reflite')}")
        raise typer.Exit


@app.callback()
def reflite(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Find the node that is really at fault in a .tflite model, prove it, and repair the file.

    Exit status: 0 nothing is wrong, 1 a fault was found, 2 the job could not be done.
    """


for command in (
    explain,
    fix,
    diff,
    shapes,
    gpu,
    run,
    debug,
    reduce,
    fuzz,
    ops,
):
    app.command()(command)

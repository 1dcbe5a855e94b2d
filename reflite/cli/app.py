"""The list of commands, and the options that they share. Only the command that is asked for is imported."""

import importlib
import inspect
from collections.abc import Callable, Collection
from contextlib import nullcontext
from dataclasses import fields, is_dataclass
from functools import wraps
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from reflite.cli import console, options

COMMANDS = {
    "check": "Judge models on every target that an app ships on, in one table.",
    "explain": "Say what is wrong, where, why, and what to do.",
    "fix": "Apply and verify the repairs for what explain finds.",
    "info": "Say what a caller must know, with code that calls it rightly.",
    "watch": "Run a Python script, and find its mistakes with a model.",
    "diff": "Compare node by node with the official runtime, or others.",
    "shapes": "Show inferred shapes beside the stored and official ones.",
    "gpu": "Show what the GPU delegate takes, refuses and fails on.",
    "run": "Run a model: plainly, as an old release, or as a GPU.",
    "debug": "Step through a model at a prompt like pdb's.",
    "reduce": "Shrink a failure to the fewest nodes that show it.",
    "fuzz": "Search random models for disagreements with a runtime.",
    "targets": "List the targets, and how each is judged on this computer.",
    "ops": "List the ops, their definitions, and the GPU's rules.",
}
"""Each is the function of that name in the module of that name. Its docstring continues its help."""
_GROUPS = {"given": "Inputs", "target": "Target", "wanted": "Reports", "settings": "Advanced"}
"""By the names of the parameters that stand for them."""
_KEYWORD = inspect.Parameter.KEYWORD_ONLY


class _Grouped(TyperCommand):
    """Its help lists the command's own options first, and then each group of shared ones."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {
            title: [] for title in ("Arguments", "Options", *_GROUPS.values())
        }
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                own = "Arguments" if parameter.param_type_name == "argument" else "Options"
                sections[_GROUPS.get(str(parameter.name).partition("_")[0], own)].append(record)
        for title, records in sections.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)


def app_for(wanted: Collection[str]) -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(reflite)
    for name, summary in COMMANDS.items():
        command = getattr(importlib.import_module(f"reflite.cli.{name}"), name) if name in wanted else lambda: None
        # What follows a watched script's name is the script's own.
        settings = {"allow_interspersed_args": name != "watch"}
        app.command(
            name, cls=_Grouped, context_settings=settings, help=f"{summary}\n\n{inspect.getdoc(command) or ''}"
        )(_with_shared_options(command))
    return app


def _with_shared_options(command: Callable[..., None]) -> Callable[..., None]:
    """A parameter whose type is a dataclass stands for the options in its fields, and `target` for a target's."""
    parameters: list[inspect.Parameter] = []
    groups: dict[str, tuple[Callable[..., Any], list[str]]] = {}

    def add(group: str, make: Callable[..., Any], members: dict[str, tuple[Any, Any]]) -> None:
        groups[group] = make, list(members)
        for name, (kind, default) in members.items():
            parameters.append(inspect.Parameter(f"{group}_{name}", _KEYWORD, default=default, annotation=kind))

    for name, parameter in inspect.signature(command).parameters.items():
        if name == "target":
            add(name, dict, {option: (kind, None) for option, kind in options.TARGET.items()})
        elif isinstance(group := parameter.annotation, type) and is_dataclass(group):
            add(name, group, {field.name: (field.type, field.default) for field in fields(group)})
        else:
            parameters.append(parameter.replace(kind=_KEYWORD))
    add("settings", options.applied, {option: (kind, None) for option, kind in options.SETTINGS.items()})

    is_timed = any(parameter.annotation is options.Seconds for parameter in parameters)

    @wraps(command)
    def run(**given: Any) -> None:
        for group, (make, names) in groups.items():
            given[group] = make(**{name: given.pop(f"{group}_{name}") for name in names})
        with given.pop("settings"), console.time_limit(given["seconds"]) if is_timed else nullcontext():
            command(**given)

    vars(run)["__signature__"] = inspect.Signature(parameters)
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"reflite {version('reflite')}")
        raise typer.Exit


def reflite(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Find the node that is really at fault in a .tflite model, prove it, and repair the file.

    Exit status: 0 nothing is wrong, 1 a fault was found, 2 the job could not be done.
    """

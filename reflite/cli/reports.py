"""--html, --model-explorer and --netron, which explain, diff and gpu share."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from reflite.errors import RefliteError, UsageError
from reflite.files import PathLike, refuse_to_overwrite, refuse_to_replace_model, write_text

if TYPE_CHECKING:
    from reflite.inputs.feed import Feed
    from reflite.report.sheet import Sheet
    from reflite.targets.target import Target

Html = Annotated[Path | None, typer.Option("--html", metavar="FILE", help="Write a report, as one offline page.")]
Explorer = Annotated[
    Path | None, typer.Option("--model-explorer", metavar="FILE.json", help="Write node data for Model Explorer.")
]
Netron = Annotated[Path | None, typer.Option("--netron", metavar="FILE.json", help="Write an attachment for Netron.")]


@dataclass(frozen=True)
class Reports:
    html: Html = None
    explorer: Explorer = None
    netron: Netron = None

    def __bool__(self) -> bool:
        return any((self.html, self.explorer, self.netron))

    def check(self, model: str | None, *sources: PathLike | None) -> None:
        """Before the work starts, so that none of it is lost."""
        paths = [path for path in (self.html, self.explorer, self.netron) if path]
        require_writable(paths, model, *sources)
        if self.netron and self.netron.suffix.lower() != ".json":
            raise UsageError(f"Netron would not open {self.netron}. Give it a name that ends in .json.")
        if paths and model is not None and Path(model).is_dir():
            raise UsageError(f"A report is about one model, and {model} is a folder. Name a file in it.")
        if model is None and (self.explorer or self.netron):
            raise UsageError("An overlay is about a model's nodes. Give the model as well as the log.")

    def write(self, sheet: "Sheet", *sources: PathLike | None) -> None:
        from reflite.report import overlays
        from reflite.report.page import page

        if self.html:
            write_text(self.html, page(sheet, sources))
        for path, overlay in ((self.explorer, overlays.model_explorer), (self.netron, overlays.netron)):
            if path and sheet.model:
                write_text(path, json.dumps(overlay(sheet, sheet.model), allow_nan=False))


def require_writable(paths: Sequence[Path], *sources: PathLike | None) -> None:
    for path in paths:
        refuse_to_overwrite(path, *sources)
        refuse_to_replace_model(path)
        if path.is_dir() or not path.parent.is_dir():
            raise UsageError(f"Cannot write {path}. Name a file in a folder that exists.")
    if len({path.resolve() for path in paths}) < len(paths):
        raise UsageError("The reports each need a file of their own. Give them different names.")


def with_gpu(sheet: "Sheet", feed: "Feed", target: "Target", seed: int) -> "Sheet":
    """Where the target is a GPU, add its partitions and float16's headroom."""
    from reflite.diagnose.gpu import survey_of
    from reflite.report.gpu import add_survey

    if target.delegate:
        try:
            add_survey(sheet, survey_of(feed, target, seed))
        except RefliteError as error:
            sheet.notes.append(f"The GPU is not shown. {error}")
    return sheet

"""What a watched script did with each of its interpreters."""

import filecmp
import json
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from reflite.backends.process.child import python_module
from reflite.caller import recorder
from reflite.inputs.files import read_archive
from reflite.kernels.dtypes import Array

Line = tuple[str, int]
_STANDARD_ERROR = 2


@dataclass(frozen=True)
class Event:
    call: str
    lines: tuple[Line, ...]
    """In the script's own files, the innermost first."""
    tensor: int | None = None
    signature: str | None = None
    inputs: Mapping[int, Array] = field(default_factory=dict)
    """By tensor, for the first few runs."""
    has_data_for: tuple[int, ...] = ()
    """The inputs that are all zeros, while the script holds other values of just their size."""

    @property
    def line(self) -> Line | None:
        return next(iter(self.lines), None)


@dataclass
class Use:
    """Of one interpreter."""

    path: Path
    keeps_all: bool
    events: list[Event] = field(default_factory=list)

    def calls(self, *names: str) -> list[Event]:
        return [event for event in self.events if event.call in names]


@dataclass(frozen=True)
class Recording:
    uses: list[Use]
    status: int
    error: str
    """The traceback with which it ended, if any."""
    is_whole: bool
    """False if it made more calls than are kept, or ended in the middle."""


def record(script: Path, arguments: Sequence[str], folder: Path, *, keep_stdout_clean: bool) -> Recording:
    command = [*python_module(recorder.__name__), str(folder), str(script), *arguments]
    sys.stdout.flush()
    with subprocess.Popen(command, stdout=_STANDARD_ERROR if keep_stdout_clean else None) as child:
        try:
            child.wait()
        except KeyboardInterrupt:  # the script got it too. That is how a camera loop ends.
            child.wait()
        finally:
            child.kill()
    events, error = (_text(folder / name) for name in (recorder.EVENTS, "error.txt"))
    uses, is_cut = dict[int, Use](), False
    for fields in map(json.loads, events.split("\n")[:-1]):
        is_cut |= fields["is_last"]
        if fields["call"] == "open":
            uses[fields["model"]] = Use(_as_opened(Path(fields["path"]), fields["copy"]), fields["keeps_all"])
            continue
        arrays = read_archive(Path(fields["inputs"])) if "inputs" in fields else {}
        uses[fields["model"]].events.append(
            Event(
                fields["call"],
                tuple((file, number) for file, number in fields["lines"]),
                fields.get("tensor"),
                fields.get("key"),
                {int(index): value for index, value in arrays.items()},
                tuple(fields.get("has_data_for", ())),
            )
        )
    return Recording(list(uses.values()), child.returncode, error, not is_cut and not child.returncode)


def _as_opened(path: Path, copy: str | None) -> Path:
    """The file itself while it is unchanged, since its weights may lie beside it."""
    is_unchanged = copy is None or (path.is_file() and filecmp.cmp(path, copy, shallow=False))
    return path if is_unchanged else Path(copy or path)


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8") if path.exists() else ""

"""Running a Python caller unchanged, and finding its mistakes."""

import re
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from reflite.assessment.log.without_model import from_log_alone
from reflite.caller.calls import wrong_calls
from reflite.caller.contract import contract_of
from reflite.caller.recording import Recording, Use, record
from reflite.caller.values import wrong_values
from reflite.diagnose.explain import explain
from reflite.errors import ModelFileError, UsageError
from reflite.files import PathLike
from reflite.inputs.feed import feed_for
from reflite.issues import rules
from reflite.issues.finding import Finding
from reflite.logs.claims import parse_log
from reflite.model.format.read import load


@dataclass(frozen=True)
class Watched:
    """What `watch` finds."""

    findings: tuple[Finding, ...]
    status: int
    """The script's own exit status."""
    runs: int
    """How many runs of a model were seen. With none, nothing is known."""

    @property
    def faults(self) -> tuple[Finding, ...]:
        return tuple(finding for finding in self.findings if finding.severity != "note")


def watch(script: PathLike, arguments: Sequence[str] = (), *, keep_stdout_clean: bool = False) -> Watched:
    """Run a script with this Python, and judge its calls to ai-edge-litert, tflite-runtime or TensorFlow.

    With `keep_stdout_clean`, what the script prints goes to standard error.
    """
    if not Path(script).is_file():
        raise UsageError(f"There is no script {script}. Name a .py file, without `python` before it.")
    with tempfile.TemporaryDirectory() as folder:
        recording = record(Path(script), arguments, Path(folder), keep_stdout_clean=keep_stdout_clean)
        found = [finding for use in recording.uses for finding in _of_use(use, recording.is_whole)]
        found += _of_error(recording)
    once = {(finding.code, finding.mistakes, finding.line, finding.title): finding for finding in found}
    runs = sum(len(use.calls("invoke", "signature")) for use in recording.uses)
    return Watched(tuple(once.values()), recording.status, runs)


def _of_use(use: Use, is_whole: bool) -> Iterator[Finding]:
    if not use.events:
        return
    try:
        model = load(use.path)
    except ModelFileError as error:
        yield Finding(
            rules.NOT_RUN, "note", "the script's calls could not be judged", str(error), "Keep the model's file."
        )
        return
    contract = contract_of(feed_for(model))
    yield from wrong_calls(use, model.main, contract, is_whole)
    yield from wrong_values(use.calls("set_tensor", "tensor", "invoke"), contract)
    for key in dict.fromkeys(event.signature for event in use.calls("signature")):
        runs = [event for event in use.calls("signature") if event.signature == key]
        yield from wrong_values(runs, contract_of(feed_for(model, signature=key)))


def _of_error(recording: Recording) -> list[Finding]:
    """The runtime's own errors are read like any log. Other exceptions are the script's business."""
    log = parse_log(recording.error)
    if not log.claims:
        return []
    try:
        found = explain(recording.uses[-1].path, log=recording.error, static=True).faults if recording.uses else ()
    except ModelFileError as error:
        return [Finding(rules.BAD_FILE, "error", "the script did not load a .tflite file", str(error), "")]
    frames = re.findall(r'File "([^"]+)", line (\d+)', recording.error)
    own = [(file, int(number)) for file, number in frames if "-packages" not in file and "recorder.py" not in file]
    explained = [finding for finding in found or from_log_alone(log) if finding.claims]
    place = f" ({Path(own[-1][0]).name}:{own[-1][1]})" if own else ""
    return [replace(each, title=each.title + place, line=own[-1] if own else None) for each in explained]

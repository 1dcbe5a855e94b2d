"""Running a compiler, or the user's own command, on a model. No shell is used, and the file has a name of ours."""

import hashlib
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from reflite import deadline
from reflite.errors import UsageError
from reflite.files import decode_text
from reflite.model.format.read import load
from reflite.model.format.write import content_of
from reflite.model.graph import Model

_SECONDS = 900.0
_SECONDS_BETWEEN_LOOKS = 0.05
_MOST_REMEMBERED = 64
_MOST_CHARACTERS = 400


@dataclass(frozen=True)
class Done:
    status: int | None
    """None if it ran out of time, and negative for a signal."""
    printed: str
    errors: str
    """The part of that which went to standard error."""
    written: Model | None = None


_answers: dict[tuple[str, ...], Done] = {}


def split_command(command: str | Sequence[str]) -> list[str]:
    """On Windows, a backslash belongs to a path."""
    if not isinstance(command, str):
        return list(command)
    return shlex.split(command.replace("\\", "\\\\") if os.name == "nt" else command)


def run_command(words: Sequence[str], timeout: float, environment: Mapping[str, str] | None = None) -> Done:
    # Files, since a pipe would stay open for as long as any grandchild lives.
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        settings = {**os.environ, **(environment or {})}
        try:
            process = subprocess.Popen(
                words, stdin=subprocess.DEVNULL, stdout=out, stderr=err, env=settings, start_new_session=True
            )
        except OSError as error:
            raise UsageError(f"Cannot run {words[0]!r}: {error.strerror}. No shell is used to run it.") from None
        status = _status_of(process, timeout)
        out.seek(0)
        err.seek(0)
        errors = decode_text(err.read())
        return Done(status, f"{decode_text(out.read())}\n{errors}", errors)


def _status_of(process: "subprocess.Popen[bytes]", timeout: float) -> int | None:
    """A script that is given up on is ended together with what it has started."""
    end = time.monotonic() + timeout
    try:
        while time.monotonic() < end and deadline.current().remaining > 0:
            with suppress(subprocess.TimeoutExpired):
                return process.wait(_SECONDS_BETWEEN_LOOKS)
        return None
    finally:
        if process.poll() is None:
            if sys.platform == "win32":
                process.kill()
            else:
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def run_tool(
    words: Sequence[str],
    model: Model,
    *,
    result: str | None = None,
    environment: Mapping[str, str] | None = None,
    answers: dict[tuple[str, ...], Done] = _answers,
) -> Done:
    """{model} and {folder} in the words become paths. `result` names the model that it writes into that folder.

    The same question is not asked twice while `answers` holds it.
    """
    content = content_of(model)
    key = (*words, hashlib.sha256(content).hexdigest())
    if key in answers:
        return answers[key]
    deadline.check_time()
    with tempfile.TemporaryDirectory(prefix="reflite-") as name:
        (path := Path(name, "model.tflite")).write_bytes(content)
        command = [word.replace("{model}", str(path)).replace("{folder}", name) for word in words]
        done = run_command(command, _SECONDS, environment)
        deadline.check_time()
        made = Path(name, result or "")
        written = load(made.read_bytes()) if done.status == 0 and made.is_file() and made.stat().st_size else None
    if written or len(answers) >= _MOST_REMEMBERED:  # compiled models are large, so only the latest is kept
        for old in [old for old, each in answers.items() if each.written or not written]:
            del answers[old]
    answers[key] = Done(done.status, done.printed.replace(name + os.sep, ""), done.errors, written)
    return answers[key]


def ended(done: Done, words: str = "") -> str:
    """How a tool failed, in a sentence or two. Without `words`, its last line is quoted."""
    if done.status is None:
        return f"It gives no answer in {_SECONDS:g} s."
    how = f"It crashes with signal {-done.status}." if done.status < 0 else f"It ends with status {done.status}."
    words = " ".join((words or "".join(done.printed.strip().splitlines()[-1:])).split())[:_MOST_CHARACTERS]
    return f'{how} It says "{words}"' if words else how

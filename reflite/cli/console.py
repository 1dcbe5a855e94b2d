"""Printing. Text from a model or a log never reaches the terminal as a control sequence."""

import json
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn, TextIO

import typer

from reflite.deadline import within
from reflite.report.text import printable, wrapped

FINE, FAULT, CANNOT = 0, 1, 2
INTERRUPTED = 130
_SECONDS_BETWEEN_LINES = 30
_COLOURS = {"error": "red", "warning": "yellow", "note": "cyan"}


def say(text: str, stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    text = "\n".join(map(printable, text.split("\n")))
    if stream.isatty() and not os.environ.get("NO_COLOR"):
        heading = re.compile(r"^(error|warning|note)(\[[\w-]+\])?:", re.MULTILINE)
        text = heading.sub(lambda match: typer.style(match[0], fg=_COLOURS[match[1]], bold=True), text)
    encoding = stream.encoding or "utf-8"
    typer.echo(text.encode(encoding, "backslashreplace").decode(encoding), stream)


def complain(message: str) -> None:
    """Later lines are always indented, so that one which a name brings in cannot pass for a message of its own."""
    first, *later = f"error: {message}".split("\n")
    lines = (first, *(line if line.startswith("  ") else f"  {line}" for line in later))
    say("\n".join(wrapped(line, hanging="    ") for line in lines), sys.stderr)


def say_json(document: Mapping[str, Any]) -> None:
    print(json.dumps({"schema": 1, **_finite(document)}, allow_nan=False))


def show(result: str | Mapping[str, Any]) -> None:
    """Text, or a JSON document."""
    say(result) if isinstance(result, str) else say_json(result)


def finish(fault: object) -> NoReturn:
    raise typer.Exit(FAULT if fault else FINE)


@contextmanager
def progress(title: str) -> Iterator[Callable[[int, int], None]]:
    """Yield a function of (done, total). It draws a bar in a terminal, and writes a line now and then in a log."""
    if not sys.stderr.isatty():
        with _heartbeat(title) as advance:
            yield advance
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=sys.stdout.isatty()) as bar:
        task = bar.add_task(escape(printable(title)), total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


@contextmanager
def _heartbeat(title: str) -> Iterator[Callable[[int, int], None]]:
    finished, start, share = threading.Event(), time.monotonic(), ""

    def advance(done: int, total: int) -> None:
        nonlocal share
        share = f", {done:,} of {total:,} done"

    def beat() -> None:
        while not finished.wait(_SECONDS_BETWEEN_LINES):
            say(f"{title}: {time.monotonic() - start:.0f} s{share}", sys.stderr)

    threading.Thread(target=beat, daemon=True).start()
    try:
        yield advance
    finally:
        finished.set()


@contextmanager
def time_limit(seconds: float | None) -> Iterator[None]:
    """The first Ctrl-C ends the time, so that the command still says what it knows. A second one stops it at once."""

    def interrupt(number: int, frame: object) -> None:
        signal.signal(signal.SIGINT, usual)
        limit.interrupt()

    with within(seconds) as limit:
        usual = signal.signal(signal.SIGINT, interrupt)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, usual)
            if limit.is_interrupted:
                raise typer.Exit(INTERRUPTED)


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become the strings "nan", "inf" and "-inf"."""
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return str(value) if isinstance(value, float) and value - value != 0 else value

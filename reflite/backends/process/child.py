"""A child process that answers requests, and that may crash or hang without harm."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from reflite import deadline
from reflite.backends.process import worker
from reflite.backends.protocol import Failure
from reflite.kernels.dtypes import Array

_LOG_BYTES_KEPT = 1 << 20


class ChildDied(Exception):
    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure


class Child:
    """Starts on the first request, and again after a crash. The other side calls `worker.serve`."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str] | None = None) -> None:
        self._command = list(command)
        self._environment = {**os.environ, **(environment or {})}
        self._process: subprocess.Popen[bytes] | None = None
        self.log = ""
        """What it printed during the latest request."""

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def ask(
        self, fields: dict[str, Any], arrays: Sequence[Array], timeout: float
    ) -> tuple[dict[str, Any], list[Array]]:
        deadline.check_time()
        process = self._process if self._process and self.is_running else self._start()
        assert process.stdin and process.stdout
        expired = threading.Event()

        def expire() -> None:
            expired.set()
            process.kill()

        watchdog = threading.Timer(min(timeout, deadline.current().remaining + 0.01), expire)
        watchdog.daemon = True
        watchdog.start()
        try:
            with tempfile.TemporaryFile() as spill:
                with contextlib.suppress(OSError):  # if it has died, reading says so
                    worker.send(process.stdin, fields, arrays)
                reply = worker.receive(process.stdout, spill)
            self._collect_log()
            return reply
        except EOFError:
            status = process.wait()
            self._collect_log()
            self.close()
            deadline.check_time()  # Ctrl-C reaches the child too
            if expired.is_set():
                raise ChildDied(Failure("timeout", f"no answer after {timeout:g} s")) from None
            if status == worker.OUT_OF_MEMORY or _cause(status) == "SIGKILL":  # as the kernel does for want of memory
                message = "the process ran out of memory" if status > 0 else "the process was killed (SIGKILL)"
                raise ChildDied(Failure("crash", message, out_of_memory=True)) from None
            last_words = " ".join(self.log.strip().splitlines()[-3:])
            raise ChildDied(Failure("crash", f"the process died ({_cause(status)}). {last_words}".strip())) from None
        except BaseException:
            self.close()
            raise
        finally:
            watchdog.cancel()

    def close(self) -> None:
        if self._process is not None:
            self._stop()
            self._process = None

    def _start(self) -> "subprocess.Popen[bytes]":
        self.close()
        self._printed = tempfile.TemporaryFile("a+b")  # noqa: SIM115 (it lives as long as the process)
        self._process = subprocess.Popen(
            self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._printed, env=self._environment
        )
        self._stop = weakref.finalize(self, _stop, self._process, self._printed, os.getpid())
        return self._process

    def _collect_log(self) -> None:
        self._printed.seek(max(self._printed.seek(0, os.SEEK_END) - _LOG_BYTES_KEPT, 0))
        self.log = self._printed.read().decode(errors="replace")
        self._printed.seek(0)
        self._printed.truncate()


def _stop(process: "subprocess.Popen[bytes]", printed: IO[bytes], owner: int) -> None:
    if os.getpid() != owner:  # a forked copy of this object does not own the process
        return
    process.kill()
    process.wait()
    for file in (process.stdin, process.stdout, printed):
        with contextlib.suppress(OSError):
            if file:
                file.close()


def _cause(status: int) -> str:
    return signal.Signals(-status).name if -status in list(signal.Signals) else f"exit status {status}"


def python_module(name: str) -> list[str]:
    """As `python -m`, but without the current folder on the path, where anyone's numpy.py may lie."""
    home = str(Path(__file__).parents[3])
    path = f"sys.path[:] = [*filter(None, sys.path), {home!r}]"
    return [
        sys.executable,
        "-c",
        f"import sys; {path}; import runpy; runpy.run_module({name!r}, None, '__main__', True)",
    ]

"""The command line. It parses arguments and prints; the work is done by the typed functions of `reflite`."""

import gc
import os
import signal
import sys

from reflite.errors import RefliteError


def main() -> int:
    """Exit status: 0 nothing is wrong, 1 a fault was found, 2 the job could not be done."""
    from reflite.cli.app import app_for
    from reflite.cli.console import CANNOT, complain

    # A graph is millions of long-lived objects, which frequent collections would scan over and over.
    gc.set_threshold(100_000, 50, 100)
    # Leaving by an exception stops the children, and removes what is half written.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    if sys.stdout is None:
        complain("Standard output is closed. Redirect it to a file instead.")
        return CANNOT
    try:
        try:
            app_for(sys.argv[1:])(prog_name="reflite", windows_expand_args=False)  # --samples takes a pattern
        finally:
            sys.stdout.flush()
    except SystemExit as stop:
        return stop.code if isinstance(stop.code, int) else 0
    except RefliteError as error:
        complain(str(error))
    except MemoryError:
        complain("Out of memory. Try smaller inputs with --shape, or lower --limit packed-bytes.")
    except OSError as error:
        # Python would complain again when it flushes a full or closed standard output on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            complain(f"{error.strerror or error}{f': {error.filename}' if error.filename else ''}.")
    except KeyboardInterrupt:
        return 130
    return CANNOT

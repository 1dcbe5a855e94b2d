"""A pool of processes that does not outlive its parent."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from reflite import deadline, limits
from reflite.plugins import LOADED, load_plugin
from reflite.tuning import is_plain, plain_kernels

_FOR_LIFE = ExitStack()
_MOST_WORKERS_ON_WINDOWS = 61


def cores() -> int:
    allowed = getattr(os, "sched_getaffinity", None)
    return len(allowed(0)) if allowed else os.cpu_count() or 1


@contextmanager
def process_pool(jobs: int, prepare: Callable[[], object] | None = None) -> Iterator[ProcessPoolExecutor]:
    """Each worker first calls `prepare`. After an error or an interrupt, none finishes what it is doing."""
    others = set(multiprocessing.active_children())
    folder = Path.cwd()
    if sys.platform == "win32":
        jobs = min(jobs, _MOST_WORKERS_ON_WINDOWS)
    with _without_current_folder():
        pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), _start, (folder, prepare))
        for _ in range(jobs):
            pool.submit(int)  # each starts a worker
    try:
        yield pool
    except BaseException:
        for worker in set(multiprocessing.active_children()) - others:
            worker.kill()
        raise
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def _without_current_folder() -> Iterator[None]:
    """Workers start with `python -c`, which would import anyone's signal.py from the current folder."""
    with ExitStack() as stack:
        if sys.version_info < (3, 11):  # it has no safe path
            stack.callback(os.chdir, Path.cwd())
            os.chdir(sys.prefix)
        elif "PYTHONSAFEPATH" not in os.environ:
            stack.callback(os.environ.pop, "PYTHONSAFEPATH", None)
            os.environ["PYTHONSAFEPATH"] = "1"
        yield


def as_configured_here() -> Callable[[], None]:
    """A `prepare` that gives a worker this thread's limits, kernels and deadline, and this process's plugins."""
    return partial(
        _configure,
        {name: limits.current(name) for name in limits.LIMITS},
        is_plain(),
        tuple(LOADED),
        deadline.current(),
    )


def _configure(in_force: dict[str, int], plain: bool, plugins: Sequence[str], end: deadline.Deadline) -> None:
    _FOR_LIFE.enter_context(deadline.until(end))
    _FOR_LIFE.enter_context(limits.limited(**in_force))
    _FOR_LIFE.enter_context(plain_kernels(plain))
    for plugin in plugins:
        load_plugin(plugin)


def _start(folder: Path, prepare: Callable[[], object] | None) -> None:
    os.chdir(folder)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides
    threading.Thread(target=_follow_parent, daemon=True).start()
    if prepare:
        prepare()


def _follow_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)

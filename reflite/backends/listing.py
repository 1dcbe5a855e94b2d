"""Each target, how it is judged on this computer, and how its real runtime gets here."""

from typing import NamedTuple

from reflite.backends.process import environments
from reflite.backends.runners import missing_runtime
from reflite.errors import UsageError
from reflite.targets.names import label_of, targets_named
from reflite.targets.stack import all_stacks

_OWN = ("cpu", "opencl", "opengl", "litert-gpu", "micro")


class Listed(NamedTuple):
    name: str
    label: str
    judged_by: str
    missing: str | None
    """Why the real one does not run here."""


def targets() -> list[Listed]:
    return [described(name) for name in (*_OWN, *all_stacks())]


def described(name: str) -> Listed:
    target = next(iter(targets_named(name).values()))
    missing = missing_runtime(target)
    if not missing:
        judge = "the real compiler" if target.is_compiled else "the real runtime"
    elif target.stack:
        judge = target.stack.without_it
    else:
        judge = "the emulator" if target.delegate else "a table"
    return Listed(name, label_of(target), judge, missing)


def install(name: str) -> None:
    for target in targets_named(name).values():
        if target.stack:
            target.stack.install()
        elif target.release and not target.delegate:
            environments.environment_of(target.release)
        elif missing := missing_runtime(target):
            raise UsageError(f"{name} has nothing that goes into the cache: {missing}.")

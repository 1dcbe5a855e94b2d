"""Will these files work everywhere that the app runs?"""

import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from typing_extensions import Unpack

from reflite.checking.row import Job, Row, inheriting, judged
from reflite.checking.settings import Settings, read_settings
from reflite.errors import RefliteError, UsageError
from reflite.files import MODEL_SUFFIXES, PathLike
from reflite.inputs.feed import Given, GivenShapes
from reflite.inputs.samples import Samples, listed
from reflite.model.format.read import models_at
from reflite.model.graph import Model
from reflite.notebook import html_table
from reflite.policy.nodes import require_tolerance
from reflite.runtime.steps import Progress
from reflite.targets.names import DEFAULT_TARGETS, label_of, targets_named
from reflite.targets.target import Target, TargetOptions
from reflite.workers import as_configured_here, cores, process_pool


@dataclass(frozen=True, repr=False)
class Checked:
    """What `check` found."""

    rows: tuple[Row, ...]
    settings: str | None = None
    """The file that the settings came from."""

    @property
    def failures(self) -> tuple[Row, ...]:
        """The rows that are neither right nor accepted."""
        return tuple(row for row in self.rows if not row.passed)

    @property
    def passed(self) -> bool:
        return not self.failures

    def __repr__(self) -> str:
        lines = (f"\n  {row.model!r} on {row.target}: {row.result}, {row.why!r}" for row in self.failures[:20])
        return f"<Checked: {len(self.rows) - len(self.failures)} of {len(self.rows)} pass{''.join(lines)}>"

    def _repr_html_(self) -> str:
        rows = ((row.model, row.target, row.result, row.why) for row in self.rows)
        return html_table("reflite check", ("model", "target", "result", "why"), rows, len(self.rows))


def check(
    paths: PathLike | Iterable[PathLike],
    inputs: Given = None,
    *,
    targets: Sequence[str] = (),
    accept: Sequence[str] = (),
    config: PathLike | None = None,
    samples: Samples = None,
    signature: str | None = None,
    shapes: GivenShapes = None,
    normalize: str | None = None,
    tolerance: float | None = None,
    seed: int = 0,
    jobs: int | None = 1,
    progress: Progress | None = None,
    **target: Unpack[TargetOptions],
) -> Checked:
    """Judge each model in these files, folders and app bundles on each target.

    What is not given comes from `config`, or from the nearest reflite.toml or [tool.reflite]. `jobs` is the number of
    processes, and None means one for each core.
    """
    if isinstance(paths, Model | bytes):
        raise UsageError(f"check takes files and folders, not {type(paths).__name__}. Call reflite.save first.")
    if jobs is not None and jobs < 1:
        raise UsageError(f"jobs is {jobs}. Give 1 or more.")
    file, named = read_settings(config), Target.of(**target)
    require_tolerance(tolerance)
    sources = listed(samples)[0] or None  # a path stays one, so that a note can name the files that it leaves out
    path = os.fspath(samples) if isinstance(samples, str | os.PathLike) else None
    given: dict[str, Any] = {"normalize": normalize, "tolerance": tolerance, "samples": path or sources}
    given |= {name: _as_tuple(value) or None for name, value in (("targets", targets), ("accept", accept))}
    given = {name: value for name, value in given.items() if value is not None}
    options = {"inputs": inputs, "shapes": shapes, "signature": signature, "seed": seed}
    work: list[Job] = []
    for model in files_in(paths):
        settings = file.of(model, given)
        chosen = _targets(settings.targets if targets or named == Target() else (), named)
        for number, (label, each) in enumerate(chosen.items()):
            work.append(Job(model, label, each, settings, _accepted(settings, each), not number, options))
    rows, first = [], None
    for job, row in zip(work, _all_judged(work, min(jobs or cores(), len(work))), strict=True):
        first = row if job.is_first or first is None else first
        rows.append(row if job.is_first else inheriting(row, first, job.accepted))
        if progress:
            progress(len(rows), len(work))
    return Checked(tuple(rows), str(file.path) if file.path else None)


def files_in(paths: PathLike | Iterable[PathLike]) -> list[str]:
    return list(dict.fromkeys(name for path in _as_tuple(paths) for name in _models(path)))


def _as_tuple(items: Any) -> tuple[Any, ...]:
    return (items,) if isinstance(items, str | os.PathLike) else tuple(items)


def _targets(names: Sequence[str], named: Target) -> dict[str, Target]:
    """The plain CPU comes first, since the others take from it what a run shows."""
    chosen = {} if named == Target() else {label_of(named): named}
    for name in names or (() if chosen else DEFAULT_TARGETS):
        for label, target in targets_named(name).items():
            chosen[label if chosen.get(label, target) == target else name] = target
    return dict(sorted(chosen.items(), key=lambda item: item[1] != Target()))


def _accepted(settings: Settings, target: Target) -> set[str]:
    """CODE@TARGET holds for each target that has all that TARGET names."""
    entries = (entry.partition("@") for entry in settings.accept)
    return {
        code for code, _, name in entries if not name or any(_covers(t, target) for t in targets_named(name).values())
    }


def _covers(wide: Target, target: Target) -> bool:
    return wide.options.items() <= target.options.items() and (wide != Target() or target == wide)


def _models(path: PathLike) -> list[str]:
    """A file that cannot be listed stays in the list, and its row then says why."""
    if Path(path).is_dir():
        files = (file for file in Path(path).rglob("*") if file.suffix.lower() in MODEL_SUFFIXES and file.is_file())
        shown = (f for f in sorted(files) if not any(part.startswith(".") for part in f.relative_to(path).parts))
        if not (found := [name for file in shown for name in _members(file)]):
            raise UsageError(f"{path} holds no model. reflite looks for {', '.join(MODEL_SUFFIXES)}.")
        return found
    return _members(path) or [os.fspath(path)]


def _members(path: PathLike) -> list[str]:
    try:
        return models_at(path)
    except RefliteError:
        return [os.fspath(path)]


def _all_judged(work: Sequence[Job], jobs: int) -> Iterator[Row]:
    if not work:
        raise UsageError("There is nothing to check. Give a model, a folder or an app bundle.")
    done = 0
    while jobs > 1 and done < len(work):
        try:
            with process_pool(jobs, as_configured_here()) as pool:
                started = {n: pool.submit(judged, work[n]) for n in _slowest_first(work, done)}
                for number in sorted(started):
                    yield started.pop(number).result()
                    done += 1
        except BrokenExecutor:  # a worker was killed, most likely for want of memory: try the next job on its own
            yield _alone(work[done])
            done += 1
    yield from map(judged, work[done:])


def _slowest_first(work: Sequence[Job], start: int) -> Iterator[int]:
    """Within each model. Emulating float16 takes longer than all of its other targets together."""
    for _, numbers in groupby(range(start, len(work)), lambda n: work[n].model):
        yield from sorted(numbers, key=lambda n: not work[n].target.uses_float16)


def _alone(job: Job) -> Row:
    try:
        with process_pool(1, as_configured_here()) as pool:
            return pool.submit(judged, job).result()
    except BrokenExecutor:
        return Row(job.model, job.label, "unknown", "The process that examined it died. It may need more memory.")

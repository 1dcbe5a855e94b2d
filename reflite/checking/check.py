"""Will these files work everywhere that the app runs?"""

import glob
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Future, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from typing_extensions import Unpack

from reflite import deadline
from reflite.checking.row import Column, Job, Row, all_rows_of, rows_of
from reflite.checking.settings import Settings, read_settings
from reflite.errors import RefliteError, UsageError
from reflite.files import MODEL_SUFFIXES, PathLike, model_files_in
from reflite.inputs.feed import Given, GivenShapes
from reflite.inputs.samples import Samples, listed
from reflite.model.format.read import models_at
from reflite.model.graph import Model
from reflite.notebook import html_table
from reflite.policy.nodes import require_tolerance
from reflite.runtime.steps import Progress
from reflite.targets.names import default_targets, label_of, targets_named
from reflite.targets.target import Target, TargetOptions
from reflite.workers import as_configured_here, cores, process_pool


@dataclass(frozen=True, repr=False)
class Checked:
    """What `check` found."""

    rows: tuple[Row, ...]
    settings: str | None = None
    """The file that the settings came from."""
    notes: tuple[str, ...] = ()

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
        rows = ((row.model, row.target, row.result, row.basis, row.why) for row in self.rows)
        return html_table("reflite check", ("model", "target", "result", "basis", "why"), rows, len(self.rows))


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
    float_model: PathLike | None = None,
    seed: int = 0,
    jobs: int | None = 1,
    seconds: float | None = None,
    progress: Progress | None = None,
    on_row: Callable[[Row], object] | None = None,
    **target: Unpack[TargetOptions],
) -> Checked:
    """Judge each model in these files, folders and app bundles on each target.

    What is not given comes from `config`, or from the nearest reflite.toml or [tool.reflite]. `jobs` is the number of
    processes, and None means one for each core. What `seconds` leave undone is unknown. `on_row` gets each row as
    soon as it is known.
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
    given["float_model"] = float_model and os.fspath(float_model)
    given |= {name: _as_tuple(value) or None for name, value in (("targets", targets), ("accept", accept))}
    given = {name: value for name, value in given.items() if value is not None}
    options = {"inputs": inputs, "shapes": shapes, "signature": signature, "seed": seed}
    work, models = [], files_in(paths)
    if not models:
        raise UsageError("There is nothing to check. Give a model, a folder or an app bundle.")
    for model in models:
        settings = file.of(model, given)
        chosen = _targets(settings.targets if targets or named == Target() else (), named)
        columns = tuple(Column(label, each, _accepted(settings, each)) for label, each in chosen.items())
        work.append(Job(model, columns, settings, options))
    rows, total = list[Row](), sum(len(job.columns) for job in work)
    with deadline.within(seconds):
        for row in _all_rows(work, min(jobs or cores(), len(work))):
            rows.append(row)
            if on_row:
                on_row(row)
            if progress:
                progress(len(rows), total)
    notes = [f"No model matches [models.{json.dumps(pattern)}] in {file.path}" for pattern in file.unmatched(models)]
    return Checked(tuple(rows), str(file.path) if file.path else None, tuple(notes))


def files_in(paths: PathLike | Iterable[PathLike]) -> list[str]:
    return list(dict.fromkeys(name for path in _as_tuple(paths) for name in _models(path)))


def _as_tuple(items: Any) -> tuple[Any, ...]:
    return (items,) if isinstance(items, str | os.PathLike) else tuple(items)


def _targets(names: Sequence[str], named: Target) -> dict[str, Target]:
    """By their labels, the plain CPU first."""
    chosen = {} if named == Target() else {label_of(named): named}
    for name in names or (() if chosen else default_targets()):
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
    if not Path(path).exists() and (matches := sorted(glob.glob(os.fspath(path)))):  # noqa: PTH207
        return [name for match in matches for name in _models(match)]  # the shells of Windows expand no pattern
    if not Path(path).is_dir():
        return _members(path) or [os.fspath(path)]
    found = [name for file in model_files_in(Path(path)) for name in _members(file)]
    if not found:
        raise UsageError(f"{path} holds no model. reflite looks for {', '.join(MODEL_SUFFIXES)}.")
    return found


def _members(path: PathLike) -> list[str]:
    try:
        return models_at(path)
    except RefliteError:
        return [os.fspath(path)]


def _all_rows(work: Sequence[Job], jobs: int) -> Iterator[Row]:
    done = 0
    while jobs > 1 and done < len(work):
        try:
            with process_pool(jobs, as_configured_here()) as pool:
                for started in [pool.submit(all_rows_of, job) for job in work[done:]]:
                    yield from _result_of(started)
                    done += 1
        except BrokenExecutor:  # a worker was killed, most likely for lack of memory: try the next job on its own
            yield from _alone(work[done])
            done += 1
        except deadline.OutOfTime:
            break
    for job in work[done:]:
        yield from rows_of(job)


def _result_of(started: "Future[list[Row]]") -> list[Row]:
    """Workers know the deadline, but hear nothing of Ctrl-C."""
    while not wait([started], timeout=0.2).done:
        if deadline.current().is_interrupted:
            deadline.check_time()
    return started.result()


def _alone(job: Job) -> list[Row]:
    try:
        with process_pool(1, as_configured_here()) as pool:
            return pool.submit(all_rows_of, job).result()
    except BrokenExecutor:
        return job.unknown("The process that examined it died. It may need more memory.")

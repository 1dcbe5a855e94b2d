"""Applying the repairs for what `explain` finds, one at a time, each verified."""

import shutil
import tempfile
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from typing_extensions import Unpack

from reflite.assessment.case import Case, codes
from reflite.diagnose.explain import LogSource, parsed_log
from reflite.errors import UsageError
from reflite.files import PathLike, atomic_write, paths_in, refuse_to_overwrite
from reflite.inputs.feed import Given, GivenShapes, feeds_for
from reflite.inputs.samples import Samples, listed
from reflite.issues.finding import Finding
from reflite.measure.coverage import Coverage, Tally
from reflite.model.edit import without_unused_subgraphs
from reflite.model.format.read import ModelSource, load, weight_paths
from reflite.model.format.write import save
from reflite.model.graph import Model
from reflite.model.numbering import needs_its_plan, numbered_metadata, without_numbered_metadata
from reflite.repair.on_target import on_targets
from reflite.repair.state import State
from reflite.repair.stays import Stay, stays
from reflite.repair.summary import Comparison, compared
from reflite.repair.verify import Verification, refused
from reflite.repair.work import MAX_GROWTH, Attempt, Work
from reflite.runtime.sharing import sharing_programs
from reflite.targets.names import targets_named
from reflite.targets.target import Target, TargetOptions


@dataclass(frozen=True, repr=False)
class Fixed:
    """What `fix` did."""

    model: Model | None
    """None if nothing was repaired."""
    applied: tuple[Attempt, ...]
    rejected: tuple[Attempt, ...]
    remaining: tuple[Finding, ...]
    """The errors and warnings that are left."""
    official: Verification | None = None
    """How the finished file did on its targets."""
    coverage: Coverage = field(default_factory=Coverage)
    changes: Comparison | None = None
    stays: tuple[Stay, ...] = ()
    """The nodes that a target still objects to."""
    still_fails: bool = False
    """A target that was named fails or is wrong by the tables, and nothing could be repaired."""

    @property
    def is_sound(self) -> bool:
        """No error is left, no repair was rejected, and no target still fails or is wrong."""
        has_errors = any(finding.severity == "error" for finding in self.remaining)
        return not (self.rejected or has_errors or self.still_fails or (self.official and self.official.still_fails))

    def __repr__(self) -> str:
        return f"<Fixed: {len(self.applied)} repairs, {len(self.rejected)} rejected, {len(self.remaining)} faults left>"


def fix(
    model: ModelSource,
    inputs: Given = None,
    *,
    output: PathLike | None = None,
    only: Collection[str] = (),
    log: LogSource = None,
    shapes: GivenShapes = None,
    normalize: str | None = None,
    seed: int = 0,
    tolerance: float | None = None,
    float_model: ModelSource | None = None,
    signature: str | None = None,
    samples: Samples = None,
    guess: bool = False,
    max_growth: float = MAX_GROWTH,
    static: bool = False,
    targets: str | Iterable[str] = (),
    **target: Unpack[TargetOptions],
) -> Fixed:
    """Repair the errors and warnings that `explain` finds under the same options, or those with the codes in `only`.

    The result goes to `output` only if something was repaired and passed verification. `targets` are further ones that
    the same file must meet, named as for `check`. `guess` allows a resize for which no truth exists, and `max_growth`
    is how many times larger the file or its arithmetic may get. With `static`, faults are sought only in the file and
    the tables, and no real runtime is started. Repairs are verified all the same.
    """
    if unknown := set(only) - codes().keys():
        raise UsageError(f"There is no finding code {min(unknown)!r}. `reflite explain` prints each in brackets.")
    original, sources = load(model), listed(samples)[0]
    refuse_to_overwrite(
        output, original.path, *paths_in([model, float_model, inputs, sources, None if type(log) is str else log])
    )
    refuse_to_overwrite(output, *weight_paths(model, original))
    feeds = feeds_for(original, inputs, shapes, normalize, signature=signature, samples=sources or None)
    devices = _targets(Target.of(**target), [targets] if isinstance(targets, str) else targets)
    source = None if float_model is None else load(float_model)
    asked = Case(feeds[0], devices[0], parsed_log(log), seed, static=True, tolerance=tolerance, float_model=source)
    with sharing_programs():
        first = State.of(original, asked, feeds, devices)
        work = Work(first, only, guess, max_growth)
        work.repair(static)
    rejected = tuple(work.rejected.values())
    if not work.applied:
        state, coverage = work.state, work.state.tally.coverage(original)
        pairs = zip(state.cases, state.standings, strict=True)
        still_fails = any(standing.result != "right" and case.target != Target() for case, standing in pairs)
        return Fixed(None, (), rejected, state.faults, None, coverage, None, stays(state), still_fails)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        repaired = without_numbered_metadata(without_unused_subgraphs(work.state.model))
        save(repaired, draft := Path(scratch) / "repaired.tflite")
        written = repaired if static else load(draft)  # a real runtime gets the very bytes that go to the user
        official = on_targets(first, work.state, written, real=not static)
        for name in numbered_metadata(original):
            official = replace(official, remarks=(*official.remarks, f"its {name} metadata was dropped as outdated"))
        if needs_its_plan(original):
            official = refused("its NPU code has the file's memory plan built in. Repair the model before Vela")
        if not official.passed:
            undone = (replace(attempt, verification=official) for attempt in work.applied)
            return Fixed(None, (), (*undone, *rejected), first.faults, official)
        if output is not None:
            with draft.open("rb") as content, atomic_write(output) as file:
                shutil.copyfileobj(content, file)
        changes = compared(first, work.state, draft.stat().st_size)
    coverage = _coverage(work.state.model, [*(attempt.verification for attempt in work.applied), official])
    return Fixed(
        repaired, tuple(work.applied), rejected, work.state.faults, official, coverage, changes, stays(work.state)
    )


def _targets(by_options: Target, names: Iterable[str]) -> list[Target]:
    named = [target for name in names for target in targets_named(name).values()]
    return list(dict.fromkeys(named if named and by_options == Target() else [by_options, *named]))


def _coverage(model: Model, verifications: Sequence[Verification]) -> Coverage:
    """What ran of the finished model, and all that any step left out."""
    tallies = [verification.tally for verification in verifications]
    targets, gaps = [name for t in tallies for name in t.targets], [gap for t in tallies for gap in t.not_examined]
    last: Tally = replace(tallies[-2], targets=targets, not_examined=gaps)
    return last.coverage(model)

"""Deciding whether a model fails, and in which way."""

import os
import re
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from reflite.assessment.assess import assess
from reflite.assessment.budget import STATIC, Budget
from reflite.backends.process.tool import run_command, split_command
from reflite.backends.protocol import Backend, Run
from reflite.backends.recorded import Recording
from reflite.backends.stored import as_stored
from reflite.compare.diff import diff
from reflite.errors import UsageError
from reflite.inputs.npz import save_arrays
from reflite.issues.finding import flattened
from reflite.issues.rules import require_code
from reflite.kernels.dtypes import Array
from reflite.model.format.write import save
from reflite.model.graph import Model
from reflite.policy.nodes import Tolerance
from reflite.reduction.candidate import Candidate
from reflite.targets.target import Target

_VARYING = re.compile(r"0x[0-9a-fA-F]+|-?\d[\d.]*(?:e[-+]?\d+)?")


@dataclass(frozen=True)
class Symptom:
    way: object
    """Two failures are the same if this is, and they are at the same node."""
    text: str = field(compare=False)
    node: int | None = None
    """Numbered as in the user's model."""


class Criterion:
    has_fixed_answers = False
    """It holds tensors of the user's model, so it cannot judge other inputs or another subgraph."""

    def __call__(self, candidate: Candidate) -> Symptom | None:
        raise NotImplementedError

    def value_of(self, tensor: int) -> Array | None:
        """What a cut must be fed for a tensor of the user's model, if not what reflite computes."""
        return None


class DiffCriterion(Criterion):
    def __init__(
        self, whole: Candidate, base: Backend, other: Backend, tolerance: float | None, steps: float | None
    ) -> None:
        self.base, self.other = base, other
        self.allowed = 0.0
        """The error that the diverging node may have."""
        other = other.adapted(whole.model, whole.inputs, Tolerance("exact", tolerance, steps))
        self.has_fixed_answers = not other.runs_any_model
        self._whole = whole
        self._tolerances: dict[str, Any] = {"tolerance": tolerance, "steps": steps}
        self._recorded = other.run(whole.model, whole.inputs, keep_all=True).tensors if self.has_fixed_answers else {}

    def __call__(self, candidate: Candidate) -> Symptom | None:
        other = self.other if candidate is self._whole else self._other_for(candidate)
        result = diff(candidate.model, candidate.feed, base=self.base, against=other, **self._tolerances)
        if (first := result.first_divergence) is None:
            return None
        row = next((row for row in result.nodes if (row.subgraph, row.index) == (first.subgraph, first.node)), None)
        if row and row.own and candidate is self._whole:
            self.allowed = row.allowed
            if self.has_fixed_answers:  # a recording is held to the tolerance that its source was
                self._tolerances["steps" if row.own.in_steps else "tolerance"] = row.allowed
        node = first.callers[0][1] if first.callers else first.node
        return Symptom((first.kind, first.side), first.message, None if node is None else candidate.nodes[node])

    def value_of(self, tensor: int) -> Array | None:
        recorded = self._recorded.get(tensor)
        return None if recorded is None else as_stored(recorded, self._whole.model.main, tensor)

    def expected(self, candidate: Candidate) -> Run:
        """The outputs of the side that the official runtime does not stand for."""
        is_suspect = not self.base.is_real and self.base.target != Target()
        right = self._other_for(candidate) if self.has_fixed_answers or is_suspect else self.base
        return right.run(candidate.model, candidate.inputs)

    def _other_for(self, candidate: Candidate) -> Backend:
        if not self.has_fixed_answers:
            return self.other
        made = ((index, candidate.tensors[index]) for index in candidate.model.main.producers)
        return Recording(self.other.name, {new: self._recorded[old] for new, old in made if old in self._recorded})


class FindingCriterion(Criterion):
    def __init__(self, code: str, target: Target) -> None:
        require_code(code)
        self._code, self._target = code, target
        self._static: bool | None = None

    def __call__(self, candidate: Candidate) -> Symptom | None:
        """The first candidate is the whole model. If the file alone shows the finding there, nothing is ever run."""
        if self._static is None:
            self._static = self._found(candidate, static=True) is not None
        return self._found(candidate, self._static)

    def _found(self, candidate: Candidate, static: bool) -> Symptom | None:
        budget, codes = STATIC if static else Budget(), frozenset([self._code])
        assessment = assess(candidate.model, self._target, [candidate.feed], budget=budget, also=codes)
        for finding in flattened(assessment.findings):
            if finding.is_among(codes):
                node = None if finding.node is None or finding.subgraph else candidate.nodes[finding.node]
                return Symptom(finding.severity, f"{finding.severity}[{finding.code}]: {finding.title}.", node)
        return None


class FunctionCriterion(Criterion):
    def __init__(self, fails: Callable[[Model, list[Array]], object]) -> None:
        self._fails = fails

    def __call__(self, candidate: Candidate) -> Symptom | None:
        return Symptom(True, "The given test holds.") if self._fails(candidate.model, list(candidate.inputs)) else None


class CommandCriterion(Criterion):
    """The same way is the same exit status and the same last line of errors, apart from numbers; or else a match."""

    def __init__(self, command: str | Sequence[str], match: str | None, timeout: float) -> None:
        try:
            words = split_command(command)
            self._match = None if match is None else re.compile(match)
        except (ValueError, re.error) as error:
            raise UsageError(f"Cannot read the command or its --match: {error}. Check its quotes.") from None
        if not words:
            raise UsageError("The command is empty. Give one such as 'python check.py {model} {inputs}'.")
        self._words = words if any("{model}" in word for word in words) else [*words, "{model}"]
        self._timeout = timeout

    def __call__(self, candidate: Candidate) -> Symptom | None:
        with tempfile.TemporaryDirectory(prefix="reflite-") as folder:
            model, inputs = Path(folder, "model.tflite"), Path(folder, "model.npz")
            save(candidate.model, model)
            save_arrays(inputs, candidate.inputs)
            words = [word.replace("{model}", str(model)).replace("{inputs}", str(inputs)) for word in self._words]
            done = run_command(words, self._timeout)
        status, errors = done.status, done.errors
        if self._match:
            found = self._match.search(done.printed)
            return None if found is None else Symptom(status, f"The command prints {found[0]!r}.")
        if status == 0:
            return None
        last_line = "".join(errors.replace(folder + os.sep, "").strip().splitlines()[-1:])
        outcome = f"does not end in {self._timeout:g} s" if status is None else f"ends with status {status}"
        symptom = Symptom((status, _VARYING.sub("#", last_line)), f"The command {outcome}.")
        return replace(symptom, text=f"{symptom.text} {last_line}".strip())

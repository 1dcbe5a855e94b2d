"""The files of a bug report: a model, its inputs, and a script that needs only the official runtime."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from importlib.resources import files
from pathlib import Path
from pprint import pformat

from reflite.backends.process.official import KERNEL_SETS
from reflite.backends.stored import as_stored
from reflite.errors import UsageError
from reflite.files import PathLike, refuse_to_overwrite, write_text
from reflite.inputs.npz import save_arrays
from reflite.model.format.write import save
from reflite.reduction.candidate import Candidate
from reflite.reduction.criteria import Criterion, DiffCriterion
from reflite.targets.target import Target

_SETTINGS = "SETTINGS: dict[str, Any] = {}"


@dataclass(frozen=True)
class Destination:
    model: Path
    inputs: Path
    script: Path
    expected: Path

    @classmethod
    def at(cls, output: PathLike, overwrite: bool, *sources: object) -> "Destination":
        """Checked before the work starts. Whatever the paths among `sources` name is never replaced."""
        model = Path(output)
        if model.suffix.lower() in (".npz", ".py") or model.is_dir() or not model.parent.is_dir():
            raise UsageError(f"Cannot write a model as {model}. Name a .tflite file in a folder that exists.")
        paths = (model, *(model.with_suffix(suffix) for suffix in (".npz", ".py", ".expected.npz")))
        for path in paths:
            refuse_to_overwrite(path, *_paths_in(sources))
            if path.exists() and path.stat().st_size and not overwrite:
                raise UsageError(f"{path} exists already. Name another output, or give --overwrite to replace it.")
        return cls(*paths)

    def write(self, candidate: Candidate, symptom: str, criterion: Criterion, target: Target) -> tuple[Path, ...]:
        graph = candidate.model.main
        settings = {"model": self.model.name, "inputs": self.inputs.name, "symptom": symptom, "expected": None}
        runtime = _settings_for(replace(target, kernels="builtin"))
        written = [self.model, self.inputs, self.script]
        save(candidate.model, self.model)
        save_arrays(self.inputs, candidate.inputs)
        if isinstance(criterion, DiffCriterion):
            runtime = _settings_for(_suspect_of(criterion)) | {"tolerance": criterion.allowed}
            tensors = criterion.expected(candidate).tensors
            if graph.outputs and all(index in tensors for index in graph.outputs):
                save_arrays(self.expected, [as_stored(tensors[index], graph, index) for index in graph.outputs])
                settings["expected"] = self.expected.name
                written.append(self.expected)
        runtime |= {"outputs": len(graph.outputs)} if runtime["micro"] else {}
        source = files("reflite.reduction").joinpath("standalone.py").read_text("utf-8")
        write_text(self.script, source.replace(_SETTINGS, f"SETTINGS = {pformat(settings | runtime, width=100)}"))
        return tuple(written)


def _settings_for(target: Target) -> dict[str, object]:
    needs = [target.release.requirement] if target.release else []
    needs += ["the classic GPU delegate: give its library as an argument"] if target.delegate == "gpu" else []
    needs += ["tflite-micro"] if target.micro else []
    needs += (
        [f"{target.stack.label}: this script runs only the Interpreter of its own computer"] if target.stack else []
    )
    gpu = (target.precision or "fp32") if target.delegate == "litert-gpu" else None
    return {"resolver": KERNEL_SETS[target.kernels], "needs": needs, "gpu": gpu, "micro": target.micro}


def _suspect_of(criterion: DiffCriterion) -> Target:
    """The real runtime on which the divergence should show."""
    for side in (criterion.base, criterion.other):
        if side.target and not side.is_real and side.target != Target():
            return replace(side.target, kernels="builtin")
    return (criterion.other.is_real and criterion.other.target) or Target(kernels="reference")


def _paths_in(given: object) -> Iterator[PathLike]:
    if isinstance(given, str | os.PathLike):
        yield given
    elif isinstance(given, list | tuple | Mapping):
        for each in given.values() if isinstance(given, Mapping) else given:
            yield from _paths_in(each)

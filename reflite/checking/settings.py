"""What `check` reads from reflite.toml, or from [tool.reflite] in pyproject.toml."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from reflite.errors import UsageError, suggestion
from reflite.files import PathLike, decode_text
from reflite.inputs.samples import Samples
from reflite.issues.rules import require_code

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FORMAT = 1
_KINDS = {"targets": list, "accept": list, "samples": str, "float_model": str, "normalize": str, "tolerance": float}
_WORDS = {
    list: 'a list of texts, such as ["a", "b"]',
    str: "a text in quotes",
    float: "a number from 0 on, such as 0.02",
}


@dataclass(frozen=True)
class Settings:
    """For one model."""

    targets: tuple[str, ...] = ()
    accept: tuple[str, ...] = ()
    """Findings that do not fail the check: CODE, or CODE@TARGET."""
    samples: Samples = None
    normalize: str | None = None
    tolerance: float | None = None
    float_model: str | None = None


@dataclass(frozen=True)
class SettingsFile:
    path: Path | None = None
    shared: Mapping[str, Any] = field(default_factory=dict)
    by_pattern: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    def of(self, model: str, given: Mapping[str, Any]) -> Settings:
        """What is given beats a model's own table, which beats the shared one. Accepted findings add up."""
        names, settings = self._names_of(model), Settings()
        own = [table for pattern, table in self.by_pattern.items() if any(_matches(name, pattern) for name in names)]
        for table in (self.shared, *own, given):
            settings = replace(settings, **{**table, "accept": (*settings.accept, *table.get("accept", ()))})
        for entry in settings.accept:
            require_code(entry.partition("@")[0])
        return settings

    def unmatched(self, models: Sequence[str]) -> list[str]:
        names = [name for model in models for name in self._names_of(model)]
        return [pattern for pattern in self.by_pattern if not any(_matches(name, pattern) for name in names)]

    def _names_of(self, model: str) -> list[str]:
        """As it was given, and as seen from this file, so that a pattern holds in whatever folder `check` is run."""
        home, place = (self.path or Path("reflite.toml")).resolve().parent, Path(model).resolve()
        return [Path(model).as_posix(), *([place.relative_to(home).as_posix()] if place.is_relative_to(home) else [])]


def _matches(name: str, pattern: str) -> bool:
    return any(fnmatchcase(name, start + pattern.removeprefix("./")) for start in ("", "*/", "*::"))


def read_settings(path: PathLike | None = None) -> SettingsFile:
    """The named file, or the nearest in this folder or above it."""
    if path is not None:
        if (table := _table(Path(path))) is None:
            raise UsageError(f"{path} has no [tool.reflite] table. Add one, or name another file.")
        return _parsed(Path(path), table)
    for folder in (Path.cwd(), *Path.cwd().parents):
        for file in (folder / "reflite.toml", folder / "pyproject.toml"):
            if file.is_file() and (table := _table(file)) is not None:
                return _parsed(file, table)
    return SettingsFile()


def _table(path: Path) -> Any:
    try:
        document = tomllib.loads(decode_text(path.read_bytes()))
    except OSError as error:
        raise UsageError(f"Cannot read the settings {path}: {error.strerror}. Check the path.") from None
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}. Correct that line.") from None
    tool = document.get("tool")
    nested = tool.get("reflite") if isinstance(tool, dict) else None
    return nested if nested is not None or path.name == "pyproject.toml" else document


def _parsed(path: Path, table: Any) -> SettingsFile:
    shared = dict(_as_table(path, "[tool.reflite]", table))
    if (version := shared.pop("format", FORMAT)) != FORMAT:
        raise UsageError(f"{path} has format {version!r}, and this reflite reads format {FORMAT}. Update reflite.")
    models = _as_table(path, "models", shared.pop("models", {}))
    own = {pattern: _checked(path, _as_table(path, f"models.{pattern}", each)) for pattern, each in models.items()}
    return SettingsFile(path, _checked(path, shared), own)


def _as_table(path: Path, name: str, value: Any) -> Mapping[str, Any]:
    if not isinstance(value, dict):
        raise UsageError(f'In {path}, {name} is {value!r}. Make it a table, such as [models."*.tflite"].')
    return value


def _checked(path: Path, table: Mapping[str, Any]) -> dict[str, Any]:
    checked = {}
    for key, value in table.items():
        if key not in _KINDS:
            hint = suggestion(key, _KINDS) or f" The settings are {', '.join(_KINDS)} and models."
            raise UsageError(f"{path} has no setting {key!r}.{hint}")
        if not _fits(value, _KINDS[key]):
            raise UsageError(f"In {path}, {key} is {value!r}. Make it {_WORDS[_KINDS[key]]}.")
        checked[key] = (
            tuple(value)
            if isinstance(value, list)
            else str(path.parent / value)
            if key in ("samples", "float_model")
            else value
        )
    return checked


def _fits(value: Any, kind: type) -> bool:
    if kind is float:
        return type(value) in (int, float) and 0 <= value < float("inf")
    return isinstance(value, kind) and (not isinstance(value, list) or all(isinstance(item, str) for item in value))

"""Where the result goes: into a bare file, or into a copy of the bundle that the model came from."""

import os
from dataclasses import dataclass
from pathlib import Path

from reflite.errors import UsageError
from reflite.files import PathLike, atomic_write
from reflite.model.format.containers import is_zip, write_with_model_replaced
from reflite.model.format.read import ModelSource, map_file, split_member

_BUNDLES = (".task", ".zip")
_SEALED = {
    **dict.fromkeys((".apk", ".aab", ".ipa", ".xapk"), "an app is signed, and must be built again"),
    **dict.fromkeys((".c", ".cc", ".cpp", ".h", ".hpp"), "reflite writes no source code (`xxd -i` does)"),
    ".litertlm": "reflite does not write that format",
}


@dataclass(frozen=True)
class Output:
    path: Path
    source: Path | None
    """The user's file, whose permissions it gets."""
    member: str | None

    @classmethod
    def of(cls, path: PathLike, model: ModelSource, loaded_from: str | None) -> "Output":
        """A name that promises what cannot be written is refused here, before any work."""
        named = model if isinstance(model, str | os.PathLike) else loaded_from
        source, member = split_member(named) if named else (None, None)
        output = cls(Path(path), source, member)
        remedy = f"Write the model alone, with --output {output.path.with_suffix('.tflite')}."
        if reason := _SEALED.get(output.path.suffix.lower()):
            raise UsageError(f"Cannot write {path}: {reason}. {remedy}")
        if output.is_bundle and not (source and source.is_file() and is_zip(map_file(source))):
            raise UsageError(f"{path} is the name of a bundle, and the model did not come from one. {remedy}")
        return output

    @property
    def is_bundle(self) -> bool:
        return self.path.suffix.lower() in _BUNDLES

    def write(self, content: bytes | memoryview) -> None:
        with atomic_write(self.path, like=self.source) as file:
            if self.source and self.is_bundle:
                write_with_model_replaced(file, map_file(self.source), str(self.source), self.member, content)
            else:
                file.write(content)

"""Runs a script unchanged, and writes down its calls to an official `Interpreter`: recorder FOLDER SCRIPT [ARGS].

It imports nothing that the script could notice. NumPy is loaded only once the script has loaded it.
"""

import builtins
import functools
import importlib.util
import json
import os
import runpy
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec
from itertools import count
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

MODULES = ("ai_edge_litert.interpreter", "tflite_runtime.interpreter", "tensorflow.lite.python.interpreter")
EVENTS = "events.jsonl"
CALLS_KEPT = 8
"""For each interpreter, the inputs of so many invokes are saved."""
MOST_EVENTS = 5_000
_MOST_FRAMES = 3
_MOST_BYTES_COPIED = 1 << 27
_INTERRUPTED = 130


class Recorder:
    def __init__(self, folder: Path) -> None:
        self._folder, self._process = folder, os.getpid()
        self._numbers, self._events = count(), count()

    def hook(self, module: ModuleType) -> None:
        interpreter = module.Interpreter
        self._get_tensor = interpreter.get_tensor
        self._wrap(interpreter, "__init__", self._opened, afterwards=True)
        self._wrap(interpreter, "invoke", self._invoking)
        for name in ("set_tensor", "get_tensor", "tensor"):
            self._wrap(interpreter, name, functools.partial(self._touched, name))
        if runner := getattr(module, "SignatureRunner", None):
            self._wrap(runner, "__call__", self._running_signature)

    def _wrap(self, owner: type, name: str, note: Callable[..., None], afterwards: bool = False) -> None:
        original = getattr(owner, name)

        def noted(*arguments: Any, **keywords: Any) -> None:
            with suppress(Exception):  # a call that cannot be noted must still behave as it does unwatched
                if os.getpid() == self._process:
                    note(*arguments, **keywords)

        @functools.wraps(original)
        def wrapper(*arguments: Any, **keywords: Any) -> Any:
            if not afterwards:
                noted(*arguments, **keywords)
            try:
                return original(*arguments, **keywords)
            except BaseException as error:
                error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # without this frame
                raise
            finally:
                if afterwards:
                    noted(*arguments, **keywords)

        setattr(owner, name, wrapper)

    def _write(self, interpreter: Any, call: str, **fields: Any) -> None:
        if (number := next(self._events)) <= MOST_EVENTS:
            lines = [(frame.f_code.co_filename, frame.f_lineno) for frame in _own_frames()][:_MOST_FRAMES]
            event = {"model": interpreter._watched["number"], "call": call, "lines": lines, **fields}
            with (self._folder / EVENTS).open("a", encoding="utf-8") as file:
                file.write(json.dumps(event | {"is_last": number == MOST_EVENTS}) + "\n")

    def _opened(
        self, interpreter: Any, model_path: Any = None, model_content: Any = None, *_: Any, **rest: Any
    ) -> None:
        interpreter._watched = {"number": next(self._numbers), "calls": 0}
        path = Path(model_path).resolve() if model_path else self._folder / f"{hash(model_content)}.tflite"
        if not model_path and not path.exists():
            path.write_bytes(model_content)
        keeps_all = bool(rest.get("experimental_preserve_all_tensors"))
        copy = self._copy_of(path) if model_path else None
        self._write(interpreter, "open", path=str(path), copy=copy, keeps_all=keeps_all)

    def _copy_of(self, path: Path) -> str | None:
        """A script that converts models may delete this one, or write the next over it."""
        if not path.is_file() or (state := path.stat()).st_size > _MOST_BYTES_COPIED:
            return None
        copy = self._folder / f"{hash((path, state.st_mtime_ns, state.st_size))}.tflite"
        if not copy.exists():
            copy.write_bytes(path.read_bytes())
        return str(copy)

    def _touched(self, call: str, interpreter: Any, tensor_index: int, *rest: Any, **keywords: Any) -> None:
        subgraph = keywords.get("subgraph_index", rest[0] if rest and call == "get_tensor" else 0)
        if not subgraph:
            self._write(interpreter, call, tensor=int(tensor_index))

    def _invoking(self, interpreter: Any) -> None:
        def inputs() -> dict[str, Any]:
            return {str(d["index"]): self._get_tensor(interpreter, d["index"]) for d in interpreter.get_input_details()}

        self._write(interpreter, "invoke", **self._saved(interpreter, inputs))

    def _running_signature(self, runner: Any, /, **inputs: Any) -> None:
        def by_index() -> dict[str, Any]:
            return {str(runner._inputs[name]): value for name, value in inputs.items()}

        interpreter = runner._interpreter
        self._write(interpreter, "signature", key=runner._signature_key, **self._saved(interpreter, by_index))

    def _saved(self, interpreter: Any, read: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        import numpy as np

        interpreter._watched["calls"] += 1
        if interpreter._watched["calls"] > CALLS_KEPT:
            return {}
        arrays = {name: value for name, value in read().items() if value.dtype.kind in "biuf"}
        np.savez(file := self._folder / f"{next(self._numbers)}.npz", **arrays)
        # Zeros may be a warm-up, or all that a cast has left of the data that the script holds.
        zeros = {name: value.size for name, value in arrays.items() if not value.any()}
        held = [value for frame in _own_frames() for value in frame.f_locals.values()] if zeros else []
        sizes = {each.size for each in held if type(each) is np.ndarray and each.dtype.kind in "uf" and each.any()}
        return {"inputs": str(file), "has_data_for": [int(name) for name, size in zeros.items() if size in sizes]}


def _is_ours(filename: str) -> bool:
    return filename in (__file__, runpy.__file__) or filename.startswith("<")


def _own_frames() -> Iterator[FrameType]:
    """The script's, the innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if not _is_ours(name := frame.f_code.co_filename) and "-packages" not in name:
            yield frame
        frame = frame.f_back


class _Finder:
    """Hooks an official package at the moment at which the script imports it."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._pending = recorder, set(MODULES)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._pending:
            return None
        self._pending.remove(name)
        spec = importlib.util.find_spec(name)
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_hook(module: ModuleType) -> None:
                load(module)
                self._recorder.hook(module)

            vars(spec.loader)["exec_module"] = load_and_hook
        return spec


def main() -> None:
    folder, script = Path(sys.argv[1]), Path(sys.argv[2])
    sys.argv = sys.argv[2:]
    sys.path.insert(0, str(script.resolve().parent))
    sys.meta_path.insert(0, _Finder(Recorder(folder)))
    module = ModuleType("__main__")
    module.__file__ = str(script.absolute())
    vars(module).update(__builtins__=builtins, __annotations__={}, __cached__=None)
    sys.modules["__main__"] = module
    try:
        exec(compile(script.read_bytes(), module.__file__, "exec", dont_inherit=True), vars(module))
    except (Exception, KeyboardInterrupt) as error:
        import traceback

        trace = error.__traceback__ and error.__traceback__.tb_next
        (folder / "error.txt").write_text("".join(traceback.format_exception(type(error), error, trace)), "utf-8")
        sys.excepthook(type(error), error.with_traceback(trace), trace)
        sys.exit(_INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1)


if __name__ == "__main__":
    main()

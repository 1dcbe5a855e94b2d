"""The program that runs the official interpreter in a child process, and the messages that it exchanges.

It also runs inside old releases' environments, so it imports nothing of reflite and keeps to Python 3.8.
"""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import struct
import sys
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from typing import IO, TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    Array = np.ndarray[Any, Any]
    Message = tuple[dict[str, Any], list[Array]]

_LENGTH = struct.Struct("<Q")
_MOST_BYTES_IN_MEMORY = 1 << 22
_MOST_TIMED_CALLS, _SECONDS_OF_TIMING = 50, 0.3
OUT_OF_MEMORY = 112
"""The exit status after a MemoryError."""
_remembered: list[Any] = []
"""The interpreter whose state the next call goes on with."""


def send(pipe: IO[bytes], fields: dict[str, Any], arrays: Sequence[Array]) -> None:
    """JSON, then the arrays' raw bytes. Nothing is pickled."""
    layouts = [
        {"shape": a.shape, "texts": [bytes(text).hex() for text in a.flat]}
        if a.dtype.kind in "OS"
        else {"shape": a.shape, "dtype": a.dtype.name}
        for a in arrays
    ]
    header = json.dumps([fields, layouts]).encode()
    pipe.write(_LENGTH.pack(len(header)) + header)
    for array in arrays:
        if array.dtype.kind not in "OS" and array.size:
            pipe.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    pipe.flush()


def receive(pipe: IO[bytes], spill: IO[bytes] | None = None) -> Message:
    """Large arrays go to the file `spill`, if there is one, and come back mapped. EOFError if the other side died."""
    fields, layouts = json.loads(_exactly(pipe, _LENGTH.unpack(_exactly(pipe, _LENGTH.size))[0]))
    arrays = []
    for layout in layouts:
        if "texts" in layout:
            array = np.array([bytes.fromhex(text) for text in layout["texts"]], object)
        else:
            dtype = _dtype(layout["dtype"])
            size = int(np.prod(layout["shape"], dtype=np.int64)) * dtype.itemsize
            array = np.frombuffer(_exactly(pipe, size), dtype)
            if spill is not None and size > _MOST_BYTES_IN_MEMORY:
                start = spill.seek(0, os.SEEK_END)
                spill.write(array.view(np.uint8).data)
                spill.flush()
                array = np.asarray(np.memmap(spill, dtype, "r", start, array.shape))
        arrays.append(array.reshape(layout["shape"]))
    return fields, arrays


def _dtype(name: str) -> np.dtype[Any]:
    return np.dtype(
        name if hasattr(np, name + "_") or hasattr(np, name) else getattr(importlib.import_module("ml_dtypes"), name)
    )


def _exactly(pipe: IO[bytes], size: int) -> bytes:
    data = pipe.read(size)
    if len(data) < size:
        raise EOFError
    return data


def serve(answer: Callable[[dict[str, Any], list[Array]], Message]) -> None:
    """Answer requests until the parent closes the pipe."""
    threading.Thread(target=_follow_parent, args=(os.getppid(),), daemon=True).start()
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # runtimes print to standard output too
    with contextlib.suppress(EOFError, KeyboardInterrupt, BrokenPipeError):
        try:
            while True:
                send(replies, *answer(*receive(sys.stdin.buffer)))
        except MemoryError:
            os._exit(OUT_OF_MEMORY)


def _follow_parent(parent: int) -> None:
    """A model may loop for ever, and then the closed pipe is never seen."""
    if sys.platform == "win32":  # there the parent's number never changes
        import _winapi

        _winapi.WaitForSingleObject(_winapi.OpenProcess(_winapi.SYNCHRONIZE, False, parent), _winapi.INFINITE)
    else:
        while os.getppid() == parent:
            time.sleep(0.5)
    os._exit(1)


def interpret(request: dict[str, Any], arrays: list[Array]) -> Message:
    """The first array is the model, and the others are its inputs. Without a model, only the runtime is loaded."""
    runtime = importlib.import_module(request["module"])
    if not arrays:
        try:
            _delegates(runtime, request)
        except (AttributeError, OSError, ValueError) as error:
            return {"error": f"{error}."}, []
        return {}, []
    content, *inputs = arrays
    reply: dict[str, Any] = {"error": None, "shapes": [], "tensors": []}
    values, interpreter = [], None
    resident = _memory("VmRSS") if request.get("timed") and sys.platform == "linux" else None
    try:
        is_new = not _remembered
        interpreter = _interpreter(runtime, request, content) if is_new else _remembered[0]
        _remembered[:] = [interpreter] if request["remember"] else []
        details = interpreter.get_input_details()
        resized = [(d["index"], shape) for d, shape in zip(details, request["shapes"]) if list(d["shape"]) != shape]  # noqa: B905
        for index, shape in resized:
            interpreter.resize_tensor_input(index, shape)
        if is_new or resized:  # allocating resets the variables
            interpreter.allocate_tensors()
        if "delegate" in request and not request["invoke"]:
            kernels = [op for op in interpreter._get_ops_details() if op["op_name"] == "DELEGATE"]
            reply["partitions"] = [[list(map(int, op[side])) for side in ("inputs", "outputs")] for op in kernels]
        if request["invoke"]:
            for position, value in enumerate(inputs):
                interpreter.set_tensor(details[position]["index"], _settable(value))
            start = time.process_time()
            interpreter.invoke()
            reply["seconds"] = time.process_time() - start
            if request.get("timed"):
                reply["cost"] = _best_time(interpreter), resident and _memory("VmHWM") - resident
            for index in request["tensors"]:
                if (result := _read(interpreter, index)) is not None:
                    values.append(result)
                    reply["tensors"].append(index)
    except (RuntimeError, ValueError) as error:
        reply["error"] = f"{type(error).__name__}: {error}"
    wants_shapes = request["keep_all"] or not request["invoke"] or reply["error"]
    if interpreter is not None and wants_shapes and request["can_list_tensors"]:
        with contextlib.suppress(RuntimeError, ValueError):
            reply["shapes"] = [(d["index"], d["shape"].tolist()) for d in interpreter.get_tensor_details()]
    return reply, values


def _best_time(interpreter: Any) -> float:
    times: list[float] = []
    while len(times) < _MOST_TIMED_CALLS and sum(times) < _SECONDS_OF_TIMING:
        start = time.perf_counter()
        interpreter.invoke()
        times.append(time.perf_counter() - start)
    return min(times)


def _memory(field: str) -> int:
    """In bytes. `getrusage` would count the parent's peak too."""
    with open("/proc/self/status") as status:  # noqa: PTH123
        return next(int(line.split()[1]) << 10 for line in status if line.startswith(field))


def _interpreter(runtime: Any, request: dict[str, Any], content: Array) -> Any:
    return runtime.Interpreter(
        model_path=request["path"],
        model_content=content.tobytes() or None,
        experimental_op_resolver_type=runtime.OpResolverType[request["resolver"]],
        experimental_preserve_all_tensors=request["keep_all"],
        experimental_delegates=_delegates(runtime, request),
    )


def _delegates(runtime: Any, request: dict[str, Any]) -> list[Any]:
    return [runtime.load_delegate(*request["delegate"])] if "delegate" in request else []


def _settable(value: Any) -> Any:
    """Of a scalar object the runtime would read the pointer. `astype` would make an empty text one NUL long."""
    if value.dtype != object or value.ndim:
        return value
    return np.ndarray((), f"S{len(value.item())}", value.item() or None)


def _read(interpreter: Any, index: int) -> Array | None:
    try:
        return np.asarray(interpreter.get_tensor(index))
    except ValueError:  # it has no memory: it is empty, or a delegate kept it to itself
        detail = next((d for d in interpreter.get_tensor_details() if d["index"] == index), None)
        return np.zeros(detail["shape"], detail["dtype"]) if detail and 0 in detail["shape"] else None


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    serve(interpret)

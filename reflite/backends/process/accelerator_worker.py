"""The program that runs LiteRT's CompiledModel in a child process."""

import ctypes
import os
from functools import cache
from typing import Any

import numpy as np

from reflite.backends.process import worker
from reflite.kernels.dtypes import Array, DType

_BINDING_TYPES = ("float32", "float16", "int32", "int8", "uint8", "bool")
_EXCLUDED = "LITERT_GPU_DEBUG_EXCLUDE_NODES"
_remembered: dict[str, Any] = {}
"""The compiled model whose state the next call goes on with, if that has the same sizes."""


@cache
def _environment(loader: str | None) -> Any:
    if loader:
        ctypes.CDLL(loader)  # once it is in the process, the accelerator finds it by name
    from ai_edge_litert.environment import Environment

    return Environment.create()


def answer(request: dict[str, Any], arrays: list[Array]) -> tuple[dict[str, Any], list[Array]]:
    """The first array is the model, and the others are its inputs. Without a model, only the runtime is loaded."""
    if not arrays:
        _environment(request["loader"])
        return {}, []
    try:
        return {"error": None}, _run(request, arrays[0].tobytes(), arrays[1:])
    except (OSError, RuntimeError, ValueError) as error:
        return {"error": f"{type(error).__name__}: {error}"}, []


def _compiled(request: dict[str, Any], content: bytes) -> Any:
    environment = _environment(request["loader"])
    from ai_edge_litert.compiled_model import CompiledModel
    from ai_edge_litert.hardware_accelerator import HardwareAccelerator
    from ai_edge_litert.options import GpuOptions, Options

    if not request["gpu"]:
        return CompiledModel.from_buffer(content, environment=environment, options=Options(HardwareAccelerator.CPU))
    # The accelerator logs each node that it is told to leave out, but only if it had chosen that node.
    os.environ.pop(_EXCLUDED, None)
    if request["excluded"]:
        os.environ[_EXCLUDED] = ",".join(map(str, range(request["excluded"])))
    capping = {"infinite_float_capping": True} if request["caps_infinity"] else {}  # older wheels lack the option
    gpu_options = GpuOptions(enforce_f32=request["float32"], **capping)
    options = Options(HardwareAccelerator.GPU | HardwareAccelerator.CPU, gpu_options=gpu_options)
    return CompiledModel.from_buffer(content, environment=environment, options=options)


def _run(request: dict[str, Any], content: bytes, inputs: list[Array]) -> list[Array]:
    sizes = str(request.get("resized"))
    compiled = _remembered.pop(sizes) if sizes in _remembered else _compiled(request, content)
    _remembered.clear()
    if request["remember"]:
        _remembered[sizes] = compiled
    if request["excluded"]:
        return []
    for position, shape in request["resized"]:
        compiled.resize_input_tensor(position, shape, strict=False)
    sources, targets = compiled.create_input_buffers(0), compiled.create_output_buffers(0)
    for buffer, value in zip(sources, inputs, strict=True):
        buffer.write(np.array(value).ravel().view(_carrier(value.dtype)))
    compiled.run_by_index(0, sources, targets)
    return [_read(buffer, dtype) for buffer, dtype in zip(targets, request["dtypes"], strict=True)]


def _read(buffer: Any, dtype: str) -> Array:
    shape, carrier = tuple(buffer.get_tensor_details()["shape"]), _carrier(np.dtype(dtype))
    count = int(np.prod(shape)) * np.dtype(dtype).itemsize // carrier.itemsize
    return np.asarray(buffer.read(count, carrier)).view(dtype).reshape(shape)


def _carrier(dtype: DType) -> DType:
    """The binding knows few types. The others travel as their bytes."""
    return dtype if dtype.name in _BINDING_TYPES else np.dtype(np.int8)


if __name__ == "__main__":
    worker.serve(answer)

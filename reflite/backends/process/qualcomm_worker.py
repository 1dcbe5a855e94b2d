"""The program that runs compiled partitions on Qualcomm's simulator, through the C interface of QNN 2.51."""

import ctypes
import sys
from ctypes import POINTER, Structure, byref, c_char, c_char_p, c_uint32, c_uint64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from reflite.backends.process.worker import serve
from reflite.kernels.dtypes import Array

# Places in the two tables of functions, and the bytes of the header before each table.
_BACKEND_CREATE, _CONTEXT_FROM_BINARY, _GRAPH_RETRIEVE, _GRAPH_EXECUTE = 1, 13, 20, 21
_SYSTEM_CONTEXT_CREATE, _BINARY_INFO = 0, 1
_BACKEND_HEADER, _SYSTEM_HEADER = 40, 32
_BINARY_INFO_VERSION = 3


class _Tensor(Structure):
    _fields_ = (("before", c_char * 104), ("data", c_void_p), ("size", c_uint32), ("after", c_char * 28))


class _Graph(Structure):
    _fields_ = (
        ("version", c_uint64),
        ("name", c_char_p),
        ("input_count", c_uint32),
        ("inputs", POINTER(_Tensor)),
        ("output_count", c_uint32),
        ("outputs", POINTER(_Tensor)),
        ("after", c_char * 40),
    )


class _BinaryInfo(Structure):
    _fields_ = (("version", c_uint32), ("before", c_char * 92), ("count", c_uint32), ("graphs", POINTER(_Graph)))


class _Interface:
    """The first provider of a library."""

    def __init__(self, library: str, entry: str, header: int) -> None:
        providers, count = POINTER(c_void_p)(), c_uint32()
        getattr(ctypes.CDLL(str(Path(sys.argv[1], library))), entry)(byref(providers), byref(count))
        self._functions = ctypes.cast(providers[0] + header, POINTER(c_void_p))

    def call(self, place: int, *arguments: Any) -> None:
        function = ctypes.CFUNCTYPE(c_uint64, *[c_void_p] * len(arguments))(self._functions[place])
        if status := function(*arguments):
            raise RuntimeError(f"QNN's function {place} gives the error {status}")


class _Simulator:
    def __init__(self, content: Array) -> None:
        self._content = content
        self._system = _Interface("libQnnSystem.so", "QnnSystemInterface_getProviders", _SYSTEM_HEADER)
        self._htp = _Interface("libQnnHtp.so", "QnnInterface_getProviders", _BACKEND_HEADER)
        self._backend = c_void_p()
        self._htp.call(_BACKEND_CREATE, None, None, byref(self._backend))
        self._context_at = cache(self._load)

    def _load(self, offset: int, size: int) -> tuple[c_void_p, dict[str, _Graph]]:
        code = self._content[offset : offset + size].ctypes.data
        reader, context, info = c_void_p(), c_void_p(), POINTER(_BinaryInfo)()
        self._system.call(_SYSTEM_CONTEXT_CREATE, byref(reader))
        self._system.call(_BINARY_INFO, reader, code, size, byref(info), byref(c_uint64()))
        if info.contents.version != _BINARY_INFO_VERSION:
            raise RuntimeError(f"the bytecode's header has version {info.contents.version}")
        self._htp.call(_CONTEXT_FROM_BINARY, self._backend, None, None, code, size, byref(context), None)
        return context, {graph.name.decode(): graph for graph in info.contents.graphs[: info.contents.count]}

    def execute(self, request: dict[str, Any], inputs: list[Array]) -> list[Array]:
        context, graphs = self._context_at(request["bytecode_offset"], request["bytecode_size"])
        graph, handle = graphs[request["name"]], c_void_p()
        outputs = [np.zeros(shape, dtype) for shape, dtype in request["outputs"]]
        tensors = [*graph.inputs[: graph.input_count], *graph.outputs[: graph.output_count]]
        for tensor, array in zip(tensors, [*inputs, *outputs], strict=True):
            tensor.data = array.ctypes.data
            tensor.size = array.nbytes
        self._htp.call(_GRAPH_RETRIEVE, context, graph.name, byref(handle))
        self._htp.call(_GRAPH_EXECUTE, handle, graph.inputs, len(inputs), graph.outputs, len(outputs), None, None)
        return outputs


_loaded: list[_Simulator] = []


def answer(request: dict[str, Any], arrays: list[Array]) -> tuple[dict[str, Any], list[Array]]:
    """The first request brings the compiled file. Each later one names a partition, and brings its inputs."""
    if not request:
        _loaded.append(_Simulator(arrays[0].copy()))
        return {}, []
    return {}, _loaded[-1].execute(request, [value.copy() for value in arrays])


if __name__ == "__main__":
    serve(answer)

"""The drop-in replacement for the official Python interpreter."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from reflite.files import PathLike
from reflite.kernels.contract import finish
from reflite.kernels.dtypes import Array
from reflite.model.build import as_array
from reflite.model.read import load
from reflite.runtime.program import Program


class Interpreter:
    def __init__(
        self,
        model_path: PathLike | None = None,
        model_content: bytes | None = None,
        experimental_preserve_all_tensors: bool = False,
        **_: Any,
    ) -> None:
        self._program = Program(load(model_path or model_content or b""))
        self._graph = self._program.model.main
        self._shapes = {i: self._graph.tensors[i].shape for i in self._graph.inputs}
        self._inputs: dict[int, Array] = {}
        self._keep = experimental_preserve_all_tensors

    def allocate_tensors(self) -> None:
        self._program.plan([self._shapes[i] for i in self._graph.inputs]).require_sound()

    def get_input_details(self) -> list[dict[str, Any]]:
        return [{"index": i, "shape": np.array(self._shapes[i])} for i in self._graph.inputs]

    def get_output_details(self) -> list[dict[str, Any]]:
        return [{"index": i} for i in self._graph.outputs]

    def resize_tensor_input(self, index: int, shape: Sequence[int]) -> None:
        self._shapes[index] = tuple(shape)

    def set_tensor(self, index: int, value: ArrayLike) -> None:
        self._inputs[index] = as_array(value).copy()

    def invoke(self) -> None:
        self._frame = self._program.start([self._inputs[i] for i in self._graph.inputs], keep=self._keep)
        finish(self._program.steps(self._frame))

    def get_tensor(self, index: int) -> Array:
        return self._frame.read(index).copy()

"""LiteRT's real CompiledModel, on the CPU or with its GPU accelerator, in a child process."""

import ctypes.util
import os
import re
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from reflite.backends.process.child import Child, ChildDied, python_module
from reflite.backends.process.official import DEFAULT_TIMEOUT, START_SECONDS, blamed_node
from reflite.backends.protocol import Backend, Failure, Run
from reflite.errors import UsageError
from reflite.extras import require_extra
from reflite.kernels.dtypes import Array
from reflite.model.build import ModelBuilder
from reflite.model.format.write import content_of
from reflite.model.graph import Model
from reflite.targets.target import Target

_LOADERS = ("libvulkan.so.1", "vulkan-1.dll", "libvulkan.1.dylib")
_INSTALL = (
    "Without a GPU, install a software driver: `micromamba create -p PREFIX -c conda-forge mesa-lavapipe "
    "libvulkan-loader`, then set REFLITE_VULKAN=PREFIX."
)
_READABLE = ("float32", "float16", "int32", "int16", "int8", "uint8", "bool")
_INVALID_SHADER = "Validation error"
_BEYOND_FLOAT16 = np.float32(1 + 2**-12)


class Choice(NamedTuple):
    delegated: tuple[int, ...]
    log: str


def vulkan_loader() -> str | None:
    """The loader under REFLITE_VULKAN, on LD_LIBRARY_PATH or in the system, in that order."""
    prefix = os.environ.get("REFLITE_VULKAN")
    folders = [Path(prefix, "lib"), Path(prefix, "Library", "bin"), Path(prefix)] if prefix else []
    folders += map(Path, filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)))
    found = (str(folder / name) for folder in folders for name in _LOADERS if (folder / name).is_file())
    return next(found, None) or ctypes.util.find_library("vulkan") or ctypes.util.find_library("vulkan-1")


def has_driver() -> bool:
    """The wheel for macOS has a Metal accelerator, which needs no Vulkan."""
    return sys.platform == "darwin" or vulkan_loader() is not None


class CompiledModel(Backend):
    """LiteRT's CompiledModel on the CPU."""

    def __init__(self, target: Target, name: str, timeout: float, environment: Mapping[str, str] | None = None) -> None:
        require_extra("ai_edge_litert", f"Running {name}")
        self.name = name
        self.target = target
        self.timeout = timeout
        self._child = Child(python_module(f"{__name__}_worker"), environment)
        self._options: dict[str, Any] = {"gpu": False, "loader": None}
        self._remembers = False

    @property
    def log(self) -> str:
        """What the accelerator printed during the latest request."""
        return self._child.log

    def run(self, model: Model, inputs: Sequence[Array], *, keep_all: bool = False) -> Run:
        """It shows only outputs. So `keep_all` runs once more with every tensor as one, which can undo fusions."""
        self.start()
        graph = model.main
        result = self._run(model, inputs, graph.outputs)
        if keep_all and not result.failure:
            readable = (index for index in graph.producers if graph.tensors[index].dtype.name in _READABLE)
            was_built = _INVALID_SHADER not in self.log
            inner = self._run(model, inputs, tuple(dict.fromkeys([*graph.outputs, *readable])))
            if was_built and _INVALID_SHADER in self.log:  # the added outputs broke it, and it gives only zeros
                return result
            result = Run({**inner.tensors, **result.tensors}, None, {**inner.shapes, **result.shapes})
        return result

    def remembering(self) -> Backend:
        assert self.target
        twin = CompiledModel(self.target, self.name, self.timeout)
        twin._remembers = True
        return twin

    def start(self) -> None:
        """Load the runtime apart from any model, so that a broken import is never taken for the model's fault."""
        if not self._child.is_running:
            try:
                self._child.ask(self._options, [], START_SECONDS)
            except ChildDied as died:
                raise UsageError(f"LiteRT's CompiledModel does not start here: {died}") from None

    def close(self) -> None:
        self._child.close()

    def _run(self, model: Model, inputs: Sequence[Array], outputs: tuple[int, ...]) -> Run:
        graph = model.main
        # Without signatures, inputs and outputs are in the graph's own order.
        if model.signatures or outputs != graph.outputs:
            model = replace(model.with_subgraph(0, replace(graph, outputs=outputs)), signatures=())
        stored = [graph.tensors[index].shape for index in graph.inputs]
        resized = [(position, x.shape) for position, x in enumerate(inputs) if x.shape != stored[position]]
        try:
            reply, values = self._ask(
                model, inputs, resized=resized, dtypes=[graph.tensors[i].dtype.name for i in outputs]
            )
        except ChildDied as died:
            return Run(failure=died.failure)
        if reply["error"]:
            errors = re.findall(r"^ERROR: (?:\[.*?\] *)?(\S.*)", self.log, re.MULTILINE)
            message = " ".join(dict.fromkeys([reply["error"].strip(), *errors]))
            return Run(failure=Failure("error", message, blamed_node(self.log)))
        tensors = dict(zip(outputs, values, strict=True))
        return Run(tensors, None, {index: value.shape for index, value in tensors.items()})

    def _ask(self, model: Model, inputs: Sequence[Array], **request: Any) -> tuple[dict[str, Any], list[Array]]:
        fields = {**self._options, "excluded": 0, "remember": self._remembers, **request}
        content = np.frombuffer(content_of(model), np.uint8)
        return self._child.ask(fields, [content, *inputs], self.timeout)


class Accelerator(CompiledModel):
    """Nodes that the accelerator does not take run on LiteRT's CPU kernels, as they would in an app."""

    def __init__(
        self,
        precision: str = "fp16",
        timeout: float = DEFAULT_TIMEOUT,
        environment: Mapping[str, str] | None = None,
        *,
        infinite_float_capping: bool = False,
    ) -> None:
        if precision not in ("fp16", "fp32"):
            raise UsageError(f"The real accelerator has no precision {precision!r}. Choose fp16 or fp32.")
        require_extra("ai_edge_litert", "Running LiteRT's GPU accelerator")
        target = Target(
            delegate="litert-gpu", precision=precision, infinite_float_capping=infinite_float_capping or None
        )
        super().__init__(target, "litert-gpu" if precision == "fp16" else "litert-gpu fp32", timeout, environment)
        self._caps_infinity = infinite_float_capping
        self.fidelity = "half" if precision == "fp16" else "reordered"
        self.precision = precision
        self._environment = environment
        self._loader = vulkan_loader()
        if not has_driver():
            raise UsageError(f"LiteRT's GPU accelerator needs a Vulkan driver, and none was found. {_INSTALL}")
        self._options = {"gpu": True, "loader": self._loader, "float32": precision == "fp32"}
        self._options["caps_infinity"] = infinite_float_capping
        self._proven = False

    def remembering(self) -> Backend:
        twin = Accelerator(self.precision, self.timeout, self._environment, infinite_float_capping=self._caps_infinity)
        twin.start()
        twin._remembers = True
        return twin

    def choice(self, model: Model) -> Choice:
        """The nodes that it takes, without building a shader."""
        self.start()
        try:
            self._ask(model, [], excluded=max(len(model.main.nodes), 1))
        except ChildDied as died:
            return Choice((), f"{self.log}\n{died}")
        return Choice(tuple(sorted({int(n) for n in re.findall(r"Excluding node (\d+)", self.log)})), self.log)

    def delegated(self, model: Model, shapes: Sequence[Sequence[int]]) -> Collection[int]:
        return self.choice(replace(model, signatures=()) if model.signatures else model).delegated

    def start(self) -> None:
        """Prove the driver apart from any model. Some drivers silently compute in float32 when asked for float16."""
        if self._proven:
            return
        b = ModelBuilder()
        model = b.build(b.op("ABS", b.input("x", [1, 1, 1, 4])))
        probe = self._run(model, [np.full((1, 1, 1, 4), _BEYOND_FLOAT16)], model.main.outputs)
        if probe.failure:
            raise UsageError(f"LiteRT's GPU accelerator does not start here: {probe.failure.message} {_INSTALL}")
        if self.precision == "fp16" and probe.tensors[model.main.outputs[0]].flat[0] != 1:
            raise UsageError(f"The Vulkan driver behind {self._loader} does not compute in float16. {_INSTALL}")
        self._proven = True

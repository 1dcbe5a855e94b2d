"""Compiling for a Snapdragon 8 Gen 3, and running the result on the simulator of its NPU.

Qualcomm's libraries come in the onnxruntime-qnn wheel, under their own licence. Nothing else of that wheel is loaded.
"""

import platform
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from reflite.backends.process.child import Child, ChildDied, python_module
from reflite.backends.process.environments import set_up, tool_folder, unpack_wheels
from reflite.backends.process.tool import ended, run_tool
from reflite.backends.protocol import Backend, Failure, Run
from reflite.errors import UsageError
from reflite.kernels.contract import Op, Prepared
from reflite.kernels.dtypes import OPAQUE, Array
from reflite.kernels.spec import Spec
from reflite.model.format.write import content_of
from reflite.model.graph import Model
from reflite.rewrites.change import pinned, with_shapes_restated
from reflite.runtime.failure import NodeError
from reflite.runtime.program import Program
from reflite.targets.stack import Compiled
from reflite.targets.target import Target

# Later LiteRT plugins need a library that this wheel lacks, and the worker knows the layouts of this QNN only.
_WHEELS = ("onnxruntime-qnn==2.7.0", "ai-edge-litert==2.2.0")
_CHIP = "SM8650"
_PATIENCE, _SPEED = 300.0, 1e6
"""Seconds, and simulated multiply-adds a second."""


def _folder() -> Path:
    return tool_folder("qualcomm-2.51")


def _libraries() -> tuple[Path, Path]:
    """Qualcomm's, and LiteRT's."""
    return _folder() / "packages" / "onnxruntime_qnn", _folder() / "packages" / "ai_edge_litert"


def _environment() -> dict[str, str]:
    return {"LD_LIBRARY_PATH": ":".join(map(str, _libraries()))}


def missing() -> str | None:
    return None if _folder().exists() else "the SDK is not installed (`reflite targets --install qualcomm` gets it)"


def install() -> None:
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise UsageError("Qualcomm's compiler and simulator run only on x86-64 Linux. Use a container of that kind.")
    with set_up(_folder()) as draft:
        unpack_wheels(draft, "--no-deps", "--python-version", "3.11", *_WHEELS)
        (draft / "packages/ai_edge_litert/tools/apply_plugin_main").chmod(0o755)


def compiled(model: Model) -> Compiled:
    litert = _libraries()[1]
    words = [str(litert / "tools" / "apply_plugin_main"), "--cmd=apply", "--model={model}", "--o={folder}/npu.tflite"]
    words += ["--soc_manufacturer=Qualcomm", f"--soc_model={_CHIP}", f"--libs={litert}/vendors/qualcomm/compiler"]
    done = run_tool([*words, "--err=--"], model, result="npu.tflite", environment=_environment())
    if done.written:
        return Compiled(model=done.written)
    errors = [each.strip() for each in re.findall(r"ERROR[ \]:]+(?:<E> |\[\S+\] )?(.+)", done.printed)]
    # It also logs an error for each node that it merely leaves on the CPU.
    fatal = [each for each in errors if not re.search("(?i)validat|has incorrect|Unsupported input/output", each)]
    return Compiled(ended(done, " ".join(list(dict.fromkeys(fatal or errors))[:2])))


class Simulator(Backend):
    """The nodes that stay on the CPU run on reflite's kernels. The NPU computes floats in float16."""

    name = "qualcomm"
    fidelity = "half"

    def __init__(self, target: Target, work: int) -> None:
        self.target = target
        self.timeout = _PATIENCE + work / _SPEED
        self._child = Child([*python_module(f"{__name__}_worker"), str(_libraries()[0])], _environment())
        self._loaded: Model | None = None

    def run(self, model: Model, inputs: Sequence[Array], *, keep_all: bool = False) -> Run:
        """An NPU shows only outputs. So `keep_all` compiles once more with every tensor as one."""
        if any(tensor.signature for tensor in model.main.tensors) or self._is_resized(model, inputs):
            model = with_shapes_restated(pinned(model, [value.shape for value in inputs]))
        result, graph = self._run(model, inputs), model.main
        if keep_all and not result.failure:
            readable = (index for index in graph.producers if graph.tensors[index].dtype not in OPAQUE)
            inner = self._run(replace(model, signatures=()).with_outputs([*graph.outputs, *readable]), inputs)
            result = Run({**inner.tensors, **result.tensors}, None, {**inner.shapes, **result.shapes})
        return result

    def close(self) -> None:
        self._child.close()

    @staticmethod
    def _is_resized(model: Model, inputs: Sequence[Array]) -> bool:
        graph = model.main
        return any(graph.tensors[index].shape != x.shape for index, x in zip(graph.inputs, inputs, strict=True))

    def _run(self, model: Model, inputs: Sequence[Array]) -> Run:
        made = compiled(model)
        if (npu := made.model) is None:
            return Run(failure=Failure("error", made.refusal or ""))
        dispatch = Op("DISPATCH_OP", self._dispatch)
        parts = {(number, index): dispatch for number, index, node in npu.all_nodes() if node.op == dispatch.name}
        try:
            if self._loaded is not npu or not self._child.is_running:
                self._child.close()  # it holds the contexts of the last file
                self._child.ask({}, [np.frombuffer(content_of(npu), np.uint8)], self.timeout)
                self._loaded = npu
            outputs = Program(npu, overrides=parts).run(inputs)
        except (ChildDied, NodeError) as error:
            # The simulator, or reflite's use of it, gave out. A phone need not.
            return Run(failure=Failure("error", f"the simulator stopped: {error}", is_our_own=True))
        tensors = dict(zip(model.main.outputs, outputs, strict=True))
        return Run(tensors, shapes={index: value.shape for index, value in tensors.items()})

    def _dispatch(
        self, *inputs: Spec, attributes: Mapping[str, Any], outs: Sequence[Spec], stored_shapes: Sequence[Sequence[int]]
    ) -> Prepared:
        """One partition. Its options say where in the file its bytecode lies."""
        outputs = [out.like(shape) for out, shape in zip(outs, stored_shapes, strict=True)]
        request = {key: attributes[key] for key in ("name", "bytecode_offset", "bytecode_size")}
        request["outputs"] = [(out.shape.static, out.dtype.name) for out in outputs]
        return Prepared(outputs, lambda *arrays: self._child.ask(request, arrays, self.timeout)[1])

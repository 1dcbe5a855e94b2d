"""The official interpreter, of this environment or of an old release, in a child process."""

import re
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from reflite.backends.process import worker
from reflite.backends.process.child import Child, ChildDied
from reflite.backends.process.environments import Wheel, environment_of, install
from reflite.backends.protocol import Backend, Failure, Run
from reflite.errors import UsageError
from reflite.extras import require_extra
from reflite.kernels.dtypes import OPAQUE, Array
from reflite.model.format.write import content_of
from reflite.model.graph import Model
from reflite.model.nesting import never_written
from reflite.targets.releases import CURRENT, Release
from reflite.targets.target import Target

KERNEL_SETS = {"reference": "BUILTIN_REF", "builtin": "BUILTIN_WITHOUT_DEFAULT_DELEGATES", "xnnpack": "AUTO"}
DEFAULT_TIMEOUT = 300.0
START_SECONDS = 300.0
_MOST_BYTES_PIPED = 1 << 28


def blamed_node(log: str) -> int | None:
    """The last node that a log names is the outermost."""
    return next(map(int, reversed(re.findall(r"Node number (\d+)", log))), None)


class Cost(NamedTuple):
    seconds: float
    """Of the quickest call."""
    peak_bytes: int | None
    """How much the process grew. Only Linux tells."""


class Official(Backend):
    def __init__(
        self, kernels: str = "reference", release: Release | None = None, timeout: float = DEFAULT_TIMEOUT
    ) -> None:
        if release is None:
            self._require_wheel()
        python, wheel = environment_of(release) if release else (sys.executable, Wheel(CURRENT.family, CURRENT.version))
        self.name = kernels if release is None else f"{release} {kernels}"
        if release and wheel.version != release.version:
            self.name += f" ({wheel.version}, as {release.version} has no wheel here)"
        self.target = Target(release, kernels=kernels)
        self.fidelity = "exact" if kernels == "reference" and release is None else "reordered"
        self.kernels = kernels
        self.release = release
        self.timeout = timeout
        self._child = Child(
            [str(python), worker.__file__], {"TF_CPP_MIN_LOG_LEVEL": "2", **({"PYTHONPATH": ""} if release else {})}
        )
        self._module = wheel.module
        self._remembers = False
        self._cost: list[Any] = []
        self._partitions: list[list[list[int]]] | None = None
        """The tensors that enter and leave each kernel of an external delegate, after `allocate`."""

    def _require_wheel(self) -> None:
        require_extra("ai_edge_litert", "Running the official interpreter")

    def run(self, model: Model, inputs: Sequence[Array], *, keep_all: bool = False) -> Run:
        graph = model.main
        wanted = dict.fromkeys([*graph.outputs, *(self._written(model) if keep_all else ())])
        readable = [index for index in wanted if graph.tensors[index].dtype not in OPAQUE]  # those can segfault
        shapes = [list(value.shape) for value in inputs]
        if keep_all and self.release:  # asked to preserve tensors, 2.14 overwrites some all the same
            model = model.with_outputs(readable)
        return self._ask(model, inputs, shapes=shapes, invoke=True, keep_all=keep_all, tensors=readable)

    def _written(self, model: Model) -> set[int]:
        """XNNPACK unpacks float16, int8 and sparse weights itself, and never writes those nodes' tensors."""
        graph, unpacked = model.main, set[int]()
        for node in graph.nodes if self.kernels == "xnnpack" else ():
            source = node.inputs[0] if node.op in ("DEQUANTIZE", "DENSIFY") and node.inputs else None
            if source is not None and (graph.tensors[source].is_constant or source in unpacked):
                unpacked.update(node.outputs)
        return graph.producers.keys() - never_written(model) - unpacked

    def allocate(self, model: Model, shapes: Sequence[Sequence[int]]) -> Run:
        """The shapes after `allocate_tensors`, without a run."""
        return self._ask(model, [], shapes=[list(shape) for shape in shapes], invoke=False, keep_all=False)

    def cost(self, model: Model, inputs: Sequence[Array]) -> Cost | None:
        """None if the model fails. The memory is true only of the first model that this object runs."""
        shapes = [list(value.shape) for value in inputs]
        run = self._ask(model, inputs, shapes=shapes, invoke=True, keep_all=False, tensors=[], timed=True)
        return None if run.failure else Cost(*self._cost)

    def remembering(self) -> Backend:
        twin = Official(self.kernels, self.release, self.timeout)
        twin._remembers = True
        return twin

    def peers(self) -> list[Backend]:
        return [Official(kernels, self.release, self.timeout) for kernels in KERNEL_SETS]

    def close(self) -> None:
        self._child.close()

    def _ask(self, model: Model, inputs: Sequence[Array], **request: Any) -> Run:
        self._load_runtime()
        request.update(module=self._module, resolver=KERNEL_SETS[self.kernels], remember=self._remembers)
        # Up to 2.17, listing the tensors crashes the process if one is sparse.
        request["can_list_tensors"] = not (self.release and any(tensor.sparsity for tensor in model.main.tensors))
        # A large file is mapped by the child too, instead of being copied through the pipe.
        request["path"] = model.path if len(model.content or b"") > _MOST_BYTES_PIPED else None
        content = np.frombuffer(b"" if request["path"] else content_of(model), np.uint8)
        try:
            reply, values = self._child.ask(request, [content, *inputs], self.timeout)
        except ChildDied as died:
            return Run(failure=died.failure)
        failure = None
        if error := reply["error"]:
            failure = Failure("error", error.strip(), blamed_node(error))
        shapes = {index: tuple(shape) for index, shape in reply["shapes"]}
        self._partitions = reply.get("partitions")
        self._cost = reply.get("cost", [])
        return Run(dict(zip(reply["tensors"], values, strict=True)), failure, shapes, seconds=reply.get("seconds", 0.0))

    def _load_runtime(self) -> None:
        """Apart from any model, so that a slow or broken import is never taken for the model's fault."""
        if self._child.is_running:
            return
        complaint = self._start()
        if complaint and self.release:  # its environment in the cache is damaged
            self._module = install(self.release).wheel.module
            complaint = self._start()
        if complaint:
            raise UsageError(f"The official runtime ({self.name}) does not start here: {complaint}")

    def _start(self) -> str:
        """What went wrong, if anything."""
        try:
            self._child.ask({"module": self._module}, [], START_SECONDS)
        except (ChildDied, OSError) as error:
            return str(error)
        return ""

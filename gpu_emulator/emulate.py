"""A program that runs the delegated nodes as the GPU does, and the others on the CPU kernels."""

from collections.abc import Collection
from dataclasses import replace

from reflite.errors import UsageError
from reflite.gpu_emulator.delegates import COMPARISONS, DELEGATES
from reflite.gpu_emulator.shaders.context import Gpu, Role
from reflite.gpu_emulator.shaders.fusion import roles_in
from reflite.gpu_emulator.shaders.half import Arithmetic, Watch
from reflite.gpu_emulator.shaders.op import GpuOp
from reflite.gpu_emulator.shaders.profiles import profile_for
from reflite.gpu_emulator.shaders.replay import Replays
from reflite.gpu_emulator.stages.build import build
from reflite.gpu_emulator.stages.decide import Delegation
from reflite.gpu_emulator.view import NodeView, is_real
from reflite.kernels.contract import OPS, Op
from reflite.kernels.dtypes import FLOAT16, INT16
from reflite.model.graph import Model, Node
from reflite.model.nesting import reachable
from reflite.runtime.program import Program


class Emulator:
    """One model on one delegate. It makes programs in any precision without deciding again."""

    def __init__(
        self,
        model: Model,
        delegation: Delegation,
        profile: str | None = None,
        device: str | None = None,
        caps_infinity: bool = False,
        estimates: bool = False,
    ) -> None:
        self.model, self.delegation, self.verdict = model, delegation, delegation.verdict
        self.estimates = estimates
        self.delegate = DELEGATES[self.verdict.delegate]
        self.gpu = Gpu(self.delegate, self.verdict.backend, device, caps_infinity)
        self.profile = profile_for(self.delegate, profile)
        if error := self.verdict.error:
            where = "" if error.node is None else f" at node {error.node} ({self.verdict.nodes[error.node].op})"
            raise UsageError(
                f"There is no GPU run to emulate: {self.delegate.title} fails{where}: {error.reason}. "
                "`reflite gpu` gives the details."
            )
        self._runnable = list(filter(is_emulated, (delegation.view.nodes[index] for index in self.verdict.delegated)))
        self.nodes = [node for node in self._runnable if any(is_real(operand.spec) for operand in node.operands)]
        """The delegated nodes whose arithmetic can differ from the CPU's."""
        self.roles = roles_in(self.delegation.graphs, self.delegate, self.verdict.backend)
        self._callees = {
            called.verdict.subgraph: Emulator(model, called, profile, device, caps_infinity, estimates)
            for called in delegation.called
        }
        self.callers = {
            index: busy
            for index, node in enumerate(model.main.nodes if self._callees else ())
            if (busy := self._busy_callees(node))
        }
        """The nodes that call subgraphs with arithmetic on the GPU, each with those. Such a node stands for them."""

    def _busy_callees(self, node: Node) -> list[int]:
        called = (number for callee in node.called_subgraphs for number in reachable(self.model, callee))
        return [number for number in called if number in self._callees and self._callees[number].nodes]

    def program(
        self, precision: str, keep_float32: Collection[int] = (), watch: Watch | None = None, *, defects: bool = False
    ) -> Program:
        """Without `defects` it shows the GPU's rounding alone."""
        overrides = self._kernels(precision, set(keep_float32), watch, defects)
        exact = {number for index in keep_float32 for number in self.callers.get(index, ())}
        for number, callee in self._callees.items():
            overrides |= callee._kernels("fp32" if number in exact else precision, set(), watch, defects)
        return Program(self.model, OPS, overrides)

    def _kernels(self, precision: str, kept: set[int], watch: Watch | None, defects: bool) -> dict[tuple[int, int], Op]:
        if precision == "mixed" and self.verdict.backend == "opengl":
            precision = "fp16"  # OpenGL has two modes only
        roles = self._roles_without(kept) if kept else self.roles
        replays = self.delegation.replays if defects else Replays()
        faulty = {node.index: node for node in self._runnable if _is_replayed(node, replays)}
        kernels: dict[tuple[int, int], Op] = {}
        for node in ({node.index: node for node in self.nodes} | faulty).values():
            own = "fp32" if node.index in kept else precision
            role = Role() if own == "fp32" else roles.get(node.index, Role())
            role = replace(role, fake_quantized=self.roles.get(node.index, role).fake_quantized)
            if role.chain and not faulty.keys().isdisjoint(role.chain.nodes):
                role = replace(role, chain=None)  # a replay needs the node's own operands
            math, function = Arithmetic(own, self.profile, watch, self.estimates), OPS[node.op].function
            kernel = GpuOp(node.op, function, node=node, role=role, gpu=self.gpu, replays=replays, math=math)
            kernels[self.verdict.subgraph, node.index] = kernel
        return kernels | {(self.verdict.subgraph, index): kernel for index, kernel in replays.kernels.items()}

    def _roles_without(self, kept: set[int]) -> dict[int, Role]:
        """A node that is kept in float32 is fused with no other."""
        if strays := kept.difference(range(len(self.model.main.nodes))):
            raise UsageError(f"Cannot keep node {min(strays)} in float32: the model has no such node.")
        graph = build(self.delegation.view, [i for i in self.verdict.delegated if i not in kept], self.delegate)
        return roles_in([graph], self.delegate, self.verdict.backend)


def is_emulated(node: NodeView) -> bool:
    if (
        node.op not in OPS
        or node.unpacks_float16
        or node.op in ("DENSIFY", "LSTM")
        or any(operand.folded for operand in node.outputs)
    ):
        return False
    if node.op in ("CAST", *COMPARISONS) and any(each.dtype == INT16 and each.quantized for each in node.operands):
        return False  # the GPU holds int16 as the stored integers, and so casts and compares them as the CPU does
    if node.op == "BITCAST" and any(operand.dtype == FLOAT16 for operand in node.operands):
        return False  # its bytes are those of float16, whatever the GPU computes in
    return not (node.op == "STABLEHLO_COMPOSITE" and any(operand.quantized for operand in node.operands))


def _is_replayed(node: NodeView, replays: Replays) -> bool:
    return node.index in replays.nodes or any(operand.index in replays.edges for operand in node.operands)

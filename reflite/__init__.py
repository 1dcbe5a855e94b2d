"""A NumPy reference interpreter and debugger for TFLite (LiteRT) models.

The names listed here, and those of `reflite.fuzz`, are the public interface. Everything else may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from reflite.backends.choose import backend
    from reflite.backends.local import run
    from reflite.backends.protocol import Backend, Failure, Run
    from reflite.checking.check import Checked, check
    from reflite.checking.row import Row
    from reflite.compare.diff import diff
    from reflite.compare.result import Comparison, Divergence, NodeDiff
    from reflite.compare.shapes import ShapeTable, shapes
    from reflite.debug.debugger import Debugger, Pair, Stop
    from reflite.diagnose.explain import Explanation, explain
    from reflite.diagnose.gpu import GpuSurvey, gpu
    from reflite.diagnose.info import Info, info
    from reflite.diagnose.watch import Watched, watch
    from reflite.errors import LimitError, ModelFileError, OpError, RefliteError, UsageError
    from reflite.gpu_emulator.verdict import Verdict
    from reflite.interpreter.interpreter import Interpreter, InterpreterWithCustomOps, OpResolverType, load_delegate
    from reflite.issues.finding import Finding
    from reflite.kernels.checks import require, require_equal, require_rank, require_type
    from reflite.kernels.contract import Prepared, op
    from reflite.kernels.spec import Quantization, Spec
    from reflite.limits import limited
    from reflite.measure.coverage import Coverage
    from reflite.measure.gap import Gap
    from reflite.model.build import ModelBuilder
    from reflite.model.format.read import load
    from reflite.model.format.write import save, to_bytes
    from reflite.model.graph import Model, Node, Subgraph, Tensor
    from reflite.precision.blame import Blame
    from reflite.reduction.reduce import Reduction, reduce
    from reflite.repair.fix import Fixed, fix
    from reflite.rewrites.change import Change, rewrite
    from reflite.runtime.failure import NodeError
    from reflite.runtime.site import Site
    from reflite.runtime.steps import Step
    from reflite.targets.defects.defect import defect
    from reflite.targets.defects.where import Delegates, KernelSets, Releases, Stacks
    from reflite.targets.op_table import OpInfo, ops
    from reflite.targets.stack import Compiled, Stack, stack
    from reflite.targets.target import TargetOptions
    from reflite.tuning import plain_kernels

# Imported on first use, so that the command starts quickly.
_EXPORTS = {
    "backends.choose": "backend",
    "backends.local": "run",
    "backends.protocol": "Backend Failure Run",
    "compare.diff": "diff",
    "compare.result": "Comparison Divergence NodeDiff",
    "compare.shapes": "ShapeTable shapes",
    "debug.debugger": "Debugger Pair Stop",
    "diagnose.explain": "Explanation explain",
    "issues.finding": "Finding",
    "errors": "LimitError ModelFileError OpError RefliteError UsageError",
    "checking.check": "Checked check",
    "checking.row": "Row",
    "gpu_emulator.verdict": "Verdict",
    "interpreter.interpreter": "Interpreter InterpreterWithCustomOps OpResolverType load_delegate",
    "kernels.checks": "require require_equal require_rank require_type",
    "kernels.contract": "Prepared op",
    "kernels.spec": "Quantization Spec",
    "limits": "limited",
    "measure.coverage": "Coverage",
    "measure.gap": "Gap",
    "model.build": "ModelBuilder",
    "model.format.read": "load",
    "model.format.write": "save to_bytes",
    "model.graph": "Model Node Subgraph Tensor",
    "diagnose.gpu": "GpuSurvey gpu",
    "diagnose.info": "Info info",
    "diagnose.watch": "Watched watch",
    "precision.blame": "Blame",
    "reduction.reduce": "Reduction reduce",
    "repair.fix": "Fixed fix",
    "rewrites.change": "Change rewrite",
    "runtime.failure": "NodeError",
    "runtime.site": "Site",
    "runtime.steps": "Step",
    "targets.defects.defect": "defect",
    "targets.defects.where": "Delegates KernelSets Releases Stacks",
    "targets.stack": "Compiled Stack stack",
    "targets.op_table": "OpInfo ops",
    "targets.target": "TargetOptions",
    "tuning": "plain_kernels",
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names.split()}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'reflite' has no attribute {name!r}")
    return getattr(importlib.import_module(f"reflite.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})

"""A NumPy reference interpreter and debugger for TFLite (LiteRT) models.

The names listed here, and those of `reflite.fuzz`, are the public interface. Everything else may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from reflite.backends.local import run as run
    from reflite.debug.debugger import Debugger as Debugger
    from reflite.debug.reducer import reduce as reduce
    from reflite.diagnose.differ import diff as diff
    from reflite.diagnose.explanation import explain as explain
    from reflite.diagnose.finding import Finding as Finding
    from reflite.diagnose.inventory import ops as ops
    from reflite.diagnose.shape_table import shapes as shapes
    from reflite.errors import RefliteError as RefliteError
    from reflite.gpu_emulator.survey import gpu as gpu
    from reflite.kernels.contract import Prepared as Prepared
    from reflite.kernels.contract import op as op
    from reflite.kernels.spec import Quantization as Quantization
    from reflite.kernels.spec import Spec as Spec
    from reflite.limits import limited as limited
    from reflite.model.build import ModelBuilder as ModelBuilder
    from reflite.model.graph import Model as Model
    from reflite.model.read import load as load
    from reflite.model.write import save as save
    from reflite.model.write import to_bytes as to_bytes
    from reflite.repair.fixing import fix as fix
    from reflite.runtime.interpreter import Interpreter as Interpreter
    from reflite.runtime.interpreter import OpResolverType as OpResolverType

# Imported on first use, so that the command starts quickly.
_HOMES = {
    "Debugger": "debug.debugger",
    "Finding": "diagnose.finding",
    "Interpreter": "runtime.interpreter",
    "Model": "model.graph",
    "ModelBuilder": "model.build",
    "OpResolverType": "runtime.interpreter",
    "Prepared": "kernels.contract",
    "Quantization": "kernels.spec",
    "RefliteError": "errors",
    "Spec": "kernels.spec",
    "diff": "diagnose.differ",
    "explain": "diagnose.explanation",
    "fix": "repair.fixing",
    "gpu": "gpu_emulator.survey",
    "limited": "limits",
    "load": "model.read",
    "op": "kernels.contract",
    "ops": "diagnose.inventory",
    "reduce": "debug.reducer",
    "run": "backends.local",
    "save": "model.write",
    "shapes": "diagnose.shape_table",
    "to_bytes": "model.write",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'reflite' has no attribute {name!r}")
    return getattr(importlib.import_module(f"reflite.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})

"""The backend that a word of the command line names."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, TypeVar

from reflite.backends.adapters import Function, Wrapped
from reflite.backends.local import Local
from reflite.backends.process.external import ExternalDelegate
from reflite.backends.process.micro import RealMicro
from reflite.backends.process.official import DEFAULT_TIMEOUT, KERNEL_SETS, Official
from reflite.backends.protocol import Backend
from reflite.backends.recorded import SecondModel
from reflite.backends.source.dump import Dump
from reflite.backends.source.onnx_model import OnnxModel
from reflite.backends.source.python import SourceFunction, TorchModule, takes, torch_module_in
from reflite.backends.source.tensorflow_model import TensorFlowModel, is_tensorflow_source
from reflite.errors import UsageError
from reflite.files import PathLike
from reflite.model.format.read import load
from reflite.model.graph import Model
from reflite.plugins import load_installed_plugins
from reflite.targets.release_names import is_release_name, release_named
from reflite.targets.stack import Stack, all_stacks
from reflite.targets.target import Target

BackendChoice = Backend | PathLike | Model | bytes | Callable[..., Any]
Maker = TypeVar("Maker", bound=Callable[..., Backend])
_ADDED: dict[str, Callable[..., Backend]] = {}
_CHOICES = (
    "reference, builtin, xnnpack, a release (2.11.0, or 2.11.0:xnnpack), micro, litert-gpu[:fp32], reflite, "
    "delegate:LIBRARY, replay:RELEASE, emulate:DELEGATE[:PRECISION], "
    "a target of `reflite targets`, a SavedModel folder, or an .npy, .npz, .onnx, .keras or .tflite file"
)


def backend(name: str) -> Callable[[Maker], Maker]:
    """Offer a `Backend` class as `--against NAME`. With `NAME:ARGUMENT`, it is called with that text."""

    def register(make: Maker) -> Maker:
        _ADDED[name] = make
        return make

    return register


@contextmanager
def opened(choice: BackendChoice, timeout: float = DEFAULT_TIMEOUT) -> Iterator[Backend]:
    """What is made here from a name is closed again. The caller's own object is not."""
    made = backend_named(choice, timeout)
    with made if isinstance(choice, str | os.PathLike) else nullcontext():
        yield made


def backend_named(choice: BackendChoice, timeout: float = DEFAULT_TIMEOUT) -> Backend:
    if isinstance(choice, Backend):
        return choice
    if isinstance(choice, Model | bytes):
        return SecondModel("the other model", load(choice))
    if not isinstance(choice, str | os.PathLike):
        if (module := torch_module_in(choice)) is not None:
            return TorchModule(module)
        if hasattr(choice, "run") and hasattr(choice, "name"):
            return Wrapped(choice)
        if not callable(choice):
            raise UsageError(
                f"Cannot compare with a {type(choice).__name__}. Give a backend's name, the path of a file, a model, "
                "a torch.nn.Module, a function or a reflite.Backend."
            )
        return Function(choice) if takes(choice, 2) else SourceFunction(choice)
    load_installed_plugins()
    text = os.fspath(choice)
    match text.split(":"):
        case [name, *argument] if name in _ADDED:
            return _ADDED[name](*([":".join(argument)] if argument else []))
        case ["reflite"]:
            return Local()
        case ["micro"]:
            return RealMicro(timeout)
        case [kernels] if kernels in KERNEL_SETS:
            return Official(kernels, timeout=timeout)
        case _ if is_release_name(text):
            return Official("builtin", release_named(text), timeout)
        case [*release, kernels] if is_release_name(":".join(release)) and kernels in KERNEL_SETS:
            return Official(kernels, release_named(":".join(release)), timeout)
        case ["litert-gpu", *precision] if precision in ([], ["fp16"], ["fp32"]):
            from reflite.backends.process.accelerator import Accelerator

            return Accelerator(next(iter(precision), "fp16"), timeout)
        case ["delegate", *parts]:
            return ExternalDelegate.named(":".join(parts), timeout)
        case ["replay", *release] if release:
            return Local(Target.of(runtime=":".join(release)))
        case ["emulate", delegate, *precision] if len(precision) < 2:
            return Local(Target.of(delegate=delegate, precision=next(iter(precision), None)))
        case [name, *variant] if name in all_stacks():
            return _runner_of(all_stacks()[name], ":".join(variant) or None, timeout)
    path = Path(choice)
    if path.suffix.lower() in (".npy", ".npz"):
        return Dump(path)
    if path.suffix.lower() == ".onnx":
        return OnnxModel(path, timeout)
    if is_tensorflow_source(path):
        return TensorFlowModel(path, timeout)
    if path.suffix.lower() == ".tflite" or path.is_file():
        return SecondModel(path.name, load(path))
    raise UsageError(f"There is no backend {text!r}. Choose {', '.join([*_ADDED, _CHOICES])}.")


def _runner_of(stack: Stack, variant: str | None, timeout: float) -> Backend:
    if missing := stack.missing():
        raise UsageError(f"Cannot compare with {stack.name}: {missing}.")
    if not (runners := stack.runners(variant=variant)):
        raise UsageError(f"{stack.label} computes no values here. Use `reflite check --target {stack.name}`.")
    runner: Backend = runners[0]
    runner.timeout = timeout
    return runner

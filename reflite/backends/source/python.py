"""A source in Python: a function of arrays, or a PyTorch module. torch is used only if the caller has imported it."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any

import numpy as np

from reflite.backends.source.backend import Source, input_layouts, is_numbered, layout_notes
from reflite.backends.source.trace import Trace
from reflite.errors import UsageError
from reflite.kernels.dtypes import Array
from reflite.model.graph import Model
from reflite.policy.nodes import Fidelity


class SourceFunction(Source):
    """It takes the model's inputs, and returns its outputs. Other tensors may come before them, in running order."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.name, self.function = str(getattr(function, "__name__", type(function).__name__)), function

    def traces(self, model: Model, inputs: dict[str, Array]) -> Iterator[Trace]:
        errors, ran = [], False
        for layout in input_layouts(inputs):
            try:
                inner, result = self.call({name: value.copy() for name, value in layout.items()})
            except Exception as error:  # it may want another layout
                errors.append(error)
                continue
            if not result:
                raise UsageError(
                    f"{self.name} returns no tensor that reflite can find. Return a tuple or a dict of them."
                )
            ran = True
            notes = layout_notes(inputs.values(), layout.values(), self.name)
            yield Trace(inner | result, self.outputs_among(list(result), model), notes, bool(notes))
        if not ran:
            raise UsageError(
                f"{self.name} fails on the model's inputs, so there is nothing to compare with: "
                f"{type(errors[0]).__name__}: {errors[0]}"
            ) from errors[0]

    def unnamed(self, inputs: dict[str, Array]) -> list[str]:
        declaration = getattr(self.function, "forward", self.function)
        return [] if is_numbered(inputs) or _keywords(declaration, inputs) else list(inputs)

    def call(self, inputs: dict[str, Array]) -> tuple[dict[str, Array], dict[str, Array]]:
        """The tensors inside it, and those that it returns."""
        return {}, dict(_leaves(_applied(self.function, self.function, inputs), "output"))

    def outputs_among(self, returned: list[str], model: Model) -> list[str]:
        return returned[-len(model.main.outputs) :]


class TorchModule(SourceFunction):
    """Hooks record what goes into and out of each submodule. It runs in eval mode, and is left as it was."""

    function: Any

    def fidelity_on(self, model: Model) -> Fidelity:
        is_half = any(each.is_floating_point() and each.element_size() < 4 for each in self.function.parameters())
        return "half" if is_half else super().fidelity_on(model)

    def call(self, inputs: dict[str, Array]) -> tuple[dict[str, Array], dict[str, Array]]:
        torch, seen = sys.modules["torch"], dict[str, Array]()

        def record(path: str, module: Any, arguments: Any, *result: Any) -> None:
            for name, value in _leaves(result[0] if result else arguments, path if result else f"{path} (input)"):
                seen[name if name not in seen else f"{name} #{len(seen)}"] = value

        with ExitStack() as undo, torch.no_grad():
            for path, module in self.function.named_modules():
                undo.callback(setattr, module, "training", module.training)
                module.training = False  # an exported module refuses `eval`
                if path and not isinstance(module, torch.jit.ScriptModule):  # those take no hooks
                    undo.callback(module.register_forward_pre_hook(partial(record, path)).remove)
                    undo.callback(module.register_forward_hook(partial(record, path)).remove)
            like = next((weight for weight in self.function.parameters() if weight.is_floating_point()), None)
            tensors = {name: _as_tensor(torch, value, like) for name, value in inputs.items()}
            return seen, dict(_leaves(_applied(self.function, self.function.forward, tensors), "output"))

    def outputs_among(self, returned: list[str], model: Model) -> list[str]:
        return returned


def torch_module_in(thing: Any) -> Any:
    """The thing itself, the module of an exported program, or None."""
    if (torch := sys.modules.get("torch")) is None:
        return None
    exported: Any = getattr(sys.modules.get("torch.export"), "ExportedProgram", ())
    thing = thing.module() if isinstance(thing, exported) else thing
    return thing if isinstance(thing, torch.nn.Module) else None


def takes(function: Callable[..., Any], count: int) -> bool:
    """Whether it can be called with so many arguments."""
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # a builtin may not say
        pass
    return True


def _applied(function: Callable[..., Any], declaration: Callable[..., Any], inputs: Mapping[str, Any]) -> Any:
    """By keyword if the inputs have the names of its parameters, and else in order."""
    if keywords := _keywords(declaration, inputs):
        return function(**{keyword: inputs[name] for keyword, name in keywords.items()})
    return function(*inputs.values())


def _keywords(declaration: Callable[..., Any], inputs: Mapping[str, Any]) -> dict[str, str]:
    """The input for each parameter that has a namesake. Empty unless every input is one."""
    try:
        parameters = inspect.signature(declaration).parameters.values()
    except ValueError:
        return {}
    named, kinds = Trace(inputs), (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    pairs = {each.name: name for each in parameters if each.kind in kinds and (name := named.named_like(each.name))}
    return pairs if sorted(pairs.values()) == sorted(inputs) else {}


def _as_tensor(torch: Any, value: Array, like: Any) -> Any:
    """Converters narrow PyTorch's int64 indices to int32."""
    tensor = torch.from_numpy(value.astype(np.int64) if value.dtype == np.int32 else value)
    return tensor if like is None else tensor.to(like.device, like.dtype if tensor.is_floating_point() else None)


def _are_numbers(items: list[Any]) -> bool:
    return bool(items) and all(_are_numbers(x) if type(x) is list else type(x) in (int, float, bool) for x in items)


def _leaves(value: Any, name: str) -> Iterator[tuple[str, Array]]:
    """Copies of the tensors in nested tuples and dicts, since a later op may change them in place."""
    if is_dataclass(value) and not isinstance(value, Mapping):
        value = {each.name: getattr(value, each.name) for each in fields(value)}
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _leaves(item, str(key) if name == "output" else f"{name}.{key}")
    elif isinstance(value, list) and _are_numbers(value):  # as from `tolist`
        yield name, np.array(value)
    elif isinstance(value, list | tuple):
        for position, item in enumerate(value):
            yield from _leaves(item, name if len(value) == 1 else f"{name}[{position}]")
    elif hasattr(value, "detach"):
        tensor = value.detach().cpu()
        yield name, (tensor.float() if tensor.is_floating_point() else tensor).numpy().copy()
    elif hasattr(value, "__array__") or isinstance(value, float):
        yield name, np.array(value)

"""The program that runs a SavedModel or a Keras file on the user's own TensorFlow, in a child process."""

import importlib
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from reflite.backends.process import worker
from reflite.kernels.dtypes import Array


class _SavedModel:
    """A signature shows only its outputs."""

    def __init__(self, path: str, key: str) -> None:
        self._tf = importlib.import_module("tensorflow")
        self._loaded = self._tf.saved_model.load(path)  # it owns the variables
        signatures = self._loaded.signatures
        if not signatures:
            raise ValueError("it has no signature. Save it with one, or with model.export()")
        self._function = signatures[next(each for each in (key, "serving_default", *signatures) if each in signatures)]
        self._specs = self._function.structured_input_signature[1]
        self.inputs = sorted(self._specs)

    def run(self, arrays: list[Array]) -> tuple[dict[str, Any], dict[str, Any]]:
        fed = {name: self._tf.cast(x, self._specs[name].dtype) for name, x in zip(self.inputs, arrays, strict=True)}
        return {}, dict(sorted(self._function(**fed).items()))


class _Keras:
    """A functional or sequential model also shows the result of each layer."""

    def __init__(self, path: str) -> None:
        self._keras = importlib.import_module("keras")
        self._model = self._keras.models.load_model(path, compile=False, safe_mode=True)
        self.inputs = [each.name for each in getattr(self._model, "inputs", None) or ()] or None

    def run(self, arrays: list[Array]) -> tuple[dict[str, Any], dict[str, Any]]:
        fed = arrays[0] if len(arrays) == 1 else arrays
        if self.inputs is None:
            results = self._keras.tree.flatten(self._model(fed, training=False))
            return {}, {f"output_{position}": value for position, value in enumerate(results)}
        inner = self._layer_outputs()
        probe = self._keras.Model(self._model.inputs, [*inner.values(), *self._model.outputs])
        results = self._keras.tree.flatten(probe(arrays, training=False))
        outputs = {f"output_{position}": value for position, value in enumerate(results[len(inner) :])}
        return dict(zip(inner, results, strict=False)), outputs

    def _layer_outputs(self) -> dict[str, Any]:
        """A nested model's own output belongs to another graph."""
        skipped = (self._keras.Model, self._keras.layers.InputLayer)
        found = {layer.name: layer.output for layer in self._model.layers if not isinstance(layer, skipped)}
        ends = set(map(id, self._model.outputs))
        return {name: y for name, y in found.items() if hasattr(y, "shape") and id(y) not in ends}


@cache
def _opened(path: str, signature: str) -> _SavedModel | _Keras:
    return _SavedModel(path, signature) if Path(path).is_dir() else _Keras(path)


def answer(request: dict[str, Any], arrays: list[Array]) -> tuple[dict[str, Any], list[Array]]:
    try:
        source = _opened(request["path"], request["signature"])
        if not request["run"]:
            return {"inputs": source.inputs}, []
        inner, outputs = source.run(arrays)
    except MemoryError:
        raise
    except Exception as error:  # TensorFlow's own errors share no narrower base
        return {"error": f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"}, []
    tensors = inner | outputs
    return {"names": list(tensors), "outputs": list(outputs)}, [np.asarray(value) for value in tensors.values()]


if __name__ == "__main__":
    worker.serve(answer)

"""Optional dependencies."""

from importlib.util import find_spec

from reflite.errors import UsageError

_PACKAGES = {
    "ai_edge_litert": ("ai-edge-litert", "official"),
    "uv": ("uv", "official"),
    "tflite_micro": ("tflite-micro", "micro"),
    "hypothesis": ("hypothesis", "fuzz"),
    "onnx": ("onnx", "onnx"),
    "onnxruntime": ("onnxruntime", "onnx"),
    "PIL": ("pillow", "images"),
}


def installed(module: str) -> bool:
    return find_spec(module) is not None


def version_of(module: str) -> str:
    """Of whichever wheel provides it, which may be a nightly one under another name."""
    from importlib.metadata import distributions

    package = _PACKAGES[module][0]
    wheels = (each for name in (package, f"{package}-nightly") for each in distributions(name=name))
    return next((each.version for each in wheels), "of an unknown version")


def require_extra(module: str, purpose: str) -> None:
    if not installed(module):
        package, extra = _PACKAGES[module]
        raise UsageError(
            f"{purpose} needs {package}, which is not installed. Run `pip install {package}`, "
            f'or `pip install ".[{extra}]"` in a clone of reflite.'
        )

"""What runs a model as a target would: its real runtime where that is installed, and else the emulator."""

from dataclasses import replace

from reflite.backends.local import Local
from reflite.backends.process.environments import is_installed
from reflite.backends.process.micro import RealMicro
from reflite.backends.process.official import DEFAULT_TIMEOUT, Official
from reflite.backends.protocol import Backend
from reflite.extras import installed
from reflite.targets.target import Target

_PATIENCE = 30.0
"""Seconds. After a write out of bounds, a runtime may loop for ever."""
_CPU_SPEED, _MICRO_SPEED, _SOFTWARE_GPU_SPEED = 1e8, 5e6, 1e7
"""Multiply-adds a second, on a slow and busy machine."""


def missing_runtime(target: Target) -> str | None:
    """Why the real runtime of a target cannot be run here without installing anything."""
    if target.stack:
        return target.stack.missing()
    if target.delegate:
        return _missing_accelerator(target)
    if target.release:
        command = f"`reflite diff --against {target.release.series}` gets it"
        return None if is_installed(target.release) else f"{target.release} is not installed ({command})"
    package = "tflite-micro" if target.micro else "ai-edge-litert"
    return None if installed(package.replace("-", "_")) else f"{package} is not installed"


def _missing_accelerator(target: Target) -> str | None:
    from reflite.backends.process.accelerator import has_driver

    if target.delegate != "litert-gpu":
        return "the classic GPU delegate runs only on a device"
    if target.is_old or target.profile or target.precision == "mixed" or target.max_delegated_partitions:
        return "the installed accelerator cannot take these options"
    if not installed("ai_edge_litert"):
        return "ai-edge-litert is not installed"
    return None if has_driver() else "there is no Vulkan driver"


def cpu_timeout(work: int) -> float:
    return 2 * _PATIENCE + work / _CPU_SPEED


def real_runners(target: Target, work: int) -> list[Backend]:
    """One for each variant. `work` is the multiply-adds of one run."""
    if target.stack:
        return list(target.stack.runners(work))
    if target.micro:
        return [RealMicro(_PATIENCE + work / _MICRO_SPEED)]
    if not target.delegate:
        return [Official(target.kernels, target.release, cpu_timeout(work))]
    from reflite.backends.process.accelerator import Accelerator

    timeout, caps = DEFAULT_TIMEOUT + work / _SOFTWARE_GPU_SPEED, bool(target.infinite_float_capping)
    return [Accelerator(str(each.precision), timeout, infinite_float_capping=caps) for each in target.variants()]


def emulators(target: Target, *, estimates: bool = False) -> list[Backend]:
    """One for each variant of a GPU. In float32, devices differ only by their defects, and an open one has them all."""
    variants = (each if each.uses_float16 else replace(each, device=target.device) for each in target.variants())
    return [Local(replace(variant, estimates=estimates)) for variant in dict.fromkeys(variants)]

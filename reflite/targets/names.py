"""Targets by the names that `check` and its settings use, and the words for them."""

from dataclasses import replace

from reflite.errors import UsageError
from reflite.extras import version_of
from reflite.targets.release_names import platform_of, plugin_releases
from reflite.targets.stack import all_stacks
from reflite.targets.target import Target, TargetOptions

_NAMED: dict[str, TargetOptions] = {
    "cpu": {},
    "gpu": {"delegate": "gpu"},
    "opencl": {"delegate": "gpu", "backend": "opencl"},
    "opengl": {"delegate": "gpu", "backend": "opengl"},
    "adreno": {"delegate": "gpu", "backend": "opencl", "device": "adreno"},
    "mali": {"delegate": "gpu", "backend": "opencl", "device": "mali"},
    "litert-gpu": {"delegate": "litert-gpu"},
}
_PRECISIONS = {"fp32": "float32", "mixed": "mixed", "fp16": "float16"}
_WORDS = {"opencl": "OpenCL", "opengl": "OpenGL", "adreno": "Adreno", "mali": "Mali"}


def default_targets() -> list[str]:
    """What a phone app uses."""
    return ["cpu", *(name for name, each in all_stacks().items() if each.is_default), "opencl", "litert-gpu"]


def targets_named(name: str) -> dict[str, Target]:
    """By their labels. Parts are joined by +, as in "2.14+opencl+fp16"."""
    options: TargetOptions = {}
    for part in (part.strip() for part in name.split("+")):
        more: TargetOptions = _NAMED.get(part, {"precision": part} if part in _PRECISIONS else {"runtime": part})
        if clash := next((key for key, value in more.items() if options.get(key, value) != value), None):
            raise UsageError(f"The target {name!r} has more than one {clash}. Give each as a target of its own.")
        options |= more
    try:
        target = Target.of(**options)
    except UsageError as error:
        raise UsageError(
            f"Cannot read the target {name!r}. Join parts with +: a runtime, one of {', '.join(_NAMED)}, and one of "
            f"{', '.join(_PRECISIONS)}. {error}"
        ) from None
    runtime = options.get("runtime") or ""
    shipped = plugin_releases(runtime)
    if shipped and target.delegate and not platform_of(runtime):  # each platform has its own GPU
        platforms = ["android"] if target.backend or target.device else ["android", "ios"]
        each_one = (targets_named(name.replace(runtime, f"{runtime}/{platform}")) for platform in platforms)
        return {label: each for named in each_one for label, each in named.items()}
    gpu = f", {label_of(replace(target, release=None))}" if target.delegate or target.stack else ""
    return {label + gpu: replace(target, release=each) for label, each in shipped.items()} or {label_of(target): target}


def name_of(target: Target) -> str | None:
    """What `targets_named` reads as this target. None if it has an option that no name can say."""
    kind = target.device or target.backend or target.delegate
    name = "+".join(filter(None, [target.options.get("runtime"), kind, target.precision])) or "cpu"
    return name if target in targets_named(name).values() else None


def label_of(target: Target) -> str:
    release = f"{target.release}" if target.release else ""
    runtime = "Micro" if target.micro else f"TFLite {release}" if release[:1].isdigit() else release
    if target.stack:
        return ", ".join(filter(None, [runtime, target.stack.label]))
    if not target.delegate:
        return runtime or f"CPU ({'XNNPACK' if target.kernels == 'xnnpack' else target.kernels})"
    words = [runtime, "LiteRT GPU" if target.delegate == "litert-gpu" else "GPU"]
    words += [_WORDS.get(target.device or target.backend or "", "")]
    words += [_PRECISIONS.get(target.precision or "", "")]
    return ", ".join(filter(None, words))


def runner_label(variant: Target, *, real: bool) -> str:
    """Such as "the real accelerator in float16"."""
    precision = _PRECISIONS.get(variant.precision or "", "")
    if variant.stack:
        return f"the {'real' if real else 'emulated'} {variant.stack.label}"
    if not real:
        device = _WORDS.get(variant.device or "", "GPU")
        return f"the emulated {device} in {precision}" + (f" ({variant.profile})" if variant.profile else "")
    if variant.delegate:
        return f"the real accelerator in {precision}"
    if variant.micro:
        return "the real Micro"
    return f"the real {variant.release}" if variant.release else f"the real LiteRT {version_of('ai_edge_litert')}"

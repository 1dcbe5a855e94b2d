"""What a model ships on. A target says what it loads, which nodes it takes, which kernels it runs, and its defects."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypedDict, cast

from reflite.errors import UsageError
from reflite.kernels.dtypes import DType
from reflite.model.graph import Model
from reflite.runtime.program import InputShapes, Program
from reflite.runtime.sharing import shared_for
from reflite.targets.defects.defect import Defect, all_defects, replayed_kernels
from reflite.targets.micro.table import has_op
from reflite.targets.release_names import is_gpu_package, is_release_name, platform_of, release_named
from reflite.targets.releases import CURRENT, Release
from reflite.targets.stack import Stack, all_stacks
from reflite.targets.versions import accepted_versions, accepts_type

if TYPE_CHECKING:
    from reflite.gpu_emulator.emulate import Emulator
    from reflite.gpu_emulator.stages.decide import Delegation
    from reflite.targets.delegation import Decided

_CHOICES = {
    "delegate": ("gpu", "litert-gpu"),
    "backend": ("opencl", "opengl"),
    "precision": ("fp32", "mixed", "fp16"),
    "profile": ("lavapipe", "ieee", "unfused"),
    "device": ("adreno", "mali"),
}


class TargetOptions(TypedDict, total=False):
    """The keywords that name a target, in every function."""

    runtime: str | None
    delegate: str | None
    backend: str | None
    precision: str | None
    profile: str | None
    max_delegated_partitions: int | None
    device: str | None
    infinite_float_capping: bool | None


@dataclass(frozen=True)
class Target:
    """A runtime, and a GPU delegate if there is one. With nothing set, it is the current release on a CPU."""

    release: Release | None = None
    delegate: str | None = None
    backend: str | None = None
    precision: str | None = None
    profile: str | None = None
    """How the GPU's driver rounds."""
    max_delegated_partitions: int | None = None
    micro: bool = False
    """TFLite Micro, which is asked for as the runtime "micro"."""
    kernels: str = "xnnpack"
    """The runtime's kernel set. Apps get XNNPACK, unless they turn it off: that is the runtime "builtin"."""
    device: str | None = None
    """Whose kernels the classic delegate picks on OpenCL."""
    infinite_float_capping: bool | None = None
    """LiteRT's option that keeps SOFTMAX's logits and PADV2's value finite."""
    stack: Stack | None = None
    """What the app has around the runtime, or in its place."""
    estimates: bool = False
    """Its emulator gives large float16 products an error of the right size, and not the very bits."""

    @classmethod
    def of(cls, runtime: str | None = None, **gpu: Any) -> "Target":
        """From `TargetOptions`. Any option of the GPU implies the classic delegate."""
        if unknown := gpu.keys() - TargetOptions.__optional_keys__:
            raise TypeError(f"got an unexpected keyword argument {min(unknown)!r}")
        gpu = {name: value for name, value in gpu.items() if value is not None and value is not False}
        for name, value in gpu.items():
            if name in _CHOICES and value not in _CHOICES[name]:
                raise UsageError(f"There is no {name} {value!r}. Choose {' or '.join(_CHOICES[name])}.")
        if runtime and is_gpu_package(runtime):
            gpu.setdefault("delegate", "gpu")
        if gpu and gpu.setdefault("delegate", "gpu") != "gpu" and (backend := gpu.get("backend")):
            raise UsageError(f"reflite knows the backends of the delegate gpu only. Leave out the backend {backend}.")
        if (device := gpu.get("device")) and (gpu["delegate"] != "gpu" or gpu.get("backend") == "opengl"):
            raise UsageError(
                f"reflite knows devices only for the delegate gpu on opencl. Leave out the device {device}."
            )
        if gpu.get("infinite_float_capping") and gpu["delegate"] == "gpu":
            raise UsageError("Only LiteRT's accelerator has infinite_float_capping. Choose the delegate litert-gpu.")
        if (most := gpu.get("max_delegated_partitions", 1)) < 1:
            raise UsageError(f"The delegate cannot take {most} partitions. Allow 1 or more.")
        if runtime == "micro" and gpu:
            raise UsageError("TFLite Micro has no GPU delegate. Leave out the runtime micro, or the GPU's options.")
        if runtime == "micro":
            return cls(micro=True)
        if runtime in ("builtin", "reference"):
            return cls(kernels=runtime, **gpu)
        if not runtime:
            return cls(**gpu)
        if not is_release_name(runtime) and (named := all_stacks().get(runtime)):
            if gpu:
                raise UsageError(
                    f"reflite knows {runtime} without a GPU delegate only. Give the GPU as its own target."
                )
            return cls(stack=named)
        release = release_named(runtime)
        if gpu.get("delegate") == "litert-gpu" and not release.has_compiled_model:
            raise UsageError(
                f"LiteRT's accelerator came with LiteRT 2, and {release} lacks it. Choose the delegate gpu."
            )
        if gpu and (own := own_gpu_of(platform_of(runtime))):
            if android := gpu.get("device") or gpu.get("backend"):
                raise UsageError(f"{runtime} has no {android}. Leave that out: its GPU is {own.name}.")
            return cls(release, stack=own)
        return cls(release, **gpu)

    @property
    def options(self) -> TargetOptions:
        """The keywords that give this target again."""
        given = {f.name: getattr(self, f.name) for f in fields(self) if f.name in TargetOptions.__optional_keys__}
        given = {"runtime": self._runtime, **given}
        return cast(TargetOptions, {name: value for name, value in given.items() if value})

    @property
    def _runtime(self) -> str | None:
        if self.stack:
            return self.stack.name
        if self.release:
            return self.release.series
        if self.micro:
            return "micro"
        return None if self.kernels == "xnnpack" else self.kernels

    @property
    def flags(self) -> list[str]:
        named = {"driver" if name == "profile" else name: value for name, value in self.options.items()}
        pairs = ((f"--{name.replace('_', '-')}", value) for name, value in named.items())
        return [str(word) for pair in pairs for word in pair if word is not True]

    def loads_op(self, op: str, version: int) -> bool:
        return has_op(op) if self.micro else version in accepted_versions(self.release or CURRENT, op)

    def loads_type(self, dtype: DType) -> bool:
        return self.micro or accepts_type(self.release or CURRENT, dtype)

    def loads(self, model: Model) -> bool:
        """Whether it knows every builtin op of the model, at its version."""
        return all(node.is_custom or self.loads_op(node.op, node.version) for _, _, node in model.all_nodes())

    @property
    def is_old(self) -> bool:
        return self.release not in (None, CURRENT)

    @property
    def processor(self) -> str:
        return (self.stack or Stack).processor

    @property
    def is_compiled(self) -> bool:
        """A compiler reads the file, so neither the interpreter's loader nor its kernels are known to matter."""
        return bool(self.stack and self.stack.is_compiler)

    @property
    def trusts_the_file(self) -> bool:
        """It takes shapes and scales as they are stored: it checks neither, and cannot resize."""
        return self.micro

    def delegation(
        self, model: Model, shapes: InputShapes | None = None, known: "Decided | None" = None
    ) -> "Delegation":
        """Which nodes its delegate takes, and what its defects then do."""
        from reflite.targets.delegation import delegation_with

        target = replace(self, delegate=self.delegate or "gpu")
        if known is None:
            sizes = shapes and tuple(shape and tuple(shape) for shape in shapes)
            known = shared_for(model, (sizes, target.delegate, self.release, self.max_delegated_partitions))
        return delegation_with(target, model, shapes, known)

    def emulator(self, model: Model, shapes: InputShapes | None = None) -> "Emulator":
        """Where the delegate would fail, this raises `UsageError`."""
        from reflite.gpu_emulator.emulate import Emulator

        delegation, caps_infinity = self.delegation(model, shapes), bool(self.infinite_float_capping)
        return Emulator(model, delegation, self.profile, self.device, caps_infinity, self.estimates)

    @property
    def uses_float16(self) -> bool:
        return self.precision in ("fp16", "mixed")

    @property
    def precisions(self) -> tuple[str, ...]:
        """Those that it leaves open. Most bindings default to float16, and some to float32."""
        if not self.delegate:
            return ()
        return (self.precision,) if self.precision else ("fp32", "fp16")

    @property
    def may_use_float16(self) -> bool:
        return any(precision != "fp32" for precision in self.precisions)

    def variants(self) -> list["Target"]:
        """One for each precision and device that it leaves open. An open backend is OpenCL, which is tried first."""
        has_devices = self.delegate == "gpu" and self.backend != "opengl" and not self.device
        devices = _CHOICES["device"] if has_devices else (self.device,)
        settled = [replace(self, precision=each, device=device) for each in self.precisions for device in devices]
        return settled or [self]

    @property
    def cpu_side(self) -> "Target":
        """What runs the nodes that its delegate leaves."""
        return Target(self.release, micro=self.micro, kernels=self.kernels, stack=self.stack)

    def program(
        self, model: Model, shapes: Sequence[Sequence[int]] | None = None, keep_float32: Collection[int] = ()
    ) -> Program:
        """The model on its kernels: the GPU's nodes emulated, and the defects that set it apart replayed."""
        plain = Target()
        if self == plain:
            return Program(model)
        own = [each for each in self.defects if not each.on(plain) and each.on.is_cpu]
        overrides = replayed_kernels(own, Program(model).all_plans(shapes)) if own else {}
        if self.delegate:
            precision = self.precision or "fp32"
            emulator = replace(self, precision=precision).emulator(model, shapes)
            overrides |= emulator.program(precision, keep_float32, defects=True).overrides
        return Program(model, overrides=overrides)

    @property
    def defects(self) -> list[Defect]:
        return list(_defects_among(self, tuple(all_defects(gpu=self.delegate is not None))))

    @property
    def unknowns(self) -> list[str]:
        """What the tables cannot say of it."""
        if self.stack:
            return list(self.stack.unknowns())
        is_old_delegate = self.delegate and self.is_old
        return [f"defects that the GPU delegate of {self.release} had and today's lacks"] if is_old_delegate else []

    @property
    def departures(self) -> list[Defect]:
        """Where the real runtime differs from reflite's kernels: its own defects, and copied ones that it lacks."""
        current = replace(self, release=None)  # what today's kernels get wrong, older ones may too
        table = all_defects(gpu=self.delegate is not None)
        return [each for each in table if (each.on(self) or each.on(current)) != each.is_copied]

    def __str__(self) -> str:
        parts = [f"replayed {self.release or 'Micro'}"] if self.release or self.micro else []
        parts += [f"replayed {self.stack.name}"] if self.stack else []
        parts += [f"emulated {self.delegate} {self.precision or 'fp32'}"] if self.delegate else []
        return ", ".join(parts) or "reflite"


@lru_cache(maxsize=64)
def _defects_among(target: Target, table: tuple[Defect, ...]) -> tuple[Defect, ...]:
    """The search for a rewrite asks thousands of times. A plugin may add to the table, so that is part of the key."""
    return tuple(each for each in table if each.on(target))


def own_gpu_of(platform: str) -> Stack | None:
    """The GPU of a platform that has neither OpenCL nor OpenGL."""
    return next((each for each in all_stacks().values() if each.gpu_of == platform), None) if platform else None

"""The real aarch64 wheel: natively on an Arm host, and elsewhere under the user's qemu."""

import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

from reflite.backends.half_cpu import SUMS, is_half_by_metadata
from reflite.backends.process import worker
from reflite.backends.process.child import Child
from reflite.backends.process.environments import run_installer, set_up, tool_folder, unpack_wheels
from reflite.backends.process.official import Official
from reflite.backends.protocol import Backend
from reflite.errors import UsageError
from reflite.extras import installed
from reflite.kernels.dtypes import FLOAT16
from reflite.model.graph import Model
from reflite.policy.nodes import Fidelity
from reflite.runtime.site import Site
from reflite.targets.releases import CURRENT
from reflite.targets.target import Target

CORES = {"cortex-a76": 0xD0B, "cortex-a72": 0xD08, "cortex-a53": 0xD03, "cortex-a710": 0xD47}
"""By qemu's names, with their part numbers. Each takes other kernels."""
_PYTHON = "3.11"
_SYSROOT = Path("python/aarch64-conda-linux-gnu/sysroot")
_OLDEST_QEMU = (8, 2)
"""Older ones lack the Cortex-A710."""
_NO_QEMU = "qemu-aarch64 8.2 or later is not on PATH (it is in the package qemu-user)"
_PATIENCE, _SPEED = 300.0, 1e6
"""Seconds, and emulated multiply-adds a second."""


def is_native() -> bool:
    return platform.machine().lower() in ("aarch64", "arm64")


def _folder() -> Path:
    return tool_folder(f"arm64-{CURRENT.version}")


def _qemu() -> str | None:
    return shutil.which("qemu-aarch64") or shutil.which("qemu-aarch64-static")


def missing() -> str | None:
    if is_native():
        return None if installed("ai_edge_litert") else "ai-edge-litert is not installed"
    if not _folder().exists():
        return "the wheel for Arm is not installed (`reflite targets --install arm64` gets it)"
    return None if _qemu() else _NO_QEMU


def install() -> None:
    if is_native():
        raise UsageError("This computer has an Arm processor, so `pip install ai-edge-litert` is all that it needs.")
    if sys.platform != "linux":
        raise UsageError("qemu runs single Arm programs only on Linux. Use a Linux container, or an Arm computer.")
    if _qemu_version() < _OLDEST_QEMU:
        raise UsageError(f"{_NO_QEMU}. Install it, and try again.")
    if not shutil.which("micromamba"):
        raise UsageError("micromamba fetches the Python for Arm, and it is not on PATH. Install it, and try again.")
    with set_up(_folder()) as draft:
        source = ["--platform", "linux-aarch64", "--override-channels", "--channel", "conda-forge"]
        packages = [f"python={_PYTHON}", "sysroot_linux-aarch64=2.34", "libstdcxx"]
        run_installer(["micromamba", "create", "-qy", "--prefix", draft / "python", *source, *packages], draft)
        foreign = ["--no-deps", "--python-platform", "aarch64-manylinux_2_28", "--python-version", _PYTHON]
        unpack_wheels(draft, *foreign, CURRENT.requirement, "numpy==1.26.4", "ml_dtypes==0.5.1")
        for core in CORES:
            _make_root(draft / core, CORES[core])
        start = "import sys; sys.path[0] = 'packages'; import ai_edge_litert.interpreter"
        run_installer([*_python_on(next(iter(CORES)), draft), "-c", start], draft)


def _python_on(core: str, folder: Path) -> list[str]:
    """Without the limit, qemu writes a core file into the current folder at each crash."""
    qemu = ["sh", "-c", 'ulimit -c 0; exec "$@"', "sh", str(_qemu()), "-cpu", core, "-L", str(folder / core)]
    return [*qemu, str(folder / "python" / "bin" / f"python{_PYTHON}"), "-s"]


def _qemu_version() -> tuple[int, ...]:
    qemu = _qemu()
    said = subprocess.run([qemu, "--version"], capture_output=True, text=True).stdout if qemu else ""
    return tuple(map(int, re.findall(r"\d+", said.partition("version")[2])[:2]))


def _make_root(root: Path, part: int) -> None:
    """qemu looks here first for every path. XNNPACK chooses kernels by /proc/cpuinfo, and crashes on the host's."""
    (root / "proc").mkdir(parents=True)
    for name in ("lib", "lib64"):
        (root / name).symlink_to(".." / _SYSROOT / "lib64")
    facts = {"implementer": "0x41", "architecture": "8", "variant": "0x1", "part": hex(part), "revision": "0"}
    lines = "".join(f"CPU {name}\t: {value}\n" for name, value in facts.items())
    blocks = (f"processor\t: {number}\n{lines}\n" for number in range(os.cpu_count() or 1))
    (root / "proc" / "cpuinfo").write_text("".join(blocks))


def runners(target: Target, work: int, core: str | None) -> list[Backend]:
    timeout = _PATIENCE + work / _SPEED
    if is_native() and not core:
        return [OnArm(target, None, timeout)]
    if core and (core not in CORES or is_native()):
        choices = "This computer runs only its own" if is_native() else f"Choose {', '.join(CORES)}"
        raise UsageError(f"reflite cannot run the core {core!r}. {choices}.")
    return [OnArm(target, each, timeout) for each in ([core] if core else CORES)]


class OnArm(Official):
    """With default settings. Without a `core`, on this computer's own."""

    target: Target

    def __init__(self, target: Target, core: str | None, timeout: float) -> None:
        super().__init__("xnnpack", timeout=timeout)
        self.name = f"arm64:{core}" if core else "arm64"
        self.target = target
        self._core = core
        if core:
            paths = {"PYTHONHOME": str(_folder() / "python"), "PYTHONPATH": str(_folder() / "packages")}
            self._child = Child([*_python_on(core, _folder()), worker.__file__], paths)

    def _require_wheel(self) -> None:
        if reason := missing():
            raise UsageError(f"Cannot run on Arm: {reason}.")

    def fidelity_on(self, model: Model) -> Fidelity:
        return "half" if is_half_by_metadata(model) else self.fidelity

    def rounds_each_step(self, site: Site) -> bool:
        has_float16 = self._core not in ("cortex-a53", "cortex-a72")
        return has_float16 and site.op in (*SUMS, "EXP") and site.output.dtype == FLOAT16

    def remembering(self) -> Backend:
        twin = OnArm(self.target, self._core, self.timeout)
        twin._remembers = True
        return twin

    def peers(self) -> list[Backend]:
        return []

"""Installing a real release, with uv, into a cached environment of its own."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from platformdirs import user_cache_path

from reflite.backends.process.child import python_module
from reflite.errors import UsageError
from reflite.extras import require_extra
from reflite.targets.releases import LITERT, Release, numbers_of

_UV = (*python_module("uv"), "--quiet")
_INSTALL_SECONDS = 900
_TENSORFLOWS = ("tensorflow-cpu", "tensorflow", "tensorflow-macos")
_CHANGES_VERSIONS = ("UV_CONSTRAINT", "UV_OVERRIDE", "UV_EXCLUDE", "UV_EXCLUDE_NEWER", "UV_RESOLUTION", "PYTHONPATH")
"""The user's settings for their own projects. Those that name an index or a proxy stay."""


class Wheel(NamedTuple):
    package: str
    version: str

    @property
    def module(self) -> str:
        if self.package in _TENSORFLOWS:
            return "tensorflow.lite.python.interpreter"
        return f"{self.package.replace('-', '_')}.interpreter"

    @property
    def requirements(self) -> list[str]:
        """With the bounds that it needs and does not declare."""
        numbers = numbers_of(self.version)
        numpy = "numpy" if self.package == LITERT and numbers >= (1, 1) else "numpy<2"
        protobuf = ["protobuf<3.21"] if self.package in _TENSORFLOWS and numbers < (2, 9) else []
        return [str(self), numpy, *protobuf]

    def __str__(self) -> str:
        return f"{self.package}=={self.version}"


class Environment(NamedTuple):
    python: Path
    wheel: Wheel


def wheels_of(release: Release) -> list[Wheel]:
    """Those with its kernels, the smallest first. No package has every patch, nor a wheel for every platform."""
    packages = [LITERT] if release.family == LITERT else dict.fromkeys([release.family, *_TENSORFLOWS])
    return [
        Wheel(name, version)
        for name in packages
        for version in dict.fromkeys([release.version, release.listed.version])
    ]


def python_versions(release: Release) -> tuple[str, str]:
    return ("3.9", "3.8") if release.family == "tflite-runtime" else ("3.11", "3.10")


def cache_folder() -> Path:
    return Path(os.environ.get("REFLITE_CACHE") or user_cache_path("reflite", appauthor=False, opinion=False))


def environment_of(release: Release) -> Environment:
    """It is made on first use."""
    return _found(release, _folder_of(release)) or install(release)


def is_installed(release: Release) -> bool:
    return _found(release, _folder_of(release)) is not None


def _folder_of(release: Release) -> Path:
    return cache_folder().absolute() / f"{release.family}-{release.version}"


def _python_in(folder: Path) -> Path:
    return folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def _found(release: Release, folder: Path) -> Environment | None:
    """What the folder really holds, whatever its name says."""
    for wheel in wheels_of(release) if _python_in(folder).exists() else ():
        record = f"site-packages/{wheel.package.replace('-', '_')}-{wheel.version}.dist-info"
        if any(folder.glob(f"lib/python*/{record}")) or (folder / "Lib" / record).exists():
            return Environment(_python_in(folder), wheel)
    return None


def install(release: Release) -> Environment:
    """What is in the cache is replaced only by an environment that is seen to work."""
    require_extra("uv", f"Running release {release}")
    folder = _folder_of(release)
    before = _identity(folder)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as name:
            scratch = Path(name)
            (scratch / "pyproject.toml").write_text("[tool.uv.workspace]")  # uv looks no further up for settings
            draft = _drafted(release, scratch)
            if _identity(folder) == before or not _found(release, folder):  # another process may have been quicker
                shutil.rmtree(folder, ignore_errors=True)
                (scratch / "environment").replace(folder)
    except OSError as error:
        raise UsageError(
            f"Cannot write to {folder.parent}: {error.strerror}. Set REFLITE_CACHE to a folder."
        ) from error
    return _found(release, folder) or draft._replace(python=_python_in(folder))


def tool_folder(name: str) -> Path:
    """It exists only once `set_up` has filled it."""
    return cache_folder().absolute() / name


@contextmanager
def set_up(folder: Path) -> Iterator[Path]:
    """A draft to fill, which then takes the folder's place."""
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as name:
            Path(name, "pyproject.toml").write_text("[tool.uv.workspace]")
            (draft := Path(name, "draft")).mkdir()
            yield draft
            shutil.rmtree(folder, ignore_errors=True)
            draft.replace(folder)
    except OSError as error:
        raise UsageError(f"Cannot write to {folder}: {error.strerror}. Set REFLITE_CACHE to a folder.") from error


def unpack_wheels(draft: Path, *arguments: str) -> None:
    """Into the draft's folder `packages`."""
    require_extra("uv", "Installing a runtime")
    options = ["--no-cache", "--only-binary", ":all:", "--python", sys.executable, "--target", str(draft / "packages")]
    run_installer([*_UV, "pip", "install", *options, *arguments], draft)


def run_installer(command: Sequence[str | Path], draft: Path) -> None:
    if complaint := _complaint(command, draft):
        raise UsageError(f"The installation failed, and the cache is unchanged. The installer said: {complaint}")


def _identity(folder: Path) -> int | None:
    return folder.stat().st_ino if folder.exists() else None


def _drafted(release: Release, scratch: Path) -> Environment:
    folder, versions = scratch / "environment", python_versions(release)
    # uv can download a Python, but only with a network, so one that is already here comes first.
    python = next((str(path) for version in versions for path in _pythons(version, scratch)), versions[0])
    if complaint := _complaint([*_UV, "venv", "--relocatable", "--python", python, folder], scratch):
        raise UsageError(
            f"Release {release} needs Python {' or '.join(versions)}. None was found on PATH, in pyenv or in "
            f"conda, and uv could not download one ({complaint}). Install Python {versions[0]}."
        )
    complaints = {}
    for wheel in wheels_of(release):
        # With uv's cache, files are hard links into it: they share its damage, and deleting them frees nothing.
        command = [
            *_UV,
            "pip",
            "install",
            "--no-cache",
            "--only-binary",
            wheel.package,
            "--python",
            str(_python_in(folder)),
        ]
        complaints[wheel] = _complaint([*command, *wheel.requirements], scratch)
        if not complaints[wheel]:
            return _checked(release, folder, wheel, scratch)
    usual = Wheel(release.family, release.listed.version)
    raise UsageError(
        f"No wheel of {release} could be installed on this system: tried {', '.join(map(str, wheels_of(release)))}. "
        f"`--against replay:{release.series}` needs none. uv said of {usual}: {complaints[usual]}"
    )


def _checked(release: Release, folder: Path, wheel: Wheel, scratch: Path) -> Environment:
    if (found := _found(release, folder)) is None:
        raise UsageError(f"uv was asked for {wheel}, and installed another version. Remove the override in uv.toml.")
    if complaint := _complaint([found.python, "-c", f"import {found.wheel.module}"], scratch):
        raise UsageError(
            f"{wheel} installs here, but does not start: {complaint}. `--against replay:{release.series}` needs none."
        )
    return found


def _run(command: Sequence[str | Path], folder: Path) -> "subprocess.CompletedProcess[str]":
    settings = {name: value for name, value in os.environ.items() if name not in _CHANGES_VERSIONS}
    return subprocess.run(
        command, cwd=folder, env=settings, capture_output=True, text=True, errors="replace", timeout=_INSTALL_SECONDS
    )


def _complaint(command: Sequence[str | Path], folder: Path) -> str:
    """Empty if the command worked."""
    try:
        done = _run(command, folder)
    except subprocess.TimeoutExpired:
        return f"no answer in {_INSTALL_SECONDS} s"
    return (" ".join(done.stderr.split())[-300:] or f"exit status {done.returncode}") if done.returncode else ""


def _pythons(version: str, scratch: Path) -> Iterator[Path]:
    """uv finds those on PATH and its own. It does not look into pyenv's and conda's inactive environments."""
    found = _run([*_UV, "python", "find", "--no-project", version], scratch).stdout.strip()
    yield from [Path(found)] if found else ()
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    yield from (*pyenv.glob(f"versions/{version}.*/bin/python"), *pyenv.glob(f"pyenv-win/versions/{version}.*/*n.exe"))
    for root in ("*conda*", "*forge*", "*mamba*"):
        yield from Path.home().glob(f"{root}/envs/*/bin/python{version}")

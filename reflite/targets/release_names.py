"""Releases by the names that users know: a number, a package with its version, or a framework plugin."""

import re
from dataclasses import replace

from reflite.errors import UsageError
from reflite.targets.pins import NEWEST_READ, pins_of
from reflite.targets.releases import LITERT, RELEASES, Release, release_numbered

_NAME = re.compile(
    r"(?i)(?P<package>[a-z][a-z0-9_.:-]*?)??[-@:=^~ ]*v?(?P<version>\d{1,4}\.\d{1,4}(?:\.\d{1,4})?)?"
    r"(?:[/: ](?P<platform>android|ios))?"
)
_TFLITE = re.compile(r"(org\.tensorflow:)?(tensorflow|tf)(.?lite)?(-[a-z-]+|c|objc|swift)?")
_LITERT = re.compile(r"(com\.google\.ai\.edge\.litert:|ai.edge.)?litert(-[a-z-]+)?")
_PLUGINS = {name.replace("_", "-"): name for name in NEWEST_READ}
_PLATFORMS = {"android": "Android", "ios": "iOS"}
_FIRST_PLAY_SERVICES = 16


def _parts(name: str) -> tuple[str, str, str]:
    """The package, the version and the platform. Each may be empty."""
    match = _NAME.fullmatch(name.strip().lower())
    package, version, platform = match.groups("") if match else ("", "", "")
    return package.replace("_", "-"), version, platform


def is_release_name(name: str) -> bool:
    package, version, _ = _parts(name)
    is_known = not package or _TFLITE.fullmatch(package) or _LITERT.fullmatch(package) or "play-services" in package
    return package in _PLUGINS or bool(version and is_known)


def is_gpu_package(name: str) -> bool:
    """Such as org.tensorflow:tensorflow-lite-gpu:2.16.1, which holds the classic delegate."""
    return is_release_name(name) and "-gpu" in _parts(name)[0]


def platform_of(name: str) -> str:
    """Empty if the name leaves it open. The packages for C, Objective-C and Swift are CocoaPods."""
    package, _, platform = _parts(name)
    return "ios" if re.fullmatch(r"tensorflowlite(c|objc|swift)", package) else platform


def plugin_releases(name: str) -> dict[str, Release]:
    """What a plugin ships, by labels that name each platform where they differ. Empty for any other name."""
    package, version, platform = _parts(name)
    if package not in _PLUGINS:
        return {}
    plugin = _PLUGINS[package]
    version = version or NEWEST_READ[plugin].rpartition(".")[0]
    pins, label = pins_of(plugin, version), f"{plugin} {version}"
    android, ios = release_named(pins.android), release_named(pins.ios)
    if not platform and android == ios:
        return {label: replace(ios, note=f"{label} ships {ios}.")}
    both = f"{label} ships {android} on Android and {ios} on iOS."
    return {
        f"{label} {_PLATFORMS[key]}": replace(release, note=both)
        for key, release in (("android", android), ("ios", ios))
        if platform in ("", key)
    }


def release_named(name: str) -> Release:
    """Of a plugin's two releases, the older. A bare number is TensorFlow Lite's from 2.7 on, and LiteRT's below."""
    if shipped := list(plugin_releases(name).values()):
        older = min(shipped)
        choice = f" This is about the older, {older}. Add /android or /ios to choose." if len(shipped) > 1 else ""
        return replace(older, note=older.note + choice)
    package, version, platform = _parts(name)
    if is_release_name(name) and not platform:
        if "play-services" in package or int(version.partition(".")[0]) >= _FIRST_PLAY_SERVICES:
            raise UsageError(
                f"{name!r} is a client of Google Play services, which update the runtime on the device. Give the "
                "release that TensorFlowLite.runtimeVersion() reports there, such as 2.16.1."
            )
        if not _LITERT.fullmatch(package) and (found := release_numbered(version, litert=False)):
            return found
        if not _TFLITE.fullmatch(package) and (found := release_numbered(version, litert=True)):
            doubt = f"{version} is taken for {found}. TensorFlow Lite had that number too, but reflite knows it only "
            return replace(found, note=f"{doubt}from 2.7 on.") if not package and version.startswith("2.") else found
    listed = sorted(RELEASES, key=lambda release: release.family == LITERT)
    raise UsageError(
        f"{name!r} is not a release that reflite knows. Give one of: {', '.join(r.series for r in listed)}; a Maven "
        f"coordinate; or a plugin, {' or '.join(NEWEST_READ)}, as in tflite_flutter@0.11. `reflite targets` lists "
        "the other targets."
    )

"""The official releases, in order."""

from dataclasses import dataclass, field, replace

LITERT = "ai-edge-litert"


@dataclass(frozen=True, order=True)
class Release:
    """TensorFlow Lite and LiteRT number their releases separately, so they are ordered by the age of their kernels."""

    age: int
    family: str = field(compare=False)
    version: str = field(compare=False)
    note: str = field(default="", compare=False)
    """How the user's name for it was read, where that is not plain."""

    @property
    def series(self) -> str:
        """Such as "2.11" or "litert-1.2". It has a patch number only where patches differ in their kernels."""
        has_own_kernels = self.listed.version in _OWN_KERNELS
        name = self.version if has_own_kernels else self.version.rsplit(".", 1)[0]
        return ("litert-" if self.family == LITERT else "") + name

    @property
    def listed(self) -> "Release":
        """The release that was measured for it."""
        return RELEASES[self.age]

    @property
    def has_compiled_model(self) -> bool:
        return self.family == LITERT and numbers_of(self.version) >= (2,)

    @property
    def requirement(self) -> str:
        return f"{self.family}=={self.version}"

    def __str__(self) -> str:
        return self.series.replace("litert-", "LiteRT ")


_OWN_KERNELS = ("2.1.2", "2.1.3", "2.1.6")
_OLDEST_FIRST = (
    *(("tflite-runtime", v) for v in ("2.7.0", "2.8.0", "2.9.1", "2.10.0", "2.11.0", "2.12.0", "2.13.0", "2.14.0")),
    *(("tensorflow-cpu", v) for v in ("2.15.1", "2.16.2", "2.17.1")),
    (LITERT, "1.0.1"),
    ("tensorflow-cpu", "2.18.1"),
    (LITERT, "1.1.2"),
    ("tensorflow-cpu", "2.19.1"),
    *((LITERT, v) for v in ("1.2.0", "1.3.0", "1.4.0")),
    ("tensorflow-cpu", "2.20.0"),
    *((LITERT, v) for v in ("2.0.3", "2.1.0", "2.1.2")),
    ("tensorflow-cpu", "2.21.0"),
    *((LITERT, v) for v in ("2.1.3", "2.1.6", "2.2.0")),
    ("tensorflow-cpu", "2.22.0"),
    *((LITERT, v) for v in ("2.3.0", "2.4.1")),
)
RELEASES = tuple(Release(age, *release) for age, release in enumerate(_OLDEST_FIRST))
CURRENT = RELEASES[-1]


def numbers_of(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")))


def release_numbered(version: str, *, litert: bool) -> Release | None:
    """Any patch number will do. Without one, it is the first that is listed."""
    wanted = numbers_of(version)
    series = [r for r in RELEASES if (r.family == LITERT) == litert and numbers_of(r.version)[:2] == wanted[:2]]
    if not series or len(wanted) == 2:
        return series[0] if series else None
    nearest = next((r for r in reversed(series) if numbers_of(r.version) <= wanted), series[0])
    return replace(nearest, version=".".join(map(str, wanted)))

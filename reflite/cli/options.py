"""Options that mean the same in every command."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from reflite.errors import UsageError
from reflite.limits import LIMITS, limited
from reflite.plugins import load_plugin
from reflite.tuning import plain_kernels

if TYPE_CHECKING:
    from reflite.inputs.feed import Feed
    from reflite.model.graph import Model


ModelPath = Annotated[
    str, typer.Argument(metavar="MODEL", help="A .tflite file, or ARCHIVE::MEMBER for one in a .task, .zip or .apk.")
]
Against = Annotated[
    str | None,
    typer.Option(
        metavar="WHAT",
        help="reference (the default), builtin, xnnpack, litert-gpu, micro, a release (2.11.0), an .npy or .npz, "
        "the source (.onnx, .keras or a SavedModel) or another .tflite.",
    ),
]
Base = Annotated[str | None, typer.Option(metavar="WHAT", help="The first side of a diff. Default: reflite itself.")]
Tolerance = Annotated[
    float | None, typer.Option(metavar="SHARE", min=0, help="How far a result may be off, as a share of its scale.")
]
FloatModel = Annotated[str | None, typer.Option(metavar="FILE", help="The model that it was quantized from.")]
Steps = Annotated[float | None, typer.Option(min=0, help="The tolerance for integers.")]
Timeout = Annotated[float, typer.Option(metavar="SECONDS", min=0, help="How long one official run may take.")]
Seconds = Annotated[
    float | None, typer.Option(metavar="N", help="The time that it may take. What is left undone is unknown.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document and nothing else.")]
TargetNames = Annotated[
    list[str] | None,
    typer.Option("--target", metavar="NAME", help="Such as cpu, opencl+fp16, litert-gpu, 2.14 or micro. Repeatable."),
]
LogPath = Annotated[str | None, typer.Option("--log", metavar="FILE", help="The error log, or - for standard input.")]
EveryNode = Annotated[bool, typer.Option("--all", help="List every node.")]


def _option(flag: str, metavar: str, text: str, kind: Any = str) -> Any:
    return Annotated[kind | None, typer.Option(flag, metavar=metavar, help=text)]


TARGET = {
    "runtime": _option(
        "--runtime", "RELEASE", "What the app ships: 2.11.0, tflite_flutter@0.11, micro, or builtin (no XNNPACK)."
    ),
    "delegate": _option("--delegate", "gpu|litert-gpu", "The classic GPU delegate, or LiteRT's."),
    "backend": _option("--backend", "opencl|opengl", "The delegate's backend."),
    "precision": _option("--precision", "fp32|mixed|fp16", "The GPU's arithmetic."),
    "profile": _option("--driver", "lavapipe|ieee|unfused", "How the GPU's driver rounds."),
    "max_delegated_partitions": _option("--max-delegated-partitions", "N", "How many partitions the app allows.", int),
    "device": _option("--device", "adreno|mali", "Whose kernels the classic delegate picks on OpenCL."),
    "infinite_float_capping": Annotated[
        bool | None, typer.Option("--infinite-float-capping", help="The app sets this option of litert-gpu.")
    ],
}
"""The flag for each of `TargetOptions`."""
SETTINGS = {
    "limit": _option("--limit", "NAME=N", f"Change a limit: {', '.join(LIMITS)}.", list[str]),
    "plugin": _option("--plugin", "MODULE", "Load ops, defects, rewrites and backends. Repeatable.", list[str]),
    "plain": Annotated[bool | None, typer.Option("--plain-kernels", help="Run the definitions, not the fast forms.")],
}


@contextmanager
def applied(limit: list[str] | None, plugin: list[str] | None, plain: bool | None) -> Iterator[None]:
    changes = {}
    for setting in limit or ():
        if not (match := re.fullmatch(r"([\w-]+)=(\d+)([KMG]?)", setting)):
            raise UsageError(f"--limit {setting!r} is not NAME=NUMBER, such as tensor-bytes=8G.")
        changes[match[1]] = int(match[2]) << 10 * " KMG".index(match[3] or " ")
    for module in plugin or ():
        load_plugin(module)
    with limited(**changes), plain_kernels(bool(plain)):
        yield


@dataclass(frozen=True)
class Inputs:
    """The options that say what a model is fed."""

    inputs: Annotated[
        list[str] | None,
        typer.Option(
            "--input",
            metavar="[NAME=]FILE",
            help="An input: .npy, .npz, .bin, .csv, .json or an image. Repeatable. Default: seeded random values.",
        ),
    ] = None
    samples: Annotated[
        str | None, typer.Option("--samples", metavar="PATH", help="Many inputs: a folder of input files, or a glob.")
    ] = None
    signature: Annotated[str | None, typer.Option("--signature", metavar="NAME", help="Only this signature.")] = None
    shape: Annotated[
        list[str] | None, typer.Option("--shape", metavar="[NAME=]1x224x224x3", help="Resize an input. Repeatable.")
    ] = None
    normalize: Annotated[
        str | None,
        typer.Option(
            "--normalize", metavar="RANGE", help="For images: 0..1, -1..1, 0..255, imagenet or MEAN,DEVIATION."
        ),
    ] = None
    seed: Annotated[int, typer.Option("--seed", metavar="N", help="The seed of random inputs.")] = 0

    def feeds(self, model: "Model") -> "list[Feed]":
        """One for each signature that is asked for. The functions of `reflite` take the list as their `inputs`."""
        from reflite.inputs.feed import feeds_for

        return feeds_for(model, self.given, self.sizes, self.normalize, signature=self.signature, samples=self.samples)

    @property
    def given(self) -> list[str | dict[str, str]]:
        return [_parse_input(text) for text in self.inputs or ()]

    @property
    def sizes(self) -> dict[str | int, tuple[int, ...]]:
        parts = (text.rpartition("=") for text in self.shape or ())
        return {name or position: _parse_shape(dims) for position, (name, _, dims) in enumerate(parts)}

    @property
    def files(self) -> list[str]:
        """Those that are read, and so must not be written."""
        from reflite.inputs.samples import listed

        named = [each if isinstance(each, str) else next(iter(each.values())) for each in self.given]
        return [*named, *map(str, listed(self.samples)[0])]

    @property
    def flags(self) -> list[str]:
        """The words that give the same inputs to another command."""
        repeated = [("--input", text) for text in self.inputs or ()] + [("--shape", text) for text in self.shape or ()]
        single = {"samples": self.samples, "signature": self.signature, "normalize": self.normalize, "seed": self.seed}
        pairs = [*repeated, *((f"--{name}", str(value)) for name, value in single.items() if value)]
        return [word for pair in pairs for word in pair]


def _parse_input(text: str) -> str | dict[str, str]:
    name, separator, path = text.partition("=")
    return {name: path} if separator and not Path(text).exists() else text


def _parse_shape(text: str) -> tuple[int, ...]:
    dims = [dim for dim in re.split(r"[xX\N{MULTIPLICATION SIGN},\s]+", text.strip("[]() ")) if dim]
    if text == "scalar":
        return ()
    if not dims or not all(re.fullmatch(r"[0-9]{1,10}", dim) for dim in dims):
        raise UsageError(f"--shape {text!r} is not a shape. Write sizes such as 1x224x224x3, or the word scalar.")
    return tuple(map(int, dims))

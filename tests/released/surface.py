"""What a program can rely on, as data. `python -m tests.released.surface` prints it, to record a release."""

import dataclasses
import inspect
import json
import re
import subprocess
import sys
import tempfile
import typing
from pathlib import Path

import typer

import reflite
import reflite.fuzz
from reflite.cli import app

ROOT = Path(__file__).parents[2]
COMMANDS = [
    "check examples/sound.tflite --target cpu --jobs 1",
    "check examples/int64_pad.tflite --target 2.12 --jobs 1",
    "check missing.tflite --jobs 1",
    "explain examples/int64_pad.tflite --log examples/int64_pad.log",
    "explain examples/sound.tflite",
    "explain missing.tflite",
    "fix examples/int64_pad.tflite --runtime 2.11 --output OUT/fixed.tflite",
    "fix examples/sound.tflite --output OUT/fixed.tflite",
    "diff examples/sound.tflite",
    "diff examples/int64_pad.tflite --against replay:2.11",
    "diff examples --against reflite",
    "shapes examples/sound.tflite",
    "gpu examples/dilated_conv.tflite",
    "gpu examples/float16_overflow.tflite --tolerance 0.01",
    "gpu examples/int64_pad_concat.tflite --backend opengl",
    "run examples/sound.tflite --profile",
    "run examples/int64_pad.tflite --runtime 2.11",
    "reduce examples/int64_pad.tflite --against replay:2.11 --output OUT/small.tflite",
    "fuzz --cases 3 --jobs 1 --op ABS",
    "ops PAD",
]


def parameters(function):
    """Each one's position if it has one, and its default. Options that come as `**target` are spelled out."""
    found = {}
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind is parameter.VAR_KEYWORD and "TargetOptions" in str(parameter.annotation):
            found |= {name: {"required": False} for name in typing.get_type_hints(reflite.TargetOptions)}
        elif parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            found[parameter.name] = {"required": parameter.default is parameter.empty}
            if parameter.kind is not parameter.KEYWORD_ONLY:
                found[parameter.name]["position"] = position
    return found


def members(kind):
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    own = {name for base in kind.__mro__ if base.__module__.startswith("reflite") for name in vars(base)}
    found = {name: getattr(kind, name, None) for name in sorted({*own, *fields}) if not re.match("_(?!_init__)", name)}
    return {name: parameters(member) if inspect.isfunction(member) else {} for name, member in found.items()}


def names():
    found = {f"{m.__name__}.{name}": getattr(m, name) for m in (reflite, reflite.fuzz) for name in m.__all__}
    return {
        name: members(thing) if inspect.isclass(thing) else parameters(thing) if callable(thing) else {}
        for name, thing in found.items()
    }


def results():
    """The attributes of what the functions return."""
    pad, overflow = ROOT / "examples/int64_pad.tflite", ROOT / "examples/float16_overflow.tflite"
    fixed, compared = reflite.fix(pad, runtime="2.11"), reflite.diff(pad, against="replay:2.11")
    survey, table, debugger = reflite.gpu(overflow, tolerance=0.01), reflite.shapes(pad), reflite.Debugger(pad)
    graph, stop = reflite.load(pad).main, debugger.step()
    things = [
        *(reflite.explain(pad), fixed, fixed.applied[0], fixed.applied[0].verification, reflite.reduce(pad, nodes=[0])),
        *(compared, compared.nodes[0], compared.nodes[0].own, compared.first_divergence, table, table.tensors[0]),
        *(survey, survey.verdict, survey.verdict.nodes[0], survey.blame, survey.blame.nodes[0], survey.keep),
        *(stop, stop.step, debugger.pair_with(reflite.Debugger(pad)), graph, graph.nodes[0], graph.tensors[0]),
        reflite.ops()[0],
    ]
    return {type(thing).__name__: {name: {} for name in members(type(thing)) if name[0] != "_"} for thing in things}


def flags():
    return {
        name: {flag: {} for option in command.params for flag in (*option.opts, *option.secondary_opts)}
        for name, command in typer.main.get_command(app.app_for(app.COMMANDS)).commands.items()
    }


def finding_codes():
    return {
        code: {} for code in re.findall(r"(?m)^(?:\| `|## )([\w-]+)", (ROOT / "docs/findings.md").read_text("utf-8"))
    }


def key_paths(value, path=""):
    if isinstance(value, list):
        return {found for item in value for found in key_paths(item, path)}
    pairs = value.items() if isinstance(value, dict) and not path.endswith((".values", ".coverage")) else ()
    return {found for key, item in pairs for found in (f"{path}.{key}", *key_paths(item, f"{path}.{key}"))}


def reply(command):
    with tempfile.TemporaryDirectory() as scratch:
        words = [word.replace("OUT", scratch) for word in command.split()]
        done = subprocess.run([sys.executable, "-m", "reflite", *words, "--json"], cwd=ROOT, capture_output=True)
    return {"status": done.returncode, "keys": {key: {} for key in sorted(key_paths(json.loads(done.stdout or "{}")))}}


PARTS = {"names": names, "results": results, "flags": flags, "finding codes": finding_codes}


def documented(classes):
    """Only what the manual names is promised. A constructor is, if the manual calls it."""
    manual = "".join(path.read_text("utf-8") for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    words = set(re.findall(r"\w+", " ".join(re.findall(r"(?s)```.*?```|`[^`]+`", manual))))

    def is_shown(name, member):
        return f"{name.rpartition('.')[2]}(" in manual if member == "__init__" else member in words

    return {name: {key: own[key] for key in own if is_shown(name, key)} for name, own in classes.items()}


if __name__ == "__main__":
    surface = {name: part() for name, part in PARTS.items()} | {command: reply(command) for command in COMMANDS}
    surface["names"] |= documented(
        {name: own for name, own in surface["names"].items() if name.split(".")[-1][0].isupper()}
    )
    surface["results"] = documented(surface["results"])
    print("{\n" + ",\n".join(f"{json.dumps(name)}: {json.dumps(part)}" for name, part in surface.items()) + "\n}")

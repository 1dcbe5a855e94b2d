"""Arm's Vela, for an Ethos-U55 with 128 multipliers. It compiles and runs nothing, so no value is judged."""

import re
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from reflite.backends.process.environments import set_up, tool_folder, unpack_wheels
from reflite.backends.process.tool import ended, run_tool
from reflite.model.graph import Model
from reflite.targets.stack import Compiled, Stack, stack

_WHEEL = "ethos-u-vela==5.2.0"
_START = "import sys; sys.path[0] = sys.argv.pop(1); from ethosu.vela.vela import main; sys.exit(main())"


def _folder() -> Path:
    return tool_folder(f"vela-{sys.implementation.cache_tag}")


@stack
class Vela(Stack):
    name = "vela"
    label = "Vela"
    without_it = "unknown"
    is_compiler = True

    def unknowns(self) -> Sequence[str]:
        return ["what Vela makes of it"]

    def missing(self) -> str | None:
        is_there = _folder().exists() or shutil.which("vela")
        return None if is_there else "the compiler is not installed (`reflite targets --install vela` gets it)"

    def install(self) -> None:
        with set_up(_folder()) as draft:
            unpack_wheels(draft, _WHEEL)

    def compile(self, model: Model) -> Compiled:
        """The user's own Vela comes first."""
        own = shutil.which("vela")
        vela = [own] if own else [sys.executable, "-c", _START, str(_folder() / "packages")]
        options = ["--accelerator-config", "ethos-u55-128", "--output-dir", "{folder}"]
        done = run_tool([*vela, "{model}", *options], model, result="model_vela.tflite")
        if done.status == 0 and done.written:
            return Compiled(model=done.written)
        # Its last line may say only that the file could not be parsed. The cause comes before it.
        errors = re.findall(r"(?m)^(?:\w*Error|Error): .*", done.printed)
        return Compiled(ended(done, " ".join(dict.fromkeys(errors))))

"""LiteRT's compiler for Qualcomm's NPU, and Qualcomm's simulator of it. A simulator is not a phone."""

from collections.abc import Sequence

from reflite.backends.protocol import Backend
from reflite.model.graph import Model
from reflite.targets.stack import Compiled, Stack, stack
from reflite.targets.target import Target


@stack
class Qualcomm(Stack):
    name = "qualcomm"
    label = "Qualcomm NPU"
    without_it = "unknown"
    is_compiler = True

    def unknowns(self) -> Sequence[str]:
        return ["what Qualcomm's compiler makes of it"]

    def missing(self) -> str | None:
        from reflite.backends.process import qualcomm

        return qualcomm.missing()

    def install(self) -> None:
        from reflite.backends.process import qualcomm

        qualcomm.install()

    def compile(self, model: Model) -> Compiled:
        from reflite.backends.process import qualcomm

        return qualcomm.compiled(model)

    def runners(self, work: int = 0, variant: str | None = None) -> Sequence[Backend]:
        from reflite.backends.process import qualcomm

        return [qualcomm.Simulator(Target(stack=self), work)]

"""LiteRT's CompiledModel on the CPU. It has the Interpreter's kernels, but allocates each output before the run."""

from collections.abc import Iterator, Sequence

from reflite.assessment.case import Case
from reflite.assessment.checks.stacks import claims_in
from reflite.assessment.checks.variables import REFUSAL_OF_VARIABLES, variable_tensors
from reflite.backends.protocol import Backend
from reflite.backends.runners import cpu_timeout, missing_runtime
from reflite.gpu_emulator.gate import dynamic_tensors
from reflite.gpu_emulator.verdict import DynamicTensor
from reflite.issues import rules
from reflite.issues.finding import Finding, located
from reflite.kernels.dtypes import FLOAT32
from reflite.rewrites.change import Repair
from reflite.rewrites.interface import with_io
from reflite.runtime.sharing import program_for
from reflite.runtime.site import Site
from reflite.targets.stack import Stack, needs_a_float_interface, stack
from reflite.targets.target import Target

_UNSIZED = (r"Failed to set custom allocation for output tensor", r"Failed to get num packed bytes")


@stack
class CompiledModel(Stack):
    name = "compiled-model"
    label = "CompiledModel"
    messages: Sequence[str] = (REFUSAL_OF_VARIABLES, *_UNSIZED)

    def table(self, case: Case) -> Iterator[Finding]:
        yield from variable_tensors(case, self.label)
        yield from self.dynamic_outputs(case)

    def warnings(self, case: Case) -> Iterator[Finding]:
        """A refusal shows itself at once. Zeros do not."""
        return (finding for finding in self.dynamic_outputs(case) if finding.effect == "wrong")

    def missing(self) -> str | None:
        return missing_runtime(Target())

    def runners(self, work: int = 0, variant: str | None = None) -> Sequence[Backend]:
        from reflite.backends.process import accelerator

        return [accelerator.CompiledModel(Target(stack=self), self.name, cpu_timeout(work))]

    def float_interface(self, case: Case) -> Repair | None:
        """`fix` does this before all other repairs, since the inputs must change with it."""
        if not needs_a_float_interface(self, case.model):
            return None
        return Repair("give it float32 inputs and outputs", lambda model: with_io(model, FLOAT32, lambda _: (0, 0)))

    def dynamic_outputs(self, case: Case) -> Iterator[Finding]:
        dynamic = list(dynamic_tensors(program_for(case.model), case.plan))
        graph = case.model.main
        for each in dynamic:
            if each.node is not None and not set(graph.outputs).isdisjoint(graph.nodes[each.node].outputs):
                yield self.dynamic_output(case, Site(case.plan, each.node), each, is_first=each is dynamic[0])
                return

    def dynamic_output(self, case: Case, site: Site, dynamic: DynamicTensor, *, is_first: bool) -> Finding:
        """The runtime prepares nodes up to the first dynamic tensor. It learns of later ones only in the run."""
        outcome = "fails on" if is_first else "gives zeros, and no error, for"
        return Finding(
            rules.TARGET_LIMIT,
            "error",
            f"{self.label} {outcome} the output of {site}",
            f"That output is dynamic, which means sized at run time: {dynamic.reason}. The Interpreter handles that. "
            "CompiledModel gives each output a buffer before the run, and that one is never filled.",
            "Give the output a fixed size in the source model, such as by padding, or use the Interpreter.",
            own_effect="fails" if is_first else "wrong",
            claims=claims_in(case.log, _UNSIZED),
            **located([site]),
        )

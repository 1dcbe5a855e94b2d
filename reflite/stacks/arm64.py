"""The Interpreter on 64-bit Arm. Its defects are in targets/defects/cpu/arm64.py; this adds float16 arithmetic.

From Armv8.2 on, XNNPACK sums float16 tensors in float16. It runs a float32 model so too, if the metadata allows that.
"""

from collections.abc import Iterator, Sequence

from reflite.assessment.case import Case
from reflite.assessment.trials import trial_of
from reflite.backends.half_cpu import SUMS, HalfCpu, is_half_by_metadata, without_half_metadata
from reflite.backends.protocol import Backend
from reflite.issues import rules
from reflite.issues.finding import Finding, located, other_nodes_text
from reflite.kernels.dtypes import FLOAT16
from reflite.rewrites.change import Repair, repair_of
from reflite.rewrites.integers import in_float32
from reflite.targets.stack import Stack, stack
from reflite.targets.target import Target

_CORES = "Cores with float16 arithmetic, such as the Cortex-A76 and A710,"


@stack
class Arm64(Stack):
    name = "arm64"
    label = "CPU, Arm64"
    without_it = "a table, and emulated float16"
    processor = "arm64"
    is_default = True

    def table(self, case: Case) -> Iterator[Finding]:
        sums = [site for site in case.valid_sites(*SUMS) if site.output.dtype == FLOAT16]
        by_metadata = is_half_by_metadata(case.model)
        if not (sums or by_metadata) or not case.observed.usable:
            return
        trial = trial_of(case, HalfCpu())
        if not trial.worst or not trial.worst.exceeds_bound:
            return
        proof = f"With that arithmetic, an output {trial.worst}."
        if by_metadata:
            yield Finding(
                rules.CPU_FLOAT16,
                "error",
                "the file's metadata makes Arm compute in float16, which spoils an output",
                f"Its reduced_precision_support is fp16accfp16. {_CORES} then run the float32 graph in float16.",
                "Convert the model without float16 as its accumulation type.",
                proof=proof,
                evidence="replayed",
                repair=Repair("drop the metadata that allows float16", without_half_metadata),
            )
            return
        sums.sort(key=lambda site: -(site.input(1).size or 0) // max(site.output.shape[-1] or 1, 1))
        yield Finding(
            rules.CPU_FLOAT16,
            "error",
            f"{sums[0]} sums in float16 on Arm, which spoils an output",
            f"{_CORES} round each partial sum, so small terms are lost.{other_nodes_text(sums)}",
            "Keep the activations in float32. Weights may be stored in float16.",
            proof=proof,
            evidence="replayed",
            repair=repair_of(sums, in_float32),
            **located(sums),
        )

    def missing(self) -> str | None:
        from reflite.backends.process import arm64

        return arm64.missing()

    def install(self) -> None:
        from reflite.backends.process import arm64

        arm64.install()

    def runners(self, work: int = 0, variant: str | None = None) -> Sequence[Backend]:
        from reflite.backends.process import arm64

        return arm64.runners(Target(stack=self), work, variant)

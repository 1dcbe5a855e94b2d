"""The GPU of iOS. It was never measured, so it gets no verdict from the tables of Android's GPUs."""

from collections.abc import Sequence

from reflite.targets.stack import Stack, stack


@stack
class Metal(Stack):
    name = "metal"
    label = "GPU, Metal"
    without_it = "unknown"
    processor = "arm64"
    gpu_of = "ios"

    def unknowns(self) -> Sequence[str]:
        return ["the Metal delegate of iOS, for which it has no table"]

"""LiteRT.js on WebAssembly, which is CompiledModel behind JavaScript's typed arrays. bench/probe_web.py measures it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from reflite.assessment.case import Case
from reflite.assessment.checks.stacks import claims_in
from reflite.backends.protocol import Backend
from reflite.gpu_emulator.verdict import DynamicTensor
from reflite.issues import rules
from reflite.issues.finding import Finding, listed, located
from reflite.kernels.dtypes import FLOAT32, INT32, UINT8, type_name
from reflite.rewrites.change import Repair, pinned, with_shapes_restated
from reflite.runtime.site import Site
from reflite.stacks.compiled_model import CompiledModel
from reflite.targets.stack import stack

_TYPES = (FLOAT32, INT32, UINT8)
_TYPE = r"Element type \w+ is not supported"
_OPEN = r"TensorBuffer ranked tensor type \w+\[[\d, ]*\] does not match expected ranked tensor type"
_UNSHAPED = r"Cannot read properties of undefined \(reading 'value'\)"


@stack
class Web(CompiledModel):
    name = "web"
    label = "LiteRT.js"
    processor = "wasm"
    edge_types = _TYPES
    messages = (*CompiledModel.messages, _TYPE, _OPEN, _UNSHAPED)

    def table(self, case: Case) -> Iterator[Finding]:
        yield from super().table(case)
        yield from _types(case, self.float_interface(case))
        yield from _open_dimensions(case)
        yield from _stored_output_shapes(case)

    def warnings(self, case: Case) -> Iterator[Finding]:
        return iter(())

    def missing(self) -> str | None:
        return "reflite starts no browser"

    def runners(self, work: int = 0, variant: str | None = None) -> Sequence[Backend]:
        return ()

    def dynamic_output(self, case: Case, site: Site, dynamic: DynamicTensor, *, is_first: bool) -> Finding:
        return replace(
            super().dynamic_output(case, site, dynamic, is_first=is_first),
            title=f"{self.label} silently gives other values for the output of {site}",
            cause=f"That output is sized at run time: {dynamic.reason}. It comes back at the size that the file "
            "stores, without the values that were computed.",
            own_effect="wrong",
        )


def _types(case: Case, repair: Repair | None) -> Iterator[Finding]:
    graph = case.model.main
    edges = [(side, graph.tensors[index]) for side in ("input", "output") for index in getattr(graph, f"{side}s")]
    odd = [f"{side} {each.name!r} is {type_name(each.dtype)}" for side, each in edges if each.dtype not in _TYPES]
    if odd:
        yield Finding(
            rules.TARGET_LIMIT,
            "error",
            f"{odd[0]}, which LiteRT.js does not take",
            f"Inputs and outputs must be float32, int32 or uint8. Inner tensors may have any type. Here {listed(odd)}.",
            "Convert the model with a float32 interface.",
            repair=repair,
            claims=claims_in(case.log, [_TYPE]),
        )


def _open_dimensions(case: Case) -> Iterator[Finding]:
    if opened := [tensor for tensor in case.feed.tensors if None in tensor.open_shape]:
        shapes = case.feed.shapes
        yield Finding(
            rules.TARGET_LIMIT,
            "error",
            f"input {opened[0].name!r} has an open dimension, which LiteRT.js does not take",
            f"Its shape is {opened[0].open_shape}. No tensor matches that, not even a batch of 1.",
            "Convert the model with every dimension fixed, or give `reflite fix` the size with --shape.",
            repair=Repair("pin the inputs' sizes", lambda model: pinned(model, shapes), pins=True),
            claims=claims_in(case.log, [_OPEN]),
        )


def _stored_output_shapes(case: Case) -> Iterator[Finding]:
    """It makes each output's array from the file's shape."""
    graph, specs = case.model.main, case.stored_plan.specs
    for index in graph.outputs:
        stored, true = graph.tensors[index], specs[index]
        if index in graph.producers and true.is_static and stored.shape != true.shape.static:
            yield Finding(
                rules.TARGET_LIMIT,
                "error",
                f"the file does not store the true shape of output {stored.name!r}, which LiteRT.js relies on",
                f"It stores {stored.open_shape}, and the output is {true.dims}.",
                "Convert the model again with a current converter.",
                repair=Repair("store the true shapes", with_shapes_restated),
                claims=claims_in(case.log, [_UNSHAPED]),
                **located([Site(case.plan, graph.producers[index])]),
            )
            return

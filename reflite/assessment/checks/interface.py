"""Libraries that take only some interfaces. Each complaint is tested against the file's inputs and outputs."""

from collections.abc import Iterator

from reflite.assessment.case import Case, check
from reflite.issues import rules
from reflite.issues.finding import Finding, listed
from reflite.kernels.dtypes import type_name
from reflite.logs.buffers import described
from reflite.logs.claims import Claim


def _refusal(case: Case, claim: Claim, what: str, cause: str, remedy: str) -> Finding:
    title = f"the model is valid, and {case.log.tool or 'the library'} does not take {what}"
    return Finding(rules.INTERFACE, "error", title, cause, remedy, claims=(claim,))


@check
def io_types(case: Case) -> Iterator[Finding]:
    graph = case.model.main
    for claim in case.log.of("io_type"):
        got, side = claim.fields["got"].lower(), claim.fields.get("side", "").lower()
        sides = {
            name: ends for name, ends in (("input", graph.inputs), ("output", graph.outputs)) if side in ("", name)
        }
        ends = [(name, t) for name, each in sides.items() for t in each if type_name(graph.tensors[t].dtype) == got]
        if not ends:
            continue
        name, index = ends[0]
        wanted = f" It wants {claim.fields['wanted']}." if "wanted" in claim.fields else ""
        origin = f" It comes {graph.origin(index)}." if index in graph.producers else ""
        remedy = "Convert it again with int32 or float32 there: add a cast at that end of the source model."
        if graph.tensors[index].quant or got == "float32":
            other = "uint8" if got == "float32" else "float32"
            remedy = f"Run `reflite fix MODEL --io {other} --output FILE`."
        cause = f"The {name} is {described(case.model, index)}.{origin}{wanted}"
        yield _refusal(case, claim, f"an {name} of type {got}", cause, remedy)


@check
def open_dimensions(case: Case) -> Iterator[Finding]:
    opened = [f"{tensor.name!r} ({tensor.open_shape})" for tensor in case.feed.tensors if None in tensor.open_shape]
    for claim in case.log.of("open_dimension") if opened else ():
        cause = f"The file leaves a size of input {listed(opened)} open, and the library compares it with the app's."
        yield _refusal(case, claim, "an open dimension", cause, "Convert again with every size fixed, the batch too.")


@check
def counts_and_ranks(case: Case) -> Iterator[Finding]:
    graph = case.model.main
    for claim in case.log.of("io_count"):
        if claim.number("got") in (None, len(graph.inputs)) and len(graph.inputs) != 1:
            cause = f"It feeds one input, and the model has {len(graph.inputs)}."
            yield _refusal(case, claim, "several inputs", cause, "Run the model with the plain interpreter.")
    for claim in case.log.of("io_rank"):
        side = "output" if "utput" in claim.quote else "input"
        ends = graph.outputs if side == "output" else graph.inputs
        if odd := [t for t in ends if len(case.plan.specs[t].dims or ()) != (claim.number("wanted") or 4)]:
            cause = f"The {side} is {described(case.model, odd[0], case.plan.specs[odd[0]].dims)}."
            remedy = "Use the Task that the model was made for, or the plain interpreter."
            yield _refusal(case, claim, f"an {side} of that rank", f'The log says "{claim.quote}". {cause}', remedy)


@check
def labels(case: Case) -> Iterator[Finding]:
    shapes = [case.plan.specs[index].dims for index in case.model.main.outputs]
    for claim in case.log.of("labels"):
        count = claim.number("given")
        theirs = "another number of labels" if count is None else f"{count:,} labels"
        yield Finding(
            rules.INPUT_MISMATCH,
            "error",
            "the app's labels do not fit the model's output",
            f"The app has {theirs}, and the model gives {listed([str(shape) for shape in shapes])}.",
            "Use this model's own label file, with one line for each class. Look for a blank line, or a missing "
            "background class. An output with more axes is no classifier's.",
            claims=(claim,),
        )

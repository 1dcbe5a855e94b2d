"""CompiledModel loads no file with a variable tensor, whether for the CPU or for its GPU accelerator."""

from collections.abc import Iterator

from reflite.assessment.case import Case
from reflite.assessment.checks.stacks import claims_in
from reflite.issues import rules
from reflite.issues.finding import Finding, located, other_nodes_text
from reflite.model.graph import ABSENT
from reflite.rewrites.state import state_repair
from reflite.runtime.site import Site

REFUSAL_OF_VARIABLES = r"Variable tensors not yet supported"


def variable_tensors(case: Case, who: str) -> Iterator[Finding]:
    if not any(tensor.is_variable for graph in case.model.subgraphs for tensor in graph.tensors):
        return
    sites = list(filter(_reads_a_variable, case.sites()))
    yield Finding(
        rules.TARGET_LIMIT,
        "error",
        f"{who} does not load the variable tensor of {sites[0] if sites else 'the file'}",
        "The Interpreter keeps a recurrent node's state in such a tensor. CompiledModel, and all that is built on "
        f"it, refuses the file.{other_nodes_text(sites)}",
        "Convert the model with its state in resource variables, or as inputs and outputs.",
        repair=state_repair(sites),
        claims=claims_in(case.log, [REFUSAL_OF_VARIABLES]),
        **(located(sites) if sites else {}),
    )


def _reads_a_variable(site: Site) -> bool:
    return any(site.graph.tensors[tensor].is_variable for tensor in site.node.inputs if tensor != ABSENT)

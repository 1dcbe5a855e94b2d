"""What a real compiler makes of the model: the first node that it refuses, or those that it leaves on the CPU."""

from collections import Counter

from reflite.assessment.case import Case
from reflite.deadline import OutOfTime
from reflite.errors import UsageError
from reflite.issues import rules
from reflite.issues.finding import Finding, listed, located
from reflite.model.graph import Model
from reflite.rewrites.change import Repair
from reflite.targets.outside import Inquiry
from reflite.targets.stack import Stack


def compiler_findings(case: Case, stack: Stack) -> list[Finding]:
    compiled = stack.compile(case.model)
    case.tally.targets.append(f"the real {stack.label}")
    if compiled.refusal is not None:
        return [_refusal(case, stack, compiled.refusal)]
    return _left_on_the_cpu(case, stack, compiled.model) if compiled.model else []


def _refusal(case: Case, stack: Stack, words: str) -> Finding:
    def accepts(model: Model) -> bool:
        return stack.compile(model).refusal is None

    def worked_out() -> Repair:
        try:
            return inquiry.repair()
        except UsageError as error:  # its own words may show that the model is not what it objects to
            raise UsageError(f"{error}. {words.removesuffix('.')}") from error

    inquiry = Inquiry(case.plan, accepts)
    try:
        site = inquiry.refused_node()
        proof = "It refuses small parts of the model too, so no one node can be named."
    except OutOfTime as stop:
        site, proof = None, f"The node at fault was not found, since {stop}."
    if site:
        proof = "That node ends the shortest part of the model that it refuses."
    return Finding(
        rules.TOOL_REFUSAL,
        "error",
        f"{stack.label} refuses {site or 'the model'}",
        words,
        "`reflite fix` asks it about other forms of that node. Else avoid this form in the source model.",
        proof=proof,
        evidence="measured",
        repair=Repair("try other forms of the nodes that it refuses", lambda model: model, worked_out=worked_out),
        claims=tuple(case.log.of("stack", "tool_error")),
        **(located([site]) if site else {}),
    )


def _left_on_the_cpu(case: Case, stack: Stack, compiled: Model) -> list[Finding]:
    """Compilers number the nodes anew, and keep the names of their results."""
    ops = {node.op for *_, node in case.model.all_nodes()}
    left = [(compiled.subgraphs[number], node) for number, _, node in compiled.all_nodes() if node.op in ops]
    if not left:
        return []
    names = {(node.op, graph.tensors[node.outputs[0]].name) for graph, node in left if node.outputs}
    made = (site for site in case.sites() if site.node.outputs)
    sites = [site for site in made if (site.op, site.graph.tensors[site.node.outputs[0]].name) in names]
    counts = [f"{count:,} {op}" for op, count in Counter(node.op for _, node in left).most_common()]
    total = sum(len(graph.nodes) for graph in case.model.subgraphs)
    return [
        Finding(
            rules.LEFT_ON_CPU,
            "warning",
            f"{stack.label} leaves {len(left):,} of {total:,} nodes on the CPU",
            f"They are {listed(counts)}." + (f" Among them are {listed(sites)}." if sites else ""),
            "That costs speed. Check those nodes for the device's CPU runtime too, such as with --runtime micro.",
            evidence="measured",
            **(located(sites) if sites else {}),
        )
    ]

"""The one record of a fault. A verdict is the worst effect among the findings."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from reflite.deadline import OutOfTime
from reflite.errors import counted as counted
from reflite.issues import rules
from reflite.issues.effect import Effect
from reflite.issues.rules import Rule
from reflite.logs.claims import Claim
from reflite.notebook import html_table
from reflite.rewrites.change import Repair
from reflite.runtime.site import Site
from reflite.targets.defects.defect import Evidence

Severity = Literal["error", "warning", "note"]
"""Will fail or be wrong; will on some target; worth knowing."""
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")
EVIDENCE = {
    "measured": "This was measured on the real runtime.",
    "replayed": "reflite's kernels replay this.",
    "read": "This was read in the runtime's source.",
    "reported": "This has only been reported by users.",
}
_MOST_NODES_NAMED = 6


@dataclass(frozen=True)
class Chain:
    """The nodes from the culprit to the one that was blamed, with what each makes under each heading."""

    headings: tuple[str, ...]
    rows: tuple[tuple[int, str, tuple[str, ...]], ...]
    """A node's number, its op, and its cells."""
    is_path: bool = True
    """False for a ranking."""
    shares: tuple[tuple[int, float], ...] = ()
    """Of a ranking: every node that was tried, with its share of the whole."""


@dataclass(frozen=True, repr=False)
class Finding:
    """One fault: where it is, why, and what to do."""

    rule: Rule
    severity: Severity
    title: str
    cause: str
    remedy: str
    proof: str = ""
    subgraph: int = 0
    node: int | None = None
    """The culprit. None when the fault is the caller's, the build's or the whole file's."""
    op: str | None = None
    nodes: tuple[int, ...] = ()
    """Every node of that subgraph with the same fault."""
    blamed_node: int | None = None
    chain: Chain | None = None
    consequences: tuple["Finding", ...] = ()
    repair: Repair | None = field(default=None, compare=False)
    claims: tuple[Claim, ...] = field(default=(), compare=False)
    """The lines of the log that it accounts for."""
    defect: str | None = None
    """Its entry in the table of defects, if it has one."""
    evidence: Evidence = "read"
    layer: str | None = None
    """The culprit's name in the source model."""
    own_effect: Effect | None = None
    """Where that is not its rule's."""
    is_latent: bool = False
    """A note on a fault that these inputs or this runtime did not trigger. `fix` repairs it all the same."""
    covers: tuple[tuple[int, int], ...] = field(default=(), compare=False)
    """The (subgraph, node) of other failures that it accounts for."""
    listing: tuple[str, ...] = ()
    """Lines of code that belong to the remedy."""
    mistakes: tuple[str, ...] = ()
    """The app's, by their names, such as "bgr"."""
    line: tuple[str, int] | None = None
    """The file and the line at which a watched script makes them."""

    @property
    def code(self) -> str:
        return self.rule.code

    @property
    def effect(self) -> Effect:
        """A note does no harm, but it may state a doubt."""
        effect = self.own_effect or self.rule.effect
        return "none" if self.severity == "note" and effect != "unknown" else effect

    @property
    def is_shared_with_the_cpu(self) -> bool:
        """The reference run showed these wrong values, so a GPU that has them still does what the CPU does."""
        of_a_gpu = rules.FLOAT16_OVERFLOW, rules.FLOAT16_DRIFT, rules.GPU_VALUES
        is_of_the_model = self.rule.phase == "values" and self.rule.effect == "wrong" and self.rule not in of_a_gpu
        return is_of_the_model and self.evidence != "read"

    def is_among(self, codes: Collection[str]) -> bool:
        """A defect's own name works wherever a code does."""
        return self.code in codes or self.defect in codes

    def as_latent(self, proof: str) -> "Finding":
        return replace(self, severity="note", own_effect="none", is_latent=True, proof=proof)

    @property
    def message(self) -> str:
        return " ".join(filter(None, (sentence(self.title), self.cause, self.proof)))

    @property
    def fixable(self) -> bool:
        return self.repair is not None

    def __repr__(self) -> str:
        return f"<Finding {self.severity}[{self.code}]: {self.title}>"

    def _repr_html_(self) -> str:
        facts = {"cause": self.cause, "proof": self.proof, "remedy": self.remedy}
        html = html_table(f"{self.severity}[{self.code}]: {self.title}", (), (row for row in facts.items() if row[1]))
        if chain := self.chain:
            rows = ((index, op, *cells) for index, op, cells in chain.rows)
            html += html_table("From the culprit on", ("node", "op", *chain.headings), rows, len(chain.rows))
        return html


def flattened(roots: Iterable[Finding]) -> list[Finding]:
    return [finding for root in roots for finding in (root, *root.consequences)]


def not_run(gap: str, remedy: str) -> Finding:
    """`gap` names what the verdict needs, and did not get."""
    return Finding(rules.NOT_RUN, "note", f"reflite could not judge {gap}", "So the result is unknown.", remedy)


def out_of_time(stop: OutOfTime) -> Finding:
    return not_run(f"every sample, since {stop}", stop.remedy)


def located(sites: Sequence[Site]) -> dict[str, Any]:
    """The fields of a finding whose culprit is the first of these."""
    first = sites[0]
    alike = tuple(site.index for site in sites if site.plan.number == first.plan.number)
    return {"subgraph": first.plan.number, "node": first.index, "op": first.op, "nodes": alike}


def listed(items: Sequence[object]) -> str:
    shown = [str(item) for item in items[:_MOST_NODES_NAMED]]
    if len(items) > len(shown):
        shown.append(f"{len(items) - len(shown):,} more")
    return " and ".join(filter(None, (", ".join(shown[:-1]), *shown[-1:])))


def sentence(clause: object) -> str:
    text = str(clause).rstrip(".")
    return f"{text[:1].upper()}{text[1:]}."


def other_nodes_text(sites: Sequence[Site]) -> str:
    """A sentence on the other nodes with the same fault, with a space before it."""
    sites = list({site.place: site for site in sites}.values())
    if len(sites) > 2 and len({(site.op, site.plan.number) for site in sites}) == 1:
        return f" The same holds for nodes {listed([site.index for site in sites[1:]])}."
    return f" The same holds for {listed(sites[1:])}." if len(sites) > 1 else ""
